"""The conformal quantile of each cell of scores, at its exact finite-sample rank."""

import functools
import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape


def ranks(count: int, level: float) -> np.ndarray:
    """``ceil((n + 1) * level)`` for each ``n`` up to ``count``.

    In floats ``100 * 0.55`` is above 55. So ``level`` is read as the fraction that it stands for.
    """
    share = Fraction(level).limit_denominator(10**9)
    return -(-np.arange(1, count + 2, dtype=np.int64) * share.numerator // share.denominator)


@functools.partial(jax.jit, static_argnames=("sizes", "level"))
def conformal_quantiles(
    scores: Array, is_counted: Array, cell: tuple[Any, ...], sizes: Shape, level: float
) -> Array:
    """A table of shape ``sizes``: infinite where there are too few scores, and NaN if one is.

    Args:
        scores: With a row for each example, no two of whose entries are in one cell.
        cell: The index of each score in the table.
    """
    num_cells = math.prod(sizes)
    cells = jnp.where(is_counted, jnp.ravel_multi_index(cell, sizes, mode="clip"), num_cells)
    table = jnp.asarray(np.maximum(ranks(len(scores), level), 1), jnp.int32)
    cells, scores = jax.lax.sort((cells.ravel(), scores.ravel()), num_keys=2)
    edges = jnp.searchsorted(cells, jnp.arange(num_cells + 1))
    counts = jnp.diff(edges)
    found = jnp.where(table[counts] <= counts, scores[edges[:-1] + table[counts] - 1], jnp.inf)
    return jnp.where((counts > 0) & jnp.isnan(scores[edges[1:] - 1]), jnp.nan, found).reshape(sizes)
