"""A re-encoded or resized image is a duplicate, between splits and against a run's record."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sevjax.data import perceptual_hash
from sevjax.data.dataset import hold_out_calibration_split, load_dataset, reload_dataset
from sevjax.data.options import DataOptions, LegacyOptions
from sevjax.errors import InputError
from sevjax.experiment.leakage import find_overlap, validate_no_leakage, write_leakage_record

# The (suffix, size, JPEG quality) of each re-encoding.
VARIANTS = [("jpg", (160, 160), 75), ("jpg", (160, 160), 30), ("png", (80, 96), 0)]
VARIANTS += [("jpg", (333, 301), 90)]
ORIGINAL_COUNT = 24


def make_image(seed):
    """Returns a shared pattern with a bright frame, plus a weaker texture that `seed` selects."""
    shared, own = (np.random.default_rng(key).uniform(0, 1, (20, 20)) for key in (999, seed))
    image = Image.fromarray(np.uint8(40 + 60 * shared + 80 * own))
    pixels = np.array(image.resize((160, 160), Image.Resampling.BICUBIC))
    pixels[:6] = pixels[:, :6] = 255
    return Image.fromarray(pixels)


def write_images(root, original_seeds=(), variant_seeds=(), **columns):
    """Writes a table of the originals and then the re-encodings, and returns its options."""
    root.mkdir(exist_ok=True)
    names = [f"{seed}.png" for seed in original_seeds]
    for seed, name in zip(original_seeds, names, strict=True):
        make_image(seed).save(root / name)
    for seed in variant_seeds:
        suffix, size, quality = VARIANTS[seed % len(VARIANTS)]
        names.append(f"variant{seed}.{suffix}")
        make_image(seed).resize(size).save(root / names[-1], quality=quality)
    table = pd.DataFrame({"path": names, "label": np.arange(len(names)) % 2, **columns})
    table.to_csv(root / "labels.csv", index=False)
    return DataOptions(name="table", dir=str(root), image_size=64)


def write_record(run_path, dataset, calibration=None):
    run_path.mkdir()
    (run_path / "model.json").write_text("{}")
    write_leakage_record(run_path, dataset, [], calibration)
    return run_path


def test_near_duplicates_share_split_at_any_image_size(tmp_path):
    options = write_images(tmp_path, range(ORIGINAL_COUNT), range(8))
    datasets = [load_dataset(dataclasses.replace(options, image_size=size)) for size in (8, 96)]
    assert datasets[0].fingerprint == datasets[1].fingerprint
    assert datasets[0].duplicate_count == 8
    splits = datasets[0].splits.values()
    seeds = [{name.removeprefix("variant")[:-4] for name in split.ids} for split in splits]
    assert sum(map(len, seeds)) == ORIGINAL_COUNT


def test_near_duplicates_across_predefined_splits_are_rejected(tmp_path):
    split = ["train"] * ORIGINAL_COUNT + ["test"] * 6
    options = write_images(tmp_path, range(ORIGINAL_COUNT), [0, 1, 2, 3, 50, 51], split=split)
    with pytest.raises(InputError, match=r"train \(0\.png\) and test \(variant0\.jpg\); 4 image"):
        load_dataset(options)
    dropped = load_dataset(dataclasses.replace(options, copies="drop"))
    assert dropped.excluded_counts == {"as copies": 4}
    fingerprint = load_dataset(LegacyOptions(**vars(options))).fingerprint
    for stored in {"fingerprint": fingerprint}, {"fingerprint": fingerprint, "duplicates": 0}:
        assert reload_dataset(options, stored).fingerprint == fingerprint
    with pytest.raises(InputError, match="the same image"):
        reload_dataset(options, {"fingerprint": "0123"})


def test_record_matches_near_duplicates_and_older_record_matches_exactly(tmp_path):
    original = load_dataset(write_images(tmp_path / "original", range(ORIGINAL_COUNT)))
    remaining, calibration = hold_out_calibration_split(original, 0.3, seed=0)
    run = write_record(tmp_path / "run", remaining, calibration)
    options = write_images(tmp_path / "external", variant_seeds=range(2 * ORIGINAL_COUNT))
    external = load_dataset(dataclasses.replace(options, image_size=100, channels=3))
    names = [name.removeprefix("variant")[:-4] + ".png" for name in external.train.ids]
    is_fitted = np.isin(names, [*remaining.train.ids, *remaining.validation.ids])
    is_used = is_fitted | np.isin(names, calibration.ids)
    assert find_overlap(run, external.train).images.tolist() == is_used.tolist()
    assert (find_overlap(run, external.train, weights_only=True).images == is_fitted).all()
    with pytest.raises(InputError, match="trained or validated on"):
        validate_no_leakage(str(run), dataclasses.replace(external, test=external.train))

    record = json.loads((run / "seen.json").read_text())
    assert {len(text) for text in record["parts"][0].pop("perceptual")} == {64}
    (run / "seen.json").write_text(json.dumps(record))
    assert find_overlap(run, original.train).images.all()
    assert not find_overlap(run, external.train).images.any()


def test_similar_pairs_match_brute_force():
    rng = np.random.default_rng(0)
    bits = rng.random((600, 256)) < 0.5
    bits[300:] = bits[:300] ^ (rng.random((300, 256)) < np.linspace(0, 0.1, 300)[:, None])
    distances = (bits[:, None] != bits[None]).sum(axis=-1)
    pairs = perceptual_hash.find_similar_pairs(np.packbits(bits, axis=1), 40)
    assert pairs.tolist() == np.argwhere(np.triu(distances <= 40, 1)).tolist()


def test_nih_patients_never_match_and_reencoded_images_do(real_data, tmp_path):
    root = real_data / "chestxray14"
    dataset = load_dataset(DataOptions(dir=str(root), image_size=64))
    assert (
        dataset.fingerprint == load_dataset(LegacyOptions(dir=str(root), image_size=64)).fingerprint
    )
    assert sum(dataset.build_summary()["patients"].values()) == 3319
    assert list(dataset.build_summary()["sizes"].values()) == [3490, 387, 1239]
    run = write_record(tmp_path / "run", dataset)
    assert not find_overlap(run, dataset.test).patients.any()
    for index, name in enumerate(dataset.train.ids[::70]):
        (directory := tmp_path / "external" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        with Image.open(root / "images" / name) as image:
            image.resize((150, 150) if index % 2 else image.size).save(directory / name, quality=60)
    external = load_dataset(DataOptions(name="folders", dir=str(tmp_path / "external")))
    assert all(find_overlap(run, split).images.all() for split in external.splits.values())
