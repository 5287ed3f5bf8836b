"""Defines `Records`, which every source returns, and encodes, selects and resolves its targets."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from sevjax.data.options import DataOptions
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import normalize_name, parse_name_list
from sevjax.tables.class_names import collect_labels

UNKNOWN = -1.0

# The soft target of an uncertain label: closer to positive than to negative.
SMOOTHED_TARGET = 0.7


@dataclasses.dataclass(frozen=True)
class Records:
    """The undecoded examples of a data set, one per row.

    Attributes:
      origin: The file or directory that error messages name.
      table: The columns `id` (unique) and `file` (the path of the file that holds the image), and
        optionally `patient`, `split` (train, validation or test), `sex`, `age`, `view` and `study`.
      labels: The names along the last axis of `targets`.
      targets: float32 [N, L], each 0, 1, -1 if the annotator was uncertain, or NaN if unrecorded.
      multi_label: False when each row of `targets` is one-hot.
      channels: 1 or 3, or 0 to infer it from the images.
      hierarchy: The name of the bundled hierarchy over `labels`, or "".
      credit: The attribution for the data.
      notices: Caveats that the report must show.
      excluded_counts: The number of excluded examples, by reason.
      boxes: Columns id, label, x, y, width, height, the last four as fractions of the image size.
      decode: Maps (row, image size, channels) to an image, if one `file` holds many images.
      render: Maps row indices to uint8 [B, S, S, 1] images, if the data is synthetic.
      features: float32 [M, C], instead of images. `table` then has no `file` column, and its `row`
        column indexes this array.
      source_rows: The source's raw table as strings, indexed like `table`, for `group_by`.
    """

    origin: str
    table: pd.DataFrame
    labels: tuple[str, ...]
    targets: np.ndarray
    multi_label: bool
    channels: int = 0
    hierarchy: str = ""
    credit: str = ""
    notices: tuple[str, ...] = ()
    excluded_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    boxes: pd.DataFrame | None = None
    decode: Callable[[int, int, int], np.ndarray] | None = None
    render: Callable[[np.ndarray], np.ndarray] | None = None
    features: np.ndarray | None = None
    source_rows: pd.DataFrame | None = None


def encode_classes(names: Sequence[str], origin: str) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the labels, and the one-hot float32 [N, L] encoding of the class `names`."""
    labels = collect_labels(names, origin)
    indices = {normalize_name(label): index for index, label in enumerate(labels)}
    codes = {name: indices[normalize_name(name)] for name in set(names)}
    return labels, one_hot(np.array([codes[name] for name in names]), len(labels))


def one_hot(classes: np.ndarray, class_count: int) -> np.ndarray:
    return (classes[:, None] == np.arange(class_count)[None]).astype(np.float32)


def select_labels(records: Records, options: DataOptions) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the labels in `data.labels` and their targets. Table sources select when reading."""
    requested = parse_name_list(options.labels)
    if not requested or options.name == "table" or options.has_features:
        return records.labels, records.targets
    if not records.multi_label:
        raise InputError(f"{records.origin} is single-label, so leave data.labels unset.")
    indices = {normalize_name(label): index for index, label in enumerate(records.labels)}
    for name in requested:
        if normalize_name(name) not in indices:
            raise InputError(
                f"data.labels names {name!r}; choose from {', '.join(records.labels)}."
                f"{suggest_closest_match(name, records.labels)}"
            )
    selected = list(dict.fromkeys(indices[normalize_name(name)] for name in requested))
    return tuple(records.labels[index] for index in selected), records.targets[:, selected]


def resolve_uncertain(targets: np.ndarray, policy: str, training_rows: np.ndarray) -> np.ndarray:
    """Returns `targets` [N, L] with uncertain labels set by `policy`, and NaN set to unknown.

    Smoothing applies only to `training_rows`. A soft target cannot be scored against, so in the
    other rows those labels stay unknown.
    """
    resolved = np.array(targets, np.float32, order="C")
    uncertain = resolved == UNKNOWN
    if policy == "smoothed":
        uncertain[np.setdiff1d(np.arange(len(targets)), training_rows)] = False
    values = {"ignore": UNKNOWN, "zeros": 0, "ones": 1, "smoothed": SMOOTHED_TARGET}
    resolved[uncertain] = values[policy]
    resolved[np.isnan(resolved)] = UNKNOWN
    return resolved
