"""Maps onto the simplex."""

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape
from probjax.bijectors._bijector import Bijector
from probjax.constraints import real_vector, simplex


class _OntoSimplex(Bijector):
    domain = real_vector
    codomain = simplex

    def _into_codomain(self, y: Array) -> Array:
        return jnp.maximum(y, jnp.finfo(y.dtype).tiny)


class Softmax(_OntoSimplex):
    """Softmax ``exp(x) / sum(exp(x))``. Not bijective: adding a constant to ``x`` changes nothing.

    ``inverse`` is ``log``. For a density, use ``StickBreaking``.
    """

    bijective = False

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return jax.nn.softmax(x), jnp.array(jnp.nan)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return jnp.log(y), jnp.array(jnp.nan)


class StickBreaking(_OntoSimplex):
    """Stick-breaking transform, from ``n - 1`` reals to ``n`` probabilities. Zeros give equal ones.

    Each entry is the logit of the share that it takes of what is left. The determinant is that of
    the first ``n - 1`` probabilities, to which the density of a ``Dirichlet`` refers.

    >>> StickBreaking()([0.0]).tolist()
    [0.5, 0.5]
    """

    def _forward_event_shape(self, shape: Shape) -> Shape:
        return (shape[0] + 1,)

    def _inverse_event_shape(self, shape: Shape) -> Shape:
        if shape == (0,):
            raise ValueError("StickBreaking: value must have at least 1 entry, got none")
        return (shape[0] - 1,)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        logits = x - _log_later(x)
        log_left = jnp.cumulative_sum(jax.nn.log_sigmoid(-logits), axis=-1, include_initial=True)
        log_y = log_left.at[..., :-1].add(jax.nn.log_sigmoid(logits))
        return jnp.exp(log_y), log_y.sum(-1)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        taken = y[..., :-1]
        later = jax.lax.cumsum(y[..., 1:], y.ndim - 1, reverse=True)  # Where 1 - sum would cancel.
        logits = jnp.log(taken) - jnp.log(jnp.where(taken == 0, 1, later))
        return logits + _log_later(taken), -jnp.log(y).sum(-1)


def _log_later(x: Array) -> Array:
    """For each break, the log of the number of pieces after it."""
    return jnp.log(jnp.arange(x.shape[-1], 0, -1, dtype=x.dtype))
