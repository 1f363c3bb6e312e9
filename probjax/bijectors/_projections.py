"""Maps onto the sets that no smooth bijection covers, for ``transform_to``."""

import jax
import jax.numpy as jnp
from jax import Array

from probjax._pytree import static
from probjax.bijectors._bijector import Bijector
from probjax.bijectors._rearrange import Identity
from probjax.bijectors._triangles import LowerTriangular, with_diagonal
from probjax.constraints import (
    Constraint,
    invertible_lower,
    invertible_upper,
    nonzero,
    real_vector,
    sphere,
)


class _Normalize(Bijector):
    """``x / |x|``; equal entries for a vector of zeros."""

    domain = real_vector
    codomain = sphere
    bijective = False

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        size = jax.lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))
        # The root of the size, twice: its reciprocal could be subnormal.
        root = jnp.sqrt(jnp.where(size == 0, 1, size))
        x = jnp.where(size == 0, x + 1, jax.lax.optimization_barrier(x / root) / root)
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True), jnp.array(jnp.nan)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return y, jnp.array(jnp.nan)


class _AvoidZero(Identity):
    """The identity, but for 0, which becomes the smallest positive number."""

    codomain = nonzero
    bijective = _rearranges = False

    def _into_codomain(self, y: Array) -> Array:
        return jnp.where(y == 0, jnp.finfo(y.dtype).tiny, y)


class _InvertibleTriangle(LowerTriangular):
    """Fills a triangle, and keeps its diagonal off 0."""

    lower: bool = static()
    bijective = False

    @property
    def codomain(self) -> Constraint:  # type: ignore[override]
        return invertible_lower if self.lower else invertible_upper

    def _fill(self, x: Array) -> Array:
        return super()._fill(x) if self.lower else super()._fill(x).mT

    def _flatten(self, y: Array) -> Array:
        return super()._flatten(y if self.lower else y.mT)

    def _into_codomain(self, y: Array) -> Array:
        return with_diagonal(y, _AvoidZero()._into_codomain(jnp.linalg.diagonal(y)))
