"""Aggregates the labels of several readers (annotators), who have one row or one column each.

`image_codes` [N] identifies each row's image, and `pair_codes` [N] its (image, reader) pair.
"""

import json
import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sevjax.errors import InputError
from sevjax.files.names import METADATA_NAMES, is_finding, normalize_class_value, normalize_name
from sevjax.tables import io
from sevjax.tables.aliases import READER_PATTERN
from sevjax.tables.label_values import (
    LIST_SEPARATOR,
    UNKNOWN,
    LabelNameColumn,
    has_binary_labels,
    has_class_numbers,
    is_numeric,
    is_unknown,
    parse_binary_labels,
)

_NUMBERED_READER = re.compile(rf"{READER_PATTERN}[#.-]?(\d+|[a-h])(label|grade|answer)?")


def find_first_rows(codes: np.ndarray) -> np.ndarray:
    """Returns each code's first row index. `codes` must be numbered in order of appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def _apply_vote_rule(positives: np.ndarray, totals: np.ndarray, votes: str) -> np.ndarray:
    """Returns 1, 0 or -1 (unknown) from the counts of positive votes and of all votes."""
    if votes == "majority":
        return np.where(2 * positives == totals, UNKNOWN, 2 * positives > totals)
    return np.where(totals == 0, UNKNOWN, positives > 0 if votes == "any" else positives == totals)


def _format_vote_note(frame: pd.DataFrame, votes: str, disputed_count: int) -> str:
    descriptions = {
        "majority": "most of an image's readers gave it, and unknown in a tie",
        "any": "any of an image's readers gave it",
        "all": "all of an image's readers gave it",
    }
    return (
        f"{io.format_table_name(frame)} has several readers, who disagree on {disputed_count:,} "
        f"images. A label is positive if {descriptions[votes]} (votes: {votes})."
    )


def vote_on_binary(
    frame: pd.DataFrame, image_codes: np.ndarray, columns: list[str], votes: str
) -> tuple[pd.DataFrame, str]:
    """Returns one row per image with the voted `columns`, and a note. NA and -1 abstain."""
    wide = frame.iloc[find_first_rows(image_codes)].copy()
    is_disputed = np.zeros(len(wide), bool)
    for name in columns:
        labels = parse_binary_labels(frame, name)
        is_blank = (io.to_strings(frame[name]) == "").to_numpy()
        if is_blank.any() and (labels == 1).any():
            location = io.format_location(frame, int(is_blank.argmax()), name)
            raise InputError(
                f"{location}: this reader's vote is blank. Write 0 for no, or -1 for no vote."
            )
        positives = np.bincount(image_codes, labels == 1)
        totals = np.bincount(image_codes, labels >= 0)
        wide[name] = _apply_vote_rule(positives, totals, votes).astype(str)
        is_disputed |= (positives > 0) & (positives < totals)
    return wide, _format_vote_note(frame, votes, int(is_disputed.sum()))


def vote_on_names(
    frame: pd.DataFrame, column: str, image_codes: np.ndarray, pair_codes: np.ndarray, votes: str
) -> tuple[pd.api.extensions.ExtensionArray, str]:
    """Returns each image's labels, as in `Mass|Nodule?`, and a note. An omission votes against."""
    parsed = LabelNameColumn.from_column(frame, column)
    spellings: dict[str, str] = {}
    canonical = [
        [spellings.setdefault(normalize_class_value(name), name) for name in row]
        for row in parsed.names
    ]
    name_by_code = pd.Series(canonical).explode().rename("name")
    ballots = pd.DataFrame({"image": image_codes, "annotation": pair_codes, "code": parsed.codes})
    ballots = ballots.merge(name_by_code, left_on="code", right_index=True)
    ballots = ballots.drop_duplicates(["annotation", "name"])
    abstains = ballots["name"].isin(list(filter(is_unknown, spellings.values())))
    ballots = ballots[~abstains]
    image_count = image_codes.max() + 1
    totals = np.bincount(ballots.drop_duplicates("annotation")["image"], minlength=image_count)
    has_one_class = ballots["annotation"].is_unique and ballots["name"].notna().all()

    counts = ballots.groupby(["image", "name"]).size().rename("votes").reset_index()
    images, positives = counts["image"].to_numpy(), counts["votes"].to_numpy()
    labels = _apply_vote_rule(positives, totals[images], votes)
    finding_mask = counts["name"].isin(list(filter(is_finding, spellings.values()))).to_numpy()
    has_finding = np.bincount(images, finding_mask & (labels == 1), image_count) > 0
    is_kept = labels == 1 if has_one_class else labels != 0
    is_kept &= finding_mask | ~has_finding[images]
    names = counts["name"].astype("str") + np.where(labels == UNKNOWN, "?", "")
    ends = np.bincount(images[is_kept], minlength=image_count).cumsum()
    lists = pa.ListArray.from_arrays(np.r_[0, ends], pa.array(names[is_kept].tolist(), pa.string()))
    joined = pc.binary_join(lists, "|").to_pandas()
    if any(map(LIST_SEPARATOR.search, spellings.values())):
        rows = lists.to_pylist()
        joined = pd.Series([json.dumps(row, ensure_ascii=False) if row else "" for row in rows])
    # In a single-label vote, the class is unknown if no class wins.
    joined = joined.mask(joined == "", "NA" if has_one_class else "[]").mask(totals == 0, "NA")
    disputed_count = len(np.unique(images[positives < totals[images]]))
    return joined.array, _format_vote_note(frame, votes, disputed_count)


def aggregate_reader_columns(
    frame: pd.DataFrame, votes: str, class_names: Collection[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Replaces the readers' columns by one column, `label`, that holds the result of their vote.

    Args:
      frame: A table with one row per image.
      votes: One of `VOTE_RULES`.
      class_names: Names of a consensus column. A table that has one is returned unchanged.

    Returns:
      The table, and notes on how it was parsed.
    """
    readers = [name for name in frame if _NUMBERED_READER.fullmatch(normalize_name(name))]
    if len(readers) < 2 or io.find_column(frame, *class_names):
        return frame, []
    stacked = np.column_stack([io.to_strings(frame[name]) for name in readers])
    values = pd.Series(stacked.ravel(), dtype="str")
    is_binary = has_binary_labels(values, io.BOOLEAN_WORDS) and not has_class_numbers(values)
    others = frame.drop(columns=readers)
    # Any other label column is the reference standard, regardless of its name.
    metadata_columns = {io.find_column(others, *names) for names in METADATA_NAMES.values()}
    reader_values = values[values != ""].unique()
    for name in (name for name in others.columns[:50] if name not in metadata_columns):
        column_values = io.to_strings(others[name])
        if has_binary_labels(column_values) or column_values.isin(reader_values).mean() > 0.5:
            return frame, []
    for name in readers if not is_numeric(values) or not values.str.match("0").any() else ():
        problem = "may be no vote or no finding. Write NA for no vote; otherwise 0 or No Finding."
        io.reject_values(frame, name, io.to_strings(frame[name]) == "", problem)

    column = f"{readers[0]} to {readers[-1]}"
    image_codes = np.arange(len(frame)).repeat(len(readers))
    rows = pd.DataFrame({column: values.replace("", "NA").array}, index=frame.index[image_codes])
    rows.attrs = frame.attrs
    if is_binary:
        voted, note = vote_on_binary(rows, image_codes, [column], votes)
        return others.assign(label=voted[column].array), [note]
    names, note = vote_on_names(rows, column, image_codes, np.arange(len(rows)), votes)
    return others.assign(label=names), [note]
