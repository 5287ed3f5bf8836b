"""Pivots long-format tables, which have several rows per image, to one row per image.

A row may hold one finding, one bounding box or one reader's annotation. The finding may also be a
suffix of the id, as in RSNA's `ID_12cadc6af_epidural`.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from sevjax.errors import InputError
from sevjax.files.names import normalize_class_value, normalize_label, normalize_name
from sevjax.files.validation import validate_pivot_density
from sevjax.tables import io
from sevjax.tables.aliases import AUDIT_COLUMN, READER_COLUMN
from sevjax.tables.label_values import (
    has_binary_labels,
    has_class_numbers,
    is_numeric,
    parse_binary_labels,
)
from sevjax.tables.votes import find_first_rows, vote_on_binary, vote_on_names

SCORE_COLUMN_NAMES = (
    *("probability", "prob", "proba", "probabilities", "probs", "p", "score", "scores", "y score"),
    *("y prob", "y proba", "predicted probability", "pred prob", "logit", "logits", "output"),
    *("prediction", "predicted", "pred", "y pred", "confidence", "risk", "value"),
)
_TRUTH_NAMES = ("truth", "y true", "ground truth", "present", "presence", "value", "target", "y")
# An image may have several findings (multi-label), but usually only one class (single-label).
_FINDING_NAMES = (
    *("finding", "findings", "finding label", "finding labels", "labels", "pathology", "tag"),
    *("abnormality", "observation", "condition", "disease", "variable", "class name", "subtype"),
)
_CLASS_NAMES = (
    "label",
    "class",
    "diagnosis",
    "dx",
    "category",
    "grade",
    "level",
    "class id",
    "choice",
)
_BOX = re.compile(r"[xy](min|max|[012]|center|centre)?|[wh]|width|height|b?box.*")
_MAX_QUALIFIER_VALUES = 10
_SAMPLE_ROWS, _MAX_FINDINGS = 2000, 200
# Id suffixes that distinguish the images of one patient.
_IMAGE_SUFFIX_WORDS = {
    *("left", "right", "l", "r", "od", "os", "eye", "frontal", "lateral", "lat", "ap", "pa", "cc"),
    *("mlo", "lcc", "rcc", "lmlo", "rmlo", "axial", "coronal", "sagittal", "t", "flair", "pre"),
    *("post", "before", "after", "baseline", "followup", "view", "image", "img", "slice", "scan"),
    *("study", "series", "visit", "day", "frame", "patch", "tile", "crop", "aug", "flip", "orig"),
}


def pivot_long_table(
    frame: pd.DataFrame, id_column: str, votes: str | None, constant_columns: Collection[str] = ()
) -> tuple[pd.DataFrame, list[str]]:
    """Merges the rows that share an id into one row.

    Args:
      frame: A table in which some ids repeat.
      id_column: The name of the id column.
      votes: One of `VOTE_RULES`, which combines readers' labels. None for predictions.
      constant_columns: Columns that must be constant within an image, such as the patient column.

    Returns:
      The table, and notes on how it was parsed. Duplicate ids that match no known layout remain,
      for the caller to reject. Other columns are kept if they are constant within each image.
    """
    image_codes = pd.factorize(io.to_strings(frame[id_column]))[0]
    others = [name for name in frame if name != id_column]
    varying = [name for name in others if _varies_within(frame[name], image_codes)]
    if set(varying) & set(constant_columns):
        return frame, []
    readers = [name for name in others if votes and READER_COLUMN.fullmatch(normalize_name(name))]
    has_boxes = sum(bool(_BOX.fullmatch(normalize_name(name))) for name in others) > 1
    others = [name for name in others if not (has_boxes and _BOX.fullmatch(normalize_name(name)))]
    content = [name for name in others if name not in (*readers, *constant_columns)]
    content = [name for name in content if not name.startswith(io.UNNAMED_PREFIX)]
    content = [name for name in content if not AUDIT_COLUMN.fullmatch(normalize_name(name))]
    reader_codes = pd.factorize(io.to_strings(frame[readers[0]]))[0] if readers else 0
    pair_codes = pd.factorize(image_codes * (np.max(reader_codes) + 1) + reader_codes)[0]
    label_column = _find_label_column(frame, content, pair_codes)
    value_column = _find_value_column(frame, content, label_column, pair_codes, bool(votes))
    constant = [id_column, *(name for name in others if name not in varying)]
    prefix = f"{io.format_table_name(frame)} has several rows an image"

    if label_column and value_column:
        if votes:
            parse_binary_labels(frame, value_column)
        keep_columns = [name for name in constant if name != value_column]
        wide = _pivot_column(frame, pair_codes, frame[label_column], value_column, keep_columns)
        roles = f"{label_column!r} was read as the label, and {value_column!r} as its value"
        if not readers:
            return wide, [f"{prefix}: {roles}."]
        binary = [name for name in wide if name not in constant]
        pair_images = image_codes[find_first_rows(pair_codes)]
        wide, vote_note = vote_on_binary(wide, pair_images, binary, str(votes))
        return wide, [f"{prefix}: {roles}.", vote_note]
    if not votes:
        return frame, []
    unexplained = [name for name in content if name in varying and not _is_id_column(name)]
    binary = [name for name in unexplained if has_binary_labels(frame[name], io.BOOLEAN_WORDS)]
    binary = [name for name in binary if name != label_column]
    if len(binary) == 1 and has_class_numbers(frame[binary[0]], min_count=2):
        binary = []  # The column holds ordinal grades that are mostly 0.
    if readers and binary and not any(_varies_within(frame[name], pair_codes) for name in binary):
        rows, columns = find_first_rows(pair_codes), frame[constant + binary]
        wide, vote_note = vote_on_binary(columns.iloc[rows], image_codes[rows], binary, votes)
        return wide, [vote_note]
    if binary:
        return frame, []
    if readers and label_column not in varying and len(unexplained) == 1:
        label_column = unexplained[0]
    if label_column and label_column in varying:
        qualifiers = [name for name in unexplained if name != label_column]
        _reject_qualifiers(frame, label_column, qualifiers)
        if not (readers or has_boxes):
            _reject_conflicting_classes(frame, label_column, image_codes)
        wide = frame[constant].iloc[find_first_rows(image_codes)]
        values, vote_note = vote_on_names(frame, label_column, image_codes, pair_codes, votes)
        note = f"{prefix}: its labels are all those that {label_column!r} gives it."
        return wide.assign(**{label_column: values}), [vote_note if readers else note]
    if unexplained and not has_boxes:
        return frame, []
    note = f"{prefix}, which agree in its labels and count once."
    return frame[constant].iloc[find_first_rows(image_codes)], [note]


def _pivot_column(
    frame: pd.DataFrame,
    row_codes: np.ndarray,
    labels: pd.Series,
    value_column: str,
    keep_columns: Sequence[str],
) -> pd.DataFrame:
    """Pivots `value_column` to one column per label in `labels`, blank where a row is missing.

    `row_codes` [N] gives each row's output row, in order of first appearance.
    """
    spelling_codes, spellings = pd.factorize(io.to_strings(labels))
    label_codes = pd.factorize(spellings.map(normalize_class_value))[0]
    columns, names = label_codes[spelling_codes], spellings[find_first_rows(label_codes)].tolist()
    if invalid := [name for name in names if not name or name in keep_columns]:
        row = int(np.argmax(columns == names.index(invalid[0])))
        location = io.format_location(frame, row, str(labels.name))
        raise InputError(f"{location}: {invalid[0]!r} cannot name a label. Write the label's name.")
    validate_pivot_density(frame.attrs["source"], row_codes.max() + 1, len(names), len(frame))
    source_rows = np.full((len(names), row_codes.max() + 1), -1)
    source_rows[columns, row_codes] = np.arange(len(frame))
    floats = io.parse_numeric_columns(frame, [value_column])[:, 0]
    selected_rows = source_rows[columns, row_codes]
    if (differs := ~np.isclose(floats, floats[selected_rows], 0, 0, equal_nan=True)).any():
        row = int(differs.argmax())
        raise InputError(
            f"{io.format_location(frame, row, value_column)}: this image's {names[columns[row]]!r} "
            f"has another value on {frame.index.name or 'row'} {frame.index[selected_rows[row]]}. "
            "Keep one of the two rows."
        )
    strings = io.to_strings(frame[value_column]).array
    wide = frame[list(keep_columns)].iloc[find_first_rows(row_codes)]
    label_columns = {
        name: strings.take(rows, allow_fill=True, fill_value="")
        for name, rows in zip(names, source_rows, strict=True)
    }
    wide = pd.concat([wide, pd.DataFrame(label_columns, index=wide.index)], axis=1)
    wide.attrs = frame.attrs
    return wide.rename_axis(f"the image on {frame.index.name or 'row'}")


def _is_id_column(column: str) -> bool:
    """Returns True for names such as `class_id` or `boxID`, but not for `Keloid`."""
    return bool(re.search(r"(^|[\s_.-])(?i:id|index)$|[a-z]I[Dd]$", column))


def _varies_within(values: pd.Series, groups: np.ndarray) -> bool:
    codes = pd.factorize(io.to_strings(values))[0]
    return bool((codes != codes[find_first_rows(groups)][groups]).any())


def _is_full_grid(values: pd.Series, groups: np.ndarray) -> bool:
    """Returns whether nearly every group has a row for each of the unique `values`."""
    codes, unique_values = pd.factorize(values)
    pair_count = len(pd.unique(groups * len(unique_values) + codes))
    return len(unique_values) > 1 and pair_count > 0.75 * len(unique_values) * (groups.max() + 1)


def _find_label_column(frame: pd.DataFrame, content: list[str], groups: np.ndarray) -> str | None:
    """Returns the column that names each row's label, preferring text to class indices."""
    matches = (io.find_column(frame[content], name) for name in (*_FINDING_NAMES, *_CLASS_NAMES))
    named = [name for name in matches if name]
    text_columns = [name for name in dict.fromkeys(named + content) if not is_numeric(frame[name])]
    class_columns = [name for name in named if has_class_numbers(frame[name])]
    for name in text_columns:
        if name in named or len(content) == 1 or _is_full_grid(frame[name], groups):
            return name
    grid_columns = [name for name in named if _is_full_grid(frame[name], groups)]
    return next(iter(class_columns + grid_columns), None)


def _find_value_column(
    frame: pd.DataFrame, content: list[str], label: str | None, groups: np.ndarray, is_truth: bool
) -> str | None:
    """Returns the column of probabilities or binary labels for the column `label`, if any."""
    if not label:
        return None
    columns = [name for name in content if name != label and not _is_id_column(name)]
    if is_truth:
        columns = [name for name in columns if has_binary_labels(frame[name], io.BOOLEAN_WORDS)]
    else:
        columns = [name for name in columns if is_numeric(frame[name])]
    aliases = _TRUTH_NAMES if is_truth else SCORE_COLUMN_NAMES
    if named := io.find_column(frame[columns], *aliases, "label"):
        return named if _varies_within(frame[label], groups) else None
    columns = [name for name in columns if _varies_within(frame[name], groups)]
    return columns[0] if len(columns) == 1 and _is_full_grid(frame[label], groups) else None


def _reject_qualifiers(frame: pd.DataFrame, column: str, others: list[str]) -> None:
    """Raises InputError if another column may negate a row's finding, as `ruled out` does."""
    findings = pd.factorize(io.to_strings(frame[column]))[0]
    for name in others:
        is_categorical = frame[name].nunique() <= _MAX_QUALIFIER_VALUES
        if is_categorical and _varies_within(frame[name], findings):
            raise InputError(
                f"{frame.attrs['source']} has a row for each {column!r}, and {name!r} may say "
                "whether it is present. If so, write 1 and 0 there and call it 'value'; if it "
                "names the reader, call it 'reader'; otherwise remove it."
            )


def _reject_conflicting_classes(frame: pd.DataFrame, column: str, image_codes: np.ndarray) -> None:
    """Raises InputError if a second class looks like a typo (rare) or a vote (classes repeat)."""
    codes = pd.factorize(io.to_strings(frame[column]))[0]
    differs = codes != codes[find_first_rows(image_codes)][image_codes]
    is_rare = len(np.unique(image_codes[differs])) < max(2, 0.02 * image_codes.max())
    has_duplicates = pd.Index(image_codes * (codes.max() + 1) + codes).has_duplicates
    if (is_rare or has_duplicates) and not io.find_column(frame[[column]], *_FINDING_NAMES):
        row = int(differs.argmax())
        first_row = frame.index[find_first_rows(image_codes)[image_codes[row]]]
        raise InputError(
            f"{io.format_location(frame, row, column)}: this image is also on "
            f"{frame.index.name or 'row'} {first_row}, with another class. Keep one row for it. If "
            "the rows are readers' votes, add a column 'reader'; if an image may have several "
            "labels, call this one 'finding'."
        )


def pivot_compound_ids(
    frame: pd.DataFrame,
    id_column: str,
    value_column: str,
    keep_columns: Sequence[str],
    labels: Collection[str],
    force: bool,
) -> tuple[pd.DataFrame, list[str]]:
    """Pivots to one row per image and one column per finding, if the ids are IMAGE_finding.

    Args:
      frame: A table with one column of values.
      id_column: The name of the id column.
      value_column: The name of the value column.
      keep_columns: Other columns to keep, such as the patient column.
      labels: The known label names, normalized by `normalize_label`.
      force: Whether to treat the ids as IMAGE_finding regardless of their suffixes.

    Returns:
      The table, unchanged if the ids have another form, and notes on how it was parsed.
    """
    ids = io.to_strings(frame[id_column])
    parts = _split_compound_ids(ids, labels, force, frame.attrs["source"])
    if parts is None:
        return frame, []
    images, findings = parts
    frame, image_codes = frame.assign(**{id_column: images}), pd.factorize(images)[0]
    wide = _pivot_column(frame, image_codes, findings, value_column, [id_column, *keep_columns])
    return wide, [
        f"{io.format_table_name(frame)} has ids that were read as IMAGE_finding: {len(wide):,} "
        f"images, and the labels {', '.join(wide.columns[1 + len(keep_columns) :][:20])}."
    ]


def _split_compound_ids(
    ids: pd.Series, labels: Collection[str], force: bool, source: str
) -> tuple[pd.Series, pd.Series] | None:
    """Splits at the first underscore that gives nearly every image a row for each suffix."""

    def split_at(values: pd.Series, index: int) -> list[pd.Series]:
        pattern = rf"^((?:[^_]*_){{{index}}}[^_]*)_(.*)$"
        return [values.str.replace(pattern, group, regex=True) for group in (r"\1", r"\2")]

    sample = ids.head(_SAMPLE_ROWS)
    for index in range(min(sample.str.count("_").min(), 8)):
        suffixes = split_at(sample, index)[1].unique().tolist()
        if len(suffixes) > _MAX_FINDINGS:
            continue
        is_known = force or any(normalize_label(suffix) in labels for suffix in suffixes)
        if not is_known and all(_is_image_suffix(suffix) for suffix in suffixes):
            continue
        images, findings = split_at(ids, index)
        image_count, suffixes = images.nunique(), findings.unique().tolist()
        if not (image_count > 1 and 1 < len(suffixes) < len(ids) / (0.75 * image_count)):
            continue
        if is_known or any(re.search(r"[^\W\d_]{3}", suffix) for suffix in suffixes):
            return images, findings
        raise InputError(
            f"{source}: the ids end in _{', _'.join(suffixes[:5])}, which may be an image's "
            "findings or a patient's images. Set `split_ids`: --split-ids for findings, or "
            "--no-split-ids for images."
        )
    return None


def _is_image_suffix(suffix: str) -> bool:
    words = re.findall(r"[^\W\d_]+", suffix.lower())
    return bool(re.search(r"\.[A-Za-z]{2,4}$", suffix)) or _IMAGE_SUFFIX_WORDS.issuperset(words)
