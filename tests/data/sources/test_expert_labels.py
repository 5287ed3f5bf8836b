"""The radiologist-labeled test tables, in the layouts of CheXlocalize and MIMIC-CXR-JPG 2.1."""

import numpy as np
import pandas as pd
import pytest

from sevjax.errors import InputError

EXPERT_TARGETS = np.random.default_rng(1).integers(2, size=(3, 14))


def test_chexpert_expert_split_reads_chexlocalize_labels(
    write_source, load_source, source_contents
):
    root = write_source("chexpert")
    with pytest.raises(InputError, match=r"test_labels\.csv"):
        load_source("chexpert", root, split="expert")
    views = "frontal", "lateral", "frontal"
    paths = [f"test/patient6474{row}/study1/view1_{view}.jpg" for row, view in enumerate(views)]
    directory = root / "chexlocalize" / "CheXpert"
    for row, path in enumerate(paths):
        source_contents.save(directory / path, 45 + row)
    pd.DataFrame(EXPERT_TARGETS, pd.Index(paths, name="Path"), source_contents.labels).to_csv(
        directory / "test_labels.csv"
    )
    official, expert = (
        load_source("chexpert", root, split=split) for split in ("official", "expert")
    )
    assert "test_labels.csv was not read" in official.notice
    assert source_contents.rows(expert.test).tolist() == [45, 47]
    np.testing.assert_array_equal(expert.test.targets, EXPERT_TARGETS[[0, 2]])
    np.testing.assert_array_equal(expert.train.ids, official.train.ids)


def test_mimic_expert_split_reads_radiologist_labels(write_source, load_source, source_contents):
    root = write_source("mimic_cxr")
    with pytest.raises(InputError, match="test-set-labeled"):
        load_source("mimic_cxr", root, split="expert")
    names = [label.replace("Lung Opacity", "Airspace Opacity") for label in source_contents.labels]
    studies = pd.Index([50414267 + 18, 50414267 + 16], name="study_id")
    pd.DataFrame(EXPERT_TARGETS[:2], studies, names).to_csv(
        root / "mimic-cxr-2.1.0-test-set-labeled.csv"
    )
    official, expert = (
        load_source("mimic_cxr", root, split=split) for split in ("official", "expert")
    )
    assert "test-set-labeled.csv was not read" in official.notice
    assert source_contents.rows(expert.test).tolist() == [32, 33, 36, 37]
    np.testing.assert_array_equal(expert.test.targets, EXPERT_TARGETS[[1, 1, 0, 0]])
    assert expert.excluded_counts["in a test study that no radiologist labelled"] == 4
    np.testing.assert_array_equal(expert.train.targets, official.train.targets)
