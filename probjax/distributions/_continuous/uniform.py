import jax.numpy as jnp
from jax import Array

from probjax.constraints import Constraint, greater_than, interval, real
from probjax.distributions._base import Distribution, Param, divide, param


class FiniteInterval(Distribution):
    """The base of families on ``[low, high]``, for finite ``low < high``."""

    low: Param = param(real, default=0.0)
    high: Param = param(real, default=1.0)

    def _further_constraints(self) -> dict[str, Constraint]:
        return {"high": greater_than(self.low)._replace(text="greater than low")}

    @property
    def support(self) -> Constraint:
        return interval(self.low, self.high)


class Uniform(FiniteInterval):
    """Uniform distribution on ``[low, high]``; SciPy's ``uniform(low, high - low)``."""

    @property
    def _width(self) -> Array:
        return self.high - self.low

    def _log_prob(self, x: Array) -> Array:
        return -jnp.log(self._width)

    def _cdf(self, x: Array) -> Array:
        return divide(x - self.low, self._width)

    def _sf(self, x: Array) -> Array:
        return divide(self.high - x, self._width)

    def _log_cdf(self, x: Array) -> Array:
        return _log_share(self._cdf(x), self._sf(x))

    def _log_sf(self, x: Array) -> Array:
        return _log_share(self._sf(x), self._cdf(x))

    def _icdf(self, p: Array) -> Array:
        return jnp.where(p < 0.5, self.low + p * self._width, self.high - (1 - p) * self._width)

    def _isf(self, p: Array) -> Array:
        return jnp.where(p < 0.5, self.high - p * self._width, self.low + (1 - p) * self._width)

    def _mean(self) -> Array:
        return self.low / 2 + self.high / 2

    def _variance(self) -> Array:
        return self._width**2 / 12

    def _stddev(self) -> Array:
        return self._width / 12**0.5

    def _skewness(self) -> float:
        return 0.0

    def _kurtosis(self) -> float:
        return -1.2

    def _mode(self) -> Array:
        return self._mean()

    def _entropy(self) -> Array:
        return jnp.log(self._width)


def _log_share(share: Array, rest: Array) -> Array:
    return jnp.where(share < rest, jnp.log(share), jnp.log1p(-jnp.where(share < rest, 0, rest)))
