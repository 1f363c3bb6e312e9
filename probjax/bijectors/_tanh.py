import math

import jax.numpy as jnp
from jax import Array

from probjax.bijectors._bijector import Bijector
from probjax.constraints import _Interval


class Tanh(Bijector):
    """``tanh(x)``, onto ``(-1, 1)``."""

    codomain = _Interval(-1.0, 1.0, open_low=True, open_high=True)
    sign = 1

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        # -2 log cosh x, which stays finite where 1 - tanh² x rounds to 0.
        return jnp.tanh(x), 2 * (math.log(2) - jnp.logaddexp(x, -x))

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return jnp.arctanh(y), -jnp.log1p(y) - jnp.log1p(-y)
