"""Neighbouring floats, and corrections that keep rounded values inside a set."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


@jax.custom_jvp
def straight_through(x: Array, target: Array) -> Array:
    """Exactly ``target``, which ``x + stop_gradient(target - x)`` is not, with ``x``'s slope."""
    return target


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return straight_through(*primals), tangents[0]


def _integer_type(dtype: DTypeLike) -> np.dtype:
    return jnp.dtype(f"int{jnp.finfo(dtype).bits}")


def to_rank(x: Array) -> Array:
    """The place of ``x`` among the floats of its type, without the subnormal ones. 0 is at 0."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(jax.lax.stop_gradient(x)), _integer_type(x.dtype))
    size = jnp.maximum(bits - (2 ** jnp.finfo(x.dtype).nmant - 1), 0)
    return jnp.where(x < 0, -size, size)


def from_rank(rank: Array, dtype: DTypeLike) -> Array:
    """The inverse of ``to_rank``."""
    bits = jnp.where(rank == 0, 0, jnp.abs(rank) + (2 ** jnp.finfo(dtype).nmant - 1))
    size = jax.lax.bitcast_convert_type(bits.astype(_integer_type(dtype)), dtype)
    return jnp.where(rank < 0, -size, size)


def strictly_between(x: Array, low: Any, high: Any) -> Array:
    """``x``, or the nearest float that is greater than ``low`` and less than ``high``."""
    first, last = (
        from_rank(to_rank(jnp.asarray(bound, x.dtype)) + step, x.dtype)
        for bound, step in ((low, 1), (high, -1))
    )
    return jnp.clip(x, first, last)


def strictly_increasing(x: Array) -> Array:
    """``x`` with each entry at least one float above the one before, and all of them finite."""
    ranks, top = to_rank(x), to_rank(jnp.array(jnp.inf, x.dtype))
    steps = jnp.arange(x.shape[-1], dtype=ranks.dtype)
    starts = jnp.minimum(jax.lax.cummax(ranks - steps, x.ndim - 1), top - x.shape[-1])
    return from_rank(starts + steps, x.dtype)


def bounded_exp(x: Array) -> Array:
    """``exp(x)``, levelling off just short of overflow."""
    limit = float(np.log(jnp.finfo(x.dtype).max)) - 1e-3
    return jnp.exp(jnp.where(x > limit, limit, x))
