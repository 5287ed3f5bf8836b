"""Joins the rows of predictions and truth by id, and reads their subgroup and study columns."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sevjax.errors import InputError, suggest_closest_match
from sevjax.files import names
from sevjax.tables.aliases import ID_COLUMNS, list_class_columns
from sevjax.tables.io import UNNAMED_PREFIX, format_location, require_column, to_strings
from sevjax.tables.label_values import is_numeric
from sevjax.tables.table import ReadOptions, Table

_IMAGE_SUFFIX = r"(?i)\.(png|jpe?g|tiff?|bmp|webp|dcm|dicom|nii(\.gz)?)$"
_UPLOAD_PREFIX = r"^/data/(upload/\d+/[0-9a-f]{8}-|local-files/\?d=(.*/)?)"


def infer_id_columns(
    predictions: Table, truth: Table, requested: str | None, excluded_keys: Collection[str]
) -> list[str | None]:
    """Returns each table's id column: `requested`, a shared name, or its best candidate."""
    tables = predictions, truth
    if requested:
        return [require_column(table.frame, requested) for table in tables]
    candidates = _list_id_candidates(predictions, excluded_keys)
    columns = [table.find_column(ID_COLUMNS, excluded_keys) for table in tables]
    # Label Studio's `id` numbers its tasks, so file names match its column `image`.
    is_export = truth.find_column(["annotation id"]) and truth.find_column(["image"])
    if is_export and columns[0] and not is_numeric(predictions.frame[columns[0]]):
        return columns
    for name in *ID_COLUMNS, *(() if all(columns) else candidates):
        shared = [table.find_column([name], excluded_keys) for table in tables]
        if all(shared) and not name.startswith(UNNAMED_PREFIX):
            return shared
    for index, table in enumerate(tables):
        columns[index] = columns[index] or [*_list_id_candidates(table, excluded_keys), None][0]
    # A long table repeats its ids, so only the name identifies them: the other table's id column,
    # a patient column, or a shared first column.
    for index, table in enumerate(tables):
        if columns[index] is None and table.is_text_file:
            other = tables[1 - index].frame
            first = str(other.columns[0])
            is_shared = first == table.frame.columns[0] and not is_numeric(other[first])
            fallbacks = columns[1 - index], *names.PATIENT_NAMES, first if is_shared else None
            aliases = [name for name in fallbacks if name and UNNAMED_PREFIX not in name]
            columns[index] = table.find_column(aliases, excluded_keys)
    # Row numbers are ids only when the other table has row numbers in a different order.
    unnamed = [index for index in (0, 1) if (columns[index] or "").startswith(UNNAMED_PREFIX)]
    counters = [index for index in unnamed if _is_row_counter(tables[index], str(columns[index]))]
    if len(counters) == 2 or len(unnamed) == 1:
        return [None if index in counters else name for index, name in enumerate(columns)]
    return columns


def _list_id_candidates(table: Table, excluded_keys: Collection[str]) -> list[str]:
    """Returns the leading columns with distinct values that are not scores, row numbers last."""
    if not table.has_header:
        return []
    class_columns = list_class_columns(table.frame)
    leading = [name for name in table.frame.columns[:3] if name not in class_columns]
    leading = [name for name in leading if names.normalize_label(name) not in excluded_keys]

    def rank_column(name: str) -> tuple[bool, bool]:
        return _is_row_counter(table, name), name.startswith(UNNAMED_PREFIX) or name == "index"

    return sorted((name for name in leading if _could_be_id(table, name)), key=rank_column)


def _could_be_id(table: Table, column: str) -> bool:
    values = to_strings(table.frame[column].head(1000))
    if column.startswith(UNNAMED_PREFIX):
        return not values.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*(e-?\d+)?").any()
    is_score = values.str.fullmatch(r"(?i)|-?[01]|-?\d*[.,]\d+(e-?\d+)?|\de-\d+|true|false")
    return is_score.mean() < 0.7 and values.nunique() > len(values) / 2


def _is_row_counter(table: Table, column: str) -> bool:
    values = table.frame[column].head(1000).astype("str").tolist()
    return any(values == list(map(str, range(start, start + len(values)))) for start in (0, 1))


def read_ids(table: Table) -> pa.Array | None:
    """Returns the ids of `table`, which must be non-empty and unique, or None if it has none."""
    if table.id_column is None:
        return None
    ids = table.get_text(table.id_column)
    if (ids == "").any():
        location = format_location(table.frame, int((ids == "").argmax()), table.id_column)
        raise InputError(f"{location}: the id is empty. Fill it in, or remove the row.")
    if not table.has_unique_ids and ids.nunique() < len(ids):
        row = int(ids.duplicated().argmax())
        first = table.frame.index[int((ids == ids.iloc[row]).argmax())]
        raise InputError(
            f"{format_location(table.frame, row, table.id_column)}: the id {ids.iloc[row]!r} is a "
            f"duplicate of the one at {first}. Keep one row per example, or set another "
            "`id_column` (--id-column). Readers' votes need a column 'reader'."
        )
    return pa.array(ids)


def join_rows(predictions: Table, truth: Table, subset: bool) -> tuple[Table, pd.Series]:
    """Returns `truth` in the row order of `predictions`, and the ids.

    Rows are joined by position only if an array has no ids. `subset` allows extra rows in `truth`.
    """
    predicted_ids, true_ids = read_ids(predictions), read_ids(truth)
    if predicted_ids is None or true_ids is None:
        if predictions.is_text_file or truth.is_text_file:
            table, other = (predictions, truth) if predicted_ids is None else (truth, predictions)
            raise InputError(
                f"{table.source} has no ids by which to match its rows to {other.source}. Add "
                "a column 'id' (in an npz file, an array 'ids'), or set `id_column` (--id-column)."
            )
        if len(predictions.frame) != len(truth.frame):
            raise InputError(
                f"{predictions.source} has {len(predictions.frame)} rows and {truth.source} has "
                f"{len(truth.frame)}. Without ids they must have the same rows in the same order."
            )
        ids = true_ids if predicted_ids is None else predicted_ids
        row_count = len(truth.frame)
        return truth, pd.Series(range(row_count)).astype("str") if ids is None else ids.to_pandas()
    true_ids = _strip_upload_prefixes(true_ids, predicted_ids)
    predicted_ids, true_ids = _strip_image_suffixes(predicted_ids, true_ids)
    predicted_ids = _strip_directories(predicted_ids, true_ids)
    rows = _look_up_ids(predicted_ids, true_ids, predictions, truth, "")
    if len(true_ids) > len(predicted_ids) and not subset:
        fix = ", or set `subset` (--subset) to exclude them"
        _look_up_ids(true_ids, predicted_ids, truth, predictions, fix)
    if not np.array_equal(rows, np.arange(len(true_ids))):
        truth = truth.replace(frame=truth.frame.take(rows))
    _validate_join(predictions, truth)
    return truth, predicted_ids.to_pandas()


def _strip_upload_prefixes(true_ids: pa.Array, predicted_ids: pa.Array) -> pa.Array:
    """Returns the original file names of Label Studio's uploads, if they are unique."""
    if not re.match(_UPLOAD_PREFIX, true_ids[0].as_py()):
        return true_ids
    file_names = pc.replace_substring_regex(true_ids, _UPLOAD_PREFIX, "")
    is_matched = pc.index(true_ids, predicted_ids[0]).as_py() >= 0
    return true_ids if is_matched or len(file_names.unique()) < len(file_names) else file_names


def _strip_image_suffixes(left: pa.Array, right: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Strips file suffixes that only one table has, unless that would create duplicate ids."""
    suffixed_count = sum(bool(re.search(_IMAGE_SUFFIX, ids[0].as_py())) for ids in (left, right))
    if suffixed_count == 1 and pc.index(right, left[0]).as_py() < 0:
        stems = [pc.replace_substring_regex(ids, _IMAGE_SUFFIX, "") for ids in (left, right)]
        if all(len(ids.unique()) == len(ids) for ids in stems):
            return stems[0], stems[1]
    return left, right


def _strip_directories(paths: pa.Array, true_ids: pa.Array) -> pa.Array:
    """Shortens `paths`, as `predict` writes them, to the depth of `true_ids` if still unique."""
    depth, first = true_ids[0].as_py().count("/"), paths[0].as_py().replace("\\", "/")
    if first.count("/") < max(depth, 1) or pc.index(true_ids, paths[0]).as_py() >= 0:
        return paths
    tails = pc.replace_substring(paths, "\\", "/")
    tails = pc.replace_substring_regex(tails, f"^.*/((?:[^/]*/){{{depth}}}[^/]*)$", r"\1")
    has_match = pc.any(pc.is_in(tails, value_set=true_ids)).as_py()
    return tails if has_match and len(tails.unique()) == len(tails) else paths


def _validate_join(predictions: Table, truth: Table) -> None:
    """Raises `InputError` if another id-like column would join the rows differently."""
    for name in _list_id_candidates(predictions, ()):
        if (truth_column := truth.find_column([name])) and name != predictions.id_column:
            left, right = predictions.get_text(name), truth.get_text(truth_column)
            differs = left.array != right.array
            if differs.any() and left.str.contains(r"[^\d.,eE+-]").any() and left.isin(right).all():
                location = format_location(predictions.frame, int(differs.argmax()), name)
                raise InputError(
                    f"{location} disagrees with {truth.source} when rows are joined on "
                    f"{predictions.id_column!r}. If it holds the ids, pass it as `id_column` "
                    "(--id-column); otherwise remove it."
                )


def _look_up_ids(
    ids: pa.Array, other_ids: pa.Array, table: Table, other: Table, fix: str
) -> np.ndarray:
    rows = pc.fill_null(pc.index_in(ids, value_set=other_ids), -1).to_numpy()
    if (rows < 0).any():
        row = int(rows.argmin())
        raise InputError(
            f"{format_location(table.frame, row, table.id_column)}: the id {ids[row].as_py()!r} "
            f"is not in {other.source}, whose column {other.id_column!r} holds ids such as "
            f"{other_ids[0].as_py()!r}. {np.sum(rows < 0):,} of {len(ids):,} ids are unmatched. "
            f"Give both tables the same rows{fix}."
        )
    return rows


def get_group_aliases(options: ReadOptions) -> dict[str, tuple[str, ...]]:
    """Returns the aliases of each requested column. Sex, age and view are always read."""
    requested = names.normalize_group_columns(options.group_by)
    groups = {name: (name,) for name in requested if name not in names.METADATA_NAMES}
    study_aliases = (options.study_column,) if options.study_column else names.STUDY_NAMES
    return groups | ({names.STUDY: study_aliases} if options.unit == names.STUDY else {})


def extract_groups(
    predictions: Table, truth: Table, label_keys: Collection[str], options: ReadOptions
) -> tuple[Table, Table, dict[str, pd.Series], set[str]]:
    """Removes the requested group columns from both tables, so that none is read as a label.

    A column that is also the id or a label, such as `Support Devices`, is not removed.

    Returns:
      Both tables, the values of each group column, and the keys of those that came from `truth`.
    """
    tables, groups, truth_keys = [truth, predictions], {}, set()
    for key, aliases in get_group_aliases(options).items():
        matches = [(i, name) for i in (0, 1) if (name := tables[i].find_column(aliases))]
        if not matches:
            continue
        source, column = matches[0]
        if key != names.STUDY and column == tables[source].id_column:
            raise InputError(f"{column!r} holds the ids, so it cannot be `group_by` (--group-by).")
        groups[key] = tables[source].get_text(column)
        if source == 0:
            truth_keys.add(key)
            scores = tables[1].find_column([column, f"prob_{column}"])
            if scores and tables[1].get_text(scores).head(1000).str.contains(r"[.,]\d*[1-9]").any():
                continue
        for index, column in matches:
            if (
                names.normalize_label(column) not in label_keys
                and column != tables[index].id_column
            ):
                tables[index] = tables[index].drop_columns(column)
    required = {name: name for name in names.normalize_group_columns(options.group_by)}
    required |= {names.STUDY: options.study_column} if options.study_column else {}
    for key, name in required.items():
        aliases = names.METADATA_NAMES.get(key, ())
        if key not in groups and not any(table.find_column(aliases) for table in tables):
            hint = suggest_closest_match(name, [*tables[0].frame, *tables[1].frame])
            raise InputError(
                f"Neither {truth.source} nor {predictions.source} has a column {name!r}.{hint} "
                "Add it to either table."
            )
    return tables[1], tables[0], groups, truth_keys


def broadcast_study_truth(
    predictions: Table, truth: Table, options: ReadOptions
) -> tuple[Table, Table]:
    """Repeats a truth with one row per study, such as MIMIC-CXR's, for each image of the study."""
    tables, aliases = (predictions, truth), get_group_aliases(options).get(names.STUDY, ())
    predicted_column, truth_column = (table.find_column(aliases) for table in tables)
    if not (predicted_column and truth_column):
        return tables
    studies = predictions.get_text(predicted_column)
    true_studies = pd.Index(truth.get_text(truth_column))
    id_aliases = [options.id_column] if options.id_column else ID_COLUMNS
    study_keys = set(map(names.normalize_label, aliases))
    have_ids = all(table.find_column(id_aliases, study_keys) for table in tables)
    if have_ids or not true_studies.is_unique or studies.is_unique:
        return tables
    rows = true_studies.get_indexer(pd.Index(studies))
    if (rows < 0).any():
        row = int(rows.argmin())
        raise InputError(
            f"{format_location(predictions.frame, row, predicted_column)}: the study "
            f"{studies.iloc[row]!r} is not in {truth.source}. Add its truth, or remove its rows."
        )
    if unmatched_count := len(true_studies) - studies.nunique():
        if not options.subset:
            raise InputError(
                f"{unmatched_count:,} studies of {truth.source} are not in {predictions.source}. "
                "Add their predictions, or set `subset` (--subset) to exclude them."
            )
        truth = truth.add_notes(f"{unmatched_count:,} studies of the truth have no prediction.")
    ids = {id_aliases[0]: list(map(str, range(len(rows))))}
    truth = truth.replace(frame=truth.frame.take(rows))
    return predictions.assign_columns(ids), truth.assign_columns(ids)
