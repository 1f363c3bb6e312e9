import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Distribution, Param, Shape, param, variates
from probjax.distributions._base.arithmetic import (
    lgamma_curvature,
    log1m_exp_exp,
    log_limit_at_zero,
    log_sigmoid,
)


class Dagum(Distribution):
    """Dagum (Burr III) distribution of incomes: CDF ``(1 + (scale / x)^sharpness)^-concentration``.

    SciPy's ``burr(sharpness, concentration, 0, scale)``.
    """

    concentration: Param = param(positive)
    sharpness: Param = param(positive)
    scale: Param = param(positive, default=1.0)
    support = nonnegative

    def _logit(self, x: Array) -> Array:
        return self.sharpness * special.log_ratio(x, self.scale)

    def _log_quantile(self, log_cdf: Array) -> Array:
        """That of ``x / scale``."""
        log_p = log_cdf / self.concentration
        return (log_p - special.log1mexp(log_p)) / self.sharpness

    def _at_log_cdf(self, log_cdf: Array) -> Array:
        root = jnp.exp(self._log_quantile(log_cdf) / 2)  # As in `Weibull`.
        return root * (self.scale * root)

    def _sample(self, key: Array, shape: Shape) -> Array:
        # The upper tail is the heavy one, and the noise is finest near 0.
        log_cdf = jnp.log1p(-variates.fine_uniform(key, shape, self.dtype))
        return variates.scaled_exp(self.scale, self._log_quantile(log_cdf))

    def _log_prob(self, x: Array) -> Array:
        p, a, at_zero = self.concentration, self.sharpness, x == 0
        log_z = special.log_ratio(jnp.where(at_zero, self.scale, x), self.scale)
        limit = log_limit_at_zero(a * p, jnp.zeros_like(log_z))
        inside = _log_kernel(p, a * log_z) - log_z
        return jnp.log(a * p / self.scale) + jnp.where(at_zero, limit, inside)

    def _log_cdf(self, x: Array) -> Array:
        return self.concentration * log_sigmoid(self._logit(x))

    def _log_sf(self, x: Array) -> Array:
        t = self._logit(x)
        log_softplus = jnp.where(t > 40, -t, jnp.log(-log_sigmoid(jnp.minimum(t, 41))))
        return log1m_exp_exp(jnp.log(self.concentration) + log_softplus)

    def _icdf(self, p: Array) -> Array:
        return self._at_log_cdf(jnp.log(p))

    def _isf(self, p: Array) -> Array:
        return self._at_log_cdf(jnp.log1p(-p))

    def _mean(self) -> Array:
        s = 1 / jnp.where(self.sharpness > 1, self.sharpness, 2)
        rising = special.lgamma_difference(self.concentration, s)
        mean = self.scale * jnp.exp(rising + special.lgamma_difference(1.0, -s))
        return jnp.where(self.sharpness > 1, mean, jnp.inf)

    def _variance(self) -> Array:
        a = jnp.where(self.sharpness > 2, self.sharpness, 3)
        starts = jnp.stack([self.concentration, jnp.ones_like(a)])
        spread = jnp.expm1(lgamma_curvature(starts, jnp.stack([1 / a, -1 / a])).sum(0) / a**2)
        mean = self._replace(sharpness=a)._mean()
        return jnp.where(self.sharpness > 2, mean * (mean * spread), jnp.inf)

    def _mode(self) -> Array:
        a, rise = self.sharpness, self.sharpness * self.concentration - 1
        return jnp.where(
            rise > 0, self.scale * (jnp.where(rise > 0, rise, 1) / (a + 1)) ** (1 / a), 0
        )

    def _entropy(self) -> Array:
        p, a = self.concentration, self.sharpness
        harmonic = special.digamma_difference(1.0, p)
        return special.log_ratio(self.scale, a * p) + 1 + harmonic + (harmonic - 1 / p) / a


@special.with_partials(
    lambda _, p, t: jnp.where(t < 0, t, 0) - jnp.log1p(_odds(t)),
    lambda _, p, t: jnp.where(t < 0, p - _odds(t), p * _odds(t) - 1) / (1 + _odds(t)),
)
def _log_kernel(p: Array, t: Array) -> Array:
    """``p log_sigmoid(t) + log_sigmoid(-t)``."""
    return jnp.where(t < 0, p * t, -t) - (p + 1) * jnp.log1p(_odds(t))


def _odds(t: Array) -> Array:
    return jnp.exp(jnp.where(t < 0, t, -t))
