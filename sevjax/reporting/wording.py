"""Display names, task predicates, headline metrics, and sentences on guarantees and shift."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sevjax.files.names import STUDY, is_finding
from sevjax.reporting.formatting import get_estimate, get_rule_metrics
from sevjax.schemas import report as schema
from sevjax.schemas.report import CheckedBound, GuaranteeCheck, Node, Report, ShiftTest

RULE_NAMES = {
    "crm": "minimum expected severity",
    "hedged": "hedged",
    "policy": "risk-controlled",
    "given": "as given",
    "argmax": "most probable class",
    "threshold": "threshold 0.5",
    "flat_threshold": "cost-based threshold",
    "tuned": "per-label thresholds",
    "above_mean": "above mean",
    "paper_crm": "Srivastava & Mishra",
}
RULE_DESCRIPTIONS = {
    "crm": "the decision with the lowest expected severity",
    "hedged": "the lowest-cost decision, which may stop at an internal node",
    "policy": "the decision that satisfies the guarantees",
    "given": "the decisions in the input",
    "argmax": "the most probable label",
    "threshold": "every label above 50%",
    "flat_threshold": "one threshold derived from the miss cost",
    "tuned": "one threshold per label, fitted on validation data",
    "above_mean": "every label above the example's mean probability",
    "paper_crm": "Srivastava & Mishra's rule, included for comparison",
}
RANKING_NAMES = {
    "expected_severity": "expected severity",
    "entropy": "entropy",
    "epistemic": "epistemic uncertainty",
    "random": "random",
}

_MAX_LISTED_FINDINGS = 20
GUARANTEE_SCOPE = (
    "The guarantee holds only for patients like those it was calibrated on, and for the same "
    "model. Check it on new data with `sevjax score --policy`."
)
RECALIBRATION_DESCRIPTIONS = {
    schema.NONE: "The probabilities are used unchanged: no recalibration was clearly better.",
    schema.SHARED: "The probabilities are recalibrated by one curve for all labels.",
    schema.PER_NODE: "The probabilities are recalibrated by one curve per label and internal node.",
    schema.TEMPERATURE: "The probabilities are recalibrated by temperature scaling.",
    schema.TEMPERATURE_BIAS: "The probabilities are recalibrated by temperature scaling, with one "
    "intercept per class.",
}


class Tile(NamedTuple):
    """A formatted headline metric. `interval` is empty if it has no confidence interval."""

    value: str
    caption: str
    interval: str


class Statement(NamedTuple):
    """One bullet of a page's overview: a bold headline and its supporting detail."""

    headline: str
    detail: str


def is_multi_label(report: Mapping[str, Any]) -> bool:
    return report["task"] == "multi-label"


def is_binary(report: Mapping[str, Any]) -> bool:
    """Returns whether the task has two exclusive classes, or one label that is on or off."""
    return len(report["labels"]) == (1 if is_multi_label(report) else 2)


def is_unweighted_binary(report: Mapping[str, Any]) -> bool:
    """Returns whether the task has two classes, and neither a cost matrix nor harms."""
    is_weighted = is_multi_label(report) or report["costs"] == "matrix" or report.get("harms")
    return is_binary(report) and not is_weighted


def select_metrics(report: Mapping[str, Any], titles: Mapping[str, str]) -> dict[str, str]:
    """Returns the `titles` of the rule metrics that `report` has and that suit its task."""
    # With at most five classes, the top five are all of them, whatever the model predicts.
    excluded = {"distance_at"} if len(report["labels"]) <= 5 else set()
    if is_binary(report):
        excluded |= {"soe", "labels_per_example"}
        if is_multi_label(report):
            excluded.add("macro_f1")  # It equals micro F1.
    if is_unweighted_binary(report):
        excluded.add("mistake_severity")
    available = get_rule_metrics(report).keys() - excluded
    return {key: title for key, title in titles.items() if key in available}


def get_unit(report: Mapping[str, Any]) -> str:
    """Returns the noun for one scored row. A report's "image" unit also covers other inputs."""
    return STUDY if report.get("unit") == STUDY else "example"


def get_units(report: Mapping[str, Any]) -> str:
    return "studies" if report.get("unit") == STUDY else "examples"


def list_findings(report: Report) -> list[str]:
    """Returns the labels other than normal ones such as `No Finding`, or all if none remains."""
    labels = report["labels"]
    normal_labels = set(report.get("normal_labels", itertools.filterfalse(is_finding, labels)))
    return [label for label in labels if label not in normal_labels] or labels


def describe_normal_labels(labels: Sequence[str]) -> str:
    subject = join_names(labels) if labels else "no label"
    return f"Taken to mean no finding: {subject} (--normal-labels)."


def describe_coverage(findings: Sequence[str]) -> str:
    return (
        f"The guarantee covers only {join_names(findings, _MAX_LISTED_FINDINGS)}. An example whose "
        "findings are all outside this list counts as normal."
    )


def describe_positives(report: Report) -> str:
    """Returns the noun for what recall counts: any label in an older report without "clinical"."""
    counts_findings = "clinical" in report or list_findings(report) == report["labels"]
    return "findings" if counts_findings else "positive labels"


def has_finding_recall(report: Report) -> bool:
    """Returns whether a subgroup's "recall" is over findings. Otherwise it is the accuracy."""
    return is_multi_label(report) or "findings" in report


def get_headline_keys(report: Report, metric: str) -> tuple[str, ...]:
    """Returns the keys of the overview's `metric`, which a `No Finding` column cannot change."""
    if is_multi_label(report) and metric in report.get("findings", {}):
        return "findings", metric
    return ("auroc", "macro") if metric == "auroc" else ("rules", report["default_rule"], metric)


def count_scored(report: Report) -> int:
    return report["examples"] - report["unknown"]["examples"]


def format_condition(key: str) -> str:
    """Returns the display name of a corruption or OOD set in a report's "unfamiliar" section."""
    names = {"upside_down": "upside down", "foreign": "OOD dataset"}
    return names.get(key, key.replace("noise_", "noise σ = "))


def join_names(names: Sequence[str], max_count: int = 8) -> str:
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1:,} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def build_tile(value: float, interval: Sequence[float] | None, spec: str, caption: str) -> Tile:
    bounds = " to ".join(f"{bound:{spec}}" for bound in interval or ())
    return Tile(value=f"{value:{spec}}", caption=caption, interval=bounds)


def build_tiles(report: Report) -> list[Tile]:
    rates = {"accuracy": "of decisions are right"}
    if is_multi_label(report):
        rates = {"recall": "of findings are found", "precision": "of its findings are real"}
    captions = rates | {"severity": "severity (0 is perfect)", "auroc": "AUROC (0.5 is chance)"}
    tiles = []
    for metric, caption in captions.items():
        value, interval = get_estimate(report, *get_headline_keys(report, metric))
        if value is not None:
            tiles.append(build_tile(value, interval, ".1%" if metric in rates else ".3f", caption))
    return tiles


def select_nodes(report: Report, labels: Collection[str]) -> list[tuple[str, Node]]:
    """Returns the leaves of `labels` and their ancestors, each with its label or node name."""
    nodes, ancestors, selected = report["nodes"], set[str | None](), []
    # The labels' leaves come first, and every node precedes its parent.
    names = [*report["labels"], *(node["name"] for node in nodes[len(report["labels"]) :])]
    for name, node in zip(names, nodes, strict=True):
        if name in (ancestors if node["height"] else labels):
            ancestors.add(node["parent"])
            selected.append((name, node))
    return selected


def describe_guarantees(guarantees: GuaranteeCheck, include_checks: bool = True) -> list[str]:
    """Returns sentences on the terms, the cost, whether each bound held, and the scope."""
    checks = describe_checks(guarantees) if include_checks else []
    return [describe_terms(guarantees), describe_cost(guarantees), *checks, GUARANTEE_SCOPE]


def describe_terms(guarantees: GuaranteeCheck) -> str:
    units = get_units(guarantees)
    clauses = ", and ".join(_describe_bound(bound, units) for bound in guarantees["bounds"])
    confidence = _format_level(guarantees["confidence"])
    terms = f"With {confidence} confidence, on average over patients, {clauses}."
    is_over_findings = any(bound["label"] is None for bound in guarantees["bounds"])
    if is_over_findings and "findings" in guarantees:
        return f"{terms} {describe_coverage(guarantees['findings'])}"
    return terms


def describe_cost(guarantees: GuaranteeCheck) -> str:
    has_rule_out = any(bound["kind"] == "rule_out" for bound in guarantees["bounds"])
    outcome = "are dismissed unread" if has_rule_out else "are given no finding"
    workload = f"Workload reduction: {guarantees['work_saved']:.1%} of examples {outcome}."
    if not guarantees["work_saved"]:
        workload = "No work is saved: every example still needs review."
    return (
        f"Cost: {guarantees['labels_per_example']:.2f} labels per example, of which "
        f"{guarantees['false_alarms_per_example']:.2f} are false alarms. {workload}"
    )


def describe_checks(guarantees: GuaranteeCheck) -> list[str]:
    if guarantees["in_sample"]:
        return [
            "These examples overlap the calibration set, so they are no check of the guarantee."
        ]
    return list(map(_describe_check, guarantees["bounds"]))


def describe_risk(bound: CheckedBound) -> str:
    """Returns a noun phrase for the risk that `bound` controls."""
    return {
        "missed_share": "findings missed, by severity",
        "recall": f"examples with {bound['label']} missed",
        "rule_out": "examples with a finding dismissed",
    }[bound["kind"]]


def _describe_bound(bound: CheckedBound, units: str) -> str:
    risk, recall = _format_level(bound["allowed"]), _format_level(1 - bound["allowed"])
    return {
        "missed_share": f"at most {risk} of their findings, weighted by severity, are missed",
        "recall": f"{bound['label']} is predicted for at least {recall} of the {units} with it",
        "rule_out": f"at least {recall} of the {units} with a finding are kept for review",
    }[bound["kind"]]


def _describe_check(bound: CheckedBound) -> str:
    if bound["observed"] is None:
        return f"It cannot be checked here for {describe_risk(bound)}: no patient has any."
    outcome = "It held here" if bound["held"] else "It was exceeded here, though within chance"
    if bound["clearly_broken"]:
        outcome = "It did NOT hold here, beyond chance"
    return (
        f"{outcome}: {bound['observed']:.1%} of {describe_risk(bound)}, against "
        f"{_format_level(bound['allowed'])} allowed ({bound['patients']:,} patients)."
    )


def _format_level(level: float) -> str:
    return f"{100 * level:.6g}%"


def describe_shift(
    shift: ShiftTest | None, ood_score: str, noun: str = "examples"
) -> tuple[str, str]:
    """Returns the result and its evidence. A run with a legacy `ood_score` has no `shift`."""
    if shift is None:
        return (
            f"This run was stored with the OOD flag by {ood_score.replace('_', ' ')}, which misses "
            "most of another hospital's images.",
            "It has no p-values and no shift test. To flag by multi-layer feature distance, delete "
            "its report.json and repeat its training command, which does not train again.",
        )
    if shift["shifted"] is None:
        return (
            "The batch was not tested for shift.",
            "It or the validation split has too few patients.",
        )
    p_value = "p < 0.001" if shift["p_value"] < 0.001 else f"p = {shift['p_value']:.2g}"
    grouping = (
        f"No patient ids were found, so the test assumes that no two {noun} are of one patient."
        if shift["patients"] is None
        else f"The test counts its {shift['examples']:,} {noun} as {shift['patients']:,} patients."
    )
    return (
        "The batch has shifted." if shift["shifted"] else "No shift of the batch was found.",
        f"Its {noun} have a higher OOD score than validation {noun} in {shift['auroc']:.0%} of "
        f"pairs, against 50% without shift ({p_value}). {grouping}",
    )
