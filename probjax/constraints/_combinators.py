"""Sets made of other sets."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import check_count
from probjax._pytree import static
from probjax.constraints._constraint import Constraint, check_constraint_type
from probjax.constraints._layout import Layout, cat_layout, stack_layout


class IndependentSet(Constraint):
    """Arrays whose entries along ``ndims`` more axes are all members of ``base``."""

    base: Constraint
    ndims: int = static()

    @property
    def event_dim(self) -> int:
        return self.base.event_dim + self.ndims

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    def check(self, x: ArrayLike) -> Array:
        return self.base.check(self._with_event_axes(x)).all(range(-self.ndims, 0))

    def feasible_like(self, x: Array) -> Array:
        return self.base.feasible_like(x)

    @property
    def _is_lower_dimensional(self) -> bool:
        return self.base._is_lower_dimensional

    def _coordinates(self, x: Array) -> Array:
        members = x.reshape(math.prod(x.shape[: self.ndims]), *x.shape[self.ndims :])
        return jax.vmap(self.base._coordinates)(members).ravel()

    def __repr__(self) -> str:
        return f"{self.base} in every entry"


class JoinedSet(Constraint):
    """Arrays whose pieces are members of ``parts``, in turn."""

    parts: tuple[Constraint, ...]
    layout: Layout = static()

    @property
    def event_dim(self) -> int:
        return self.layout.event_dim

    @property
    def is_discrete(self) -> bool:
        return all(part.is_discrete for part in self.parts)

    def check(self, x: ArrayLike) -> Array:
        pieces = self._pieces(self._with_event_axes(x))
        return functools.reduce(jnp.logical_and, (part.check(piece) for part, piece in pieces))

    def feasible_like(self, x: Array) -> Array:
        return self._by_piece(lambda part, piece: part.feasible_like(piece), x)

    def _by_piece(self, f: Callable[[Constraint, Array], Array], x: Array) -> Array:
        return self.layout.join([f(part, piece) for part, piece in self._pieces(x)])

    @property
    def _is_lower_dimensional(self) -> bool:
        return any(part._is_lower_dimensional for part in self.parts)

    def _coordinates(self, x: Array) -> Array:
        return jnp.concatenate([part._coordinates(piece) for part, piece in self._pieces(x)])

    def _pieces(self, x: Array) -> list[tuple[Constraint, Array]]:
        self.layout.piece_shapes(x.shape, "stack" if self.layout.is_stack else "cat")
        sets = (independent(part, self.layout.piece_dim - part.event_dim) for part in self.parts)
        return list(zip(sets, self.layout.split(x), strict=True))

    def __repr__(self) -> str:
        pairs = zip(self.layout.sizes, self.parts, strict=True)
        listed = "; ".join(f"{size} {part}" for size, part in pairs)
        return f"along axis {self.layout.axis}: {listed}"


def independent(base: Constraint, ndims: int) -> Constraint:
    """``base`` with ``ndims`` more axes counted as part of one member."""
    check_constraint_type(base, "independent: base")
    return IndependentSet(base, ndims) if check_count(ndims, "ndims", "independent", 0) else base


def unwrap_independent(constraint: Constraint) -> Constraint:
    """``constraint`` without the axes that ``independent`` added."""
    return (
        unwrap_independent(constraint.base)
        if isinstance(constraint, IndependentSet)
        else constraint
    )


def cat(constraints: Sequence[Constraint], sizes: Sequence[int], axis: int = -1) -> Constraint:
    """Arrays whose slices of ``sizes`` along ``axis`` lie in ``constraints``, in turn.

    ``axis`` counts from the end, and is an event axis.
    """
    parts = _as_parts(constraints, "cat")
    return JoinedSet(parts, cat_layout([part.event_dim for part in parts], sizes, axis, "cat"))


def stack(constraints: Sequence[Constraint], axis: int | None = None) -> Constraint:
    """Arrays whose index ``i`` of ``axis`` lies in ``constraints[i]``.

    ``axis`` counts from the end, and is an event axis: by default, the last before the parts' own.
    """
    parts = _as_parts(constraints, "stack")
    return JoinedSet(parts, stack_layout([part.event_dim for part in parts], axis, "stack"))


def _as_parts(constraints: Sequence[Constraint], caller: str) -> tuple[Constraint, ...]:
    if not isinstance(constraints, list | tuple):
        raise TypeError(f"{caller}: constraints must be a list, got {constraints!r}")
    for index, constraint in enumerate(constraints):
        check_constraint_type(constraint, f"{caller}: constraints[{index}]")
    return tuple(constraints)
