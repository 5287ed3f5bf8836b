import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from PIL import Image
from safetensors.numpy import save_file
from scipy.signal import correlate

from sevjax.errors import InputError
from sevjax.models.architectures import Identity
from sevjax.models.backbones.layers import BatchNorm, conv
from sevjax.models.backbones.vit import DINOV2, TIMM, resize_position_embeddings
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL, Classifier, Network
from sevjax.models.pretrained import import_weights
from sevjax.models.scaling import IMAGENET, parse_scaling


class Stem(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return BatchNorm(train, name="stem.1")(conv(x, 4, 3, name="stem.0"))


RGB_NET, GRAY_NET = (
    Network(Classifier(Stem(), Identity(), 2), (5, 5, channels)) for channels in (3, 1)
)


def build_scaled_network(scaling):
    return Network(Classifier(Stem(), Identity(), 2, scaling), (5, 5, 1))


@pytest.fixture
def tensors():
    """Returns a state dict in PyTorch's format."""
    shapes = {"stem.0.weight": (4, 3, 3, 3), "fc.weight": (2, 4), "fc.bias": (2,)}
    shapes |= {f"stem.1.{name}": (4,) for name in ("weight", "bias", "running_mean", "running_var")}
    rng = np.random.default_rng(0)
    floats = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    return floats | {"stem.1.num_batches_tracked": np.array(7)}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


def compute_torch_logits(tensors, image):
    """Computes the logits of PyTorch's layers for one [3, H, W] image."""
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1)))
    pooled = np.array([correlate(padded, k, "valid").mean() for k in tensors["stem.0.weight"]])
    normalized = pooled - tensors["stem.1.running_mean"]
    normalized /= np.sqrt(tensors["stem.1.running_var"] + 1e-5)
    features = normalized * tensors["stem.1.weight"] + tensors["stem.1.bias"]
    return tensors["fc.weight"] @ features + tensors["fc.bias"]


@pytest.mark.parametrize("network", [RGB_NET, GRAY_NET], ids=["rgb", "gray"])
def test_imported_weights_match_pytorch_outputs(network, tensors, file):
    save_file(tensors, file)
    image = np.random.default_rng(1).random(network.image_shape, np.float32)
    logits, _ = jax.jit(network.apply)(import_weights(network, file, "fc"), image[None])
    expected = compute_torch_logits(tensors, np.broadcast_to(image.transpose(2, 0, 1), (3, 5, 5)))
    np.testing.assert_allclose(logits[0], expected, rtol=1e-5)


def test_head_is_imported_only_if_it_is_one_linear_layer(tensors, file):
    backbone = {name: tensor for name, tensor in tensors.items() if not name.startswith("fc.")}
    save_file(backbone | {"fc.weight": np.ones((1000, 4), np.float32)}, file)
    weights = import_weights(RGB_NET, file, "fc")
    assert weights[HEAD_KERNEL].shape == (4, 1000) and weights[HEAD_BIAS].tolist() == [0] * 1000
    save_file(backbone | {f"fc.{layer}.weight": np.ones((4, 4)) for layer in (0, 2)}, file)
    backbone_paths = set(RGB_NET.shapes) - {HEAD_KERNEL, HEAD_BIAS}
    assert set(import_weights(RGB_NET, file, "fc")) == backbone_paths


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_other_dtypes_are_cast_to_float32(dtype, tensors, file):
    save_file({name: tensor.astype(dtype) for name, tensor in tensors.items()}, file)
    scale = import_weights(RGB_NET, file, "fc")["params/trunk/stem.1/scale"]
    assert scale.dtype == np.float32
    np.testing.assert_allclose(scale, tensors["stem.1.weight"], rtol=1e-2)


def test_grayscale_stem_loads_unchanged(tensors, file):
    kernel = tensors["stem.0.weight"][:, :1].copy()
    save_file(tensors | {"stem.0.weight": kernel}, file)
    imported = import_weights(GRAY_NET, file, "fc")["params/trunk/stem.0/kernel"]
    np.testing.assert_array_equal(imported, kernel.transpose(2, 3, 1, 0))


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("stem.1.running_var", None, "is missing"),
        ("stem.0.bias", np.zeros(4), "is extra"),
        ("stem.1.bias", np.zeros(5), "has the wrong shape, (5,)"),
        ("stem.0.weight", np.zeros((4, 3, 5, 5)), "has the wrong shape, (4, 3, 5, 5)"),
        ("stem.0.weight", np.zeros((4, 2, 3, 3)), "has the wrong shape, (4, 2, 3, 3)"),
        ("stem.0.weight", np.zeros(4), "has the wrong shape, (4,)"),
        ("stem.1.bias", np.full(4, np.nan), "is not finite"),
    ],
)
def test_invalid_tensor_is_named_in_error(name, tensor, problem, tensors, file):
    save_file({k: v for k, v in (tensors | {name: tensor}).items() if v is not None}, file)
    with pytest.raises(InputError, match=f"{file.name}.*{re.escape(f'{name} {problem}')}"):
        import_weights(GRAY_NET, file, "fc")


@pytest.mark.parametrize("corruption", ["absent", "directory", "empty", "pickle", "truncated"])
def test_unreadable_file_is_named_in_error(corruption, tensors, file):
    save_file(tensors, file)
    contents = {"empty": b"", "pickle": b"\x80\x04}\x94." * 9, "truncated": file.read_bytes()[:-9]}
    file.unlink()
    if corruption == "directory":
        file.mkdir()
    elif corruption in contents:
        file.write_bytes(contents[corruption])
    with pytest.raises(InputError, match=f"{file.name} cannot be read"):
        import_weights(RGB_NET, file, "fc")


def test_grayscale_stem_matches_pillow_conversion_of_rgb_image(tensors, file):
    tensors["stem.0.weight"] = tensors["stem.0.weight"][:, :1].copy()
    save_file(tensors, file)
    image = Image.fromarray(np.random.default_rng(1).integers(0, 256, (5, 5, 3), np.uint8))
    logits, _ = RGB_NET.apply(import_weights(RGB_NET, file, "fc"), np.asarray(image)[None] / 255)
    expected = compute_torch_logits(tensors, np.asarray(image.convert("F"))[None] / 255)
    np.testing.assert_allclose(logits[0], expected, rtol=1e-5)
    with pytest.raises(InputError, match=r"takes one channel.*-1024,1024"):
        import_weights(build_scaled_network(IMAGENET), file, "fc")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "imagenet",
            lambda x: (x - [[[0.485]], [[0.456]], [[0.406]]]) / [[[0.229]], [[0.224]], [[0.225]]],
        ),
        ("-1024,1024", lambda x: np.stack([2048 * x - 1024] * 3)),
        ("[0.4, 0.4, 0.4] / [0.2]", lambda x: np.stack([(x - 0.4) / 0.2] * 3)),
    ],
)
def test_pixels_are_scaled_before_padding(text, expected, tensors, file):
    save_file(tensors, file)
    network = build_scaled_network(parse_scaling(text))
    pixels = np.random.default_rng(1).random((5, 5))
    logits, _ = network.apply(import_weights(network, file, "fc"), 2 * pixels[None, ..., None] - 1)
    np.testing.assert_allclose(
        logits[0], compute_torch_logits(tensors, expected(pixels)), rtol=1e-4
    )


@pytest.mark.parametrize(
    "text", ["", "1", "1,1", "1,0", "0,1,2", "0.5/0", "1,2/1,2", "nan,1", "1/1/1"]
)
def test_invalid_scaling_is_rejected(text):
    with pytest.raises(InputError, match="black and white"):
        parse_scaling(text)


@pytest.mark.parametrize("prefix", ["module.", "module.model._orig_mod."])
def test_wrapper_prefixes_and_sequential_head_are_imported(prefix, tensors, file):
    save_file(tensors, file)
    plain = import_weights(RGB_NET, file, "fc")
    save_file(
        {prefix + name.replace("fc.", "fc.1."): tensor for name, tensor in tensors.items()}, file
    )
    np.testing.assert_equal(import_weights(RGB_NET, file, "fc"), plain)


def test_file_with_two_networks_is_rejected(tensors, file):
    save_file(tensors | {f"ema.{name}": tensor.copy() for name, tensor in tensors.items()}, file)
    with pytest.raises(InputError, match="is extra"):
        import_weights(RGB_NET, file, "fc")


@pytest.mark.parametrize(
    ("layout", "downsampled", "upsampled"),
    [
        # PyTorch's interpolate(mode="bicubic") of (0, 1, 4, 9), with and without antialiasing.
        (TIMM, [0.07551, 2.3592, 7.93593], [-0.04327, 0.50557, 2.25, 5.61706, 9.21635]),
        (DINOV2, [0.09144, 2.125, 8.33449], [-0.06075, 0.39025, 2.125, 5.72575, 9.30375]),
    ],
    ids=["timm", "dinov2"],
)
def test_position_embedding_resize_matches_source_library(layout, downsampled, upsampled):
    positions = np.r_[-7, np.tile([0, 1, 4, 9], 4)].astype(np.float32).reshape(1, 17, 1)
    for row in (downsampled, upsampled):
        resized = resize_position_embeddings(positions, 1 + len(row) ** 2, layout)
        np.testing.assert_allclose(resized.ravel(), [-7, *row * len(row)], atol=1e-4)


def test_fused_scaling_preserves_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)

    class Stem(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return conv(x, 20, 5, 2, name="stem")

    network = Network(Classifier(Stem(), Stem(), 2, IMAGENET), (9, 9, 1))
    rng = np.random.default_rng(0)
    images = np.float32(rng.uniform(-1, 1, (2, 9, 9, 1)))
    weights = {"params/trunk/stem/kernel": np.float32(rng.normal(size=(5, 5, 3, 20)))}

    def compute_loss(weights, training):
        output, _ = network.apply(weights, images, ["trunk"], training=training)
        return (output**2).mean(), output

    step = jax.jit(jax.grad(compute_loss, has_aux=True), static_argnums=1)
    fused, plain = (step.lower(weights, training) for training in (("trunk",), ()))
    assert "<50x75x" in plain.as_text() and "<50x75x" not in fused.as_text()  # Windows × inputs.
    for actual, expected in zip(
        *(jax.tree.leaves(lowered.compile()(weights)) for lowered in (fused, plain)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
