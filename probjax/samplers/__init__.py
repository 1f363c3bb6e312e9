"""Exact vectorised samplers: a key and arrays in, an array out."""

from probjax.samplers._normal import normal
from probjax.samplers._poisson import poisson

__all__ = ["normal", "poisson"]
