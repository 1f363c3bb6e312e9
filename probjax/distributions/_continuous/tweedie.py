import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import open_interval, positive
from probjax.distributions._base import Distribution, IntervalWithAtoms, Param, Shape, param
from probjax.distributions._base.arithmetic import safe_divide
from probjax.distributions._base.bisection import first_nonnegative
from probjax.special import elementwise, with_partials, zero_partial

_ATOMS: Any = (0.0,)  # No array, which would start a device on import.
_MAX_RATE = 2e9  # That of `samplers.poisson`.


class Tweedie(Distribution):
    """Tweedie (compound Poisson-gamma): variance ``dispersion mean^power``, for 1 < power < 2.

    It is the sum of a Poisson number of gamma variables, as a year's insurance claims or a day's
    rain are. ``log_prob`` is a log-mass at 0, and a log-density above. The parameters are those of
    R's ``tweedie``. As ``power`` nears 1 and 2 it nears a scaled ``Poisson`` and a ``Gamma``.

    >>> print(f"{Tweedie(1.0, 2.0, 1.5).prob(0.0):.4f}")
    0.3679
    """

    loc: Param = param(positive, alias="mean")
    dispersion: Param = param(positive)
    power: Param = param(open_interval(1, 2))
    support = IntervalWithAtoms(0, math.inf, open_high=True, text="non-negative", atoms=_ATOMS)
    has_grad = False  # The number of terms is discrete.

    def _rate_at(self, mean: Array) -> Array:
        """The mean number of gamma variables."""
        return mean ** (2 - self.power) / (self.dispersion * (2 - self.power))

    @property
    def _shape(self) -> Array:
        """That of each gamma variable."""
        return (2 - self.power) / (self.power - 1)

    def _sample(self, key: Array, shape: Shape) -> Array:
        count_key, sum_key = jax.random.split(key)
        rate = self._rate_at(self.loc)
        # Past the sampler's range a count is as good as normal, and so can be stretched.
        drawn = jnp.minimum(rate, _MAX_RATE)
        count = samplers.poisson(count_key, drawn, shape).astype(rate.dtype)
        count = jnp.where(rate > drawn, rate + (count - drawn) * jnp.sqrt(rate / drawn), count)
        total = samplers.gamma(sum_key, jnp.maximum(count, 1) * self._shape, shape)
        x = jnp.maximum(total * (self.loc / (rate * self._shape)), jnp.finfo(rate.dtype).tiny)
        return jax.lax.stop_gradient(jnp.where(count == 0, 0, x))

    def _log_prob(self, x: Array) -> Array:
        mean, p, at_zero = self.loc, self.power, x == 0
        x = jnp.where(at_zero, 1, x)
        # The series does not depend on the mean, so the gradient of a regression is cheap.
        rate, peak = self._rate_at(mean), self._rate_at(x)
        log_peak = (2 - p) * jnp.log(x) - jnp.log(self.dispersion * (2 - p))
        series = special.log_tweedie_series(log_peak, peak, self._shape)
        t, y = special.log_ratio(x, mean), x * (rate * self._shape / mean)
        fall = _deviance(peak, rate, (p - 2) * t) + _deviance(self._shape * peak, y, (p - 1) * t)
        inside = jnp.where(peak + y == jnp.inf, -jnp.inf, series - fall - jnp.log(x))
        return jnp.where(at_zero, -rate, inside)

    def _log_tail(self, x: Array, *, upper: bool) -> Array:
        rate, at_zero = self._rate_at(self.loc), x == 0
        t = special.log_ratio(jnp.where(at_zero, self.loc, x), self.loc)
        at_atom = special.log1mexp(-rate) if upper else -rate
        return jnp.where(at_zero, at_atom, _log_tail(rate, self._shape, t, upper))

    def _log_cdf(self, x: Array) -> Array:
        return self._log_tail(x, upper=False)

    def _log_sf(self, x: Array) -> Array:
        return self._log_tail(x, upper=True)

    def _at_log_cdf(self, target: Array) -> Array:
        """A search of one tail, which is accurate at both ends."""
        return jax.lax.custom_root(
            lambda x: self.log_cdf(x) - target,
            target + jnp.zeros_like(self.loc),
            first_nonnegative,
            lambda slope, y: y * safe_divide(1.0, slope(jnp.ones_like(y))),  # The atom stays.
        )

    def _icdf(self, p: Array) -> Array:
        return self._at_log_cdf(jnp.log(p))

    def _isf(self, p: Array) -> Array:
        return self._at_log_cdf(jnp.log1p(-p))

    def _at_shares(self, below: Array, above: Array) -> Array:
        return self._at_log_cdf(jnp.where(below < above, jnp.log(below), jnp.log1p(-above)))

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return self.dispersion * self.loc**self.power

    def _skewness(self) -> Array:
        return self.power * jnp.sqrt(self.dispersion * self.loc ** (self.power - 2))

    def _kurtosis(self) -> Array:
        p = self.power
        return p * (2 * p - 1) * self.dispersion * self.loc ** (p - 2)


def _deviance(k: Array, mean: Array, log_ratio: Array) -> Array:
    """`special.poisson_deviance`, given ``log(mean / k)`` more precisely than ``k`` itself."""
    near = jnp.abs(log_ratio) < 1
    close = k * special.expm1mx(jnp.where(near, log_ratio, 0))
    return jnp.where(near, close, mean - k * (1 + log_ratio))


@elementwise
@with_partials(None, None, None, zero_partial)
@jax.jit
def _log_tail(rate: Array, shape: Array, t: Array, upper: Array) -> Array:
    """At ``exp(t)`` times the mean."""
    share, total = shape / (1 + shape), rate * shape
    # The median is about that of a gamma variable with the same two moments, unless it is 0.
    above = (t > -0.5 / (rate * share)) | (rate < math.log(2))
    peak = rate * jnp.exp(share * jnp.where(above == (t > 0), t, 0))
    y = total * jnp.exp(t / 2) * jnp.exp(t / 2), jnp.log(total) + t
    tail = special.log_poisson_gamma_tail(rate, (0 * shape, shape), y, peak, above)
    return jnp.where(above == (upper == 1), tail, special.log1mexp(tail))
