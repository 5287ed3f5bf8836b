import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sevjax.api.runs import load_run, predict
from sevjax.cli import main
from sevjax.data.dataset import load_dataset
from sevjax.errors import InputError
from sevjax.prediction.predictor import UnreadableImageWarning
from sevjax.tables.io import read_table


@pytest.fixture(scope="module")
def images(make_experiment, tmp_path_factory):
    """A directory with the first 21 test images as files."""
    directory, test = tmp_path_factory.mktemp("images"), load_dataset(make_experiment().data).test
    for name, pixels in zip(test.ids, test.get_images(slice(21)), strict=False):
        Image.fromarray(pixels[..., 0]).save(directory / f"{name}.png")
    return directory


def test_copied_run_reproduces_its_stored_predictions(bayesian_run, images, tmp_path):
    shutil.copytree(bayesian_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    table = predict(tmp_path / "run", images)
    ids = table["path"].str.extract(r"(phantom_\d+)")[0]
    stored = pd.read_csv(bayesian_run / "predictions.csv", index_col="id").loc[ids]
    np.testing.assert_allclose(table[stored.columns], stored, atol=1e-5)
    for label in json.loads((bayesian_run / "report.json").read_text())["labels"]:
        total = table[f"aleatoric:{label}"] + table[f"epistemic:{label}"]
        np.testing.assert_allclose(total, table[label] * (1 - table[label]), atol=1e-6)


def test_prediction_is_independent_of_batch(bayesian_run, images):
    files = sorted(images.iterdir())
    batched = predict(bayesian_run, files[::-1]).set_index("path").select_dtypes("number")
    single = predict(bayesian_run, files[3]).set_index("path").select_dtypes("number")
    np.testing.assert_allclose(single, batched.loc[single.index], atol=1e-5)


def test_fewer_samples_are_a_prefix_of_more_samples(bayesian_run):
    image = np.full((1, 16, 16, 1), 90, np.uint8)
    few, many = (load_run(bayesian_run, samples=count).sample(image) for count in (3, 7))
    np.testing.assert_allclose(few, many[:3], rtol=1e-6)


def test_flag_rates_on_validation_images_match_config(make_experiment, bayesian_run, tmp_path):
    validation = load_dataset(make_experiment().data).validation
    for index, pixels in enumerate(validation.get_images(slice(None))):
        Image.fromarray(pixels[..., 0]).save(tmp_path / f"{index}.png")
    table = predict(bayesian_run, tmp_path)
    assert table["refer"].mean() == pytest.approx(0.2, abs=0.02)
    assert table["unfamiliar"].mean() == pytest.approx(0.05, abs=0.02)
    risks = table.groupby("refer")["expected_severity"]
    assert risks.min()[True] > risks.max()[False]


def test_unreadable_file_is_reported_and_others_are_scored(
    bayesian_run, images, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(next(images.iterdir()), "=1+1.png")
    (tmp_path / "truncated.png").write_bytes(b"\x89PNG")
    command = ["predict", str(bayesian_run), "truncated.png", "=1+1.png", "--out", "out.csv"]
    assert main([*command, "--pictures", "pictures"]) == 3
    assert "truncated.png" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("'=1+1.png,")
    assert read_table("out.csv")["path"].tolist() == ["=1+1.png"]
    assert len(list((tmp_path / "pictures").iterdir())) == 1
    with pytest.warns(UnreadableImageWarning, match="truncated.png"):
        assert len(predict(bayesian_run, ["truncated.png", "=1+1.png"])) == 1


def test_every_file_in_directory_is_scored_or_reported(deterministic_run, images, tmp_path, capsys):
    with Image.open(next(images.iterdir())) as image:
        for name, image_format in (
            ("a.jfif", None),
            ("b.jp2", None),
            ("IM1", "PNG"),
            ("1_c_cam.png", None),
        ):
            image.save(tmp_path / name, image_format)
    (tmp_path / "notes.txt").write_text("")
    (tmp_path / "phone.heic").write_text("")
    command = ["predict", str(deterministic_run), "--out", str(tmp_path / "out.csv")]
    assert main([*command, str(tmp_path / "IM1"), "--pictures", str(tmp_path / "pictures")]) == 0
    assert main([*command, str(tmp_path)]) == 3
    output = capsys.readouterr()
    assert "Scored 4 of 5 images" in output.out
    assert all(name in output.err for name in ("notes.txt", "phone.heic", "1_IM1_cam.png"))


def test_invalid_image_arrays_are_rejected(deterministic_run):
    model, images = load_run(deterministic_run), np.full((1, 16, 16, 1), 90, np.uint8)
    invalid_values = images / 255, images * 16.0, images - 99.0, images * np.nan, images > 0
    invalid_shapes = images[0], images[..., 0], images[:0], images[:, :8], images.repeat(3, -1)
    for invalid in *invalid_values, *invalid_shapes, [images[0], images[0, :8]]:
        for method in model.sample, model.maps:
            with pytest.raises(InputError, match=r"run\.decode"):
                method(invalid)
    np.testing.assert_array_equal(model.sample(np.float32(images)), model.sample(images))


def test_truncated_weights_error_states_the_fix(deterministic_run, tmp_path):
    directory = shutil.copytree(deterministic_run, tmp_path / "run")
    (directory / "model.safetensors").write_bytes(b"half")
    with pytest.raises(InputError, match=r"delete its report\.json"):
        load_run(directory)


@pytest.mark.parametrize(
    ("run_dir", "out", "message"),
    [
        ("{images}", "{tmp}/out.csv", "not a finished run"),
        ("{run}", "{run}/truth.csv", "a run's own files"),
        ("{run}", "{images}/first.png", "ends in .csv"),
    ],
)
def test_invalid_command_arguments_are_rejected(
    deterministic_run, images, tmp_path, capsys, run_dir, out, message
):
    paths = {"run": deterministic_run, "images": images, "tmp": tmp_path}
    assert (
        main(["predict", run_dir.format(**paths), str(images), "--out", out.format(**paths)]) == 1
    )
    assert message in capsys.readouterr().err


def test_arrays_match_files_and_features_are_head_inputs(deterministic_run, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 1), np.uint8)
    files = [tmp_path / f"{row}.png" for row in range(3)]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image[..., 0]).save(file)
    model = load_run(deterministic_run)
    table = model.predict(np.array(list(map(str, files))))
    pd.testing.assert_frame_equal(model.predict(images, ids=table["path"]), table)
    features, weights = model.features(tmp_path), model.saved_model.posterior.weights
    np.testing.assert_array_equal(
        model.features([files[2], files[0], files[2]]), features[[2, 0, 2]]
    )
    np.testing.assert_array_equal(model.features(images), features)
    logits = features @ weights["params/head/kernel"] + weights["params/head/bias"]
    labels = list(model.head.hierarchy.labels)
    np.testing.assert_allclose(table[labels], 1 / (1 + np.exp(-logits)), atol=1e-5)
    with pytest.raises(InputError, match=r"absent\.png"):
        model.features([tmp_path / "absent.png"])
