from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax.bijectors._bijector import Bijector
from probjax.constraints import Constraint, nonzero, real


class Affine(Bijector):
    """Affine map ``loc + scale * x``, entry by entry; ``scale`` may be negative.

    >>> float(Affine(1.0, -2.0).inverse(5.0))
    -2.0
    """

    loc: Any = 0.0
    scale: Any = 1.0
    _is_affine = True

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"loc": real, "scale": nonzero}

    @property
    def sign(self) -> Array:
        return jnp.sign(self.scale)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self.loc + self.scale * x, jnp.log(jnp.abs(self.scale))

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return (y - self.loc) / self.scale, -jnp.log(jnp.abs(self.scale))
