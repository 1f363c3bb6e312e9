"""Maps from vectors onto sets of matrices. A vector fills a lower triangle row by row."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape, widen
from probjax.bijectors._bijector import Bijector
from probjax.bijectors._floats import bounded_exp, strictly_between
from probjax.bijectors._hyperbolic import arcsinh, hypot, log_cosh, tanh
from probjax.bijectors._softplus import Softplus
from probjax.constraints import (
    corr_cholesky,
    corr_matrix,
    lower_cholesky,
    lower_triangular,
    positive_definite,
    real_vector,
)
from probjax.special import cholesky, quotient


class _FromTriangle(Bijector):
    domain = real_vector
    _offset: ClassVar[int] = 0  # Of the highest diagonal that is filled.

    def _forward_event_shape(self, shape: Shape) -> Shape:
        rows = (math.isqrt(8 * shape[0] + 1) - 1) // 2
        if rows * (rows + 1) // 2 != shape[0]:
            raise ValueError(
                f"{type(self).__name__}: value must end in the size of a triangle "
                f"(1, 3, 6, 10, ...), got {shape[0]}"
            )
        return (rows - self._offset,) * 2

    def _inverse_event_shape(self, shape: Shape) -> Shape:
        _check_square(self, shape)
        rows = shape[0] + self._offset
        return (rows * (rows + 1) // 2,)

    def _fill(self, x: Array) -> Array:
        shape = self.forward_shape(x.shape)
        rows, columns = np.tril_indices(shape[-1], self._offset)
        return jnp.zeros(shape, x.dtype).at[..., rows, columns].set(x, unique_indices=True)

    def _flatten(self, y: Array) -> Array:
        rows, columns = np.tril_indices(y.shape[-1], self._offset)
        return y[..., rows, columns]


class LowerTriangular(_FromTriangle):
    """From ``n (n + 1) / 2`` numbers to the lower triangular matrix that holds them.

    >>> LowerTriangular()([1.0, 2.0, 3.0]).tolist()
    [[1.0, 0.0], [2.0, 3.0]]
    """

    codomain = lower_triangular
    _is_affine = True

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._fill(x), jnp.zeros((), x.dtype)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._flatten(y), jnp.zeros((), y.dtype)


class _OntoCholesky(_FromTriangle):
    def _into_codomain(self, y: Array) -> Array:
        return with_diagonal(y, strictly_between(jnp.linalg.diagonal(y), 0, jnp.inf))


class LowerCholesky(_OntoCholesky):
    """From ``n (n + 1) / 2`` numbers to a lower triangular matrix, with ``exp`` on the diagonal.

    >>> LowerCholesky()([0.0, 2.0, 0.0]).tolist()
    [[1.0, 0.0], [2.0, 1.0]]
    """

    codomain = lower_cholesky

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        matrix = self._fill(x)
        logs = jnp.linalg.diagonal(matrix)
        return with_diagonal(matrix, bounded_exp(logs)), logs.sum(-1)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        logs = jnp.log(jnp.linalg.diagonal(y))
        return self._flatten(with_diagonal(y, logs)), -logs.sum(-1)


class SoftplusLowerCholesky(_OntoCholesky):
    """As ``LowerCholesky``, with ``softplus`` on the diagonal, which suits a network's outputs."""

    codomain = lower_cholesky

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        matrix = self._fill(x)
        diagonal, log_dets = Softplus()._forward_and_log_det(jnp.linalg.diagonal(matrix))
        return with_diagonal(matrix, diagonal), log_dets.sum(-1)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        diagonal, log_dets = Softplus()._inverse_and_log_det(jnp.linalg.diagonal(y))
        return self._flatten(with_diagonal(y, diagonal)), log_dets.sum(-1)


class CorrCholesky(_OntoCholesky):
    """From ``n (n - 1) / 2`` numbers to the Cholesky factor of a correlation matrix.

    Their ``tanh`` are the partial correlations of Lewandowski, Kurowicka and Joe (2009). The
    determinant is that of the entries below the diagonal, as in the density of ``LKJCholesky``.
    """

    codomain = corr_cholesky
    _offset = -1

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        matrix = self._fill(x)
        log_left, log_det = _lengths_left(matrix)
        return with_diagonal(tanh(matrix), jnp.ones(())) * jnp.exp(log_left), log_det

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        # What a row has left is measured from its end, where 1 - sum would cancel.
        left = jax.lax.associative_scan(hypot, y, reverse=True, axis=y.ndim - 1)
        x = arcsinh(quotient(self._flatten(y), self._flatten(jnp.roll(left, -1, -1))))
        return x, -_lengths_left(self._fill(x))[1]


class PositiveDefinite(_FromTriangle):
    """From ``n (n + 1) / 2`` numbers to ``L @ L.T``, where ``L`` is their ``LowerCholesky``.

    The determinant is that of the lower triangle, as in the density of ``Wishart``. A result that
    is singular to within rounding has its diagonal raised by that much.
    """

    codomain = positive_definite

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        factor = LowerCholesky()(x)
        limit = math.sqrt(jnp.finfo(x.dtype).max / (4 * factor.shape[-1] + 4))
        return outer_product(jnp.clip(factor, -limit, limit)), self._log_det(x)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = LowerCholesky().inverse(cholesky(y))
        return x, -self._log_det(x)

    def _log_det(self, x: Array) -> Array:
        logs = jnp.linalg.diagonal(self._fill(x))
        size = logs.shape[-1]
        return size * math.log(2) + (jnp.arange(size + 1, 1, -1) * logs).sum(-1)

    def _into_codomain(self, y: Array) -> Array:
        return safely_definite(y).astype(y.dtype)


class CorrMatrix(_FromTriangle):
    """From ``n (n - 1) / 2`` numbers to the correlation matrix that their ``CorrCholesky`` factors.

    The determinant is that of the entries below the diagonal, as in the density of ``LKJ``. A
    result that is singular to within rounding is shrunk toward the identity by that much.
    """

    codomain = corr_matrix
    _offset = -1

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return with_diagonal(outer_product(CorrCholesky()(x)), jnp.ones(())), self._log_det(x)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = CorrCholesky().inverse(cholesky(y))
        return x, -self._log_det(x)

    def _log_det(self, x: Array) -> Array:
        shrink = -log_cosh(self._fill(x))
        return (shrink * jnp.arange(shrink.shape[-1], 0, -1)).sum((-2, -1))

    def _into_codomain(self, y: Array) -> Array:
        raised = safely_definite(y)  # Its diagonal is constant.
        return with_diagonal(raised / raised[..., :1, :1], jnp.ones(())).astype(y.dtype)


class CholeskyOuterProduct(Bijector):
    """From a Cholesky factor ``L`` to ``L @ L.T``. The inverse is the Cholesky factorization.

    The determinant is that of the lower triangles.

    >>> CholeskyOuterProduct().inverse([[4.0, 2.0], [2.0, 2.0]]).tolist()
    [[2.0, 0.0], [1.0, 1.0]]
    """

    domain = lower_cholesky
    codomain = positive_definite

    def _forward_event_shape(self, shape: Shape) -> Shape:
        _check_square(self, shape)
        return shape

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return outer_product(jnp.tril(x)), self._log_det(x)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = cholesky(y)
        return x, -self._log_det(x)

    def _log_det(self, x: Array) -> Array:
        logs, size = jnp.log(jnp.linalg.diagonal(x)), x.shape[-1]
        return size * math.log(2) + (jnp.arange(size, 0, -1) * logs).sum(-1)

    def _into_codomain(self, y: Array) -> Array:
        return safely_definite(y).astype(y.dtype)


def _check_square(b: Bijector, shape: Shape) -> None:
    if shape[0] != shape[1]:
        raise ValueError(f"{type(b).__name__}: value must be square, got shape {shape}")


def outer_product(factor: Array) -> Array:
    """``factor @ factor.T``, exactly symmetric."""
    product = jnp.matmul(factor, factor.mT, precision="highest")
    return jnp.tril(product) + jnp.tril(product, -1).mT


def safely_definite(y: Array) -> Array:
    """``y`` in float32 or wider, with its diagonal raised if rounding could make it singular."""
    info = jnp.finfo(y.dtype)
    wide = widen(jax.lax.stop_gradient(y))
    margin, largest = (y.shape[-1] + 2) * float(info.eps), float(info.max) / 4
    least = max(float(info.tiny), float(jnp.finfo(wide.dtype).tiny) / 1e-8)
    diagonal = jnp.clip(jnp.linalg.diagonal(wide), least, largest)
    # Only float16 overflows here, and then keeps nothing but its diagonal.
    wide = jnp.where((wide <= largest).all((-2, -1), keepdims=True), wide, 0)
    trial = cholesky(with_diagonal(wide, diagonal / (1 + margin)))
    safe = (jnp.linalg.diagonal(trial) > 0).all(-1, keepdims=True)
    return with_diagonal(wide, jnp.where(safe, diagonal, diagonal * (1 + 2 * margin)))


def with_diagonal(matrix: Array, diagonal: Array) -> Array:
    return jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), diagonal[..., None], matrix)


def _lengths_left(matrix: Array) -> tuple[Array, Array]:
    """The log of the length that each row has left at each entry, and the log-determinant."""
    shrink = -log_cosh(matrix)
    log_left = jnp.cumulative_sum(shrink[..., :-1], axis=-1, include_initial=True)
    return log_left, jnp.tril(2 * shrink + log_left, -1).sum((-2, -1))
