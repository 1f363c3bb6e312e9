import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, Shape, divide, param, variates
from probjax.distributions._base.arithmetic import log1m_exp_exp, safe_exp

_ZETA_3 = 1.2020569031595942


class Gumbel(Distribution):
    """Gumbel distribution: CDF ``exp(-exp(-(x - loc) / scale))``; SciPy's ``gumbel_r``."""

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    support = real

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.loc - self.scale * jnp.log(variates.exponential(key, shape, self.dtype))

    def _log_prob(self, x: Array) -> Array:
        z = divide(x - self.loc, self.scale)
        # Where the exponential is infinite, the bound keeps the other term from being so too.
        return -jnp.maximum(z, -1e3) - safe_exp(-z) - jnp.log(self.scale)

    def _log_cdf(self, x: Array) -> Array:
        return -safe_exp(divide(self.loc - x, self.scale))

    def _log_sf(self, x: Array) -> Array:
        return log1m_exp_exp(divide(self.loc - x, self.scale))

    def _icdf(self, p: Array) -> Array:
        return self.loc - self.scale * jnp.log(-jnp.log(p))

    def _isf(self, p: Array) -> Array:
        return self.loc - self.scale * jnp.log(-jnp.log1p(-p))

    def _mean(self) -> Array:
        return self.loc + np.euler_gamma * self.scale

    def _variance(self) -> Array:
        return (math.pi * self.scale) ** 2 / 6

    def _stddev(self) -> Array:
        return math.pi / math.sqrt(6) * self.scale

    def _skewness(self) -> float:
        return 12 * math.sqrt(6) * _ZETA_3 / math.pi**3

    def _kurtosis(self) -> float:
        return 2.4

    def _mode(self) -> Array:
        return self.loc

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + np.euler_gamma + 1
