"""Poisson draws that keep their law in float32 at large rates."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax import special
from probjax._checks import Shape, as_key

_MAX_RATE = 2e9  # Leaves thousands of standard deviations below the largest int32.
_SMALL_RATE = 10
_MAX_ROUNDS = 64  # An element needs more with probability below 1e-29.


def poisson(key: Array, rate: ArrayLike, shape: Shape | None = None) -> Array:
    """Int32 draws. A rate outside ``[0, 2e9]`` gives the lowest int32, which is no count."""
    rate = jnp.asarray(rate)
    rate = rate.astype(jnp.result_type(rate, jnp.float32))
    rate = jnp.broadcast_to(jax.lax.stop_gradient(rate), rate.shape if shape is None else shape)
    valid = (rate >= 0) & (rate <= _MAX_RATE)
    small, large = valid & (rate < _SMALL_RATE), valid & (rate >= _SMALL_RATE)
    small_key, large_key = jax.random.split(as_key(key, "poisson"))
    few = _count_arrivals(small_key, jnp.where(small, rate, 0))
    many = _transformed_rejection(large_key, jnp.where(large, rate, _SMALL_RATE), large)
    return jnp.select([small, large], [few, many], jnp.iinfo(jnp.int32).min)


def _count_arrivals(key: Array, rate: Array) -> Array:
    """Counts the exponential waiting times that fit into ``rate``."""

    def wait(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, count, left = state
        left -= jax.random.exponential(jax.random.fold_in(key, turn), rate.shape, rate.dtype)
        return turn + 1, count + (left > 0), left

    start = (jnp.int32(0), jnp.zeros_like(rate, jnp.int32), rate)
    return jax.lax.while_loop(lambda s: (s[0] < _MAX_ROUNDS) & (s[2] > 0).any(), wait, start)[1]


def _transformed_rejection(key: Array, rate: Array, wanted: Array) -> Array:
    """PTRS, for rates of 10 or more (Hörmann 1993, whose constants these are)."""
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    hat_area = 1.1239 + 1.1328 / (b - 3.4)
    # The whole part is added as an integer: above 2^24, floats skip counts.
    whole = jnp.floor(rate)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, count, pending = state
        u, v = jax.random.uniform(jax.random.fold_in(key, turn), (2, *rate.shape), rate.dtype)
        u -= 0.5
        edge = 0.5 - jnp.abs(u)
        offset = jnp.floor((2 * a / edge + b) * u + (rate - whole) + 0.43)
        log_height = jnp.log((1 - v) * hat_area / (a / edge**2 + b))
        log_mass = special.log_poisson(jnp.maximum(whole + offset, 0), rate)
        accepted = pending & (offset >= -whole) & (log_height <= log_mass)
        proposal = whole.astype(jnp.int32) + offset.astype(jnp.int32)
        return turn + 1, jnp.where(accepted, proposal, count), pending & ~accepted

    start = (jnp.int32(0), whole.astype(jnp.int32), wanted)
    return jax.lax.while_loop(lambda s: (s[0] < _MAX_ROUNDS) & s[2].any(), attempt, start)[1]
