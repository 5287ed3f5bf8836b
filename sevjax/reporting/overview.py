"""The page's opening overview, in plain language for a clinician without a background in ML."""

from sevjax.reporting import wording
from sevjax.reporting.formatting import get_interval, get_nested, get_rule_metrics, rank_labels
from sevjax.reporting.wording import Statement, get_headline_keys, is_multi_label, join_names
from sevjax.schemas.report import DEFAULT_REFERRAL_KEY, Disparities, Disparity, Group, Report

_MIN_POSITIVES = 20
_MIN_DETECTION_AUROC = 0.8
_MAX_DISPARITIES = 4
# The calibration curve's bins from this index up contain probabilities of 53% or more.
_FIRST_CONFIDENT_BIN = 8


def build_overview(report: Report) -> list[Statement]:
    """Returns one statement per topic for which `report` has enough data."""
    statements = (
        _summarize_guarantees(report),
        _summarize_errors(report),
        _summarize_severity(report),
        _summarize_discrimination(report),
        _summarize_calibration(report),
        _summarize_referral(report),
        _summarize_ood_detection(report),
        _summarize_subgroups(report),
        _summarize_rare_labels(report),
    )
    return list(filter(None, statements))


def _summarize_guarantees(report: Report) -> Statement | None:
    if not (guarantees := report.get("promise")):
        return None
    checks = " ".join(wording.describe_checks(guarantees))
    return Statement(wording.describe_terms(guarantees), checks)


def _summarize_errors(report: Report) -> Statement:
    per_label, findings = get_rule_metrics(report)["per_label"], wording.list_findings(report)
    misses = sum(per_label[label]["misses"] for label in findings)
    positives = sum(report["positives"][label] for label in findings)
    frequent = [label for label in findings if report["positives"][label] >= _MIN_POSITIVES]
    missed = [label for label in frequent if (per_label[label]["recall"] or 0) <= 0.1]
    warning = f" It misses at least 9 in 10 cases of {join_names(missed, 5)}." if missed else ""
    if is_multi_label(report):
        false_alarms = sum(per_label[label]["false_alarms"] for label in findings)
        counts = f"{positives - misses:,} of {positives:,} findings and missed {misses:,}"
        detail = f"It raised {false_alarms:,} false alarms.{warning}"
        return Statement(f"The model found {counts}.", detail)
    total, units = wording.count_scored(report), wording.get_units(report)
    errors = sum(metrics["misses"] for metrics in per_label.values())
    majority_rate = max(report["positives"].values()) / total
    detail = f"Always predicting the most frequent class would get {majority_rate:.0%} right."
    if normal_count := total - positives:
        detail += f" It gave a finding to {errors - misses:,} of {normal_count:,} normal {units}."
    headline = f"The model got {total - errors:,} of {total:,} {units} right."
    return Statement(headline, detail + warning)


def _summarize_severity(report: Report) -> Statement | None:
    if not (severity := get_nested(report, *get_headline_keys(report, "severity"))):
        return None
    labels, ranked, detail = _get_headline_labels(report), rank_labels(report), ""
    costs = {label: metrics["severity"] for label, metrics in ranked.items() if label in labels}
    if (top_labels := [label for label in costs if costs[label]][:3]) and len(labels) > 3:
        fraction = sum(costs[label] for label in top_labels) / sum(costs.values())
        detail = f"{fraction:.0%} of the cost comes from {join_names(top_labels)}."
    if not is_multi_label(report):
        if wording.is_unweighted_binary(report):
            return None
        if report.get("asymmetric_costs"):
            detail = f"A missed finding costs {report['miss_cost']:g} false alarms. {detail}"
        elif report["costs"] == "hierarchy" and (height := _get_tree_height(report)) > 1:
            scale = f"1 is a close relative of the true label, and {height} the farthest"
            detail = f"On this scale {scale}. {detail}"
        cost = get_rule_metrics(report)["mistake_severity"]
        return Statement(f"An error costs {cost:.2f} on average.", detail) if cost else None
    if not (baseline := _compute_all_negative_severity(report)):
        return None
    change = severity / baseline - 1
    relation = f"{abs(change):.0%} {'less' if change < 0 else 'more'} than"
    return Statement(
        f"Its errors cost {relation if abs(change) >= 0.005 else 'as much as'} reporting nothing.",
        f"Severity is {severity:.2f} against {baseline:.2f} per {wording.get_unit(report)}, "
        f"counting a miss as {report['miss_cost']:g} false alarms. {detail}",
    )


def _get_tree_height(report: Report) -> int:
    return report.get("height") or 1 + max(node["height"] for node in report["nodes"])


def _get_headline_labels(report: Report) -> set[str]:
    """Returns the labels that the overview's severity and AUROC cover."""
    is_over_findings = get_headline_keys(report, "severity")[0] == "findings"
    return set(wording.list_findings(report) if is_over_findings else report["labels"])


def _compute_all_negative_severity(report: Report) -> float:
    """Returns the severity of predicting no label at all, where every true node is a miss."""
    labels, harms = _get_headline_labels(report), report.get("harms", {})
    heights: dict[str | None, int] = {node["name"]: node["height"] for node in report["nodes"]}
    heights[None] = _get_tree_height(report)
    total_cost = sum(
        node["positives"] * (heights[node["parent"]] - node["height"]) * harms.get(name, 1)
        for name, node in wording.select_nodes(report, labels)
    )
    example_count: float = wording.count_scored(report)
    if is_multi_label(report) and (rate := get_nested(report, "findings", "positives_per_example")):
        example_count = sum(report["positives"][label] for label in labels) / rate
    return total_cost * report["miss_cost"] / (1 + report["miss_cost"]) / example_count


def _summarize_discrimination(report: Report) -> Statement | None:
    if (macro_auroc := get_nested(report, *get_headline_keys(report, "auroc"))) is None:
        return None
    labels, per_label = _get_headline_labels(report), report["auroc"]["per_label"].items()
    aurocs = {label: auroc for label, auroc in per_label if auroc is not None and label in labels}
    best, worst = max(aurocs, key=aurocs.__getitem__), min(aurocs, key=aurocs.__getitem__)
    detail = "Guessing would give 50."
    if best != worst and not wording.is_binary(report):
        detail += f" It does best on {best} ({_format_per_100(aurocs[best])})"
        detail += f" and worst on {worst} ({_format_per_100(aurocs[worst])})."
    headline = f"Given one {wording.get_unit(report)} with a label and one without, it picks the"
    return Statement(f"{headline} right one {_format_per_100(macro_auroc)} times in 100.", detail)


def _format_per_100(rate: float) -> str:
    """Formats `100 * rate`, never rounding a rate below 1 up to 100."""
    return f"{min(100 * rate, 99.9):.1f}" if 0.99 < rate < 1 else f"{100 * rate:.0f}"


def _summarize_calibration(report: Report) -> Statement | None:
    curves = get_nested(report, "curves") or {}
    curve = curves.get("findings_reliability") or curves.get("reliability", {})
    counts = curve.get("count", [])
    bins = [index for index in range(_FIRST_CONFIDENT_BIN, len(counts)) if counts[index]]
    if (total := sum(counts[index] for index in bins)) < _MIN_POSITIVES:
        return None
    predicted, observed = (
        sum(counts[index] * curve[key][index] for index in bins) / total
        for key in ("predicted", "observed")
    )
    headline = "It is not clearly overconfident or underconfident."
    # A difference within two standard errors may be due to chance.
    if abs(predicted - observed) > max(0.03, 2 * (predicted * (1 - predicted) / total) ** 0.5):
        headline = "It is overconfident." if predicted > observed else "It is underconfident."
    return Statement(
        headline,
        f"Where it thought a label likely, it gave {predicted:.0%} on average, and the label "
        f"was present {observed:.0%} of the time.",
    )


def _summarize_referral(report: Report) -> Statement | None:
    metrics = get_nested(report, "referral", "expected_severity", DEFAULT_REFERRAL_KEY)
    if not metrics or metrics["severity_removed"] is None:
        return None
    detail = "A random fifth would remove 20%."
    if is_multi_label(report) and metrics["positives_referred"] is not None:
        detail += f" The riskiest holds {metrics['positives_referred']:.0%} of all"
        detail += f" {wording.describe_positives(report)}, and"
        detail += f" {metrics['misses_left']:,.0f} misses remain in the rest."
    reduction = f"{metrics['severity_removed']:.0%} of the cost"
    return Statement(f"A person reviewing its riskiest fifth could remove {reduction}.", detail)


def _summarize_ood_detection(report: Report) -> Statement | None:
    # `predict` flags by the first OOD score.
    aurocs = {
        wording.format_condition(key): next(iter(result["detection"].values()))["auroc"]
        for key, result in report.get("unfamiliar", {}).items()
        if "detection" in result
    }
    if not aurocs:
        return None
    missed = [name for name, auroc in aurocs.items() if auroc < _MIN_DETECTION_AUROC]
    detail = f"Detection means an AUROC of at least {_MIN_DETECTION_AUROC} against clean inputs."
    detail = f"It may not flag these: {', '.join(missed)}. {detail}" if missed else detail
    counts = f"{len(aurocs) - len(missed)} of {len(aurocs)}"
    return Statement(f"It detects {counts} kinds of out-of-distribution input.", detail)


def _summarize_subgroups(report: Report) -> Statement | None:
    """Compares subgroups by recall, since severity rises with disease prevalence."""
    columns, significant = _get_disparities(report), []
    for column, disparities in columns.items():
        # A significant overall disparity suffices. Otherwise, single labels may still have one.
        overall, groups = disparities["recall"], report["groups"][column]
        per_label = {"": overall} if overall and overall["is_clear"] else disparities["sensitivity"]
        for label, disparity in per_label.items():
            if disparity and disparity["is_clear"]:
                keys = ("sensitivity", label) if label else ("recall",)
                names = disparity["lower"], disparity["higher"]
                rates = (f"{get_nested(groups[name], *keys):.0%} for {name}" for name in names)
                significant.append(f"{label} by {column}, {' against '.join(rates)}".strip())
    metric = "Sensitivity" if wording.has_finding_recall(report) else "Accuracy"
    if significant:
        detail = "; ".join(significant[:_MAX_DISPARITIES])
        if len(significant) > _MAX_DISPARITIES:
            detail += f"; and {len(significant) - _MAX_DISPARITIES} more"
        return Statement("Its subgroups differ.", f"{metric} differs beyond chance: {detail}.")
    # An older report's recall includes `No Finding`, which can mask a disparity.
    if is_multi_label(report) and wording.describe_positives(report) != "findings":
        return None
    if tested := [column for column in columns if len(_get_large_groups(report, column)) > 1]:
        detail = f"{metric} differs no more than by chance; a small disparity could go undetected."
        return Statement(f"No clear disparity shows by {join_names(tested)}.", detail)
    return None


def _get_large_groups(report: Report, column: str) -> dict[str, Group]:
    return {
        name: group
        for name, group in report["groups"][column].items()
        if (group["positives_per_example"] or 0) * group["examples"] >= _MIN_POSITIVES
    }


def _get_disparities(report: Report) -> dict[str, Disparities]:
    """Returns "gaps". An older report lacks it, so disjoint intervals count as significant."""
    if "gaps" in report or "intervals" not in report:
        return report.get("gaps", {})
    disparities: dict[str, Disparities] = {}
    for column in report.get("groups", {}):
        groups = _get_large_groups(report, column)
        intervals = {name: get_interval(group, "recall") for name, group in groups.items()}
        if len(intervals) > 1:
            lower = min(intervals, key=lambda name: intervals[name][1])
            higher = max(intervals, key=lambda name: intervals[name][0])
            is_clear = intervals[lower][1] < intervals[higher][0]
            recall = Disparity(
                lower=lower, higher=higher, is_clear=is_clear, difference=None, interval=None
            )
            disparities[column] = {"recall": recall, "sensitivity": {}}
    return disparities


def _summarize_rare_labels(report: Report) -> Statement | None:
    # An external dataset has no count for the labels that it lacks.
    counts = get_nested(report, "external", "external", "positives") or report["positives"]
    findings = [label for label in wording.list_findings(report) if label in counts]
    if not (rare := [label for label in findings if counts[label] < _MIN_POSITIVES]):
        return None
    detail = f"Fewer than {_MIN_POSITIVES} {wording.get_units(report)} each: {join_names(rare, 5)}."
    return Statement("Some labels are too rare here to judge.", detail)
