"""Applies a saved model to unlabeled data, and builds the prediction table."""
