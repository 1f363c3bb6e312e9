from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax import samplers
from probjax._sharing import original
from probjax.constraints import independent, positive
from probjax.distributions._base import Param, Shape, divide, param
from probjax.distributions._continuous.normal import Normal
from probjax.distributions._multivariate.matrices import (
    check_event_sizes,
    diagonal_matrix,
    fill_scalar_loc,
)
from probjax.distributions._multivariate.normal import MultivariateNormalBase
from probjax.special import row_sum


class MultivariateNormalDiag(MultivariateNormalBase):
    """Multivariate normal with a diagonal covariance, of standard deviations ``scale_diag``."""

    scale_diag: Param = param(independent(positive, 1))

    def __post_init__(self) -> None:
        fill_scalar_loc(self, "scale_diag")
        super().__post_init__()
        check_event_sizes(self, loc="n", scale_diag="n")

    def _whiten(self, columns: Array) -> Array:
        return divide(columns, original(self.scale_diag, 1)[..., None])

    @property
    def _half_log_det(self) -> Array:
        return row_sum(jnp.log(original(self.scale_diag, 1)))

    def _read_tril(self) -> Array:
        return diagonal_matrix(self.scale_diag)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale_diag * samplers.normal(key, shape, self.dtype)

    def _log_cdf(self, x: Array) -> Array:
        return row_sum(Normal(self.loc, self.scale_diag, validate_args=False).log_cdf(x))

    def _marginal(self, entries: Array) -> Any:
        return MultivariateNormalDiag(self.loc[..., entries], self.scale_diag[..., entries])

    def _conditional(self, rest: Array, known: Array, residuals: Array) -> Any:
        shift = 0 * residuals.sum(-1, keepdims=True)  # Has their batch shape, and their NaN.
        return MultivariateNormalDiag(self.loc[..., rest] + shift, self.scale_diag[..., rest])

    def _variance(self) -> Array:
        return self.scale_diag**2

    def _stddev(self) -> Array:
        return self.scale_diag

    def _covariance(self) -> Array:
        return diagonal_matrix(self._variance())
