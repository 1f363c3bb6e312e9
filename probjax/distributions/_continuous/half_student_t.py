import math

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Param, Shape, param
from probjax.distributions._base.arithmetic import moment_beyond
from probjax.distributions._continuous.degrees_of_freedom import StudentBase
from probjax.distributions._continuous.half_normal import HalfNormal
from probjax.distributions._continuous.student_t import StudentT


class HalfStudentT(StudentBase):
    """Half-Student's t-distribution: ``abs`` of ``StudentT(df, 0, scale)``."""

    scale: Param = param(positive, default=1.0)
    support = nonnegative

    @property
    def _two_sided(self) -> StudentT:
        return StudentT(self.df, 0.0, self.scale, validate_args=False)

    @property
    def _limit(self) -> HalfNormal:
        return HalfNormal(self.scale, validate_args=False)

    def _logit(self, x: Array) -> Array:
        """Is the logit of a Beta(1 / 2, df / 2) variable."""
        return 2 * special.log_ratio(x, self.scale * jnp.sqrt(self._finite_df))

    def _at_logit(self, logit: Array) -> Array:
        return jnp.exp(jnp.log(self.scale) + (jnp.log(self._finite_df) + logit) / 2)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return jnp.abs(self._two_sided._sample(key, shape))

    def _log_prob(self, x: Array) -> Array:
        return self._two_sided._log_prob(x) + math.log(2)

    def _log_cdf(self, x: Array) -> Array:
        value = special.log_betainc_logit(0.5, self._finite_df / 2, self._logit(x))
        return self._unless_normal(value, self._limit._log_cdf(x))

    def _log_sf(self, x: Array) -> Array:
        value = special.log_betainc_logit(self._finite_df / 2, 0.5, -self._logit(x))
        return self._unless_normal(value, self._limit._log_sf(x))

    def _icdf(self, p: Array) -> Array:
        value = self._at_logit(special.betaincinv_logit(0.5, self._finite_df / 2, p))
        return self._unless_normal(value, self._limit._icdf(p))

    def _isf(self, p: Array) -> Array:
        value = self._at_logit(-special.betaincinv_logit(self._finite_df / 2, 0.5, p))
        return self._unless_normal(value, self._limit._isf(p))

    def _mean(self) -> Array:
        df = jnp.where(self.df > 1, self._finite_df, 2)
        value = (
            2 * self.scale * df / jnp.where(df > 1, df - 1, 1) * jnp.exp(self._two_sided._log_peak)
        )
        return jnp.where(self.df > 1, self._unless_normal(value, self._limit._mean()), jnp.inf)

    def _variance(self) -> Array:
        mean = jnp.where(self.df > 2, self._mean(), 0)
        return jnp.where(self.df > 2, self._two_sided._variance() - mean**2, jnp.inf)

    def _standard_moments(self, df: Array) -> tuple[Array, Array, Array]:
        """The mean, mean square and mean cube at a scale of 1."""
        standard = HalfStudentT(df, validate_args=False)
        mean = standard._mean()
        return mean, standard._two_sided._variance(), 2 * mean * (1 + 3 / (df - 3))

    def _skewness(self) -> Array:
        def formula(df: Array) -> Array:
            mean, square, cube = self._standard_moments(df)
            return (cube - 3 * mean * square + 2 * mean**3) / (square - mean**2) ** 1.5

        return moment_beyond(3, self.df, formula)

    def _kurtosis(self) -> Array:
        def formula(df: Array) -> Array:
            mean, square, cube = self._standard_moments(df)
            fourth = 3 * square * (1 + 4 / (df - 4))
            central = fourth - 4 * mean * cube + 6 * mean**2 * square - 3 * mean**4
            return central / (square - mean**2) ** 2 - 3

        return moment_beyond(4, self.df, formula)

    def _mode(self) -> Array:
        return jnp.zeros_like(self.scale)

    def _entropy(self) -> Array:
        return self._two_sided._entropy() - math.log(2)
