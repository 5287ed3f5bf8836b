"""Plots of decision rules, guarantees, calibration, referral, net benefit and training."""

import itertools

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sevjax.reporting import clinical_tables, wording
from sevjax.reporting.formatting import format_number, get_interval
from sevjax.reporting.plots import canvas
from sevjax.reporting.plots.canvas import Plot
from sevjax.schemas.report import CheckedBound, DecisionCurve, Report

_RANKING_STYLES = {
    "expected_severity": (canvas.BLUE, "-"),
    "entropy": (canvas.AMBER, "-"),
    "epistemic": (canvas.GREEN, "-"),
    "random": (canvas.GRAY, "--"),
}
# Sampling noise dominates a calibration bin with fewer predictions than this.
_MIN_BIN_COUNT = 30
# A decision curve's y-axis spans from this fraction of the prevalence below 0 up to the prevalence.
_NEGATIVE_RANGE = 0.15
_ZERO_HEIGHT = _NEGATIVE_RANGE / (1 + _NEGATIVE_RANGE)


def plot_severity_by_rule(report: Report) -> Plot:
    severities = {rule: metrics["severity"] or 0 for rule, metrics in report["rules"].items()}
    rules, costs = sorted(severities, key=severities.__getitem__), sorted(severities.values())
    intervals = [get_interval(report, "rules", rule, "severity") for rule in rules]
    names = [wording.RULE_NAMES[rule] for rule in rules]
    figure, axes = canvas.create_rows(names, f"Severity per {wording.get_unit(report)}")
    default = report["default_rule"]
    colors = [canvas.BLUE if rule == default else canvas.LIGHT_GRAY for rule in rules]
    canvas.draw_bars(axes, costs, colors)
    canvas.draw_intervals(axes, intervals)
    ends = [bounds[1] if bounds else cost for cost, bounds in zip(costs, intervals, strict=True)]
    canvas.annotate_bars(axes, ends, list(map(format_number, costs)))
    descriptions = map(wording.RULE_DESCRIPTIONS.get, rules)
    caption = " ".join(map("“{}” is {}.".format, names, descriptions))
    return Plot(name="rules", title="Severity by decision rule", caption=caption, figure=figure)


def plot_miss_cost(report: Report) -> Plot | None:
    if not (curves := report.get("curves", {}).get("miss_cost")):
        return None
    suffix = f"per 100 {wording.get_units(report)}"
    x_label, y_label = f"False positives {suffix}", f"False negatives {suffix}"
    figure, axes = canvas.create_axes(x_label, y_label, top=0.45)
    (main_rule, points), *baselines = (
        (rule, 100 * np.transpose([errors["false_alarms"], errors["misses"]]))
        for rule, errors in curves["rules"].items()
    )
    axes.plot(*points.T, "o-", color=canvas.BLUE, label=wording.RULE_NAMES[main_rule], zorder=3)
    for rule, baseline_points in baselines:
        axes.plot(*baseline_points.T, "--", color=canvas.GRAY, label=wording.RULE_NAMES[rule])
    if main_rule == report["default_rule"]:
        selected = points[curves["miss_cost"].index(report["miss_cost"])]
        axes.plot(*selected, "o", color=canvas.RED, markersize=8, label="this report", zorder=4)
    axes.margins(0.08)
    axes.set_ylim(bottom=0)
    for miss_cost, (x, y) in zip(curves["miss_cost"], points, strict=True):
        axes.annotate(f"{miss_cost:g}", (x, y), (5, 3), textcoords="offset points", size=8)
    canvas.add_legend(axes, 2)
    caption = (
        "Each point is labeled with its miss cost: the number of false positives that one false "
        "negative is worth. A higher cost gives fewer false negatives and more false positives."
    )
    if curves["examples"] < wording.count_scored(report):
        caption += f" From an evenly spaced sample of {curves['examples']:,} examples."
    title = "False negatives against false positives"
    return Plot(name="miss_cost", title=title, caption=caption, figure=figure)


def plot_guarantee_cost(bound: CheckedBound, number: int) -> Plot | None:
    if bound["observed"] is None:
        return None
    is_rule_out, curve = bound["kind"] == "rule_out", bound["curve"]
    x_label = "Examples left to review" if is_rule_out else "False positives per example"
    figure, axes = canvas.create_axes(x_label, "Miss rate", top=0.3)
    axes.plot(curve["price"], curve["loss"], "-", color=canvas.BLUE, label="other thresholds")
    axes.plot(bound["price"], bound["observed"], "o", color=canvas.RED, label="this policy")
    axes.axhline(bound["allowed"], linestyle="--", color=canvas.GRAY, label="risk bound")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if is_rule_out:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    canvas.add_legend(axes)
    risk, caption = wording.describe_risk(bound), "A stricter guarantee lies lower, and costs more."
    title = risk[0].upper() + risk[1:]
    return Plot(name=f"promise_{number}", title=title, caption=caption, figure=figure)


def plot_calibration(report: Report) -> Plot | None:
    if not (curve := report.get("curves", {}).get("reliability")):
        return None
    counts = np.array(curve["count"])
    points = np.array([curve["predicted"], curve["observed"]], float)
    figure, axes = canvas.create_axes("Predicted probability", "Observed frequency", top=0.45)
    axes.plot([0, 1], [0, 1], "--", color=canvas.GRAY, linewidth=1, label="perfect")
    axes.plot(*points[:, counts >= _MIN_BIN_COUNT], "o-", color=canvas.BLUE, label="this model")
    if (is_sparse := (counts > 0) & (counts < _MIN_BIN_COUNT)).any():
        label = f"bin count < {_MIN_BIN_COUNT}"
        axes.plot(*points[:, is_sparse], "o", color=canvas.BLUE, fillstyle="none", label=label)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    canvas.add_legend(axes)
    scope = "All labels pooled" if wording.is_multi_label(report) else "Each example's top class"
    caption = f"{scope}. Probabilities are too high below the diagonal, and too low above it."
    return Plot(name="reliability", title="Calibration curve", caption=caption, figure=figure)


def plot_referral(report: Report) -> Plot | None:
    if not (curves := report.get("curves", {}).get("referral")):
        return None
    y_label = f"Residual severity per {wording.get_unit(report)}"
    figure, axes = canvas.create_axes("Referral rate", y_label, top=0.45)
    for index, (ranking, metrics) in enumerate(curves["rankings"].items()):
        color, line_style = _RANKING_STYLES[ranking]
        line = curves["share"], np.array(metrics["severity_remaining"], float), line_style
        axes.plot(*line, color=color, label=wording.RANKING_NAMES[ranking], zorder=9 - index)
    axes.set(xlim=(0, 1), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    canvas.add_legend(axes, 2)
    caption = (
        "The highest-ranked examples are referred to a person, who is assumed to make no errors. "
        "Each line is one ranking; a steeper fall is better."
    )
    return Plot(name="referral", title="Risk-referral curves", caption=caption, figure=figure)


def plot_decision_curves(report: Report) -> Plot | None:
    net_benefit = report.get("curves", {}).get("net_benefit")
    if not net_benefit or not (curves := net_benefit["labels"]):
        return None
    labels = sorted(curves, key=lambda label: -report["positives"][label])[: canvas.MAX_PANELS]
    figure, axes, corners = canvas.create_panels(labels, "Threshold probability", "Net benefit")
    thresholds = np.array(net_benefit["threshold"])
    lines: dict[str, list[np.ndarray]] = {"model": [], "treat_all": [], "bands": []}
    for corner, label in zip(corners, labels, strict=True):
        prevalence = report["clinical"][label]["prevalence"] or 1
        for name, points in _scale_decision_curve(curves[label], thresholds, prevalence).items():
            lines[name].append(corner + points)
        text = f"max: {clinical_tables.format_percent(prevalence)}"
        axes.text(corner[0] + 0.97, corner[1] + 0.88, text, size=7, ha="right", color=canvas.GRAY)
    bands = PolyCollection(lines["bands"], facecolors=canvas.BLUE, alpha=0.2)
    axes.add_collection(bands, autolim=False)
    treat_none = corners[:, None] + np.array([(0, _ZERO_HEIGHT), (1, _ZERO_HEIGHT)])
    canvas.draw_lines(axes, treat_none, canvas.GRAY, 0.8)
    canvas.draw_lines(axes, lines["treat_all"], canvas.AMBER, 1.2)
    canvas.draw_lines(axes, lines["model"], canvas.BLUE, 1.5)
    caption = (
        "The model (blue, with its confidence interval) is useful where it lies above both treat "
        "all (orange) and treat none (gray). The top of a panel is a perfect test, whose net "
        f"benefit is the number shown, in true positives per 100 {wording.get_units(report)}."
    )
    if len(labels) < len(curves):
        caption += f" These are the {len(labels)} most frequent labels."
    return Plot(name="decision_curves", title="Decision curves", caption=caption, figure=figure)


def _scale_decision_curve(
    curve: DecisionCurve, thresholds: np.ndarray, prevalence: float
) -> dict[str, np.ndarray]:
    """Returns each line's points [P, 2] on the unit square."""

    def scale_points(x: np.ndarray, benefits: object) -> np.ndarray:
        y = _ZERO_HEIGHT + (1 - _ZERO_HEIGHT) * np.array(benefits) / prevalence
        return np.column_stack([x, np.clip(y, 0, 1)])

    # The treat-all line reaches the bottom of the panel at `max_threshold`.
    max_threshold = prevalence * (1 + _NEGATIVE_RANGE) / (1 + prevalence * _NEGATIVE_RANGE)
    x = np.linspace(0, max_threshold, 12)
    lines = {"model": scale_points(thresholds, curve["model"])}
    lines["treat_all"] = scale_points(x, (prevalence - x) / (1 - x))
    if "intervals" in curve:
        low, high = (scale_points(thresholds, bounds) for bounds in np.array(curve["intervals"]).T)
        lines["bands"] = np.vstack([low, high[::-1]])
    return lines


def plot_learning_curves(report: Report) -> tuple[Plot | None, Plot | None]:
    """Plots the loss and the AUROC by epoch. Either is None with fewer than two values."""
    caption = "Lower is better. A rising validation loss indicates overfitting."
    loss = _plot_history(report, "Loss", caption)
    return loss, _plot_history(report, "AUROC", "Higher is better.")


def _plot_history(report: Report, metric: str, caption: str) -> Plot | None:
    history, validation_key = report.get("history", []), f"validation_{metric.lower()}"
    if sum(validation_key in entry for entry in history) < 2:
        return None
    figure, axes = canvas.create_axes("Epoch", metric, height=2.1, top=0.3)
    epochs = np.arange(1, len(history) + 1)
    groups = itertools.groupby(entry["phase"] for entry in history)
    phases = [(phase, len(list(entries))) for phase, entries in groups]
    boundaries = np.cumsum([length for _, length in phases])[:-1]
    lines = [("nll", "training", canvas.GRAY)] if metric == "Loss" else []
    for key, label, color in *lines, (validation_key, "validation", canvas.BLUE):
        values = np.array([entry.get(key) for entry in history], float)
        # NaN breaks the line between phases.
        line = np.insert(np.array([epochs, values]), boundaries.astype(int), np.nan, axis=1)
        axes.plot(*line, "o-", color=color, label=label, markersize=3)
    is_selected = np.array([entry in report.get("kept_epochs", ()) for entry in history])
    selected = epochs[is_selected], values[is_selected]
    axes.plot(*selected, "o", label="selected", color=canvas.RED, markersize=9, fillstyle="none")
    for boundary in boundaries:
        axes.axvline(boundary + 0.5, color=canvas.LIGHT_GRAY, linewidth=0.8)
    axes.margins(0.08)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    canvas.add_legend(axes)
    if len(phases) > 1:
        caption += f" The phases, in order: {', '.join(phase for phase, _ in phases)}."
    name, title = f"learning_{metric.lower()}", f"{metric} during training"
    return Plot(name=name, title=title, caption=caption, figure=figure)
