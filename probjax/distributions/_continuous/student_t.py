import math

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._base import Shape, variates
from probjax.distributions._base.arithmetic import divide, log1p_square, moment_beyond
from probjax.distributions._continuous.degrees_of_freedom import StudentBase
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.distributions._continuous.symmetric import Symmetric
from probjax.samplers import quarter_sine


class StudentT(Symmetric, StudentBase):
    """Student's t-distribution: density ∝ ``(1 + z² / df)^(-(df + 1) / 2)``; SciPy's ``t``.

    ``z`` is ``(x - loc) / scale``. An infinite ``df`` gives the normal distribution.
    """

    @property
    def _log_peak(self) -> Array:
        return special.log_student_peak(self._finite_df)

    def _is_central(self, z: Array) -> Array:
        """Where the CDF is a straight line to rounding, and its logit form has no slope."""
        return jnp.abs(z) < jnp.sqrt(jnp.finfo(z.dtype).eps * jnp.minimum(self.df, 1))

    def _sample(self, key: Array, shape: Shape) -> Array:
        # The polar method of Bailey (1994), which needs no rejection and is normal at 1 / df = 0.
        angle, u = variates.uniform_pair(key, shape, self.dtype)
        square = -2 * jnp.log(u)
        shrink = jnp.sqrt(special.expm1_over(square, -1 / self.df))
        radius = variates.scaled_exp(self.scale * shrink, square / 2 / self.df)
        return self.loc + radius * quarter_sine(angle)

    def _log_prob(self, x: Array) -> Array:
        df, offset = self._finite_df, x - self.loc
        if_normal = jnp.where(self.df == jnp.inf, divide(offset, self.scale), 0)
        value = self._log_peak - (df + 1) / 2 * log1p_square(offset, jnp.sqrt(df), self.scale)
        return self._unless_normal(value, -(if_normal**2) / 2 - HALF_LOG_2PI) - jnp.log(self.scale)

    def _standard_log_cdf(self, z: Array) -> Array:
        df, central = self._finite_df, self._is_central(z)
        logit = 2 * special.log_ratio(jnp.sqrt(df), jnp.where(central, 1, jnp.abs(z)))
        log_tail = special.log_betainc_logit(df / 2, 0.5, logit) - math.log(2)
        outer = jnp.where(z < 0, log_tail, special.log1mexp(log_tail))
        inner = jnp.log(0.5 + jnp.where(central, z, 0) * jnp.exp(self._log_peak))
        return self._unless_normal(jnp.where(central, inner, outer), special.log_ndtr(z))

    def _standard_icdf(self, p: Array) -> Array:
        df, inner = self._finite_df, (p - 0.5) * jnp.exp(-self._log_peak)
        central = self._is_central(inner)
        tails = jnp.where(central, 0.5, 2 * jnp.minimum(p, 1 - p))
        size = jnp.exp((jnp.log(df) - special.betaincinv_logit(df / 2, 0.5, tails)) / 2)
        outer = jnp.where(p < 0.5, -size, size)
        return self._unless_normal(jnp.where(central, inner, outer), special.ndtri(p))

    def _mean(self) -> Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    def _variance(self) -> Array:
        return self._second_moment(self.scale**2)

    def _stddev(self) -> Array:
        return self.scale * jnp.sqrt(self._second_moment(jnp.ones_like(self.scale)))

    def _skewness(self) -> Array:
        return jnp.where(self.df > 3, 0, jnp.nan)

    def _kurtosis(self) -> Array:
        return moment_beyond(4, self.df, lambda df: 6 / (df - 4))

    def _entropy(self) -> Array:
        df = self._finite_df
        value = (df + 1) / 2 * special.digamma_difference(df / 2, 0.5) - self._log_peak
        return self._unless_normal(value, HALF_LOG_2PI + 0.5) + jnp.log(self.scale)
