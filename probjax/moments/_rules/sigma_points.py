"""Fixed points that stand in for many independent standard normals."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax._checks import Shape
from probjax.distributions import safe_divide, safe_sqrt
from probjax.moments._core.random import MAX_RANK, Map

_MAX_COLUMNS = 1024


def sigma_points(count: int, shape: Shape, dtype: Any) -> Array:
    """``count`` points of the given shape, in pairs of opposite sign.

    Each coordinate has mean 0 and variance 1, and covers the normal's quantiles evenly. Up to
    ``count / 2`` coordinates are exactly uncorrelated, which makes linear functions exact.
    """
    size = math.prod(shape)
    half = jnp.asarray(_design(count // 2, min(size, _MAX_COLUMNS)), dtype)
    if size > _MAX_COLUMNS:
        # Each repeat of the columns has its rows in another order.
        rng, repeats = np.random.default_rng(0), -(-size // _MAX_COLUMNS)
        orders = rng.permuted(np.tile(np.arange(len(half))[:, None], repeats), axis=0)
        half = half[orders].reshape(len(half), -1)[:, :size]
        half *= rng.choice([-1, 1], size).astype(half.dtype)
    return jnp.stack([half, -half], 1).reshape(count, *shape)


@functools.cache
def _design(rows: int, columns: int) -> np.ndarray:
    # The root mean square of each slice of the half-normal: a midpoint would thin the tails.
    normal = statistics.NormalDist()
    edges = [normal.inv_cdf(0.5 + i / (2 * rows)) for i in range(rows)]
    sizes = np.sqrt(1 - 2 * rows * np.diff([*(z * normal.pdf(z) for z in edges), 0]))
    points = np.random.default_rng(0).normal(size=(rows, columns))
    # Matching the quantiles and decorrelating disturb each other, the more so the fewer the rows.
    for _ in range(20 if columns <= rows <= 64 else 1):
        points = np.sign(points) * sizes[np.abs(points).argsort(0).argsort(0)]
        if 0 < columns <= rows:
            left, _, right = np.linalg.svd(points, full_matrices=False)
            points = math.sqrt(rows) * left @ right
    return points


def offset(mu: Array, scale: Array, z: Array, lognormal: bool) -> Array:
    """How far from ``mu`` a normal or a lognormal value is, at the quantile of the normal ``z``."""
    if not lognormal:
        return scale * z
    log_var = jnp.log1p(safe_divide(scale, mu) ** 2)
    return mu * jnp.expm1(jnp.maximum(safe_sqrt(log_var) * z - log_var / 2, -12))  # Not quite 0.


def expectation_by_sigma_points(f: Map, mu: Array, scale: Array, event_shape: Shape) -> Array:
    """The mean of ``f``, a function of whole events, for independent normal elements."""
    return average(lambda z: f(mu + scale * z), sigma_points(64, event_shape, mu.dtype))


def average(f: Callable[[Array], Any], points: Array, at_a_time: int = 16) -> Any:
    """The mean of ``f`` over the leading axis of ``points``, a few at a time."""
    at_a_time = at_a_time if points.ndim < MAX_RANK else 1

    @jax.checkpoint
    def some(group: Array) -> Any:
        if at_a_time == 1:
            return f(group[0])
        return jax.tree.map(lambda x: x.sum(0), jax.vmap(f)(group))

    groups = points.reshape(len(points) // at_a_time, at_a_time, *points.shape[1:])
    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(some, groups[0]))
    sums, _ = lax.scan(lambda sums, g: (jax.tree.map(jnp.add, sums, some(g)), None), start, groups)
    return jax.tree.map(lambda x: x / len(points), sums)
