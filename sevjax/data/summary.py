"""Summarizes a data set as a table of counts and as a grid of sample images."""

import os
import textwrap
from typing import Any

import numpy as np

from sevjax.data.dataset import Dataset
from sevjax.data.options import FEATURE_SOURCES
from sevjax.files.storage import replace_atomically
from sevjax.schemas.report import DatasetSummary

BAR_WIDTH = 24
GRID_COLUMN_COUNT = 8
GRID_ROW_COUNTS = {"train": 3, "validation": 1, "test": 1}


def format_counts(summary: DatasetSummary) -> str:
    """Formats `Dataset.build_summary()` as a table of image, patient and label counts by split."""
    splits = list(summary["sizes"])
    counts = summary["label_counts"]
    labels = list(counts["train"])
    width = max(map(len, [*labels, "unknown labels"]))
    totals = {label: sum(counts[split][label] for split in splits) for label in labels}

    def format_row(name: str, values: list[Any], bar: str = "") -> str:
        columns = "".join(f"{value:>12{',' * isinstance(value, int)}}" for value in values)
        return f"{name:<{width}}{columns}  {bar}".rstrip()

    task = "multi-label" if summary["multi_label"] else "single-label"
    input_type = "grayscale" if summary["channels"] == 1 else "RGB"
    if summary["name"] in FEATURE_SOURCES:
        input_type = f"{summary['channels']:,} features"
    lines = [f"{summary['name']}: {task}, {input_type}, fingerprint {summary['fingerprint']}"]
    lines += ["", format_row("", splits), format_row("images", list(summary["sizes"].values()))]
    lines += [format_row("patients", list(summary["patients"].values())), ""]
    for label in labels:
        bar = "#" * -(-BAR_WIDTH * totals[label] // max(1, *totals.values()))
        lines.append(format_row(label, [counts[split][label] for split in splits], bar))
    unknown = [sum(summary["unknown_counts"][split].values()) for split in splits]
    if any(unknown):
        lines += ["", format_row("unknown labels", unknown)]
    notes = [f"Left out: {count:,} {reason}." for reason, count in summary["left_out"].items()]
    for split in splits:
        if absent := [label for label in labels if not counts[split][label]]:
            notes.append(f"The {split} split has no case of {', '.join(absent)}.")
    if summary["credit"]:
        notes.append(f"Data: {summary['credit']}")
    if summary["notice"]:
        notes.append(summary["notice"])
    return "\n".join([*lines, "", *notes]).rstrip()


def save_contact_sheet(dataset: Dataset, path: str | os.PathLike[str]) -> None:
    """Saves a figure of evenly spaced decoded images from each split, with their labels."""
    from matplotlib.figure import Figure  # Slow to import, and not needed for the counts.

    row_counts = list(GRID_ROW_COUNTS.values())
    figure = Figure((1.7 * GRID_COLUMN_COUNT, 2.1 * sum(row_counts)), layout="constrained")
    panels = figure.subfigures(len(row_counts), squeeze=False, height_ratios=row_counts)
    for panel, (name, split) in zip(panels.flat, dataset.splits.items(), strict=True):
        panel.suptitle(f"{name}: {len(split):,} images", x=0.005, ha="left", weight="bold")
        grid = panel.subplots(GRID_ROW_COUNTS[name], GRID_COLUMN_COUNT, squeeze=False).ravel()
        for axes in grid:
            axes.set_axis_off()
        indices = np.linspace(0, len(split) - 1, min(len(grid), len(split))).astype(int)
        images, targets = split.get_images(indices), split.targets[indices]
        for axes, image, target in zip(grid, images, targets, strict=False):
            axes.imshow(image.squeeze(), cmap="gray", vmin=0, vmax=255)
            names = ", ".join(dataset.labels[index] for index in np.flatnonzero(target > 0.5))
            caption = textwrap.fill(names or "no label", 26, max_lines=2, placeholder=" …")
            axes.set_title(caption, fontsize=8, parse_math=False)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
