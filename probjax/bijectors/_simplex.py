"""Maps onto the simplex, and from it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape
from probjax.bijectors._bijector import Bijector
from probjax.bijectors._floats import strictly_increasing
from probjax.constraints import Constraint, ordered, real, real_vector, simplex
from probjax.special import log1mexp


class _OntoSimplex(Bijector):
    domain = real_vector
    codomain = simplex

    def _into_codomain(self, y: Array) -> Array:
        return jnp.maximum(y, jnp.finfo(y.dtype).tiny)


class Softmax(_OntoSimplex):
    """Softmax ``exp(x) / sum(exp(x))``. Not bijective: adding a constant to ``x`` changes nothing.

    ``inverse`` is ``log``. For a density, use ``SoftmaxCentered`` or ``StickBreaking``.
    """

    bijective = False

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return jax.nn.softmax(x), jnp.array(jnp.nan)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return jnp.log(y), jnp.array(jnp.nan)


class _FromFreeEntries(_OntoSimplex):
    def _forward_event_shape(self, shape: Shape) -> Shape:
        return (shape[0] + 1,)

    def _inverse_event_shape(self, shape: Shape) -> Shape:
        if shape == (0,):
            raise ValueError(f"{type(self).__name__}: value must have at least 1 entry, got none")
        return (shape[0] - 1,)


class SoftmaxCentered(_FromFreeEntries):
    """Centered softmax: that of ``n - 1`` reals and a 0. Its inverse is the additive log-ratio.

    The determinant is that of the first ``n - 1`` probabilities. Under it, a normal distribution
    becomes the logistic-normal.

    >>> SoftmaxCentered()([0.0]).tolist()
    [0.5, 0.5]
    """

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        log_y = jax.nn.log_softmax(_pad(x, 0, 1))
        return jnp.exp(log_y), log_y.sum(-1)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        log_y = jnp.log(y)
        return log_y[..., :-1] - log_y[..., -1:], -log_y.sum(-1)


class StickBreaking(_FromFreeEntries):
    """Stick-breaking transform, from ``n - 1`` reals to ``n`` probabilities. Zeros give equal ones.

    Each entry is the logit of the share that it takes of what is left. The determinant is that of
    the first ``n - 1`` probabilities, to which the density of a ``Dirichlet`` refers.

    >>> StickBreaking()([0.0]).tolist()
    [0.5, 0.5]
    """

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


class SimplexToOrdered(Bijector):
    """From ``n`` class probabilities to the ``n - 1`` cutpoints of an ordinal regression.

    ``OrderedLogistic(anchor_point, cutpoints)`` then has those probabilities. Under it, a
    ``Dirichlet`` becomes the induced Dirichlet prior on cutpoints.

    >>> SimplexToOrdered(1.0)([0.5, 0.5]).tolist()
    [1.0]
    """

    anchor_point: Any = 0.0
    domain = simplex
    codomain = ordered

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"anchor_point": real}

    def _forward_event_shape(self, shape: Shape) -> Shape:
        if shape[0] < 2:
            raise ValueError(f"SimplexToOrdered: value must have at least 2 entries, got {shape}")
        return (shape[0] - 1,)

    def _inverse_event_shape(self, shape: Shape) -> Shape:
        if shape == (0,):
            raise ValueError("SimplexToOrdered: value must have at least 1 entry, got none")
        return (shape[0] + 1,)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        below = jnp.log(x[..., :-1].cumsum(-1))
        above = jnp.log(jax.lax.cumsum(x[..., 1:], x.ndim - 1, reverse=True))
        return self.anchor_point[..., None] + (below - above), -(below + above).sum(-1)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        z = y - self.anchor_point[..., None]
        below, above = jax.nn.log_sigmoid(z), jax.nn.log_sigmoid(-z)
        # sigmoid(b) - sigmoid(a) is sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which cannot cancel.
        log_x = _pad(below, 0, 1) + _pad(above, 1, 0) + _pad(log1mexp(-jnp.diff(y)), 1, 1)
        return jnp.exp(log_x), (below + above).sum(-1)

    def _into_codomain(self, y: Array) -> Array:
        return strictly_increasing(y)


def _pad(x: Array, before: int, after: int) -> Array:
    """With zeros at the ends of the last axis."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])


def _log_later(x: Array) -> Array:
    """For each break, the log of the number of pieces after it."""
    return jnp.log(jnp.arange(x.shape[-1], 0, -1, dtype=x.dtype))
