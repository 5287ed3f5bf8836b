"""The `features` source: its file formats, and complete training runs."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import sevjax
from sevjax.cli import main
from sevjax.config import default_config, load_config, resolve
from sevjax.data.dataset import load_dataset
from sevjax.data.options import DataOptions
from sevjax.errors import InputError
from sevjax.training.run import run

LABELS = ["Edema", "Pneumonia", "Fracture"]
RNG = np.random.default_rng(0)
LATENTS = RNG.normal(size=(400, 12))
FEATURES = (LATENTS * np.geomspace(0.01, 100, 12) + 50).astype(np.float32)
TARGETS = (LATENTS[:, :3] + RNG.logistic(size=(400, 3)) / 3 > 0.5).astype(int)
IDS, PATIENTS = np.array([f"e{row:03}" for row in range(400)]), np.arange(400) // 2
ARRAYS = {
    "features": FEATURES,
    "truth": TARGETS,
    "labels": LABELS,
    "ids": IDS,
    "patients": PATIENTS,
}
COLUMNS = pd.DataFrame({"id": IDS, "patient": PATIENTS} | dict(zip(LABELS, TARGETS.T, strict=True)))
WIDE = pd.DataFrame(FEATURES).add_prefix("f").sort_index(axis=1)


def save_features(directory, content):
    if isinstance(content, dict):
        np.savez(
            directory / "data.npz",
            **{key: value for key, value in content.items() if value is not None},
        )
        return directory / "data.npz"
    content.to_parquet(directory / "data.parquet")
    return directory / "data.parquet"


def load_features(directory, content, **options):
    return load_dataset(DataOptions("features", str(save_features(directory, content)), **options))


@pytest.mark.parametrize(
    "content",
    [
        ARRAYS,
        ARRAYS
        | {"truth": None, "labels": TARGETS.astype(bool), "label_names": np.array(LABELS, "S")},
        ARRAYS
        | {"features": None, "Embeddings": np.float64(FEATURES), "truth": np.float32(TARGETS)},
        COLUMNS.assign(vector=list(FEATURES)),
        pd.concat([COLUMNS, WIDE], axis=1),
        pd.concat([WIDE, COLUMNS], axis=1).set_index("id").rename_axis(None),
    ],
)
def test_all_layouts_give_same_features_and_labels(tmp_path, content):
    dataset = load_features(tmp_path, content)
    assert dataset.labels == tuple(LABELS) and dataset.channels == 12
    assert sum(map(len, dataset.splits.values())) == 400
    assert not set(dataset.train.patients) & set(dataset.test.patients)
    for split in dataset.splits.values():
        rows = np.searchsorted(IDS, split.ids.astype(str))
        np.testing.assert_array_equal(split.get_images(slice(None))[:, 0, 0], FEATURES[rows])
        np.testing.assert_array_equal(split.targets, TARGETS[rows])


def test_class_indices_splits_and_unknown_classes_are_read(tmp_path):
    classes = np.where(np.arange(400) % 10 == 0, -1, LATENTS[:, :3].argmax(1))
    splits = np.array(["train", "val", "test", "train"])[PATIENTS % 4]
    dataset = load_features(tmp_path, ARRAYS | {"truth": classes, "split": splits})
    rows = np.flatnonzero((splits == "test") & (classes >= 0))
    assert not dataset.multi_label and dataset.excluded_counts == {"class not known": 40}
    np.testing.assert_array_equal(dataset.test.get_images(slice(None))[:, 0, 0], FEATURES[rows])
    class_names = np.array(dataset.labels)[dataset.test.targets.argmax(1)]
    np.testing.assert_array_equal(class_names, np.array(LABELS)[classes[rows]])


def test_duplicates_stay_in_one_split(tmp_path):
    dataset = load_features(
        tmp_path, ARRAYS | {"features": np.tile(FEATURES[:200], (2, 1)), "patients": None}
    )
    train, test = (
        {row.tobytes() for row in split.get_images(slice(None))}
        for split in (dataset.train, dataset.test)
    )
    assert dataset.duplicate_count == 200 and not train & test


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARRAYS | {"features": None}, "no array 'features'"),
        (ARRAYS | {"features": np.where(LATENTS > 3, np.inf, FEATURES)}, "holds inf in row"),
        (ARRAYS | {"truth": None}, "no array 'truth'"),
        (ARRAYS | {"truth": TARGETS[1:]}, "for 400 rows"),
        (ARRAYS | {"labels": LABELS[:2]}, "2 distinct names"),
        (ARRAYS | {"patients": PATIENTS[1:]}, "one entry for each"),
        (ARRAYS | {"ids": PATIENTS}, "is also on"),
        (ARRAYS | {"ids": IDS.astype(object)}, "dtype=str"),
        (ARRAYS | {"patients": None, "person_id": PATIENTS}, "data.patient_column"),
        (ARRAYS | {"split": np.array(["train", "test"] * 200)}, "in two splits"),
        (COLUMNS, "needs a column 'features'"),
        (
            COLUMNS.assign(features=[*FEATURES[:-1], FEATURES[-1, 1:]]),
            "row 400, column 'features' has 11",
        ),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_features(tmp_path, content)


def test_image_settings_are_overridden_or_rejected():
    flags = {"data.name": "features", "data.dir": "file.npz"}
    experiment = resolve(load_config("configs/bnn_densenet.py"), flags)
    assert experiment.model.name == "linear" and not experiment.train.augmentation
    with pytest.raises(InputError, match=r"train\.augmentation is set for images"):
        resolve(default_config(), flags | {"train.augmentation": 1})


def test_synthetic_ecg_findings_are_linearly_predictable():
    dataset = load_dataset(resolve(load_config("configs/features.py")).data)
    train, test = (
        split.get_images(slice(None))[:, 0, 0] for split in (dataset.train, dataset.test)
    )
    weights = np.linalg.lstsq(train - train.mean(0), dataset.train.targets)[0]
    assert dataset.synthetic and sevjax.load_hierarchy(dataset.hierarchy).labels == dataset.labels
    assert min(roc_auc_score(dataset.test.truth, test @ weights, average=None)) > 0.7


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    file = save_features(tmp_path_factory.mktemp("features"), ARRAYS)
    flags = {"data.dir": file, "data.hierarchy": "chexpert", "train.epochs": 4}
    flags |= {"train.batch_size": 16, "train.learning_rate": 0.1}
    experiment = resolve(load_config("configs/features.py"), flags)
    return file, file.parent / "run", run(experiment, file.parent / "run"), experiment


def test_run_on_unscaled_features_matches_logistic_regression(trained_run):
    *_, report, experiment = trained_run
    dataset = load_dataset(experiment.data)
    train, test = (
        np.searchsorted(IDS, split.ids.astype(str)) for split in (dataset.train, dataset.test)
    )
    baseline_scores = [
        LogisticRegression().fit(LATENTS[train], targets[train]).decision_function(LATENTS[test])
        for targets in TARGETS.T
    ]
    assert report["auroc"]["macro"] == pytest.approx(
        roc_auc_score(TARGETS[test], np.transpose(baseline_scores)), abs=0.02
    )
    assert report["inference"]["method"] == "laplace" and report["uncertainty"]["epistemic"] > 0


def test_files_arrays_and_cli_reproduce_run_predictions(trained_run, tmp_path):
    file, directory, *_ = trained_run
    model, stored = (
        sevjax.load_run(directory),
        pd.read_csv(directory / "predictions.csv", index_col="id"),
    )
    table = model.predict(file)
    np.testing.assert_allclose(
        table.set_index("path").loc[stored.index, LABELS], stored[LABELS], atol=1e-4
    )
    pd.testing.assert_frame_equal(model.predict(FEATURES, ids=IDS), table)
    pd.testing.assert_frame_equal(model.predict(WIDE.set_axis(IDS)), table)
    new_file, output_path = (
        save_features(tmp_path, pd.DataFrame({"features": list(FEATURES)})),
        tmp_path / "output.csv",
    )
    assert main(["predict", str(directory), str(new_file), "--out", str(output_path)]) == 0
    np.testing.assert_allclose(pd.read_csv(output_path)[LABELS], table[LABELS], atol=1e-4)
    posterior = sevjax.laplace(model.features(FEATURES), TARGETS, "chexpert", labels=LABELS)
    assert list(posterior.predict(model.features(file)).columns) == list(table.columns)
    with pytest.raises(InputError, match=r"must be \[examples, 12\]"):
        model.predict(FEATURES[:, 1:])


def test_shifted_features_are_flagged_per_patient(trained_run, tmp_path):
    file, directory, *_ = trained_run
    shifted_file = save_features(tmp_path, ARRAYS | {"features": FEATURES + 2 * FEATURES.std(0)})
    in_distribution, shifted = (sevjax.predict(directory, path) for path in (file, shifted_file))
    assert in_distribution["unfamiliar"].mean() < 0.15 and shifted["unfamiliar"].mean() > 0.95
    assert shifted.attrs["shift"]["shifted"] and shifted.attrs["shift"]["patients"] == 200


def test_evaluation_requires_matching_feature_count(trained_run, tmp_path):
    _, directory, report, _ = trained_run
    assert sevjax.evaluate(directory, split="test")["clinical"] == report["clinical"]
    narrow_file = save_features(tmp_path, ARRAYS | {"features": ARRAYS["features"][:, :2]})
    with pytest.raises(InputError, match="has 2 features per example"):
        sevjax.evaluate(directory, narrow_file)
