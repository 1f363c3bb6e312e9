import math

import jax.numpy as jnp
from jax import Array

from probjax.distributions._base import divide
from probjax.distributions._base.arithmetic import log1p_square
from probjax.distributions._continuous.symmetric import Symmetric
from probjax.samplers import quarter_sine


class Cauchy(Symmetric):
    """Cauchy distribution: density ∝ ``1 / (1 + ((x - loc) / scale)²)``; SciPy's ``cauchy``."""

    def _standard_log_prob(self, z: Array) -> Array:
        return -log1p_square(z) - math.log(math.pi)

    def _standard_log_cdf(self, z: Array) -> Array:
        tail = jnp.arctan2(1, jnp.abs(z)) / math.pi
        return jnp.where(z < 0, jnp.log(tail), jnp.log1p(-tail))

    def _standard_icdf(self, p: Array) -> Array:
        # The tangent as a ratio of sines, so that no angle is rounded next to its pole.
        return divide(quarter_sine(2 * p - 1), quarter_sine(2 * jnp.where(p < 0.5, p, 1 - p)))

    def _mean(self) -> Array:
        return jnp.full_like(self.loc, jnp.nan)

    def _variance(self) -> Array:
        return jnp.full_like(self.loc, jnp.nan)

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + math.log(4 * math.pi)
