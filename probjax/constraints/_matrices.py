"""Sets of square matrices."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from probjax._pytree import static
from probjax.constraints._constraint import Constraint
from probjax.constraints._vectors import sphere, with_slack


class _Square(Constraint):
    """A set of square matrices that has the identity in it, each given by its lower triangle."""

    event_dim = 2
    _is_lower_dimensional = True

    def check(self, x: ArrayLike) -> Array:
        x = self._with_event_axes(x)
        if x.shape[-1] != x.shape[-2]:
            return jnp.zeros(x.shape[:-2], bool)
        return jnp.isfinite(x).all((-2, -1)) & self._check_square(x)

    def _check_square(self, x: Array) -> Array:
        raise NotImplementedError

    def feasible_like(self, x: Array) -> Array:
        return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)

    def _coordinates(self, x: Array) -> Array:
        return x[np.tril_indices(len(x))]


class _LowerTriangular(_Square):
    def _check_square(self, x: Array) -> Array:
        return (jnp.triu(x, 1) == 0).all((-2, -1))

    def __repr__(self) -> str:
        return "square, finite and lower triangular"


class _InvertibleTriangular(_Square):
    lower: bool = static()

    def _check_square(self, x: Array) -> Array:
        triangular = lower_triangular.check(x if self.lower else x.mT)
        return triangular & (jnp.linalg.diagonal(x) != 0).all(-1)

    def _coordinates(self, x: Array) -> Array:
        return super()._coordinates(x if self.lower else x.mT)

    def __repr__(self) -> str:
        side = "lower" if self.lower else "upper"
        return f"square, finite and {side} triangular, with no zero on the diagonal"


class _LowerCholesky(_LowerTriangular):
    def _check_square(self, x: Array) -> Array:
        return super()._check_square(x) & (jnp.linalg.diagonal(x) > 0).all(-1)

    def __repr__(self) -> str:
        return f"{super().__repr__()}, with a positive diagonal"


class _CorrCholesky(_LowerCholesky):
    def _check_square(self, x: Array) -> Array:
        return super()._check_square(x) & sphere.check(x).all(-1)

    def _coordinates(self, x: Array) -> Array:
        return x[np.tril_indices(len(x), -1)]

    def __repr__(self) -> str:
        return f"{super().__repr__()} and rows of length 1"


class _PositiveDefinite(_Square):
    def _check_square(self, x: Array) -> Array:
        x, slack = with_slack(x)
        size = jnp.sqrt(jnp.linalg.diagonal(x))
        # A computed inverse is symmetric only to its condition number times the rounding.
        symmetric = jnp.abs(x - x.mT) <= (slack + 1e-4) * size[..., None] * size[..., None, :]
        return symmetric.all((-2, -1)) & (jnp.linalg.diagonal(jnp.linalg.cholesky(x)) > 0).all(-1)

    def __repr__(self) -> str:
        return "symmetric and positive definite"


lower_triangular: Constraint = _LowerTriangular()
invertible_lower: Constraint = _InvertibleTriangular(lower=True)
invertible_upper: Constraint = _InvertibleTriangular(lower=False)
lower_cholesky: Constraint = _LowerCholesky()
corr_cholesky: Constraint = _CorrCholesky()
positive_definite: Constraint = _PositiveDefinite()
