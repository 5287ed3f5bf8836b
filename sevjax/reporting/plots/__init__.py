"""Matplotlib figures of reports, grids and class activation maps."""
