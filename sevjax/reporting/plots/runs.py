"""Plots that compare the runs of a grid."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import PercentFormatter

from sevjax.reporting import grid_tables
from sevjax.reporting.formatting import get_rule_metrics, rank_labels
from sevjax.reporting.grid_tables import GridJson, get_severity, get_severity_interval
from sevjax.reporting.plots import canvas
from sevjax.reporting.plots.canvas import Plot

_MAX_RUNS, _MAX_LABELS = 60, 20
_MARKERS = "osD^vP"
_BASELINE_MARKERS = {"flat_threshold": "s", "threshold": "^", "argmax": "^"}
_SEVERITY_LABEL = "Severity per example"


def plot_run_auroc_against_severity(rows: Sequence[GridJson]) -> Plot | None:
    """Plots Fig. 3 of Srivastava & Mishra."""
    rows = [row for row in _rank_runs(rows) if row["report"]["auroc"]["macro"] is not None]
    if not rows:
        return None
    # Markers encode the first of these keys that has between 2 and 6 distinct values.
    keys = "loss", "inference", "model"
    key = max(keys, key=lambda key: 1 < len({row[key] for row in rows}) <= 6)
    points = np.array([(row["report"]["auroc"]["macro"], get_severity(row)) for row in rows])
    figure, axes = canvas.create_axes("AUROC", _SEVERITY_LABEL, canvas.FULL_WIDTH, 3.8, top=0.3)
    for index, category in enumerate(sorted({row[key] for row in rows})):
        selected = points[[row[key] == category for row in rows]]
        color, marker = canvas.COLORS[index % 6], _MARKERS[(index + index // 6) % 6]
        label = f" {canvas.shorten_name(category, 16)}"
        axes.plot(*selected.T, marker, color=color, markersize=6, label=label)
    axes.margins(0.1)
    canvas.annotate_points(axes, points, [row["name"] for row in rows])
    canvas.add_legend(axes, 8)
    caption = (
        f"One point per run, marked by its {key}; lower right is better. The axes are zoomed in, "
        "so judge a difference by the confidence intervals below."
    )
    title = "AUROC against severity"
    return Plot(name="auroc_against_severity", title=title, caption=caption, figure=figure)


def plot_severity_by_run(rows: Sequence[GridJson]) -> Plot:
    runs = _rank_runs(rows)[:_MAX_RUNS]
    names, positions = [run["name"] for run in runs], np.arange(len(runs))
    figure, axes = canvas.create_rows(names, _SEVERITY_LABEL, canvas.FULL_WIDTH)
    for position in positions[::2]:
        axes.axhspan(position - 0.5, position + 0.5, color="#f3f5f7", linewidth=0, zorder=0)
    intervals = [get_severity_interval(run["report"]) for run in runs]
    canvas.draw_intervals(axes, intervals)
    axes.update_datalim([(end, 0) for interval in intervals for end in interval or ()] or [(0, 0)])
    rules, title = grid_tables.join_default_rules(runs), "Severity by run and decision rule"
    axes.plot(list(map(get_severity, runs)), positions, "o", color=canvas.BLUE, label=rules, ms=6)
    for (rule, marker), color in zip(_BASELINE_MARKERS.items(), canvas.COLORS[1:], strict=False):
        per_run = [run["report"]["rules"].get(rule, {}).get("severity") for run in runs]
        costs = np.array(per_run, float)
        if np.isfinite(costs).any():
            axes.plot(costs, positions, marker, color=color, fillstyle="none", label=rule)
    canvas.add_legend(axes)
    caption = f"Lower is better. A line is the 95% CI under the rule {rules}."
    caption += _describe_omitted_runs(rows)
    return Plot(name="severity_by_run", title=title, caption=caption, figure=figure)


def plot_label_severity_by_run(rows: Sequence[GridJson]) -> Plot:
    """Plots Fig. 4 of Srivastava & Mishra. All runs must have the same labels."""
    reports = [run["report"] for run in _rank_runs(rows)[:_MAX_RUNS]]
    labels = list(rank_labels(reports[0]))[:_MAX_LABELS]
    per_label = [get_rule_metrics(report)["per_label"] for report in reports]
    costs = np.array([[metrics[label]["severity"] for metrics in per_label] for label in labels])
    figure, axes = canvas.create_rows(labels, _SEVERITY_LABEL)
    ranges = [[(min(values), row), (max(values), row)] for row, values in enumerate(costs)]
    canvas.draw_lines(axes, ranges, canvas.LIGHT_GRAY, 1)
    positions = np.arange(len(labels))
    run_positions = positions.repeat(len(reports))
    axes.plot(costs.ravel(), run_positions, "|", color=canvas.GRAY, label="each run")
    axes.plot(costs[:, 0], positions, "o", color=canvas.BLUE, label="least severe run")
    axes.set_xlim(left=0)
    canvas.add_legend(axes)
    caption = "Each label's contribution to a run's severity." + _describe_omitted_runs(rows)
    if len(labels) < len(reports[0]["labels"]):
        caption += f" These are the {len(labels)} costliest labels."
    return Plot(name="severity_by_label", title="Severity by label", caption=caption, figure=figure)


def plot_referral_by_run(rows: Sequence[GridJson]) -> Plot | None:
    if not (runs := [row for row in _rank_runs(rows) if "referral" in row["report"]][:_MAX_RUNS]):
        return None
    y_label = "Residual severity per example"
    figure, axes = canvas.create_axes("Referral rate", y_label, canvas.FULL_WIDTH, top=0.45)
    for index, run in enumerate(runs):
        by_rate = run["report"]["referral"]["expected_severity"]
        residuals = (metrics["severity_remaining"] for metrics in by_rate.values())
        rates, severities = [0, *map(float, by_rate), 1], [get_severity(run), *residuals, 0]
        (line,) = axes.plot(rates, severities, color=canvas.LIGHT_GRAY, zorder=1)
        if index < len(canvas.COLORS):
            label = f" {canvas.shorten_name(run['name'])}"
            line.set(color=canvas.COLORS[index], label=label, zorder=9 - index)
    axes.set(xlim=(0, 1), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    canvas.add_legend(axes, 3)
    caption = "The examples of highest expected severity go to a person, assumed to make no errors."
    if len(runs) > len(canvas.COLORS):
        caption += f" The {len(canvas.COLORS)} runs of least severity are in color."
    return Plot(name="referral", title="Risk-referral curves", caption=caption, figure=figure)


def _rank_runs(rows: Sequence[GridJson]) -> list[GridJson]:
    return sorted(rows, key=get_severity)


def _describe_omitted_runs(rows: Sequence[GridJson]) -> str:
    return f" These are the best {_MAX_RUNS} of {len(rows):,} runs." * (len(rows) > _MAX_RUNS)
