import jax.numpy as jnp
from jax import Array

from probjax.bijectors._bijector import Bijector
from probjax.bijectors._floats import strictly_between
from probjax.bijectors._hyperbolic import log_cosh, tanh
from probjax.constraints import open_interval


class Tanh(Bijector):
    """Hyperbolic tangent ``tanh(x)``, onto ``(-1, 1)``."""

    codomain = open_interval(-1.0, 1.0)
    sign = 1

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return tanh(x), -2 * log_cosh(x)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return jnp.arctanh(y), -jnp.log1p(y) - jnp.log1p(-y)

    def _into_codomain(self, y: Array) -> Array:
        return strictly_between(y, -1, 1)
