"""Computes image hashes that survive lossy compression and resizing, and finds similar ones.

A hash is a SimHash (Charikar, 2002) of an image's local contrast: the signs of 256 random
projections. Its 32 bytes hold no brightness, and too few bits to reconstruct the image.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterable

import numpy as np
import scipy
from PIL import Image

THUMBNAIL_SIZE = 32
# Thumbnails of images that were decoded below this size depend on that size.
MIN_SOURCE_SIZE = 64
HASH_BYTES = 32
# In gray levels. Clipping stops a frame or a burned-in marker from outweighing the anatomy.
MAX_CONTRAST = 2.0
# An image with less texture, such as one stroke on black, resembles unrelated images.
MIN_CONTRAST, MIN_TEXTURED_FRACTION = 0.1, 0.25
SORT_COUNT, NEIGHBOR_COUNT = 64, 4
IMAGES_PER_CHUNK = 256


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Reduces uint8 [S, S, C] to a gray float32 [T, T], where T is `THUMBNAIL_SIZE`."""
    gray = image[..., 0] if image.shape[-1] == 1 else Image.fromarray(image).convert("L")
    weights = _build_resampling_matrix(len(image))
    return weights @ np.asarray(gray, np.float32) @ weights.T


@functools.cache
def _build_resampling_matrix(size: int) -> np.ndarray:
    identity = Image.fromarray(np.eye(size, dtype=np.float32))
    return np.asarray(identity.resize((size, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))


def compute_contrast(thumbnails: np.ndarray) -> np.ndarray:
    """Returns [N, D], each interior pixel minus the mean of its four neighbors, clipped."""
    vertical = thumbnails[:, :-2, 1:-1] + thumbnails[:, 2:, 1:-1]
    horizontal = thumbnails[:, 1:-1, :-2] + thumbnails[:, 1:-1, 2:]
    contrast = thumbnails[:, 1:-1, 1:-1] - (vertical + horizontal) / 4
    return contrast.reshape(len(thumbnails), -1).clip(-MAX_CONTRAST, MAX_CONTRAST)


def compute_hashes(images: Iterable[np.ndarray]) -> np.ndarray:
    """Returns uint8 [N, HASH_BYTES] for uint8 [S, S, C] `images`; zeros if one lacks texture."""
    # Run directories store these hashes, so the projection must not depend on NumPy's generators.
    shape = (THUMBNAIL_SIZE - 2) ** 2, HASH_BYTES
    random_bytes = np.frombuffer(hashlib.shake_256(b"sevjax").digest(shape[0] * shape[1]), np.uint8)
    projection = np.unpackbits(random_bytes.reshape(shape), axis=1).astype(np.float32) - 0.5
    hashes = [np.zeros((0, HASH_BYTES), np.uint8)]
    for chunk in itertools.batched(map(make_thumbnail, images), IMAGES_PER_CHUNK):
        contrast = compute_contrast(np.stack(chunk))
        textured_fraction = np.mean(np.abs(contrast) > MIN_CONTRAST, axis=1, keepdims=True)
        bits = (contrast @ projection > 0) & (textured_fraction >= MIN_TEXTURED_FRACTION)
        hashes.append(np.packbits(bits, axis=1))
    return np.concatenate(hashes)


def find_similar_pairs(hashes: np.ndarray, max_distance: int) -> np.ndarray:
    """Returns int [P, 2], pairs of nonzero `hashes` that differ in at most `max_distance` bits.

    The hashes are sorted by several random selections of their bytes, and only neighbors in each
    order are compared, which takes O(N log N) time. A large cluster is linked by a chain of pairs.
    """
    rows = np.flatnonzero(hashes.any(axis=1))
    hashes, pairs = hashes[rows], []
    for index in range(SORT_COUNT):
        ranks = np.frombuffer(hashlib.shake_256(bytes([index])).digest(4 * HASH_BYTES), "<u4")
        keys = hashes.take(ranks.argsort()[:8], axis=1).view(">u8")[:, 0]
        order = keys.astype(np.uint64).argsort(kind="stable")
        words = hashes.take(order, axis=0).view(np.uint64)
        for offset in range(1, NEIGHBOR_COUNT + 1):
            bit_counts = np.bitwise_count(words[offset:] ^ words[:-offset])
            distances = np.einsum("nw->n", bit_counts, dtype=np.uint16)
            matches = np.flatnonzero(distances <= max_distance)
            pairs.append(np.column_stack([order[matches], order[matches + offset]]))
    codes = np.unique(np.sort(np.concatenate(pairs), axis=1) @ [len(rows), 1])
    return rows[np.column_stack(np.divmod(codes, max(len(rows), 1)))]


def label_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Returns int [node_count], each node's connected component under the [P, 2] edges `pairs`."""
    edges = np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])
    graph = scipy.sparse.coo_array(edges, shape=(node_count, node_count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
