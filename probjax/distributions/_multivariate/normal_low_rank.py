import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers
from probjax._jaxpr import opaque
from probjax._promotion import standard_promotion
from probjax._sharing import original
from probjax.constraints import independent, positive, real
from probjax.distributions._base import Param, Shape, param
from probjax.distributions._multivariate.matrices import (
    check_event_sizes,
    diagonal_matrix,
    fill_scalar_loc,
    gram,
    log_det_lower,
    matmul,
    matvec,
)
from probjax.distributions._multivariate.normal import MultivariateNormalBase
from probjax.special import has_short_rows, positive_qr, row_sum, sum_last

_Arrays = tuple[Array, ...]


class LowRankMultivariateNormal(MultivariateNormalBase):
    """Low-rank multivariate normal: covariance ``cov_factor @ cov_factor.T + diag(cov_diag)``.

    Only ``covariance``, ``cdf`` and a KL divergence with a dense normal form a dense matrix.
    """

    cov_factor: Param = param(independent(real, 2))
    cov_diag: Param = param(independent(positive, 1))

    def __post_init__(self) -> None:
        fill_scalar_loc(self, "cov_diag")
        super().__post_init__()
        check_event_sizes(self, loc="n", cov_factor="nk", cov_diag="n")

    @property
    def _noise_scale(self) -> Array:
        # Opaque, or XLA would rewrite some of its uses, and factorise again for those.
        return opaque(jnp.sqrt(original(self.cov_diag, 1)))[..., None]

    def _regression(self) -> tuple[Array, Array]:
        return _regression(self.cov_factor, self._noise_scale)

    def _whiten(self, columns: Array) -> Array:
        return jnp.concatenate(_residual(self.cov_factor, self._noise_scale, columns), -2)

    def _squared_distance(self, x: Array) -> Array:
        factor, noise, x = self.cov_factor, self._noise_scale, x - self.loc
        if x.ndim > 1 and all(m.shape[-3:-2] in ((), (1,)) for m in (factor, noise)):
            # Values that share a covariance are the columns of one matrix.
            return _squared_residual(factor, noise, x.mT[..., None, :, :])[..., 0, :]
        return _squared_residual(factor, noise, x[..., None])[..., 0]

    @property
    def _half_log_det(self) -> Array:
        return _half_log_det(self.cov_factor, self._noise_scale)

    def _read_tril(self) -> Array:
        factor = jnp.broadcast_to(self.cov_factor, self.batch_shape + self.cov_factor.shape[-2:])
        root = jnp.concatenate([factor, diagonal_matrix(jnp.sqrt(self.cov_diag))], -1)
        return positive_qr(root.mT)[1].mT

    def _sample(self, key: Array, shape: Shape) -> Array:
        n, rank = self.cov_factor.shape[-2:]
        z = samplers.normal(key, (*shape[:-1], n + rank), self.dtype)
        return self.loc + jnp.sqrt(self.cov_diag) * z[..., :n] + matvec(self.cov_factor, z[..., n:])

    def _marginal(self, entries: Array) -> Any:
        factor = self.cov_factor[..., entries, :]
        return LowRankMultivariateNormal(
            self.loc[..., entries], factor, self.cov_diag[..., entries]
        )

    def _conditional(self, rest: Array, known: Array, residuals: Array) -> Any:
        seen = self.cov_factor[..., known, :], self._noise_scale[..., known, :]
        factor, fit = self.cov_factor[..., rest, :], _residual(*seen, residuals[..., None])[1]
        loc = self.loc[..., rest] + matmul(factor, fit)[..., 0]
        spread = _regression(*seen)[0][..., len(known) :, :]  # A root of the factors' covariance.
        return LowRankMultivariateNormal(loc, matmul(factor, spread), self.cov_diag[..., rest])

    def _variance(self) -> Array:
        return (self.cov_factor**2).sum(-1) + self.cov_diag

    def _covariance(self) -> Array:
        return gram(self.cov_factor) + diagonal_matrix(self.cov_diag)


def _regression(factor: Array, noise: Array) -> tuple[Array, Array]:
    """QR of the ridge regression of a value on the factors.

    ``r.mT @ r`` is the capacitance matrix, the precision of the factors given a value. Forming it
    would square the condition number.
    """
    design, rank = factor / noise, factor.shape[-1]
    ridge = jnp.eye(rank, dtype=design.dtype) + jnp.zeros_like(design[..., :1, :])
    return positive_qr(jnp.concatenate([design, ridge], -2))


def _product(a: Array, b: Array) -> Array:
    """``a @ b``. Over a short axis, in steps that fuse with those around them."""
    if has_short_rows(a) and 0 < a.shape[-1] <= 4:
        terms = (a[..., i, None] * b[..., i, None, :] for i in range(a.shape[-1]))
        return functools.reduce(jnp.add, terms)
    return row_sum(a * b.mT)[..., None] if has_short_rows(a) and b.shape[-1] == 1 else matmul(a, b)


def _squared_lengths(columns: Array) -> Array:
    if columns.shape[-1] == 1:
        return row_sum(columns.mT**2)
    return (opaque(columns) ** 2).sum(-2)  # Fused with a product, this sum can be miscompiled.


def _residual(factor: Array, noise: Array, columns: Array) -> tuple[Array, Array]:
    """The regression's residual, in two parts: the noise in standard units, and the factors."""
    # Woodbury's identity gives its length as a difference. A first fit is taken off in the data's
    # own units, where a row with little noise harms no other.
    above, below = jnp.split(_regression(factor, noise)[0], [factor.shape[-2]], -2)
    fit = jax.lax.stop_gradient(_product(below, _product((above / noise).mT, columns)))
    errors = (columns - _product(factor, fit)) / noise
    rest = _product(above.mT, errors) - _product(below.mT, fit)
    return errors - _product(above, rest), fit + _product(below, rest)


@jax.custom_jvp
def _squared_residual(factor: Array, noise: Array, columns: Array) -> Array:
    """The squared Mahalanobis distance of each column."""
    errors, fit = _residual(factor, noise, columns)
    return _squared_lengths(errors) + _squared_lengths(fit)


@_squared_residual.defjvp
@standard_promotion
def _squared_residual_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[Array, Array]:
    """The residual is least, so the factors' own change adds nothing (the envelope theorem)."""
    noise, (d_factor, d_noise, d_columns) = primals[1], tangents
    errors, fit = _residual(*primals)
    change = d_columns - matmul(d_factor, fit) - d_noise * errors
    return _squared_lengths(errors) + _squared_lengths(fit), (2 * errors / noise * change).sum(-2)


@jax.custom_jvp
def _half_log_det(factor: Array, noise: Array) -> Array:
    return sum_last(jnp.log(noise), 2) + log_det_lower(_regression(factor, noise)[1])


@_half_log_det.defjvp
@standard_promotion
def _half_log_det_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[Array, Array]:
    (factor, noise), (d_factor, d_noise) = primals, tangents
    above, below = jnp.split(_regression(factor, noise)[0], [factor.shape[-2]], -2)
    leverage, gain = row_sum(above**2)[..., None], matmul(above / noise, below.mT)
    change = (gain * d_factor).sum(-1, keepdims=True) + (1 - leverage) / noise * d_noise
    return _half_log_det(factor, noise), change.sum((-2, -1))
