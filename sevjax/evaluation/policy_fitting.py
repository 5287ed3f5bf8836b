"""Reads a user's tables or a finished run's, and builds or calibrates a policy on them."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sevjax.core.marginals import find_inclusive_parents
from sevjax.core.severity import DEFAULT_MISS_COST
from sevjax.errors import InputError, validate_choice
from sevjax.evaluation.duplicate_predictions import find_duplicate_rows
from sevjax.experiment.policies import load_policy
from sevjax.experiment.run_directory import RunDirectory
from sevjax.experiment.run_tables import read_run_examples
from sevjax.files.names import IMAGE, parse_named_values
from sevjax.metrics.guarantee_checks import hash_examples
from sevjax.policy.guarantees import DEFAULT_CONFIDENCE, RequestedBounds, validate_normal_class
from sevjax.policy.policy import Policy, fit_flag_threshold, fit_policy
from sevjax.policy.recalibration import is_miscalibrated
from sevjax.policy.risk_control import fit_guarantees
from sevjax.policy.rules import CRM
from sevjax.prediction.table import adapt_read_options, get_source_name, validate_policy_inputs
from sevjax.schemas.examples import MULTI_LABEL, SINGLE_LABEL, Examples, get_patient_indices
from sevjax.schemas.report import DEFAULT_REFERRAL_RATE
from sevjax.tables.costs import add_absent_grades, complete_grade_scale, read_costs
from sevjax.tables.examples import read_examples
from sevjax.tables.hierarchies import (
    HarmSource,
    HierarchySource,
    load_hierarchy,
    override_harms,
    override_normal_labels,
)
from sevjax.tables.labeled_table import compute_patient_keys, normalize_patient_ids
from sevjax.tables.table import ReadOptions, to_numpy

PARENT_CONVENTIONS = ("inclusive", "separate")

_NO_PATIENTS_NOTE = (
    "The tables name no patients, so each example was treated as a separate patient. If patients "
    "have several, the guarantee is weaker than stated: add a column `patient`, or pass "
    "--patient-pattern."
)
_TEST_SPLIT_NOTE = (
    "This run has no calibration split, and its validation patients selected its epoch and "
    "recalibration. So the bound was fitted on its test patients, who can no longer check it. "
    "Request the bound at training time to keep them separate."
)
_MAX_PARENT_INFERENCE_PATIENTS = 50
# The read options that do not describe the layout of a table.
_RUN_READ_OPTIONS = "normal_labels", "unit"


@dataclasses.dataclass(frozen=True)
class DecisionOptions:
    """The costs and the decision rule that a user requests. `sevjax.score` documents the fields."""

    miss_cost: float | None = None
    costs: Any = None
    grades: Sequence[str] | bool = False
    harm: HarmSource = None
    rule: str | None = None
    parents: str | None = None

    def __post_init__(self) -> None:
        validate_choice("parents", self.parents or "inclusive", PARENT_CONVENTIONS)

    @property
    def specified_fields(self) -> list[str]:
        """The names of the fields that the user set."""
        return [name for name, item in vars(self).items() if item is not None and item is not False]


def read_tables(
    predictions: Any,
    truth: Any,
    hierarchy: HierarchySource,
    options: ReadOptions,
    prefix: str = "the",
) -> Examples:
    """Calls `read_examples`, passing the tree of the `node:` columns if they are a run's own."""
    run = RunDirectory.find_containing(predictions)
    if run and Path(predictions).expanduser() in run.table_files:
        options = dataclasses.replace(options, node_tree=load_policy(run.path).hierarchy)
    return read_examples(predictions, truth, hierarchy, options, prefix)


def read_examples_for_policy(
    predictions: Any, truth: Any, hierarchy: HierarchySource, options: ReadOptions, policy: Policy
) -> Examples:
    """Reads examples with the labels and tree of `policy`. Any `hierarchy` must be that tree."""
    tree = policy.hierarchy
    if hierarchy is not None and set(load_hierarchy(hierarchy, tree.labels).edges) != {*tree.edges}:
        raise InputError("The policy was made for another tree. Omit `hierarchy` (--hierarchy).")
    examples = read_tables(predictions, truth, tree, adapt_read_options(policy, options))
    validate_policy_inputs(examples, policy, get_source_name(predictions, "The predictions"))
    return examples


def build_policy(
    examples: Examples,
    hierarchy: HierarchySource,
    options: DecisionOptions,
    held_out: Examples | None,
    evidence: np.ndarray | None = None,
) -> tuple[Examples, Policy]:
    """Returns `examples` with the harms of `options` in their tree, and a policy for them.

    Args:
      examples: The examples to decide on.
      hierarchy: If it is a run's `hierarchy.json`, costs that `options` omit are the run's.
      options: The costs and the decision rule.
      held_out: The only examples that the policy is fitted on.
      evidence: Without `held_out`, the [M, L] probabilities from which to infer whether parent
        labels include their children. By default, those of all `examples`.
    """
    examples = add_absent_grades(examples, options.grades)
    tree, multi_label = override_harms(examples.hierarchy, options.harm), examples.multi_label
    examples = dataclasses.replace(examples, hierarchy=tree)
    # A run's tables are rescored under the run's cost model, unless a miss cost is requested.
    run_policy = _load_hierarchy_run_policy(hierarchy)
    inherits_symmetry = run_policy and options.miss_cost is None and not run_policy.asymmetric_costs
    has_miss_cost = options.miss_cost not in (None, 1, DEFAULT_MISS_COST)
    if run_policy:
        options = _inherit_run_costs(options, run_policy, multi_label)
    miss_cost = DEFAULT_MISS_COST if options.miss_cost is None else options.miss_cost
    may_lack_grades = examples.has_hard_predictions and options.grades is True
    grades = complete_grade_scale(tree.labels) if may_lack_grades else options.grades
    policy = Policy(
        hierarchy=tree,
        multi_label=multi_label,
        costs=read_costs(tree, multi_label, miss_cost, options.costs, grades),
        rule=options.rule or CRM,
        reads_node_columns=bool(examples.node_marginals),
        asymmetric_costs=not inherits_symmetry,
        unit=examples.unit,
    )
    if has_miss_cost and policy.costs.matrix is None and not tree.harms:
        validate_normal_class(tree, multi_label, "`miss_cost` (--miss-cost)")
    examples.notes.extend(policy.get_miss_cost_notes())
    if held_out is None:
        evidence = examples.probabilities if evidence is None else evidence
        return examples, _set_inclusive_parents(policy, options, examples.notes, [evidence])

    if held_out.has_inferred_patients:  # The format of the ids must not change a decision.
        held_out = dataclasses.replace(held_out, patient_ids=None)
    probabilities, truth = held_out.probabilities, held_out.truth
    if policy.reads_node_columns and not _are_node_columns_calibrated(policy, held_out):
        policy = policy.replace(reads_node_columns=False)
        examples.notes.append(
            "The node columns are miscalibrated for these patients, so the node marginals are "
            "fitted from the labels' probabilities."
        )
    policy = _set_inclusive_parents(policy, options, examples.notes, [probabilities, truth])
    marginals = None if policy.reads_node_columns else policy.compute_raw_marginals(probabilities)
    patients = get_patient_indices(held_out)
    return examples, fit_policy(policy, probabilities, truth, patients, marginals)


def _are_node_columns_calibrated(policy: Policy, held_out: Examples) -> bool:
    """Tests the `node:` columns of `held_out` or, if it has none, its probabilities."""
    policy = policy.replace(reads_node_columns=bool(held_out.node_marginals))
    marginals = policy.compute_marginals(held_out.probabilities, held_out.node_marginals)
    arrays = marginals, held_out.truth, get_patient_indices(held_out)
    return not is_miscalibrated(*arrays, policy.hierarchy, policy.multi_label)


def _load_hierarchy_run_policy(hierarchy: Any) -> Policy | None:
    """Returns the policy of the run whose `hierarchy.json` is `hierarchy`, if there is one."""
    run = RunDirectory.find_containing(hierarchy)
    if run is None or Path(hierarchy).expanduser() != run.hierarchy_file:
        return None
    return load_policy(run.path)


def _inherit_run_costs(
    options: DecisionOptions, policy: Policy, multi_label: bool
) -> DecisionOptions:
    costs, labels = policy.costs, policy.hierarchy.labels
    inherited: dict[str, Any] = {"miss_cost": costs.miss_cost, "rule": policy.rule}
    if not multi_label and not {"costs", "grades"} & set(options.specified_fields):
        if costs.matrix is not None:
            inherited["costs"] = pd.DataFrame(costs.matrix, labels, labels)
        if costs.grades is not None:
            inherited["grades"] = [labels[index] for index in np.argsort(costs.grades)]
    missing = {name: inherited[name] for name in inherited if name not in options.specified_fields}
    return dataclasses.replace(options, **missing)


def _set_inclusive_parents(
    policy: Policy, options: DecisionOptions, notes: list[str], evidence: Sequence[np.ndarray]
) -> Policy:
    """Treats a parent label as including its children if every [N, L] array of `evidence` does."""
    parents = tuple(policy.hierarchy.parent_labels)
    if not parents or not policy.multi_label or policy.reads_node_columns:
        return policy
    if options.parents:
        return policy.replace(inclusive_parents=parents if options.parents == "inclusive" else ())
    for values in evidence:
        inclusive = find_inclusive_parents(values, policy.hierarchy)
        parents = tuple(label for label in parents if label in inclusive)
    if parents:
        notes.append(
            f"{', '.join(parents[:10])}: seldom less probable than a label under it, so taken to "
            "include those labels. --parents says otherwise."
        )
    return policy.replace(inclusive_parents=parents)


def read_validation_examples(
    tables: tuple[Any, Any] | None,
    examples: Examples,
    hierarchy: HierarchySource,
    options: ReadOptions,
    require_disjoint: bool = False,
) -> Examples | None:
    """Reads `tables` with the labels of `examples`. `require_disjoint` rejects shared patients."""
    if tables is None:
        return None
    options = dataclasses.replace(copy_label_options(examples, options), group_by=())
    held_out = read_tables(*tables, hierarchy, options, "the validation")
    source = get_source_name(tables[0], "The validation predictions")
    _check_validation_leakage(examples, held_out, source, require_disjoint)
    return held_out


def _check_validation_leakage(
    test: Examples, validation: Examples, source: str, require_disjoint: bool
) -> None:
    if len(shared := find_duplicate_rows(test, validation)):
        raise InputError(
            f"{source}: {len(shared):,} examples, such as {validation.ids.iloc[shared[0]]!r}, are "
            "also among those scored. Fitting on them would bias the metrics; remove them."
        )
    if test.patient_ids is None or validation.patient_ids is None:
        return
    test_keys = set(compute_patient_keys(test.patient_ids)) - {""}
    shared_count = len(test_keys.intersection(compute_patient_keys(validation.patient_ids)))
    if shared_count and require_disjoint:
        raise InputError(
            f"{source}: {shared_count:,} patients are also among those that the bound is fitted "
            "on, which would invalidate it. Split by patient."
        )
    if shared_count:
        test.notes.append(
            f"{shared_count:,} patients are in the validation tables too, which biases `tuned` and "
            "the recalibration optimistically. Split by patient."
        )


def copy_label_options(examples: Examples, options: ReadOptions) -> ReadOptions:
    """Returns `options` with `labels` and `task` set from `examples`."""
    task = MULTI_LABEL if examples.multi_label else SINGLE_LABEL
    return dataclasses.replace(options, labels=examples.hierarchy.labels, task=task)


def attach_patient_ids(examples: Examples, patients: Any) -> Examples:
    """Returns `examples` with the ids `patients`, one per example or per image of a study."""
    if patients is None:
        return examples
    ids = to_numpy(patients)
    if (studies := examples.study_indices) is not None and ids.shape == studies.shape:
        study_groups = normalize_patient_ids(pd.Series(ids)).groupby(studies)
        if study_groups.nunique().max() > 1:
            raise InputError("Several `patients` share a study id. Use a column 'patient'.")
        ids = study_groups.first().to_numpy()
    if ids.shape != (len(examples),):
        raise InputError(f"`patients` has shape {ids.shape}, for {len(examples)} examples.")
    patient_ids = normalize_patient_ids(pd.Series(ids))
    return dataclasses.replace(examples, patient_ids=patient_ids, has_inferred_patients=False)


class CalibrationResult(NamedTuple):
    """A policy, the examples that it was fitted on, and their [N, V] marginals under it."""

    policy: Policy
    examples: Examples
    marginals: np.ndarray


def calibrate_with_examples(
    predictions: Any,
    truth: Any,
    hierarchy: HierarchySource,
    *,
    max_missed: float | None = None,
    min_recall: Mapping[str, float] | str = "",
    rule_out: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    referral_share: float = DEFAULT_REFERRAL_RATE,
    validation: tuple[Any, Any] | None = None,
    patients: Any = None,
    **options: Any,
) -> CalibrationResult:
    """Implements `sevjax.calibrate`, which documents the arguments."""
    recalls = parse_named_values(min_recall) if isinstance(min_recall, str) else min_recall
    requested = RequestedBounds(
        max_missed=max_missed, min_recall=recalls, rule_out=rule_out, confidence=confidence
    )
    decision_keys = [name for name in vars(DecisionOptions()) if name in options]
    decision_options = DecisionOptions(**{name: options.pop(name) for name in decision_keys})
    read_options = ReadOptions(**options)
    if not 0 < referral_share < 1:
        raise InputError(
            f"`referral_share` (--referral-share) is {referral_share:g}; pass one between 0 and 1."
        )
    if isinstance(predictions, str | os.PathLike) and Path(predictions).expanduser().is_dir():
        if not (truth is None and hierarchy is None and validation is None and patients is None):
            raise InputError(f"{predictions} has its own tables and tree. Pass no other input.")
        defaults = vars(ReadOptions()) | {
            name: vars(read_options)[name] for name in _RUN_READ_OPTIONS
        }
        if changed := [name for name in defaults if vars(read_options)[name] != defaults[name]]:
            raise InputError(f"{predictions} is a run with a fixed layout. Omit `{changed[0]}`.")
        run = RunDirectory(Path(predictions).expanduser())
        examples, policy = _prepare_from_run(run, decision_options, read_options, requested)
        is_reserved = np.zeros(len(examples), bool)
    elif truth is None:
        raise InputError("Pass `truth` (--truth) with the predictions, or a run directory alone.")
    else:
        examples = read_tables(predictions, truth, hierarchy, read_options)
        examples = attach_patient_ids(examples, patients)
        if examples.has_hard_predictions:
            raise InputError(
                f"{get_source_name(predictions, 'The table of predictions')} holds decisions (hard "
                "predictions), which cannot be calibrated. Pass each label's probability."
            )
        held_out = read_validation_examples(
            validation, examples, hierarchy, read_options, bool(requested)
        )
        if held_out is None and not requested:
            held_out = examples
        is_reserved = _reserve_patients(examples, decision_options, held_out)
        evidence = examples.probabilities[is_reserved]
        examples, policy = build_policy(examples, hierarchy, decision_options, held_out, evidence)

    policy = policy.replace(other_scores=examples.extra_score_keys, scores=examples.score_profile)
    marginals = policy.compute_marginals(examples.probabilities, examples.node_marginals)
    if requested:
        if examples.patient_ids is None and not read_options.patient_column:
            _validate_independent_examples(examples)
        validate_normal_class(policy.hierarchy, policy.multi_label, "A guarantee")
        bounds = requested.resolve_bounds(policy.hierarchy, policy.multi_label)
        arrays = marginals, examples.truth, get_patient_indices(examples)
        remaining = (array[~is_reserved] for array in arrays)
        policy = fit_guarantees(policy, bounds, requested.confidence, *remaining)
        policy = policy.replace(calibrated_on=hash_examples(examples))
    # The referral threshold changes no decision, so it may share its patients with a bound.
    _, risks = policy.decide(marginals)
    policy = policy.replace(refer_above=fit_flag_threshold(risks, referral_share))
    return CalibrationResult(policy=policy, examples=examples, marginals=marginals)


def _reserve_patients(
    examples: Examples, options: DecisionOptions, held_out: Examples | None
) -> np.ndarray:
    """Returns the mask [N] of examples that infer the parent convention, and so fit no bound."""
    has_parents = examples.multi_label and examples.hierarchy.parent_labels
    if held_out is not None or options.parents or examples.node_marginals or not has_parents:
        return np.zeros(len(examples), bool)
    patients = get_patient_indices(examples)
    count = min(_MAX_PARENT_INFERENCE_PATIENTS, (patients.max() + 1) // 10)
    examples.notes.append(
        f"{count} patients were set aside to infer whether a label includes those under it. "
        "Pass --parents to specify this instead."
    )
    return np.isin(patients, np.random.default_rng(0).permutation(patients.max() + 1)[:count])


def _validate_independent_examples(examples: Examples) -> None:
    """Rejects examples without patient ids if several may belong to one patient."""
    if examples.patient_column_error:
        raise InputError(examples.patient_column_error)
    examples.notes.append(_NO_PATIENTS_NOTE)


def _prepare_from_run(
    run: RunDirectory,
    options: DecisionOptions,
    read_options: ReadOptions,
    requested: RequestedBounds,
) -> tuple[Examples, Policy]:
    """Returns the split to calibrate on, and the run's policy with the costs of `options`."""
    run_policy, split_name = load_policy(run.path), "validation"
    if requested:  # A bound needs patients that nothing was fitted on.
        split_name = "calibration" if run.get_table_files("calibration")[1].is_file() else "test"
    tree = run_policy.hierarchy
    if not run_policy.asymmetric_costs:  # An earlier release stored it, which knew fewer names.
        tree = tree.replace_normal_labels(None)
    tree = override_normal_labels(tree, read_options.normal_labels)
    unit = read_options.unit or run_policy.unit or IMAGE
    examples = read_run_examples(run, run_policy.replace(hierarchy=tree), split_name, unit)
    examples, base = build_policy(examples, run.hierarchy_file, options, None)
    if split_name == "test":
        examples.notes.append(_TEST_SPLIT_NOTE)
    return examples, run_policy.replace(
        hierarchy=base.hierarchy,
        costs=base.costs,
        rule=base.rule,
        guarantees=(),
        calibrated_on=(),
        asymmetric_costs=base.asymmetric_costs,
        unit=unit,
    )
