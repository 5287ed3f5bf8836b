"""External validation: a finished run on another dataset, with its posterior and policy frozen."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from sevjax.data.dataset import EvaluationData
from sevjax.data.decoding import Split
from sevjax.errors import InputError
from sevjax.evaluation.assessment import describe_split
from sevjax.evaluation.corruptions import compute_mean_uncertainty
from sevjax.evaluation.shared_labels import MappedTruth, SharedLabels, map_truth, summarize_cohort
from sevjax.experiment.leakage import find_overlap
from sevjax.experiment.run_directory import RunDirectory
from sevjax.experiment.run_tables import build_examples, read_run_examples, write_tables
from sevjax.files.names import IMAGE
from sevjax.files.storage import read_versioned_json, write_json
from sevjax.metrics.bootstrap import DEFAULT_REPLICATES
from sevjax.metrics.outcomes import Evaluation
from sevjax.metrics.report import build_report
from sevjax.metrics.subgroups import describe_cohort
from sevjax.policy.policy import Policy, build_decision_columns
from sevjax.policy.rules import get_finding_node_mask
from sevjax.prediction.predictor import Predictor
from sevjax.prediction.table import build_prediction_table
from sevjax.schemas.examples import Examples
from sevjax.schemas.prediction import Prediction
from sevjax.schemas.report import Cohort, CohortSummary, Report
from sevjax.tables.io import write_table

_INHERITED_REPORT_KEYS = "model", "pretrained", "loss", "seed"


def _map_data_truth(data: EvaluationData, label_map: dict[str, str], policy: Policy) -> MappedTruth:
    split, multi_label = data.dataset.test, data.dataset.multi_label
    return map_truth(split.truth, label_map, multi_label, data.is_declared_normal, policy.hierarchy)


def exclude_overlap(
    run: RunDirectory,
    policy: Policy,
    data: EvaluationData,
    label_map: dict[str, str],
    drop_seen: bool,
) -> tuple[EvaluationData, list[str]]:
    """Rejects or drops the patients that `run` learned from. Also returns notes for the report."""
    columns = _map_data_truth(data, label_map, policy).columns
    targets = np.column_stack([columns[label] for label in policy.hierarchy.labels])
    split = dataclasses.replace(data.dataset.test, targets=targets)
    overlap, notes = find_overlap(run.path, split, data.other_splits), []
    if overlap.patients.all() or (overlap.patients.any() and not drop_seen):
        problem = overlap.format_error(run, split, f"these {len(split):,} images")
        hint = 'For the run\'s own data, `split="test"` (--split test) selects its test images.'
        if not overlap.patients.all():
            hint += " Otherwise `drop_seen` (--drop-seen) excludes those patients."
        raise InputError(f"{problem} {hint}")
    if overlap.patients.any():
        data = data.exclude_examples(overlap.patients, "of patients that the run learned from")
    if not overlap.is_exact:
        notes.append(
            "The run has no record of its images, and its data is unavailable, so only these "
            "images' names could be checked against its training data."
        )
    if collision_count := overlap.id_collisions.sum():
        notes.append(
            f"{collision_count:,} images have a patient id that the run's data also used. No image "
            "is shared and chance explains that many, so they were treated as other patients."
        )
    return data, notes


def _rescore_internal_cohort(
    run: RunDirectory, report: dict[str, Any], labels: SharedLabels, shared: list[str], unit: str
) -> tuple[CohortSummary | None, dict[str, Cohort]]:
    """Returns the internal cohort's metrics and description, if `run` still has its test tables."""
    if not all(file.is_file() for file in run.get_table_files()):
        return None, {}
    examples = read_run_examples(run, labels.model_policy)
    truth, patients = labels.map_model_truth(examples.truth), examples.patient_ids
    cohort = describe_cohort(labels.labels, truth, patients, examples.metadata, len(examples))
    if unit != examples.unit:
        # If the run's data has no study ids, the metrics state that their unit is the image.
        with contextlib.suppress(InputError):
            examples = read_run_examples(run, labels.model_policy, unit=unit)
    metrics = _score_shared_labels(examples, labels, shared)
    if "unfamiliar_rate" in report and examples.unit == IMAGE:
        metrics["rates"]["unfamiliar"] = report["unfamiliar_rate"]
    return metrics, {"internal": cohort}


def _score_shared_labels(
    examples: Examples, labels: SharedLabels, shared: list[str]
) -> CohortSummary:
    """Scores the run's own `examples` as if only their `shared` labels were known."""
    policy = labels.model_policy
    marginals = policy.compute_marginals(examples.probabilities, examples.node_marginals)
    is_finding = get_finding_node_mask(policy.hierarchy)[: examples.truth.shape[1]]
    is_normal = (examples.truth[:, is_finding] == 0).all(axis=1)
    is_normal |= (examples.truth[:, ~is_finding] == 1).any(axis=1)
    is_normal &= ~(examples.truth[:, is_finding] == 1).any(axis=1)
    if not labels.is_identity:
        probabilities, shared_marginals = labels.map_scores(examples.probabilities, marginals)
        examples = dataclasses.replace(
            examples,
            probabilities=probabilities,
            truth=labels.map_model_truth(examples.truth),
            hierarchy=labels.scoring_policy.hierarchy,
            multi_label=labels.scoring_policy.multi_label,
            node_marginals=dict(enumerate(shared_marginals.T)),
        )
    if examples.multi_label:
        is_known = is_normal[:, None] | np.isin(labels.labels, shared)[None]
        truth = np.asfortranarray(np.where(is_known, examples.truth, np.int8(-1)))
        examples = dataclasses.replace(examples, truth=truth)
    evaluation = labels.evaluate_decisions(examples, marginals)
    report = build_report(evaluation, DEFAULT_REPLICATES)
    flags = _compute_flags(policy, marginals)
    return summarize_cohort(evaluation, report, shared, is_normal, flags)


def get_active_policy(model: Predictor) -> Policy:
    """Returns the override policy, which must have the run's labels, or else the run's policy."""
    run_policy, policy = model.saved_model.policy, model.policy or model.saved_model.policy
    has_same_labels = policy.hierarchy.labels == run_policy.hierarchy.labels
    if not has_same_labels or policy.multi_label != run_policy.multi_label:
        raise InputError(
            "`policy` (--policy) differs from the run in its labels, their order or its task. "
            "Create one for this run with: sevjax calibrate RUN_DIR"
        )
    return policy


def assess_external(
    run: RunDirectory,
    model: Predictor,
    data: EvaluationData,
    label_map: dict[str, str],
    group_by: Sequence[str],
    unit: str,
    output: RunDirectory | None,
) -> Report:
    """Returns the report of `model` on the external dataset `data`.

    Args:
      run: The model's run, whose test tables are the internal cohort.
      model: The saved model.
      data: The external dataset.
      label_map: The model's name for each external label.
      group_by: The columns to report subgroups by, which `data` was loaded with.
      unit: Whether an example is an "image" or a "study".
      output: The directory to write the tables to, if any.
    """
    dataset, policy, run_policy = data.dataset, get_active_policy(model), model.saved_model.policy
    split, truth = dataset.test, _map_data_truth(data, label_map, policy)
    labels = SharedLabels.from_truth(policy, truth)
    shared = [label for label in labels.labels if label in truth.shared_labels]
    run_report = read_versioned_json(run.report_file)
    internal, cohorts = _rescore_internal_cohort(run, run_report, labels, shared, unit)

    prediction = model.predict_split(split)
    # Without patient ids, `split.patients` repeats the image ids.
    patients = None if np.array_equal(split.patients, split.ids) else split.patients
    override = model.policy and model.policy.to_image_policy()
    table = build_prediction_table(split.ids, prediction, run_policy, override, patients)
    if output is not None:
        write_table(output.decisions_file, table)
    split = dataclasses.replace(split, targets=labels.map_external_truth(truth))
    evaluation, marginals = _evaluate_shared_labels(
        prediction, split, run_policy, labels, group_by, unit, output
    )
    report = build_report(evaluation, DEFAULT_REPLICATES)
    report["cohort"] = cohorts | {"external": describe_split(split, labels.labels)}
    report["notes"] += _describe_label_mapping(labels, truth)
    if labels.scoring_policy.multi_label:
        _clear_predictive_values(report, [label for label in labels.labels if label not in shared])
    if prediction.is_sampled:
        report["uncertainty"] = compute_mean_uncertainty(prediction)

    examples, flags = evaluation.examples, _compute_flags(policy, marginals)
    is_ood = table.select_dtypes(bool).iloc[:, -1]
    if is_ood.notna().all():
        flags["unfamiliar"] = _average_by_study(is_ood.to_numpy(bool), examples) > 0
    is_normal = _average_by_study(truth.is_normal, examples) == 1
    report["external"] = {
        "label_map": label_map,
        "internal_data": run_report["data"]["name"],
        "unfamiliar_share": model.experiment.evaluation.unfamiliar_share,
        "unfamiliar_signal": table.attrs["unfamiliar_signal"],
        "shift": table.attrs["shift"],
        "internal": internal,
        "external": summarize_cohort(evaluation, report, shared, is_normal, flags),
    }
    inference = model.experiment.inference
    sample_count = model.saved_model.posterior.get_sample_count(inference.samples)
    report["inference"] = {"method": inference.method, "samples": sample_count}
    if model.saved_model.backbone_sample_count:
        report["inference"]["backbone_draws"] = model.saved_model.backbone_sample_count
    report["data"] = dataclasses.replace(dataset, labels=labels.labels, test=split).build_summary()
    inherited = {key: run_report[key] for key in _INHERITED_REPORT_KEYS if key in run_report}
    return cast(Report, report | inherited)


def _evaluate_shared_labels(
    prediction: Prediction,
    split: Split,
    run_policy: Policy,
    labels: SharedLabels,
    group_by: Sequence[str],
    unit: str,
    output: RunDirectory | None,
) -> tuple[Evaluation, np.ndarray]:
    """Returns the evaluation, and the [N, V] marginals that its decisions were made from."""
    table_policy, policy = run_policy, labels.model_policy
    if not labels.is_identity:
        is_same_tree = run_policy.hierarchy.edges == policy.hierarchy.edges
        columns = run_policy.recalibrate(prediction.node_marginals).T if is_same_tree else ()
        marginals = policy.compute_marginals(prediction.probabilities, dict(enumerate(columns)))
        scores, nodes = labels.map_scores(prediction.probabilities, marginals)
        # A group's variance cannot be derived from the variances of its labels.
        prediction = prediction.replace(
            probabilities=scores, node_marginals=nodes, is_sampled=False
        )
        table_policy = labels.scoring_policy
    if output is not None:
        write_json(output.hierarchy_file, labels.scoring_policy.hierarchy.to_json())
        write_tables(*output.get_table_files(), split, prediction, table_policy)
    examples = build_examples(
        prediction, split, table_policy, group_by, unit, labels.scoring_policy
    )
    if labels.is_identity:
        marginals = policy.compute_marginals(examples.probabilities, examples.node_marginals)
    else:
        marginals = _average_by_study(marginals, examples).astype(np.float32)
    return labels.evaluate_decisions(examples, marginals), marginals


def _compute_flags(policy: Policy, marginals: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the "refer" and "dismiss" masks, each only if the policy has a threshold for it."""
    flags = build_decision_columns(policy, marginals)
    names = [name for name in ("refer", "dismiss") if name in flags]
    return {name: np.asarray(flags[name], bool) for name in names if pd.notna(flags[name]).all()}


def _average_by_study(values: np.ndarray, examples: Examples) -> np.ndarray:
    """Averages per-image `values` within each study, if `examples` are studies."""
    if examples.study_indices is None:
        return values
    means = pd.DataFrame(values).groupby(examples.study_indices).mean().to_numpy()
    return means.reshape(len(examples), *values.shape[1:])


def _clear_predictive_values(report: Report, missing_labels: list[str]) -> None:
    """Clears the metrics that need a prevalence: these labels are known only on normal images."""
    for label, key in itertools.product(missing_labels, ("prevalence", "ppv", "npv")):
        for section in report, report["intervals"]:
            cast(dict, section["clinical"][label])[key] = None


def _describe_label_mapping(labels: SharedLabels, truth: MappedTruth) -> list[str]:
    notes = []
    missing_count = sum(label not in truth.shared_labels for label in labels.labels)
    if missing_count and labels.scoring_policy.multi_label:
        scope = "except on its normal images" if truth.is_normal.any() else "on every image"
        notes.append(f"The data lacks {missing_count:,} of the labels, which are unknown {scope}.")
    if labels.groups:
        notes.append(
            f"Scored in place of the labels under it: {', '.join(labels.groups)}. The model's "
            "decisions are unchanged, and a group counts as predicted when any label under it is."
        )
    if labels.scoring_policy.multi_label != labels.model_policy.multi_label:
        notes.append(
            "An image here may have none of the model's classes, or several, so each class is "
            "scored as a label that is present or absent."
        )
    if not labels.is_identity and labels.model_policy.guarantees:
        notes.append("The policy's guarantee covers its own labels, so it cannot be checked here.")
    return notes
