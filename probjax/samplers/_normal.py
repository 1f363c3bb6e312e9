"""Standard normal draws at half the hashing of ``jax.random.normal``."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import threefry_2x32
from jax.typing import DTypeLike

from probjax._checks import Shape, as_key


def normal(key: Array, shape: Shape = (), dtype: DTypeLike = jnp.float32) -> Array:
    """Standard normal draws, computed in float32 or wider."""
    key, size = as_key(key, "normal"), math.prod(shape)
    wide = jnp.promote_types(dtype, jnp.float32)
    countable = isinstance(size, int) and 0 < size < 2**32
    if wide != jnp.float32 or jax.random.key_impl(key) != "threefry2x32" or not countable:
        return jax.random.normal(key, shape, wide).astype(dtype)
    # One hash gives two words. JAX merges them into one draw; here each makes its own.
    words = threefry_2x32(jax.random.key_data(key), jnp.arange(size, dtype=jnp.uint32))
    odd = 2 * (words.reshape(shape) >> 8).astype(jnp.int32) + 1 - 2**24
    # Uniform over a grid in (-1, 1) that is symmetric, and exact in float32.
    return (math.sqrt(2) * jax.lax.erf_inv(odd.astype(jnp.float32) / 2**24)).astype(dtype)
