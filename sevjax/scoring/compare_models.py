"""The implementation of `sevjax.compare`."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sevjax.errors import InputError
from sevjax.evaluation import policy_fitting
from sevjax.evaluation.policy_fitting import DecisionOptions, attach_patient_ids, build_policy
from sevjax.experiment.checksums import read_run_signature
from sevjax.experiment.policies import load_policy
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.names import normalize_label
from sevjax.files.storage import read_json
from sevjax.metrics import comparability
from sevjax.metrics.bootstrap import DEFAULT_REPLICATES
from sevjax.metrics.comparison import build_comparison
from sevjax.metrics.outcomes import evaluate_policy
from sevjax.metrics.report import strip_comparison_metrics
from sevjax.policy.policy import Policy
from sevjax.prediction.table import adapt_read_options
from sevjax.schemas.comparison import Comparison
from sevjax.schemas.examples import Examples
from sevjax.scoring.keywords import validate_keywords
from sevjax.tables.examples import read_examples
from sevjax.tables.hierarchies import HarmSource, HierarchySource
from sevjax.tables.table import ReadOptions

# The number of pairs is quadratic in the number of models.
MAX_MODELS = 50


def compare(
    first: Any,
    second: Any = None,
    truth: Any = None,
    hierarchy: HierarchySource = None,
    *,
    validation: Sequence[Any] | None = None,
    miss_cost: float | None = None,
    costs: Any = None,
    grades: Sequence[str] | bool = False,
    harm: HarmSource = None,
    rule: str | None = None,
    parents: str | None = None,
    patients: Any = None,
    bootstrap: int = DEFAULT_REPLICATES,
    seed: int = 0,
    **read_options: Any,
) -> Comparison:
    """Compares models on the same examples, with paired, Bonferroni-corrected intervals.

    Call it as `compare(models, truth, hierarchy)` or `compare(first, second, truth, hierarchy)`. A
    model is a run directory, or predictions in any form that `score` accepts. Runs supply the
    truth, the hierarchy and the costs, and each run decides with its own policy.

    Args:
      first: A list of models, a dict of models by name, or the first of two models.
      second: The second of two models.
      truth: As for `score`. The default is the runs' truth.
      hierarchy: As for `score`, if no model is a run.
      validation: The validation predictions of each model that is not a run, then their truth.
      miss_cost: As for `score`, as are the remaining options.

    Returns:
      Strict JSON. "models" holds each model's metrics. In "pairs", each metric is {first, second,
      difference, interval}, where difference = second − first. With two models, the pair's metrics
      are repeated at the top level.

    Raises:
      InputError: The models were not tested on the same examples with the same costs.

    Example:
      >>> truth = np.array([[1, 0], [0, 1], [0, 0], [1, 1]])
      >>> models = {"sharp": 0.1 + 0.8 * truth, "blind": 0.1 + 0 * truth, "wrong": 1 - truth}
      >>> pairs = sevjax.compare(models, truth, bootstrap=20)["pairs"]
      >>> [(row["first"], row["second"], row["auroc"]["macro"]["difference"]) for row in pairs]
      [('sharp', 'blind', -0.5), ('sharp', 'wrong', -1.0), ('blind', 'wrong', -0.5)]
    """
    validate_keywords(compare, read_options, ReadOptions)
    sources, truth, hierarchy = _resolve_arguments(first, second, truth, hierarchy)
    models = _name_models(sources)
    options = ReadOptions(**read_options)
    decision_options = DecisionOptions(
        miss_cost=miss_cost, costs=costs, grades=grades, harm=harm, rule=rule, parents=parents
    )
    runs = {name: Path(path).expanduser() for name, path in models.items() if _is_directory(path)}
    tables = [name for name in models if name not in runs]
    if validation and len(validation) != len(tables) + 1:
        raise InputError(
            f"`validation` has {len(validation) - 1} prediction tables for {len(tables)} models "
            "that are not runs. Pass one for each, in the same order, followed by their truth."
        )
    _validate_comparable(runs)
    policies = {name: load_policy(directory) for name, directory in runs.items()}
    examples: dict[str, Examples] = {}
    if runs:
        _validate_no_cost_options(hierarchy, decision_options, has_tables=bool(tables))
        run = RunDirectory(next(iter(runs.values())))
        for policy in policies.values():
            options = dataclasses.replace(options, unit=policy.resolve_unit(options.unit))
        # Read options that describe the user's tables do not apply to a run's tables.
        run_options = dataclasses.replace(options, logits=False)
        if truth is None:
            truth = run.truth_file
            run_options = ReadOptions(
                patient_column=options.patient_column, group_by=options.group_by, unit=options.unit
            )
        for name, directory in runs.items():
            examples[name] = _read_run(directory, truth, policies[name], run_options)
        hierarchy, run_policy = run.hierarchy_file, next(iter(policies.values()))
        # Other tables use the runs' labels, but their `node:` columns are not from the runs' tree.
        options = dataclasses.replace(
            adapt_read_options(run_policy, options),
            node_tree=None,
            normal_labels=run_policy.normal_labels,
        )
    elif truth is None:
        raise InputError("`truth` (--truth) is required unless a model is a run directory.")

    examples |= _read_tables({name: models[name] for name in tables}, truth, hierarchy, options)
    examples = _align_patients({name: examples[name] for name in models}, patients)
    for index, name in enumerate(tables):
        pair = (validation[index], validation[-1]) if validation else None
        fit_examples = policy_fitting.read_validation_examples(
            pair, examples[name], hierarchy, options
        )
        examples[name], policies[name] = build_policy(
            examples[name], hierarchy, decision_options, fit_examples
        )
    evaluations = {name: evaluate_policy(examples[name], policies[name]) for name in models}
    comparison = build_comparison(evaluations, bootstrap, seed)
    names = [name for name in models if examples[name].has_hard_predictions]
    return strip_comparison_metrics(comparison, names) if names else comparison


def _resolve_arguments(first: Any, second: Any, truth: Any, hierarchy: Any) -> tuple[Any, Any, Any]:
    """Returns the models, the truth and the hierarchy under either calling convention."""
    if second is None and isinstance(first, list | tuple | Mapping):
        return first, truth, hierarchy
    # With no third argument, the second can only be the truth.
    is_list = isinstance(first, list | tuple | Mapping) and truth is None
    if is_list or (_contains_models(first) and hierarchy is None):
        return first, second, hierarchy if truth is None else truth
    if second is None or _is_directory(truth):
        raise InputError("Pass two or more models in a list: compare([a, b, c], truth).")
    return [first, second], truth, hierarchy


def _contains_models(value: Any) -> bool:
    """Distinguishes a collection of models from one model's rows, columns or class names."""
    items = list(value.values()) if isinstance(value, Mapping) else value
    return isinstance(items, list | tuple) and any(
        Path(item).expanduser().exists() if _is_path(item) else np.ndim(item) == 2
        for item in items[:2]
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_directory(value: Any) -> bool:
    return _is_path(value) and Path(value).expanduser().is_dir()


def _name_models(models: Any) -> dict[str, Any]:
    """Returns the models by name. A file's name is the shortest unique suffix of its path."""
    if not 2 <= len(models) <= MAX_MODELS:
        raise InputError(f"`compare` takes 2 to {MAX_MODELS} models; got {len(models)}.")
    if isinstance(models, Mapping):
        return {str(name): model for name, model in models.items()}
    paths = [
        Path(os.path.normpath(Path(model).absolute())).parts if _is_path(model) else ()
        for model in models
    ]
    named = {}
    for number, (parts, model) in enumerate(zip(paths, models, strict=True), 1):
        others = [path for path in paths if path != parts]
        depth = 1
        while any(path[-depth:] == parts[-depth:] for path in others):
            depth += 1
        name = "/".join(parts[-depth:]) or f"model {number}"
        named[f"{name} ({number})" if name in named else name] = model
    return named


def _validate_comparable(runs: Mapping[str, Path]) -> None:
    signatures = {directory: read_run_signature(directory) for directory in runs.values()}
    for first, second in itertools.combinations(signatures, 2):
        if difference := comparability.find_incompatibility(signatures[first], signatures[second]):
            raise InputError(
                f"{first} and {second} differ in their {difference}, so they are not comparable. "
                "Compare runs that were tested on the same split with the same costs."
            )


def _validate_no_cost_options(
    hierarchy: HierarchySource, decision_options: DecisionOptions, has_tables: bool
) -> None:
    permitted = ("rule", "parents") if has_tables else ()
    conflicts = [name for name in decision_options.specified_fields if name not in permitted]
    if conflicts or hierarchy is not None:
        raise InputError(
            f"A run uses its own hierarchy and costs, so omit `{[*conflicts, 'hierarchy'][0]}`, or "
            "pass each run's predictions.csv instead of its directory."
        )


def _read_run(directory: Path, truth: Any, policy: Policy, options: ReadOptions) -> Examples:
    run, options = RunDirectory(directory), adapt_read_options(policy, options)
    examples = read_examples(run.predictions_file, truth, policy.hierarchy, options)
    if notice := read_json(run.report_file).get("data", {}).get("notice"):
        examples.notes.append(notice)
    return examples


def _read_tables(
    tables: Mapping[str, Any], truth: Any, hierarchy: HierarchySource, options: ReadOptions
) -> dict[str, Examples]:
    """Reads `tables` with the label names and order of the first one that has probabilities."""

    def read_model(name: str, options: ReadOptions) -> Examples:
        return policy_fitting.read_tables(tables[name], truth, hierarchy, options, f"{name}'s")

    examples = {name: read_model(name, options) for name in tables}
    if not examples:
        return examples
    # Hard labels contain only the classes that occur, so the fallback is the longest label list.
    fallback_name = max(examples, key=lambda name: len(examples[name].hierarchy.labels))
    probabilistic = (name for name in examples if not examples[name].has_hard_predictions)
    first_name = next(probabilistic, fallback_name)
    first, first_labels = examples[first_name], examples[first_name].hierarchy.labels
    for name, other in examples.items():
        if other.hierarchy.labels == first_labels and other.multi_label == first.multi_label:
            continue
        if not other.has_hard_predictions:
            labels = (map(normalize_label, item.hierarchy.labels) for item in (first, other))
            _validate_same_values(f"{first_name} and {name}", "label", *labels)
        examples[name] = read_model(name, policy_fitting.copy_label_options(first, options))
    return examples


def _align_patients(examples: Mapping[str, Examples], patients: Any) -> dict[str, Examples]:
    """Validates that all ids match, and attaches the same patients so that resamples are paired."""
    (first_name, first), *others = examples.items()
    for name, other in others:
        _validate_same_values(f"{first_name} and {name}", "id", first.ids, other.ids)
    for source in attach_patient_ids(first, patients), *examples.values():
        if source.patient_ids is not None:
            by_id = source.patient_ids.set_axis(source.ids)
            return {
                name: attach_patient_ids(item, by_id[item.ids]) for name, item in examples.items()
            }
    return dict(examples)


def _validate_same_values(names: str, kind: str, first: Any, second: Any) -> None:
    if differing := set(first) ^ set(second):
        raise InputError(
            f"{names} must have the same {kind}s, but only one of them has {min(differing)!r} "
            f"({len(differing):,} differ)."
        )
