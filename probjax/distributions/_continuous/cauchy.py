import math

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._base import divide
from probjax.distributions._base.arithmetic import log1p_square
from probjax.distributions._continuous.symmetric import Symmetric
from probjax.samplers import quarter_sine


@special.with_partials(lambda _, x: -1 / (1 + x * x))
def arccot(x: Array) -> Array:
    """For ``x >= 0``, from the nearest multiple of π/4. A CPU does not vectorize XLA's own."""
    is_large, is_small = x > math.sqrt(2) + 1, x < math.sqrt(2) - 1
    start = jnp.where(is_large, 0, jnp.where(is_small, math.pi / 2, math.pi / 4))
    rise = jnp.where(is_large, 1, jnp.where(is_small, -x, 1 - x))
    t = rise / jnp.where(is_large, x, jnp.where(is_small, 1, 1 + x))
    terms = range({32: 8, 64: 20}[special.float_bits(x)])
    return start + t * special.polynomial([(-1) ** n / (2 * n + 1) for n in terms], t * t)


class Cauchy(Symmetric):
    """Cauchy distribution: density ∝ ``1 / (1 + ((x - loc) / scale)²)``; SciPy's ``cauchy``."""

    def _log_prob(self, x: Array) -> Array:
        log_peak = -jnp.log(self.scale) - math.log(math.pi)
        return log_peak - log1p_square(x - self.loc, scale=self.scale)

    def _standard_log_cdf(self, z: Array) -> Array:
        tail = arccot(jnp.abs(z)) / math.pi
        return jnp.where(z < 0, jnp.log(tail), jnp.log1p(-tail))

    def _standard_icdf(self, p: Array) -> Array:
        # The tangent as a ratio of sines, so that no angle is rounded next to its pole.
        return divide(quarter_sine(2 * p - 1), quarter_sine(2 * jnp.where(p < 0.5, p, 1 - p)))

    def _mean(self) -> Array:
        return jnp.full_like(self.loc, jnp.nan)

    def _variance(self) -> Array:
        return jnp.full_like(self.loc, jnp.nan)

    def _skewness(self) -> float:
        return math.nan

    def _kurtosis(self) -> float:
        return math.nan

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + math.log(4 * math.pi)
