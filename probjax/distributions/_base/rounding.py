"""Keeps values in the support when their type changes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax.constraints import (
    Constraint,
    IntervalSet,
    JoinedSet,
    corr_cholesky,
    corr_matrix,
    positive_definite,
    real,
    simplex,
    sphere,
    unwrap_independent,
)
from probjax.distributions._base.atoms import IntervalWithAtoms, is_atom


def to_support(x: Array, support: Constraint, dtype: np.dtype) -> Array:
    """Draws as ``dtype``, moved off a bound that they have rounded to: it may be a pole or a zero.

    A count too large for ``dtype`` becomes its lowest value, which is no count.
    """
    if jnp.issubdtype(dtype, jnp.integer):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x.astype(dtype)
        return jnp.where(x < float(jnp.iinfo(dtype).max), x.astype(dtype), jnp.iinfo(dtype).min)
    support = unwrap_independent(support)
    if isinstance(support, JoinedSet):
        return support._by_piece(lambda part, piece: to_support(piece, part, dtype), x)
    if isinstance(support, type(positive_definite)) and dtype != x.dtype:
        margin = x.shape[-1] * float(jnp.finfo(dtype).eps)
        x *= 1 + margin * jnp.eye(x.shape[-1], dtype=x.dtype)
        x /= 1 + margin if isinstance(support, type(corr_matrix)) else 1
    x = x.astype(dtype)
    if isinstance(support, type(simplex)):
        return jnp.maximum(x, jnp.finfo(dtype).tiny)
    if support is real or support.is_discrete or not isinstance(support, IntervalSet):
        return x
    low, high = (jax.lax.stop_gradient(jnp.asarray(b, dtype)) for b in (support.low, support.high))
    tiny = jnp.finfo(dtype).tiny  # What lies between it and 0 counts as 0.
    first = jnp.where(low == 0, tiny, jnp.nextafter(low, high))
    last = jnp.where(high == 0, -tiny, jnp.nextafter(high, low))
    inside = jnp.where(x < first, first, jnp.where(x > last, last, x))
    if not isinstance(support, IntervalWithAtoms):
        return inside
    return jnp.where(is_atom(support, x), x, inside)


def widen_within(x: Array, support: Constraint, dtype: np.dtype) -> Array:
    """A member of ``support`` as ``dtype``, with a sum or length of 1 restored to its precision."""
    support = unwrap_independent(support)
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits < 32
    wide = x.astype(dtype)
    if not narrow or not isinstance(support, (type(simplex), type(sphere), type(corr_cholesky))):
        return wide
    order = 1 if isinstance(support, type(simplex)) else 2
    size = jnp.linalg.norm(jax.lax.stop_gradient(wide), order, -1, keepdims=True)
    return wide / jnp.where(jnp.abs(size - 1) <= 2 * float(jnp.finfo(x.dtype).eps), size, 1)
