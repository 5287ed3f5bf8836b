"""The tables of a clinical paper: cohort, diagnostic accuracy, net benefit and subgroups.

The terminal, the page and the export share them. A table has no rows if the report lacks its data.
"""

from collections.abc import Sequence

from sevjax.reporting import formatting, wording
from sevjax.reporting.formatting import Table, format_number, get_estimate, get_nested
from sevjax.schemas.report import HARD_LABEL_RULE, Cohort, Disparity, Group, Number, Report

RATE_TITLES = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
}
# The title and the decimal places of each metric that needs probabilities.
_PROBABILITY_METRICS = {
    "auroc": ("AUROC", 3),
    "calibration_slope": ("calibration slope", 2),
    "calibration_intercept": ("calibration intercept", 2),
}
_NET_BENEFIT_THRESHOLDS = 0.05, 0.1, 0.25, 0.5


def format_percent(value: Number, interval: Sequence[float] | None = None) -> str:
    """Formats a fraction as a percentage without "%". A value below 1 never rounds to 100."""

    def to_percent(fraction: float) -> float:
        return min(100 * fraction, 99.9) if fraction < 1 else 100

    bounds = None if interval is None else list(map(to_percent, interval))
    return format_number(None if value is None else to_percent(value), bounds, digits=1)


def build_diagnostic_table(report: Report, max_labels: int | None = None) -> Table:
    """Tabulates every label in report order, or only the `max_labels` most frequent."""
    rates = {"prevalence": "prevalence", **RATE_TITLES}
    metrics = {} if report["default_rule"] == HARD_LABEL_RULE else _PROBABILITY_METRICS
    labels, title = report["labels"], "Diagnostic accuracy by label"
    if is_truncated := max_labels is not None and len(labels) > max_labels:
        title = f"Diagnostic accuracy of the {max_labels} most frequent labels"
    # An external validation is always sorted, so that the labels its data lacks come last.
    if is_truncated or "external" in report:
        labels = sorted(labels, key=lambda label: -report["positives"][label])[:max_labels]
    rows = []
    for label in labels if "clinical" in report else ():
        row = [label, f"{report['positives'][label]:,}"]
        row += [format_percent(*get_estimate(report, "clinical", label, key)) for key in rates]
        for key, (_, digits) in metrics.items():
            row.append(format_number(*get_estimate(report, "clinical", label, key), digits))
        rows.append(row)
    header = ["label", "positives", *(f"{name} (%)" for name in rates.values())]
    return Table(title=title, header=header + [name for name, _ in metrics.values()], rows=rows)


def build_confusion_matrix(report: Report) -> Table:
    """Tabulates counts, each with its fraction of the row if that has a confidence interval."""

    def format_entry(true_class: str, predicted_class: str, count: int) -> str:
        interval = formatting.get_interval(report, "confusion_matrix", true_class, predicted_class)
        if not interval:
            return f"{count:,}"
        fraction = count / report["positives"][true_class]
        return f"{count:,} ({fraction:.0%}) [{interval[0]:.0%}, {interval[1]:.0%}]"

    matrix = report.get("confusion_matrix", {})
    rows = [
        [name, *(format_entry(name, *item) for item in matrix[name].items())] for name in matrix
    ]
    title = "Confusion matrix (rows: true class; columns: predicted class)"
    return Table(title=title, header=["true class", *matrix], rows=rows)


def build_net_benefit_table(report: Report) -> Table:
    """Tabulates a few thresholds. The JSON and the decision curves have all of them."""
    curves, rows = get_nested(report, "curves", "net_benefit") or {"labels": {}}, []
    for label, curve in curves["labels"].items():
        for threshold in _NET_BENEFIT_THRESHOLDS:
            index = curves["threshold"].index(threshold)
            interval = curve["intervals"][index] if "intervals" in curve else ()
            model = format_number(100 * curve["model"][index], [100 * end for end in interval], 2)
            treat_all = f"{100 * curve['treat_all'][index]:.2f}"
            rows.append([label, f"{threshold:.0%}", model, treat_all])
    title = f"Net benefit, in true positives per 100 {wording.get_units(report)}"
    header = ["label", "threshold", "model", "treat all"]
    return Table(title=title, header=header, rows=rows, text_columns=2)


def _get_cohorts(report: Report) -> dict[str, Cohort]:
    """Returns each split's cohort. An older run's report has only the counts under "data"."""
    if "cohort" in report or not (data := report.get("data")) or "sizes" not in data:
        return report.get("cohort", {})
    return {
        split: {
            "examples": size,
            "images": size,
            "patients": data["patients"][split],
            "age_quartiles": None,
            "groups": {},
            "positives": data["label_counts"][split],
            "known": {
                label: size - count for label, count in data["unknown_counts"][split].items()
            },
        }
        for split, size in data["sizes"].items()
    }


def build_cohort_table(report: Report, include_prevalence: bool = True) -> Table:
    cohorts = _get_cohorts(report)
    splits = list(cohorts.values())
    is_pooled = any(split["examples"] != split["images"] for split in splits)
    unit = "studies" if is_pooled else "examples"

    def format_size(cohort: Cohort, key: str) -> str:
        return "unknown" if (count := get_nested(cohort, key)) is None else f"{count:,}"

    def format_subgroup(cohort: Cohort, column: str, name: str) -> str:
        group = cohort["groups"].get(column, {}).get(name)
        return _format_count(group["examples"] if group else 0, cohort["examples"])

    def format_age(cohort: Cohort) -> str:
        low, median, high = cohort["age_quartiles"] or (None, None, None)
        return "n/a" if median is None else f"{median:.3g} ({low:.3g} to {high:.3g})"

    # The key "images" counts examples before pooling by study. Without pooling, two rows merge.
    sizes = {"patients": "patients", unit: "examples", "examples": "images"}
    rows = [[name, *(format_size(split, key) for split in splits)] for name, key in sizes.items()]
    if any(split["age_quartiles"] for split in splits):
        rows.append(["age in years, median (IQR)", *map(format_age, splits)])
    for column in dict.fromkeys(column for split in splits for column in split["groups"]):
        names = (name for split in splits for name in split["groups"].get(column, ()))
        for name in dict.fromkeys(names):
            counts = (format_subgroup(split, column, name) for split in splits)
            rows.append([f"{column}: {name}", *counts])
    if include_prevalence:
        rows += map(list, build_prevalence_table(report).rows)
    title = f"Cohort characteristics ({unit})"
    return Table(title=title, header=["", *cohorts], rows=rows if splits else [])


def build_prevalence_table(report: Report) -> Table:
    cohorts, rows = _get_cohorts(report), []
    for label in report["labels"] if cohorts else ():
        counts = ((split["positives"][label], split["known"][label]) for split in cohorts.values())
        rows.append([label, *(_format_count(*pair) for pair in counts)])
    title = "Label prevalence, among known labels"
    return Table(title=title, header=["label", *cohorts], rows=rows)


def _format_count(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})" if total else "0"


def build_exclusion_table(report: Report) -> Table:
    counts = dict(get_nested(report, "data", "left_out") or {})
    if unknown_count := report["unknown"]["examples"]:
        counts[f"scored {wording.get_units(report)} with no known label"] = unknown_count
    rows = [[reason, f"{count:,}"] for reason, count in counts.items()]
    return Table(title="Exclusions", header=["reason", "count"], rows=rows)


def build_subgroup_tables(report: Report, columns: Sequence[str]) -> list[Table]:
    """Returns the table of all subgroups, then sensitivity and disparity for each of `columns`."""
    tables = [_build_subgroup_table(report)]
    for column in filter(report.get("groups", {}).__contains__, columns):
        tables += [_build_sensitivity_table(report, column), _build_disparity_table(report, column)]
    return tables


def _build_subgroup_table(report: Report) -> Table:
    has_findings = wording.has_finding_recall(report)
    has_auroc = report["default_rule"] != HARD_LABEL_RULE

    def format_metrics(group: Group) -> list[str]:
        return [
            f"{group['examples']:,}",
            *([format_number(group["positives_per_example"], digits=2)] if has_findings else []),
            format_percent(*get_estimate(group, "recall")),
            format_number(*get_estimate(group, "severity")),
            *([format_number(*get_estimate(group, "auroc"))] if has_auroc else []),
        ]

    rows = [
        [column, name, *format_metrics(group)]
        for column, groups in report.get("groups", {}).items()
        for name, group in groups.items()
    ]
    positives = f"{wording.describe_positives(report)} per {wording.get_unit(report)}"
    header = ["attribute", "subgroup", wording.get_units(report)]
    header += [positives, "sensitivity (%)"] if has_findings else ["accuracy (%)"]
    header += ["severity", "AUROC"] if has_auroc else ["severity"]
    return Table(title="Subgroup performance", header=header, rows=rows, text_columns=2)


def _build_sensitivity_table(report: Report, column: str) -> Table:
    groups, rows = report["groups"][column], []
    for label in next(iter(groups.values())).get("sensitivity", {}):
        estimates = (get_estimate(group, "sensitivity", label) for group in groups.values())
        rows.append([label, *(format_percent(*estimate) for estimate in estimates)])
    return Table(title=f"Sensitivity (%) by {column}", header=["label", *groups], rows=rows)


def _build_disparity_table(report: Report, column: str) -> Table:
    if not (disparities := report.get("gaps", {}).get(column)):
        return Table()
    per_label = {"all labels": disparities["recall"], **disparities["sensitivity"]}
    rows = [[label, *format_disparity(disparity)] for label, disparity in per_label.items()]
    header = ["label", "higher", "lower", "disparity (points)", "significant (adjusted)"]
    title = f"Largest sensitivity disparity by {column}"
    return Table(title=title, header=header, rows=rows, text_columns=3)


def format_disparity(disparity: Disparity | None) -> list[str]:
    if disparity is None or disparity["difference"] is None or disparity["interval"] is None:
        return ["", "", "too few cases", ""]
    interval = [100 * bound for bound in disparity["interval"]]
    points = format_number(100 * disparity["difference"], interval, 1)
    significant = "yes" if disparity["is_clear"] else "no"
    return [disparity["higher"], disparity["lower"], points, significant]


def count_outcomes(report: Report, label: str) -> dict[str, int]:
    """Returns the 2×2 contingency table of `label` under the default rule."""
    metrics = formatting.get_rule_metrics(report)["per_label"][label]
    positives = report["positives"][label]
    known_count = report["examples"] - report["unknown"]["per_label"][label]
    return {
        "true_positives": positives - metrics["misses"],
        "false_negatives": metrics["misses"],
        "false_positives": metrics["false_alarms"],
        "true_negatives": known_count - positives - metrics["false_alarms"],
    }
