import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.bijectors._bijector import Bijector
from probjax.constraints import positive


class Softplus(Bijector):
    """Softplus ``log(1 + exp(x))``, onto the positive numbers."""

    codomain = positive
    sign = 1

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return jax.nn.softplus(x), jax.nn.log_sigmoid(x)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        log_slope = special.log1mexp(-y)
        return y + log_slope, -log_slope

    def _into_codomain(self, y: Array) -> Array:
        return jnp.maximum(y, jnp.finfo(y.dtype).tiny)
