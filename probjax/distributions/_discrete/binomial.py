from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers
from probjax._checks import describe, is_traced
from probjax._pytree import alias
from probjax.constraints import Constraint, integer_interval, nonnegative_integer
from probjax.distributions._base import BinaryProbs, Distribution, Param, Shape, param
from probjax.distributions._base.arithmetic import per_variance
from probjax.distributions._discrete.summation import Summed


class Trials(Summed):
    """The number of successes in ``total_count`` trials, which a family declares."""

    _last_count = alias("total_count")

    if TYPE_CHECKING:

        @property
        def total_count(self) -> Array: ...

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self.total_count)

    def _log_prob(self, x: Array) -> Array:
        return self._log_mass(x, self.total_count - x)

    def _enumerate_support(self) -> Array:
        return enumerate_range(self, 0, self.total_count)


class Binomial(BinaryProbs, Trials):
    """Binomial distribution: the successes in ``total_count`` trials; SciPy's ``binom``."""

    total_count: Param = param(nonnegative_integer, default=1)
    _log_mass = alias("_log_binomial")

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.binomial(key, self.total_count, self.probs, shape, complement=self._q)

    def _log_cdf(self, x: Array) -> Array:
        return self._log_beta_tail(x + 1, jnp.maximum(self.total_count - x, 1), upper=True)

    def _log_sf(self, x: Array) -> Array:
        return self._log_beta_tail(x + 1, jnp.maximum(self.total_count - x, 1), upper=False)

    def _mean(self) -> Array:
        return self.total_count * self.probs

    def _variance(self) -> Array:
        return self.total_count * self.probs * self._q

    def _skewness(self) -> Array:
        return per_variance(self._q - self.probs, self._variance(), 0.5)

    def _kurtosis(self) -> Array:
        return per_variance(1 - 6 * self.probs * self._q, self._variance())

    def _mode(self) -> Array:
        return jnp.minimum(jnp.floor((self.total_count + 1) * self.probs), self.total_count)


def enumerate_range(d: Distribution, low: Array | int, high: Array) -> Array:
    """``low, ..., high``. The length of an array must be known when a function is traced."""
    if is_traced((low, high)) or len(np.unique(low)) != 1 or len(np.unique(high)) != 1:
        raise NotImplementedError(
            f"{type(d).__name__}: enumerate_support needs concrete bounds that the batch shares, "
            f"got {describe(low)} and {describe(high)}"
        )
    return jnp.arange(int(np.min(low)), int(np.max(high)) + 1)
