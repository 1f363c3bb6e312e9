import jax.numpy as jnp
from jax import Array

from probjax.bijectors._bijector import Bijector
from probjax.bijectors._floats import bounded_exp, strictly_increasing
from probjax.constraints import ordered, real_vector


class Ordered(Bijector):
    """Ordered transform, onto increasing vectors: ``x`` is the first entry, then the gaps' logs.

    >>> Ordered()([5.0, 0.0, 0.0]).tolist()
    [5.0, 6.0, 7.0]
    """

    domain = real_vector
    codomain = ordered

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        first, log_gaps = x[..., :1], x[..., 1:]
        return jnp.concatenate([first, bounded_exp(log_gaps)], -1).cumsum(-1), log_gaps.sum(-1)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        log_gaps = jnp.log(jnp.diff(y))
        return jnp.concatenate([y[..., :1], log_gaps], -1), -log_gaps.sum(-1)

    def _into_codomain(self, y: Array) -> Array:
        return strictly_increasing(y)
