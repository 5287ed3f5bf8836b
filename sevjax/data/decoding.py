"""Defines `Split`, and decodes a source's rows into one through the image cache."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sevjax.core.metrics import binarize_targets
from sevjax.data import perceptual_hash
from sevjax.data.duplicates import SizedDecodeFn, add_near_duplicates, find_duplicates
from sevjax.data.images.cache import CachedImages, load_cached_images
from sevjax.data.images.files import decode_image, infer_channel_count
from sevjax.data.options import DataOptions, LegacyOptions
from sevjax.data.records import Records
from sevjax.errors import InputError
from sevjax.files.storage import get_cache_directory, write_text

# Maps (rows of the decoded images, image size, channels) to a hash of each image at that size.
type DigestFn = Callable[[np.ndarray, int, int], list[bytes]]

MAX_LISTED_BAD_IMAGES = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """One split: `ids` and `patients` (str [N]), `targets` (float32 [N, L]), metadata and images.

    Patients who share an image are merged. Without patient ids, `patients` holds the image ids.
    """

    ids: np.ndarray
    patients: np.ndarray
    targets: np.ndarray
    metadata: pd.DataFrame
    _pixels: np.ndarray = dataclasses.field(repr=False)
    _rows: np.ndarray = dataclasses.field(repr=False)
    _digest: DigestFn | None = dataclasses.field(default=None, repr=False)
    _hashes: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def truth(self) -> np.ndarray:
        """The int8 [N, L] labels for scoring, in which a smoothed label is unknown (-1)."""
        return binarize_targets(self.targets)

    def get_images(self, indices: ArrayLike | slice) -> np.ndarray:
        """Returns uint8 [B, S, S, C], or float32 [B, 1, 1, C] for a source of features."""
        return self._pixels.take(self._rows[self._normalize_indices(indices)], axis=0)

    @property
    def image_shape(self) -> tuple[int, int]:
        """The image size (height and width) and the number of channels."""
        return self._pixels.shape[1], self._pixels.shape[3]

    def compute_digests(self, image_size: int, channels: int) -> list[bytes]:
        """Returns a hash of each image at `image_size`, decoding it again if necessary."""
        if self._digest is None:
            return _hash_images(self._pixels, self._rows)
        return self._digest(self._rows, image_size, channels)

    def get_perceptual_hashes(self) -> np.ndarray:
        """Returns uint8 [N, HASH_BYTES], which is zero for an image that has no such hash."""
        if self._hashes is None:
            return np.zeros((len(self), perceptual_hash.HASH_BYTES), np.uint8)
        return self._hashes[self._rows]

    def take(self, indices: ArrayLike | slice) -> "Split":
        """Returns the examples at `indices`, without copying their images."""
        selection = self._normalize_indices(indices)
        return dataclasses.replace(
            self,
            ids=self.ids[selection],
            patients=self.patients[selection],
            targets=self.targets[selection],
            metadata=self.metadata.iloc[selection].reset_index(drop=True),
            _rows=self._rows[selection],
        )

    @staticmethod
    def _normalize_indices(indices: ArrayLike | slice) -> np.ndarray | slice:
        if isinstance(indices, slice):
            return indices
        array = np.asarray(indices)
        return array if array.size else array.astype(int)


def _hash_images(pixels: np.ndarray, rows: np.ndarray) -> list[bytes]:
    return [hashlib.sha256(pixels[row].tobytes()).digest() for row in rows]


class DecodedRows(NamedTuple):
    """The result of decoding a subset of a source's rows.

    Attributes:
      examples: All rows, with the source's raw targets. Only the decoded rows have an image.
      bad_rows: The rows whose image is missing or unreadable.
      duplicates: The rows of each group of duplicate images.
      excluded_counts: The number of `bad_rows`, by reason.
      file_sizes: The file size of each decoded row.
    """

    examples: Split
    bad_rows: np.ndarray
    duplicates: list[np.ndarray]
    excluded_counts: dict[str, int]
    file_sizes: np.ndarray


def decode_rows(
    records: Records, metadata: pd.DataFrame, rows: np.ndarray, options: DataOptions
) -> DecodedRows:
    """Decodes and validates the images at `rows`, which must be in ascending order."""
    table = records.table.reset_index(drop=True)
    channels = options.channels or records.channels or infer_channel_count(table["file"].tolist())
    images = _load_images(records, rows, options.image_size, channels)
    pixels, bad_indices = images.pixels, _validate_images(images, options, records.origin)
    readable = np.delete(np.arange(len(rows)), bad_indices)
    hashes = _compute_perceptual_hashes(records, rows, pixels, readable)
    candidate_hashes = None if isinstance(options, LegacyOptions) else hashes

    def compute_digests(indices: np.ndarray, size: int, channels: int) -> list[bytes]:
        if records.render is not None:  # The noise differs between renderings, so ids are hashed.
            keys = (f"{records.origin}/{name}" for name in records.table["id"].iloc[rows[indices]])
            return [hashlib.sha256(key.encode()).digest() for key in keys]
        if pixels.shape[1:] == (size, size, channels):
            return _hash_images(pixels, indices)
        resized = _load_images(records, rows[indices], size, channels).pixels
        return _hash_images(resized, np.arange(len(indices)))

    examples = Split(
        ids=table["id"].to_numpy(object),
        patients=table["patient"].to_numpy(object),
        targets=records.targets,
        metadata=metadata,
        _pixels=pixels,
        _rows=np.searchsorted(rows, np.arange(len(table))),
        _digest=compute_digests,
        _hashes=hashes,
    )
    return DecodedRows(
        examples=examples,
        bad_rows=rows[bad_indices],
        duplicates=_find_duplicate_rows(records, rows, pixels, readable, candidate_hashes),
        excluded_counts={"missing": len(images.missing), "unreadable": len(images.unreadable)},
        file_sizes=images.file_sizes,
    )


def _load_images(records: Records, rows: np.ndarray, size: int, channels: int) -> CachedImages:
    if records.features is not None:
        features = records.features[records.table["row"].to_numpy()[rows], None, None]
        return CachedImages(pixels=features, file_sizes=np.zeros(len(rows), np.int64))
    if records.render is not None:
        pixels = records.render(rows).repeat(channels, axis=-1)
        return CachedImages(pixels=pixels, file_sizes=np.zeros(len(rows), np.int64))
    files, ids = (records.table[column].iloc[rows].tolist() for column in ("file", "id"))
    decode = _make_decode_fn(records, rows, channels)
    return load_cached_images(files, ids, lambda index: decode(index, size), size, channels)


def _make_decode_fn(records: Records, rows: np.ndarray, channels: int) -> SizedDecodeFn:
    if decode := records.decode:
        return lambda index, size: decode(int(rows[index]), size, channels)
    files = records.table["file"].iloc[rows].tolist()
    return lambda index, size: decode_image(files[index], size, channels)


def _compute_perceptual_hashes(
    records: Records, rows: np.ndarray, pixels: np.ndarray, readable: np.ndarray
) -> np.ndarray | None:
    """Returns a hash for each of `rows`, or None unless each image is a file of its own."""
    if records.render or records.decode or records.features is not None:
        return None
    if pixels.shape[1] < perceptual_hash.MIN_SOURCE_SIZE:
        pixels = _load_images(records, rows, perceptual_hash.MIN_SOURCE_SIZE, 1).pixels
    hashes = np.zeros((len(rows), perceptual_hash.HASH_BYTES), np.uint8)
    hashes[readable] = perceptual_hash.compute_hashes(pixels[index] for index in readable)
    return hashes


def _find_duplicate_rows(
    records: Records,
    rows: np.ndarray,
    pixels: np.ndarray,
    readable: np.ndarray,
    hashes: np.ndarray | None,
) -> list[np.ndarray]:
    """Returns each group of `rows` whose images are identical or, with `hashes`, nearly so."""
    if records.render is not None:
        return []
    if records.features is not None:
        keys = pd.Series(_hash_images(pixels, np.arange(len(rows))))
        return [rows[group] for group in keys.groupby(keys).indices.values() if len(group) > 1]
    table, decode = records.table.iloc[rows], _make_decode_fn(records, rows, pixels.shape[-1])
    groups = find_duplicates(table, pixels, readable, decode)
    if hashes is not None:
        groups = add_near_duplicates(groups, table, hashes, decode)
    return [rows[group] for group in groups]


def _validate_images(images: CachedImages, options: DataOptions, origin: str) -> list[int]:
    """Returns the indices of the bad images, or raises InputError unless they may be skipped."""
    messages = images.unreadable | images.missing
    if not messages or options.skip_bad_images:
        return list(messages)
    lines = list(messages.values())
    if len(lines) > MAX_LISTED_BAD_IMAGES:
        list_path = get_cache_directory() / f"bad_images_{options.name}.txt"
        write_text(list_path, "\n".join(lines) + "\n", private=True)
        lines[MAX_LISTED_BAD_IMAGES:] = [f"and more; {list_path} lists them all"]
    raise InputError(
        f"{origin}: of {len(images.pixels):,} images, {len(images.missing):,} are missing and "
        f"{len(images.unreadable):,} are unreadable:\n  " + "\n  ".join(lines) + "\nRestore them, "
        "or exclude them with --config.data.skip_bad_images=True, which the report counts."
    )
