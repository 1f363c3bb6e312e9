import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import positive
from probjax.distributions._base import Shape, variates
from probjax.distributions._continuous.linked import Linked
from probjax.distributions._continuous.normal import Normal


class LogNormal(Linked):
    """Log-normal: ``exp`` of ``Normal(loc, scale)``; SciPy's ``lognorm(scale, 0, exp(loc))``."""

    support = positive

    @property
    def _latent(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return variates.scaled_exp(1, self._latent._sample(key, shape))

    def _log_prob(self, x: Array) -> Array:
        return self._latent._log_prob(jnp.log(x)) - jnp.log(x)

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
        return self._latent._entropy() + self.loc
