"""Figure style, axes and panel grids. Margins are fixed in inches: automatic layout is slow."""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from sevjax.reporting.formatting import sanitize_text

# Sizes are in inches. `CHARACTER_WIDTH` is the approximate mean width of a character.
HALF_WIDTH, FULL_WIDTH, ROW_HEIGHT, CHARACTER_WIDTH = 4.6, 9.4, 0.2, 0.071
_MAX_NAME_LENGTH = 30
# The Okabe-Ito palette, which most color-blind readers can distinguish.
COLORS = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"
BLUE, RED, GREEN, AMBER = COLORS[:4]
BLACK, GRAY, LIGHT_GRAY = "#222222", "#777777", "#c9ced4"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": BLACK,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "sevjax",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "xtick.labelcolor": BLACK,
    "ytick.labelcolor": BLACK,
    "legend.frameon": False,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "lines.markersize": 4,
}
_PANEL_COLUMNS, MAX_PANELS = 7, 21
_PANEL_FRAME = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])


class Plot(NamedTuple):
    """A figure with its title and caption. `name` is the stem of its file names."""

    name: str
    title: str
    caption: str
    figure: Figure

    @property
    def is_wide(self) -> bool:
        return self.figure.get_figwidth() > HALF_WIDTH

    def render_svg(self) -> str:
        """Returns an inline `<svg>` element, whose text Matplotlib has escaped."""
        buffer, metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Format", "Type"))
        self.figure.savefig(buffer, format="svg", metadata=metadata)
        element = buffer.getvalue()[buffer.getvalue().index("<svg") :]
        # Every figure numbers its groups from 1, but the ids within a page must be unique.
        return re.sub(r'<g id="\w+"', "<g", element)


@contextlib.contextmanager
def use_style() -> Iterator[None]:
    """Overrides the user's Matplotlib settings. Create and save figures within this context."""
    defaults: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if "." in key}
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():
        # The browser renders SVG text, and has fonts for the scripts that Matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def shorten_name(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Elides the middle of `name`, since long names often differ only at one end."""
    name, tail = sanitize_text(name), max_length // 3
    return name if len(name) <= max_length else f"{name[: max_length - tail - 1]}…{name[-tail:]}"


def create_axes(
    x_label: str,
    y_label: str = "",
    width: float = HALF_WIDTH,
    height: float = 2.6,
    left: float = 0.8,
    top: float = 0.12,
) -> tuple[Figure, Axes]:
    """Creates a figure `width` wide, with one axes `height` high and margins `left` and `top`."""
    bottom, axes_width = 0.5, width - left - 0.2
    figure = Figure((width, total := bottom + height + top))
    axes = figure.add_axes((left / width, bottom / total, axes_width / width, height / total))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_label_coords(0.5, -0.3 / height)
    axes.yaxis.set_label_coords(-0.62 / axes_width, 0.5)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return figure, axes


def create_rows(
    names: Sequence[str], x_label: str, width: float = HALF_WIDTH
) -> tuple[Figure, Axes]:
    """Creates axes whose rows y = 0, 1, … run from the top down, each labeled on the left."""
    names = [shorten_name(name, _MAX_NAME_LENGTH if width == HALF_WIDTH else 48) for name in names]
    left = 0.25 + CHARACTER_WIDTH * max(map(len, names))
    figure, axes = create_axes(x_label, "", width, max(ROW_HEIGHT * len(names), 0.8), left, top=0.3)
    axes.set(yticks=[], ylim=(len(names) - 0.4, -0.6))
    transform = axes.get_yaxis_transform()
    for row, name in enumerate(names):
        axes.text(-0.07 / (width - left), row, name, ha="right", va="center", transform=transform)
    return figure, axes


def draw_bars(
    axes: Axes, lengths: ArrayLike, color: Any, starts: ArrayLike = 0, label: str | None = None
) -> None:
    """Draws one horizontal bar per row, as a single artist."""
    start, end = np.broadcast_arrays(starts, np.add(starts, lengths))
    rows = np.arange(len(end))
    corners = [(start, rows - 0.36), (end, rows - 0.36), (end, rows + 0.36), (start, rows + 0.36)]
    polygons = list(np.moveaxis(np.array(corners, float), -1, 0))
    axes.add_collection(PolyCollection(polygons, facecolors=color, label=label), autolim=False)


def draw_lines(axes: Axes, lines: Any, color: str, width: float) -> None:
    """Draws each [P, 2] array of `lines`, as a single artist that leaves the limits unchanged."""
    axes.add_collection(LineCollection(list(lines), colors=color, linewidths=width), autolim=False)


def draw_intervals(axes: Axes, intervals: Sequence[Sequence[float] | None]) -> None:
    lines = [[(bound, row) for bound in bounds] for row, bounds in enumerate(intervals) if bounds]
    draw_lines(axes, lines, BLACK, 1.1)


def annotate_bars(axes: Axes, ends: Sequence[float], texts: Sequence[str]) -> None:
    """Writes a text after each row's bar, and extends the x-axis to fit the texts."""
    max_end, inches = max(ends) or 1, axes.bbox.width / axes.figure.dpi
    text_fraction = min((CHARACTER_WIDTH * max(map(len, texts)) + 0.05) / inches, 0.5)
    axes.set_xlim(0, max_end / (1 - text_fraction))
    for row, (end, text) in enumerate(zip(ends, texts, strict=True)):
        axes.text(end + 0.05 * max_end / inches, row, text, va="center", size=8, color=GRAY)


def add_legend(axes: Axes, columns: int = 4) -> None:
    """Adds a legend at the top right of the figure, whose `top` margin must fit it."""
    axes.figure.legend(loc="upper right", ncols=columns, borderaxespad=0.1, borderpad=0.2)


def annotate_points(axes: Axes, points: ArrayLike, names: Sequence[str], limit: int = 30) -> None:
    """Labels the first `limit` of `points` [N, 2], skipping a name that would overlap anything."""
    axes.autoscale_view()
    inches = axes.transData.transform(np.asarray(points, float)) / axes.figure.dpi
    low, high = axes.bbox.get_points() / axes.figure.dpi
    occupied, half_height = np.hstack([inches - 0.035, inches + 0.035]), 0.06
    for point, name in zip(inches[:limit], map(shorten_name, names), strict=False):
        width = CHARACTER_WIDTH * 0.9 * len(name)
        offsets = [(0.08, 0), (-0.08 - width, 0), (-width / 2, 0.11), (-width / 2, -0.11)]
        for offset in *offsets, (0.03, 0.1), (0.03, -0.1), (-width, 0.1), (-width, -0.1):
            x, y = point + offset
            start, end = np.array([x, y - half_height]), np.array([x + width, y + half_height])
            overlaps = np.all((start < occupied[:, 2:]) & (end > occupied[:, :2]), axis=1).any()
            if not overlaps and np.all(start >= low) and np.all(end <= high + 0.1):
                occupied = np.vstack([occupied, [*start, *end]])
                # Anchor the edge nearest the point, since `width` is only an estimate.
                edge = 0 if offset[0] > 0 else 1 if offset[0] == -width / 2 else 2
                align, anchor = ("left", "center", "right")[edge], x + edge * width / 2
                transform = axes.get_figure(root=True).dpi_scale_trans  # type: ignore[union-attr]
                axes.text(anchor, y, name, size=8, ha=align, va="center", transform=transform)
                break


def create_panels(
    labels: Sequence[str], x_label: str, y_label: str
) -> tuple[Figure, Axes, np.ndarray]:
    """Creates a titled unit square per label, and also returns their lower left corners [L, 2].

    The panels share one axes, since each axes takes 50 ms to create.
    """
    row_count = math.ceil(len(labels) / _PANEL_COLUMNS)
    column_count = max(math.ceil(len(labels) / row_count), 4)
    x_step, y_step, margin, inches = 1.14, 1.3, 0.35, FULL_WIDTH
    width, height = margin + x_step * column_count, margin + y_step * row_count
    if len(labels) == 1:
        width, inches = 2, HALF_WIDTH
    figure = Figure((inches, inches * height / width))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-margin, width - margin))
    axes.set(ylim=(-margin, height - margin))
    axes.set_axis_off()
    rows, columns = np.divmod(np.arange(len(labels)), column_count)
    corners = np.column_stack([x_step * columns, y_step * (row_count - 1 - rows)])
    draw_lines(axes, corners[:, None] + _PANEL_FRAME, LIGHT_GRAY, 0.8)
    max_length = 18 * _PANEL_COLUMNS // column_count
    for (x, y), label in zip(corners, labels, strict=True):
        axes.text(x, y + 1.06, shorten_name(label, max_length), size=8)
    axes.text(0, -0.1, f"{x_label}, from 0 to 1", va="top")
    axes.text(-0.1, 0, y_label, rotation=90, ha="right", va="bottom")
    return figure, axes, corners
