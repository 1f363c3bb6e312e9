import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._jaxpr import broadcast_like
from probjax.constraints import integer, nonnegative
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._discrete.summation import entropy_of_peak
from probjax.special import elementwise, with_partials, zero_partial


class Skellam(Distribution):
    """Skellam distribution: ``Poisson(rate1)`` less ``Poisson(rate2)``; SciPy's ``skellam``."""

    rate1: Param = param(nonnegative)
    rate2: Param = param(nonnegative)
    support = integer

    def _sample(self, key: Array, shape: Shape) -> Array:
        rates = jax.lax.broadcast_to_rank(jnp.stack([self.rate1, self.rate2], -1), len(shape) + 1)
        counts = samplers.poisson(key, jnp.moveaxis(rates, -1, 0), (2, *shape))
        return jnp.where(counts.min(0) < 0, samplers.INVALID_COUNT, counts[0] - counts[1])

    def _log_prob(self, x: Array) -> Array:
        return _log_mass(x, self.rate1, self.rate2)

    def _log_cdf(self, x: Array) -> Array:
        return _log_tail(x, self.rate1, self.rate2, 0)

    def _log_sf(self, x: Array) -> Array:
        return _log_tail(x, self.rate1, self.rate2, 1)

    def _mean(self) -> Array:
        return self.rate1 - self.rate2

    def _variance(self) -> Array:
        return self.rate1 + self.rate2

    def _skewness(self) -> Array:
        return self._mean() / self._variance() / self._stddev()

    def _kurtosis(self) -> Array:
        return 1 / self._variance()

    def _mode(self) -> Array:
        # It is one of the two integers around the mean.
        low = jnp.floor(self._mean())
        first, second = self._log_prob(jnp.stack([low, low + 1]))
        return low + (second > first)

    def _entropy(self) -> Array:
        return entropy_of_peak(self)


def _log_mass(k: Array, a: Array, b: Array) -> Array:
    k, a, b = broadcast_like([k, a, b], [k, a, b])
    a, b = jnp.where(k < 0, b, a), jnp.where(k < 0, a, b)
    impossible = (a == 0) & (k != 0)
    log_mass = special.log_skellam(jnp.where(impossible, 0, jnp.abs(k)), a, b)
    return jnp.where(impossible, -jnp.inf, log_mass)


def _slope(log_tail: Array, k: Array, a: Array, b: Array, upper: Array) -> Array:
    """That in ``a``: the upper tail gains the mass at ``k``."""
    share = jnp.where(log_tail == -jnp.inf, 0, jnp.exp(_log_mass(k, a, b) - log_tail))
    return jnp.where(upper == 1, share, -share)


@elementwise
@with_partials(zero_partial, _slope, lambda y, k, *rest: -_slope(y, k + 1, *rest), zero_partial)
@jax.jit
def _log_tail(k: Array, a: Array, b: Array, upper: Array) -> Array:
    """With a second count ``j``, the first exceeds ``k + j`` if Gamma(k + j + 1) is below ``a``."""
    mirror = k < 0
    k, a, b = jnp.where(mirror, -1 - k, k), jnp.where(mirror, b, a), jnp.where(mirror, a, b)
    is_below = k + math.log(2) < a - b
    # The likeliest second count, among pairs with that difference.
    root = jnp.sqrt(a) * jnp.sqrt(b)
    peak = root * (root / ((k + 0.5) / 2 + jnp.hypot((k + 0.5) / 2, root)))
    shapes = k + 1, jnp.ones_like(k)
    tail = special.log_poisson_gamma_tail(b, shapes, (a, jnp.log(a)), peak, is_below)
    return jnp.where((is_below == mirror) == (upper == 1), tail, special.log1mexp(tail))
