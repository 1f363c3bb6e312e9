import jax.numpy as jnp
from jax import Array

from probjax.bijectors._bijector import Bijector
from probjax.constraints import positive


class Exp(Bijector):
    """Exponential map ``exp(x)``, onto the positive numbers."""

    codomain = positive
    sign = 1

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return jnp.exp(x), x

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        x = jnp.log(y)
        return x, -x

    def _into_codomain(self, y: Array) -> Array:
        return jnp.maximum(y, jnp.finfo(y.dtype).tiny)
