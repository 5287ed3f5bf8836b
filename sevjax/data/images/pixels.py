"""Limits the image size, and converts high-bit-depth pixels to 8-bit gray levels.

Files often store 10 or 12 bits in 16 without declaring it, so the scale is inferred from the
values. The estimate is robust: hot pixels and burned-in markers are clipped and never affect it.
"""

import math

import numpy as np

MAX_PIXELS = 64_000_000
PIXEL_LIMIT_MESSAGE = f"is past the limit of {MAX_PIXELS:,} pixels; shrink the image"
COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16)
SAMPLE_SIZE = 8192
# The largest fractions of an image covered by hot pixels, a marker, and a white label or border.
OUTLIER_FRACTION, MARKER_FRACTION, WHITE_FRACTION = 0.0025, 0.1, 0.5
# The step up to a marker and the gap before an outlier, as fractions of the robust range.
MARKER_STEP, OUTLIER_GAP = 0.5, 0.1
# The minimum fraction of a marker at its peak value, and the maximum width of its soft edge.
MIN_SATURATED_FRACTION, SOFT_EDGE_PIXELS = 0.05, 2
# Resampling leaves float pixels slightly outside [0, 1].
OVERSHOOT = 0.1
# Non-integer pixels below this value are measurements, such as attenuation, not 8-bit levels.
MIN_WHITE_LEVEL = 32


def validate_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} × {height} pixels {PIXEL_LIMIT_MESSAGE}")


def validate_finite_pixels(pixels: np.ndarray) -> None:
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise ValueError("some pixels are NaN or infinite; replace them with numbers")


def quantize_to_uint8(pixels: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Maps the range of `bit_depth`, or else `infer_gray_range(pixels)`, linearly to uint8."""
    black, white = infer_gray_range(pixels) if bit_depth is None else (0, 2**bit_depth - 1)
    return rescale_to_uint8(pixels, black, white)


def infer_gray_range(pixels: np.ndarray) -> tuple[float, float]:
    """Returns the black and white levels of an image whose file does not declare them.

    They are 0 and 1 for floats in that range, or else the limits of the smallest common bit depth
    that holds the robust range. Any other image gets its own range, without outliers.

    >>> infer_gray_range(np.array([*range(1000, 3000), 65535]))
    (0, 4095)
    """
    validate_finite_pixels(pixels)
    low, high = estimate_robust_range(pixels)
    is_float = pixels.dtype.kind == "f"
    if is_float and low >= -OVERSHOOT * high and high <= 1 + OVERSHOOT:
        return 0, 1
    is_measurement = is_float and high < MIN_WHITE_LEVEL and (sample_pixels(pixels) % 1).any()
    if low >= 0 and high < 2**16 and not is_measurement:
        return 0, 2 ** next(depth for depth in COMMON_BIT_DEPTHS if high < 2**depth) - 1
    pixels = _remove_marker(pixels, high + (high - low))
    darker, brighter = pixels[pixels < low].astype(float), pixels[pixels > high].astype(float)
    black = -_find_tail_end(-darker, -low, high - low)
    return black, _find_tail_end(brighter, high, high - low)


def infer_used_bit_depth(pixels: np.ndarray, declared_depth: int) -> int:
    """Returns the common bit depth that holds `pixels`, if `declared_depth` is 2 or more above it.

    A declared depth is evidence, so only outliers and a marker of one value may exceed the result.

    >>> infer_used_bit_depth(np.array([*range(1024), 16383]), 14)
    10
    """
    sample, high = sample_pixels(pixels), estimate_robust_range(pixels)[1]
    for depth in COMMON_BIT_DEPTHS:
        if high < 2**depth and depth <= declared_depth - 2:
            counts = np.unique_counts(sample[sample >= 2**depth]).counts
            if counts.sum() - counts.max(initial=0) <= OUTLIER_FRACTION * len(sample):
                return depth
    return declared_depth


def estimate_robust_range(pixels: np.ndarray) -> tuple[float, float]:
    """Returns the approximate minimum and maximum of `pixels`, ignoring outliers and markers."""
    values = np.sort(sample_pixels(pixels)).astype(float)
    if values[0] >= 0:
        # Zeros are dropped, or a large black background would make the subject look like a marker.
        positive = values[values.searchsorted(0, "right") :]
        high = _estimate_robust_max(positive, 0) if len(positive) else 0
        return min(values[int(len(values) * OUTLIER_FRACTION)], high), high
    tenth = len(values) // 10
    low = -_estimate_robust_max(-values[::-1], -values[-1 - tenth])
    return low, _estimate_robust_max(values, values[tenth])


def sample_pixels(pixels: np.ndarray) -> np.ndarray:
    """Returns about `SAMPLE_SIZE` values, spread evenly over rows, columns and channels."""
    step = pixels.size // SAMPLE_SIZE + 1
    while math.gcd(step, math.prod(pixels.shape[1:])) > 1:
        step += 1
    return pixels.reshape(-1)[::step]


def rescale_to_uint8(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """Maps `low` to 0 and `high` to 255, clipping values outside that range."""
    levels = pixels.astype(np.float32)
    levels -= np.float32(low)
    with np.errstate(over="ignore"):
        levels *= np.float32(255 / (high - low or 1))
    return np.rint(levels, out=levels).clip(0, 255, out=levels).astype(np.uint8)


def _estimate_robust_max(values: np.ndarray, baseline: float) -> float:
    """Returns the largest of the sorted `values` that is neither an outlier nor in a marker."""
    outlier_count = math.ceil(len(values) * OUTLIER_FRACTION)
    if len(values) <= outlier_count:
        return values[-1]
    # Most markers have one constant value, which may be adjacent to the other pixels' values.
    top = values[-1 - outlier_count]
    top_index = int(values.searchsorted(top))
    is_white = abs(top) >= 255 and any(math.log2(abs(top) + i).is_integer() for i in (0, 1))
    is_marker = top_index >= len(values) * (1 - (WHITE_FRACTION if is_white else MARKER_FRACTION))
    values = values[:top_index] if is_marker else values[:-outlier_count]
    # A marker with soft edges or several values appears as a step among the brightest pixels.
    tail = values[int(len(values) * (1 - MARKER_FRACTION)) :]
    for width, step in (outlier_count, MARKER_STEP), (4 * outlier_count, 2 * MARKER_STEP):
        is_step = tail[width:] - tail[:-width] > step * (tail[:-width] - baseline)
        if is_step.any():
            return tail[max(int(is_step.argmax()) - outlier_count, 0)]
    return values[-min(outlier_count, len(values))]


def _find_tail_end(values: np.ndarray, edge: float, span: float) -> float:
    """Returns the largest of `values` that no gap separates from the robust range's `edge`."""
    tail = np.r_[edge, np.sort(values)]
    gaps = np.flatnonzero(np.diff(tail) > OUTLIER_GAP * (span + tail[:-1] - edge))
    return tail[gaps[0] if len(gaps) else -1]


def _remove_marker(pixels: np.ndarray, threshold: float) -> np.ndarray:
    """Removes a marker above `threshold`, with its soft edges, which could otherwise bridge a gap.

    A marker has many pixels at its peak value, whereas natural highlights have few.
    """
    is_bright = pixels > threshold
    peak_count = (pixels == pixels.max()).sum()
    if not is_bright.any() or peak_count <= max(1, MIN_SATURATED_FRACTION * is_bright.sum()):
        return pixels
    from scipy.ndimage import maximum_filter  # Slow to import, and rarely needed.

    return pixels[~maximum_filter(is_bright, 2 * SOFT_EDGE_PIXELS + 1)]
