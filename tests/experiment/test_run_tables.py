"""Scoring a run in memory, and reading its stored tables by their known layout."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax.config import default_config, resolve
from sevjax.data.decoding import Split
from sevjax.experiment.grids import build_grid
from sevjax.experiment.run_directory import RunDirectory
from sevjax.experiment.run_tables import build_examples, read_run_examples, write_tables
from sevjax.schemas.prediction import Prediction
from sevjax.tables.examples import read_examples
from sevjax.tables.table import ReadOptions
from sevjax.training.run import run

ROW_COUNT = 40
RATER_LABELS = ["rad1", "rad2"]


def generate_outputs(multi_label):
    """Returns a policy, a split with two images per study, and a float32 prediction for it."""
    rng, rows = np.random.default_rng(0), np.arange(ROW_COUNT)
    tree = sevjax.load_hierarchy({"Lesion": ["Mass", "=Nodule"], "No Finding": []})
    policy = sevjax.Policy(tree, multi_label, reads_node_columns=True)
    probabilities = rng.dirichlet([0.3] * 3, ROW_COUNT).astype(np.float32)
    targets = np.eye(3, dtype=np.float32)[rng.integers(0, 3, ROW_COUNT // 2).repeat(2)]
    targets[:2] = -1
    metadata = {
        "view": ["AP ", None] * (ROW_COUNT // 2),
        "age": np.where(rows % 5, 20.0 + rows, np.nan),
        "study": (rows // 2 % 2).astype(str),
        "site": rows // 8,
    }
    ids, patients = (np.array([f"-{key}a" for key in keys], object) for keys in (rows, rows // 4))
    prediction = Prediction(
        probabilities=probabilities,
        node_marginals=policy.compute_raw_marginals(probabilities),
        aleatoric=probabilities / 2,
        epistemic=probabilities / 9,
        entropy=np.zeros(ROW_COUNT),
        mutual_information=np.zeros(ROW_COUNT),
        is_sampled=True,
    )
    return policy, Split(ids, patients, targets, pd.DataFrame(metadata), rows, rows), prediction


def assert_examples_equal(actual, expected):
    for field in dataclasses.fields(expected):
        values = getattr(actual, field.name), getattr(expected, field.name)
        if isinstance(values[1], pd.DataFrame):
            pd.testing.assert_frame_equal(*values)
        elif isinstance(values[1], pd.Series):
            pd.testing.assert_series_equal(*values, check_names=False)
        else:
            np.testing.assert_equal(*values, err_msg=field.name)


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize("unit", ["image", "study"])
def test_in_memory_examples_equal_those_read_from_written_tables(multi_label, unit, tmp_path):
    policy, split, prediction = generate_outputs(multi_label)
    directory, task = RunDirectory(tmp_path), "multi-label" if multi_label else "single-label"
    write_tables(*directory.get_table_files(), split, prediction, policy)
    options = ReadOptions(task=task, trust_nodes=True, group_by=["Site"], unit=unit)
    expected = read_examples(*directory.get_table_files(), policy.hierarchy, options)
    assert_examples_equal(build_examples(prediction, split, policy, ["Site"], unit), expected)

    # Stored rows are paired by id.
    pd.read_csv(directory.truth_file, dtype=str)[::-1].to_csv(directory.truth_file, index=False)
    expected = build_examples(prediction, split, policy, unit=unit)
    assert_examples_equal(read_run_examples(directory, policy, unit=unit), expected)


def test_non_finite_outputs_and_edited_tables_are_rejected(tmp_path):
    policy, split, prediction = generate_outputs(multi_label=True)
    with pytest.raises(sevjax.InputError, match="column 'Mass': a probability is not finite"):
        build_examples(prediction.replace(probabilities=split.targets * np.nan), split, policy)
    directory = RunDirectory(tmp_path)
    write_tables(*directory.get_table_files(), split, prediction, policy)
    truth = pd.read_csv(directory.truth_file, dtype=str)
    for edited in truth[1:], truth.drop(columns="Mass"), pd.concat([truth, truth[:1]]):
        edited.to_csv(directory.truth_file, index=False)
        with pytest.raises(sevjax.InputError, match="test tables in"):
            read_run_examples(directory, policy)


def test_labels_named_like_rater_columns_work_after_training(tmp_path):
    features = np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
    data_file = tmp_path / "features.npz"
    truth = (features[:, :2] > 0).astype(np.int8)
    np.savez(data_file, features=features, truth=truth, labels=RATER_LABELS)
    settings = {
        "data.name": "features",
        "data.dir": str(data_file),
        "data.folds": 2,
        "model.name": "linear",
        "model.pretrained": False,
        "train.epochs": 1,
        "train.batch_size": 16,
        "evaluation.unfamiliar_images": 0,
    }
    runs = [tmp_path / "fold1", tmp_path / "fold2"]
    for fold, directory in enumerate(runs, 1):
        report = run(resolve(default_config(), settings | {"data.fold": fold}), directory)
        assert report["labels"] == RATER_LABELS

    policy = sevjax.calibrate(runs[1], miss_cost=9)
    assert len(sevjax.predict(runs[1], features, policy=policy)) == 120
    cohorts = sevjax.evaluate(runs[1], split="test")["external"]
    assert cohorts["internal"]["auroc"] == cohorts["external"]["auroc"]
    (summary,) = build_grid(runs)["cross_validation"]
    assert (summary["pooled"]["labels"], summary["pooled"]["examples"]) == (RATER_LABELS, 120)
