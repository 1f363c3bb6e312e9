"""Distributions over time series, and the recursions that infer their hidden states."""
