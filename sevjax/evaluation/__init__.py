"""Fits a policy and computes a report from a model and labeled data."""
