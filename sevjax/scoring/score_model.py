"""The implementation of `sevjax.score`."""

from collections.abc import Sequence
from typing import Any

from sevjax.errors import InputError
from sevjax.evaluation import policy_fitting
from sevjax.evaluation.policy_fitting import DecisionOptions, attach_patient_ids, build_policy
from sevjax.experiment.policies import PolicySource, load_policy
from sevjax.metrics.bootstrap import DEFAULT_REPLICATES
from sevjax.metrics.outcomes import evaluate_policy
from sevjax.metrics.report import build_report, strip_probability_metrics
from sevjax.schemas.report import Report
from sevjax.scoring.keywords import validate_keywords
from sevjax.tables.hierarchies import HarmSource, HierarchySource
from sevjax.tables.table import ReadOptions


def score(
    probabilities: Any,
    truth: Any,
    hierarchy: HierarchySource = None,
    *,
    policy: PolicySource | None = None,
    validation: tuple[Any, Any] | None = None,
    miss_cost: float | None = None,
    costs: Any = None,
    grades: Sequence[str] | bool = False,
    harm: HarmSource = None,
    rule: str | None = None,
    parents: str | None = None,
    patients: Any = None,
    group_by: str | Sequence[str] = (),
    unit: str | None = None,
    normal_labels: str | Sequence[str] | None = None,
    bootstrap: int | None = None,
    seed: int = 0,
    **read_options: Any,
) -> Report:
    """Scores a model's predictions under every decision rule, and returns the report.

    Args:
      probabilities: The predictions [N, L]: a NumPy, JAX or torch array, a DataFrame, or a path.
      truth: The labels in the same forms, as 1, 0 and -1 for unknown; or [N] class names, class
        indices or `A|B` strings. Tables are joined by id and column name, arrays by position.
      hierarchy: Anything that `load_hierarchy` accepts. The default is a flat hierarchy.
      policy: A `Policy`, its file or a run directory. It supplies the hierarchy, costs and
        decisions, and the report states whether its guarantees held.
      validation: (probabilities, truth) of other examples. The `tuned` thresholds and the
        recalibration are fitted only on these.
      miss_cost: The cost of a miss relative to a false alarm. The default is 3.
      costs: For single-label data, a cost matrix [true, decided] that replaces the hierarchy.
      grades: For single-label data, the ordinal labels in ascending order, or True if numeric.
      harm: {node: weight of its miss relative to an ordinary miss}. Overrides the hierarchy's.
      rule: The default decision rule, "crm" or "hedged".
      parents: "inclusive" if a label is positive whenever a descendant is, or "separate". By
        default it is inferred for each parent from the probabilities and any validation truth.
      patients: Patient ids [N] in the order of `probabilities`, if no table has a patient column.
      group_by: Columns of either table, such as a site, for subgroup metrics and disparities.
      unit: "study" pools each study's images before deciding. `study_column` names its column.
        The default is the unit of `policy`, or else "image".
      normal_labels: The labels that mean no finding, or "none". The default is those that the
        hierarchy declares, or else those with a usual name, such as `healthy`.
      bootstrap: The number of resamples for 95% intervals. The default is 1,000 with `group_by`,
        else 0.
      seed: The seed of the bootstrap.
      **read_options: `labels`, an array's column names or the columns to score; `task`,
        "multi-label" or "single-label"; `logits=True`; `blank`, "negative" or "unknown";
        `id_column`; `patient_column`; `patient_pattern`, a regular expression that extracts the
        patient from each id; `subset=True` if the truth has extra rows or labels; `rename`, {name
        in the truth: label}; `votes`; `split_ids`; and `trust_nodes=True` to use `node:` columns
        without validating them. The manual describes each.

    Returns:
      The report, as strict JSON. The manual documents its keys.

    Raises:
      InputError: The input is invalid. The message names the table, the location and the fix.

    Example:
      >>> probabilities, truth = np.array([[0.7, 0.1], [0.3, 0.1]]), np.array([[1, 0], [0, 0]])
      >>> sevjax.score(probabilities, truth, labels=["Mass", "Nodule"])["rules"]["crm"]["severity"]
      0.125
    """
    validate_keywords(score, read_options, ReadOptions)
    options = ReadOptions(group_by=group_by, unit=unit, normal_labels=normal_labels, **read_options)
    decision_options = DecisionOptions(
        miss_cost=miss_cost, costs=costs, grades=grades, harm=harm, rule=rule, parents=parents
    )
    if bootstrap is None:
        bootstrap = DEFAULT_REPLICATES if group_by else 0
    if policy is None:
        examples = policy_fitting.read_tables(probabilities, truth, hierarchy, options)
        examples = attach_patient_ids(examples, patients)
        fit_examples = policy_fitting.read_validation_examples(
            validation, examples, hierarchy, options
        )
        examples, policy = build_policy(examples, hierarchy, decision_options, fit_examples)
    else:
        if conflicts := decision_options.specified_fields + (["validation"] if validation else []):
            raise InputError(f"`policy` (--policy) and `{conflicts[0]}` are mutually exclusive.")
        policy = load_policy(policy)
        examples = policy_fitting.read_examples_for_policy(
            probabilities, truth, hierarchy, options, policy
        )
        examples = attach_patient_ids(examples, patients)
    report = build_report(evaluate_policy(examples, policy), bootstrap, seed)
    return strip_probability_metrics(report) if examples.has_hard_predictions else report
