"""Atomic writes, stored JSON and its migrations, and name normalization."""
