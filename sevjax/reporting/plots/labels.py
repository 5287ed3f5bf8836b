"""Plots by label and hierarchy node: ROC curves, and Srivastava & Mishra's Fig. 1 and 3 to 5."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.transforms import blended_transform_factory

from sevjax.core.metrics import select_labels_by_auroc
from sevjax.reporting import wording
from sevjax.reporting.formatting import get_rule_metrics, rank_labels
from sevjax.reporting.plots import canvas
from sevjax.reporting.plots.canvas import Plot
from sevjax.schemas.report import Node, Report

_MAX_BARS = 25
_MAX_NODES, _PRUNED_NODES = 130, 60
_INDENT_INCHES, _MAX_INDENT_INCHES = 0.2, 1.6


def plot_severity_by_label(report: Report) -> Plot:
    ranked, total = rank_labels(report), get_rule_metrics(report)["severity"] or 1
    labels = list(ranked)[:_MAX_BARS]
    costs = [ranked[label]["severity"] for label in labels]
    figure, axes = canvas.create_rows(labels, f"Severity per {wording.get_unit(report)}")
    canvas.draw_bars(axes, costs, canvas.RED)
    canvas.annotate_bars(axes, costs, [f"{cost / total:.1%}" for cost in costs])
    caption = "Each label's contribution to the total. Frequent labels tend to contribute more."
    caption += _describe_omitted_labels(report, "costliest")
    return Plot(name="severity_by_label", title="Severity by label", caption=caption, figure=figure)


def plot_label_counts(report: Report) -> Plot:
    splits = report.get("data", {}).get("label_counts") or {"scored": report["positives"]}
    totals = {label: sum(counts[label] for counts in splits.values()) for label in report["labels"]}
    labels = sorted(totals, key=lambda label: -totals[label])[:_MAX_BARS]
    figure, axes = canvas.create_rows(labels, "Positive examples")
    ends = np.zeros(len(labels), int)
    for (split, counts), color in zip(splits.items(), canvas.COLORS[::-1], strict=False):
        lengths = [counts[label] for label in labels]
        canvas.draw_bars(axes, lengths, color, ends, split)
        ends = ends + lengths
    canvas.annotate_bars(axes, ends.tolist(), [f"{end:,}" for end in ends])
    if len(splits) > 1:
        canvas.add_legend(axes)
    caption = "Metrics of rare labels are imprecise."
    caption += _describe_omitted_labels(report, "commonest")
    return Plot(name="label_counts", title="Label counts", caption=caption, figure=figure)


def _describe_omitted_labels(report: Report, criterion: str) -> str:
    count = len(report["labels"])
    return f" These are the {_MAX_BARS} {criterion} of {count:,}." if count > _MAX_BARS else ""


def plot_auroc_against_severity(report: Report) -> Plot | None:
    aurocs, ranked = report["auroc"]["per_label"], rank_labels(report)
    if len(labels := [label for label in ranked if aurocs[label] is not None]) < 2:
        return None
    points = np.array([(aurocs[label], ranked[label]["severity"]) for label in labels])
    y_label, title = f"Severity per {wording.get_unit(report)}", "AUROC against severity"
    figure, axes = canvas.create_axes("AUROC", y_label, canvas.FULL_WIDTH, 2.8)
    axes.plot(*points.T, "o", color=canvas.BLUE, alpha=1 if len(labels) < 200 else 0.4)
    axes.margins(0.08)
    axes.set_ylim(bottom=0)
    canvas.annotate_points(axes, points, labels)
    caption = (
        "One point per label; lower right is better. AUROC measures how well the model ranks "
        "examples, and severity the cost of its decisions: a label can do well on only one."
    )
    return Plot(name="auroc_against_severity", title=title, caption=caption, figure=figure)


def plot_roc_curves(report: Report) -> Plot | None:
    if not (roc := report.get("curves", {}).get("roc")):
        return None
    aurocs = {label: report["auroc"]["per_label"][label] for label in roc["recall"]}
    if not (labels := select_labels_by_auroc(aurocs, canvas.MAX_PANELS)):
        return None
    caption = (
        "A curve nearer the upper left corner is better; the diagonal is chance. The number is the "
        "AUROC, and the dot is the operating point of the model's decisions."
    )
    if len(labels) < sum(auroc is not None for auroc in report["auroc"]["per_label"].values()):
        caption += f" These {len(labels)} labels are evenly spaced from the best to the worst."
    if wording.is_binary(report):  # The curves of two classes mirror each other.
        labels = wording.list_findings(report)[-1:]
    x_label = "False positive rate (1 − specificity)"
    figure, axes, corners = canvas.create_panels(labels, x_label, "Sensitivity")
    rates = [0, *roc["false_alarm_rate"]]
    curves = [np.transpose([rates, [0, *roc["recall"][label]]]) for label in labels]
    canvas.draw_lines(axes, corners[:, None] + np.array([(0, 0), (1, 1)]), canvas.LIGHT_GRAY, 0.8)
    canvas.draw_lines(axes, corners[:, None] + curves, canvas.BLUE, 1.5)
    operating_points = corners + [_compute_operating_point(report, label) for label in labels]
    axes.plot(*operating_points.T, "o", color=canvas.RED)
    for (x, y), label in zip(corners, labels, strict=True):
        axes.text(x + 0.95, y + 0.07, f"{aurocs[label]:.2f}", ha="right", color=canvas.BLUE)
    title = "ROC curves" if len(labels) > 1 else "ROC curve"
    return Plot(name="roc", title=title, caption=caption, figure=figure)


def _compute_operating_point(report: Report, label: str) -> tuple[float, float]:
    """Returns the false positive rate and the sensitivity of `label` under the default rule."""
    known_count = report["examples"] - report["unknown"]["per_label"][label]
    negative_count = known_count - report["positives"][label]
    metrics = get_rule_metrics(report)["per_label"][label]
    return metrics["false_alarms"] / negative_count, metrics["recall"] or 0


def plot_tree(report: Report) -> Plot:
    findings, units = set(wording.list_findings(report)), wording.get_units(report)
    nodes = [node for _, node in wording.select_nodes(report, findings)]
    rows = list(_traverse_tree(_prune_tree(nodes)))
    indent = min(_INDENT_INCHES, _MAX_INDENT_INCHES / max(depth for depth, _ in rows))
    names = [canvas.shorten_name(node["name"], 40) for _, node in rows]
    left = 0.35 + max(
        indent * depth + 1.1 * canvas.CHARACTER_WIDTH * len(name)
        for (depth, _), name in zip(rows, names, strict=True)
    )
    height = max(canvas.ROW_HEIGHT * len(rows), 0.8)
    figure, axes = canvas.create_axes(units.title(), "", canvas.FULL_WIDTH, height, left, top=0.3)
    axes.set(yticks=[], ylim=(len(rows) - 0.4, -0.6))

    transform = blended_transform_factory(figure.dpi_scale_trans, axes.transData)
    branches = []
    node_rows: dict[str | None, float] = {None: -0.9}
    for row, ((depth, node), name) in enumerate(zip(rows, names, strict=True)):
        x, node_rows[node["name"]] = 0.05 + indent * depth, row
        stem = x - 0.75 * indent
        branches.append([(stem, node_rows[node["parent"]] + 0.4), (stem, row), (x - 0.04, row)])
        weight = "bold" if node["height"] else "normal"
        axes.text(x, row, name, va="center", weight=weight, transform=transform)
    lines = LineCollection(branches, colors=canvas.GRAY, linewidths=0.7, clip_on=False)
    lines.set_transform(transform)
    axes.add_collection(lines, autolim=False)

    counts = [(node["misses"], node["positives"], node["false_alarms"]) for _, node in rows]
    misses, positives, false_alarms = np.transpose(counts)
    canvas.draw_bars(axes, positives - misses, canvas.BLUE, label="true positives")
    canvas.draw_bars(axes, misses, canvas.RED, positives - misses, label="false negatives")
    canvas.draw_bars(axes, false_alarms, canvas.LIGHT_GRAY, positives, label="false positives (FP)")
    texts = ["{:,} of {:,} missed, {:,} FP".format(*node_counts) for node_counts in counts]
    canvas.annotate_bars(axes, (positives + false_alarms).tolist(), texts)
    canvas.add_legend(axes)

    title = "Errors by label"
    caption = f"True positives and false negatives sum to the {units} that have the label."
    if any(node["height"] for node in nodes):
        title = "Errors by hierarchy node"
        caption += (
            " An internal node (in bold) is positive if the model predicted any label under it, so "
            "an error at that node is more severe than a confusion within it."
        )
    for label in (label for label in report["labels"] if label not in findings):
        total = report["positives"][label]
        correct = total - get_rule_metrics(report)["per_label"][label]["misses"]
        caption += f" Of {total:,} with {label}, the model predicted that label for {correct:,}."
    if len(rows) < len(nodes):
        caption += f" Of {len(nodes):,} nodes, only those with most errors are drawn."
    return Plot(name="hierarchy", title=title, caption=caption, figure=figure)


def _sort_by_errors(nodes: Sequence[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: (-node["misses"] - node["false_alarms"], node["name"]))


def _prune_tree(nodes: Sequence[Node]) -> Sequence[Node]:
    """Reduces a large tree to the nodes with the most errors and their ancestors."""
    if len(nodes) <= _MAX_NODES:
        return nodes
    nodes_by_name, selected = {node["name"]: node for node in nodes}, dict[str, Node]()
    for node in _sort_by_errors(nodes):
        name = node["name"] if len(selected) < _PRUNED_NODES else None
        while name is not None and name not in selected:
            selected[name], name = nodes_by_name[name], nodes_by_name[name]["parent"]
    return list(selected.values())


def _traverse_tree(nodes: Sequence[Node]) -> Iterator[tuple[int, Node]]:
    """Yields (depth, node) in preorder, with siblings in descending order of error count."""
    children = collections.defaultdict(list)
    for node in _sort_by_errors(nodes):
        children[node["parent"]].append(node)
    stack = [(1, node) for node in reversed(children[None])]
    while stack:
        depth, node = stack.pop()
        yield depth, node
        stack += [(depth + 1, child) for child in reversed(children[node["name"]])]
