"""Lowerings: implementations of each layer operation in the fastest form for each backend."""
