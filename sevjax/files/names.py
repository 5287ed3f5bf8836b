"""Normalizes label and column names, and parses sex, age and view metadata.

This module imports only the standard library, so `sevjax --help` can use it.
"""

import functools
import re
import unicodedata
from collections.abc import Sequence

from sevjax.errors import InputError

# Tables may use these interchangeably. Dataset fingerprints depend on this list.
NO_FINDING_NAMES = ("nofinding", "nofindings", "none", "normal")
# These are not findings, but may be true together with one.
SINUS_RHYTHM_NAMES = ("sr", "nsr", "sinusrhythm", "normalsinusrhythm")
_NORMAL_NAME = re.compile(
    "|".join((*NO_FINDING_NAMES, *SINUS_RHYTHM_NAMES))
    + r"|norm|(normal|healthy)(controls?|cases?|ecg)?|controls?|neg(ative)?|unremarkable"
    + r"|no(abnormality|abnormalities|disease|pathology)"
)
# These are normal only if no label is a `_NORMAL_NAME`: beside `normal`, `benign` is a finding.
_FALLBACK_NORMAL_NAME = re.compile(r"(?i)benign|absent|no|no[\s_-]+\S.*|notumou?r")
# The rules that combine several readers' labels for one image.
VOTE_RULES = ("majority", "any", "all")
ICD10_CODE_PATTERN = re.compile(r"([a-z]\d[0-9a-z]|qa\d)\.?([0-9a-z]{0,4})")

PATIENT_NAMES = (
    *("patient", "patient id", "patient-id", "patient number", "patient no", "subject"),
    *("subject id", "participant", "participant id", "pid", "mrn", "patients"),
)
METADATA_NAMES = {
    "sex": ("sex", "gender", "patient sex", "patient gender"),
    "age": ("age", "patient age"),
    "view": ("view", "view position", "ap/pa"),
}
IMAGE, STUDY = UNITS = "image", "study"
STUDY_NAMES = (
    *("study", "study id", "study instance uid", "study uid", "exam id", "accession number"),
    "accession",
)
AGE_PATTERN = re.compile(r"(\d+(?:[.,]\d*)?(?:e[+-]?\d+)?)(?:([ymwd])[a-z]*)?")
_SEXES = {"f": "F", "female": "F", "m": "M", "male": "M"}
_YEARS_PER_UNIT = {"y": 1, "m": 1 / 12, "w": 7 / 365.25, "d": 1 / 365.25}
# NIH's table has ages such as 411, which are errors.
_MAX_AGE = 120


@functools.lru_cache(maxsize=1 << 18, typed=True)
def normalize_name(text: object) -> str:
    """Returns `text` in NFKC form, case-folded, and without whitespace or underscores."""
    return re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", str(text)).casefold())


def normalize_label(name: object) -> str:
    """Returns `normalize_name` of a label, with the dot removed if it is an ICD-10 code."""
    key = normalize_name(name)
    return key.replace(".", "") if "." in key and ICD10_CODE_PATTERN.fullmatch(key) else key


def normalize_class_value(value: str) -> str:
    """Returns `normalize_label` of a class name, which a spreadsheet may store as 2.0 for 2."""
    return normalize_label(strip_zero_fraction(value))


def strip_zero_fraction(value: str) -> str:
    """Returns `2` for `2.0` and `2.0e+00`, and any other text unchanged."""
    return re.sub(r"^(-?\d+)(?:[.,]0+|(?:[.,]0+)?[eE]\+0+)$", r"\1", value)


def natural_sort_key(name: str) -> str:
    """Returns a sort key that orders `grade 2` before `Grade 10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), normalize_name(name))


def parse_name_list(text: str) -> list[str]:
    """Splits `text` at bars if it has any, so that names may contain commas, or else at commas."""
    return [name.strip() for name in text.split("|" if "|" in text else ",") if name.strip()]


def is_finding(label: str) -> bool:
    """Returns False for the spellings of `No Finding`. Metrics use `get_normal_labels` instead."""
    return normalize_name(label) not in NO_FINDING_NAMES


def infer_normal_labels(labels: Sequence[str]) -> tuple[str, ...]:
    """Returns the `labels` whose names mean no finding, such as `healthy`."""
    keys = {label: normalize_name(label).replace("-", "") for label in labels}
    if normal := tuple(label for label in labels if _NORMAL_NAME.fullmatch(keys[label])):
        return normal
    # `non-COVID` is normal only as the complement of the one other label.
    bases = keys.values() if len(labels) == 2 else ()
    negations = {prefix + key for key in bases for prefix in ("no", "non", "not")}
    return tuple(
        label
        for label in labels
        if keys[label] in negations or _FALLBACK_NORMAL_NAME.fullmatch(label)
    )


def parse_named_values(text: str) -> dict[str, float]:
    """Parses "Mass=2,Nodule=0.5". A name may contain commas, since a number ends each pair."""
    pattern = r"\s*([^=]+?)\s*=\s*([+-]?[\d.]+(?:[eE][+-]?\d+)?)\s*(?:[,;|]|$)"
    pairs = re.findall(pattern, text)
    try:
        values = {name: float(value) for name, value in pairs}
    except ValueError:
        values = {}
    if re.sub(pattern, "", text).strip() or len(values) < len(pairs):
        raise InputError(f"{text!r} is not of the form NAME=0.5,OTHER=2, with each name once.")
    return values


def normalize_group_columns(columns: str | Sequence[str]) -> tuple[str, ...]:
    """Returns the grouping `columns` under their canonical names, such as "sex" for `Gender`.

    Raises:
      InputError: A column holds patient or study ids, which would then appear in the report.
    """
    canonical = {
        normalize_name(name): key for key, names in METADATA_NAMES.items() for name in names
    }
    id_names = set(map(normalize_name, (*PATIENT_NAMES, *STUDY_NAMES)))
    names: dict[str, str] = {}
    for column in [columns] if isinstance(columns, str) else columns:
        if (normalized := normalize_name(column)) in id_names:
            raise InputError(
                f"{column!r} holds ids, which a report does not show. Group by a column such as "
                "the site, or rename this one if it names no patient or examination."
            )
        names.setdefault(canonical.get(normalized, normalized), canonical.get(normalized, column))
    return tuple(names.values())


def validate_regex(name: str, pattern: str) -> None:
    """Raises InputError unless `pattern`, the value of the option `name`, is a valid regex."""
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"{name} {pattern!r} is not a regular expression: {error}. "
            r"Pass one such as 'person\d+'."
        ) from None


def normalize_metadata_value(value: str) -> str:
    return normalize_name(value).strip(".")


def parse_sex(value: str) -> str | None:
    return _SEXES.get(normalize_metadata_value(value))


def parse_view(value: str) -> str | None:
    return normalize_metadata_value(value).upper() or None


def parse_age(value: str) -> float | None:
    """Returns the age in years, from `58`, `58.5 years` or DICOM's `058Y` and `011M`."""
    if not (match := AGE_PATTERN.fullmatch(normalize_metadata_value(value))):
        return None
    years = float(match[1].replace(",", ".")) * _YEARS_PER_UNIT[match[2] or "y"]
    return years if years <= _MAX_AGE else None
