import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import nonnegative_integer, positive
from probjax.distributions._base import Param, Shape, param
from probjax.distributions._base.arithmetic import per_variance
from probjax.distributions._continuous.beta import Beta
from probjax.distributions._discrete.binomial import Trials
from probjax.distributions._discrete.summation import sum_on_each_side
from probjax.special import elementwise, log_beta_binomial, with_partials, zero_partial


class BetaBinomial(Trials):
    """Beta-binomial: a ``Binomial`` with a ``Beta`` probability; SciPy's ``betabinom``."""

    concentration1: Param = param(positive)
    concentration0: Param = param(positive)
    total_count: Param = param(nonnegative_integer, default=1)

    @property
    def _beta(self) -> Beta:
        return Beta(self.concentration1, self.concentration0, validate_args=False)

    def _sample(self, key: Array, shape: Shape) -> Array:
        # The rarer outcome's probability is the one that floats resolve.
        (chance_key, count_key), (a, b) = jax.random.split(key), self._beta._shapes
        p = samplers.beta(chance_key, jnp.minimum(a, b), jnp.maximum(a, b), shape)
        rare = samplers.binomial(count_key, self.total_count, p)
        return jnp.where((a > b) & (rare >= 0), self.total_count.astype(rare.dtype) - rare, rare)

    def _log_mass(self, count: Array, rest: Array) -> Array:
        return log_beta_binomial(*self._beta._shapes, count, rest)

    def _log_cdf(self, x: Array) -> Array:
        return _log_tail(*self._beta._shapes, self.total_count, x, 0)

    def _log_sf(self, x: Array) -> Array:
        return _log_tail(*self._beta._shapes, self.total_count, x, 1)

    def _mean(self) -> Array:
        return self.total_count * self._beta._mean()

    def _variance(self) -> Array:
        a, b = self._beta._shapes
        return self.total_count * (a + b + self.total_count) * self._beta._variance()

    def _skewness(self) -> Array:
        (a, b), n = self._beta._shapes, self.total_count
        lean = (b - a) / (a + b) * ((a + b + 2 * n) / (a + b + 2))
        return per_variance(lean, self._variance(), 0.5)

    def _mode(self) -> Array:
        (a, b), n = self._beta._shapes, self.total_count
        peak = jnp.floor((n + 1) * (a - 1) / (a + b - 2))
        return jnp.where(a + b > 2, jnp.clip(peak, 0, n), n * (a > b))


@elementwise
@with_partials(None, None, zero_partial, zero_partial, zero_partial)
def _log_tail(a: Array, b: Array, n: Array, x: Array, upper: Array) -> Array:
    ends = jnp.stack([jnp.zeros_like(x), x, jnp.minimum(x + 1, n), n])
    unit = jax.lax.stop_gradient(
        log_beta_binomial(a, b, ends, n - ends).reshape(2, 2, *x.shape).max(1)
    )
    sums = sum_on_each_side(lambda k, rest: jnp.exp(log_beta_binomial(a, b, k, rest) - unit), x, n)
    below, above = jnp.log(sums) + unit
    # The side with the mean may hold a peak too sharp for its sum, but is then not the smaller.
    half = -math.log(2)
    is_below = jnp.where(x < n * (a / (a + b)), below < half, above > half)
    smaller = jnp.where(is_below, below, above)
    return jnp.where(is_below == (upper == 0), smaller, special.log1mexp(smaller))
