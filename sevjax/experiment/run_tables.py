"""A run's tables of predictions and truth, and the `Examples` built from them.

Their layout is known, so they never pass through the heuristic reader of users' tables.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sevjax.errors import InputError
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files import names
from sevjax.files.storage import wrap_schema_errors
from sevjax.policy.policy import Policy
from sevjax.policy.rules import list_finding_labels
from sevjax.schemas.examples import Examples, ScoreProfile
from sevjax.schemas.prediction import Prediction
from sevjax.tables import io
from sevjax.tables.examples import pool_studies
from sevjax.tables.label_columns import EPISTEMIC_PREFIX, NODE_PREFIX

if TYPE_CHECKING:  # Scoring stored tables must not import the image decoders.
    from sevjax.data.decoding import Split


def read_run_examples(
    run: RunDirectory, policy: Policy, split_name: str = "test", unit: str = names.IMAGE
) -> Examples:
    """Reads the stored tables of the split `split_name`, with the labels and tree of `policy`."""
    predictions, truth = map(io.read_table, run.get_table_files(split_name))
    with wrap_schema_errors(f"The pair of {split_name} tables in {run}", "predictions and truth"):
        rows = pd.Index(truth.iloc[:, 0]).get_indexer_for(pd.Index(predictions.iloc[:, 0]))
        if len(truth) != len(predictions) or sorted(rows) != list(range(len(truth))):
            raise ValueError("their ids differ")
        return _convert_run_tables(predictions, truth.take(rows), policy, unit=unit)


def _convert_run_tables(
    predictions: pd.DataFrame,
    truth: pd.DataFrame,
    policy: Policy,
    group_by: Sequence[str] = (),
    unit: str = names.IMAGE,
) -> Examples:
    """Converts two tables with the same rows, in the layout of `_build_run_tables`."""
    hierarchy, labels, notes = policy.hierarchy, list(policy.hierarchy.labels), list[str]()
    targets = io.parse_numeric_columns(truth, labels).astype(np.int8)
    if np.all(targets < 0):
        raise InputError("The split has no known label to score: every value of its truth is -1.")
    if not policy.multi_label:
        targets[:] = np.where((targets == 1).any(axis=1, keepdims=True), targets == 1, -1)

    node_keys = [names.normalize_label(NODE_PREFIX + node) for node in hierarchy.nodes]
    node_indices = {key: index for index, key in enumerate(node_keys)}
    node_columns = [name for name in predictions.columns if name.startswith(NODE_PREFIX)]
    if not node_indices.keys() >= set(map(names.normalize_label, node_columns)):
        node_columns = []
        notes.append(
            "The node columns are for another tree, so the node marginals come from the labels' "
            "probabilities."
        )
    indices = [node_indices[names.normalize_label(name)] for name in node_columns]
    marginals = dict(zip(indices, _read_probabilities(predictions, node_columns).T, strict=True))

    epistemic = None
    if EPISTEMIC_PREFIX + labels[0] in predictions:
        # The variance of `No Finding` must not affect referral.
        findings = list_finding_labels(hierarchy) or labels
        variances = _read_probabilities(predictions, [EPISTEMIC_PREFIX + name for name in findings])
        epistemic = variances.mean(axis=1) if variances.any() else None

    extras = truth.iloc[:, 1 + len(labels) :]
    group_columns = names.normalize_group_columns(group_by)
    metadata = {name: extras[name] for name in names.METADATA_NAMES if name in extras}
    for name in group_columns:
        if name not in names.METADATA_NAMES:
            metadata[name] = truth[io.require_column(truth, name)]
    probabilities = _read_probabilities(predictions, labels)
    examples = Examples(
        ids=_strip_text(predictions.iloc[:, 0]),
        patient_ids=_find_text_column(extras, names.PATIENT_NAMES),
        probabilities=probabilities,
        truth=targets,
        hierarchy=hierarchy,
        multi_label=policy.multi_label,
        node_marginals=marginals,
        metadata=pd.DataFrame({name: _strip_text(values) for name, values in metadata.items()}),
        notes=notes,
        epistemic=epistemic,
        group_by=group_columns,
        score_profile=ScoreProfile.from_scores(probabilities, are_logits=False),
    )
    if unit != names.STUDY:
        return examples
    return pool_studies(examples, _find_text_column(extras, names.STUDY_NAMES), "The truth")


def _read_probabilities(table: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Returns float64 [N, columns]. Sums in float32 may exceed 1 by a rounding error."""
    values = io.parse_numeric_columns(table, columns)
    if not (is_valid := ((values >= 0) & (values <= 1 + 1e-6)).all(axis=0)).all():
        raise InputError(
            f"{table.attrs.get('source', 'The model output')}, column "
            f"{columns[int(is_valid.argmin())]!r}: a probability is not finite or not in [0, 1]."
        )
    return np.minimum(values, 1, out=values)


def _strip_text(values: pd.Series) -> pd.Series:
    return io.to_strings(values).str.strip().reset_index(drop=True)


def _find_text_column(table: pd.DataFrame, aliases: Sequence[str]) -> pd.Series | None:
    return _strip_text(table[column]) if (column := io.find_column(table, *aliases)) else None


def build_examples(
    prediction: Prediction,
    split: "Split",
    policy: Policy,
    group_by: Sequence[str] = (),
    unit: str = names.IMAGE,
    scoring_policy: Policy | None = None,
) -> Examples:
    """Returns, without any file, the examples that reading the written tables would give.

    Args:
      prediction: The model's outputs for `split`.
      split: Loaded with the same `group_by` and `unit`.
      policy: Recalibrates the node marginals.
      group_by: The metadata columns to report subgroups by.
      unit: "study" pools the images of each study.
      scoring_policy: Provides the tree to score with, if it is not that of `policy`.
    """
    predictions, truth = _build_run_tables(split, prediction, policy)
    # A CSV holds each float32's shortest decimal, whose float64 value differs from a plain cast.
    for name in predictions.select_dtypes(np.float32):
        predictions[name] = predictions[name].to_numpy().astype(str).astype(np.float64)
    return _convert_run_tables(predictions, truth, scoring_policy or policy, group_by, unit)


def write_tables(
    predictions_file: Path,
    truth_file: Path,
    split: "Split",
    prediction: Prediction,
    policy: Policy,
) -> None:
    predictions, truth = _build_run_tables(split, prediction, policy)
    io.write_table(predictions_file, predictions)
    io.write_table(truth_file, truth)


def _build_run_tables(
    split: "Split", prediction: Prediction, policy: Policy
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the predictions and truth tables. Both start with the ids and one column per label.

    The predictions continue with the recalibrated `node:` marginals and any `epistemic:` variances;
    the truth with patient pseudonyms and metadata.
    """
    hierarchy, labels = policy.hierarchy, list(policy.hierarchy.labels)
    reserved = {names.normalize_name(name) for name, _ in hierarchy.edges}

    def build_column(values: Any, *aliases: str) -> list[pd.DataFrame]:
        """Uses the first of `aliases` that no node of the tree has, or else omits the column."""
        available = [name for name in aliases if names.normalize_name(name) not in reserved]
        return [pd.DataFrame({available[0]: np.asarray(values)})] if available else []

    ids = build_column(split.ids, "id", "image_id", "example_id")
    marginals = policy.recalibrate(prediction.node_marginals)
    predictions = [
        pd.DataFrame(prediction.probabilities, columns=labels),
        pd.DataFrame(marginals, columns=hierarchy.nodes).add_prefix(NODE_PREFIX),
    ]
    if prediction.is_sampled:
        variances = pd.DataFrame(prediction.epistemic, columns=labels)
        predictions.append(variances.add_prefix(EPISTEMIC_PREFIX))
    patients = build_column(pseudonymize_patients(split.ids, split.patients), *names.PATIENT_NAMES)
    truth = [pd.DataFrame(split.truth, columns=labels), *patients]
    for name, values in split.metadata.items():
        column = _pseudonymize_studies(split) if name == names.STUDY else values
        truth += build_column(column, str(name))
    return pd.concat(ids + predictions, axis=1), pd.concat(ids + truth, axis=1)


def _pseudonymize_studies(split: "Split") -> np.ndarray:
    # Study ids are unique only within a patient, and an image without one is its own study.
    studies = split.metadata[names.STUDY].fillna("").to_numpy(object)
    unique_ids = np.where(studies == "", split.ids, split.patients + "/" + studies)
    return pseudonymize_patients(split.ids, unique_ids, "s")


def pseudonymize_patients(ids: np.ndarray, patients: np.ndarray, prefix: str = "p") -> np.ndarray:
    """Returns a pseudonym for each image's patient that reveals only which images belong together.

    Patients are numbered in the order of their image ids, after a hash of all the split's image
    ids. No patient id enters a pseudonym, so none can be recovered from it.

    Args:
      ids: [N] of str, the image ids of one split.
      patients: [N], each image's patient id or study id.
      prefix: Starts each pseudonym.

    >>> pseudonyms = pseudonymize_patients(np.array(["a", "b", "c"]), np.array([77, 12, 77]))
    >>> [pseudonym[-2:] for pseudonym in pseudonyms]
    ['-1', '-2', '-1']
    """
    order = np.argsort(ids)
    split_hash = hashlib.sha256("\0".join(ids[order]).encode()).hexdigest()[:8]
    numbers = np.empty(len(ids), int)
    numbers[order] = pd.factorize(patients[order])[0] + 1
    width = len(str(numbers.max()))
    return np.array([f"{prefix}{split_hash}-{number:0{width}}" for number in numbers], object)
