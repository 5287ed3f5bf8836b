"""The structure of a page, and its rendering as one HTML file and as figure files."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from sevjax.files.storage import replace_atomically
from sevjax.reporting.formatting import Table
from sevjax.reporting.plots.canvas import Plot, use_style
from sevjax.reporting.wording import Statement, Tile

# Without a date, the same figure always gives the same bytes.
_FIGURE_METADATA = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


class Section(NamedTuple):
    """Plots, tables and collapsed tables. A collapsed section shows its title until clicked."""

    title: str
    text: str
    plots: Sequence[Plot]
    tables: Sequence[Table]
    collapsed_tables: Sequence[Table]
    is_collapsed: bool = False


class Page(NamedTuple):
    """The variables of the HTML template. The plots must be created within `use_style()`."""

    title: str
    subtitle: str
    notices: Sequence[str]
    tiles: Sequence[Tile]
    overview: Sequence[Statement]
    sections: Sequence[Section]
    footnotes: Sequence[str]

    @use_style()
    def render_html(self) -> str:
        sections = [
            part for part in self.sections if part.plots or part.tables or part.collapsed_tables
        ]
        return _load_template().render(self._replace(sections=sections)._asdict())

    @use_style()
    def save_figures(self, directory: str | os.PathLike[str]) -> None:
        for plot in (plot for section in self.sections for plot in section.plots):
            for suffix, metadata in _FIGURE_METADATA.items():
                path = Path(directory) / f"{plot.name}.{suffix}"
                with replace_atomically(path) as temporary_path:
                    plot.figure.savefig(temporary_path, metadata=metadata)


def build_section(
    title: str, text: str, blocks: Sequence[Plot | Table | None], collapsed: Sequence[Table] = ()
) -> Section:
    """Returns a section of `blocks` and `collapsed` tables, without None and empty tables."""
    plots = [block for block in blocks if isinstance(block, Plot)]
    tables = [block for block in blocks if isinstance(block, Table) and block.rows]
    collapsed = [table for table in collapsed if table.rows]
    return Section(title=title, text=text, plots=plots, tables=tables, collapsed_tables=collapsed)


@functools.cache
def _load_template() -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("sevjax.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    ).get_template("page.html")
