import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax._sharing import original
from probjax.constraints import corr_matrix
from probjax.distributions._base import Shape
from probjax.distributions._multivariate.lkj_cholesky import LKJBase, log_square_diagonal
from probjax.distributions._multivariate.matrices import gram


class LKJ(LKJBase):
    """LKJ distribution of a correlation matrix: density ∝ ``det^(concentration - 1)``.

    From Lewandowski, Kurowicka and Joe (2009). The density is over the entries below the diagonal.
    The mode is NaN for a ``concentration`` below 1. ``LKJCholesky`` is that of the Cholesky factor,
    which floats hold better where the matrix is nearly singular.
    """

    support = corr_matrix

    @property
    def _is_diagonal(self) -> Array:
        return jnp.eye(self.dim, dtype=bool)

    def _sample(self, key: Array, shape: Shape) -> Array:
        margin = 2 * (self.dim + 1) * jnp.finfo(self.dtype).eps  # Definite despite rounding.
        return jnp.where(self._is_diagonal, 1, (1 - margin) * gram(self._sample_factor(key, shape)))

    def _log_prob(self, x: Array) -> Array:
        d = self._replace(concentration=original(self.concentration))
        log_det = special.row_sum(log_square_diagonal(special.cholesky(x)))
        return d._log_peak + (d.concentration - 1) * log_det

    def _mean(self) -> Array:
        return self._is_diagonal

    def _variance(self) -> Array:
        return jnp.where(self._is_diagonal, 0, self._spread)

    def _covariance(self) -> Array:
        # Correlations are uncorrelated: flipping one variable's sign changes only one of any two.
        same = self._is_diagonal[:, None, :, None] & self._is_diagonal[None, :, None, :]
        return jnp.where(same | same.mT, self._variance()[..., None, None], 0)

    def _entropy(self) -> Array:
        mean_log_det = -special.digamma_difference(*self._shapes).sum(-1)
        return (1 - self.concentration) * mean_log_det - self._log_peak
