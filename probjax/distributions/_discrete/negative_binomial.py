import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import Constraint, nonnegative, nonnegative_integer
from probjax.distributions._base import BinaryProbs, Param, Shape, param
from probjax.distributions._base.arithmetic import per_variance
from probjax.distributions._discrete.summation import Summed


class NegativeBinomial(BinaryProbs, Summed):
    """Negative binomial distribution: the successes before ``total_count`` failures.

    ``total_count`` need not be an integer. SciPy's ``nbinom(total_count, 1 - probs)``.
    """

    total_count: Param = param(nonnegative)
    support = nonnegative_integer

    def _further_constraints(self) -> dict[str, Constraint]:
        return self._excluding(1)

    @property
    def _last_count(self) -> Array:
        return jnp.floor(self._mean() + 12 * self._stddev() + 60 / self._q)

    def _sample(self, key: Array, shape: Shape) -> Array:
        rate_key, count_key = jax.random.split(key)
        mixing = samplers.gamma(rate_key, self.total_count, shape)
        rate = jnp.where(self.total_count == 0, 0, mixing * (self.probs / self._q))
        return samplers.poisson(count_key, rate)

    def _log_prob(self, x: Array) -> Array:
        # Of all the orders of the trials, those that end in a failure.
        r = jnp.where(x == 0, 1, self.total_count)
        return self._log_binomial(x, self.total_count) + special.log_quotient(r, r + x)

    def _log_cdf(self, x: Array) -> Array:
        return self._log_beta_tail(x + 1, self.total_count, upper=True)

    def _log_sf(self, x: Array) -> Array:
        return self._log_beta_tail(x + 1, self.total_count, upper=False)

    def _mean(self) -> Array:
        return self.total_count * self.probs / self._q

    def _variance(self) -> Array:
        return self._mean() / self._q

    def _skewness(self) -> Array:
        return per_variance(1 + self.probs, self.total_count * self.probs, 0.5)

    def _kurtosis(self) -> Array:
        return per_variance(6 * self.probs + self._q**2, self.total_count * self.probs)

    def _mode(self) -> Array:
        return jnp.floor(jnp.maximum(self.total_count - 1, 0) * self.probs / self._q)
