import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.bijectors._bijector import Bijector
from probjax.constraints import _Interval


class Sigmoid(Bijector):
    """``1 / (1 + exp(-x))``, onto ``(0, 1)``."""

    codomain = _Interval(0.0, 1.0, open_low=True, open_high=True)
    sign = 1

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return special.logits_to_probs(x), jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return special.probs_to_logits(y), -jnp.log(y) - jnp.log1p(-y)
