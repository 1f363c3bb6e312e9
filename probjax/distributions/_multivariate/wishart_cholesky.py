import math

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import lower_cholesky, positive, positive_definite
from probjax.distributions._base import Param, Shape, param
from probjax.distributions._base.arithmetic import lgamma_curvature
from probjax.distributions._multivariate.matrices import diagonal_matrix, matmul
from probjax.distributions._multivariate.wishart import WishartBase


class WishartCholesky(WishartBase):
    """Cholesky factor of a Wishart matrix with ``concentration`` degrees of freedom, as in NumPyro.

    Give exactly one of the three matrices, of size ``n``. ``concentration`` is any real number
    above ``n - 1``. The density is over the lower triangle. The mode is NaN unless
    ``concentration > n``.
    """

    concentration: Param = param(positive)
    scale_matrix: Param = param(positive_definite, default=None, read="_read_matrix")
    rate_matrix: Param = param(positive_definite, default=None, read="_read_inverse")
    scale_tril: Param = param(lower_cholesky, default=None, read="_read_tril")
    support = lower_cholesky
    _df_name = "concentration"
    _forms = ("scale_matrix", "rate_matrix", "scale_tril")

    def _log_jacobian(self, log_diagonal: Array) -> Array:
        """Of the map from the factor to the matrix."""
        powers = self._size - 2 * self._offsets
        return special.row_sum(powers * log_diagonal) + self._size * math.log(2)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return jnp.tril(matmul(self.scale_tril, self._sample_bartlett(key, shape)))

    def _log_prob(self, x: Array) -> Array:
        log_jacobian = self._log_jacobian(jnp.log(special.diagonal(x)))
        return self._log_density(self._whiten(x), x) + log_jacobian

    @property
    def _log_excess(self) -> Array:
        """The log of mean square over squared mean, on the diagonal of Bartlett's factor."""
        return lgamma_curvature(self._shapes, jnp.full_like(self._shapes, 0.5)) / 4

    @property
    def _bartlett_variances(self) -> Array:
        on_diagonal = -2 * self._shapes * jnp.expm1(-self._log_excess)
        return jnp.tri(self._size, k=-1, dtype=self.dtype) + diagonal_matrix(on_diagonal)

    def _mean(self) -> Array:
        roots = jnp.sqrt(2 * self._shapes) * jnp.exp(-self._log_excess / 2)
        return self.scale_tril * roots[..., None, :]

    def _variance(self) -> Array:
        return matmul(self.scale_tril**2, self._bartlett_variances)

    def _covariance(self) -> Array:
        # Columns are independent.
        tril, variances = self.scale_tril, self._bartlett_variances
        within = jnp.einsum("...im,...mj,...km->...ijk", tril, variances, tril, precision="highest")
        return jnp.where(jnp.eye(self._size, dtype=bool)[:, None], within[..., None], 0)

    def _mode(self) -> Array:
        has_peak = self.concentration[..., None, None] > self._size
        squares = jnp.where(has_peak, 2 * self._shapes[..., None, :] - 1, jnp.nan)
        return self.scale_tril * jnp.sqrt(squares)

    def _entropy(self) -> Array:
        mean_log_square = jnp.log(2 * self._shapes) - special.log_minus_digamma(self._shapes)
        mean_log = jnp.log(special.diagonal(self.scale_tril)) + mean_log_square / 2
        return self._entropy_of_power(1) - self._log_jacobian(mean_log)
