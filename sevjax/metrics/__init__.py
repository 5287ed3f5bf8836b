"""Computes a report, with confidence intervals, from examples and a policy."""
