import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from sevjax.errors import InputError
from sevjax.models.architectures import ARCHITECTURES, Identity, ModelOptions
from sevjax.models.backbones import mobilenet, resnet, vit
from sevjax.models.backbones.convnext import PooledNorm
from sevjax.models.backbones.layers import DropBranch, compute_drop_rates
from sevjax.models.lowering import primitives
from sevjax.models.network import STAGES, Classifier, Network, global_pool

# torchvision's parameter counts with 1,000 classes, and the features that reach the head.
REFERENCE_SIZES = {
    "resnet18": (11_689_512, 512),
    "resnet50": (25_557_032, 2048),
    "wide_resnet50": (68_883_240, 2048),
    "densenet121": (7_978_856, 1024),
    "mobilenet_v2": (3_504_872, 1280),
    "shufflenet_v2": (2_278_604, 1024),
    "efficientnet_b4": (19_341_616, 1792),
    "convnext_tiny": (28_589_128, 768),
    "vit_small": (22_050_664, 384),
}
# timm's and transformers' counts for the other sizes, at 224 px, without DINOv2's mask token.
OTHER_PARAMETER_COUNTS = {
    "convnext_small": 50_223_688,
    "convnext_base": 88_591_464,
    "convnext_large": 197_767_336,
    "vit_tiny": 5_717_416,
    "vit_base": 86_567_656,
    "vit_large": 304_326_632,
    "dinov2_small": 22_397_800,
    "dinov2_base": 87_261_928,
    "dinov2_large": 305_276_904,
}


def build_network(name, shape):
    return Network(Classifier(*ARCHITECTURES[name].build(), 1000), shape)


@pytest.mark.parametrize("name", REFERENCE_SIZES)
def test_parameter_count_matches_reference_and_all_kernels_are_found(name, monkeypatch):
    monkeypatch.setattr(primitives, "on_cpu", lambda: False)  # XLA's operations trace faster.
    network = build_network(name, (224, 224, 3))
    parameters = {
        path: struct.shape for path, struct in network.shapes.items() if path.startswith("params/")
    }
    count, features = REFERENCE_SIZES[name]
    assert sum(map(math.prod, parameters.values())) == count
    assert parameters["params/head/kernel"] == (features, 1000)
    assert set(network.get_kernel_paths()) == {
        path for path, shape in parameters.items() if len(shape) in (2, 4)
    }
    assert 1 < len(network.get_kernel_paths("last_block")) < len(network.get_kernel_paths()) / 2


@pytest.mark.parametrize("name", REFERENCE_SIZES)
def test_smallest_grayscale_image_trains_in_bfloat16(name):
    classifier = Classifier(*ARCHITECTURES[name].build(), 3)
    images = jax.ShapeDtypeStruct((2, 8, 9, 1), jnp.bfloat16)
    features, variables = jax.eval_shape(
        lambda x: classifier.init_with_output(jax.random.key(0), x, STAGES[:2], STAGES), images
    )
    spatial_shape = () if name == "vit_small" else (1, 1)
    assert (features.shape, features.dtype) == (
        (2, *spatial_shape, REFERENCE_SIZES[name][1]),
        jnp.bfloat16,
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}


@pytest.mark.parametrize("name", OTHER_PARAMETER_COUNTS)
def test_other_sizes_match_reference_parameter_counts(name, monkeypatch):
    monkeypatch.setattr(primitives, "on_cpu", lambda: False)
    shapes = build_network(name, (224, 224, 3)).shapes
    assert sum(shape.size for shape in shapes.values()) == OTHER_PARAMETER_COUNTS[name]


def test_default_weights_are_pinned_to_a_commit():
    published = [entry.default_weights for entry in ARCHITECTURES.values() if entry.default_weights]
    assert len(published) > 10 and all(
        re.fullmatch(r"[^@]+@[0-9a-f]{40}", weights) for weights in published
    )


def test_pooled_norm_averages_to_layer_norm_of_pooled_features():
    x = np.random.default_rng(0).normal(size=(2, 3, 3, 8)).astype(np.float32)
    params = {"params": {"scale": np.arange(8.0), "bias": np.arange(8.0) ** 2}}
    expected = nn.LayerNorm(1e-6).apply(params, x.mean((1, 2)))
    np.testing.assert_allclose(PooledNorm().apply(params, x).mean((1, 2)), expected, atol=1e-5)


def test_self_attention_matches_jax():
    class Attention(nn.Module):
        @nn.compact
        def __call__(self, x):
            return vit.self_attention(x, vit.TIMM, "block")

    x = np.random.default_rng(0).normal(size=(2, 5, 128)).astype(np.float32)
    output, variables = jax.jit(Attention().init_with_output)(jax.random.key(0), x)
    qkv, out = (variables["params"][f"block.attn.{name}"]["kernel"] for name in ("qkv", "proj"))
    heads = np.moveaxis((x @ qkv).reshape(2, 5, 3, 2, 64), 2, 0)
    expected = jax.jit(jax.nn.dot_product_attention)(*heads).reshape(x.shape) @ out
    np.testing.assert_allclose(output, expected, atol=1e-5)


def test_stochastic_depth_drops_whole_examples_and_preserves_mean():
    ones, keys = np.ones((4000, 2, 3), np.float32), {"dropout": jax.random.key(0)}
    dropped = np.asarray(DropBranch(0.2).apply({}, ones, True, rngs=keys))
    assert set(dropped.mean((1, 2))) == {0, 1.25} and dropped.mean() == pytest.approx(1, abs=0.03)
    assert DropBranch(0.2).apply({}, ones, False) is ones
    assert compute_drop_rates([1, 2], 0.2) == ((0,), (0.1, 0.2))


def test_log_sum_exp_pooling_shifts_map_by_a_constant():
    x = np.random.default_rng(0).normal(size=(2, 3, 3, 4)).astype(np.float32)
    network = Network(Classifier(Identity(), Identity(), 1, pooling="log_sum_exp"), (3, 3, 4))
    shifted = network.apply({}, x, STAGES[:2])[0]
    np.testing.assert_allclose(global_pool(shifted), np.log(np.exp(x).mean((1, 2))), atol=1e-5)
    np.testing.assert_allclose((shifted - x).std((1, 2)), 0, atol=1e-5)


def test_residual_blocks_are_initialized_as_identity():
    stages = (mobilenet.StageConfig(blocks=1, features=8, kernel_size=3, stride=1),)
    config = mobilenet.MobileNetConfig(
        stem=8, stages=stages, top=8, activation=jax.nn.silu, use_se=True
    )

    class Blocks(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = resnet.resnet_stage(x, 1, [0.0], ((3, 8), (3, 8)), train=True)
            return mobilenet.mobilenet_stage(x, config, 0, train=True)

    images = np.random.default_rng(0).random((2, 2, 2, 8), np.float32)
    output = jax.jit(lambda x: Blocks().init_with_output(jax.random.key(0), x)[0])(images)
    np.testing.assert_array_equal(output, images)


def test_missing_default_weights_error_names_the_fix():
    with pytest.raises(InputError, match=r"shufflenet_v2 has no .*model\.pretrained=False"):
        ModelOptions("shufflenet_v2")
    assert ModelOptions("shufflenet_v2", weights="own.safetensors").architecture.head_name == "fc"


def test_misspelled_model_name_suggests_closest_match():
    with pytest.raises(InputError, match="mobilenet_v2"):
        ModelOptions("mobilenetv2")
