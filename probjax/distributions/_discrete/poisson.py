import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import (
    Constraint,
    IntervalSet,
    extended_real,
    nonnegative,
    nonnegative_integer,
)
from probjax.distributions._base import Distribution, Param, Shape, param, safe_log, safe_multiply
from probjax.distributions._base.arithmetic import per_variance, safe_exp


class Poisson(Distribution):
    """Poisson distribution: mass ``rate^k exp(-rate) / k!``; SciPy's ``poisson``.

    Samples need ``rate <= 2e9``. Give exactly one of ``rate`` and ``log_rate``. The second stays
    right where a rate underflows.

    >>> float(Poisson(0.0).prob(0))
    1.0
    >>> float(Poisson(log_rate=-200.0).log_prob(1))
    -200.0
    """

    rate: Param = param(nonnegative, default=None, read="_read_rate")
    log_rate: Param = param(extended_real, default=None, kw_only=True, read="_read_log_rate")
    support = nonnegative_integer
    _forms = ("rate", "log_rate")

    def _further_constraints(self) -> dict[str, Constraint]:
        below_infinity = IntervalSet(-math.inf, math.inf, open_low=False, open_high=True)
        return {"log_rate": below_infinity} if self._from_log else {}

    @property
    def _from_log(self) -> bool:
        return vars(self)["rate"] is None

    def _read_rate(self) -> Array:
        return safe_exp(self.log_rate) if self._from_log else vars(self)["rate"]

    def _read_log_rate(self) -> Array:
        return vars(self)["log_rate"] if self._from_log else safe_log(self.rate)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.poisson(key, self.rate, shape)

    def _log_prob(self, x: Array) -> Array:
        if self._from_log:
            # The mass at the nearest moderate rate, and the step from there, which has the slopes.
            near = jax.lax.stop_gradient(jnp.clip(self.log_rate, 0, 80))
            step = safe_multiply(x, self.log_rate - near) + (safe_exp(near) - self.rate)
            return jnp.where(x == 0, -self.rate, special.log_poisson(x, safe_exp(near)) + step)
        impossible = (self.rate == 0) & (x > 0)
        return jnp.where(
            impossible, -jnp.inf, special.log_poisson(jnp.where(impossible, 0, x), self.rate)
        )

    def _cdf(self, x: Array) -> Array:
        return special.gammaincc(x + 1, self.rate)

    def _sf(self, x: Array) -> Array:
        return special.gammainc(x + 1, self.rate)

    def _log_cdf(self, x: Array) -> Array:
        return special.log_gammaincc(x + 1, self.rate)

    def _log_sf(self, x: Array) -> Array:
        if self._from_log:
            faint, first_term = self.log_rate < -40, self._log_prob(x + 1)
        else:  # At 0 the slope is infinite, and would make a wrapper's gradient NaN.
            faint, first_term = self.rate == 0, jnp.full_like(x, -jnp.inf)
        tail = special.log_gammainc(x + 1, jnp.where(faint, 1, self.rate))
        return jnp.where(faint, first_term, tail)

    def _mean(self) -> Array:
        return self.rate

    def _variance(self) -> Array:
        return self.rate

    def _skewness(self) -> Array:
        return per_variance(1.0, self.rate, 0.5)

    def _kurtosis(self) -> Array:
        return per_variance(1.0, self.rate)

    def _mode(self) -> Array:
        return jnp.floor(self.rate)

    def _entropy(self) -> Array:
        # Below a rate of 50, 128 terms reach 11 standard deviations. Above, the asymptotic series
        # in 1 / rate is within 1e-10.
        small = self.rate < 50
        low, high = jnp.where(small, self.rate, 1), jnp.where(small, 50, self.rate)
        terms = self._replace(rate=low[..., None], log_rate=None)
        log_mass = terms._log_prob(jnp.arange(128, dtype=low.dtype))
        series = jnp.array([863 / 2520, 9 / 80, 19 / 360, 1 / 24, 1 / 12, 0], high.dtype)
        expansion = (jnp.log(high) + math.log(2 * math.pi) + 1) / 2 - jnp.polyval(series, 1 / high)
        return jnp.where(small, -safe_multiply(jnp.exp(log_mass), log_mass).sum(-1), expansion)
