"""The base of families whose survival function is ``exp(-H(x))`` for a simple ``H``."""

import jax.numpy as jnp
from jax import Array

from probjax.distributions._base import Distribution, Shape, variates
from probjax.distributions._base.arithmetic import log1m_exp_exp, safe_exp


class HazardBase(Distribution):
    """A family gives the log of its cumulative hazard ``H``, and the inverse of ``H``."""

    def _log_hazard(self, x: Array) -> Array:
        raise NotImplementedError

    def _at_hazard(self, hazard: Array) -> Array:
        raise NotImplementedError

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._at_hazard(variates.exponential(key, shape, self.dtype))

    def _log_cdf(self, x: Array) -> Array:
        return log1m_exp_exp(self._log_hazard(x))

    def _log_sf(self, x: Array) -> Array:
        return -safe_exp(self._log_hazard(x))

    def _icdf(self, p: Array) -> Array:
        return self._at_hazard(-jnp.log1p(-p))

    def _isf(self, p: Array) -> Array:
        return self._at_hazard(-jnp.log(p))
