"""Exact vectorised samplers: a key and arrays in, an array out."""

from probjax.samplers._normal import normal
from probjax.samplers._poisson import poisson
from probjax.samplers._uniform import open_uniform

__all__ = ["normal", "open_uniform", "poisson"]
