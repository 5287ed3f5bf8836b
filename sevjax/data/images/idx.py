"""Reads IDX files, the format of MNIST and similar data sets."""

import gzip
import math
import os
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from sevjax.data.filesystem import require_file
from sevjax.data.images.files import resize_image
from sevjax.errors import InputError

MAX_IDX_BYTES = 2 << 30


def get_idx_patterns(prefix: str, content: str) -> list[str]:
    """Returns glob patterns for `prefix` ("train", "t10k") and `content` ("images", "labels")."""
    return [f"*{prefix}?{content}?idx?-ubyte{suffix}" for suffix in (".gz", "")]


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """Returns an IDX file of bytes, gzipped or not, as a uint8 array with `ndim` axes."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            if file.read(4) != bytes([0, 0, 8, ndim]):
                raise ValueError(f"its header is not that of a {ndim}-dimensional uint8 array")
            shape = np.frombuffer(file.read(4 * ndim), ">u4", ndim).tolist()
            if not 0 < math.prod(shape) <= MAX_IDX_BYTES:
                limit = tqdm.format_sizeof(MAX_IDX_BYTES, "B")
                raise ValueError(f"its shape {shape} is empty or past the limit of {limit}")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
        except (ValueError, EOFError, OSError, zlib.error) as error:
            raise InputError(f"{path} is not a valid IDX file: {error}. Fetch it again.") from error


def resize_gray_array(pixels: np.ndarray, size: int, channels: int) -> np.ndarray:
    """Applies `resize_image` to a grayscale array, unless it already has the requested shape."""
    if (*pixels.shape, 1) == (size, size, channels):
        return pixels[..., None]
    return resize_image(Image.fromarray(pixels), size, channels)


def read_idx_images(
    path: str | os.PathLike[str], size: int, channels: int = 1, max_images: int = 0
) -> np.ndarray:
    """Returns the first `max_images` (0 for all) of an IDX image file as uint8 [N, S, S, C].

    `path` may be a directory, in which case its test images are preferred.
    """
    root = Path(path).expanduser()
    if not root.exists():
        raise InputError(f"{root} does not exist. Pass an IDX image file or its directory.")
    patterns = [*get_idx_patterns("t10k", "images"), *get_idx_patterns("", "images"), "*idx3*"]
    images = read_idx(require_file(root, "an IDX image file", *patterns), 3)[: max_images or None]
    return np.stack([resize_gray_array(image, size, channels) for image in images])
