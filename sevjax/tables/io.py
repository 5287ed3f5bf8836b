"""Reads and writes tables: CSV and TSV (optionally gzipped), Parquet and Excel.

`read_table` returns every value as a string, so that ids such as `007` or `1.10` are preserved.
`parse_numeric_columns` converts selected columns to floats.
"""

import codecs
import collections
import csv
import functools
import io
import itertools
import os
import re
import statistics
import warnings
import zipfile
import zlib
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from sevjax.errors import InputError, suggest_closest_match
from sevjax.files import validation
from sevjax.files.names import normalize_name
from sevjax.files.storage import replace_atomically

_SEPARATORS = "\t;,|"
_SAMPLE_BYTES = 4 << 20
_SAMPLE_ROWS = 60
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error
# XML parsers raise SyntaxError. openpyxl raises the others on malformed workbook parts.
_WORKBOOK_ERRORS = *_ZIP_ERRORS, SyntaxError, LookupError, TypeError, ValueError, OSError

# The name prefix of a column that has no header, as in pandas.
UNNAMED_PREFIX = "Unnamed: "
_PARQUET_SUFFIXES = (".parquet", ".pq")
# A spreadsheet formula's prefix. It includes apostrophes, so that escaping is reversible.
_FORMULA = r"'*[=+\-@]"
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
NA_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")
BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "positive", "pos", "present", "checked"), "1"),
    **dict.fromkeys(("false", "no", "n", "negative", "neg", "absent", "unchecked"), "0"),
}


def read_table(
    path: str | os.PathLike[str], has_header: bool = True, skip: Container[str] = ()
) -> pd.DataFrame:
    """Reads a table as strings, tolerating the formatting of spreadsheet exports.

    Args:
      path: The file. Its suffix selects the format, and `book.xlsx#Labels` selects a sheet.
      has_header: If False, every row of a text file or sheet is data, and the columns are unnamed.
      skip: Parquet columns to skip.

    Returns:
      Every value as a trimmed string, "" if blank. For error messages, the index holds line numbers
      (row numbers for Parquet and Excel) and `attrs["source"]` the path. Title rows, empty rows and
      repeated headers are dropped. A non-empty column without a name is called `Unnamed: N`.
    """
    path, sheet = split_sheet_path(Path(path))
    if not path.is_file():
        siblings = [entry.name for entry in path.parent.glob("*") if entry.is_file()]
        raise InputError(f"{path} is not a file.{suggest_closest_match(path.name, siblings)}")
    validation.validate_size(path, path.stat().st_size)
    try:
        return _read_table(path, sheet, has_header, skip)
    except MemoryError as error:
        raise InputError(
            f"{path} does not fit in this machine's free memory. Drop the columns that are not "
            "needed, or split it."
        ) from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV (UTF-8).") from error
    except (pa.ArrowException, csv.Error, OSError) as error:
        reason = str(error)[:200]
        raise InputError(f"{path} cannot be read as a table: {reason}. Save it again.") from error


def _read_table(path: Path, sheet: str, has_header: bool, skip: Container[str]) -> pd.DataFrame:
    is_parquet = path.suffix.lower() in _PARQUET_SUFFIXES
    is_workbook = path.suffix.lower() in _WORKBOOK_SUFFIXES
    if is_parquet:
        header, table, lines = _read_parquet(path, skip)
    elif is_workbook:
        header, table, lines = _read_workbook(path, sheet, has_header)
    else:
        header, table, lines = _read_delimited(path, has_header)
    columns = [column.chunks for column in table.columns]
    del table
    named: list[tuple[str, pa.ChunkedArray]] = []
    is_empty, is_header = np.ones((2, len(lines)), bool)
    for index, name in enumerate(header):
        column = _trim_chunks(columns[index])
        is_blank = pc.equal(column, "").to_numpy()
        is_empty &= is_blank
        if is_header.any():
            is_header &= pc.equal(column, name).to_numpy()
        if not is_parquet and pc.any(pc.starts_with(column, "'")).as_py():
            column = pc.replace_substring_regex(column, f"^'({_FORMULA})", r"\1")
        if name or not is_blank.all():
            unescaped = name if is_parquet else re.sub(f"^'({_FORMULA})", r"\1", name)
            named.append((unescaped or f"{UNNAMED_PREFIX}{index}", column))
    for name, count in collections.Counter(name for name, _ in named).items():
        if count > 1:
            raise InputError(f"{path} has {count} columns named {name!r}. Keep one of them.")
    frame = pa.table(dict(named)).to_pandas()
    frame.index = pd.Index(lines, name="row" if is_parquet or is_workbook else "line")
    if (is_empty | is_header).any():
        frame = frame[~(is_empty | is_header)]
    frame.attrs["source"] = str(path)
    return frame


def _read_delimited(path: Path, has_header: bool) -> tuple[list[str], pa.Table, np.ndarray]:
    """Returns the column names, the body as a table of strings, and each row's line number."""
    rows, separator = _read_sample_rows(path)
    header_index = _find_header_row(rows) if has_header else -1
    header = rows[header_index] if has_header else [""] * max(map(len, rows))
    body_widths = [len(row) for row in rows[header_index + 1 :] if any(row)]
    width = statistics.mode(body_widths or [len(header)])
    _validate_text_size(path, max(width, len(header)))
    names = [str(index) for index in range(max(width, len(header)))]
    ragged_rows: dict[int, str] = {}

    def collect_ragged_row(row: pa.csv.InvalidRow) -> str:
        ragged_rows[row.number] = row.text
        return "skip" if len(ragged_rows) <= validation.MAX_RAGGED_ROWS else "error"

    # Arrow reports the line numbers of invalid rows only when it runs single-threaded.
    read_options = pa.csv.ReadOptions(
        column_names=names[:width], use_threads=False, block_size=_SAMPLE_BYTES
    )
    parse_options = pa.csv.ParseOptions(
        delimiter=separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=collect_ragged_row,
    )
    convert_options = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()))
    try:
        with pa.input_stream(path) as stream:
            table = pa.csv.read_csv(stream, read_options, parse_options, convert_options)
    except pa.ArrowInvalid as error:
        if len(ragged_rows) > validation.MAX_RAGGED_ROWS:
            raise InputError(
                f"{path} has more than {validation.MAX_RAGGED_ROWS:,} rows with fewer or more "
                "values than its header, which is the limit. Give every row one value per column."
            ) from None
        if "straddl" in str(error):
            raise InputError(
                f"{path} has a row longer than {_SAMPLE_BYTES >> 20} MiB, the limit for one row. "
                'Is a quote (") never closed?'
            ) from None
        raise
    for name in names[width:]:
        table = table.append_column(name, pa.repeat(pa.scalar("", pa.large_string()), len(table)))
    lines = np.delete(np.arange(len(table) + len(ragged_rows) + 1), [0, *ragged_rows])
    body_rows = {line: text for line, text in ragged_rows.items() if line > header_index + 1}
    if body_rows:
        padded = [_pad_ragged_row(path, *item, separator, len(names)) for item in body_rows.items()]
        table = pa.concat_tables([table, pa.table(list(zip(*padded, strict=True)), table.schema)])
        lines = np.concatenate([lines, list(body_rows)])
        order = np.argsort(lines)
        table, lines = table.take(order), lines[order]
    if len(table) and any(column[-1].as_py().endswith("\n") for column in table.columns):
        raise InputError(f'{path}, line {lines[-1]}: a quote (") is never closed. Close it.')
    first = int(np.searchsorted(lines, header_index + 2))
    return header + [""] * (len(names) - len(header)), table.slice(first), lines[first:]


def _validate_text_size(path: Path, width: int) -> None:
    """Checks the size limits by streaming, since a compressed file can expand a thousandfold."""
    size = line_count = 0
    decoder = codecs.getincrementaldecoder("utf-8")()
    with pa.input_stream(path) as stream:
        while block := stream.read(_SAMPLE_BYTES):
            newline_count = block.count(b"\n") or block.count(b"\r")
            if not newline_count and len(block) == _SAMPLE_BYTES:
                raise InputError(
                    f"{path}, line {line_count + 1} is longer than {_SAMPLE_BYTES >> 20} MiB, the "
                    "limit for one row. Drop the columns that are not needed."
                )
            size, line_count = size + len(block), line_count + newline_count
            validation.validate_size(path, size)
            validation.validate_shape(path, line_count, width)
            decoder.decode(block)
    validation.validate_expansion(path, path.stat().st_size, size)


def _read_sample_rows(path: Path) -> tuple[list[list[str]], str]:
    """Returns the first rows, and the separator that splits them most consistently."""
    with pa.input_stream(path) as stream:
        prefix = stream.read(_SAMPLE_BYTES)
    if len(prefix) == _SAMPLE_BYTES:
        prefix = prefix[: prefix.rfind(b"\n") + 1] or prefix
    text = codecs.getincrementaldecoder("utf-8-sig")().decode(prefix)

    def parse_rows(separator: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        return [[value.strip() for value in row] for row in itertools.islice(reader, _SAMPLE_ROWS)]

    def score_separator(separator: str) -> tuple[int, int]:
        try:
            widths = [len(row) for row in parse_rows(separator) if len(row) > 1]
        except csv.Error:  # With the wrong separator, a wide row exceeds `csv`'s field size limit.
            return -1, 0
        # Decimal commas and A|B values also split the body, but not the header.
        return widths.count(statistics.mode(widths or [0])), len(widths)

    quoted_match = re.match(f'"(?:[^"]|"")*"([{_SEPARATORS}])"', text[:1000])
    separator = quoted_match[1] if quoted_match else max(_SEPARATORS, key=score_separator)
    rows = parse_rows(separator)
    if not any(map(any, rows)):
        raise InputError(f"{path} is empty. It needs a header row and rows below it.")
    return rows, separator


def _find_header_row(rows: list[list[str]]) -> int:
    """Returns the index of the first row with about as many values as the last rows have."""
    value_counts = [sum(map(bool, row)) for row in rows]
    nonzero_counts = [count for count in value_counts if count]
    typical_count = statistics.median_low(nonzero_counts[len(nonzero_counts) // 2 :])
    for index, (row, count) in enumerate(zip(rows, value_counts, strict=True)):
        count += bool(count and not row[0])  # pandas leaves its index column unnamed.
        if count >= min(2, max(nonzero_counts)) and 3 * count > 2 * typical_count:
            candidates = [earlier for earlier in range(index) if value_counts[earlier] > 1]
            # A header with many unnamed columns has fewer values than the rows below it.
            return candidates[-1] if candidates and _is_data_row(row, rows[index + 1 :]) else index
    return value_counts.index(max(value_counts))


def _is_data_row(row: list[str], later_rows: list[list[str]]) -> bool:
    """Returns whether `row` has repeated or non-integer numbers, or a later row's digit pattern."""
    numbers = [value for value in row if re.fullmatch(r"-?\d+([.,]\d+)?([eE][+-]?\d+)?", value)]
    if len(set(numbers)) < len(numbers) or not all(value.isdigit() for value in numbers):
        return True

    def mask_digits(values: list[str]) -> list[str]:
        return [re.sub(r"\d+", "0", value[:100]) for value in values]

    return bool(numbers) and mask_digits(row) in map(mask_digits, later_rows)


def _pad_ragged_row(path: Path, line: int, text: str, separator: str, width: int) -> list[str]:
    """Pads a row that omits trailing empty values. Raises InputError if it has extra values."""
    row = next(csv.reader(io.StringIO(text, newline=""), delimiter=separator), [])
    if text.count('"') % 2 and "\n" in text:
        raise InputError(f'{path}, line {line}: a quote (") is never closed. Close it.')
    if any(value.strip() for value in row[width:]):
        raise InputError(
            f"{path}, line {line} has {len(row)} values, but the header has {width}. "
            f"Put quotes around any value that contains {separator!r}."
        )
    return (row + [""] * width)[:width]


def split_sheet_path(path: Path) -> tuple[Path, str]:
    """Splits `book.xlsx#Labels` into the file and the sheet. Any other path has the sheet ""."""
    match = re.fullmatch(r"(?i)(.+\.xls[xm])#(.+)", path.name)
    return (path.with_name(match[1]), match[2]) if match and not path.exists() else (path, "")


def _read_sheet_rows(path: Path, title: str = "") -> dict[int, list[str]]:
    """Returns the non-empty rows, by row number, of the sheet `title` or the only visible sheet."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        validation.validate_workbook_size(path, size=size)
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # They concern styles, which are unused.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            rows_by_sheet: dict[str, dict[int, list[str]]] = {}
            sheets = book.worksheets
            named = [sheet for sheet in sheets if sheet.title.casefold() == title.casefold()]
            if title and not named:
                raise InputError(
                    f"{path} has no sheet {title!r}. Name one of {', '.join(book.sheetnames)}."
                )
            for sheet in named or [sheet for sheet in sheets if sheet.sheet_state == "visible"]:
                sheet.reset_dimensions()  # Some programs store wrong dimensions.
                if rows := _stringify_rows(path, sheet.values):
                    rows_by_sheet[sheet.title] = rows
                if len(rows_by_sheet) > 1:
                    raise InputError(
                        f"{path} has values in the sheets "
                        f"{' and '.join(map(repr, rows_by_sheet))}. Name the one to read, as in "
                        f"'{path}#{sheet.title}'."
                    )
    except InputError:
        raise
    except _WORKBOOK_ERRORS as error:
        raise InputError(
            f"{path} cannot be read as a workbook: {str(error)[:200]}. Save it again, as .xlsx "
            "without a password or as CSV."
        ) from error
    return next(iter(rows_by_sheet.values()), {})


def _stringify_rows(path: Path, values: Iterable[tuple[Any, ...]]) -> dict[int, list[str]]:
    rows, width, size = {}, 1, 0
    for row_number, cells in enumerate(values, start=1):
        width = max(width, len(cells))
        validation.validate_workbook_size(path, cell_count=row_number * width)
        row = ["" if cell is None else str(cell).strip() for cell in cells]
        # A workbook stores repeated strings once, so their size is known only after reading.
        size += sum(map(len, row))
        validation.validate_size(path, size)
        if any(row):
            rows[row_number] = row
    return rows


def _trim_chunks(chunks: list[pa.Array]) -> pa.ChunkedArray:
    """Trims whitespace from `chunks` in place, so that a large column is never in memory twice."""
    for index, chunk in enumerate(chunks):
        chunks[index] = pc.utf8_trim_whitespace(chunk)
    return pa.chunked_array(chunks, pa.large_string())


def _read_workbook(
    path: Path, sheet: str, has_header: bool
) -> tuple[list[str], pa.Table, np.ndarray]:
    rows_by_number = _read_sheet_rows(path, sheet)
    if not rows_by_number:
        raise InputError(f"{path} is empty. It needs a header row and rows below it.")
    width = max(map(len, rows_by_number.values()))
    rows = [row + [""] * (width - len(row)) for row in rows_by_number.values()]
    start = _find_header_row(rows[:_SAMPLE_ROWS]) + 1 if has_header else 0
    body = rows[start:]
    columns = {str(i): pa.array([row[i] for row in body], pa.large_string()) for i in range(width)}
    header = rows[start - 1] if has_header else [""] * width
    return header, pa.table(columns), np.array(list(rows_by_number)[start:])


def _read_parquet(path: Path, skip: Container[str]) -> tuple[list[str], pa.Table, np.ndarray]:
    with pa.parquet.ParquetFile(path) as file:
        names = [field.name for field in file.schema_arrow if _is_readable(field.type)]
        names = [name for name in names if name not in skip]
        validation.validate_shape(path, file.metadata.num_rows, len(names))
        # Parquet dictionary-encodes repeated strings, so their size is known only after reading.
        paths = [field.path for field in file.schema if field.physical_type == "BYTE_ARRAY"]
        strings, size = {field_path.split(".list.")[0] for field_path in paths}, 0
        for batch in file.iter_batches(2048, columns=[name for name in names if name in strings]):
            size += sum(_cast_to_strings(column).nbytes for column in batch.columns)
            validation.validate_size(path, size)
        validation.validate_expansion(path, path.stat().st_size, size)
        table = file.read(names)
    columns = [pc.fill_null(_cast_to_strings(table[name]), "") for name in names]
    header = ["" if name.startswith("__index_level_") else name.strip() for name in names]
    return header, pa.table(columns, names=names), np.arange(1, len(table) + 1)


def _is_readable(dtype: pa.DataType) -> bool:
    """Returns whether `dtype` is a scalar type or a list of strings."""
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype):
        return dtype.value_type in (pa.string(), pa.large_string())
    return not pa.types.is_nested(dtype)


def _cast_to_strings(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if not pa.types.is_nested(column.type):
        return column.cast(pa.large_string())
    joined = pc.binary_join(column.cast(pa.list_(pa.string())), '", "')
    return pc.binary_join_element_wise('["', joined, '"]', "").cast(pa.large_string())


def to_strings(values: pd.Series) -> pd.Series:
    """Converts a column of any type to strings, with "" for missing values."""
    return values.astype("str").fillna("")


def reject_values(
    frame: pd.DataFrame, column: str, is_invalid: pd.Series | np.ndarray, problem: str
) -> None:
    """Raises InputError with `problem` at the first row where `is_invalid` is true, if any."""
    if is_invalid.any():
        row = int(is_invalid.argmax())
        value = to_strings(frame[column].iloc[[row]]).iloc[0]
        quoted = repr(value[:120]) if value else "a blank"
        raise InputError(f"{format_location(frame, row, column)}: {quoted} {problem}")


def format_location(frame: pd.DataFrame, row: int, column: str | None = None) -> str:
    """Formats the location of row index `row` for a message: "FILE, line 7, column 'Mass'"."""
    location = f"{_get_source(frame)}, {frame.index.name or 'row'} {frame.index[row]}"
    # Code that renames a column records its original name in this attribute.
    column = frame.attrs.get("written", {}).get(column, column)
    return location if column is None else f"{location}, column {column!r}"


def format_table_name(frame: pd.DataFrame) -> str:
    """Returns the table's file name without its directory, for notes in shareable reports."""
    name = Path(_get_source(frame)).name
    return name if "." in name else f"The table of {name}"


def _get_source(frame: pd.DataFrame) -> str:
    return frame.attrs.get("source", "the table")


def find_column(frame: pd.DataFrame, *names: str) -> str | None:
    """Returns the column that matches the earliest of `names` after `normalize_name`, or None."""
    columns = _index_columns(tuple(frame.columns.tolist()))
    for name in map(normalize_name, names):
        matches = columns.get(name, [])
        if len(matches) > 1:
            pair = f"{matches[0]!r} and {matches[1]!r}"
            raise InputError(f"{_get_source(frame)} has both {pair}. Keep one of them.")
        if matches:
            return matches[0]
    return None


@functools.lru_cache(maxsize=8)
def _index_columns(columns: tuple[str, ...]) -> dict[str, list[str]]:
    index: dict[str, list[str]] = {}
    for column in columns:
        index.setdefault(normalize_name(column), []).append(column)
    return index


def require_column(frame: pd.DataFrame, *names: str, hint: str = "") -> str:
    """Returns `find_column` of `names`, or raises an InputError whose message ends with `hint`."""
    column = find_column(frame, *names)
    if column is None:
        present = list(map(str, frame.columns))
        raise InputError(
            f"{_get_source(frame)} has no column {names[0]!r}; its header reads "
            f"{', '.join(present[:20])}.{suggest_closest_match(names[0], present)}{hint}"
        )
    return column


def parse_numeric_columns(frame: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Returns `columns` as float64 [rows, columns], with NaN for blanks and NA.

    Accepts decimal commas, percentages and words such as true/false. Other text raises InputError.
    """
    values = np.empty((len(frame), len(columns)), order="F")
    for index, name in enumerate(columns):
        column = frame[name]
        if pd.api.types.is_numeric_dtype(column):
            values[:, index] = column.to_numpy(np.float64, na_value=np.nan)
            continue
        text = to_strings(column)
        try:
            strings = pa.array(text)
            numbers = pc.if_else(pc.equal(strings, ""), None, strings).cast(pa.float64())
            values[:, index] = numbers.to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            values[:, index] = _parse_formatted_numbers(frame, name, text)
    return values


def _parse_formatted_numbers(frame: pd.DataFrame, name: str, text: pd.Series) -> np.ndarray:
    cleaned = text.str.normalize("NFKC").str.strip().str.lower().str.replace("−", "-")
    cleaned = cleaned.replace(BOOLEAN_WORDS)
    is_ambiguous = cleaned.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}")
    if not (cleaned.str.contains(",") & ~is_ambiguous).any():
        problem = "may hold a decimal comma or a thousands separator. Use a point."
        reject_values(frame, name, is_ambiguous, problem)
    is_percentage, is_blank = cleaned.str.endswith("%"), cleaned.isin(NA_VALUES)
    cleaned = cleaned.str.removesuffix("%").str.strip().str.replace(",", ".")
    is_invalid = ~is_blank & ~cleaned.str.fullmatch(_NUMBER)
    reject_values(frame, name, is_invalid, "is not a number. Write one such as 0.25.")
    numbers = pa.array(cleaned.mask(is_blank)).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(is_percentage, numbers / 100, numbers)


def write_table(path: str | os.PathLike[str], frame: pd.DataFrame, private: bool = True) -> None:
    """Writes `frame` atomically and without its index, in the format that the suffix selects.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_table`
    removes. Most tables hold ids, so the file has mode 0600 unless `private` is False.
    """
    suffixes = [suffix.lower() for suffix in Path(path).suffixes]
    with replace_atomically(path, private) as temp_path:
        if Path(path).suffix.lower() in _PARQUET_SUFFIXES:
            frame.to_parquet(temp_path, index=False)
            return
        escaped = frame.copy(deep=False)
        for name in frame:
            if not pd.api.types.is_numeric_dtype(frame[name]):
                escaped[name] = _escape_formulas(frame[name])
        escaped.columns = pd.Index(_escape_formulas(frame.columns.to_series()))
        if Path(path).suffix.lower() in _WORKBOOK_SUFFIXES:
            escaped.to_excel(temp_path, index=False, engine="openpyxl")
            return
        separator = "\t" if ".tsv" in suffixes else ","
        # Readers infer the separator, so quote the names if one contains a candidate separator.
        is_ambiguous = set(_SEPARATORS) & set("".join(escaped.columns))
        quoting = csv.QUOTE_NONNUMERIC if is_ambiguous else csv.QUOTE_MINIMAL
        escaped.to_csv(temp_path, sep=separator, index=False, lineterminator="\n", quoting=quoting)


def _escape_formulas(values: pd.Series) -> pd.Series:
    text = to_strings(values)
    is_formula = text.str.match(rf"\s*{_FORMULA}") & ~text.str.fullmatch(_NUMBER)
    return text.mask(is_formula, "'" + text.str.lstrip())
