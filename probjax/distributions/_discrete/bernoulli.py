import jax.numpy as jnp
from jax import Array

from probjax.constraints import boolean
from probjax.distributions._base import BinaryProbs, Shape, safe_multiply, variates
from probjax.distributions._base.arithmetic import per_variance


class Bernoulli(BinaryProbs):
    """Bernoulli distribution: 1 with probability ``probs``, else 0; SciPy's ``bernoulli``.

    >>> float(Bernoulli(logits=0.0).mean())
    0.5
    """

    _may_overflow = False
    support = boolean

    def _sample(self, key: Array, shape: Shape) -> Array:
        # Draws the rarer outcome, whose probability is the one that floats resolve.
        u = variates.fine_uniform(key, shape, self._float_dtype)
        return (u < jnp.minimum(self.probs, self._q)) ^ (self.probs > self._q)

    def _log_prob(self, x: Array) -> Array:
        return jnp.where(x == 1, self._log_p, self._log_q)

    # The cumulative hooks see only x = 0.

    def _cdf(self, x: Array) -> Array:
        return self._q

    def _sf(self, x: Array) -> Array:
        return self.probs

    def _log_cdf(self, x: Array) -> Array:
        return self._log_q

    def _log_sf(self, x: Array) -> Array:
        return self._log_p

    def _icdf(self, p: Array) -> Array:
        return (p > self._q).astype(p.dtype)

    def _isf(self, p: Array) -> Array:
        return (p < self.probs).astype(p.dtype)

    def _mean(self) -> Array:
        return self.probs

    def _variance(self) -> Array:
        return self.probs * self._q

    def _stddev(self) -> Array:
        return jnp.exp((self._log_p + self._log_q) / 2)

    def _skewness(self) -> Array:
        return per_variance(self._q - self.probs, self._variance(), 0.5)

    def _kurtosis(self) -> Array:
        return per_variance(1 - 6 * self._variance(), self._variance())

    def _mode(self) -> Array:
        return self.logits > 0

    def _entropy(self) -> Array:
        return -safe_multiply(self.probs, self._log_p) - safe_multiply(self._q, self._log_q)

    def _enumerate_support(self) -> Array:
        return jnp.arange(2)
