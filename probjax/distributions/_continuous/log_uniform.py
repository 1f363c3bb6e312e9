import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import positive
from probjax.distributions._base import BothTails, Param, param
from probjax.distributions._continuous.uniform import FiniteInterval


class LogUniform(FiniteInterval, BothTails):
    """Log-uniform distribution: density ∝ ``1 / x`` on ``[low, high]``; SciPy's ``loguniform``."""

    low: Param = param(positive)
    high: Param = param(positive)

    @property
    def _width(self) -> Array:
        return special.log_ratio(self.high, self.low)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        below, above = special.log_ratio(x, self.low), special.log_ratio(self.high, x)
        return jnp.log(below / self._width), jnp.log(above / self._width)

    def _log_prob(self, x: Array) -> Array:
        return -jnp.log(x) - jnp.log(self._width)

    def _icdf(self, p: Array) -> Array:
        return jnp.where(p < 0.5, self.low, self.high) * jnp.exp((p - (p >= 0.5)) * self._width)

    def _isf(self, p: Array) -> Array:
        return jnp.where(p < 0.5, self.high, self.low) * jnp.exp(((p >= 0.5) - p) * self._width)

    def _mean(self) -> Array:
        return (self.high - self.low) / self._width

    def _variance(self) -> Array:
        # mean² (v coth v - 1), and that bracket is v I_{3/2}(v) / I_{1/2}(v).
        v = self._width / 2
        return self._mean() ** 2 * v * special.bessel_iv_ratio(0.5, v)

    def _mode(self) -> Array:
        return self.low

    def _entropy(self) -> Array:
        return (jnp.log(self.low) + jnp.log(self.high)) / 2 + jnp.log(self._width)
