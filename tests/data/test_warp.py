import math
import re

import jax
import numpy as np
import pytest
from scipy import ndimage

from sevjax.data.augmentation import augment_images, warp_by_gather, warp_by_matmul

LOWERINGS = {lowering: jax.jit(lowering) for lowering in (warp_by_gather, warp_by_matmul)}
SHAPE = (40, 48, 2)


def make_similarity_matrix(degrees, zoom):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.float32([[cos, -sin], [sin, cos]]) / zoom


def warp_with_scipy(image, linear, shift, **border):
    center = (np.array(image.shape[:2]) - 1) / 2
    offset = center + shift - linear @ center
    planes = np.moveaxis(image, -1, 0)
    return np.dstack(
        [ndimage.affine_transform(plane, linear, offset, order=1, **border) for plane in planes]
    )


@pytest.mark.parametrize("degrees", [0, 3, -10, 30, -60, 90, 170])
@pytest.mark.parametrize("lowering", LOWERINGS)
def test_lowerings_match_scipy(lowering, degrees):
    rng = np.random.default_rng(0)
    image = ndimage.gaussian_filter(rng.normal(size=SHAPE), (3, 3, 0)).astype(np.float32)
    image /= np.abs(image).max()
    for zoom in (0.8, 1.1, 1.5):
        linear, shift = (
            make_similarity_matrix(degrees, zoom),
            rng.uniform(-4, 4, 2).astype(np.float32),
        )
        errors = np.abs(
            LOWERINGS[lowering](image, linear, shift)
            - warp_with_scipy(image, linear, shift, mode="nearest")
        )
        if lowering is warp_by_gather or degrees % 90 == 0:
            assert errors.max() < 1e-4
        else:
            # Two passes extend the border in a slightly different direction.
            inside = np.isfinite(warp_with_scipy(image, linear, shift, cval=np.nan))
            inside = ndimage.binary_erosion(inside, np.ones((3, 3, 1)))
            assert errors[inside].max() < 0.04 and errors[inside].mean() < 0.004


def test_matmul_warp_blurs_like_one_bilinear_pass():
    noise = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)
    arguments = noise, make_similarity_matrix(10, 1.1), np.float32([0.3, -0.4])
    assert LOWERINGS[warp_by_matmul](*arguments).std() == pytest.approx(
        warp_with_scipy(*arguments, mode="nearest").std(), rel=0.02
    )
    np.testing.assert_array_equal(LOWERINGS[warp_by_matmul](noise, np.eye(2), np.zeros(2)), noise)


@pytest.mark.parametrize("platform", ["tpu", "cpu", "cuda"])
def test_only_tpu_uses_matmul_instead_of_gather(platform):
    images = jax.ShapeDtypeStruct((8, 224, 224, 1), np.float32)
    traced = jax.jit(augment_images, static_argnums=2).trace(jax.random.key(0), images, 1.0)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.gather" in program) == (platform != "tpu")
    assert ("stablehlo.dot_general" in program) == (platform == "tpu")


def test_matmul_warp_intermediates_are_image_sized():
    image = np.zeros((1024, 1024, 1), np.float32)
    program = LOWERINGS[warp_by_matmul].lower(image, np.eye(2), np.zeros(2)).as_text()
    shapes = re.findall(r"tensor<([\dx]+)x[fi]", program)
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) == image.size
