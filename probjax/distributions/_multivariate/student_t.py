import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._jaxpr import fused
from probjax._sharing import original
from probjax.constraints import lower_cholesky, real_vector
from probjax.distributions._base import Param, Shape, divide, param, variates
from probjax.distributions._continuous.degrees_of_freedom import StudentBase
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.distributions._multivariate.matrices import (
    Unbounded,
    check_event_sizes,
    fill_scalar_loc,
    gram,
    log_det_lower,
    matvec,
)
from probjax.special import row_max, row_sum, solve_lower


class MultivariateStudentT(Unbounded, StudentBase):
    """Multivariate Student's t-distribution; SciPy's ``multivariate_t``.

    Its density is in proportion to ``(1 + |z|² / df)^(-(df + n) / 2)``, where ``x`` is
    ``loc + scale_tril @ z``. An infinite ``df`` gives the normal distribution.
    """

    loc: Param = param(real_vector)
    scale_tril: Param = param(lower_cholesky)
    support = real_vector

    def __post_init__(self) -> None:
        fill_scalar_loc(self, "scale_tril")
        super().__post_init__()
        check_event_sizes(self, loc="n", scale_tril="nn")

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1:]

    @property
    def _log_peak(self) -> Array:
        a, half = self._finite_df / 2, self.event_shape[0] / 2
        excess = self._unless_normal(special.lgamma_difference(a, half) - half * jnp.log(a), 0)
        return excess - 2 * half * HALF_LOG_2PI - log_det_lower(self.scale_tril)

    def _sample(self, key: Array, shape: Shape) -> Array:
        (first, second), a = jax.random.split(key), self._finite_df / 2
        log_size = self._unless_normal(-variates.log_unit_gamma(first, a, shape[:-1]), 0) / 2
        size = jnp.exp(jnp.minimum(log_size, 0.8 * math.log(jnp.finfo(a.dtype).max)))
        z = size[..., None] * samplers.normal(second, shape, self.dtype)
        return self.loc + matvec(jnp.tril(self.scale_tril), z)

    def _log_prob(self, x: Array) -> Array:
        d = self._replace(df=original(self.df))
        offset = x - self.loc
        # A far offset is taken in larger units, so that it does not overflow when standardized.
        is_far = row_sum(jnp.abs(offset)) > 2.0**64
        unit = d._unless_normal(jnp.where(is_far, 2.0**-40, 1), 1).astype(x.dtype)
        z = solve_lower(self.scale_tril, (offset * unit[..., None])[..., None])[..., 0]
        size = d._unless_normal(jnp.maximum(row_max(jnp.abs(z)), 1), 1)  # Its square may overflow.
        squares = row_sum((z / size[..., None]) ** 2)
        log_decay = _log1p_ratio(squares, size, unit, d._finite_df)
        heavy = (d._finite_df + x.shape[-1]) / 2 * log_decay
        return d._log_peak - d._unless_normal(heavy, squares / 2)

    def _mean(self) -> Array:
        return jnp.where(self.df[..., None] > 1, self.loc, jnp.nan)

    def _variance(self) -> Array:
        return self._second_moment((jnp.tril(self.scale_tril) ** 2).sum(-1))

    def _covariance(self) -> Array:
        diverging = jnp.where(jnp.eye(self.event_shape[0], dtype=bool), jnp.inf, jnp.nan)
        return self._second_moment(gram(jnp.tril(self.scale_tril)), diverging)

    def _entropy(self) -> Array:
        a, half = self._finite_df / 2, self.event_shape[0] / 2
        mean_decay = (a + half) * special.digamma_difference(a, half)
        return self._unless_normal(mean_decay, half) - self._log_peak


@fused
def _log1p_ratio(squares: Array, size: Array, unit: Array, df: Array) -> Array:
    """``log(1 + squares (size / unit)² / df)``."""
    ratio = divide(squares * size * size / unit**2, df)
    far = jnp.log(squares / unit**2) + 2 * jnp.log(size) - jnp.log(df)
    return jnp.where(ratio < 1e18, jnp.log1p(ratio), far)
