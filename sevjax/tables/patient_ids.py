"""Detects placeholder patient ids and patient columns, and extracts ids from file names."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# The value of the patient column option that means that the table has no patient ids.
NO_COLUMN = "none"

# Matched against a value's letters and digits, in lowercase.
_PLACEHOLDER_WORDS = (
    r"|na|nan|nat|nd|null|nil|none|missing|blank|empty|undefined|tbd|x{2,}|value|ref"
    r"|(not|un)(known|available|applicable|specified|identified|assigned|recorded|provided|given)"
    r"(patient|id)*|unk|no(patient)?(id|name|mrn|data|value)"
    r"|(anon|anonym|anonymous|anonymi[sz]ed|deid|deidentified|redacted|removed|hidden|dummy)+"
    r"(patient|id)*|patient(id|name)?"
)
# Error values of Excel in any language, Google Sheets and LibreOffice: #DIV/0!, #¿NOMBRE?, Err:502.
_SPREADSHEET_ERROR = (
    r"(?i)\s*['=]?(?:#[¡¿]?\pL[\pL\pM_./ ]*(?:/0[!?]?|[!?])|#\pL{1,2}/\pL{1,2}|err:\s?\d{3}"
    r"|#(?:nv|getting_data|name|num|spill|calc|error))\s*"
)
_PLACEHOLDER_NUMBERS = r"0+|9{2,}|1234(5(6(7(89?)?)?)?)?"
_MIN_PLACEHOLDER_COUNT = 4

# A study, visit or lesion belongs to one patient, so its images must also stay in one split.
_PERSON = (
    "(patient|pat|pt|subject|subj|sub|participant|person|individual|volunteer|donor|child|animal"
    "|case|study|exam|accession|encounter|visit|admission)s?"
)
_ENTITY = f"({_PERSON}|medical ?record|record|hospital|nhs|chart|lesion|series|slide|client|member)"
_ID = "(ids?|no|nr|num|number|name|code|key|uu?id|instance ?uid|hash|identifier|ref|idx|index)"
_PATIENT_COLUMN = re.compile(
    rf"^((anon\w*|deid\w*|hashed|unique) ?)?{_PERSON}( \d+)?$"
    rf"|\b(anon|deid|unique)?(?!hospital ?(id|name|code)){_ENTITY} ?{_ID}\b"
    rf"|\b{_ID} ?(of |de |du )?{_PERSON}$"
    r"|\b(mrn|empi|ssn|pid|ptid|usubjid|pseudonym|surname|(anon|pseudo) ?id|(last|full) ?name)\b"
)
# These names count only with many unique values: birth dates, and ids other than site or class ids.
_POSSIBLE_PATIENT_COLUMN = re.compile(
    r"^(?!.*(site|hospital|cent(er|re)|scanner|device|class|label|categor|reader|rad|annot|source))"
    r".*(?<!val)(?<!cov)(?<!o)id$"
    r"|^(name|dob|nhc|ipp|unit (no|number))$|birth ?date|date of birth"
    r"|\b(pa[ctz]ient(e|en|in)|pacjent)|患者"
)
_MIN_UNIQUE_IDS = 3
_MAX_IMAGES_PER_ID = 10

# Only unambiguous naming schemes belong here.
_DATASET_PATTERNS = (
    r"(?:^|[/\\])(?P<id>\d{8})_\d{3}\.[A-Za-z]+$",  # NIH: 00000013_005.png
    r"(?P<id>p\d{8})[/\\]s\d{8}",  # MIMIC-CXR: p10000032/s50414267
    r"(?i)(?:^|[^a-z])(?P<id>(?:patient|subject|sub)[-_]?\d+)[^\d.]",  # CheXpert, BIDS
    r"(?:^|[/\\])(?P<id>\d+)_(?:left|right)\b",  # EyePACS, ODIR: 10_left
)
_SAMPLE_ROWS = 50_000

_PERSON_TOKEN = rf"(?i)(?:p|{_PERSON.replace('(', '(?:')})[-_ ]?\d+"
# Each pattern splits an id into a stem that may name a patient, and the rest. It is paired with the
# number of repeated stems from which they are unlikely to be sites or scanners.
_STEM_PATTERNS = (
    (rf"(?:^|[^A-Za-z0-9])(?P<stem>{_PERSON_TOKEN})(?P<rest>.*)", 2),  # P17b, P17/1.png
    (r"(?:^|/)(?P<stem>[^/\d]*\d+)(?P<rest>[-_ ][^/]+|\.\d+\.[A-Za-z]\w*)$", 5),  # IM-0115-0001
    (r"(?:^|/)(?P<stem>[^/]*\d[^/]*)(?P<rest>[-_ ][^-_ /]+)$", 5),  # site2_0017_left
    (r"(?:^|/)(?P<stem>[^/]+)(?P<rest>[-_ ][^-_ /]+)$", 20),  # smith_1
    (r"(?:^|/)(?P<stem>[A-Za-z]+[-_]?\d+|\d{3,})(?P<rest>/[^/]+)$", 5),  # 0017/left.png
)
# A numbered batch, or a camera's date.
_NON_PATIENT_STEM = (
    r"(?i)^(?:batch|fold|part|shard|site|cent(?:er|re)|hospital|scanner|class|images)[-_ ]?\d+$"
    r"|^\D*20[0-4]\d[-_]?(?:0[1-9]|1[0-2])[-_]?[0-3]\d$"
)
_MIN_GROUPED_FRACTION = 0.02
_MAX_STEMS_PER_CLASS = 3


def is_placeholder_id(ids: pd.Series) -> np.ndarray:
    """Returns a bool [N] mask of blanks, NA spellings, error values and anonymizers' placeholders.

    An id such as 0 or 9999 may be real, so it counts only if it is by far the most common.

    >>> is_placeholder_id(pd.Series(["P7", "#N/A", "Anonymous", "0"])).tolist()
    [False, True, True, False]
    """
    codes, unique_ids = pd.factorize(ids)
    counts = np.bincount(codes)
    values = pc.utf8_normalize(pa.array(unique_ids, pa.large_string()), "NFKC")
    words = pc.replace_substring_regex(pc.utf8_lower(values), r"[^\pL\pN]", "")
    is_missing = _match_full(words, _PLACEHOLDER_WORDS)
    is_missing |= _match_full(values, _SPREADSHEET_ERROR)
    is_missing |= _match_full(values, r"[-−](1|9+)([.,]0+)?")
    is_dummy = _match_full(words, _PLACEHOLDER_NUMBERS)
    max_real_count = counts[~is_missing & ~is_dummy].max(initial=0)
    is_dummy &= (counts > 2 * max_real_count) & (counts >= _MIN_PLACEHOLDER_COUNT)
    return (is_missing | is_dummy)[codes]


def is_spreadsheet_error(values: pd.Series) -> np.ndarray:
    """Returns a bool [N] mask of the text `values` that are errors, such as `#DIV/0!`."""
    return _match_full(pa.array(values.fillna(""), pa.large_string()), _SPREADSHEET_ERROR)


def find_unused_patient_column(
    frame: pd.DataFrame,
    unused_columns: Iterable[str],
    patients: pd.Series | None = None,
    require_many_ids: bool = False,
) -> str | None:
    """Finds an unused column whose name suggests patient ids, and which would change the grouping.

    Args:
      frame: A table with one row per image.
      unused_columns: The columns that nothing else reads.
      patients: [N] patient ids from another source. By default, each row is its own patient.
      require_many_ids: Whether to skip all columns with few unique values, such as visit numbers.

    Returns:
      The first column that gives one id to rows that otherwise count as different patients.
    """
    for column in unused_columns:
        words = _split_words(column)
        is_certain = bool(_PATIENT_COLUMN.search(words))
        if not (is_certain or _POSSIBLE_PATIENT_COLUMN.search(words)):
            continue
        values = frame[column].astype("str").fillna("")
        is_known = ~is_placeholder_id(values)
        current_ids = np.arange(len(frame)) if patients is None else patients.to_numpy()
        pairs = pd.DataFrame({"id": values.to_numpy(), "other": current_ids})
        pairs = pairs[is_known].drop_duplicates()
        # A column with fewer unique values holds classes, such as case and control.
        min_count = 0 if is_certain and not require_many_ids else len(frame) / _MAX_IMAGES_PER_ID
        if max(min_count, _MIN_UNIQUE_IDS) <= pairs["id"].nunique() < len(pairs):
            return column
    return None


def _match_full(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.array(pc.match_substring_regex(texts, f"^(?:{pattern})$"), bool)


def _split_words(name: str) -> str:
    """Returns "patient name" for `PatientName`, `patient-name` and `patient.name`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", unicodedata.normalize("NFKC", name))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def extract_ids(texts: pd.Series, pattern: str) -> pd.Series:
    r"""Returns the groups of `pattern`, or its whole match if it has none, or "" for no match.

    >>> extract_ids(pd.Series(["case7_a.png", "x.png"]), r"case(\d+)").tolist()
    ['7', '']
    """
    compiled = re.compile(pattern)

    def extract_id(text: str) -> str:
        match = compiled.search(text)
        return ("/".join(filter(None, match.groups())) or match[0]) if match else ""

    return texts.map(extract_id).astype("str").mask(is_spreadsheet_error(texts), "")


def extract_ids_from_paths(paths: pd.Series, pattern: str) -> pd.Series:
    """Applies `extract_ids` to the file names or, if none matches, to the full `paths`."""
    patient_ids = extract_ids(paths.str.replace(r".*/", "", regex=True), pattern)
    return extract_ids(paths, pattern) if (patient_ids == "").all() else patient_ids


def infer_patient_ids(ids: pd.Series) -> pd.Series | None:
    """Returns patient ids if all `ids` follow a known dataset's scheme and some patient repeats."""
    for pattern in (regex for regex in _DATASET_PATTERNS if re.search(regex, ids.iloc[0])):
        # A sample this large contains a repeated patient, even from millions of shuffled rows.
        sample = ids.sample(min(len(ids), _SAMPLE_ROWS), random_state=0)
        if not _extract_id_group(sample, pattern).is_unique:
            patient_ids = _extract_id_group(ids, pattern)
            if patient_ids.notna().all():
                return patient_ids
    return None


def _extract_id_group(ids: pd.Series, pattern: str) -> pd.Series:
    return pc.struct_field(pc.extract_regex(pa.array(ids), pattern), "id").to_pandas()


def describe_grouped_ids(ids: pd.Series, targets: np.ndarray, flags: tuple[str, str]) -> str:
    """Returns an error message if example ids look grouped by patient, and otherwise "".

    Training, scoring and calibration all apply this rule when nothing else identifies the patients.

    Args:
      ids: [N] example ids or paths, such as `P17_1` and `P17_2`.
      targets: [N, L] labels, so that a class's name or index is not mistaken for a patient.
      flags: How the message names the patient pattern and the patient column settings.
    """
    for pattern, min_group_count in _STEM_PATTERNS:
        matches = pc.extract_regex(pa.array(ids, pa.large_string()), pattern)
        parts = pd.DataFrame(
            {key: pc.struct_field(matches, key).to_pandas() for key in ("stem", "rest")}
        )
        # A name that recurs in another directory is a counter that restarts there.
        parts = parts.dropna().drop_duplicates()
        stems = parts["stem"][parts["stem"].duplicated(keep=False)]
        stems = stems[~stems.str.contains(_NON_PATIENT_STEM)]
        group_count = stems.nunique()
        if group_count < min_group_count or len(stems) < _MIN_GROUPED_FRACTION * len(ids):
            continue
        if not re.search(_PERSON_TOKEN, stems.iloc[0]) and _are_class_names(stems, targets):
            continue
        first, second = ids.iloc[stems.index[stems == stems.iloc[0]][:2]]
        return (
            f"The ids {first!r} and {second!r} may be of one patient, and {len(stems):,} of "
            f"{len(ids):,} ids are grouped like them. Splits, intervals and guarantees need the "
            f"patients. Add a column 'patient', or set {flags[0]} to a regular expression that "
            "captures the patient in each id, as '(P\\d+)_' does in P17_2.png. Only if no patient "
            f"has two examples, set {flags[1]} to {NO_COLUMN}."
        )
    return ""


def _are_class_names(stems: pd.Series, targets: np.ndarray) -> bool:
    """Tests whether each of `stems`, which is indexed by row, has one class, and few share it."""
    is_positive = targets[stems.index] == 1
    if (is_positive.sum(axis=1) > 1).any():
        return False
    classes = np.where(is_positive.any(axis=1), is_positive.argmax(axis=1), -1)
    pairs = pd.DataFrame({"stem": stems, "class": classes}).drop_duplicates()
    # `train_cat_1` and `test_cat_1` differ in a word, whereas patients differ in a number.
    pairs["template"] = pairs["stem"].str.replace(r"\d+", "0", regex=True)
    is_few = pairs["class"].value_counts().max() <= _MAX_STEMS_PER_CLASS
    return is_few and pairs["stem"].is_unique and not pairs.duplicated(["class", "template"]).any()
