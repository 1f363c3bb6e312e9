import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape
from probjax.constraints import positive, real
from probjax.distributions._arithmetic import divide
from probjax.distributions._batched import Param, param
from probjax.distributions._distribution import Distribution


class Laplace(Distribution):
    """Density ``exp(-|x - loc| / scale) / (2 scale)``; SciPy's ``laplace``.

    >>> float(Laplace(1.0, 2.0).icdf(0.5))
    1.0
    """

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    support = real

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * jax.random.laplace(key, shape, self.dtype)

    def _log_prob(self, x: Array) -> Array:
        return -divide(jnp.abs(x - self.loc), self.scale) - jnp.log(self.scale) - math.log(2)

    def _log_cdf(self, x: Array) -> Array:
        return _standard_log_cdf(divide(x - self.loc, self.scale))

    def _log_sf(self, x: Array) -> Array:
        return _standard_log_cdf(divide(self.loc - x, self.scale))

    def _icdf(self, p: Array) -> Array:
        return self.loc + self.scale * _standard_icdf(p)

    def _isf(self, p: Array) -> Array:
        return self.loc - self.scale * _standard_icdf(p)

    def _mean(self) -> Array:
        return self.loc

    def _mode(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return 2 * self.scale**2

    def _stddev(self) -> Array:
        return math.sqrt(2) * self.scale

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + math.log(2) + 1


def _standard_log_cdf(z: Array) -> Array:
    upper = jnp.where(z < 0, 0, z)  # Keeps the unused branch's gradient finite.
    return jnp.where(z < 0, z - math.log(2), jnp.log1p(-jnp.exp(-upper) / 2))


def _standard_icdf(p: Array) -> Array:
    return jnp.where(p < 0.5, jnp.log(2 * p), -jnp.log(2 * (1 - p)))
