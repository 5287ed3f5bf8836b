"""The public function that writes a report or a grid as an HTML page and figure files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sevjax.errors import InputError
from sevjax.files.storage import write_text
from sevjax.reporting.page import build_page


def write_page(
    path: str | os.PathLike[str] | None,
    content: Mapping[str, Any],
    figures: str | os.PathLike[str] | None = None,
    show_ids: bool = False,
) -> None:
    """Writes a report or a grid as one self-contained HTML file.

    Args:
      path: The HTML file, or None to write only the figures.
      content: The result of `sevjax.score`, or a stored report or grid.
      figures: A directory in which to save each figure as SVG and PDF.
      show_ids: Whether to show worst cases' ids and paths in notes, which may identify patients.
    """
    if figures and Path(figures).is_file():
        raise InputError(f"`figures` (--figures) must be a directory, but {figures} is a file.")
    page = build_page(content, show_ids)
    if path:
        write_text(path, page.render_html())
    if figures:
        page.save_figures(figures)
