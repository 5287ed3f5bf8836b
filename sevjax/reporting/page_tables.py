"""Tables that only the HTML page shows. A table has no rows if the report lacks its data."""

from collections.abc import Callable
from typing import Any

from sevjax.reporting import formatting, summary, wording
from sevjax.reporting.formatting import Table, format_number, format_rate, get_nested
from sevjax.schemas.report import DEFAULT_REFERRAL_KEY, Detection, Report

_ERROR_COLUMNS = "positives", "false negatives", "false positives"
_CALIBRATION_METRICS = {
    "ece": "Expected calibration error (ECE)",
    "brier": "Brier score",
    "nll": "Negative log-likelihood (NLL)",
}
_UNCERTAINTY_METRICS = {
    "aleatoric": "Aleatoric variance: ambiguity in the input",
    "epistemic": "Epistemic variance: model uncertainty, which more training data would reduce",
    "mutual_information": "Mutual information, in nats",
}
_OOD_SCORES = {
    "feature_distance": "multi-layer feature distance",
    "last_layer_distance": "last-layer feature distance",
    "mutual_information": "mutual information",
    "entropy": "entropy",
}
_RULE_METRICS = {
    "severity": "severity",
    "accuracy": "accuracy",
    "recall": "recall",
    "precision": "precision",
    "micro_f1": "micro F1",
    "labels_per_example": "labels per example",
    "mistake_severity": "severity per error",
    "kappa": "kappa",
    "distance_at": "mean top-5 distance",
    "soe": "Severity of Error (SoE)",
}
_MULTI_LABEL_METRICS = "recall", "precision", "micro_f1", "labels_per_example"
_CORRUPTION_METRICS = {
    "auroc": "AUROC",
    "accuracy": "accuracy",
    "micro_f1": "micro F1",
    "micro_f2": "micro F2",
    "severity": "severity",
}


def format_significant(value: float | None) -> str:
    """Formats `value` to three significant digits, for quantities that may be very small."""
    return "n/a" if value is None else f"{value:.3g}"


def build_label_error_table(report: Report) -> Table:
    findings, rows = set(wording.list_findings(report)), []
    for label, metrics in formatting.rank_labels(report).items():
        if label in findings:
            counts = report["positives"][label], metrics["misses"], metrics["false_alarms"]
            rows.append([label, *map("{:,}".format, counts), format_number(metrics["severity"])])
    header = ["label", *_ERROR_COLUMNS, "severity contribution"]
    return Table(title="Errors by label", header=header, rows=rows)


def build_node_error_table(report: Report) -> Table:
    rows = []
    for _, node in reversed(wording.select_nodes(report, set(wording.list_findings(report)))):
        if node["height"]:
            counts = node["positives"], node["misses"], node["false_alarms"]
            rows.append([node["name"], node["parent"] or "", *map("{:,}".format, counts)])
    header = ["node", "parent", *_ERROR_COLUMNS]
    return Table(title="Errors by internal node", header=header, rows=rows, text_columns=2)


def build_rule_table(report: Report) -> Table:
    titles, rows = wording.select_metrics(report, _RULE_METRICS), []
    if not wording.is_multi_label(report):
        titles = {key: title for key, title in titles.items() if key not in _MULTI_LABEL_METRICS}
    for rule, metrics in report["rules"].items():
        values = (format_number(summary.get_metric(metrics, key)) for key in titles)
        rows.append([wording.RULE_NAMES[rule], *values])
    return Table(title="Metrics by decision rule", header=["rule", *titles.values()], rows=rows)


def build_calibration_table(report: Report) -> Table:
    rows = [
        [title, format_number(*formatting.get_estimate(report, "calibration", key), 4)]
        for key, title in _CALIBRATION_METRICS.items()
        if "calibration" in report
    ]
    for key, title in _UNCERTAINTY_METRICS.items():
        if key in report.get("uncertainty", {}):
            rows.append([title, format_significant(get_nested(report, "uncertainty", key))])
    return Table(title="Calibration and uncertainty metrics", header=["metric", "value"], rows=rows)


def build_referral_table(report: Report) -> Table:
    def format_row(rate: str, ranking: str) -> list[str]:
        metrics = report["referral"][ranking][rate]
        interval = formatting.get_interval(report, "referral", ranking, rate, "severity_removed")
        return [
            f"{float(rate):.0%}",
            wording.RANKING_NAMES[ranking],
            format_rate(metrics["severity_removed"], None if ranking == "random" else interval),
            format_number(metrics["severity_remaining"]),
            format_rate(metrics["positives_referred"]),
            f"{metrics['misses_left']:,.0f}",
        ]

    rates, rankings = ("0.1", DEFAULT_REFERRAL_KEY, "0.3"), report.get("referral", {})
    rows = [format_row(rate, ranking) for rate in rates for ranking in rankings]
    header = ["referral rate", "ranking", "severity removed", "residual severity"]
    header += [f"{wording.describe_positives(report)} referred", "residual misses"]
    title = "Selective prediction by referral rate"
    return Table(title=title, header=header, rows=rows, text_columns=2)


def build_ranking_difference_table(report: Report) -> Table:
    rows = [
        [wording.RANKING_NAMES[name], format_rate(paired["difference"], paired["interval"], "+")]
        for name, paired in (formatting.get_interval(report, "referral_against") or {}).items()
    ]
    title = "Severity removed at 20% referral: expected severity minus each other ranking"
    return Table(title=title, header=["ranking", "difference"], rows=rows)


def build_ood_table(report: Report) -> Table:
    """Tabulates the OOD flag's rate and each score's AUROC. The flag uses the first score."""
    conditions, rows = report.get("unfamiliar", {}), []
    keys = {key for result in conditions.values() for key in result}
    keys |= {key for result in conditions.values() for key in result.get("detection", ())}
    scores = {key: title for key, title in _OOD_SCORES.items() if key in keys}
    for name, result in conditions.items():
        flag_rate = [f"{result['flagged']:.0%}"] if "flagged" in result else []
        aurocs = (format_detection(get_nested(result, "detection", key)) for key in scores)
        rows.append([wording.format_condition(name), *flag_rate, *aurocs])
    header = ["condition", *["flag rate"] * ("flagged" in keys), *scores.values()]
    return Table(title="OOD detection AUROC by score", header=header, rows=rows)


def format_detection(detection: Detection | None) -> str:
    return format_number(detection["auroc"], detection["interval"], 2) if detection else ""


def build_corruption_table(report: Report) -> Table:
    conditions, rows = report.get("unfamiliar", {}), []
    keys = {key for result in conditions.values() for key in result}
    titles = {key: title for key, title in _CORRUPTION_METRICS.items() if key in keys}
    variances = {key: f"{key} variance" for key in ("aleatoric", "epistemic") if key in keys}
    for name, result in conditions.items():
        values = [format_number(get_nested(result, key)) if key in result else "" for key in titles]
        values += [format_significant(get_nested(result, key)) for key in variances]
        rows.append([wording.format_condition(name), *values])
    header = ["condition", *titles.values(), *variances.values()]
    return Table(title="Performance under corruption", header=header, rows=rows)


def build_localization_table(report: Report) -> Table:
    if not (localization := report.get("localisation")):
        return Table()
    methods = localization["peak"], localization["centre"]
    overall = (format_rate(method["hit_rate"], method["interval"]) for method in methods)
    rows = [[f"all {localization['findings']:,} findings", *overall]]
    for label in methods[0]["per_label"]:
        rows.append([label, *(format_rate(method["per_label"][label]) for method in methods)])
    return Table(header=["label", "hit rate: map peak", "hit rate: image center"], rows=rows)


def build_inference_table(report: Report) -> Table:
    """Tabulates β and σ, which show whether a posterior was learned, and MCMC's R-hat."""

    def format_sigma(sigma: dict[str, Any]) -> str:
        low, median, high = (sigma["over_prior"][key] for key in ("10%", "50%", "90%"))
        values = sigma["start_over_prior"], median, low, high, sigma["mean_log_move"]
        return (
            "from {} of the prior's to a median of {} (10% to 90%: {} to {}); log σ moved by {} on "
            "average, over {count:,} weights"
        ).format(*map(format_significant, values), count=sigma["count"])

    formats: dict[str, tuple[str, Callable[[Any], str]]] = {
        "beta": ("KL weight β", lambda beta: f"{beta:g}" + " (tempered)" * (beta < 1)),
        "head_beta": ("β in the head", _format_setting),
        "kl_per_image": ("KL per example", _format_setting),
        "sigma": ("σ", format_sigma),
        "r_hat": ("R-hat (converged below 1.01)", _format_setting),
    }
    rows = []
    for key, value in report.get("inference", {}).items():
        title, formatter = formats.get(key, (key.replace("_", " "), _format_setting))
        rows.append([title, formatter(value)])
    return Table(title="Inference", rows=rows, text_columns=2)


def build_settings_table(report: Report) -> Table:
    """Tabulates what reproduces the analysis: the dataset, the costs and a run's full config."""
    settings: dict[str, object] = {
        "dataset": get_nested(report, "data", "name"),
        "credit": get_nested(report, "data", "credit"),
        "unit of analysis": wording.get_unit(report),
        "decision rule": wording.RULE_DESCRIPTIONS[report["default_rule"]],
        "misclassification costs": "cost matrix" if report["costs"] == "matrix" else "hierarchy",
        "miss cost": report["miss_cost"] if wording.is_multi_label(report) else None,
        "harms": report.get("harms"),
        "bootstrap seed": formatting.get_interval(report, "seed"),
    }
    for name, section in report.get("settings", {}).items():
        if isinstance(section, dict):
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            settings[name] = section
    settings.pop("evaluation.rule", None)
    rows = _format_settings(settings)
    return Table(title="Data and settings", header=["setting", "value"], rows=rows, text_columns=2)


def build_environment_table(report: Report) -> Table:
    values = {key: report.get(key) for key in ("model", "pretrained", "loss", "seed")}
    values |= report.get("timing", {}) | report.get("environment", {})
    rows = _format_settings({key.replace("_", " "): value for key, value in values.items()})
    return Table(title="Model and environment", rows=rows, text_columns=2)


def _format_settings(settings: dict[str, object]) -> list[list[str]]:
    empty: tuple[object, ...] = None, "", {}, []
    return [[key, _format_setting(value)] for key, value in settings.items() if value not in empty]


def _format_setting(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_setting(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_format_setting, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)
