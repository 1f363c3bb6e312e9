"""Distributions over pytrees of values."""
