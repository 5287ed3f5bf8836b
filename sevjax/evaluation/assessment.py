"""Evaluates a model on a dataset: fits its policy, writes its tables and builds its report."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sevjax.config.options import EvaluationOptions
from sevjax.data.dataset import Dataset
from sevjax.data.decoding import Split
from sevjax.evaluation.corruptions import compute_mean_uncertainty, evaluate_corruptions
from sevjax.evaluation.validation import compute_validation_metrics, fit_on_validation
from sevjax.experiment.run_directory import RunDirectory
from sevjax.experiment.run_tables import build_examples, pseudonymize_patients, write_tables
from sevjax.files.names import IMAGE, STUDY
from sevjax.files.storage import write_json
from sevjax.metrics.bootstrap import DEFAULT_REPLICATES, describe_rates
from sevjax.metrics.outcomes import evaluate_policy
from sevjax.metrics.report import build_report
from sevjax.metrics.subgroups import describe_cohort
from sevjax.policy.policy import Policy, compute_flags
from sevjax.prediction.predictive import PredictFn
from sevjax.prediction.table import get_ood_scores
from sevjax.schemas.prediction import Prediction
from sevjax.schemas.report import Cohort, Rate, Report, RunSections


class Assessment(NamedTuple):
    """Each held-out split with its prediction, the fitted policy, and further report sections."""

    held_out: dict[str, tuple[Prediction, Split]]
    policy: Policy
    sections: RunSections
    options: EvaluationOptions


def assess_model(
    predict: PredictFn,
    dataset: Dataset,
    base_policy: Policy,
    options: EvaluationOptions,
    ood_split: Split | None = None,
    calibration: Split | None = None,
) -> Assessment:
    """Runs every step that needs the model. It writes nothing, so every host can call it.

    Args:
      predict: The model.
      dataset: The policy is fitted on its validation split, and its test split is scored.
      base_policy: An unfitted policy, which holds the costs and the decision rule.
      options: The `evaluation.*` settings.
      ood_split: Out-of-distribution (OOD) images, to evaluate OOD detection.
      calibration: Patients that nothing was fitted on, if `options` request a guarantee.
    """
    splits = {"test": dataset.test, "validation": dataset.validation, "calibration": calibration}
    held_out = {
        name: (predict(split, name), split) for name, split in splits.items() if split is not None
    }
    test, validation = held_out["test"][0], held_out["validation"]
    policy = fit_on_validation(base_policy, *validation, options, held_out.get("calibration"))
    unfitted_policy = base_policy.replace(guarantees=policy.guarantees)
    sections: RunSections = {"validation": compute_validation_metrics(unfitted_policy, *validation)}
    if test.is_sampled:
        sections["uncertainty"] = compute_mean_uncertainty(test)
    if policy.unfamiliar_above is not None:
        sections["unfamiliar_rate"] = _compute_ood_rate(policy, test, dataset.test)
    if options.unfamiliar_images:
        sections["unfamiliar"] = evaluate_corruptions(
            predict, dataset.test, test, policy, options, ood_split
        )
    return Assessment(held_out=held_out, policy=policy, sections=sections, options=options)


def _compute_ood_rate(policy: Policy, prediction: Prediction, split: Split) -> Rate:
    """Returns the OOD flag's rate, which external validation needs and the tables do not hold."""
    is_flagged = compute_flags(get_ood_scores(policy, prediction), policy.unfamiliar_above)
    patients = pd.factorize(pseudonymize_patients(split.ids, split.patients), sort=True)[0]
    return describe_rates({"flag": (is_flagged, np.ones_like(is_flagged))}, patients)["flag"]


def write_assessment(run_path: Path, dataset: Dataset, assessment: Assessment) -> Report:
    """Writes each held-out split's tables into `run_path`, and returns the test split's report."""
    policy, options, splits = assessment.policy, assessment.options, dataset.splits
    for name, (prediction, split) in assessment.held_out.items():
        splits[name] = split
        if name != "test":
            write_tables(*RunDirectory(run_path).get_table_files(name), split, prediction, policy)
    prediction, split = assessment.held_out["test"]
    report = score_split(
        run_path, split, prediction, policy, group_by=options.group_by, unit=options.unit
    )
    report["cohort"] = {name: describe_split(splits[name], dataset.labels) for name in splits}
    report["notes"] += policy.get_miss_cost_notes()
    return {**report, **assessment.sections, "data": dataset.build_summary()}


def describe_split(split: Split, labels: Sequence[str]) -> Cohort:
    """Returns the cohort of `split`, by image. Without patient ids, patients are not counted."""
    metadata = split.metadata.drop(columns=STUDY, errors="ignore").astype("str").fillna("")
    patients = None if (split.patients == split.ids).all() else pd.Series(split.patients)
    return describe_cohort(labels, split.truth, patients, metadata, len(split))


def score_split(
    run_path: Path,
    split: Split,
    prediction: Prediction,
    policy: Policy,
    replicates: int = DEFAULT_REPLICATES,
    group_by: Sequence[str] = (),
    unit: str = IMAGE,
) -> Report:
    """Writes the test tables and the hierarchy into `run_path`, and returns the report."""
    run = RunDirectory(run_path)
    write_json(run.hierarchy_file, policy.hierarchy.to_json())
    write_tables(*run.get_table_files(), split, prediction, policy)
    examples = build_examples(prediction, split, policy, group_by, unit)
    return build_report(evaluate_policy(examples, policy), replicates)
