import math

import jax.numpy as jnp
from jax import Array

from probjax.distributions._continuous.symmetric import Symmetric


class Laplace(Symmetric):
    """Laplace distribution: density ``exp(-|x - loc| / scale) / (2 scale)``; SciPy's ``laplace``.

    >>> float(Laplace(1.0, 2.0).icdf(0.5))
    1.0
    """

    def _standard_log_prob(self, z: Array) -> Array:
        return -jnp.abs(z) - math.log(2)

    def _standard_log_cdf(self, z: Array) -> Array:
        upper = jnp.where(z < 0, 0, z)  # Keeps the unused branch's gradient finite.
        return jnp.where(z < 0, z - math.log(2), jnp.log1p(-jnp.exp(-upper) / 2))

    def _standard_icdf(self, p: Array) -> Array:
        return jnp.where(p < 0.5, jnp.log(2 * p), -jnp.log(2 * (1 - p)))

    def _variance(self) -> Array:
        return 2 * self.scale**2

    def _stddev(self) -> Array:
        return math.sqrt(2) * self.scale

    def _kurtosis(self) -> float:
        return 3.0

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + math.log(2) + 1
