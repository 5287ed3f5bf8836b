"""The tables that `predict` and `apply_policy` return, and the dataset shift test of a batch."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from sevjax.errors import InputError
from sevjax.files.names import STUDY, normalize_label, normalize_name
from sevjax.policy.ood_reference import count_effective_patients
from sevjax.policy.policy import Policy, build_decision_columns, compute_flags
from sevjax.policy.score_checks import validate_scores
from sevjax.schemas.examples import MULTI_LABEL, SINGLE_LABEL, Examples
from sevjax.schemas.prediction import Prediction
from sevjax.schemas.report import ShiftTest
from sevjax.tables.examples import read_predictions
from sevjax.tables.hierarchies import override_normal_labels
from sevjax.tables.label_columns import NODE_PREFIX
from sevjax.tables.node_columns import NODE_SOURCE_COLUMN
from sevjax.tables.scores import sums_to_one
from sevjax.tables.table import ReadOptions

# Every batch is compared with the same validation images, so their sampling error never averages
# out. Testing at 1% keeps a run's false positive rate under 5% even if their scores are low.
SIGNIFICANCE_LEVEL = 0.01


def get_ood_scores(policy: Policy, prediction: Prediction) -> np.ndarray:
    """Returns the [N] field of `prediction` that `policy` thresholds for its OOD flag."""
    return getattr(prediction, str(policy.unfamiliar_signal))


def detect_batch_shift(
    policy: Policy, prediction: Prediction, patients: np.ndarray | None = None
) -> ShiftTest | None:
    """Tests a batch for dataset shift from the validation images, with patients as the units.

    Args:
      policy: The model's own policy.
      prediction: The model's outputs for the batch's N images.
      patients: [N] patient ids. By default each distinct image counts as a patient.

    Returns:
      The test result, or None if the run stored no validation scores.
    """
    reference, scores = policy.familiar, get_ood_scores(policy, prediction)
    if reference is None:
        return None
    patient_count = count_effective_patients(scores if patients is None else patients)
    auroc = reference.compute_auroc(scores)
    p_value = reference.compute_batch_p_value(auroc, patient_count)
    has_power = reference.compute_batch_p_value(1.0, patient_count) <= SIGNIFICANCE_LEVEL
    return {
        "shifted": p_value <= SIGNIFICANCE_LEVEL if has_power else None,
        "p_value": p_value,
        "auroc": auroc,
        "examples": len(scores),
        "patients": None if patients is None else len(pd.unique(patients)),
    }


def build_prediction_table(
    ids: Iterable[object],
    prediction: Prediction,
    policy: Policy,
    override: Policy | None = None,
    patients: np.ndarray | None = None,
) -> pd.DataFrame:
    """Returns one row for each file or id in `ids`; `sevjax.predict` lists the columns.

    `policy` is the model's own. An `override` decides instead, exactly as `sevjax decide` would,
    and the `node:` columns hold the marginals that it decided from.
    `patients` are used by the test for dataset shift, whose result is stored in `attrs`.
    """
    tree = policy.hierarchy
    labels, reserved = np.array(tree.labels), set(map(normalize_name, tree.labels))
    marginals = policy.recalibrate(prediction.node_marginals)
    ood_scores = get_ood_scores(policy, prediction)

    def build_columns(**columns: object) -> pd.DataFrame:
        """Appends "_" to each column name that collides with a label."""
        names = (name + "_" * (normalize_name(name) in reserved) for name in columns)
        return pd.DataFrame(dict(zip(names, columns.values(), strict=True)))

    probabilities = pd.DataFrame(prediction.probabilities, columns=labels)
    nodes = _build_node_columns(marginals, policy)
    if override is not None:
        if override.unit == STUDY:
            raise InputError(
                "`policy` (--policy) was fitted by study, but `predict` decides by image. Omit it, "
                "add a column 'study' to the output, and pass that to `sevjax decide`."
            )
        scores, options = probabilities.join(nodes), ReadOptions(node_tree=tree)
        _, marginals = _read_marginals(scores, override, options)
        if not override.reads_node_columns:
            nodes = _build_node_columns(marginals, override)
            nodes[NODE_SOURCE_COLUMN] = "policy"
    decisions = build_decision_columns(override or policy.to_image_policy(), marginals)
    reference = policy.familiar
    summary = build_columns(
        aleatoric=prediction.aleatoric.mean(-1),
        epistemic=prediction.epistemic.mean(-1),
        mutual_information=prediction.mutual_information,
        **decisions,
        unfamiliar=compute_flags(ood_scores, policy.unfamiliar_above),
        unfamiliar_p_value=reference.compute_p_values(ood_scores) if reference else np.nan,
    )
    aleatoric = pd.DataFrame(prediction.aleatoric, columns=labels).add_prefix("aleatoric:")
    epistemic = pd.DataFrame(prediction.epistemic, columns=labels).add_prefix("epistemic:")
    paths = build_columns(path=list(map(str, ids)))
    table = pd.concat([paths, probabilities, summary, aleatoric, epistemic, nodes], axis=1)
    shift = detect_batch_shift(policy, prediction, patients)
    table.attrs = {"unfamiliar_signal": policy.unfamiliar_signal, "shift": shift}
    return table


def _build_node_columns(marginals: np.ndarray, policy: Policy) -> pd.DataFrame:
    return pd.DataFrame(marginals, columns=policy.hierarchy.nodes).add_prefix(NODE_PREFIX)


def adapt_read_options(policy: Policy, options: ReadOptions) -> ReadOptions:
    """Returns `options` with the task and the ordered labels of `policy`."""
    tree, task = policy.hierarchy, MULTI_LABEL if policy.multi_label else SINGLE_LABEL
    if options.task not in (None, task):
        raise InputError(f"The policy is for {task} data, but `task` (--task) is {options.task}.")
    labels = tree.labels if options.labels is None else options.labels
    if list(map(normalize_label, labels)) != list(map(normalize_label, tree.labels)):
        raise InputError(f"The policy's labels are, in order, {', '.join(tree.labels[:30])}.")
    normal_labels = override_normal_labels(tree, options.normal_labels).normal_labels
    if options.normal_labels is not None and set(normal_labels or ()) != set(policy.normal_labels):
        raise InputError(
            f"The policy's normal labels are {list(policy.normal_labels)}. Omit `normal_labels` "
            "(--normal-labels), or calibrate a policy with it."
        )
    node_tree, unit = options.node_tree or tree, policy.resolve_unit(options.unit)
    return dataclasses.replace(
        options, labels=tree.labels, task=task, node_tree=node_tree, unit=unit
    )


def build_decision_table(predictions: Any, policy: Policy, options: ReadOptions) -> pd.DataFrame:
    """Returns each example's id and the decision of `policy` for it."""
    examples, marginals = _read_marginals(predictions, policy, options)
    return pd.DataFrame({"id": examples.ids, **build_decision_columns(policy, marginals)})


def _read_marginals(
    predictions: Any, policy: Policy, options: ReadOptions
) -> tuple[Examples, np.ndarray]:
    """Returns the examples in `predictions`, and their final marginals [N, V] under `policy`."""
    examples = read_predictions(predictions, policy.hierarchy, adapt_read_options(policy, options))
    validate_policy_inputs(examples, policy, get_source_name(predictions, "The predictions"))
    return examples, policy.compute_marginals(examples.probabilities, examples.node_marginals)


def validate_policy_inputs(examples: Examples, policy: Policy, source: str) -> None:
    """Rejects predictions that evidently come from another model than `policy` was fitted for."""
    validate_scores(examples, policy, source)
    if unknown := [key for key in examples.extra_score_keys if key not in policy.other_scores]:
        raise InputError(
            f"{source}: the column {unknown[0]!r} holds probabilities, but the policy has no such "
            "label. Calibrate a policy for this model or, if the column is not a label, remove it."
        )
    if not policy.multi_label and not (is_normalized := sums_to_one(examples.probabilities)).all():
        raise InputError(
            f"{source}: the probabilities of {examples.ids.iloc[is_normalized.argmin()]!r} do not "
            "sum to 1, but the policy is single-label. Calibrate a policy for this model."
        )


def get_source_name(source: Any, default: str) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else default
