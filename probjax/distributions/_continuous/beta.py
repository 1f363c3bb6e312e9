import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import positive, unit_interval
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._continuous import standard_gamma


class BetaBase(Distribution):
    """The formulas of a beta distribution, for families that name its parameters differently."""

    support = unit_interval

    @property
    def _shapes(self) -> tuple[Array, Array]:
        raise NotImplementedError

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.beta(key, *self._shapes, shape)

    def _log_prob(self, x: Array) -> Array:
        return special.log_beta_density(*self._shapes, x)

    def _log_cdf(self, x: Array) -> Array:
        return special.log_betainc(*self._shapes, x)

    def _log_sf(self, x: Array) -> Array:
        return special.log_betaincc(*self._shapes, x)

    def _icdf(self, p: Array) -> Array:
        return special.betaincinv(*self._shapes, p)

    def _isf(self, p: Array) -> Array:
        return special.betainccinv(*self._shapes, p)

    def _mean(self) -> Array:
        a, b = self._shapes
        return a / (a + b)

    def _variance(self) -> Array:
        a, b = self._shapes
        return a / (a + b) * (b / (a + b)) / (a + b + 1)

    def _skewness(self) -> Array:
        a, b = self._shapes
        return 2 * (b - a) / (a + b + 2) * jnp.sqrt((a + b + 1) / a / b)

    def _kurtosis(self) -> Array:
        a, b = self._shapes
        return 6 * ((a - b) / a * ((a - b) / b) * ((a + b + 1) / (a + b + 2)) - 1) / (a + b + 3)

    def _mode(self) -> Array:
        a, b = self._shapes
        inner = (a - 1) / jnp.where((a > 1) & (b > 1), a + b - 2, 1)
        undefined = ((a < 1) & (b < 1)) | ((a == 1) & (b == 1))
        return jnp.select([(a > 1) & (b > 1), undefined], [inner, jnp.nan], a > b)

    def _entropy(self) -> Array:
        a, b = self._shapes
        mean_log_slope = -special.digamma_difference(a, b) - special.digamma_difference(b, a)
        return standard_gamma.entropy_of_log_ratio(a, b) + mean_log_slope


class Beta(BetaBase):
    """Beta distribution: density ∝ ``x^(concentration1 - 1) (1 - x)^(concentration0 - 1)``.

    SciPy's ``beta``. The mode is NaN if both ends are poles, or the density is flat.
    """

    concentration1: Param = param(positive)
    concentration0: Param = param(positive)

    @property
    def _shapes(self) -> tuple[Array, Array]:
        return self.concentration1, self.concentration0
