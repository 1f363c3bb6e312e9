import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._checks import Shape
from probjax.constraints import Constraint, integer_interval, nonnegative_integer, positive
from probjax.distributions._arithmetic import (
    from_smaller_tail,
    log_sum_exp,
)
from probjax.distributions._batched import Param, param
from probjax.distributions._beta import Beta
from probjax.distributions._binomial import Binomial, enumerate_range
from probjax.distributions._distribution import Distribution
from probjax.special._derivatives import ignored, with_partials
from probjax.special._elementwise import elementwise

_CHUNK = 64


class BetaBinomial(Distribution):
    """A ``Binomial`` count whose probability is a ``Beta`` variable; SciPy's ``betabinom``.

    The CDF is a sum, and takes time in proportion to ``total_count``.
    """

    concentration1: Param = param(positive)
    concentration0: Param = param(positive)
    total_count: Param = param(nonnegative_integer, default=1)

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self.total_count)

    @property
    def _beta(self) -> Beta:
        return Beta(self.concentration1, self.concentration0, validate_args=False)

    def _sample(self, key: Array, shape: Shape) -> Array:
        chance_key, count_key = jax.random.split(key)
        p = samplers.open_uniform(chance_key, shape, self._float_dtype)
        logits = special.betaincinv_logit(*self._beta._shapes, p)
        return Binomial(self.total_count, logits=logits, validate_args=False)._sample(
            count_key, shape
        )

    def _log_prob(self, x: Array) -> Array:
        return _log_mass(*self._beta._shapes, x, self.total_count - x)

    def _log_cdf(self, x: Array) -> Array:
        return _log_at_most(*self._beta._shapes, self.total_count, x)

    def _log_sf(self, x: Array) -> Array:
        return _log_at_most(*self._beta._shapes[::-1], self.total_count, self.total_count - x - 1)

    def _mean(self) -> Array:
        return self.total_count * self._beta._mean()

    def _variance(self) -> Array:
        a, b = self._beta._shapes
        return self.total_count * (a + b + self.total_count) * self._beta._variance()

    def _enumerate_support(self) -> Array:
        return enumerate_range(self, 0, self.total_count)


def _log_mass(a: Array, b: Array, successes: Array, failures: Array) -> Array:
    """Likelihood times prior over posterior, at any probability. At this one, nothing cancels."""
    t = jax.lax.stop_gradient(special.log_ratio(a + successes, b + failures))
    joint = special.log_binomial_logit(successes, failures, t) + special.log_beta_kernel(a, b, t)
    return joint - special.log_beta_kernel(a + successes, b + failures, t)


@elementwise
@with_partials(None, None, ignored, ignored)
def _log_at_most(a: Array, b: Array, n: Array, x: Array) -> Array:
    def add_chunk(i: Array, tails: Array) -> Array:
        k = (i * _CHUNK + jnp.arange(_CHUNK, dtype=x.dtype)).reshape(-1, *(1,) * x.ndim)
        terms = _log_mass(a, b, jnp.minimum(k, n), jnp.maximum(n - k, 0))
        sides = jnp.stack([k <= x, (k > x) & (k <= n)], 1)
        return log_sum_exp(
            jnp.concatenate([tails[None], jnp.where(sides, terms[:, None], -jnp.inf)]), 0
        )

    chunks = jnp.max(jnp.where(jnp.isfinite(n), n, 0), initial=0).astype(int) // _CHUNK + 1
    below, above = jax.lax.fori_loop(
        0, chunks, add_chunk, jnp.full((2, *x.shape), -jnp.inf, x.dtype)
    )
    return from_smaller_tail(below, above)
