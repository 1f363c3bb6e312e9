import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, Shape, param, variates
from probjax.distributions._continuous.normal import Normal


class LogNormal(Distribution):
    """Log-normal: ``exp`` of ``Normal(loc, scale)``; SciPy's ``lognorm(scale, 0, exp(loc))``."""

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    support = positive

    @property
    def _normal(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return variates.scaled_exp(1, self._normal._sample(key, shape))

    def _log_prob(self, x: Array) -> Array:
        return self._normal._log_prob(jnp.log(x)) - jnp.log(x)

    def _log_cdf(self, x: Array) -> Array:
        return self._normal._log_cdf(jnp.log(x))

    def _log_sf(self, x: Array) -> Array:
        return self._normal._log_sf(jnp.log(x))

    def _icdf(self, p: Array) -> Array:
        return jnp.exp(self._normal._icdf(p))

    def _isf(self, p: Array) -> Array:
        return jnp.exp(self._normal._isf(p))

    def _mean(self) -> Array:
        return jnp.exp(self.loc + self.scale**2 / 2)

    def _variance(self) -> Array:
        return self._stddev() ** 2

    def _stddev(self) -> Array:
        return jnp.exp(self.loc + self.scale**2 + special.log1mexp(-(self.scale**2)) / 2)

    def _skewness(self) -> Array:
        return (jnp.exp(self.scale**2) + 2) * jnp.sqrt(jnp.expm1(self.scale**2))

    def _kurtosis(self) -> Array:
        v = jnp.expm1(self.scale**2)
        return v * (16 + v * (15 + v * (6 + v)))

    def _mode(self) -> Array:
        return jnp.exp(self.loc - self.scale**2)

    def _entropy(self) -> Array:
        return self._normal._entropy() + self.loc
