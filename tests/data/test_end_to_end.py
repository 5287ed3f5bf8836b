"""Each source trains and reports, and its run scores every test image once."""

import numpy as np
import pytest

from sevjax.config import default_config, resolve
from sevjax.data.dataset import load_dataset
from sevjax.tables.io import parse_numeric_columns, read_table
from sevjax.training.run import run

TINY = {
    "model.name": "lenet5",
    "model.pretrained": False,
    "data.image_size": 16,
    "train.epochs": 1,
    "train.batch_size": 6,
    "train.augmentation": 0.0,
    "evaluation.unfamiliar_images": 0,
}


def train_and_check(workdir, name, directory, **settings):
    overrides = {"data.name": name} | ({"data.dir": str(directory)} if directory else {})
    overrides |= {f"data.{key}": value for key, value in settings.items()}
    experiment = resolve(default_config(), TINY | overrides)
    report, data = run(experiment, workdir), load_dataset(experiment.data)
    assert (report["data"]["name"], report["examples"]) == (name, len(data.test))
    assert report["data"]["left_out"] == data.excluded_counts
    assert 0 <= report["auroc"]["macro"] <= 1
    truth, predictions = (read_table(workdir / f"{stem}.csv") for stem in ("truth", "predictions"))
    assert truth.iloc[:, 0].tolist() == predictions.iloc[:, 0].tolist() == data.test.ids.tolist()
    np.testing.assert_array_equal(parse_numeric_columns(truth, data.labels), data.test.targets)
    assert np.isfinite(parse_numeric_columns(predictions, data.labels)).all()
    return report


@pytest.mark.parametrize(
    "name", ["chexpert", "chestxray14", "mimic_cxr", "chestmnist", "mnist", "folders", "tfds"]
)
def test_each_source_trains_and_reports(write_source, tmp_path, name):
    uncertain = "smoothed" if name == "mimic_cxr" else "ignore"
    train_and_check(tmp_path / "run", name, write_source(name), uncertain=uncertain)


def test_table_with_hierarchy_and_missing_image_trains(write_source, tmp_path):
    root = write_source("table")
    (root / "scans" / "33.png").unlink()
    tree = str(root / "tree.csv")
    report = train_and_check(tmp_path / "run", "table", root, hierarchy=tree, skip_bad_images=True)
    assert (report["examples"], report["data"]["left_out"]) == (7, {"missing": 1})


def test_phantom_report_is_marked_synthetic(tmp_path):
    assert train_and_check(tmp_path / "run", "phantoms", "", max_images=40)["data"]["synthetic"]


@pytest.mark.parametrize("name", ["chestxray14", "mnist"])
def test_real_files_train_and_report(real_data, tmp_path, name):
    assert (
        train_and_check(tmp_path / "run", name, real_data / name, max_images=50)["examples"] == 50
    )
