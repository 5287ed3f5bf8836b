"""Variants of tables and arrays give the reference metrics, and invalid ones raise clear errors."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import sevjax
from sevjax.errors import InputError


def shuffle_table(table):
    return table.sample(frac=1, random_state=0).iloc[:, ::-1]


def to_list_column(truth, column="Finding Labels"):
    targets = truth.set_index("id")
    names = ["|".join(targets.columns[row == 1]) or "No Finding" for row in targets.to_numpy()]
    return pd.DataFrame({"id": truth["id"], column: names})


def replace_value(table, column, value, row=3):
    modified = table.astype({column: object})
    modified.loc[row, column] = value
    return modified


def add_metadata(table):
    rows = np.arange(len(table))
    return table.assign(age=rows, portable=rows % 2, dose=rows / 100, scanner="A")


VARIANTS = {
    "order": lambda predictions, truth: (predictions, shuffle_table(truth)),
    "case": lambda predictions, truth: (
        predictions.rename(columns=lambda name: name.upper().replace(" ", "_")),
        truth,
    ),
    "prefix": lambda predictions, truth: (
        predictions.set_index("id").add_prefix("prob_").reset_index(),
        truth,
    ),
    "row numbers": lambda predictions, truth: (
        predictions.to_csv(),
        shuffle_table(truth).reset_index(drop=True).to_csv(),
    ),
    "unnamed ids": lambda *tables: [
        table.set_index("id").rename_axis(None).to_csv() for table in tables
    ],
    "other id names": lambda predictions, truth: (
        predictions.rename(columns={"id": "scan"}),
        truth.rename(columns={"id": "x"}),
    ),
    "index column": lambda predictions, truth: [
        table.rename(columns={"id": "scan"}).reset_index(drop=True).reset_index()
        for table in (predictions, truth.sample(frac=1, random_state=0))
    ],
    "semicolons": lambda predictions, truth: (
        "\ufeff" + predictions.to_csv(sep=";", decimal=",", index=False),
        truth,
    ),
    "metadata": lambda predictions, truth: (add_metadata(predictions), add_metadata(truth)),
    "one file": lambda predictions, truth: (
        [truth.join(predictions.drop(columns="id").add_prefix("prob_"))] * 2
    ),
    "findings": lambda predictions, truth: (
        add_metadata(predictions),
        add_metadata(to_list_column(truth)),
    ),
    "findings by content": lambda predictions, truth: (predictions, to_list_column(truth, "seen")),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_table_variants_give_identical_metrics(
    variant, make_tables, score_files, flatten_rule_metrics
):
    tables = make_tables()
    assert flatten_rule_metrics(score_files(*VARIANTS[variant](*tables))) == flatten_rule_metrics(
        score_files(*tables)
    )


@pytest.mark.parametrize("suffix", [".tsv", ".csv.gz", ".parquet", ".npz"])
def test_file_formats_give_identical_metrics(suffix, make_tables, tmp_path, flatten_rule_metrics):
    predictions, truth = make_tables()
    path = tmp_path / f"predictions{suffix}"
    if suffix == ".npz":
        names = {
            "ids": np.array(predictions["id"], str),
            "labels": np.array(predictions.columns[1:], str),
        }
        np.savez(path, probabilities=predictions.iloc[:, 1:], **names)
    elif suffix == ".parquet":
        predictions.set_index("id").to_parquet(path)
    else:
        predictions.to_csv(path, sep="\t" if suffix == ".tsv" else ",")
    expected = flatten_rule_metrics(sevjax.score(predictions, truth, "chexpert"))
    assert flatten_rule_metrics(sevjax.score(path, shuffle_table(truth), "chexpert")) == expected


class FakeTensor:
    """Mimics a torch tensor that requires gradients, and so does not support `np.asarray`."""

    def __init__(self, values):
        self.numpy = lambda: values
        self.detach = self.cpu = lambda: self
        self.is_floating_point, self.element_size = lambda: True, lambda: 8


@pytest.mark.parametrize("multi_label", [True, False])
def test_arrays_and_frames_give_identical_metrics(multi_label, make_tables, flatten_rule_metrics):
    predictions, truth = (table.set_index("id") for table in make_tables(multi_label=multi_label))
    labels, values = list(predictions), predictions.to_numpy()
    expected = flatten_rule_metrics(sevjax.score(predictions, shuffle_table(truth), "chexpert"))
    calls = [
        (values, truth, "chexpert", {}),
        (
            predictions.reset_index(drop=True),
            shuffle_table(truth.reset_index(drop=True)),
            "chexpert",
            {},
        ),
        (jnp.asarray(values), truth.to_numpy(bool), "chexpert", {"labels": labels}),
        (
            FakeTensor(values),
            truth.to_numpy().tolist(),
            sevjax.load_hierarchy("chexpert", labels),
            {},
        ),
    ]
    if multi_label:
        calls.append((logit(predictions.clip(1e-9, 1 - 1e-9)), truth, "chexpert", {"logits": True}))
    else:
        calls.append(
            (
                np.log(predictions) + 3,
                shuffle_table(truth).idxmax(axis=1),
                "chexpert",
                {"logits": True},
            )
        )
        calls.append((values, truth.to_numpy().argmax(axis=1), "chexpert", {"labels": labels}))
    for *arguments, options in calls:
        actual = flatten_rule_metrics(sevjax.score(*arguments, **options))
        assert actual == pytest.approx(expected, abs=2e-3)  # Rounding moves paper_crm's ties.


def test_class_column_implies_single_label_task(make_tables, score_files, flatten_rule_metrics):
    predictions, truth = make_tables(multi_label=False)
    report = score_files(predictions, to_list_column(truth, "label"))
    assert report["task"] == "single-label"
    assert flatten_rule_metrics(report) == flatten_rule_metrics(score_files(predictions, truth))
    with pytest.raises(InputError, match=r"sum to .*--task"):
        score_files(predictions.assign(Edema=0.9), to_list_column(truth, "label"))


def test_one_dimensional_arrays_are_scored_as_binary():
    report = sevjax.score([0.1, 0.6, 0.4, 0.9], [0, 0, 1, 1])
    assert report["auroc"]["macro"] == 0.75


INVALID_TABLES = {
    r"predictions.csv, line 5, column 'id': the id '0_0001.png' is a duplicate": (
        lambda predictions, truth: (replace_value(predictions, "id", "0_0001.png"), truth)
    ),
    r"predictions.csv, line 2, .* is not in .*truth.csv": lambda predictions, truth: (
        predictions,
        truth[1:],
    ),
    r"truth.csv, line 2, .* is not in .*predictions.csv.*--subset": lambda predictions, truth: (
        predictions[1:],
        truth,
    ),
    r"line 5, column 'Edema': the probability is empty": lambda predictions, truth: (
        replace_value(predictions, "Edema", ""),
        truth,
    ),
    r"line 5, column 'Edema': -2 is outside .*--logits": lambda predictions, truth: (
        replace_value(predictions, "Edema", -2),
        truth,
    ),
    r"line 5, column 'Edema': 'high' is not a": lambda predictions, truth: (
        replace_value(predictions, "Edema", "high"),
        truth,
    ),
    r"truth.csv, line 5, column 'Edema' is blank.*--blank": (
        lambda predictions, truth: (predictions, replace_value(truth, "Edema", ""))
    ),
    r"truth.csv, line 5, column 'Edema': '2' is no label": lambda predictions, truth: (
        predictions,
        replace_value(truth, "Edema", 2),
    ),
    r"column 'scan' disagrees with .*truth.csv.*--id-column": lambda predictions, truth: [
        table.rename(columns={"id": "scan"}).assign(id=range(60))
        for table in (predictions, truth[::-1])
    ],
    r"swapped": lambda predictions, truth: (truth, predictions),
    r"has no ids": lambda *tables: [table.drop(columns="id") for table in tables],
    r"has no ids by which": lambda *tables: [table.drop(columns="id").to_csv() for table in tables],
    r"predictions.csv has no column for the label 'Edema', which is in .*truth.csv.*--subset": (
        lambda predictions, truth: (predictions.drop(columns="Edema"), truth)
    ),
    r"truth.csv has no column for the label 'Edema'.*Did you mean 'Oedema'": (
        lambda predictions, truth: (predictions, truth.rename(columns={"Edema": "Oedema"}))
    ),
    r"chexpert: the label 'Oedema' is not in the tree. Did you mean 'Edema'": (
        lambda *tables: [table.rename(columns={"Edema": "Oedema"}) for table in tables]
    ),
    r"line 5, column 'Finding Labels': 'Oedema' has no column.*Did you mean 'Edema'": (
        lambda predictions, truth: (
            predictions,
            replace_value(to_list_column(truth), "Finding Labels", "Fracture|Oedema"),
        )
    ),
    r"'2' has no column": lambda predictions, truth: (predictions, truth[["id"]].assign(label=2)),
    r"both 'Edema' and 'EDEMA'": lambda predictions, truth: (predictions.assign(EDEMA=0.5), truth),
    r"has no rows": lambda predictions, truth: (predictions[:0], truth),
}


@pytest.mark.parametrize("message", INVALID_TABLES, ids=range(len(INVALID_TABLES)))
def test_invalid_tables_are_rejected_with_location(message, make_tables, score_files):
    with pytest.raises(InputError, match=message):
        score_files(*INVALID_TABLES[message](*make_tables()))


def test_unnamed_arrays_are_not_matched_to_tree_by_position():
    with pytest.raises(InputError, match="no names"):
        sevjax.score(np.eye(14), np.eye(14), "chestxray14")
    with pytest.raises(InputError, match="class names or class indices"):
        sevjax.score(np.eye(3), [0, 1, 2], labels=["0", "2", "1"])


def test_npz_file_is_not_unpickled(tmp_path):
    np.savez(tmp_path / "x.npz", probabilities=np.eye(2), labels=np.array(["a", "b"], object))
    with pytest.raises(InputError, match=r"x.npz cannot be read"):
        sevjax.score(tmp_path / "x.npz", np.eye(2))


def test_subset_excludes_unpredicted_rows_and_labels(
    make_tables, score_files, flatten_rule_metrics
):
    predictions, truth = make_tables()
    report = score_files(predictions[5:], truth.assign(Atelectasis=1), subset=True)
    assert flatten_rule_metrics(report) == flatten_rule_metrics(
        score_files(predictions[5:], truth[5:])
    )
    assert "5 rows" in report["notes"][0] and "Atelectasis" in report["notes"][1]


@pytest.mark.parametrize(("blank", "value"), [("negative", 0), ("unknown", -1)])
def test_blank_option_sets_missing_targets(blank, value, make_tables, score_files):
    predictions, truth = make_tables()
    report = score_files(predictions, replace_value(truth, "Edema", ""), blank=blank)
    assert report == score_files(predictions, replace_value(truth, "Edema", value))
    assert report["unknown"]["cells"] == -value
