"""On-device input scaling and data augmentation.

The affine warp has two implementations. A CPU or GPU gathers each pixel's neighbors directly. A
gather is very slow on a TPU, so there it is two passes of shears and matrix products (Catmull and
Smith, 1980).
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates
from jax.typing import ArrayLike

MAX_DEGREES = 10.0
MAX_ZOOM = 1.1
MAX_SHIFT = 0.05
# The maximum difference between a crop's height and width, as a fraction of `crop`.
ASPECT_JITTER = 1 / 3


def normalize_images(images: ArrayLike) -> Array:
    """Maps uint8 levels to float32 in [-1, 1]. Float [B, 1, 1, C] features are unchanged."""
    if jnp.shape(images)[1:3] == (1, 1) and jnp.result_type(images) == jnp.float32:
        return jnp.asarray(images)
    return (jnp.asarray(images, jnp.float32) - 127.5) / 127.5


def augment_images(
    key: Array,
    images: Array,
    strength: float | Array,
    crop: float = 0.0,
    brightness: float = 0.0,
    contrast: float = 0.0,
) -> Array:
    """Applies a random affine warp and crop to each image, then brightness and contrast jitter.

    Output pixel x reads the input at R(θ) (x − c) / z + c + t, with c the center, and border pixels
    are replicated. Images are never flipped, since a mirrored chest is a different diagnosis.

    Args:
      key: A PRNG key.
      images: float32 [B, H, W, C] in [-1, 1].
      strength: Scales every change; 1 allows 10° of rotation, 10% of zoom and a 5% shift.
      crop: The maximum fraction of the height or width that is cropped.
      brightness: The maximum offset that is added to or subtracted from an image.
      contrast: The maximum relative change of the distance from mid-gray.

    Returns:
      float32 [B, H, W, C] in [-1, 1].
    """
    image_count, height, width, _ = images.shape
    samples = strength * jax.random.uniform(key, (image_count, 4), minval=-1.0, maxval=1.0)
    extra_samples = jax.random.uniform(jax.random.fold_in(key, 1), (image_count, 6))
    crop_samples, intensity_samples = jnp.split(extra_samples, [4], 1)

    def transform_image(image: Array, sample: Array, crop_sample: Array) -> Array:
        angle, zoom = jnp.deg2rad(MAX_DEGREES * sample[0]), MAX_ZOOM ** sample[1]
        cos, sin = jnp.cos(angle) / zoom, jnp.sin(angle) / zoom
        linear = jnp.array([[cos, -sin], [sin, cos]])
        shift = jnp.array([MAX_SHIFT * height * sample[2], MAX_SHIFT * width * sample[3]])
        if crop:
            # Height and width shrink almost equally, and the crop's position is uniform.
            amounts = crop_sample[0] + ASPECT_JITTER * (crop_sample[1] - 0.5) * jnp.array([1, -1])
            scales = (1 - crop) ** (strength * amounts.clip(0, 1))
            linear *= scales[None]
            shift += (1 - scales) * (crop_sample[2:] - 0.5) * jnp.array([height, width])
        return _warp_affine(image, linear, shift)

    images = jax.vmap(transform_image)(images, samples, crop_samples)
    if brightness or contrast:
        gain, offset = (strength * (2 * intensity_samples - 1)).T[:, :, None, None, None]
        images = images * jnp.maximum(1 + contrast * gain, 0) + brightness * offset
    return jnp.clip(images, -1.0, 1.0)


def _warp_affine(image: Array, linear: Array, shift: Array) -> Array:
    """Resamples `image`: output pixel p reads `linear` (p − c) + c + `shift`, with c the center.

    `image` is float32 [H, W, C], `linear` an invertible [2, 2] matrix on (row, column), and `shift`
    [2] in pixels. Interpolation is linear along each axis, and border pixels are replicated.

    >>> image = jnp.arange(4.0).reshape(1, 4, 1)
    >>> _warp_affine(image, jnp.eye(2), jnp.array([0, 0.5])).ravel().tolist()
    [0.5, 1.5, 2.5, 3.0]
    """
    return lax.platform_dependent(image, linear, shift, tpu=warp_by_matmul, default=warp_by_gather)


def warp_by_gather(image: Array, linear: Array, shift: Array) -> Array:
    center = [(length - 1) / 2 for length in image.shape[:2]]
    y, x = jnp.meshgrid(*(jnp.arange(image.shape[i]) - center[i] for i in (0, 1)), indexing="ij")
    source = [linear[i, 0] * y + linear[i, 1] * x + center[i] + shift[i] for i in (0, 1)]
    resample_plane = functools.partial(map_coordinates, coordinates=source, order=1, mode="nearest")
    return jax.vmap(resample_plane, -1, -1)(image)


def warp_by_matmul(image: Array, linear: Array, shift: Array) -> Array:
    """Resamples along the rows and then the columns, in memory linear in the pixel count."""
    height, width, _ = image.shape
    center = jnp.array([(height - 1) / 2, (width - 1) / 2])
    size = max(height, width)
    planes = jnp.pad(image, ((0, size - height), (0, size - width), (0, 0)), mode="edge")
    planes = planes.transpose(2, 0, 1)
    affine = jnp.column_stack([linear, center + shift - (linear * center[None]).sum(1)])
    # Near 90° the first pass would be singular, so the image is transposed first.
    is_steep = jnp.abs(linear[1, 0]) > jnp.abs(linear[0, 0])
    planes = jnp.where(is_steep, planes.mT, planes)
    # Output (y, x) reads row a y + b x + top, at column c y + d x + left.
    (a, b, top), (c, d, left) = jnp.where(is_steep, affine[::-1], affine)
    planes = _resample_rows(planes, d - b * c / a, c / a, left - top * c / a)
    planes = _resample_rows(planes.mT, a, b, top)
    return planes.transpose(2, 1, 0)[:height, :width]


def _resample_rows(planes: Array, scale: Array, shear: Array, offset: Array) -> Array:
    """Resamples [C, S, S] planes: pixel x of row y reads `scale` x + `shear` y + `offset`."""
    size = planes.shape[-1]
    pixels = jnp.arange(size)
    row_shift, row_fraction = jnp.divmod(shear * pixels, 1)
    column, column_fraction = jnp.divmod(scale * pixels + offset, 1)
    sheared = _roll_rows(planes, row_shift.astype(int) % size)
    # The two fractions sum to less than 2, so three neighbors suffice.
    fraction = row_fraction[:, None] + column_fraction[None]
    resampled = jnp.zeros_like(planes)
    for neighbor in range(3):
        selector = jax.nn.one_hot((column.astype(int) + neighbor) % size, size, axis=0)
        weight = jnp.maximum(1 - jnp.abs(fraction - neighbor), 0)
        resampled += weight[None] * jnp.dot(sheared, selector, precision="highest")
    position = (row_shift[:, None] + column[None] + fraction)[None]
    resampled = jnp.where(position < 0, planes[..., :1], resampled)
    return jnp.where(position > size - 1, planes[..., -1:], resampled)


def _roll_rows(planes: Array, shifts: Array) -> Array:
    """Rolls each row left by its entry in `shifts`, one bit of the shift at a time."""
    for bit in range((planes.shape[-1] - 1).bit_length()):
        is_shifted = (shifts >> bit) & 1
        planes = jnp.where(is_shifted[None, :, None], jnp.roll(planes, -(2**bit), -1), planes)
    return planes
