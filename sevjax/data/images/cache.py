"""Decodes images once into a memory-mapped array.

A cache is a directory named by a hash of the image paths and the preprocessing. Its `pixels` file
holds the images, and `stamps` holds the signature that each source file had when it was decoded: an
int64 row of size, mtime, ctime, inode and checksum. A row whose signature is out of date is decoded
again, which also resumes an interrupted build.
"""

import dataclasses
import errno
import functools
import hashlib
import itertools
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd
import xxhash
from tqdm import tqdm

from sevjax.core.parallel import count_usable_cores, map_in_threads
from sevjax.data.filesystem import map_lookups
from sevjax.errors import InputError
from sevjax.files.storage import get_cache_directory, replace_atomically

SIZE, MODIFIED, CHANGED, INODE, CHECKSUM = COLUMNS = range(5)
# Sentinel values of the SIZE column.
MISSING, NOT_DECODED = -1, -2
NO_CHECKSUM = 0

# Increment this whenever a decoder change gives different pixels for the same file.
DECODING_VERSION = 4
MIN_THREADED_DECODE_SECONDS = 2e-4
# Decoding from a mounted bucket is I/O-bound, so it benefits from more threads than cores.
IO_BOUND_FRACTION, IO_BOUND_THREAD_COUNT = 0.8, 16
IMAGES_PER_TASK, TIMED_IMAGE_COUNT = 16, 8
COMMIT_INTERVAL_SECONDS = 2.0
MIN_LOGGED_BYTES = 100_000_000
WRITE_BUFFER_BYTES = 1 << 20

type DecodeFn = Callable[[int], np.ndarray]
type DecodeResult = tuple[int, np.ndarray | str]

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CachedImages:
    """Decoded uint8 [N, S, S, C] `pixels`, `file_sizes` [N], and error messages by row."""

    pixels: np.ndarray
    file_sizes: np.ndarray
    missing: dict[int, str] = dataclasses.field(default_factory=dict)
    unreadable: dict[int, str] = dataclasses.field(default_factory=dict)


def load_cached_images(
    files: Sequence[str], ids: Sequence[str], decode: DecodeFn, image_size: int, channels: int
) -> CachedImages:
    """Returns the images `decode(0)`, `decode(1)`, …, decoding only those that are not cached.

    Args:
      files: The absolute path of the file that holds each image.
      ids: Ids that distinguish the images within one file.
      decode: Returns a uint8 [S, S, C] image or raises InputError. It must be thread-safe.
      image_size: S, the height and width in pixels.
      channels: C, 1 or 3.
    """
    shape, row_bytes = (len(files), image_size, image_size, channels), image_size**2 * channels
    key = hashlib.sha256(f"{DECODING_VERSION} {shape}".encode())
    for file, image_id in zip(files, ids, strict=True):
        key.update(os.fsencode(f"{file}\0{image_id}\0"))
    directory = get_cache_directory() / "images" / key.hexdigest()[:24]
    signatures = _FileSignatures(files)
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)  # The images may be patient data.
        with _create_lock(directory):
            unreadable = _update_cache(directory, signatures, decode, row_bytes)
            pixels = np.asarray(np.memmap(directory / "pixels", np.uint8, "r", shape=shape))
    except OSError as error:
        required_size = tqdm.format_sizeof(len(files) * row_bytes + signatures.values.nbytes, "B")
        raise InputError(
            f"Cannot write the image cache {directory} ({error.strerror or error}). It needs "
            f"{required_size}; free disk space, or set SEVJAX_CACHE to another directory."
        ) from error
    sizes = signatures.values[:, SIZE]
    missing = {row: f"{files[row]}: not found" for row in np.flatnonzero(sizes == MISSING).tolist()}
    return CachedImages(pixels=pixels, file_sizes=sizes, missing=missing, unreadable=unreadable)


def describe_cache() -> str:
    """Returns a message with the location and total size of the image cache."""
    directory = get_cache_directory() / "images"
    byte_count = sum(file.stat().st_size for file in directory.glob("*/pixels"))
    return (
        f"The image cache {directory} holds {tqdm.format_sizeof(byte_count, 'B')}. Nothing is "
        "evicted; you may delete it when no run is decoding."
    )


def compute_checksum(file: str, signature: Sequence[int]) -> int:
    """Returns the checksum of `file`, or `NO_CHECKSUM` if it no longer matches `signature`."""
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
            digest: Any = hashlib.file_digest(stream, xxhash.xxh3_64)
            current = _make_signature(os.fstat(stream.fileno()))
    except OSError:
        return NO_CHECKSUM
    return digest.intdigest() >> 1 if current[:INODE] == tuple(signature[:INODE]) else NO_CHECKSUM


class _FileSignatures:
    """The current signatures of `files`, as int64 [N, 5] `values` with no checksums yet."""

    def __init__(self, files: Sequence[str]) -> None:
        unique = list(dict.fromkeys(files))
        rows = np.array(map_lookups(_read_signature, unique), np.int64).reshape(-1, len(COLUMNS))
        self.values = rows if len(rows) == len(files) else rows[pd.Index(unique).get_indexer(files)]
        self._files, self._compute_checksum = files, functools.lru_cache(256)(compute_checksum)

    def get_checksum(self, row: int) -> int:
        """Returns the checksum of the file of `row`. Nearby rows of one file read it only once."""
        return self._compute_checksum(self._files[row], tuple(self.values[row, :INODE].tolist()))

    def find_stale_rows(self, stored: np.ndarray) -> np.ndarray:
        """Returns the rows to decode, and updates `stored` where only metadata has changed.

        Renaming, restoring, `touch` and `chmod` change metadata, so checksums are then compared.
        """
        current = self.values
        is_stale = stored[:, SIZE] != current[:, SIZE]
        has_new_inode = stored[:, INODE] != current[:, INODE]
        if 2 * has_new_inode[~is_stale].sum() > (~is_stale).sum():
            # A bucket gets new inode numbers at each mount. A new inode then matters only if the
            # file could have been swapped with another of the same size and timestamps.
            inodes = pd.DataFrame(current[:, :CHECKSUM]).groupby([SIZE, MODIFIED, CHANGED])[INODE]
            has_new_inode &= (inodes.transform("nunique") > 1).to_numpy()
        is_touched = (stored[:, MODIFIED:INODE] != current[:, MODIFIED:INODE]).any(axis=1)
        changed = np.flatnonzero((is_touched | has_new_inode) & ~is_stale)
        checksums = np.array(map_lookups(self.get_checksum, changed.tolist()), np.int64)
        is_stale[changed] = (checksums != stored[changed, CHECKSUM]) | (checksums == NO_CHECKSUM)
        is_outdated = ~is_stale & (stored[:, :CHECKSUM] != current[:, :CHECKSUM]).any(axis=1)
        stored[is_outdated, :CHECKSUM] = current[is_outdated, :CHECKSUM]
        return np.flatnonzero(is_stale & (current[:, SIZE] != MISSING))


def _read_signature(file: str) -> tuple[int, ...]:
    try:
        return _make_signature(os.stat(file))  # noqa: PTH116 - pathlib is slower.
    except (OSError, ValueError):
        return (MISSING,) * len(COLUMNS)


def _make_signature(status: os.stat_result) -> tuple[int, ...]:
    inode = status.st_ino % 2**63
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, inode, NO_CHECKSUM


def _create_lock(directory: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(directory / "lock")
    try:
        with lock.acquire(timeout=2):
            pass
    except filelock.Timeout:
        logger.info("Waiting for another run, which is decoding the same images.")
    return lock


def _update_cache(
    directory: Path, signatures: _FileSignatures, decode: DecodeFn, row_bytes: int
) -> dict[int, str]:
    """Decodes the stale rows, and returns the error message of each row that fails."""
    for temporary_path in directory.glob(".[0-9]*"):  # Left by a process that was killed.
        temporary_path.unlink()
    pixels_path, signatures_path = directory / "pixels", directory / "stamps"
    current = signatures.values
    sizes = {pixels_path: len(current) * row_bytes, signatures_path: current.nbytes}
    if not all(path.exists() and path.stat().st_size == size for path, size in sizes.items()):
        with replace_atomically(signatures_path) as temporary_path:
            temporary_path.write_bytes(np.full_like(current, NOT_DECODED).data)
        with replace_atomically(pixels_path) as temporary_path:
            _allocate_file(temporary_path, sizes[pixels_path])
    on_disk = np.fromfile(signatures_path, np.int64).reshape(current.shape)
    stored = on_disk.copy()
    stale_rows = signatures.find_stale_rows(stored)
    if not np.array_equal(stored, on_disk):
        _overwrite_file(signatures_path, stored)
    if not len(stale_rows):
        return {}
    if (stored[stale_rows, SIZE] != NOT_DECODED).any():
        # Copy on write: a run that has mapped the old file must keep seeing the old images.
        with replace_atomically(pixels_path) as temporary_path:
            shutil.copyfile(pixels_path, temporary_path)
        stored[stale_rows] = NOT_DECODED
        _overwrite_file(signatures_path, stored)

    def decode_and_checksum(row: int) -> np.ndarray:
        image = decode(row)
        current[row, CHECKSUM] = signatures.get_checksum(row)
        return image

    unreadable: dict[int, str] = {}
    written_rows: list[int] = []
    committed_at = time.monotonic()
    progress = tqdm(
        desc="Decoding",
        total=len(stale_rows),
        unit=" images",
        delay=1,
        mininterval=0.1 if sys.stderr.isatty() else 10,  # Limits the size of log files.
    )
    # On a full disk, write() raises OSError, whereas a store into a memory map raises SIGBUS.
    with pixels_path.open("r+b", WRITE_BUFFER_BYTES) as file, progress:

        def commit_rows() -> None:
            file.flush()
            os.fsync(file.fileno())
            stored[written_rows] = current[written_rows]
            _overwrite_file(signatures_path, stored)
            written_rows.clear()

        next_row = 0
        try:
            for row, image in _decode_in_parallel(decode_and_checksum, stale_rows):
                if isinstance(image, str):
                    unreadable[row] = image
                else:
                    if row != next_row:  # seek() flushes the buffer, which slows small images.
                        file.seek(row * row_bytes)
                    file.write(image.tobytes())
                    next_row = row + 1
                    written_rows.append(row)
                progress.update()
                if time.monotonic() > committed_at + COMMIT_INTERVAL_SECONDS:
                    commit_rows()
                    committed_at = time.monotonic()
        finally:
            commit_rows()
    if len(stale_rows) * row_bytes >= MIN_LOGGED_BYTES:
        logger.info(describe_cache())
    return unreadable


def _allocate_file(path: Path, byte_count: int) -> None:
    """Creates a zero-filled file. On a full tmpfs, reading a mapped sparse file raises SIGBUS."""
    with path.open("wb") as file:
        file.truncate(byte_count)
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, byte_count)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


def _overwrite_file(path: Path, content: np.ndarray) -> None:
    with path.open("r+b") as file:
        file.write(content.tobytes())
        file.flush()
        os.fsync(file.fileno())


def _decode_in_parallel(decode: DecodeFn, rows: np.ndarray) -> Iterator[DecodeResult]:
    """Yields each row with its image or its error message, holding few images in memory.

    Threads suffice, since Pillow releases the GIL while it decodes and resizes. Very small images
    spend most of their time holding the GIL, so they are decoded serially.
    """

    def decode_chunk(chunk: np.ndarray) -> list[DecodeResult]:
        results: list[DecodeResult] = []
        for row in chunk.tolist():
            try:
                results.append((row, decode(row)))
            except InputError as error:
                results.append((row, str(error)))
        return results

    starts = range(1 + TIMED_IMAGE_COUNT, len(rows), IMAGES_PER_TASK)
    chunks = (rows[start : start + IMAGES_PER_TASK] for start in starts)
    yield from decode_chunk(rows[:1])  # The first call imports the decoder, so it is not timed.
    start_time, start_cpu_time = time.perf_counter(), time.thread_time()
    timed_results = decode_chunk(rows[1 : 1 + TIMED_IMAGE_COUNT])
    seconds, cpu_seconds = time.perf_counter() - start_time, time.thread_time() - start_cpu_time
    yield from timed_results
    is_fast = seconds < len(timed_results) * MIN_THREADED_DECODE_SECONDS
    is_io_bound = seconds - cpu_seconds > IO_BOUND_FRACTION * seconds
    workers = max(count_usable_cores(), IO_BOUND_THREAD_COUNT if is_io_bound else 1)
    rest = map(decode_chunk, chunks) if is_fast else map_in_threads(decode_chunk, chunks, workers)
    yield from itertools.chain.from_iterable(rest)
