from collections.abc import Sequence
from typing import Self

from jax import Array

from probjax._checks import Shape, check_count
from probjax._pytree import alias, static
from probjax.bijectors._bijector import Bijector, check_bijector_type
from probjax.bijectors._composite import Composite, run_part
from probjax.constraints import Constraint, independent


class Independent(Composite):
    """``bijector`` with ``ndims`` more event axes, over which its log-determinant is summed.

    >>> from probjax.bijectors import Exp
    >>> float(Independent(Exp(), 1).log_det_jacobian([1.0, 2.0]))
    3.0
    """

    bijector: Bijector
    ndims: int = static()
    sign = alias("bijector.sign")
    _steps = alias("bijector._steps")

    def __post_init__(self) -> None:
        check_bijector_type(self.bijector, "Independent: bijector")
        self._set(ndims=check_count(self.ndims, "ndims", "Independent", minimum=0))
        super().__post_init__()

    @property
    def event_dim(self) -> int:
        return self.bijector.event_dim + self.ndims

    @property
    def domain(self) -> Constraint:
        return independent(self.bijector.domain, self.ndims)

    @property
    def codomain(self) -> Constraint:
        return independent(self.bijector.codomain, self.ndims)

    def forward_shape(self, shape: Shape) -> Shape:
        self._split(shape, self.event_dim)
        return self.bijector.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        self._split(shape, self._output_dim)
        return self.bijector.inverse_shape(shape)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return run_part(self.bijector, x, self.ndims, inverse=False)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return run_part(self.bijector, y, self.ndims, inverse=True)

    @property
    def _output_dim(self) -> int:
        return self.bijector._output_dim + self.ndims

    @property
    def _spare_ranks(self) -> list[int]:
        return [self.ndims]

    @property
    def _parts(self) -> Sequence[Bijector]:
        return (self.bijector,)

    def _with_parts(self, parts: tuple[Bijector, ...]) -> Self:
        return self._replace(bijector=parts[0])
