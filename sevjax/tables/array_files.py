"""Reads `.npy` files, and finds the scores, targets and names among the arrays of an npz file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sevjax.errors import InputError
from sevjax.files.names import PATIENT_NAMES, normalize_name
from sevjax.files.validation import open_npz, validate_size

# Groups of keys, in order of priority. Two keys of one group are ambiguous.
_SCORE_KEYS = (
    *(("probabilities",), ("predictions",), ("probs",), ("logits",)),
    (
        *("probability", "prob", "proba", "probas", "pred probs", "pred prob", "pred proba"),
        *("y prob", "y probs", "y proba", "y pred proba", "softmax", "test probs"),
    ),
    ("scores", "score", "y score", "y scores", "outputs", "output", "logit"),
    ("prediction", "predicted", "pred", "preds", "y pred", "y hat"),
)
_TRUTH_KEYS = (
    *(("truth",), ("targets",), ("y true",)),
    (
        *("target", "true labels", "ground truth", "gt", "label", "label ids", "y", "y test"),
        "test labels",
    ),
)
_NAME_KEYS = ("class names", "label names", "target names", "classes", "columns")
_ID_KEYS = ("id", "image ids", "image id", "example ids", "sample ids", "file names", "paths")
_PATIENT_KEYS = ("patients", "patient ids", "subject ids", "subjects", *PATIENT_NAMES)


def read_npy(path: Path) -> np.ndarray:
    """Returns the array in `path`, without unpickling."""
    try:
        validate_size(path, path.stat().st_size)
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, MemoryError) as error:
        raise InputError(
            f"{path} cannot be read: {error}. Save one plain array with numpy.save, names as "
            "np.array(names, dtype=str)."
        ) from None


def read_npz(path: Path, is_truth: bool) -> dict[str, np.ndarray]:
    """Returns the targets or scores as "values", and any "labels" (names), "ids" and "patients"."""
    with open_npz(path) as file:
        groups = _TRUTH_KEYS if is_truth else _SCORE_KEYS
        key = _find_key(file, groups, path) or ("arr_0" if list(file) == ["arr_0"] else None)
        values = file[key] if key else None
        # `labels` holds either the columns' names or the examples' targets.
        labels = file[key] if (key := _find_key(file, [["labels"]], path)) else None
        if labels is not None and is_truth and values is None:
            score_key = _find_key(file, _SCORE_KEYS, path)
            if not score_key or _holds_targets(labels, file[score_key]):
                values = labels
        if values is None:
            raise InputError(f"{path} has no array {groups[0][0]!r}; it holds {', '.join(file)}.")
        if labels is None or labels is values or _holds_targets(labels, values):
            labels = _read_vector(file, _NAME_KEYS, _count_columns(values))
        row_count = len(np.atleast_1d(values))
        patient_key = _find_key(file, [[alias] for alias in _PATIENT_KEYS], path)
        arrays = {
            "values": values,
            "labels": labels,
            "ids": file["ids"] if "ids" in file else _read_vector(file, _ID_KEYS, row_count),
            "patients": file[patient_key] if patient_key else None,
        }
    return {name: array for name, array in arrays.items() if array is not None}


def _find_key(
    file: Mapping[str, np.ndarray], groups: Sequence[Sequence[str]], path: Path
) -> str | None:
    for group in groups:
        keys = [key for key in file if normalize_name(key) in map(normalize_name, group)]
        if len(keys) > 1:
            raise InputError(f"{path} has both {keys[0]!r} and {keys[1]!r}. Keep one of them.")
        if keys:
            return keys[0]
    return None


def _read_vector(
    file: Mapping[str, np.ndarray], aliases: Sequence[str], length: int
) -> np.ndarray | None:
    """Returns the first array named in `aliases` that holds `length` distinct plain values."""
    keys = {normalize_name(key): key for key in file}
    for key in filter(None, (keys.get(normalize_name(alias)) for alias in aliases)):
        try:
            array = file[key]
        except ValueError:  # The array is pickled.
            continue
        if array.shape == (length,) and len(np.unique(array)) == length:
            return array
    return None


def _count_columns(values: np.ndarray) -> int:
    return values.shape[1] if values.ndim > 1 else 1


def _holds_targets(labels: np.ndarray, values: np.ndarray) -> bool:
    """Returns whether `labels` has a row per row of `values`, and cannot name its columns."""
    are_names = labels.size == _count_columns(values) == len(np.unique(labels))
    return labels.shape[:1] == values.shape[:1] and not are_names
