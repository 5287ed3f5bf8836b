"""Run directories, saved models, leakage records and result grids."""
