import jax.numpy as jnp
from jax import Array

from probjax.bijectors._bijector import Bijector
from probjax.constraints import nonnegative


class Abs(Bijector):
    """Absolute value. Not bijective: ``x`` and ``-x`` have one image; ``inverse`` picks ``|x|``."""

    codomain = nonnegative
    bijective = False

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return jnp.abs(x), jnp.array(jnp.nan)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return jnp.where(y < 0, jnp.nan, y), jnp.array(jnp.nan)
