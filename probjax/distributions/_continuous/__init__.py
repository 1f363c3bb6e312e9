"""Univariate continuous families, a file for each, and the bases that several share."""
