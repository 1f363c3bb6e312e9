import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import Constraint, nonnegative_integer
from probjax.distributions._base import BinaryProbs, Shape, divide, safe_multiply, variates
from probjax.distributions._base.arithmetic import per_variance

_BLOCK = 4096


class Geometric(BinaryProbs):
    """Geometric distribution: failures before the first success; SciPy's ``geom(probs, -1)``."""

    support = nonnegative_integer

    def _further_constraints(self) -> dict[str, Constraint]:
        return self._excluding(0)

    def _sample(self, key: Array, shape: Shape) -> Array:
        # Whole blocks of failures are independent of the rest. One float would skip large counts.
        within, u = variates.uniform_pair(key, shape, self._float_dtype)
        blocks = jnp.floor(jnp.log(u) / (_BLOCK * self._log_q))
        rest = jnp.log1p(jnp.abs(within) * jnp.expm1(_BLOCK * self._log_q)) / self._log_q
        count = _BLOCK * blocks.astype(jnp.int32) + jnp.minimum(rest, _BLOCK - 1).astype(jnp.int32)
        return jnp.where(blocks < 2**31 // _BLOCK, count, jnp.iinfo(jnp.int32).min)

    def _log_prob(self, x: Array) -> Array:
        return safe_multiply(x, self._log_q) + self._log_p

    def _log_cdf(self, x: Array) -> Array:
        rare = self._log_p < -60  # There the complement's log may underflow.
        log_cdf = special.log1mexp(jnp.where(rare, -1, self._log_sf(x)))
        return jnp.where(x == 0, self._log_p, jnp.where(rare, self._log_p + jnp.log1p(x), log_cdf))

    def _log_sf(self, x: Array) -> Array:
        return (x + 1) * self._log_q

    def _mean(self) -> Array:
        return divide(self._q, self.probs)

    def _variance(self) -> Array:
        return self._mean() / self.probs

    def _skewness(self) -> Array:
        return per_variance(1 + self._q, self._q, 0.5)

    def _kurtosis(self) -> Array:
        return 6 + per_variance(self.probs**2, self._q)

    def _mode(self) -> Array:
        return jnp.zeros_like(self.probs)

    def _entropy(self) -> Array:
        rare = self._log_p < -40
        waiting = divide(safe_multiply(self._q, self._log_q), jnp.where(rare, 1, self.probs))
        return -self._log_p - jnp.where(rare, -1, waiting)
