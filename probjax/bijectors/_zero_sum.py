import math

import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape, check_count
from probjax._pytree import static
from probjax.bijectors._bijector import Bijector
from probjax.constraints import Constraint, independent, real, zero_sum


class ZeroSum(Bijector):
    """Sum-to-zero transform: each of the last ``ndims`` axes gains an entry, and sums to 0.

    It is the Householder reflection that PyMC and NumPyro use. It keeps lengths, and its
    determinant, that of volume within the subspace, is 1.

    >>> ZeroSum()([3.0, 0.0, 0.0]).tolist()
    [2.5, -0.5, -0.5, -1.5]
    """

    ndims: int = static(default=1)
    _is_affine = True

    def __post_init__(self) -> None:
        self._set(ndims=check_count(self.ndims, "ndims", "ZeroSum"))

    @property
    def domain(self) -> Constraint:
        return independent(real, self.ndims)

    @property
    def codomain(self) -> Constraint:
        return zero_sum(self.ndims)

    def _forward_event_shape(self, shape: Shape) -> Shape:
        return tuple(size + 1 for size in shape)

    def _inverse_event_shape(self, shape: Shape) -> Shape:
        if 0 in shape:
            raise ValueError(f"ZeroSum: value must have at least 1 entry, got shape {shape}")
        return tuple(size - 1 for size in shape)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        limit = float(jnp.finfo(x.dtype).max) / math.prod(2 * n + 2 for n in x.shape[-self.ndims :])
        x = jnp.clip(x, -limit, limit)  # No sum overflows.
        for _ in range(self.ndims):
            total, root = x.sum(-1, keepdims=True), math.sqrt(x.shape[-1] + 1)
            x = jnp.concatenate([x - total / (root * (root + 1)), -total / root], -1)
            x = jnp.moveaxis(x, -1, -self.ndims)
        return x, jnp.zeros((), x.dtype)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        for _ in range(self.ndims):
            y = y[..., :-1] - y[..., -1:] / (math.sqrt(y.shape[-1]) + 1)
            y = jnp.moveaxis(y, -1, -self.ndims)
        return y, jnp.zeros((), y.dtype)
