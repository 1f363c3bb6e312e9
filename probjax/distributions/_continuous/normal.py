import math

import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.distributions._base import Shape, divide
from probjax.distributions._continuous.symmetric import Symmetric

HALF_LOG_2PI = math.log(2 * math.pi) / 2


class Normal(Symmetric):
    """Normal or Gaussian: density ∝ ``exp(-(x - loc)² / (2 scale²))``; SciPy's ``norm``.

    >>> float(Normal(1.0, 2.0).cdf(1.0))
    0.5
    """

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * samplers.normal(key, shape, self.dtype)

    def _standard_log_prob(self, z: Array) -> Array:
        return -z * (z / 2) - HALF_LOG_2PI

    def _standard_log_cdf(self, z: Array) -> Array:
        return special.log_ndtr(z)

    def _standard_icdf(self, p: Array) -> Array:
        return special.ndtri(p)

    def _cdf(self, x: Array) -> Array:
        return special.ndtr(divide(x - self.loc, self.scale))

    def _sf(self, x: Array) -> Array:
        return special.ndtr(divide(self.loc - x, self.scale))

    def _variance(self) -> Array:
        return self.scale**2

    def _stddev(self) -> Array:
        return self.scale

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + HALF_LOG_2PI + 0.5
