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

    def _kurtosis(self) -> float:
        return 0.0

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + HALF_LOG_2PI + 0.5


def _excess_variance(a: Array, b: Array) -> Array:
    """``(a / b)² - 1``."""
    change = divide(a - b, b)
    return change * (change + 2)


@special.with_partials(
    lambda _, a, b: _excess_variance(a, b) / a, lambda _, a, b: -_excess_variance(a, b) / b
)
def divergence_of_scales(a: Array, b: Array) -> Array:
    """``KL(Normal(0, a) || Normal(0, b))`` for positive scales, accurate also if they are close."""
    (near, r, rest), change = special.log_ratio_parts(a, b), (a - b) / b
    return change * (change / 2) + (jnp.where(near, r * change, change - 2 * r) - rest)
