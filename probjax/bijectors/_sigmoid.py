import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.bijectors._bijector import Bijector
from probjax.bijectors._floats import strictly_between
from probjax.constraints import open_interval


class Sigmoid(Bijector):
    """Logistic sigmoid ``1 / (1 + exp(-x))``, onto ``(0, 1)``."""

    codomain = open_interval(0.0, 1.0)
    sign = 1

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return special.logits_to_probs(x), jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return special.probs_to_logits(y), -jnp.log(y) - jnp.log1p(-y)

    def _into_codomain(self, y: Array) -> Array:
        return strictly_between(y, 0, 1)
