import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from sevjax.models.lowering import primitives
from sevjax.models.lowering.channels import ConcatBuffer, scale_and_shift
from sevjax.models.lowering.matmul import cast_bits


@pytest.fixture(autouse=True)
def force_cpu_lowerings(monkeypatch):
    monkeypatch.setattr(primitives, "on_cpu", lambda: True)
    monkeypatch.setattr(primitives, "on_gpu", lambda: False)


@pytest.fixture(params=["float32", "bfloat16"])
def matmul_precision(request):
    """Both precisions agree on `sample_integers`, which bfloat16 represents exactly."""
    with jax.default_matmul_precision(request.param):
        yield


def sample_integers(seed, shape):
    """Returns integers so small that every sum is exact in any order, and ties are frequent."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def assert_same_vjp(fast, reference, *inputs):
    """Asserts that the values, and the gradients with respect to every input, are equal."""
    cotangent = sample_integers(2, jax.eval_shape(reference, *inputs).shape)

    def compute_vjp(function, inputs, cotangent):
        value, vjp_fn = jax.vjp(function, *inputs)
        return value, *vjp_fn(cotangent.astype(value.dtype))

    run_both = jax.jit(lambda *args: [compute_vjp(f, *args) for f in (fast, reference)])
    for actual, expected in zip(*run_both(inputs, cotangent), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        # cuDNN may convolve by Fourier transform, which rounds.
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=0, atol=1e-3)


def build_convolutions(stride, padding, groups=1):
    return [
        functools.partial(
            lambda function, images, kernel: function(
                images,
                kernel,
                (stride, stride),
                ((padding, padding),) * 2,
                dimension_numbers=primitives.DIMENSION_NUMBERS,
                feature_group_count=groups,
            ),
            function,
        )
        for function in (primitives.convolve, lax.conv_general_dilated)
    ]


@pytest.mark.parametrize(
    ("image_size", "size", "stride", "padding", "inputs", "outputs", "groups"),
    [
        pytest.param((5, 4), 1, 1, 0, 4, 6, 1, id="pointwise, widening"),
        pytest.param((5, 4), 1, 1, 0, 6, 4, 1, id="pointwise, narrowing"),
        pytest.param((5, 4), 1, 2, 0, 6, 4, 1, id="pointwise, strided"),
        pytest.param((7, 6), 3, 1, 1, 17, 5, 1, id="taps summed after the product"),
        pytest.param((7, 6), 3, 1, 1, 17, 18, 1, id="rows gathered, columns summed"),
        pytest.param((8, 9), 5, 1, 1, 17, 18, 1, id="rows gathered, with less padding"),
        pytest.param((7, 6), 3, 1, 1, 9, 18, 1, id="all taps gathered"),
        pytest.param((9, 8), 4, 4, 0, 3, 17, 1, id="tiles, with an unread edge"),
        pytest.param((9, 10), 5, 1, 0, 17, 5, 1, id="unpadded"),
        pytest.param((7, 6), 3, 2, 1, 17, 5, 1, id="strided"),
        pytest.param((9, 8), 7, 2, 3, 1, 17, 1, id="grayscale stem"),
        pytest.param((8, 21), 7, 2, 3, 3, 17, 1, id="RGB stem"),
        pytest.param((2, 2), 3, 1, 1, 17, 5, 1, id="map smaller than the kernel"),
        pytest.param((1, 2), 3, 2, 1, 17, 5, 1, id="one row"),
        pytest.param((7, 6), 5, 1, 2, 2, 3, 1, id="few channels"),
        pytest.param((6, 7), 3, 2, 1, 2, 3, 1, id="few channels, strided"),
        pytest.param((7, 6), 3, 1, 1, 4, 4, 4, id="depthwise"),
        pytest.param((7, 6), 3, 2, 1, 4, 4, 4, id="depthwise, strided"),
        pytest.param((6, 7), 5, 2, 2, 4, 4, 4, id="depthwise, wide and strided"),
        pytest.param((8, 9), 3, 2, 0, 4, 4, 4, id="depthwise, with an unread edge"),
        pytest.param((2, 3), 5, 1, 2, 4, 4, 4, id="depthwise, small map"),
        pytest.param((1, 2), 5, 2, 2, 4, 4, 4, id="depthwise, one row"),
        pytest.param((5, 4), 3, 1, 1, 4, 8, 4, id="grouped"),
    ],
)
@pytest.mark.usefixtures("matmul_precision")
def test_convolution_equals_lax(image_size, size, stride, padding, inputs, outputs, groups):
    images = sample_integers(0, (2, *image_size, inputs))
    kernel = sample_integers(1, (size, size, inputs // groups, outputs))
    assert_same_vjp(*build_convolutions(stride, padding, groups), images, kernel)


@pytest.mark.parametrize(
    ("image_size", "size", "stride", "padding", "inputs"),
    [((9, 32), 7, 2, 3, 1), ((8, 21), 7, 2, 3, 3), ((5, 7), 5, 1, 2, 6), ((4, 18), 3, 2, 0, 1)],
)
def test_gpu_stem_convolution_equals_lax(monkeypatch, image_size, size, stride, padding, inputs):
    monkeypatch.setattr(primitives, "on_gpu", lambda: True)
    images = sample_integers(0, (2, *image_size, inputs))
    kernel = sample_integers(1, (size, size, inputs, 4))
    assert_same_vjp(*build_convolutions(stride, padding), images, kernel)


@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (2, 0), (2, 1)])
def test_gpu_pointwise_matmul_equals_lax(monkeypatch, stride, padding):
    monkeypatch.setattr(primitives, "on_gpu", lambda: True)
    images, kernel = sample_integers(0, (2, 5, 6, 9)), sample_integers(1, (1, 1, 9, 4))
    assert_same_vjp(*build_convolutions(stride, padding), images, kernel)


def test_concat_buffer_equals_concatenation_with_and_without_gradient():
    def fast(first, second):
        features = ConcatBuffer.from_images(first, 5).append(second)
        return features.append(2 * features.read()[..., 2:5]).read()

    def reference(first, second):
        concatenated = jnp.concatenate([first, second], -1)
        return jnp.concatenate([concatenated, 2 * concatenated[..., 2:5]], -1)

    inputs = sample_integers(0, (2, 3, 3, 4)), sample_integers(1, (2, 3, 3, 2))
    assert_same_vjp(fast, reference, *inputs)
    np.testing.assert_array_equal(fast(*inputs), reference(*inputs))
    assert " concatenate(" not in jax.jit(fast).lower(*inputs).compile().as_text()


@pytest.mark.usefixtures("matmul_precision")
@pytest.mark.parametrize("groups", [1, 17])
def test_vmapped_convolution_equals_lax(groups):
    images = sample_integers(0, (1, 6, 6, 17))
    kernels = sample_integers(1, (2, 3, 3, 17 // groups, 17))
    assert_same_vjp(
        *(jax.vmap(f, (None, 0)) for f in build_convolutions(1, 1, groups)), images, kernels
    )


@pytest.mark.usefixtures("matmul_precision")
@pytest.mark.parametrize("shape", [(3, 7, 5, 9), (3, 40, 9, 2), (1, 2, 9, 5)])
def test_dense_matmul_equals_jnp_matmul(shape):
    x, kernel = sample_integers(0, shape[:3]), sample_integers(1, shape[2:])
    assert_same_vjp(
        primitives.dense_matmul, functools.partial(jnp.matmul, precision="highest"), x, kernel
    )


def test_attention_equals_jax():
    tokens = np.random.default_rng(0).normal(size=(3, 2, 5, 3, 4)).astype(np.float32)
    assert_same_vjp(primitives.dot_product_attention, jax.nn.dot_product_attention, *tokens)


def test_gelu_equals_flax():
    x = np.linspace(-8, 8, 101, dtype=np.float32)
    assert_same_vjp(primitives.gelu, functools.partial(nn.gelu, approximate=False), x)


@pytest.mark.usefixtures("matmul_precision")
def test_affine_on_concat_buffer_equals_affine_on_concatenation():
    def fast(first, second, gain, shift):
        features = ConcatBuffer.from_images(first, 2).append(second)
        return scale_and_shift(features.read(), gain, shift, features.bf16_copy)

    def reference(first, second, gain, shift):
        concatenated = jnp.concatenate([first, second], -1)
        return concatenated * gain.reshape(1, 1, 1, -1) + shift.reshape(1, 1, 1, -1)

    shapes = (2, 3, 3, 4), (2, 3, 3, 2), 6, 6
    assert_same_vjp(
        fast, reference, *(sample_integers(seed, shape) for seed, shape in enumerate(shapes))
    )


def test_bfloat16_cast_equals_numpy_bitwise():
    rng = np.random.default_rng(0)
    values = rng.normal(size=5000) * 10.0 ** rng.integers(-30, 30, 5000)
    ties = (np.arange(0x3F80, 0x3F90, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, np.finfo(np.float32).max]
    x = np.concatenate([values, ties, edges]).astype(np.float32)
    expected, rounded = x.astype(jnp.bfloat16), cast_bits(jnp.asarray(x), jnp.bfloat16)
    np.testing.assert_array_equal(np.asarray(rounded).view(np.uint16), expected.view(np.uint16))
    np.testing.assert_array_equal(cast_bits(rounded, jnp.float32), expected.astype(np.float32))


def test_hessian_vector_product_is_accurate_in_bfloat16():
    images, kernel = sample_integers(0, (1, 3, 3, 17)) % 2, sample_integers(1, (3, 3, 17, 2)) % 2

    def compute_hvp(convolve):
        gradient = jax.grad(lambda kernel: jnp.sum(convolve(images, kernel) ** 2))
        return jax.jit(lambda kernel: jax.jvp(gradient, (kernel,), (kernel,))[1])(kernel)

    fast, reference = build_convolutions(1, 1)
    expected = compute_hvp(reference)
    with jax.default_matmul_precision("bfloat16"):
        np.testing.assert_allclose(compute_hvp(fast), expected, rtol=0.02)


@pytest.mark.parametrize("groups", [1, 17])
def test_hessian_vector_product_equals_lax(groups):
    images, kernel = sample_integers(0, (1, 6, 6, 17)), sample_integers(1, (3, 3, 17 // groups, 17))

    def compute_hvp(convolve):
        gradient = jax.grad(lambda kernel: jnp.sum(convolve(images, kernel) ** 2))
        return jax.jit(lambda kernel: jax.jvp(gradient, (kernel,), (kernel,))[1])(kernel)

    np.testing.assert_array_equal(*map(compute_hvp, build_convolutions(1, 1, groups)))


@pytest.mark.parametrize(
    ("image_size", "size", "stride", "padding"),
    [((8, 7), 3, 2, 1), ((1, 2), 3, 2, 1), ((6, 7), 2, 2, 0), ((5, 4), 3, 1, 1)],
)
def test_max_pool_equals_flax_with_ties(image_size, size, stride, padding):
    assert_same_vjp(
        lambda x: primitives.max_pool(x, size, stride, padding),
        lambda x: nn.max_pool(x, (size, size), (stride, stride), ((padding, padding),) * 2),
        sample_integers(0, (2, *image_size, 5)),
    )


def test_avg_pool_2x2_equals_flax():
    reference = functools.partial(nn.avg_pool, window_shape=(2, 2), strides=(2, 2))
    assert_same_vjp(primitives.avg_pool_2x2, reference, sample_integers(0, (2, 7, 4, 3)))


def test_avg_pool_2x2_keeps_a_single_pixel():
    pixel = sample_integers(0, (2, 1, 1, 3))
    np.testing.assert_array_equal(primitives.avg_pool_2x2(pixel), pixel)


def test_accelerators_use_standard_xla_operations(monkeypatch):
    monkeypatch.setattr(primitives, "on_cpu", lambda: False)
    convolve, _ = build_convolutions(1, 1, groups=4)
    program = jax.make_jaxpr(lambda x, kernel: primitives.max_pool(convolve(x, kernel), 3, 2, 1))(
        jnp.zeros((1, 4, 4, 4)), jnp.zeros((3, 3, 1, 4))
    )
    assert [equation.primitive.name for equation in program.eqns] == [
        "conv_general_dilated",
        "reduce_window_max",
    ]


@pytest.mark.usefixtures("matmul_precision")
@pytest.mark.parametrize("seed", range(12))
def test_random_convolution_equals_lax(seed):
    rng = np.random.default_rng(seed)
    size, stride = (int(rng.choice(choices)) for choices in ([1, 2, 3, 5, 7], [1, 1, 2, 4]))
    padding = int(rng.integers(size // 2 + 1))
    image_size = rng.integers(max(size - 2 * padding, 1), 10, 2)
    inputs, outputs = rng.choice([1, 3, 9, 17, 40], 2)
    images = sample_integers(0, (rng.integers(1, 4), *image_size, inputs))
    kernel = sample_integers(1, (size, size, inputs, outputs))
    assert_same_vjp(*build_convolutions(stride, padding), images, kernel)
