import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Distribution, Param, Shape, divide, param
from probjax.distributions._continuous.normal import HALF_LOG_2PI


class HalfNormal(Distribution):
    """Half-normal distribution: ``abs`` of ``Normal(0, scale)``; SciPy's ``halfnorm``."""

    scale: Param = param(positive, default=1.0)
    support = nonnegative

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.scale * jnp.abs(samplers.normal(key, shape, self.dtype))

    def _log_prob(self, x: Array) -> Array:
        return -(divide(x, self.scale) ** 2) / 2 - jnp.log(self.scale) + math.log(2) - HALF_LOG_2PI

    def _log_cdf(self, x: Array) -> Array:
        z = divide(x, self.scale)
        return special.log_ndtr_difference(-z, z)

    def _log_sf(self, x: Array) -> Array:
        z = divide(x, self.scale)
        near = jnp.log1p(-jax.lax.erf(jnp.minimum(z, 1) / math.sqrt(2)))
        return jnp.where(z < 0.5, near, special.log_ndtr(-z) + math.log(2))

    def _icdf(self, p: Array) -> Array:
        near = math.sqrt(2) * jax.lax.erf_inv(jnp.minimum(p, 0.75))
        return self.scale * jnp.where(p < 0.5, near, -special.ndtri((1 - p) / 2))

    def _isf(self, p: Array) -> Array:
        return -self.scale * special.ndtri(p / 2)

    def _mean(self) -> Array:
        return self.scale * math.sqrt(2 / math.pi)

    def _variance(self) -> Array:
        return self.scale**2 * (1 - 2 / math.pi)

    def _stddev(self) -> Array:
        return self.scale * math.sqrt(1 - 2 / math.pi)

    def _skewness(self) -> float:
        return math.sqrt(2) * (4 - math.pi) / (math.pi - 2) ** 1.5

    def _kurtosis(self) -> float:
        return 8 * (math.pi - 3) / (math.pi - 2) ** 2

    def _mode(self) -> Array:
        return jnp.zeros_like(self.scale)

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + HALF_LOG_2PI + 0.5 - math.log(2)
