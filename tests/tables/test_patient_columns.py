import pytest

from sevjax.errors import InputError

PATIENTS = [f"P{row // 3}" for row in range(60)]


def test_bootstrap_requires_resolving_possible_patient_column(make_tables, score_files):
    predictions, truth = make_tables()
    truth["case_id"] = PATIENTS
    assert score_files(predictions, truth)["rules"]
    with pytest.raises(InputError, match="--patient-column 'case_id'"):
        score_files(predictions, truth, bootstrap=20)
    for options, unit_count in (
        ({"patient_column": "case_id"}, 20),
        ({"patient_column": "none"}, 60),
        ({"patients": PATIENTS}, 20),
    ):
        report = score_files(predictions, truth, bootstrap=20, **options)
        assert report["intervals"]["units"] == unit_count


def test_examples_without_patient_id_are_separate_units(make_tables, score_files):
    predictions, truth = make_tables()
    truth["patient"] = ["NA"] * 4 + [""] * 2 + PATIENTS[6:]
    report = score_files(predictions, truth, bootstrap=20)
    assert report["intervals"]["units"] == 6 + 18
    assert "6 examples name no patient" in " ".join(report["notes"])
