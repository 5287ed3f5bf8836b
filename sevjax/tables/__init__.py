"""Reads users' tables, hierarchies and cost matrices."""
