"""Tests `calibrate` and `decide` on realistic tables, with patients in ids and custom names."""

import json

import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax.errors import InputError

ROW_COUNT = 400
RNG = np.random.default_rng(0)
PROBABILITIES = RNG.beta(1, 2, ROW_COUNT)
TRUTH = (RNG.random(ROW_COUNT) < PROBABILITIES).astype(int)


def make_id_tables(id_format):
    ids = [id_format.format(row // 2, row % 2) for row in range(ROW_COUNT)]
    return pd.DataFrame({"id": ids, "Mass": PROBABILITIES}), pd.DataFrame(
        {"id": ids, "Mass": TRUTH}
    )


def count_bound_patients(*args, **options):
    return sevjax.calibrate(*args, min_recall={"Mass": 0.8}, **options).guarantees[0].patient_count


@pytest.mark.parametrize(
    ("id_format", "options"),
    [
        ("{:08d}_{:03d}.png", {}),
        ("train/patient{:05d}/study{}/view1_frontal.jpg", {}),
        ("files/p10/p1{:07d}/s5{:07d}/a.jpg", {}),
        ("2024/P{}_{}.png", {"patient_pattern": r"^P(\d+)"}),
        ("P{}/{}.png", {"patient_pattern": r"P\d+", "patient_column": "id"}),
    ],
)
def test_bound_counts_patients_parsed_from_ids(id_format, options):
    assert (
        count_bound_patients(*make_id_tables(id_format), **options)
        == TRUTH.reshape(-1, 2).any(axis=1).sum()
    )
    assert count_bound_patients(*make_id_tables(id_format), patient_column="none") == TRUTH.sum()


def test_bound_rejects_ids_with_ambiguous_patient_prefixes():
    with pytest.raises(InputError, match=r"'P0_0\.png' and 'P0_1\.png' may be of one patient"):
        count_bound_patients(*make_id_tables("P{}_{}.png"))
    assert (
        count_bound_patients(*make_id_tables("P{}_{}.png"), patient_pattern="(.*)_") < TRUTH.sum()
    )
    assert count_bound_patients(*make_id_tables("image_{}{}.png")) == TRUTH.sum()
    with pytest.raises(InputError, match=r"finds no patient in 'P0_0\.png'"):
        count_bound_patients(*make_id_tables("P{}_{}.png"), patient_pattern="case")
    with pytest.raises(InputError, match="not a regular expression"):
        count_bound_patients(*make_id_tables("P{}_{}.png"), patient_pattern="(")


@pytest.mark.parametrize(
    ("scores", "truth", "expected"),
    [
        ({"p0": 1 - PROBABILITIES, "p1": PROBABILITIES}, {"label": TRUTH}, ["0", "1"]),
        ({"prob_1": PROBABILITIES}, {"Target": TRUTH}, ["", "Target"]),
        (
            {"Normal": 1 - PROBABILITIES, "Mass": PROBABILITIES},
            {"No Finding": 1 - TRUTH, "Mass": TRUTH},
            ["No Finding", "Mass"],
        ),
    ],
)
def test_apply_policy_accepts_calibration_table_layout(scores, truth, expected):
    ids = {"id": [f"x{row}" for row in range(ROW_COUNT)]}
    predictions, truth = pd.DataFrame(ids | scores), pd.DataFrame(ids | truth)
    policy = sevjax.calibrate(predictions, truth)
    decisions = sevjax.apply_policy(policy, predictions)["decision"]
    assert decisions[[PROBABILITIES.argmin(), PROBABILITIES.argmax()]].tolist() == expected
    assert sevjax.score(predictions, truth, policy=policy)["examples"] == ROW_COUNT


def test_rule_out_accepts_one_class_of_softmax():
    ids = {"id": [f"x{row}" for row in range(ROW_COUNT)]}
    predictions = pd.DataFrame(ids | {"benign": 1 - PROBABILITIES, "malignant": PROBABILITIES})
    truth = pd.DataFrame(ids | {"label": np.where(TRUTH, "malignant", "benign")})
    policy = sevjax.calibrate(predictions, truth, rule_out=0.9, labels=["malignant"])
    dismissed = sevjax.apply_policy(policy, predictions)["dismiss"].to_numpy()
    assert 0 < dismissed[TRUTH == 1].mean() < 0.1
    assert PROBABILITIES[dismissed].max() < PROBABILITIES[~dismissed].min()


def test_hard_labels_and_probabilities_as_logits_are_rejected():
    predictions, truth = make_id_tables("x{}{}")
    with pytest.raises(InputError, match="holds decisions"):
        sevjax.calibrate(truth.rename(columns={"Mass": "prediction"}), truth)
    with pytest.raises(InputError, match="Leave out --logits"):
        sevjax.apply_policy(sevjax.calibrate(predictions, truth), predictions, logits=True)


def test_bound_does_not_double_count_inclusive_parent():
    tree, labels = {"Lesion": ["Mass"], "Pleura": []}, ["Lesion", "Mass"]
    tables = np.c_[1 - 0.9 * (1 - PROBABILITIES), PROBABILITIES], np.c_[TRUTH, TRUTH], tree
    policy = sevjax.calibrate(*tables, labels=labels, min_recall={"Mass": 0.8})
    assert policy.inclusive_parents == ("Lesion",)
    assert 0.8 * TRUTH.sum() < policy.guarantees[0].patient_count < TRUTH.sum()


@pytest.mark.parametrize(
    "overrides",
    [
        {"multi_label": "yes"},
        {"refer_above": "0.5"},
        {"confidence": 95},
        {"unknown_key": 1},
        {"recalibration": {"method": "shared", "weights": []}},
        {"costs": {"miss_cost": -1, "matrix": None, "grades": None}},
        {"costs": {"miss_cost": 3, "matrix": [[0, 1], [1, 0]], "grades": None}},
        {
            "guarantees": [
                {"kind": "recall", "allowed": 0.1, "label": "Edema", "setting": 0.2, "patients": 9}
            ]
        },
    ],
)
def test_load_policy_rejects_invalid_field(tmp_path, overrides):
    policy = sevjax.Policy(sevjax.load_hierarchy("flat", ["Mass"]), True)
    (file := tmp_path / "policy.json").write_text(json.dumps(policy.to_json() | overrides))
    with pytest.raises(InputError, match=r"is invalid|unknown key"):
        sevjax.load_policy(file)


def test_unobserved_grade_counts_in_ordinal_distance():
    report = sevjax.score(np.array([0, 3, 4, 1]), np.array([0, 1, 4, 3]), grades=True)
    assert report["rules"]["given"]["severity"] == 1
