import math

import jax.numpy as jnp
from jax import Array

from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Distribution, Param, divide, param
from probjax.distributions._base.arithmetic import log1p_square
from probjax.samplers import quarter_sine


class HalfCauchy(Distribution):
    """Half-Cauchy distribution: ``abs`` of ``Cauchy(0, scale)``; SciPy's ``halfcauchy``."""

    scale: Param = param(positive, default=1.0)
    support = nonnegative

    def _log_prob(self, x: Array) -> Array:
        return -log1p_square(x, self.scale) - jnp.log(self.scale) + math.log(2 / math.pi)

    def _log_cdf(self, x: Array) -> Array:
        return _log_angle(x, self.scale)

    def _log_sf(self, x: Array) -> Array:
        return _log_angle(self.scale, x)

    def _icdf(self, p: Array) -> Array:
        return self.scale * _tangent(p)

    def _isf(self, p: Array) -> Array:
        return self.scale / _tangent(p)

    def _mean(self) -> Array:
        return jnp.full_like(self.scale, jnp.inf)

    def _variance(self) -> Array:
        return jnp.full_like(self.scale, jnp.inf)

    def _skewness(self) -> float:
        return math.nan

    def _kurtosis(self) -> float:
        return math.nan

    def _mode(self) -> Array:
        return jnp.zeros_like(self.scale)

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + math.log(2 * math.pi)


def _log_angle(y: Array, x: Array) -> Array:
    """The log of ``atan(y / x)`` as a share of a right angle, from the smaller angle."""
    steep = y > x
    share = jnp.arctan(divide(jnp.where(steep, x, y), jnp.where(steep, y, x))) * (2 / math.pi)
    return jnp.where(steep, jnp.log1p(-share), jnp.log(jnp.where(steep, 1, share)))


def _tangent(share: Array) -> Array:
    """The tangent of a share of a right angle, without rounding an angle next to the pole."""
    return quarter_sine(share) / quarter_sine(1 - share)
