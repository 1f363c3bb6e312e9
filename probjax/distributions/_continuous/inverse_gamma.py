import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import positive
from probjax.distributions._base import Distribution, Param, Shape, divide, param, variates
from probjax.distributions._base.arithmetic import moment_beyond
from probjax.distributions._continuous import standard_gamma


class InverseGamma(Distribution):
    """Inverse gamma: ``1 / Gamma(concentration, rate)``; SciPy's ``invgamma`` of scale ``rate``."""

    concentration: Param = param(positive)
    rate: Param = param(positive, default=1.0)
    support = positive

    def _standardize(self, x: Array) -> tuple[Array, Array, Array]:
        return self.concentration, divide(self.rate, x), special.log_ratio(self.rate, x)

    def _sample(self, key: Array, shape: Shape) -> Array:
        log_y = variates.log_unit_gamma(key, self.concentration, shape)
        return variates.scaled_exp(self.rate / self.concentration, -log_y)

    def _log_prob(self, x: Array) -> Array:
        return standard_gamma.log_density_of_inverse(self.concentration, self.rate, x)

    def _log_cdf(self, x: Array) -> Array:
        return standard_gamma.log_tail(*self._standardize(x), upper=True)

    def _log_sf(self, x: Array) -> Array:
        return standard_gamma.log_tail(*self._standardize(x), upper=False)

    def _invert_tail(self, p: Array, *, upper: bool) -> Array:
        a = self.concentration
        return standard_gamma.scaled_quantile(a, p, self.rate, power=-1, upper=not upper)

    def _mean(self) -> Array:
        a = self.concentration
        return jnp.where(a > 1, self.rate / jnp.where(a > 1, a - 1, 1), jnp.inf)

    def _variance(self) -> Array:
        a = jnp.where(self.concentration > 2, self.concentration, 3)
        return jnp.where(self.concentration > 2, (self.rate / (a - 1)) ** 2 / (a - 2), jnp.inf)

    def _skewness(self) -> Array:
        return moment_beyond(3, self.concentration, lambda a: 4 * jnp.sqrt(a - 2) / (a - 3))

    def _kurtosis(self) -> Array:
        return moment_beyond(4, self.concentration, lambda a: (30 * a - 66) / (a - 3) / (a - 4))

    def _mode(self) -> Array:
        return self.rate / (self.concentration + 1)

    def _entropy(self) -> Array:
        a = self.concentration
        mean_log = special.log_ratio(self.rate, a) + special.log_minus_digamma(a)
        return standard_gamma.entropy_of_log(a) + mean_log
