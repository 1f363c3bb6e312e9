import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Param, divide, param
from probjax.distributions._base.arithmetic import reciprocal
from probjax.distributions._continuous.hazard import HazardBase


class Exponential(HazardBase):
    """Exponential distribution: density ``rate exp(-rate x)``; SciPy's ``expon(0, 1 / rate)``."""

    rate: Param = param(positive, default=1.0)
    support = nonnegative

    def _log_prob(self, x: Array) -> Array:
        return jnp.log(self.rate) - self.rate * x

    def _log_hazard(self, x: Array) -> Array:
        return special.log_ratio(x, reciprocal(self.rate))

    def _at_hazard(self, hazard: Array) -> Array:
        return divide(hazard, self.rate)

    def _mean(self) -> Array:
        return 1 / self.rate

    def _variance(self) -> Array:
        return self.rate**-2

    def _stddev(self) -> Array:
        return reciprocal(self.rate)

    def _skewness(self) -> float:
        return 2.0

    def _kurtosis(self) -> float:
        return 6.0

    def _mode(self) -> Array:
        return jnp.zeros_like(self.rate)

    def _entropy(self) -> Array:
        return 1 - jnp.log(self.rate)
