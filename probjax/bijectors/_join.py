"""A different map for each piece of an array."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape, as_tuple_of
from probjax._pytree import alias, static
from probjax.bijectors._bijector import Bijector, check_bijector_type
from probjax.bijectors._composite import ListComposite, run_part
from probjax.constraints import (
    Constraint,
    JoinedSet,
    Layout,
    cat_layout,
    independent,
    real,
    stack_layout,
    unwrap_independent,
)


class _Piecewise(ListComposite):
    _inputs: Layout = static(init=False)
    _outputs: Layout = static(init=False)
    event_dim = alias("_inputs.event_dim")
    _output_dim = alias("_outputs.event_dim")

    @property
    def domain(self) -> Constraint:
        return _joined([b.domain for b in self.bijectors], self._inputs)

    @property
    def codomain(self) -> Constraint:
        return _joined([b.codomain for b in self.bijectors], self._outputs)

    def _forward_event_shape(self, shape: Shape) -> Shape:
        return self._event_shape(self.bijectors, shape, self._inputs, self._outputs)

    def _inverse_event_shape(self, shape: Shape) -> Shape:
        inverses = [b.inv for b in self.bijectors]
        return self._event_shape(inverses, shape, self._outputs, self._inputs)

    def _event_shape(self, parts: Sequence[Bijector], shape: Shape, a: Layout, b: Layout) -> Shape:
        family, results = type(self).__name__, []
        for part, piece in zip(parts, a.piece_shapes(shape, family), strict=True):
            result = part.forward_shape(piece)
            if _trailing(part.inverse_shape(result), len(piece)) != piece:
                raise ValueError(f"{family}: {part} must not widen a piece of shape {piece}")
            results.append(_trailing(result, b.piece_dim))
        return b.joined_shape(results, family)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._run(x, self._inputs, self._outputs, inverse=False)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._run(y, self._outputs, self._inputs, inverse=True)

    def _run(self, x: Array, a: Layout, b: Layout, *, inverse: bool) -> tuple[Array, Array]:
        pieces = zip(self.bijectors, a.split(x), self._spare_ranks, strict=True)
        results, log_dets = zip(*(run_part(*p, inverse=inverse) for p in pieces), strict=True)
        return b.join(results), sum(log_dets, jnp.zeros((), x.dtype))

    def _parts_into_codomain(self, y: Array) -> Array:
        pieces = zip(self.bijectors, self._outputs.split(y), strict=True)
        return self._outputs.join([b._into_codomain(piece) for b, piece in pieces])

    @property
    def _spare_ranks(self) -> list[int]:
        return [self._inputs.piece_dim - b.event_dim for b in self.bijectors]


class Concatenate(_Piecewise):
    """Each of ``bijectors`` on its own slice of ``axis``; the slices have the given ``sizes``.

    ``axis`` counts from the end, and is an event axis. A map of vectors may change their length.

    >>> from probjax.bijectors import Exp, StickBreaking
    >>> Concatenate([Exp(), StickBreaking()], [2, 1])([0.0, 0.0, 0.0]).tolist()
    [1.0, 1.0, 0.5, 0.5]
    """

    sizes: Sequence[int] = static()
    axis: int = static(default=-1)

    def __post_init__(self) -> None:
        parts = as_tuple_of(check_bijector_type, self.bijectors, "Concatenate: bijectors")
        inputs = cat_layout([b.event_dim for b in parts], self.sizes, self.axis, "Concatenate")
        for b in parts:
            if b.event_dim != b._output_dim:
                raise ValueError(f"Concatenate: bijectors must keep the number of axes, got {b}")
        sizes = tuple(
            b.forward_shape((size,))[-1] if b.event_dim == 1 == -self.axis else size
            for b, size in zip(parts, inputs.sizes, strict=True)
        )
        outputs = inputs._replace(sizes=sizes)
        self._set(bijectors=parts, sizes=inputs.sizes, _inputs=inputs, _outputs=outputs)
        super().__post_init__()


class Stack(_Piecewise):
    """``bijectors[i]`` on index ``i`` of ``axis``, which becomes an event axis.

    ``axis`` counts from the end. By default it is the last one before the maps' own event axes.

    >>> from probjax.bijectors import Exp, Sigmoid
    >>> Stack([Exp(), Sigmoid()])([0.0, 0.0]).tolist()
    [1.0, 0.5]
    """

    axis: int | None = static(default=None)

    def __post_init__(self) -> None:
        parts = as_tuple_of(check_bijector_type, self.bijectors, "Stack: bijectors")
        inputs = stack_layout([b.event_dim for b in parts], self.axis, "Stack")
        gained, *others = {b._output_dim - b.event_dim for b in parts}
        if others or (gained and inputs.axis != -inputs.event_dim):
            raise ValueError(
                "Stack: bijectors that change the number of axes must all do so alike, after "
                f"axis, got axis {inputs.axis} and {parts}"
            )
        outputs = inputs._replace(axis=inputs.axis - gained, event_dim=inputs.event_dim + gained)
        self._set(bijectors=parts, axis=inputs.axis, _inputs=inputs, _outputs=outputs)
        super().__post_init__()


def _joined(parts: list[Constraint], layout: Layout) -> Constraint:
    if all(unwrap_independent(part) is real for part in parts):
        return independent(real, layout.event_dim)
    return JoinedSet(tuple(parts), layout)


def _trailing(shape: Shape, rank: int) -> Shape:
    return shape[len(shape) - rank :]
