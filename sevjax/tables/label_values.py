"""Parses label values for scoring and training: binary labels, class names and lists of names."""

import ast
import dataclasses
import json
import re
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd

from sevjax.errors import InputError
from sevjax.files.names import NO_FINDING_NAMES, is_finding, normalize_class_value
from sevjax.schemas.examples import MULTI_LABEL
from sevjax.tables import io

UNKNOWN = -1
_MAX_PARTS_PER_LABEL = 4
BINARY_LABEL_PATTERN = r"(?i)[+−-]?[01]([.,]0*)?(e[+-]?0+)?|true|false|yes|no|(un)?checked"
LIST_SEPARATOR = re.compile(r"[|;\n]")
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\((\s*['\"].*|)\)|set\(\)", re.DOTALL)
_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*)'" + r'|"((?:[^"\\]|\\.)*)"')
_NUMPY_STRING = re.compile(r"\bnp\.str_\((" + _QUOTED.pattern + r")\)")
_DICT_VALUE = re.compile(r"(?<=['\"])\s*:\s*[\w.+-]+")
# A nested list, or an object with a value that is not a number.
_NESTED = re.compile(r"\[\s*[\[{].*\]|\{.*['\"]\s*:\s*[\[{'\"].*\}", re.DOTALL)
_LABEL_FIELD = re.compile(r"choices?|[a-z]*labels?|tags")


def parse_binary_labels(frame: pd.DataFrame, column: str, hint: str = "") -> np.ndarray:
    """Returns `column` as float64 [N] of 1, 0, -1 and NaN (blank or NA). `hint` ends any error."""
    labels = io.parse_numeric_columns(frame, [column])[:, 0]
    is_invalid = (labels != 0) & (np.abs(labels) != 1) & ~np.isnan(labels)
    problem = f"is no label. Write 1, 0, or -1 for unknown.{hint}"
    io.reject_values(frame, column, is_invalid, problem)
    return labels


def build_sign_error(source: str) -> InputError:
    """Returns the error for a truth that has 1 and -1 but no negative."""
    return InputError(
        f"{source} has only 1 and -1, and -1 means unknown. If it means negative here, write 0 "
        "instead or, in scoring, map it with `rename` (--rename=-1=0)."
    )


def resolve_signed_targets(targets: np.ndarray, source: str, task: str | None) -> np.ndarray:
    """Returns the [N, L] `targets` of binary columns, after checking that -1 can mean unknown.

    Targets with no negative are an error, unless each row has exactly one 1 among its -1.
    """
    if not targets.all() or not ((targets == 1).any() and (targets == UNKNOWN).any()):
        return targets
    is_one_hot = (np.abs(targets) == 1).all() and ((targets == 1).sum(axis=1) == 1).all()
    if not is_one_hot or task == MULTI_LABEL:
        raise build_sign_error(source)
    return np.maximum(targets, 0)


def has_binary_labels(values: pd.Series, words: Collection[str] = ()) -> bool:
    """Returns whether most non-missing `values` are binary labels or lowercase `words`.

    A majority suffices, so that one mistyped value raises an error instead of dropping the column.
    """
    counts = io.to_strings(values).value_counts()
    present = counts[~counts.index.str.lower().isin(io.NA_VALUES)]
    is_word = present.index.str.lower().isin(list(words))
    is_binary = present.index.str.fullmatch(BINARY_LABEL_PATTERN) | is_word
    return bool(present[is_binary].sum() > present.sum() / 2)


def split_label_names(value: str, known: Container[str] = ()) -> list[str]:
    """Splits one table value into label names.

    Args:
      value: One name, several names separated by bars or semicolons, a Python or JSON list, or
        an object such as Label Studio's `{"choices": ["Mass"]}`.
      known: The known labels, normalized by `normalize_class_value`. A known label is never split.
        Commas may separate known labels, and spaces may separate known numeric labels.

    Returns:
      The non-empty names, in their original spelling.

    >>> split_label_names("['Mass', 'Pleural Effusion']"), split_label_names("Mass|Nodule")
    (['Mass', 'Pleural Effusion'], ['Mass', 'Nodule'])
    """
    if normalize_class_value(value) in known:
        names = [value]
    elif _NESTED.fullmatch(value):
        names = [value] if (fields := _parse_label_fields(value)) is None else fields
    elif bracketed := _BRACKETS.fullmatch(value):
        content = _DICT_VALUE.sub("", _NUMPY_STRING.sub(r"\1", "".join(bracketed.groups(""))))
        if _QUOTED.sub("", content).strip(", \n"):
            names = re.split(r"[,|;]" if re.search(r"[^\d\s]", content) else r"\s", content)
            names = [name.strip("'\" ") for name in names]
        else:
            names = [re.sub(r"\\(['\"\\])", r"\1", a + b) for a, b in _QUOTED.findall(content)]
    elif all(normalize_class_value(name) in known for name in value.split(",")):
        names = value.split(",")
    elif all(name.isdigit() and name in known for name in value.split()):
        names = value.split()
    else:
        names = _merge_known_parts(LIST_SEPARATOR.split(value), known)
    return [name.strip() for name in names if name.strip()]


def _parse_label_fields(text: str) -> list[str] | None:
    """Returns the names in one or several annotation objects, or None for any other structure."""
    for parse in json.loads, ast.literal_eval:
        try:
            content = parse(text)
            break
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            content = None
    names: list[str] = []
    for item in content if isinstance(content, list) else [content]:
        keys = (
            [key for key in item if _LABEL_FIELD.fullmatch(str(key))]
            if isinstance(item, dict)
            else []
        )
        if len(keys) != 1:
            return None
        names += item[keys[0]] if isinstance(item[keys[0]], list) else [item[keys[0]]]
    return list(dict.fromkeys(names)) if all(isinstance(name, str) for name in names) else None


def _merge_known_parts(parts: list[str], known: Container[str]) -> list[str]:
    """Rejoins adjacent `parts` that form a known label with a bar, such as `PAC|SVPB`."""
    names, start = [], 0
    while start < len(parts):
        ends = range(min(len(parts), start + _MAX_PARTS_PER_LABEL), start + 1, -1)
        matches = (
            end for end in ends if normalize_class_value("|".join(parts[start:end])) in known
        )
        end = next(matches, start + 1)
        names.append("|".join(parts[start:end]))
        start = end
    return names


def is_unknown(name: str) -> bool:
    """Returns whether `name` is -1, ? or NA, which make all of the row's labels unknown."""
    return normalize_class_value(name) in ("-1", "−1", "?", *io.NA_VALUES)


@dataclasses.dataclass(frozen=True)
class LabelNameColumn:
    """A dictionary-encoded column of label names, so that each unique value is parsed once.

    A name that ends in `?` is uncertain.

    Attributes:
      frame: The source table, for error messages.
      column: The name of the column in `frame`.
      codes: int [N], each row's index into `texts`.
      texts: The unique values.
      names: The label names in each element of `texts`.
    """

    frame: pd.DataFrame
    column: str
    codes: np.ndarray
    texts: list[str]
    names: list[list[str]]

    @classmethod
    def from_column(cls, frame: pd.DataFrame, column: str, known: Container[str] = ()) -> Self:
        codes, unique_values = pd.factorize(io.to_strings(frame[column]))
        texts = unique_values.tolist()
        names = [split_label_names(text, known) for text in texts]
        parsed = cls(frame=frame, column=column, codes=codes, texts=texts, names=names)
        parsed.reject_values(
            lambda _, row: len(row) > 2 and set(map(normalize_class_value, row)) <= {"0", "1"},
            "is a row of binary labels, not of names. Give each label a column of its own.",
        )
        parsed.reject_values(
            lambda text, row: row == [text] and _NESTED.fullmatch(text),
            'is a nested structure. Write a list of names, as in ["Mass", "Nodule"].',
        )

        def is_ambiguous(name: str) -> bool:
            parts = name.split("|")
            return len(parts) > 1 and all(normalize_class_value(part) in known for part in parts)

        if known and any(len(row) > 1 for row in names):
            parsed.reject_values(
                lambda text, row: not _BRACKETS.fullmatch(text) and any(map(is_ambiguous, row)),
                'may name one label that contains |, or two. Write a list, as in ["A|B", "C"].',
            )
        # In PTB-XL's scp_codes column, every key is a positive label regardless of its likelihood.
        if normalize_class_value(column) != "scpcodes":
            parsed.reject_values(
                lambda text, _: text.startswith("{") and _DICT_VALUE.search(text),
                "gives each name a value. Give each label a column of its own, or list only the "
                "names that apply.",
            )
        return parsed

    @property
    def has_lists(self) -> bool:
        """Whether an example may have several names, or none."""
        pairs = zip(self.texts, self.names, strict=True)
        return any(len(names) > 1 or _BRACKETS.fullmatch(text) for text, names in pairs)

    def count_labels(self, known: Container[str] = ()) -> dict[str, int]:
        """Returns each label's row count, by its first spelling. NA counts only if `known`."""
        spellings: dict[str, str] = {}
        counts: dict[str, int] = {}
        for names, row_count in zip(self.names, np.bincount(self.codes).tolist(), strict=True):
            for name in names:
                if normalize_class_value(name) not in known:
                    if is_unknown(name):
                        continue
                    name = name.removesuffix("?").strip()
                name = spellings.setdefault(normalize_class_value(name), name)
                counts[name] = counts.get(name, 0) + row_count
        return counts

    def reject_values(self, is_invalid: Callable[[str, list[str]], object], problem: str) -> None:
        """Raises InputError at the first value for which `is_invalid(text, names)` is true."""
        pairs = zip(self.texts, self.names, strict=True)
        invalid = np.array([bool(is_invalid(text, names)) for text, names in pairs])
        io.reject_values(self.frame, self.column, invalid[self.codes], problem)

    def build_label_error(self, name: str, problem: str) -> InputError:
        """Returns an InputError located at the first row that contains the label `name`."""
        stripped = ([label.removesuffix("?").strip() for label in names] for names in self.names)
        has_name = np.array([name in names for names in stripped])
        location = io.format_location(self.frame, int(has_name[self.codes].argmax()), self.column)
        return InputError(f"{location}: {name[:120]!r} {problem}")

    def to_binary_labels(
        self, indices: Mapping[str, int], label_count: int, blank: int = 0, unknown: int = UNKNOWN
    ) -> np.ndarray:
        """Returns the labels as int8 [N, label_count] of 1, 0 and -1 (unknown).

        Args:
          indices: Each label's column index, keyed by `normalize_class_value`. Other names are
            ignored, so callers first validate the names with `count_labels`.
          label_count: The number of labels.
          blank: The fill value for a row whose value is blank.
          unknown: The fill value for a row whose value is NA.
        """
        rows = np.zeros((len(self.texts), label_count), np.int8)
        for row, text, names in zip(rows, self.texts, self.names, strict=True):
            keys = list(map(normalize_class_value, names))
            for key in keys:
                if key not in indices and is_unknown(key):
                    row[:] = unknown if key in io.NA_VALUES else UNKNOWN
                elif key not in indices and key.removesuffix("?") in indices:
                    row[indices[key.removesuffix("?")]] = UNKNOWN
            row[[indices[key] for key in keys if key in indices]] = 1
            if not text:
                row[:] = blank
            if not names and (text or not blank) and "nofinding" in indices:
                row[indices["nofinding"]] = 1
        return np.take(rows.T, self.codes, axis=1).T


def build_label_indices(labels: Sequence[str]) -> dict[str, int]:
    """Maps each normalized label to its index, and all synonyms of `No Finding` to that label's."""
    indices = {normalize_class_value(label): index for index, label in enumerate(labels)}
    normal = [index for index, label in enumerate(labels) if not is_finding(label)]
    return dict.fromkeys(NO_FINDING_NAMES, normal[0]) | indices if len(normal) == 1 else indices


def is_numeric(values: pd.Series) -> bool:
    text = io.to_strings(values.head(1000))
    is_number = text[text != ""].str.fullmatch(r"[+−-]?[\d.,]+([eE][+-]?\d+)?\s?%?")
    return is_number.mean() > 0.5 or has_binary_labels(text, io.BOOLEAN_WORDS)


def has_class_numbers(values: pd.Series, min_count: int = 1) -> bool:
    """Returns whether at least `min_count` values are integers above 1, so not binary labels."""
    is_above_one = io.to_strings(values).str.fullmatch(r"([2-9]|[1-9]\d+)([.,]0+)?([eE]\+0+)?")
    return bool(is_above_one.sum() >= min_count)
