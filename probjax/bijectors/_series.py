"""Maps from independent innovations to a time series. Their log-determinant is 0."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape
from probjax.bijectors._bijector import Bijector, check_event_shape
from probjax.bijectors._linear import Linear
from probjax.constraints import Constraint, independent, real


class Cumsum(Linear):
    """Cumulative sum, from the steps of a random walk to its path. The inverse takes differences.

    >>> Cumsum()([1.0, 2.0, 3.0]).tolist()
    [1.0, 3.0, 6.0]
    """

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return x.cumsum(-1), jnp.zeros((), x.dtype)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return jnp.diff(y, prepend=0), jnp.zeros((), y.dtype)


class RecursiveLinear(Bijector):
    """Vector autoregression (VAR): ``y[t] = transition_matrix @ y[t - 1] + x[t]``, from 0.

    Values have shape ``(..., steps, n)``, and the matrix may be singular.

    >>> RecursiveLinear([[0.5]])([[4.0], [0.0], [1.0]]).tolist()
    [[4.0], [2.0], [2.0]]
    """

    transition_matrix: Any
    domain = codomain = independent(real, 2)
    _is_affine = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (shape := self.transition_matrix.shape)[-1] != shape[-2]:
            raise ValueError(f"RecursiveLinear: transition_matrix must be square, got {shape}")

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"transition_matrix": independent(real, 2)}

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape[1:], self.transition_matrix.shape[-1:])
        return shape

    def _advance(self, rows: Array) -> Array:
        return jnp.matmul(rows, self.transition_matrix.mT, precision="highest")

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        def step(before: Array, innovation: Array) -> tuple[Array, Array]:
            after = self._advance(before[..., None, :])[..., 0, :] + innovation
            return after, after

        x = jnp.moveaxis(jnp.broadcast_to(x, self.forward_shape(x.shape)), -2, 0)
        y = jax.lax.scan(step, jnp.zeros(x.shape[1:], x.dtype), x)[1]
        return jnp.moveaxis(y, 0, -2), jnp.zeros((), x.dtype)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        before = jnp.concatenate([jnp.zeros_like(y[..., :1, :]), y[..., :-1, :]], -2)
        return y - self._advance(before), jnp.zeros((), y.dtype)
