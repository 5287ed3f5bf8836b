"""Formats reports and model comparisons for the terminal. The HTML page reuses some tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from sevjax.reporting import clinical_tables, external, formatting, wording
from sevjax.reporting.formatting import Table, format_number, format_table, get_nested, wrap_lines
from sevjax.schemas import report as schema
from sevjax.schemas.comparison import Comparison, PairedMetric
from sevjax.schemas.report import DEFAULT_REFERRAL_KEY, HARD_LABEL_RULE, Report

# Larger tables are truncated in the terminal, and collapsed on the page.
MAX_LABELS, MAX_CLASSES, _MAX_ROWS = 20, 10, 5
CALIBRATION_TITLES = {"nll": "NLL", "brier": "Brier", "ece": "ECE"}
_MULTI_LABEL_COLUMNS = {
    "severity": "severity",
    "soe": "SoE ± SD",
    "micro_f1": "micro F1",
    "macro_f1": "macro F1",
    "micro_f2": "F2",
    "recall": "recall",
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "labels_per_example": "labels",
}
_SINGLE_LABEL_COLUMNS = {
    "severity": "severity",
    "soe": "SoE ± SD",
    "accuracy": "accuracy",
    "mistake_severity": "per error",
    "distance_at": "distance@5",
    "kappa": "kappa",
    "macro_f1": "macro F1",
    "auroc": "AUROC",
    "auprc": "AUPRC",
}

_REFERRAL_KEYS = "referral", "expected_severity", DEFAULT_REFERRAL_KEY, "severity_removed"
# Each metric's title, and its keys in the statistics of a model or a pair.
_PROBABILITY_METRICS = {
    "macro AUROC": ("auroc", "macro"),
    "macro AUPRC": ("auprc", "macro"),
    **{title: ("calibration", key) for key, title in CALIBRATION_TITLES.items()},
    "removed by referring 20%": _REFERRAL_KEYS,
}
_METRICS = {"severity": ("own_rule", "severity"), **_PROBABILITY_METRICS}


def format_summary(report: Report) -> str:
    """Formats a report for a terminal.

    Args:
      report: The result of `sevjax.score`, or a run's `report.json`.

    Returns:
      The text. A training run's fits on one screen, since its HTML page has the rest.

    Example:
      >>> report = sevjax.score(np.array([[0.7], [0.1]]), np.array([[1], [0]]), labels=["Mass"])
      >>> "Mass" in sevjax.format_summary(report)
      True
    """
    notice, separator = report.get("data", {}).get("notice"), "=" * formatting.TERMINAL_WIDTH
    blocks = [f"{separator}\n{wrap_lines([notice])}\n{separator}"] if notice else []
    tables = [_build_rule_summary(report)]
    if "external" in report:
        statements = external.build_external_overview(report)
        blocks.append(wrap_lines([" ".join(statement).strip() for statement in statements]))
        tables = external.build_external_tables(report, _MAX_ROWS)[:2]
    if "inference" not in report:
        tables += [build_rule_difference_table(report), _build_label_summary(report)]
        diagnostic_table = clinical_tables.build_diagnostic_table(report, MAX_LABELS)
        tables += formatting.split_columns(diagnostic_table)
        if len(report["labels"]) <= MAX_CLASSES:
            tables += formatting.split_columns(clinical_tables.build_confusion_matrix(report))
        tables.append(build_confusion_table(report, _MAX_ROWS))
        tables.append(build_worst_case_table(report, _MAX_ROWS))
    if columns := report.get("group_by"):
        for table in clinical_tables.build_subgroup_tables(report, columns):
            tables += formatting.split_columns(table)
    blocks.append(wrap_lines(_describe_headline(report)))
    blocks += [format_table(table) for table in tables if table.rows]
    if "promise" in report:
        blocks.append(wrap_lines(wording.describe_guarantees(report["promise"])))
    blocks += map(wrap_lines, filter(None, (_describe_uncertainty(report), list_footnotes(report))))
    return "\n\n".join(blocks)


def _describe_headline(report: Report) -> list[str]:
    rule = report["default_rule"]
    auroc = format_number(*formatting.get_estimate(report, "auroc", "macro"))
    severity = format_number(*formatting.get_estimate(report, "rules", rule, "severity"))
    return [
        _describe_task(report),
        f"Macro AUROC {auroc}, macro AUPRC {format_number(report['auprc']['macro'])}.",
        f"Mean severity {severity} under the rule {rule}; lower is better.",
    ]


def _describe_uncertainty(report: Report) -> list[str]:
    lines = []
    if report["default_rule"] != HARD_LABEL_RULE and (calibration := report.get("calibration")):
        titles = CALIBRATION_TITLES.items()
        values = (f"{title} {format_number(get_nested(calibration, key))}" for key, title in titles)
        lines.append(f"Calibration: {', '.join(values)}.")
    if uncertainty := report.get("uncertainty"):
        aleatoric, epistemic = uncertainty["aleatoric"], uncertainty["epistemic"]
        lines.append(f"Uncertainty: aleatoric {aleatoric:.3g}, epistemic {epistemic:.3g}.")
    if referral := report.get("referral"):
        reductions = []
        for ranking, by_rate in referral.items():
            if ranking != "random":
                removed = formatting.format_rate(by_rate[DEFAULT_REFERRAL_KEY]["severity_removed"])
                reductions.append(f"{ranking.replace('_', ' ')} {removed}")
        lines.append(f"Severity removed by referring 20%: {', '.join(reductions)}.")
    return lines


def _build_rule_summary(report: Report) -> Table:
    columns, rules = _get_rule_columns(report), report["rules"]
    rows = [[name, *(format_metric(rules[name], key) for key in columns)] for name in rules]
    return Table(title="Decision rules", header=["rule", *columns.values()], rows=rows)


def build_rule_difference_table(report: Report, names: Mapping[str, str] | None = None) -> Table:
    """Tabulates paired differences in severity. `names` maps rules to their display names."""
    names = names or {}
    rows = [
        [names.get(rule, rule), format_number(paired["difference"], paired["interval"], sign="+")]
        for rule, paired in (formatting.get_interval(report, "crm_against") or {}).items()
    ]
    default_rule = "the default rule" if names else report["default_rule"]
    title = f"Severity of {default_rule} minus that of each other rule"
    return Table(title=title, header=["rule", "difference"], rows=rows)


def _build_label_summary(report: Report) -> Table:
    if wording.is_unweighted_binary(report):
        return Table()  # The confusion matrix has the same counts.
    titles, rows = wording.select_metrics(report, {"severity": "severity", "soe": "SoE"}), []
    for label, metrics in list(formatting.rank_labels(report).items())[:MAX_LABELS]:
        values = report["auroc"]["per_label"][label], *(get_metric(metrics, key) for key in titles)
        errors = f"{metrics['misses']:,}", f"{metrics['false_alarms']:,}"
        positives = f"{report['positives'][label]:,}"
        rows.append([label, positives, *map(format_number, values), *errors])
    scope = f"the {MAX_LABELS} costliest labels" if len(rows) < len(report["labels"]) else "label"
    header = ["label", "positives", "AUROC", *titles.values(), "misses", "false alarms"]
    return Table(title=f"By {scope}, under {report['default_rule']}", header=header, rows=rows)


def build_confusion_table(report: Report, max_rows: int | None = None) -> Table:
    if len(report["labels"]) == 1 or wording.is_unweighted_binary(report):
        return Table()
    rows = [
        [pair["true"], pair["decided"], f"{pair['count']:,}", f"{pair['cost']:g}"]
        for pair in report["confusions"][:max_rows]
    ]
    header = ["true", "predicted", "count", "cost"]
    return Table(title="Costliest confusions", header=header, rows=rows, text_columns=2)


def build_worst_case_table(report: Report, max_rows: int | None = None) -> Table:
    if wording.is_unweighted_binary(report):
        return Table()  # All errors of one kind are tied, so the selection would be arbitrary.
    rows = []
    for case in report["worst_cases"][:max_rows]:
        label_sets = map(_format_labels, (case["true"], case["decided"]))
        rows.append([case["id"], *label_sets, format_number(case["severity"], digits=2)])
    header = ["case", "true", "predicted", "severity"]
    return Table(title="Worst cases", header=header, rows=rows, text_columns=3)


def list_footnotes(report: Report) -> list[str]:
    notes = list(report["notes"])
    if normal_labels := report.get("normal_labels"):
        notes.append(wording.describe_normal_labels(normal_labels))
    if unknown_count := report["unknown"]["cells"]:
        notes.append(
            f"{unknown_count:,} ground-truth labels are unknown and excluded; "
            f"{report['unknown']['examples']:,} examples have no known label."
        )
    undefined = [label for label, auroc in report["auroc"]["per_label"].items() if auroc is None]
    if undefined and report["default_rule"] != HARD_LABEL_RULE:
        notes.append(f"Excluded from macro AUROC (one class only): {_format_labels(undefined)}.")
    if report["recalibration"]["method"] != "none":
        notes.append("Decisions use probabilities recalibrated on the validation data.")
    # A statistic that is constant, such as that of random referral, needs no explanation.
    for reason, paths in report.get("withheld", {}).items():
        if reason == schema.TOO_FEW_PATIENTS:
            notes.append(f"An interval or a disparity is withheld where {reason}.")
        elif reason != schema.NO_VARIATION:
            labels = [path.removeprefix("clinical.").rpartition(".")[0] for path in paths]
            names = _format_labels(list(dict.fromkeys(labels)))
            notes.append(f"No calibration slope or intercept for {names}: {reason}.")
    return notes + ([_describe_bootstrap(report["intervals"])] if "intervals" in report else [])


def _describe_task(report: schema.TaskSummary) -> str:
    tree = "no hierarchy" if report["height"] == 1 else f"a tree of height {report['height']}"
    costs = [tree if report["costs"] == "hierarchy" else "a cost matrix"]
    task = f"{len(report['labels']):,} labels, {report['task']}"
    if wording.is_binary(report):
        task, costs = "binary", [cost for cost in costs if cost != "no hierarchy"]
    if wording.is_multi_label(report) or report.get("asymmetric_costs"):
        costs.append(f"a miss costs {report['miss_cost']:g} false alarms")
    return "; ".join([f"{report['examples']:,} {wording.get_units(report)}, {task}", *costs]) + "."


def _describe_bootstrap(bootstrap: schema.Resampling) -> str:
    return (
        f"Brackets show {bootstrap['level']:.0%} confidence intervals, from "
        f"{bootstrap['replicates']:,} bootstrap resamples by {bootstrap['resampled_by']}."
    )


def _get_rule_columns(report: Mapping[str, Any]) -> dict[str, str]:
    titles = _MULTI_LABEL_COLUMNS if wording.is_multi_label(report) else _SINGLE_LABEL_COLUMNS
    return wording.select_metrics(report, titles)


def format_metric(metrics: schema.Rule, key: str) -> str:
    if key == "soe":
        return f"{format_number(metrics['soe'])} ± {format_number(metrics['soe_std'], digits=2)}"
    return format_number(get_metric(metrics, key))


def get_metric(metrics: Mapping[str, object], key: str) -> Any:
    return get_nested(metrics, key, "5") if key == "distance_at" else metrics[key]


def _format_labels(labels: Sequence[str]) -> str:
    remainder = f" and {len(labels) - 4} more" if len(labels) > 4 else ""
    return ", ".join(labels[:4]) + remainder or "nothing"


def format_comparison(comparison: Comparison) -> str:
    """Formats the result of `sevjax.compare` for a terminal."""
    heading, pairs = [_describe_task(comparison)], comparison["pairs"]
    footnote = f"{_describe_bootstrap(comparison['intervals'])} * marks one that excludes 0."
    if len(pairs) == 1:
        heading += [f"First: {pairs[0]['first']}", f"Second: {pairs[0]['second']}"]
        tables = [_build_single_pair_table(comparison)]
    else:
        tables = [_build_model_table(comparison), _build_pairwise_table(comparison)]
        footnote += (
            f" They are widened for {len(pairs):,} comparisons (Bonferroni), so that a column's "
            "intervals hold simultaneously. --json has every metric."
        )
    tables += [_build_model_disparity_table(comparison), _build_subgroup_recall_table(comparison)]
    blocks = [wrap_lines(heading), *(format_table(table) for table in tables if table.rows)]
    return "\n\n".join([*blocks, wrap_lines([*comparison["notes"], footnote])])


def _build_single_pair_table(comparison: Comparison) -> Table:
    rows = []

    def add_row(rule: str, metric: str, paired: PairedMetric) -> None:
        values = [format_number(value, digits=4) for value in (paired["first"], paired["second"])]
        rows.append([rule, metric, *values, _format_difference(paired)])

    (pair,) = comparison["pairs"]
    for title, keys in _PROBABILITY_METRICS.items():
        add_row("", title, get_nested(pair, *keys))
    default = ", ".join(dict.fromkeys(model["default_rule"] for model in comparison["models"]))
    rules = pair["rules"] | {default: pair["own_rule"]}
    columns = _get_rule_columns({**comparison, "rules": rules, "default_rule": default})
    # A comparison does not record harms, which can make two classes' errors differ in cost.
    if abs(get_nested(pair, "own_rule", "mistake_severity", "difference") or 0) > 1e-6:
        columns["mistake_severity"] = _SINGLE_LABEL_COLUMNS["mistake_severity"]
    for rule, metrics in rules.items():
        for key, title in columns.items():
            if key in ("severity", "soe") or (rule == default and key not in ("auroc", "auprc")):
                add_row(rule, title.removesuffix(" ± SD"), get_metric(metrics, key))
    header = ["rule", "metric", "first", "second", "second − first"]
    return Table(title="Paired differences", header=header, rows=rows, text_columns=2)


def _build_model_table(comparison: Comparison) -> Table:
    rows = []
    for model in comparison["models"]:
        values = (format_number(get_nested(model, *keys), digits=4) for keys in _METRICS.values())
        rows.append([model["name"], model["default_rule"], *values])
    titles = [name.removeprefix("macro ").replace(" by referring", " at") for name in _METRICS]
    return Table(title="Models", header=["model", "rule", *titles], rows=rows, text_columns=2)


def _build_pairwise_table(comparison: Comparison) -> Table:
    metrics, rows = ["severity", "macro AUROC"], []
    for pair in comparison["pairs"]:
        differences = (_format_difference(get_nested(pair, *_METRICS[name])) for name in metrics)
        rows.append([pair["first"], pair["second"], *differences])
    title, header = "Paired differences, second − first", ["first", "second", *metrics]
    return Table(title=title, header=header, rows=rows, text_columns=2)


def _build_model_disparity_table(comparison: Comparison) -> Table:
    rows = [
        [model["name"], column, *clinical_tables.format_disparity(disparities["recall"])]
        for model in comparison["models"]
        for column, disparities in model.get("gaps", {}).items()
    ]
    title = "Largest subgroup disparity in recall; --json has each label's"
    header = ["model", "attribute", "higher", "lower", "disparity (points)", "significant"]
    return Table(title=title, header=header, rows=rows, text_columns=4)


def _build_subgroup_recall_table(comparison: Comparison) -> Table:
    rows = [
        [pair["first"], pair["second"], column, name, _format_difference(group["recall"])]
        for pair in comparison["pairs"]
        for column, groups in pair.get("groups", {}).items()
        for name, group in groups.items()
    ]
    header = ["first", "second", "attribute", "subgroup", "second − first"]
    return Table(title="Recall by subgroup", header=header, rows=rows, text_columns=4)


def _format_difference(paired: PairedMetric) -> str:
    low, high = paired["interval"] or (0, 0)
    text = format_number(paired["difference"], paired["interval"], digits=4, sign="+")
    if paired.get("withheld") == schema.TOO_FEW_PATIENTS:
        text += " [too few patients]"
    return text + (" *" if low > 0 or high < 0 else "  ")
