"""Posteriors, variational inference and the Laplace approximation."""
