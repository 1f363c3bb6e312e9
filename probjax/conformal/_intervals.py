"""Nonconformity scores for numbers: distances from quantiles, in the targets' own space.

The CDF at the target would do for a good model. But for a bad one it rounds to 0 or 1, and then
no quantile can be found again from the score.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from probjax._checks import widen
from probjax._targets import as_univariate
from probjax.constraints import IntervalSet, real
from probjax.distributions import Distribution, IntervalWithAtoms

INTERVAL_SCORES = ("normalized", "cqr", "absolute")


class Band(NamedTuple):
    """The nested intervals ``[low - t * down, high + t * up]``, and the support."""

    low: Array
    high: Array
    down: Array
    up: Array
    least: Array
    most: Array
    is_discrete: Array

    @jax.jit
    def scores(self, y: Array) -> Array:
        """The least ``t`` whose interval holds ``y``."""
        score = jnp.maximum((self.low - y) / self.down, (y - self.high) / self.up)
        return jnp.where(jnp.isnan(self.low + self.high + self.down + self.up), jnp.nan, score)

    @jax.jit
    def supports(self, y: Array) -> Array:
        return (self.least <= y) & (y <= self.most) & (~self.is_discrete | (y == jnp.round(y)))

    @jax.jit
    def interval(self, t: Array, is_clipped: Array) -> tuple[Array, Array]:
        """Rounded outwards, so that it holds every target whose score ties with ``t``."""
        eps = jnp.finfo(self.low.dtype).eps
        t = t * (1 + 4 * eps * jnp.sign(t))
        middle = (self.low + self.high) / 2  # A negative threshold shrinks a narrow band to this.
        low, high = self.low - t * self.down, self.high + t * self.up
        low, high = jnp.where(low > middle, middle, low), jnp.where(high < middle, middle, high)
        low, high = low * (1 - eps * jnp.sign(low)), high * (1 + eps * jnp.sign(high))
        is_clipped &= jnp.isfinite(t)
        is_whole = is_clipped & self.is_discrete & (jnp.ceil(low) <= high)
        low, high = jnp.where(is_whole, jnp.ceil(low), low), jnp.where(is_whole, high // 1, high)
        low = jnp.where(is_clipped & (low <= self.least), self.least, low)
        return low, jnp.where(is_clipped & (high >= self.most), self.most, high)


@functools.partial(jax.jit, static_argnames=("score", "level"))
def band_of(d: Distribution, score: str, level: float) -> Band:
    """That of each number in a sample of ``d``."""
    tail, shape = max((1 - level) / 2, 1e-6), d.batch_shape + d.event_shape
    p = jnp.expand_dims(jnp.array([tail, 0.5, 1 - tail]), range(1, 1 + len(shape)))
    try:
        d = as_univariate(d, "conformal")
        quantiles, support = d.icdf(p), d.support
    except (ValueError, NotImplementedError):  # The guarantee holds for any score.
        quantiles, support = widen(d.mean()) + d.stddev() * ndtri(p), real
    assert isinstance(support, IntervalSet)
    limits = jnp.finfo(quantiles.dtype)
    is_huge = abs(quantiles) > limits.max / 4
    low, median, high = jnp.where(is_huge, jnp.sign(quantiles) * (limits.max / 4), quantiles)
    down = up = jnp.ones_like(median)
    if score == "normalized":
        # A count stands for the numbers that round to it.
        halves = jnp.stack([median - low, high - median]) + 0.5 * support.is_discrete
        # An atom may leave one side or both with no width. So may a scale too fine for floats.
        spacing = 1 if isinstance(support, IntervalWithAtoms) else limits.eps * abs(median)
        halves = jnp.where(halves <= 0, jnp.where(high == low, spacing, high - low), halves)
        down, up = jnp.where(halves < limits.tiny**0.5, limits.tiny**0.5, halves)
    if score != "cqr":
        low = high = median
    parts = low, high, down, up, support.low, support.high, support.is_discrete
    return Band(*(jnp.broadcast_to(x, shape) for x in parts))
