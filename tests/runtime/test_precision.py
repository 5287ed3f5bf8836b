"""Tests that float32 matmuls keep full precision on every device, whatever JAX's default is."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest

from sevjax.bayes.posteriors import MeanField
from sevjax.data.dataset import load_dataset
from sevjax.experiment.saved_model import build_network
from sevjax.models import network as networks
from sevjax.models.lowering import primitives
from sevjax.models.lowering.primitives import on_cpu
from sevjax.models.network import HEAD_KERNEL, STAGES
from sevjax.runtime.devices import use_full_precision
from sevjax.training.context import TrainContext
from sevjax.training.initialization import make_prior
from sevjax.training.last_layer import LastLayer
from sevjax.training.steps import VarianceFitter, make_weight_fitter


@pytest.fixture(autouse=True)
def jax_default_precision():
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture(scope="module")
def context(make_experiment, tmp_path_factory):
    experiment = make_experiment({"inference.method": "mean_field"})
    return TrainContext.from_experiment(
        experiment, load_dataset(experiment.data), tmp_path_factory.mktemp("run")
    )


@pytest.fixture(scope="module")
def weights(context):
    rng = np.random.default_rng(0)
    return {
        path: rng.normal(0, 0.1, leaf.shape).astype(np.float32)
        for path, leaf in context.network.shapes.items()
    }


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_every_matmul_of_both_steps_requests_highest_precision(context, weights, platform):
    train = context.dataset.train
    batch = {"image": train.get_images(np.arange(16)), "target": train.targets[:16]}
    prior = make_prior(context, weights, context.network.get_kernel_paths())
    bases = {HEAD_KERNEL: np.eye(len(weights[HEAD_KERNEL]), dtype=np.float32)}
    for fitter, arguments in (
        (make_weight_fitter(context), (prior,)),
        (VarianceFitter(context), (bases, prior)),
    ):
        state = fitter.init_state(weights, *arguments)
        traced = context.sampler.devices.jit(fitter.step).trace(state, batch)
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
        assert len(products) > 10 and all("HIGHEST" in product for product in products)


def test_prediction_matches_float64(context, weights):
    """The error would be about 1e-3 in TF32, and 1e-2 in bfloat16."""
    sampler, network = context.sampler, context.network
    images = np.random.default_rng(1).uniform(-1, 1, (64, *network.image_shape)).astype(np.float32)
    posterior = MeanField(weights, {HEAD_KERNEL: np.zeros_like(weights[HEAD_KERNEL])})
    logits = next(sampler.sample_outputs(posterior, [sampler.devices.shard(images)], 2))[0]

    def apply_layer_in_float64(layer, x):
        kernel, bias = (weights[layer.path.replace("kernel", name)] for name in ("kernel", "bias"))
        x, kernel = np.asarray(x, np.float64), kernel.astype(np.float64)
        if kernel.ndim == 2:
            return np.float32(x @ kernel + bias)
        edge = (layer.module.padding,) * 2
        padded = np.pad(x, ((0, 0), edge, edge, (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[:2], (1, 2))
        return np.float32(np.einsum("byxirc,rcio->byxo", windows, kernel) + bias)

    expected = network.apply(weights, images, hook=apply_layer_in_float64)[0]
    np.testing.assert_allclose(logits, expected, atol=3e-6 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_numpyro_evaluates_model_in_float32(method, monkeypatch):
    class TraceCaptured(Exception):
        pass

    def capture_trace(self, rotated, *_):
        raise TraceCaptured(str(jax.make_jaxpr(lambda x: x @ x.mT)(rotated)))

    def compute_loss(logits, targets):
        return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1)

    monkeypatch.setattr(LastLayer, "_define_model", capture_trace)
    square = np.eye(2, dtype=np.float32)
    layer = LastLayer(
        **dict.fromkeys(("features", "targets", "kernel", "basis"), square),
        loss=compute_loss,
        bias=square[0],
        prior_sigma=1.0,
    )
    with pytest.raises(TraceCaptured, match="HIGHEST"):
        getattr(layer, f"run_{method}")(jax.random.key(0), *{"nuts": (1, 4), "svi": (4,)}[method])


@pytest.mark.skipif(not on_cpu(), reason="An accelerator's activations are bfloat16 too.")
@pytest.mark.parametrize("name", ["densenet_small", "vit_tiny"])
def test_cpu_bfloat16_rounds_large_matmuls_and_preserves_gradient(
    make_experiment, name, monkeypatch
):
    settings = {"model.name": name, "data.image_size": 32, "train.precision": "bfloat16"}
    bfloat16_network = build_network(make_experiment(settings), 1, 3)
    rng = np.random.default_rng(0)
    images = rng.uniform(-1, 1, (8, 32, 32, 1)).astype(np.float32)
    weights = {
        path: np.float32(path.endswith(("scale", "var")) + rng.normal(0, 0.05, leaf.shape))
        for path, leaf in bfloat16_network.shapes.items()
    }

    def compute_gradient(model):
        def compute_loss(weights):
            return (model.apply(weights, images, training=STAGES)[0] ** 2).sum()

        traced = jax.jit(use_full_precision(jax.grad(compute_loss))).lower(weights)
        leaves = jax.tree.leaves(traced.compile()(weights))
        return np.concatenate([np.ravel(leaf) for leaf in leaves]), traced.as_text()

    rounded, program = compute_gradient(bfloat16_network)
    exact, _ = compute_gradient(dataclasses.replace(bfloat16_network, precision="float32"))
    for module in (primitives, networks):
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    accelerator_gradient, _ = compute_gradient(bfloat16_network)
    error = np.linalg.norm(rounded - exact)
    accelerator_error = np.linalg.norm(accelerator_gradient - exact)
    assert 1e-4 * np.linalg.norm(exact) < error < 1.1 * accelerator_error
    types = re.findall(r"stablehlo\.dot_general.*: \(tensor<\S*x(\w+)>.*x(\w+)>$", program, re.M)
    assert (
        set(types) == {("bf16", "f32"), ("f32", "f32")} and "stablehlo.convolution" not in program
    )
    # These are the head's three matmuls and the two that rearrange the first kernel.
    assert types.count(("f32", "f32")) <= 5
