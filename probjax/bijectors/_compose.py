import functools
import math
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape
from probjax.bijectors._bijector import Bijector, check_bijector_type
from probjax.bijectors._image import image
from probjax.constraints import Constraint, independent, real


class Compose(Bijector):
    """``bijectors`` applied left to right; the identity if there are none.

    >>> from probjax.bijectors import Affine, Exp
    >>> float(Compose([Exp(), Affine(1.0, 2.0)])(0.0))
    3.0
    """

    bijectors: Sequence[Bijector]

    def __post_init__(self) -> None:
        if not isinstance(self.bijectors, list | tuple):
            raise TypeError(f"Compose: bijectors must be a list, got {self.bijectors!r}")
        for index, b in enumerate(self.bijectors):
            check_bijector_type(b, f"Compose: bijectors[{index}]")
        self._set(bijectors=tuple(self.bijectors))

    @property
    def event_dim(self) -> int:
        rank = 0
        for b in reversed(self.bijectors):
            rank = b.event_dim + max(rank - b.codomain.event_dim, 0)
        return rank

    @property
    def domain(self) -> Constraint:
        return _range([step.inv for step in reversed(self._steps)])

    @property
    def codomain(self) -> Constraint:
        return _range(self._steps)

    @property
    def bijective(self) -> bool:
        return all(b.bijective for b in self.bijectors)

    @property
    def sign(self) -> Array | int:
        return math.prod(b.sign for b in self.bijectors)

    def forward_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda s, b: b.forward_shape(s), self.bijectors, shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda s, b: b.inverse_shape(s), reversed(self.bijectors), shape)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return _run(self.bijectors, x, self.event_dim)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return _run([b.inv for b in reversed(self.bijectors)], y, self.codomain.event_dim)

    @property
    def _is_affine(self) -> bool:
        return all(b._is_affine for b in self.bijectors)

    @property
    def _steps(self) -> tuple[Bijector, ...]:
        return tuple(step for b in self.bijectors for step in b._steps)

    def _spread_over(self, shape: Shape) -> Self:
        spread = []
        for b in self.bijectors:
            spread.append(b._spread_over(shape))
            shape = b.forward_shape(shape)
        return self._replace(bijectors=tuple(spread))

    def _checks(self) -> list[Array]:
        return [ok for b in self.bijectors for ok in b._checks()]


def _range(steps: Sequence[Bijector]) -> Constraint:
    if not steps:
        return real
    first, *rest = steps
    start = independent(first.codomain, Compose(list(steps)).event_dim - first.event_dim)
    return functools.reduce(lambda inputs, step: image(step, inputs), rest, start)


def _run(steps: Sequence[Bijector], x: Array, rank: int) -> tuple[Array, Array]:
    # A later step may widen an event axis of size 1, and each copy counts in the determinant.
    whole = Compose(list(steps))
    x = jnp.broadcast_to(x, whole.inverse_shape(whole.forward_shape(x.shape)))
    total = jnp.zeros((), x.dtype)
    for step in steps:
        x, log_det = step.forward_and_log_det(x)
        extra = rank - step.event_dim
        total, rank = total + log_det.sum(range(-extra, 0)), extra + step.codomain.event_dim
    return x, total
