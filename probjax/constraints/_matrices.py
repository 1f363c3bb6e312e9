"""Sets of square matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from probjax._pytree import static
from probjax.constraints._constraint import Constraint
from probjax.constraints._vectors import sphere, with_slack
from probjax.special import all_last, cholesky, diagonal, sum_last, symmetric_part


class _Square(Constraint):
    """A set of square matrices that has the identity in it, each given by its lower triangle."""

    event_dim = 2
    _is_lower_dimensional = True

    def check(self, x: ArrayLike) -> Array:
        x = self._with_event_axes(x)
        if x.shape[-1] != x.shape[-2]:
            return jnp.zeros(x.shape[:-2], bool)
        return self._check_square(x)

    def _check_square(self, x: Array) -> Array:
        raise NotImplementedError

    def feasible_like(self, x: Array) -> Array:
        return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)

    def _coordinates(self, x: Array) -> Array:
        return x[np.tril_indices(len(x))]


class _LowerTriangular(_Square):
    def _check_square(self, x: Array) -> Array:
        return _is_finite_triangle(x, lower=True)

    def __repr__(self) -> str:
        return "square, finite and lower triangular"


class _InvertibleTriangular(_Square):
    lower: bool = static()

    def _check_square(self, x: Array) -> Array:
        triangular = _is_finite_triangle(x, lower=self.lower)
        return triangular & all_last(diagonal(x) != 0)

    def _coordinates(self, x: Array) -> Array:
        return super()._coordinates(x if self.lower else x.mT)

    def __repr__(self) -> str:
        side = "lower" if self.lower else "upper"
        return f"square, finite and {side} triangular, with no zero on the diagonal"


class _LowerCholesky(_LowerTriangular):
    def _check_square(self, x: Array) -> Array:
        return super()._check_square(x) & all_last(diagonal(x) > 0)

    def __repr__(self) -> str:
        return f"{super().__repr__()}, with a positive diagonal"


class _CorrCholesky(_LowerCholesky):
    def _check_square(self, x: Array) -> Array:
        return super()._check_square(x) & all_last(sphere.check(x))

    def _coordinates(self, x: Array) -> Array:
        return x[np.tril_indices(len(x), -1)]

    def __repr__(self) -> str:
        return f"{super().__repr__()} and rows of length 1"


class _PositiveDefinite(_Square):
    """Matrices that stand for their symmetric part, from which only rounding may part them."""

    def _check_square(self, x: Array) -> Array:
        # The factor is the one that a formula will ask for, and is compiled once for both.
        definite = all_last(diagonal(cholesky(with_slack(x)[0])) > 0)
        return definite & all_last(jnp.isfinite(x) & ~_asymmetric_entries(x), 2)

    def _fault(self, x: Array) -> str:
        if x.shape[0] != x.shape[1] or not np.isfinite(x).all():
            return "It is not square and finite"
        if not (entries := np.argwhere(_asymmetric_entries(x))).size:
            least = np.linalg.eigvalsh(np.asarray(symmetric_part(x), float))[0]
            return (
                f"It is not positive definite within rounding: its least eigenvalue is {least:.3g}"
            )
        i, j = entries[0]
        return (
            f"It is not symmetric: entry ({i}, {j}) is {float(x[i, j]):.6g} and entry ({j}, {i}) "
            f"is {float(x[j, i]):.6g}. Pass a Cholesky factor as scale_tril; if rounding is the "
            "cause, pass (a + a.mT) / 2"
        )

    def __repr__(self) -> str:
        return "symmetric and positive definite"


class _CorrMatrix(_PositiveDefinite):
    def _check_square(self, x: Array) -> Array:
        ones, slack = with_slack(diagonal(x))
        return super()._check_square(x) & all_last(jnp.abs(ones - 1) <= 2 * slack)

    def _fault(self, x: Array) -> str:
        return "Its diagonal is not 1" if positive_definite.check(x) else super()._fault(x)

    def _coordinates(self, x: Array) -> Array:
        return x[np.tril_indices(len(x), -1)]

    def __repr__(self) -> str:
        return f"{super().__repr__()}, with a diagonal of 1"


def _is_finite_triangle(x: Array, *, lower: bool) -> Array:
    """In one sum: a weight of 0 removes a finite entry, and makes NaN of any other."""
    x = with_slack(x)[0]
    xp: Any = np if x.shape[-1] <= 128 else jnp  # Small weights are constants of the program.
    index = xp.arange(x.shape[-1], dtype=x.dtype)
    outside = (index - index[:, None] if lower else index[:, None] - index).clip(0)
    return sum_last(jnp.abs(x) * outside, 2) == 0


def _asymmetric_entries(x: Array) -> Array:
    """Those that differ from their mirror image by more than rounding explains, as correlations."""
    x, slack = with_slack(x)
    # A difference such as a Gaussian process's `k - k @ inv(k + noise) @ k` has the errors of its
    # much larger terms, which grow with their size. But rounding never empties a triangle.
    triangular = _is_finite_triangle(x, lower=True) | _is_finite_triangle(x, lower=False)
    tolerance = slack + jnp.where(triangular, 1e-4, min(0.01 * x.shape[-1], 0.25))
    size = jnp.sqrt(jnp.abs(diagonal(x)))
    return jnp.abs(x - x.mT) > tolerance[..., None, None] * size[..., None] * size[..., None, :]


lower_triangular: Constraint = _LowerTriangular()
invertible_lower: Constraint = _InvertibleTriangular(lower=True)
invertible_upper: Constraint = _InvertibleTriangular(lower=False)
lower_cholesky: Constraint = _LowerCholesky()
corr_cholesky: Constraint = _CorrCholesky()
positive_definite: Constraint = _PositiveDefinite()
corr_matrix: Constraint = _CorrMatrix()
