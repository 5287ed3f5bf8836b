"""Tests initialization from trained weights: PyTorch's, another run's, or several runs'."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file
from scipy.special import expit

import sevjax
from sevjax.core.heads import LossOptions, make_head
from sevjax.data.dataset import load_dataset
from sevjax.errors import InputError
from sevjax.experiment.saved_model import SavedModel
from sevjax.models.architectures import ARCHITECTURES, Architecture
from sevjax.models.backbones.vit import DINOV2, resize_position_embeddings, vit
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL
from sevjax.models.pretrained import to_torch_name
from sevjax.training.context import TrainContext
from sevjax.training.initialization import (
    TrainedHead,
    get_output_names,
    init_weights,
    transfer_head,
)
from sevjax.training.run import run

RNG = np.random.default_rng(0)
EDGES = [("Lesion", ""), ("Mass", "Lesion"), ("Nodule", "Lesion"), ("Edema", ""), ("Normal", "")]


def make_test_head(loss, labels, multi_label=True):
    targets = np.eye(len(labels))[RNG.integers(0, len(labels), 30)]
    return make_head(LossOptions(loss), sevjax.Hierarchy(labels, EDGES), multi_label, targets)


def make_trained_head(head):
    kernel, bias = RNG.normal(size=(3, head.size)), RNG.normal(size=head.size)
    return TrainedHead(
        source_name="old",
        weights={HEAD_KERNEL: kernel, HEAD_BIAS: bias},
        outputs=get_output_names(head),
        head=head,
    )


def compute_probabilities(head, kernel, bias):
    table = head.probabilities(np.eye(3) @ kernel + bias)
    return pd.DataFrame(np.asarray(table), columns=head.hierarchy.labels)


@pytest.mark.parametrize(
    ("old_loss", "new_loss"),
    [("bce", "weighted_bce"), ("weighted_bce", "weighted_bce"), ("tree_bce", "tree_bce")],
)
def test_transfer_preserves_probabilities_in_any_label_order(old_loss, new_loss):
    old, head = (
        make_trained_head(make_test_head(old_loss, ["Mass", "Nodule", "Edema"])),
        make_test_head(new_loss, ["Edema", "Mass", "Nodule"]),
    )
    transfer = transfer_head(old, head)
    after = compute_probabilities(head, *transfer.weights.values())
    before = compute_probabilities(old.head, *old.weights.values())
    assert transfer.is_exact
    np.testing.assert_allclose(after, before[after.columns], rtol=1e-5)


def test_new_label_is_initialized_to_base_rate():
    old, head = (
        make_trained_head(make_test_head("bce", ["Mass", "Nodule"])),
        make_test_head("bce", ["Edema", "Mass"]),
    )
    weights, transferred, initialized, is_exact = transfer_head(
        old._replace(outputs=("MASS", "")), head
    )
    assert (transferred, initialized, is_exact) == (["Mass"], ["Edema"], False)
    np.testing.assert_allclose(
        weights[HEAD_KERNEL].T, [[0, 0, 0], old.weights[HEAD_KERNEL][:, 0]], rtol=1e-6
    )
    assert expit(weights[HEAD_BIAS][0]) == pytest.approx(head.base_rates[0])


def test_sigmoid_transfers_to_two_class_softmax():
    old, head = (
        make_trained_head(make_test_head("bce", ["Mass", "Edema"])),
        make_test_head("auto", ["Normal", "Edema"], False),
    )
    transfer = transfer_head(old, head)
    after = compute_probabilities(head, *transfer.weights.values())
    assert transfer.is_exact
    np.testing.assert_allclose(
        after["Edema"], expit(old.weights[HEAD_KERNEL] + old.weights[HEAD_BIAS])[:, 1], rtol=1e-5
    )


def test_transfer_between_loss_types_is_inexact():
    old = make_trained_head(make_test_head("tree_bce", ["Mass", "Nodule"]))
    transfer = transfer_head(old, make_test_head("bce", ["Mass", "Nodule"]))
    assert transfer.transferred == ["Mass", "Nodule"] and not transfer.is_exact
    with pytest.raises(InputError, match="2 outputs named 'mass'"):
        transfer_head(old._replace(outputs=("Mass", "mass", "")), old.head)


@pytest.fixture(scope="module")
def imported(make_experiment, deterministic_run, tmp_path_factory):
    """Returns settings that import the LeNet of `point_run` in PyTorch's layout, scaled to ±4."""
    model = SavedModel.load(deterministic_run)
    weights = dict(model.posterior.weights)
    weights["params/trunk/conv1/kernel"] = weights["params/trunk/conv1/kernel"] / 4
    tensors = {}
    for path, array in weights.items():
        if "/head/" in path:
            path, array = path.replace("head", "head/classifier"), array[..., ::-1]
        array = np.moveaxis(array, (-1, -2), (0, 1)) if array.ndim > 1 else array
        tensors[to_torch_name(path)] = np.ascontiguousarray(array)
    file = tmp_path_factory.mktemp("imported") / "custom.safetensors"
    save_file(tensors, file)
    return {
        "model.pretrained": True,
        "model.weights": file,
        "model.labels": ",".join(model.head.hierarchy.labels[::-1]).upper(),
        "model.input_scaling": "-4,4",
        "train.epochs": 0,
    }


def initialize_run(experiment, tmp_path):
    context = TrainContext.from_experiment(experiment, load_dataset(experiment.data), tmp_path)
    return context, init_weights(context)


def test_imported_classifier_is_evaluated_without_training(
    make_experiment, imported, deterministic_run, tmp_path
):
    run(make_experiment(imported | {"train.scope": "head"}), tmp_path / "run")
    images = RNG.integers(0, 256, (3, 16, 16, 1), np.uint8)
    actual, original = (
        sevjax.load_run(directory).sample(images)
        for directory in (tmp_path / "run", deterministic_run)
    )
    np.testing.assert_allclose(actual, original, atol=1e-5)
    # A later run inherits the input scaling along with the weights.
    context, _ = initialize_run(make_experiment({"train.start_from": tmp_path / "run"}), tmp_path)
    assert context.network.classifier.scaling.std == (0.125,)
    with pytest.raises(InputError, match=r"another model\.input_scaling"):
        initialize_run(
            make_experiment({"train.start_from": tmp_path / "run", "model.input_scaling": "0,1"}),
            tmp_path,
        )


def test_replaced_head_logs_warning(make_experiment, imported, tmp_path, caplog):
    _, weights = initialize_run(
        make_experiment(imported | {"model.labels": "", "train.epochs": 1}), tmp_path
    )
    assert not weights[HEAD_KERNEL].any()
    assert "is replaced by a new one. To keep it, name" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.labels": ""}, "has no head for this data's labels"),
        ({"model.labels": "Mass,Edema"}, r"has 2 names, but the head .* outputs"),
        ({"model.input_scaling": "own"}, "has no config that"),
        ({"loss.name": "tree_bce"}, "used without training.*has no output for"),
    ],
)
def test_incompatible_imported_model_raises(change, message, make_experiment, imported, tmp_path):
    with pytest.raises(InputError, match=message):
        initialize_run(make_experiment(imported | change), tmp_path)


@pytest.fixture(scope="module")
def small_transformer():
    entry = Architecture(lambda rate: vit(DINOV2, 8, 64, 2, rate), has_stochastic_depth=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "dinov2_small", entry)
        yield {"model.name": "dinov2_small", "data.image_size": 24}


@pytest.fixture(scope="module")
def transformer_run(make_experiment, small_transformer, tmp_path_factory):
    """Returns a Bayesian transformer run that uses every component of the tuned recipe."""
    run_directory = tmp_path_factory.mktemp("transformer")
    settings = {"train.recipe": "tuned", "train.epochs": 1, "model.input_scaling": "imagenet"}
    bayesian = {"inference.method": "mean_field", "inference.fit": "joint"}
    run(make_experiment(small_transformer | settings | bayesian), run_directory)
    return run_directory


def test_transformer_has_bayesian_attention_and_per_patch_maps(transformer_run):
    model = sevjax.load_run(transformer_run)
    assert sum(".attention." in path for path in model.saved_model.posterior.sigmas) == 8
    assert model.maps(np.zeros((1, 24, 24, 1), np.uint8)).shape[:4] == (4, 1, 3, 3)


def test_run_fine_tunes_to_other_labels_loss_and_image_size(
    make_experiment, small_transformer, transformer_run, tmp_path
):
    old = SavedModel.load(transformer_run)
    labels, before = old.head.hierarchy.labels, old.posterior.weights
    other = {"data.labels": f"{labels[2]},{labels[0]}", "data.image_size": 16, "loss.name": "hxe"}
    settings = small_transformer | other | {"train.start_from": transformer_run}
    context, weights = initialize_run(make_experiment(settings), tmp_path)
    assert jax.tree.map(np.shape, weights) == {
        path: leaf.shape for path, leaf in context.network.shapes.items()
    }
    np.testing.assert_array_equal(weights[HEAD_KERNEL][:, :2], before[HEAD_KERNEL][:, [2, 0]])
    path = f"params/trunk/{DINOV2.positions}"
    np.testing.assert_array_equal(
        weights[path], resize_position_embeddings(before[path], 5, DINOV2)
    )


def test_mixed_ensemble_members_match_standalone_predictions(
    make_experiment, deterministic_run, transformer_run, tmp_path
):
    settings = {
        "inference.method": "ensemble",
        "inference.member_runs": (deterministic_run, transformer_run),
    }
    with pytest.raises(InputError, match=r"--config\.data\.image_size=24"):
        run(make_experiment(settings), tmp_path)
    report = run(make_experiment(settings | {"data.image_size": 24}), tmp_path)
    assert report["model"] == "lenet5 + dinov2_small"
    images = RNG.integers(0, 256, (2, 24, 24, 1), np.uint8)
    samples, x = sevjax.load_run(tmp_path).sample(images), images / 127.5 - 1
    resized = jax.image.resize(x, (2, 16, 16, 1), "linear")
    for sample, run_directory, pixels in zip(
        samples, (deterministic_run, transformer_run), (resized, x), strict=True
    ):
        member = sevjax.load_run(run_directory)
        logits, _ = jax.jit(member.network.apply)(member.saved_model.posterior.weights, pixels)
        np.testing.assert_allclose(sample, expit(logits), atol=1e-5)
    assert len(json.loads((tmp_path / "model.json").read_text())["blueprints"]) == 2
    with pytest.raises(InputError, match="Name its members' runs"):
        initialize_run(make_experiment({"train.start_from": tmp_path}), tmp_path)
