"""Batching, IDX files and data sets."""
