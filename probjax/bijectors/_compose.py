import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape, as_tuple_of
from probjax.bijectors._bijector import Bijector, check_bijector_type
from probjax.bijectors._composite import ListComposite, run_part
from probjax.bijectors._floats import strictly_between
from probjax.bijectors._image import check_log_det_exists, image_under
from probjax.constraints import Constraint, IntervalSet, independent, real, unwrap_independent


class Compose(ListComposite):
    """Composition (chain) of ``bijectors``, applied left to right; the identity if there are none.

    >>> from probjax.bijectors import Affine, Exp
    >>> float(Compose([Exp(), Affine(1.0, 2.0)])(0.0))
    3.0
    """

    def __post_init__(self) -> None:
        self._set(bijectors=as_tuple_of(check_bijector_type, self.bijectors, "Compose: bijectors"))
        super().__post_init__()

    @property
    def event_dim(self) -> int:
        return self._ranks[0]

    @property
    def domain(self) -> Constraint:
        return _range(self.inv._steps, self._output_dim)

    @property
    def codomain(self) -> Constraint:
        return _range(self._steps, self.event_dim)

    @property
    def sign(self) -> Array | int:
        return math.prod(b.sign for b in self.bijectors)

    def forward_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda s, b: b.forward_shape(s), self.bijectors, tuple(shape))

    def inverse_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda s, b: b.inverse_shape(s), self.bijectors[::-1], tuple(shape))

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._run(x, self.inverse_shape(self.forward_shape(x.shape)), inverse=False)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._run(y, self.forward_shape(self.inverse_shape(y.shape)), inverse=True)

    def _run(self, x: Array, shape: Shape, *, inverse: bool) -> tuple[Array, Array]:
        # A later step may widen an event axis of size 1, and each copy counts in the determinant.
        x, total = jnp.broadcast_to(x, shape), jnp.zeros((), x.dtype)
        pairs = list(zip(self.bijectors, self._spare_ranks, strict=True))
        for part, spare in reversed(pairs) if inverse else pairs:
            x, log_det = run_part(part, x, spare, inverse=inverse)
            total += log_det
        return x, total

    def _into_codomain(self, y: Array) -> Array:
        # A later step may round a value that an earlier one kept inside onto the edge again.
        if any(unwrap_independent(step.codomain) is not real for step in self._steps[:-1]):
            members = unwrap_independent(self.codomain)
            if isinstance(members, IntervalSet) and members.open_low and members.open_high:
                return strictly_between(y, members.low, members.high)
        return super()._into_codomain(y)

    def _require_log_det(self) -> None:
        super()._require_log_det()
        check_log_det_exists(self._steps)

    @property
    def _ranks(self) -> list[int]:
        """The number of event axes before each part, and after the last."""
        ranks = [0]
        for b in self.bijectors:
            missing = max(b.event_dim - ranks[-1], 0)
            ranks = [rank + missing for rank in ranks]
            ranks.append(ranks[-1] - b.event_dim + b._output_dim)
        return ranks

    @property
    def _output_dim(self) -> int:
        return self._ranks[-1]

    @property
    def _spare_ranks(self) -> list[int]:
        return [rank - b.event_dim for rank, b in zip(self._ranks, self.bijectors, strict=False)]

    @property
    def _steps(self) -> tuple[Bijector, ...]:
        return tuple(step for b in self.bijectors for step in b._steps)


def _range(steps: Sequence[Bijector], rank: int) -> Constraint:
    """Where ``steps`` take the domain of the first, for inputs with ``rank`` event axes."""
    if not steps:
        return independent(real, rank)
    first, *rest = steps
    start = independent(first.codomain, rank - first.event_dim)
    return functools.reduce(lambda inputs, step: image_under(step, inputs), rest, start)
