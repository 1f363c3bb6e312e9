"""Maps that only move entries around."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape, as_shape, check_count
from probjax._pytree import static
from probjax.bijectors._bijector import Bijector, check_event_shape
from probjax.constraints import Constraint, independent, permutation, real, real_vector


class _Rearrangement(Bijector):
    _is_affine = _rearranges = True

    def _move(self, x: Array, *, inverse: bool) -> Array:
        raise NotImplementedError

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._move(x, inverse=False), jnp.zeros((), x.dtype)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._move(y, inverse=True), jnp.zeros((), y.dtype)


class Identity(_Rearrangement):
    """The identity map."""

    sign = 1

    def _move(self, x: Array, *, inverse: bool) -> Array:
        return x


class Permute(_Rearrangement):
    """Permutation ``x[..., permutation]``. Its indices are floats, so that ``grad`` accepts it.

    >>> Permute([2, 0, 1])([10.0, 20.0, 30.0]).tolist()
    [30.0, 10.0, 20.0]
    """

    permutation: Any
    domain = codomain = real_vector

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"permutation": permutation}

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, self.permutation.shape[-1:])
        return shape

    def _move(self, x: Array, *, inverse: bool) -> Array:
        return permute(x, self.permutation, inverse=inverse)


class Reshape(_Rearrangement):
    """Reshapes events of ``in_shape`` to ``out_shape``. One size of either may be -1.

    >>> Reshape(4, (2, -1)).forward_shape((5, 4))
    (5, 2, 2)
    """

    in_shape: int | Sequence[int] = static()
    out_shape: int | Sequence[int] = static()

    def __post_init__(self) -> None:
        shapes = [
            tuple(check_count(n, f"each size of {name}", "Reshape", -1) for n in as_shape(shape))
            for name, shape in (("in_shape", self.in_shape), ("out_shape", self.out_shape))
        ]
        old, new = _fill_in(*shapes), _fill_in(*shapes[::-1])
        if -1 in old + new or math.prod(old) != math.prod(new):
            raise ValueError(
                "Reshape: in_shape and out_shape must have the same size, with at most one -1 "
                f"between them, got {shapes[0]} and {shapes[1]}"
            )
        self._set(in_shape=old, out_shape=new)

    @property
    def domain(self) -> Constraint:
        return independent(real, len(as_shape(self.in_shape)))

    @property
    def codomain(self) -> Constraint:
        return independent(real, len(as_shape(self.out_shape)))

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, as_shape(self.in_shape))
        return as_shape(self.out_shape)

    def _inverse_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, as_shape(self.out_shape))
        return as_shape(self.in_shape)

    def _move(self, x: Array, *, inverse: bool) -> Array:
        return x.reshape((self.inverse_shape if inverse else self.forward_shape)(x.shape))


def permute(x: Array, permutation: Array, *, inverse: bool = False) -> Array:
    index = permutation.astype(jnp.int32)
    index = jnp.argsort(index) if inverse else index
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, index.shape))
    if index.size == x.shape[-1]:  # One for the whole batch moves whole columns, which is faster.
        return x.at[..., index.ravel()].get(unique_indices=True, mode="clip")
    return jnp.take_along_axis(x, jnp.broadcast_to(index, x.shape), axis=-1)


def _fill_in(shape: Shape, other: Shape) -> Shape:
    """``shape`` with its -1 replaced to match the size of ``other``, if that is possible."""
    known = -math.prod(shape)
    if shape.count(-1) != 1 or -1 in other or not known:
        return shape
    return tuple(math.prod(other) // known if size == -1 else size for size in shape)
