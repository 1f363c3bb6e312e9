"""Univariate discrete families, a file for each."""
