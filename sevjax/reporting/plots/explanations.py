"""Plots an image beside each model's sampled probabilities and class activation maps."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from sevjax.files.storage import replace_atomically
from sevjax.reporting.plots.canvas import COLORS

_MAX_LABELS, _PANEL_INCHES = 16, 3.0


class Explanation(NamedTuple):
    """A model's [T, L] sampled probabilities for one image, and its [T, H, W, L] maps if any.

    The maps cover the fraction `coverage` of the image's width and height, from its top left.
    """

    name: str
    samples: np.ndarray
    maps: np.ndarray | None
    coverage: float


class ExplainedImage(NamedTuple):
    """A uint8 [S, S, C] image and each model's explanation of it.

    Attributes:
      true_labels: The ground-truth labels, if known.
      map_label: The label whose maps are drawn. Defaults to the first model's most probable.
      boxes: That label's bounding boxes (x, y, width, height), as fractions of the image size.
    """

    image: np.ndarray
    explanations: Sequence[Explanation]
    true_labels: Collection[str] = ()
    map_label: str | None = None
    boxes: Sequence[Sequence[float]] = ()


def save_explanations(
    path: str | os.PathLike[str], labels: Sequence[str], cases: Sequence[ExplainedImage]
) -> None:
    """Saves a figure with one row per case, in the format given by the suffix of `path`."""
    maps = [model.maps for model in cases[0].explanations if model.maps is not None]
    map_count = sum(min(len(samples), 2) for samples in maps)  # The mean, and the SD if sampled.
    size = _PANEL_INCHES * (2.5 + map_count), (_PANEL_INCHES + 0.4) * len(cases)
    figure = Figure(figsize=size, layout="constrained")
    for row, case in zip(figure.subfigures(len(cases), squeeze=False).flat, cases, strict=True):
        _draw_case(row, labels, case)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=80)


def _draw_case(row: SubFigure, labels: Sequence[str], case: ExplainedImage) -> None:
    mean_probabilities = case.explanations[0].samples.mean(0)
    index = labels.index(case.map_label) if case.map_label else mean_probabilities.argmax()
    overlays = []
    for model in case.explanations:
        if model.maps is not None:
            maps = model.maps[..., index]
            overlays.append((model, labels[index], maps.mean(0), "inferno"))
            if len(maps) > 1:
                overlays.append((model, "SD over samples", maps.std(0), "viridis"))
    widths = [1, 1.2] + [1] * len(overlays)
    image_axes, sample_axes, *map_axes = row.subplots(1, len(widths), width_ratios=widths)
    _draw_image(image_axes, case, "Image")
    _draw_samples(sample_axes, labels, case)
    for axes, (model, title, values, cmap) in zip(map_axes, overlays, strict=True):
        _draw_image(axes, case, f"{title}\n{model.name}")
        extent = 0, model.coverage, model.coverage, 0
        heatmap = axes.imshow(values, cmap=cmap, alpha=0.45, interpolation="bicubic", extent=extent)
        colorbar_axes = axes.inset_axes((0.05, -0.06, 0.9, 0.035))
        row.colorbar(heatmap, colorbar_axes, orientation="horizontal", ticks=MaxNLocator(3))
        colorbar_axes.tick_params(labelsize=8)
        axes.set(xlim=(0, 1), ylim=(1, 0))


def _draw_image(axes: Axes, case: ExplainedImage, title: str) -> None:
    # Images, maps and boxes all use the coordinates of the unit square.
    axes.imshow(case.image.squeeze(), cmap="gray", vmin=0, vmax=255, extent=(0, 1, 1, 0))
    for x, y, width, height in case.boxes:
        axes.add_patch(Rectangle((x, y), width, height, fill=False, color="cyan", zorder=3))
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_axis_off()


def _draw_samples(axes: Axes, labels: Sequence[str], case: ExplainedImage) -> None:
    indices = np.sort(np.argsort(-case.explanations[0].samples.mean(0))[:_MAX_LABELS])
    for model_index, model in enumerate(case.explanations):
        samples, color = model.samples[:, indices], COLORS[model_index % len(COLORS)]
        heights = np.arange(len(indices)) + 0.35 * (model_index - (len(case.explanations) - 1) / 2)
        if len(samples) > 1:
            sample_heights = np.broadcast_to(heights, samples.shape)
            axes.scatter(samples, sample_heights, s=10, color=color, alpha=0.25, linewidths=0)
        axes.scatter(samples.mean(0), heights, marker="|", s=90, color=color, label=model.name)
    names = [labels[index] + " ✓" * (labels[index] in case.true_labels) for index in indices]
    axes.set_yticks(range(len(indices)), names, fontsize=9, parse_math=False)
    axes.set(xlim=(-0.02, 1.02), ylim=(len(indices) - 0.4, -0.6))
    axes.set_xlabel("Probability: samples and their mean", fontsize=9)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=9, frameon=False)
    axes.grid(axis="x", alpha=0.3)
