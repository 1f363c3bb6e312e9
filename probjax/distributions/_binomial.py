import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import describe, is_traced
from probjax.constraints import Constraint, integer_interval, nonnegative_integer
from probjax.distributions._batched import Param, param
from probjax.distributions._probs import BinaryProbs


class Binomial(BinaryProbs):
    """The number of successes in ``total_count`` trials; SciPy's ``binom``."""

    total_count: Param = param(nonnegative_integer, default=1)

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self.total_count)

    def _log_prob(self, x: Array) -> Array:
        return self._log_binomial(x, self.total_count - x)

    def _log_cdf(self, x: Array) -> Array:
        return self._log_beta_tail(x + 1, jnp.maximum(self.total_count - x, 1), upper=True)

    def _log_sf(self, x: Array) -> Array:
        return self._log_beta_tail(x + 1, jnp.maximum(self.total_count - x, 1), upper=False)

    def _mean(self) -> Array:
        return self.total_count * self.probs

    def _variance(self) -> Array:
        return self.total_count * self.probs * self._q

    def _mode(self) -> Array:
        return jnp.minimum(jnp.floor((self.total_count + 1) * self.probs), self.total_count)

    def _enumerate_support(self) -> Array:
        counts = None if is_traced(self.total_count) else np.unique(self.total_count)
        if counts is None or len(counts) != 1:
            raise NotImplementedError(
                "Binomial: enumerate_support needs one concrete total_count, "
                f"got {describe(self.total_count)}"
            )
        return jnp.arange(int(counts[0]) + 1)
