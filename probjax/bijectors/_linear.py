"""Invertible matrices as maps of vectors. Follow one with ``Affine`` for a shift."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape, Values, wide_dtype
from probjax._pytree import static
from probjax.bijectors._bijector import Bijector, as_reals, check_event_shape
from probjax.bijectors._rearrange import permute
from probjax.constraints import (
    Constraint,
    invertible_lower,
    invertible_upper,
    permutation,
    real_vector,
)
from probjax.special import pivoted_lu, solve_lower, solve_upper


class Linear(Bijector):
    """A linear map of vectors."""

    domain = codomain = real_vector
    _is_affine = True


class TriangularLinear(Linear):
    """Linear map ``matrix @ x``, for a triangular matrix with no zero on its diagonal.

    It is upper triangular if ``lower`` is false.

    >>> TriangularLinear([[2, 0], [1, -1]]).inverse([2, 0]).tolist()
    [1.0, 1.0]
    """

    matrix: Any
    lower: bool = static(default=True, kw_only=True)

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"matrix": invertible_lower if self.lower else invertible_upper}

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, self.matrix.shape[-1:])
        return shape

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return _multiply(self.matrix, x, lower=self.lower), _log_det(self.matrix)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return _solve(self.matrix, y, lower=self.lower), -_log_det(self.matrix)


class LULinear(Linear):
    """Invertible linear map in LU form, as in Glow (Kingma and Dhariwal, 2018).

    It is ``(lower @ upper @ x)[permutation]``: any invertible matrix, at quadratic cost both ways.

    >>> LULinear.from_matrix([[0, 2], [1, 1]])([3, 4]).tolist()
    [8.0, 7.0]
    """

    lower: Any
    upper: Any
    permutation: Any = None

    def __post_init__(self) -> None:
        if self.permutation is None:
            shape = as_reals(self.lower, "LULinear: lower").shape
            self._set(permutation=list(range(shape[-1] if shape else 0)))
        super().__post_init__()
        sizes = [vars(self)[name].shape[-1] for name in self.arg_constraints]
        if len(set(sizes)) > 1:
            raise ValueError(
                f"LULinear: lower, upper and permutation must have one size, got {sizes}"
            )

    @classmethod
    def from_matrix(cls, matrix: Values) -> Self:
        """The map ``matrix @ x``, factorised with pivoting."""
        subject = "LULinear.from_matrix: matrix"
        matrix = as_reals(matrix, subject)
        if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
            raise ValueError(f"{subject} must be square, got shape {matrix.shape}")
        dtype = jnp.result_type(matrix, float)
        lower, upper, rows = pivoted_lu(matrix.astype(wide_dtype(dtype)))
        return cls(lower.astype(dtype), upper.astype(dtype), jnp.argsort(rows))

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"lower": invertible_lower, "upper": invertible_upper, "permutation": permutation}

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, self.lower.shape[-1:])
        return shape

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y = _multiply(self.lower, _multiply(self.upper, x, lower=False), lower=True)
        return permute(y, self.permutation), _log_det(self.lower) + _log_det(self.upper)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        y = permute(y, self.permutation, inverse=True)
        x = _solve(self.upper, _solve(self.lower, y, lower=True), lower=False)
        return x, -_log_det(self.lower) - _log_det(self.upper)


def _multiply(matrix: Array, x: Array, *, lower: bool) -> Array:
    matrix = jnp.tril(matrix) if lower else jnp.triu(matrix)  # So is its gradient, then.
    return jnp.matmul(matrix, x[..., None], precision="highest")[..., 0]


def _solve(matrix: Array, y: Array, *, lower: bool) -> Array:
    return (solve_lower if lower else solve_upper)(matrix, y[..., None])[..., 0]


def _log_det(matrix: Array) -> Array:
    return jnp.log(jnp.abs(jnp.linalg.diagonal(matrix))).sum(-1)
