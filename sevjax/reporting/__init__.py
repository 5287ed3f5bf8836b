"""Renders reports and grids as terminal text, HTML pages, plots and exported tables."""
