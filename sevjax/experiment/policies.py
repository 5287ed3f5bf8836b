"""Builds an experiment's unfitted base policy, and loads a stored policy."""

import dataclasses
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sevjax.core.heads import Head
from sevjax.errors import InputError
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.names import parse_name_list
from sevjax.files.storage import read_json, read_versioned_json, wrap_schema_errors
from sevjax.policy.policy import POLICY_KIND, Policy, fit_flag_threshold, validate_policy
from sevjax.policy.rules import CRM, get_finding_node_mask
from sevjax.tables.costs import read_costs
from sevjax.tables.io import parse_numeric_columns, read_table
from sevjax.tables.label_columns import NODE_PREFIX

PolicySource = Policy | str | os.PathLike[str]


def build_base_policy(
    head: Head, miss_cost: float, costs: str = "", grades: str = "", rule: str = CRM
) -> Policy:
    """Returns an unfitted policy for `head`, from the `evaluation.*` settings of the same names.

    Under the kappa loss the labels are ordinal grades, by default in their own order.
    """
    default_order = head.hierarchy.labels if head.name == "kappa" else False
    grade_order = parse_name_list(grades) or default_order
    return Policy(
        hierarchy=head.hierarchy,
        multi_label=head.multi_label,
        costs=read_costs(head.hierarchy, head.multi_label, miss_cost, costs or None, grade_order),
        rule=rule,
        inclusive_parents=head.inclusive_parents,
        reads_node_columns=True,
    )


def attach_costs(head: Head, policy: Policy, include_matrix: bool) -> Head:
    """Returns `head` with the grade order of `policy` and, if requested, its cost matrix."""
    costs = policy.costs
    if costs.grades is not None:
        head = dataclasses.replace(head, grade_order=tuple(np.argsort(costs.grades).tolist()))
    if include_matrix and costs.matrix is not None:
        head = dataclasses.replace(head, cost_matrix=tuple(map(tuple, costs.matrix.tolist())))
    return head


def validate_grade_order(labels: Sequence[str]) -> None:
    """Requires one number in each label, as in `2` or `2_moderate`, in increasing order."""
    matches = [re.findall(r"(?:^-)?\d+(?:\.\d+)?", label) for label in labels]
    numbers = [float(match[0]) for match in matches if len(match) == 1]
    if len(numbers) < len(labels) or not np.all(np.diff(numbers) > 0):
        raise InputError(
            "loss.name is 'kappa', but the class names do not determine their order. List them "
            f"in increasing order: --config.evaluation.grades={','.join(labels[:10])}, reordered."
        )


def load_policy(source: PolicySource) -> Policy:
    """Loads a policy, without executing or unpickling anything.

    Args:
      source: A file that `sevjax calibrate` or `Policy.save` wrote, or a finished run's directory.

    Returns:
      The policy, for `score`, `apply_policy` and `predict`.

    Example:
      >>> sevjax.Policy(sevjax.load_hierarchy("flat", ["Mass"]), multi_label=True).save("p.json")
      >>> sevjax.load_policy("p.json").hierarchy.labels
      ('Mass',)
    """
    if isinstance(source, Policy):
        return source
    path = Path(source).expanduser()
    file = RunDirectory(path).model_file if path.is_dir() else path
    run, content = RunDirectory(file.parent), read_versioned_json(file)
    with wrap_schema_errors(file, "a policy"):
        if content.get("kind") == POLICY_KIND:
            return validate_policy(Policy.from_json(content))
        if "policy" not in (model := run.upgrade_model(content)):
            raise InputError(
                f"{file} holds no policy. Pass the file that `sevjax calibrate` wrote."
            )
        policy = validate_policy(Policy.from_json(model["policy"]))
        return policy if "policy" in content else _refit_referral_threshold(policy, run)


def _refit_referral_threshold(policy: Policy, run: RunDirectory) -> Policy:
    """Completes the migration of a run that predates policies, which needs its validation table.

    Its referral threshold applied to the tree's expected severity over all labels, so it is
    refitted wherever `policy` computes another expected cost.
    """
    has_normal_label = policy.multi_label and not get_finding_node_mask(policy.hierarchy).all()
    if policy.costs.matrix is None and not has_normal_label:
        return policy
    file, _ = run.get_table_files("validation")
    if not file.is_file():
        warnings.warn(
            f"{run} has no {file.name}, which this run needs to fit its referral threshold, so "
            "`refer` is left empty. Copy that file into the directory.",
            stacklevel=2,
        )
        return policy.replace(refer_above=None)
    columns = [NODE_PREFIX + node for node in policy.hierarchy.nodes]
    _, risks = policy.decide(parse_numeric_columns(read_table(file), columns))
    referral_rate = read_json(run.config_file)["evaluation"]["referral_share"]
    return policy.replace(refer_above=fit_flag_threshold(risks, referral_rate))
