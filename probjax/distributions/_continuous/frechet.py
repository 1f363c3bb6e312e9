import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import special
from probjax.constraints import positive
from probjax.distributions._base import Distribution, Param, Shape, param, variates
from probjax.distributions._base.arithmetic import (
    lgamma_curvature,
    log1m_exp_exp,
    moment_beyond,
    safe_exp,
)
from probjax.distributions._continuous.generalized_extreme_value import extreme_value_moment


class Frechet(Distribution):
    """Fréchet (inverse Weibull): CDF ``exp(-(scale / x)^concentration)``.

    SciPy's ``invweibull(concentration, 0, scale)``.
    """

    scale: Param = param(positive)
    concentration: Param = param(positive)
    support = positive

    def _exponent(self, x: Array) -> Array:
        """``log(-log(cdf(x)))``."""
        return self.concentration * special.log_ratio(self.scale, x)

    def _at_exponential(self, e: Array) -> Array:
        root = e ** (-0.5 / self.concentration)  # As in `Weibull`.
        return root * (self.scale * root)

    def _sample(self, key: Array, shape: Shape) -> Array:
        t = jnp.log(variates.exponential(key, shape, self.dtype))
        return variates.scaled_exp(self.scale, -t / self.concentration)

    def _log_prob(self, x: Array) -> Array:
        k, log_z = self.concentration, special.log_ratio(self.scale, x)
        return special.log_ratio(k, self.scale) + (k + 1) * log_z - safe_exp(k * log_z)

    def _log_cdf(self, x: Array) -> Array:
        return -safe_exp(self._exponent(x))

    def _log_sf(self, x: Array) -> Array:
        return log1m_exp_exp(self._exponent(x))

    def _icdf(self, p: Array) -> Array:
        return self._at_exponential(-jnp.log(p))

    def _isf(self, p: Array) -> Array:
        return self._at_exponential(-jnp.log1p(-p))

    def _mean(self) -> Array:
        k = jnp.where(self.concentration > 1, self.concentration, 2)
        mean = self.scale * jnp.exp(special.lgamma_difference(1.0, -1 / k))
        return jnp.where(self.concentration > 1, mean, jnp.inf)

    def _variance(self) -> Array:
        k = jnp.where(self.concentration > 2, self.concentration, 3)
        spread = jnp.expm1(lgamma_curvature(1.0, -1 / k) / k**2)
        mean = self._replace(concentration=k)._mean()
        return jnp.where(self.concentration > 2, mean * (mean * spread), jnp.inf)

    def _skewness(self) -> Array:
        return moment_beyond(3, self.concentration, lambda k: extreme_value_moment(1 / k, 3))

    def _kurtosis(self) -> Array:
        return moment_beyond(4, self.concentration, lambda k: extreme_value_moment(1 / k, 4) - 3)

    def _mode(self) -> Array:
        return self._at_exponential(1 + 1 / self.concentration)

    def _entropy(self) -> Array:
        k = self.concentration
        return np.euler_gamma * (1 + 1 / k) + special.log_ratio(self.scale, k) + 1
