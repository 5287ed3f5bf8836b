"""Reads in-memory features, their labels and a linear head, for `sevjax.laplace`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.validation import validate_features
from sevjax.tables.class_names import find_unmatched_names, index_class_names, infer_class_names
from sevjax.tables.io import require_column
from sevjax.tables.labeled_table import LabeledTable, LabelLayout, read_labeled_table
from sevjax.tables.table import TRUTH, ReadOptions, Table, load_table, to_numpy


class Features(NamedTuple):
    """float32 [N, C] `values`, with the index and the column names if they were a DataFrame."""

    values: np.ndarray
    row_index: pd.Index | None = None
    columns: tuple[str, ...] = ()

    def get_ids(self, override: Any = None) -> np.ndarray:
        """Returns [N] ids: `override` unless it is None, else `row_index`, else row indices."""
        if override is not None:
            return read_row_values(override, "ids", self)
        return np.arange(len(self.values)) if self.row_index is None else self.row_index.to_numpy()


def read_features(
    content: Any, name: str, width: int | None = None, columns: Sequence[str] = ()
) -> Features:
    """Reads a 2-D array or a DataFrame, which is reordered to `columns` unless that is empty."""
    if not isinstance(content, pd.DataFrame):
        return Features(validate_features(_convert_array(content, name), name, width))
    frame = content.rename(columns=str)
    if columns and tuple(frame.columns) != tuple(columns):
        if mismatched := set(columns) ^ set(frame.columns):
            raise InputError(
                f"{name} must have the columns that were fitted on, but only one of the two has "
                f"{min(mismatched)!r}. Pass an array to match columns by position."
            )
        frame = frame[list(columns)]
    if len(non_numeric := frame.select_dtypes(exclude=["number", "bool"]).columns):
        raise InputError(
            f"{name} has a non-numeric column {non_numeric[0]!r}. Drop it, or make it the index."
        )
    values = validate_features(frame.to_numpy(np.float32, na_value=np.nan), name, width)
    return Features(values=values, row_index=frame.index, columns=tuple(frame.columns))


def read_row_values(content: Any, name: str, features: Features) -> np.ndarray:
    """Returns `content` as an [N] array that is aligned with `features`."""
    values = _convert_array(_align_index(content, name, features), name)
    if values.shape != (row_count := len(features.values),):
        raise InputError(f"{name} has the shape {list(values.shape)}, for {row_count:,} examples.")
    return values


def read_logits(
    content: Any, name: str, features: Features, labels: Sequence[str], softmax: bool
) -> np.ndarray:
    """Returns float32 [N, L] logits. A DataFrame's columns are matched to `labels` by name."""
    content = _align_index(content, name, features)
    if not isinstance(content, pd.DataFrame):
        content = _convert_array(content, name)
        content = content[:, None] if content.ndim == 1 else content
    is_binary = softmax and len(labels) == 2 and content.shape[1:] == (1,)
    logits = read_features(content, name, *((1,) if is_binary else (len(labels), labels))).values
    _validate_row_count(len(logits), name, features)
    if logits.size >= 50 and logits.min() >= 0 and logits.max() <= 1:
        raise InputError(
            f"{name} all lie between 0 and 1, as probabilities do. Pass the head's outputs before "
            "its sigmoid or softmax."
        )
    return _convert_to_softmax(logits) if is_binary else logits


def load_truth_table(content: Any, name: str, features: Features) -> Table:
    """Returns a table aligned with `features`: one column per label, or a class column `label`."""
    content = _align_index(content, name, features)
    if isinstance(content, pd.Series | pd.DataFrame):
        content = content.rename("label") if content.ndim == 1 else content
        table = load_table(content.reset_index(drop=True), TRUTH, name)
        table = table.replace(frame=table.frame.iloc[:, 1:])  # The first column is the index.
    else:
        table = load_table(content, TRUTH, name)
    _validate_row_count(len(table.frame), name, features)
    return table


def infer_array_labels(truth: Table, has_head: bool) -> list[str]:
    """Returns the labels that the columns, class names or class indices of `truth` define."""
    if list(truth.frame.columns) != ["label"]:
        return list(truth.frame.columns)
    values = truth.frame["label"]
    if pd.api.types.is_numeric_dtype(values):
        if not (values.dropna().between(-1, len(values)) & (values.dropna() % 1 == 0)).all():
            raise InputError(f"{truth.source} must hold class numbers from 0, or -1 for unknown.")
        return list(map(str, range(int(values.fillna(0).max()) + 1)))
    if has_head:
        fix = "list them in `labels`, in the order of the head's outputs"
        raise InputError(f"{truth.source} holds names, so {fix}.")
    return list(infer_class_names(truth, "label")[0])


def read_array_labels(truth: Table, labels: Sequence[str], options: ReadOptions) -> LabeledTable:
    """Reads the result of `load_truth_table`, in which every class name must be one of `labels`."""
    if not truth.has_header or list(truth.frame.columns) != ["label"]:
        truth = truth if truth.has_header else truth.assign_header(labels)
        columns = tuple(require_column(truth.frame, label) for label in labels)
        layout = LabelLayout(label_names=tuple(labels), binary_columns=columns)
    elif (is_numeric := pd.api.types.is_numeric_dtype(truth.frame["label"])) and len(labels) == 1:
        layout = LabelLayout(label_names=tuple(labels), binary_columns=("label",))
    else:
        if is_numeric:
            truth = truth.assign_columns({"label": truth.frame["label"].fillna(-1) * 1})
        values, label_indices = index_class_names(truth, "label", labels)
        for name in find_unmatched_names(values, label_indices):
            problem = f"is none of the {len(labels)} labels.{suggest_closest_match(name, labels)}"
            raise values.build_label_error(name, problem)
        layout = LabelLayout(label_names=tuple(labels), class_column="label")
    return read_labeled_table(truth, layout, options)


def read_head(head: Any, width: int, outputs: int, softmax: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [C, K] kernel and [K] bias of a torch, Flax or scikit-learn head, or a pair."""
    keys = ("weight", "kernel", "bias", "coef_", "intercept_")
    attributes = {key: getattr(head, key) for key in keys if hasattr(head, key)}
    params = head if isinstance(head, Mapping) else attributes
    if kernel_key := next((key for key in ("kernel", "weight", "coef_") if key in params), None):
        kernel = _convert_array(params[kernel_key], "head")
        kernel = kernel if kernel_key == "kernel" else kernel.T
        bias = params.get("bias", params.get("intercept_"))
    elif isinstance(head, tuple | list) and len(head) == 2:
        kernel, bias = _convert_array(head[0], "head"), head[1]
        if width == outputs > 1:
            raise InputError(
                "head is square, so its layout is ambiguous. Pass {'kernel': [features, labels], "
                "'bias': ...}, as Flax stores it, or {'weight': [labels, features], 'bias': ...}."
            )
        kernel = kernel.T if kernel.shape == (outputs, width) else kernel
    else:
        raise InputError(
            f"head is {head!r:.80}; pass a torch.nn.Linear, a Flax Dense's parameters, a fitted "
            "scikit-learn LogisticRegression, or a pair of the weights and the bias."
        )
    bias = np.zeros(kernel.shape[-1:]) if bias is None else _convert_array(bias, "head")
    if softmax and outputs == 2 and kernel.shape in ((width, 1), (1, width)):
        kernel, bias = _convert_to_softmax(kernel), _convert_to_softmax(bias).ravel()
    if kernel.shape != (width, outputs) or bias.shape != (outputs,):
        raise InputError(
            f"head has weights {list(kernel.shape)} and a bias {list(bias.shape)}, but there are "
            f"{width:,} features and {outputs} labels. Pass its inputs as `features`, and one name "
            "per output as `labels`."
        )
    return validate_features(kernel, "head").copy(), validate_features(bias[None], "head")[0].copy()


def _convert_to_softmax(values: np.ndarray) -> np.ndarray:
    """Converts a sigmoid's weights or logits to those of the equivalent two-class softmax."""
    return values.reshape(-1, 1) * np.asarray([-0.5, 0.5], np.float32)


def _convert_array(content: Any, name: str) -> np.ndarray:
    try:
        return to_numpy(content)
    except ValueError as error:
        raise InputError(f"{name} is not an array: {error}") from None


def _validate_row_count(row_count: int, name: str, features: Features) -> None:
    if row_count != len(features.values):
        raise InputError(f"{name} has {row_count:,} rows, for {len(features.values):,} examples.")


def _align_index(content: Any, name: str, features: Features) -> Any:
    """Reorders a pandas object to the index of `features`. Anything else pairs by position."""
    index = features.row_index
    is_pandas = isinstance(content, pd.DataFrame | pd.Series)
    if index is None or not is_pandas or content.index.equals(index):
        return content
    if not content.index.is_unique or not index.isin(content.index).all():
        raise InputError(
            f"{name} and the features have different indexes. Index both by the examples' ids, or "
            "pass arrays, which pair by position."
        )
    return content.loc[index]
