import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._pytree import alias
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Distribution, Param, Shape, divide, param
from probjax.distributions._base.arithmetic import reciprocal
from probjax.distributions._continuous import standard_gamma


class GammaBase(Distribution):
    """The formulas of a gamma distribution, for families that name its parameters differently."""

    support = nonnegative
    _a = alias("concentration")
    _rate = alias("rate")

    def _standardize(self, x: Array) -> tuple[Array, Array]:
        return self._rate * x, special.log_ratio(x, reciprocal(self._rate))

    def _sample(self, key: Array, shape: Shape) -> Array:
        return divide(samplers.gamma(key, self._a, shape), self._rate)

    def _log_prob(self, x: Array) -> Array:
        return standard_gamma.log_density(self._a, self._rate, x)

    def _log_cdf(self, x: Array) -> Array:
        return standard_gamma.log_tail(self._a, *self._standardize(x), upper=False)

    def _log_sf(self, x: Array) -> Array:
        return standard_gamma.log_tail(self._a, *self._standardize(x), upper=True)

    def _invert_tail(self, p: Array, *, upper: bool) -> Array:
        return standard_gamma.scaled_quantile(self._a, p, 1 / self._rate, power=1, upper=upper)

    def _mean(self) -> Array:
        return self._a / self._rate

    def _variance(self) -> Array:
        return self._mean() / self._rate

    def _stddev(self) -> Array:
        return jnp.sqrt(self._a) / self._rate

    def _skewness(self) -> Array:
        return 2 / jnp.sqrt(self._a)

    def _kurtosis(self) -> Array:
        return 6 / self._a

    def _mode(self) -> Array:
        return jnp.maximum(self._a - 1, 0) / self._rate

    def _entropy(self) -> Array:
        mean_log = special.log_ratio(self._a, self._rate) - special.log_minus_digamma(self._a)
        return standard_gamma.entropy_of_log(self._a) + mean_log


class Gamma(GammaBase):
    """Gamma distribution: density ∝ ``x^(concentration - 1) exp(-rate x)``.

    SciPy's ``gamma(concentration, 0, 1 / rate)``.
    """

    concentration: Param = param(positive)
    rate: Param = param(positive, default=1.0)
