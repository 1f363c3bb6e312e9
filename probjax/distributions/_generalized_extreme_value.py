import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import special
from probjax.constraints import (
    Constraint,
    _Interval,
    positive,
    real,
)
from probjax.distributions._arithmetic import (
    divide,
    expm1_over,
    lgamma_curvature,
    log1m_exp_exp,
    log1p_over,
)
from probjax.distributions._batched import Param, param
from probjax.distributions._distribution import Distribution


class GeneralizedExtremeValue(Distribution):
    """CDF ``exp(-(1 + concentration z)^(-1 / concentration))`` at ``z = (x - loc) / scale``.

    SciPy's ``genextreme(-concentration, loc, scale)``. A concentration of 0 gives ``Gumbel``.
    """

    loc: Param = param(real)
    scale: Param = param(positive)
    concentration: Param = param(real)

    @property
    def support(self) -> Constraint:
        c = self.concentration
        end = self.loc - self.scale / jnp.where(c == 0, 1, c)
        return _Interval(
            jnp.where(c > 0, end, -jnp.inf),
            jnp.where(c < 0, end, jnp.inf),
            open_low=True,
            open_high=True,
        )

    def _standardize(self, x: Array) -> Array:
        """Is a standard Gumbel variable."""
        return log1p_over(divide(x - self.loc, self.scale), self.concentration)

    def _from_gumbel(self, t: Array) -> Array:
        return self.loc + self.scale * expm1_over(t, self.concentration)

    def _log_prob(self, x: Array) -> Array:
        t = self._standardize(x)
        return -(1 + self.concentration) * t - jnp.exp(-t) - jnp.log(self.scale)

    def _log_cdf(self, x: Array) -> Array:
        return -jnp.exp(-self._standardize(x))

    def _log_sf(self, x: Array) -> Array:
        return log1m_exp_exp(-self._standardize(x))

    def _icdf(self, p: Array) -> Array:
        return self._from_gumbel(-jnp.log(-jnp.log(p)))

    def _isf(self, p: Array) -> Array:
        return self._from_gumbel(-jnp.log(-jnp.log1p(-p)))

    def _mean(self) -> Array:
        c = jnp.where(self.concentration < 1, self.concentration, 0.5)
        near = jnp.abs(c) < jnp.finfo(c.dtype).eps ** 0.5
        far = special.lgamma_difference(1.0, -c) / jnp.where(near, 1, c)
        t = jnp.where(near, np.euler_gamma + math.pi**2 / 12 * c, far)
        return jnp.where(self.concentration < 1, self._from_gumbel(t), jnp.inf)

    def _variance(self) -> Array:
        c = jnp.where(self.concentration < 0.5, self.concentration, 0)
        size = self.scale * jnp.exp(special.lgamma_difference(1.0, -c))
        variance = size**2 * expm1_over(lgamma_curvature(1.0, -c), c**2)
        return jnp.where(self.concentration < 0.5, variance, jnp.inf)

    def _mode(self) -> Array:
        c = self.concentration
        inner = self._from_gumbel(-jnp.log1p(jnp.where(c > -1, c, 0)))
        return jnp.where(c > -1, inner, self.loc - self.scale / jnp.minimum(c, -1))

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + np.euler_gamma * (1 + self.concentration) + 1
