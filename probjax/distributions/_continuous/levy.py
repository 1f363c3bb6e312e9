import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers
from probjax.constraints import Constraint, greater_than, positive, real
from probjax.distributions._base import Distribution, Param, Shape, divide, param
from probjax.distributions._continuous.half_normal import HalfNormal
from probjax.distributions._continuous.normal import HALF_LOG_2PI


class Levy(Distribution):
    """Lévy distribution: ``loc + scale / z²`` for a standard normal ``z``; SciPy's ``levy``."""

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)

    @property
    def support(self) -> Constraint:
        return greater_than(self.loc)

    @property
    def _root(self) -> HalfNormal:
        """The distribution of ``1 / sqrt(x - loc)``."""
        return HalfNormal(jax.lax.rsqrt(self.scale), validate_args=False)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale / samplers.normal(key, shape, self.dtype) ** 2

    def _log_prob(self, x: Array) -> Array:
        y = x - self.loc
        return jnp.log(self.scale) / 2 - HALF_LOG_2PI - 1.5 * jnp.log(y) - divide(self.scale / 2, y)

    def _log_cdf(self, x: Array) -> Array:
        return self._root._log_sf(jax.lax.rsqrt(x - self.loc))

    def _log_sf(self, x: Array) -> Array:
        return self._root._log_cdf(jax.lax.rsqrt(x - self.loc))

    def _icdf(self, p: Array) -> Array:
        return self.loc + (1 / self._root._isf(p)) ** 2

    def _isf(self, p: Array) -> Array:
        return self.loc + (1 / self._root._icdf(p)) ** 2

    def _mean(self) -> Array:
        return jnp.full_like(self.scale, jnp.inf)

    _variance = _mean

    def _skewness(self) -> float:
        return math.nan

    _kurtosis = _skewness

    def _mode(self) -> Array:
        return self.loc + self.scale / 3

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + (1 + 3 * np.euler_gamma + math.log(16 * math.pi)) / 2
