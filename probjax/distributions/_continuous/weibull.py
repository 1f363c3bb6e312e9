import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import special
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Param, Shape, divide, param, variates
from probjax.distributions._base.arithmetic import lgamma_curvature, log_limit_at_zero, safe_exp
from probjax.distributions._continuous.generalized_extreme_value import extreme_value_moment
from probjax.distributions._continuous.hazard import HazardBase


class Weibull(HazardBase):
    """Weibull: CDF ``1 - exp(-(x / scale)^concentration)``; SciPy's ``weibull_min``."""

    scale: Param = param(positive)
    concentration: Param = param(positive)
    support = nonnegative

    def _sample(self, key: Array, shape: Shape) -> Array:
        root = jnp.log(variates.exponential(key, shape, self.dtype)) / self.concentration
        return variates.scaled_exp(self.scale, root)

    def _log_prob(self, x: Array) -> Array:
        k, at_zero = self.concentration, x == 0
        log_z = special.log_ratio(jnp.where(at_zero, self.scale, x), self.scale)
        limit = log_limit_at_zero(k, -divide(x, self.scale))
        shape = jnp.where(at_zero, limit, (k - 1) * log_z - safe_exp(k * log_z))
        return special.log_ratio(k, self.scale) + shape

    def _log_hazard(self, x: Array) -> Array:
        return self.concentration * special.log_ratio(x, self.scale)

    def _at_hazard(self, hazard: Array) -> Array:
        # The power alone may leave the range of floats where its product with the scale does not.
        root = hazard ** (0.5 / self.concentration)
        return root * (self.scale * root)

    def _mean(self) -> Array:
        root = jnp.exp(special.lgamma_difference(1.0, 1 / self.concentration) / 2)
        return root * (self.scale * root)

    def _variance(self) -> Array:
        return self._stddev() ** 2

    def _stddev(self) -> Array:
        s = 1 / self.concentration
        mean, t = self._mean(), s**2 * lgamma_curvature(1.0, s)
        return mean * (jnp.exp(t / 2) * jnp.sqrt(-jnp.expm1(-t)))  # exp(t) - 1 may overflow.

    def _skewness(self) -> Array:
        # The mirror image of a generalized extreme value distribution.
        return -extreme_value_moment(-1 / self.concentration, 3)

    def _kurtosis(self) -> Array:
        return extreme_value_moment(-1 / self.concentration, 4) - 3

    def _mode(self) -> Array:
        k = jnp.where(self.concentration > 1, self.concentration, 2)
        return jnp.where(self.concentration > 1, self.scale * jnp.exp(jnp.log1p(-1 / k) / k), 0)

    def _entropy(self) -> Array:
        k = self.concentration
        return np.euler_gamma * (1 - 1 / k) + special.log_ratio(self.scale, k) + 1
