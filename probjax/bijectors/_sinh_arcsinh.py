from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax.bijectors._bijector import Bijector
from probjax.bijectors._hyperbolic import arcsinh, log_cosh
from probjax.constraints import Constraint, positive, real


class SinhArcsinh(Bijector):
    """Sinh-arcsinh transform ``sinh((arcsinh(x) + skewness) * tailweight)``.

    From Jones and Pewsey (2009). A ``tailweight`` above 1 makes tails heavier. The defaults give
    the identity.
    """

    skewness: Any = 0.0
    tailweight: Any = 1.0
    sign = 1

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"skewness": real, "tailweight": positive}

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        inner = arcsinh(x)
        outer = (inner + self.skewness) * self.tailweight
        return jnp.sinh(outer), self._log_slope(inner, outer)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        outer = arcsinh(y)
        inner = outer / self.tailweight - self.skewness
        return jnp.sinh(inner), -self._log_slope(inner, outer)

    def _log_slope(self, inner: Array, outer: Array) -> Array:
        return log_cosh(outer) - log_cosh(inner) + jnp.log(self.tailweight)
