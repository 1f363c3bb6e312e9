import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import Constraint, greater_than_eq, integer_interval
from probjax.distributions._base import Distribution, Param, Shape, param, variates
from probjax.distributions._base.arithmetic import per_variance
from probjax.distributions._discrete.binomial import enumerate_range


class DiscreteUniform(Distribution):
    """Discrete uniform distribution on the integers from ``low`` to ``high``, both included."""

    low: Param = param(integer_interval(-(2**24), 2**24), default=0)
    high: Param = param(integer_interval(-(2**24), 2**24), default=1)

    def _further_constraints(self) -> dict[str, Constraint]:
        return {"high": greater_than_eq(self.low)._replace(text="at least low")}

    @property
    def support(self) -> Constraint:
        return integer_interval(self.low, self.high)

    @property
    def _count(self) -> Array:
        return self.high - self.low + 1

    def _sample(self, key: Array, shape: Shape) -> Array:
        low, high = self.low.astype(jnp.int32), self.high.astype(jnp.int32)
        return low + variates.integer_below(key, high - low + 1, shape)

    def _log_prob(self, x: Array) -> Array:
        return -jnp.log(self._count)

    def _log_cdf(self, x: Array) -> Array:
        return special.log_ratio(x - self.low + 1, self._count)

    def _log_sf(self, x: Array) -> Array:
        return special.log_ratio(self.high - x, self._count)

    def _mean(self) -> Array:
        return (self.low + self.high) / 2

    def _variance(self) -> Array:
        return (self._count**2 - 1) / 12

    def _skewness(self) -> Array:
        return per_variance(0.0, self._variance())

    def _kurtosis(self) -> Array:
        return -1.2 - per_variance(0.2, self._variance())

    def _mode(self) -> Array:
        return self.low

    def _entropy(self) -> Array:
        return jnp.log(self._count)

    def _enumerate_support(self) -> Array:
        return enumerate_range(self, self.low, self.high)
