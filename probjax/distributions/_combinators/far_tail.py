"""Densities and masses far out in a tail, relative to the density at a point there.

A log-density of -50,000 has lost the digits in which it differs from its neighbors. Its slope has
not, so the difference is taken as the slope's integral.
"""

import jax
import jax.numpy as jnp
from jax import Array

from probjax.distributions._base import Distribution
from probjax.distributions._base.arithmetic import gauss_legendre

_FALL = 24  # Of the log-density over the span that is integrated, at its first slope.
_COUNTS = 32  # Added one by one. What is left after them is either smooth or nothing.


def _slope(d: Distribution, x: Array) -> Array:
    """That of the log-density, or of the log-mass as a function of real counts."""
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, d.batch_shape))
    return jax.grad(lambda x: d._log_prob(x).sum())(x)


def log_ratio(d: Distribution, start: Array, step: Array) -> Array:
    """``log_prob(start + step) - log_prob(start)``."""
    rank = max(start.ndim, step.ndim, len(d.batch_shape))
    nodes, weights = gauss_legendre(4, step.dtype, rank)
    return step * (weights * _slope(d, start + step * nodes)).sum(0)


def log_mass_ratio(d: Distribution, start: Array, step: Array) -> Array:
    """The log of the mass from ``start`` to ``start + step``, less ``log_prob(start)``.

    Both ends are included. The density must fall along the step, about exponentially.
    """
    side, width, rate = jnp.where(step < 0, -1, 1), jnp.abs(step), jnp.abs(_slope(d, start))
    rank = max(step.ndim, rate.ndim)
    nodes, weights = gauss_legendre(16, step.dtype, rank)
    first, last = (_COUNTS - 0.5, width + 0.5) if d.support.is_discrete else (0, width)
    span = jnp.clip(last - first, 0, _FALL / rate)
    nodes, weights = first + span * nodes, span * weights
    if d.support.is_discrete:
        # A geometric series is this share of the integral that it is the midpoint rule for.
        weights *= rate / 2 / jnp.sinh(rate / 2)
        counts = jnp.arange(_COUNTS, dtype=step.dtype).reshape(-1, *[1] * rank)
        counts = jnp.broadcast_to(counts, (_COUNTS, *span.shape))
        nodes = jnp.concatenate([counts, nodes])
        weights = jnp.concatenate([counts <= width, weights])
    terms = weights * jnp.exp(log_ratio(d, start, side * nodes))
    return jnp.log(jnp.where(weights > 0, terms, 0).sum(0))
