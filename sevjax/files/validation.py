"""Size limits that readers check before loading a file, and validation of users' arrays."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from sevjax.errors import InputError

MAX_TABLE_BYTES = 2 << 30
# ICD-10-CM has about 75,000 billable codes.
MAX_COLUMNS = 100_000
MAX_VALUES = 500_000_000
# Rows with more or fewer values than the header are padded in Python, at 300 bytes per row.
MAX_RAGGED_ROWS = 1_000_000
# A workbook is parsed in Python, a hundred times more slowly than text.
MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS = 256 << 20, 20_000_000
# The maximum ratio of in-memory size to file size. Tables below the exempt sizes may exceed it.
MAX_EXPANSION = 100
_EXEMPT_BYTES, _EXEMPT_VALUES = 64 << 20, 10_000_000

# Squares of larger values, summed over a dataset, overflow float32.
MAX_FEATURE_MAGNITUDE = 1e15


def validate_size(source: object, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(
            f"{source} holds more than {MAX_TABLE_BYTES >> 30} GiB, the limit for one table. "
            "Drop the columns that are not needed, or split it."
        )


def validate_shape(source: object, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}. Pass one row "
            "per example, and only the columns that are needed."
        )
    if row_count * column_count > MAX_VALUES:
        raise InputError(
            f"{source} has at least {row_count:,} rows of {column_count:,} columns; the limit is "
            f"{MAX_VALUES:,} values. Drop the columns that are not needed, or split it."
        )


def validate_expansion(source: object, compressed_size: int, size: int) -> None:
    if size > max(_EXEMPT_BYTES, MAX_EXPANSION * compressed_size):
        raise InputError(
            f"{source} decompresses to {size >> 20:,} MiB, {size // compressed_size:,} times its "
            f"size; above {_EXEMPT_BYTES >> 20} MiB the limit is {MAX_EXPANSION} times. Save it as "
            "plain CSV."
        )


def validate_pivot_density(
    source: object, row_count: int, column_count: int, value_count: int
) -> None:
    """Raises InputError if pivoting `value_count` rows gives a too large or too sparse table."""
    validate_shape(source, row_count, column_count)
    if row_count * column_count > max(_EXEMPT_VALUES, MAX_EXPANSION * value_count):
        raise InputError(
            f"{source} names {row_count:,} images and {column_count:,} labels, but has values for "
            f"only {value_count:,} of their pairs. Pass one row per image and label."
        )


def validate_workbook_size(source: object, size: int = 0, cell_count: int = 0) -> None:
    if size > MAX_WORKBOOK_BYTES or cell_count > MAX_WORKBOOK_CELLS:
        raise InputError(
            f"{source} exceeds the limit for a workbook: {MAX_WORKBOOK_BYTES >> 20} MiB "
            f"uncompressed, and {MAX_WORKBOOK_CELLS:,} cells in its used range. Save it as CSV."
        )


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Yields the arrays of an npz file, loaded lazily and without unpickling."""
    try:
        with zipfile.ZipFile(path) as archive:
            validate_size(path, sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            yield file
    except InputError:
        raise
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read: {error}. Save plain arrays with numpy.savez, names as "
            "np.array(names, dtype=str)."
        ) from None


def validate_features(array: np.ndarray, name: str, width: int | None = None) -> np.ndarray:
    """Returns `array` as float32 [N, C], where C is `width` if given. Errors call it `name`."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold only numbers, but has dtype {array.dtype}.")
    if array.ndim != 2 or not array.size or width not in (None, array.shape[1]):
        raise InputError(
            f"{name} has the shape {list(array.shape)}; it must be [examples, "
            f"{width or 'features'}], with at least one example. Pool a feature map or a sequence "
            "of tokens first."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        array = array.astype(np.float32, copy=False)
        # A matrix-vector product finds invalid rows without allocating a second [N, C] array.
        is_valid = np.abs(array @ np.ones(array.shape[1], np.float32)) < MAX_FEATURE_MAGNITUDE
    if not is_valid.all():
        row = int(is_valid.argmin())
        column = int(np.abs(array[row]).argmax())
        raise InputError(
            f"{name} holds {array[row, column]:g} in row {row}, column {column} (counting from 0), "
            f"and {np.sum(~is_valid):,} rows hold such values. Remove or impute them."
        )
    return array
