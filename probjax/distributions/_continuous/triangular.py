import jax.numpy as jnp
from jax import Array

from probjax.constraints import Constraint, real
from probjax.distributions._base import BothTails, Param, param, safe_log
from probjax.distributions._continuous.uniform import FiniteInterval
from probjax.special import elementwise, forward_mode, log_quotient


class Triangular(FiniteInterval, BothTails):
    """Triangular distribution: a density that rises from ``low`` to ``peak``, falls to ``high``."""

    peak: Param = param(real, default=0.5)

    def _further_constraints(self) -> dict[str, Constraint]:
        peak = self.support._replace(text="between low and high")
        return super()._further_constraints() | {"peak": peak}

    @property
    def _sides(self) -> tuple[Array, Array]:
        return self.peak - self.low, self.high - self.peak

    def _log_prob(self, x: Array) -> Array:
        rise, fall = self._sides
        left = x < self.peak
        side = jnp.where(x == self.peak, 1, jnp.where(left, rise, fall))
        height = jnp.where(x == self.peak, 1, jnp.where(left, x - self.low, self.high - x) / side)
        return safe_log(height) - jnp.log((rise + fall) / 2)

    def _cdf(self, x: Array) -> Array:
        return _mass_below(self.low, self.peak, self.high, x)

    def _sf(self, x: Array) -> Array:
        return _mass_below(-self.high, -self.peak, -self.low, -x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        below = _log_mass_below(self.low, self.peak, self.high, x)
        return below, _log_mass_below(-self.high, -self.peak, -self.low, -x)

    def _icdf(self, p: Array) -> Array:
        return _quantile(self.low, self.peak, self.high, p)

    def _isf(self, p: Array) -> Array:
        return -_quantile(-self.high, -self.peak, -self.low, p)

    def _mean(self) -> Array:
        return (self.low + self.peak + self.high) / 3

    def _variance(self) -> Array:
        rise, fall = self._sides
        return (rise**2 + rise * fall + fall**2) / 18

    def _skewness(self) -> Array:
        rise, fall = (side / (self.high - self.low) for side in self._sides)
        lean = (fall - rise) * (1 + rise) * (1 + fall)
        return 2**0.5 / 5 * lean / (1 - rise * fall) ** 1.5

    def _kurtosis(self) -> float:
        return -0.6

    def _mode(self) -> Array:
        return self.peak

    def _entropy(self) -> Array:
        return 0.5 + jnp.log((self.high - self.low) / 2)


@elementwise
@forward_mode
def _mass_below(low: Array, peak: Array, high: Array, x: Array) -> Array:
    rising = (x - low) * ((x - low) / (peak - low))
    falling = (peak - low) + (x - peak) * (1 + (high - x) / (high - peak))
    return jnp.where(x < peak, rising, falling) / (high - low)


@elementwise
@forward_mode
def _log_mass_below(low: Array, peak: Array, high: Array, x: Array) -> Array:
    rising = log_quotient(x - low, peak - low) + log_quotient(x - low, high - low)
    return jnp.where(x < peak, rising, jnp.log(_mass_below(low, peak, high, x)))


@elementwise
@forward_mode
def _quantile(low: Array, peak: Array, high: Array, p: Array) -> Array:
    width, rise, fall = high - low, peak - low, high - peak
    left = jnp.sqrt((1 - p) * width / fall)  # The share of the fall that is still to come.
    falling = jnp.where(left < 0.5, high - left * fall, peak + (p * width - rise) / (1 + left))
    return jnp.where(p * width < rise, low + jnp.sqrt(p * width) * jnp.sqrt(rise), falling)
