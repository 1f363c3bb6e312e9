"""How an array divides into pieces, for the constraints and the bijectors that treat each apart."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape, check_count


class Layout(NamedTuple):
    """Slices of ``sizes`` along one of ``event_dim`` axes. Pieces of a stack lose that axis."""

    sizes: tuple[int, ...]
    axis: int
    event_dim: int
    is_stack: bool

    @property
    def piece_dim(self) -> int:
        return self.event_dim - self.is_stack

    def piece_shapes(self, shape: Shape, caller: str) -> list[Shape]:
        if shape[self.axis] != sum(self.sizes):
            raise ValueError(
                f"{caller}: value must have size {sum(self.sizes)} on axis {self.axis}, "
                f"got {shape[self.axis]}"
            )
        before, after = shape[: self.axis], shape[self.axis :][1:]
        return [before + (() if self.is_stack else (size,)) + after for size in self.sizes]

    def joined_shape(self, pieces: list[Shape], caller: str) -> Shape:
        """The inverse of ``piece_shapes``, for event shapes."""
        first, index = pieces[0], self.event_dim + self.axis
        shape = (*first[:index], sum(self.sizes), *first[index + (not self.is_stack) :])
        if self.piece_shapes(shape, caller) != pieces:
            raise ValueError(f"{caller}: results must fit along axis {self.axis}, got {pieces}")
        return shape

    def split(self, x: Array) -> list[Array]:
        pieces = jnp.split(x, list(itertools.accumulate(self.sizes[:-1])), self.axis)
        return [piece.squeeze(self.axis) if self.is_stack else piece for piece in pieces]

    def join(self, pieces: Sequence[Array]) -> Array:
        """The inverse of ``split``, with batch axes broadcast."""
        ranks = [piece.ndim - self.piece_dim for piece in pieces]
        batch = jnp.broadcast_shapes(*(p.shape[:n] for p, n in zip(pieces, ranks, strict=True)))
        full = [
            jnp.broadcast_to(p, batch + p.shape[n:]) for p, n in zip(pieces, ranks, strict=True)
        ]
        return jnp.stack(full, self.axis) if self.is_stack else jnp.concatenate(full, self.axis)


def cat_layout(ranks: list[int], sizes: Any, axis: int, caller: str) -> Layout:
    """The layout for parts with ``ranks`` event axes, each on a slice."""
    _check(ranks, axis, caller)
    if not isinstance(sizes, Sequence) or len(sizes) != len(ranks):
        raise ValueError(f"{caller}: sizes must be a list of {len(ranks)} sizes, got {sizes!r}")
    sizes = tuple(check_count(size, "each size", caller, minimum=0) for size in sizes)
    return Layout(sizes, axis, max(-axis, *ranks), is_stack=False)


def stack_layout(ranks: list[int], axis: int | None, caller: str) -> Layout:
    """The layout for parts with ``ranks`` event axes, each on an index."""
    least = max(ranks, default=0) + 1
    axis = -least if axis is None else axis
    _check(ranks, axis, caller)
    return Layout((1,) * len(ranks), axis, max(-axis, least), is_stack=True)


def _check(ranks: list[int], axis: int, caller: str) -> None:
    if not ranks:
        raise ValueError(f"{caller}: the list must have at least one entry, got none")
    if not isinstance(axis, numbers.Integral) or axis >= 0:
        raise ValueError(
            f"{caller}: axis must be a negative integer, as batch axes may come first, got {axis!r}"
        )
