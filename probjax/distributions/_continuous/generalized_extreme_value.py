import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import special
from probjax.constraints import Constraint, IntervalSet
from probjax.distributions._base import Shape, quadrature, variates
from probjax.distributions._base.arithmetic import lgamma_curvature, log1m_exp_exp, safe_exp
from probjax.distributions._continuous.extreme_value_base import ExtremeValueBase


class GeneralizedExtremeValue(ExtremeValueBase):
    """Generalized extreme value (GEV) distribution, of the maxima of blocks.

    Its CDF is ``exp(-(1 + concentration z)^(-1 / concentration))`` at ``z = (x - loc) / scale``.
    SciPy's ``genextreme(-concentration, loc, scale)``. A concentration of 0 gives ``Gumbel``.
    """

    @property
    def support(self) -> Constraint:
        c, end = self.concentration, self._end
        return IntervalSet(
            jnp.where(c > 0, end, -jnp.inf),
            jnp.where(c < 0, end, jnp.inf),
            open_low=True,
            open_high=True,
        )

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._from_draw(-jnp.log(variates.exponential(key, shape, self.dtype)))

    def _log_prob(self, x: Array) -> Array:
        t = self._standardize(x)
        return -(1 + self.concentration) * t - safe_exp(-t) - jnp.log(self.scale)

    def _log_cdf(self, x: Array) -> Array:
        return -safe_exp(-self._standardize(x))

    def _log_sf(self, x: Array) -> Array:
        return log1m_exp_exp(-self._standardize(x))

    def _icdf(self, p: Array) -> Array:
        return self._from_standard(-jnp.log(-jnp.log(p)))

    def _isf(self, p: Array) -> Array:
        return self._from_standard(-jnp.log(-jnp.log1p(-p)))

    def _mean(self) -> Array:
        c = jnp.where(self.concentration < 1, self.concentration, 0.5)
        near = jnp.abs(c) < jnp.finfo(c.dtype).eps ** 0.5
        far = special.lgamma_difference(1.0, -c) / jnp.where(near, 1, c)
        t = jnp.where(near, np.euler_gamma + math.pi**2 / 12 * c, far)
        return jnp.where(self.concentration < 1, self._from_standard(t), jnp.inf)

    def _variance(self) -> Array:
        c = jnp.where(self.concentration < 0.5, self.concentration, 0)
        size = self.scale * jnp.exp(special.lgamma_difference(1.0, -c))
        variance = size**2 * special.expm1_over(lgamma_curvature(1.0, -c), c**2)
        return jnp.where(self.concentration < 0.5, variance, jnp.inf)

    def _skewness(self) -> Array:
        return self._moment_unless_heavy(3, lambda c: extreme_value_moment(c, 3))

    def _kurtosis(self) -> Array:
        return self._moment_unless_heavy(4, lambda c: extreme_value_moment(c, 4) - 3)

    def _mode(self) -> Array:
        c = self.concentration
        inner = self._from_standard(-jnp.log1p(jnp.where(c > -1, c, 0)))
        return jnp.where(c > -1, inner, self.loc - self.scale / jnp.minimum(c, -1))

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + np.euler_gamma * (1 + self.concentration) + 1


def extreme_value_moment(concentration: Array, order: int) -> Array:
    """A standardized moment, by quadrature: its gamma functions cancel around a shape of 0."""
    standard = GeneralizedExtremeValue(0.0, 1.0, concentration, validate_args=False)
    return quadrature.standardized_moment(standard._integrator(-math.inf, math.inf), order)
