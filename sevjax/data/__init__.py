"""Loads data sets, decodes their images once into a cache, and serves them in batches."""
