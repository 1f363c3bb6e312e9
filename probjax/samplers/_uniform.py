"""Uniform draws that are safe to take a logarithm or a quantile of."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from probjax._checks import Shape, as_key


def open_uniform(key: Array, shape: Shape = (), dtype: DTypeLike = jnp.float32) -> Array:
    """Draws from ``(0, 1)``, on a grid that is symmetric about one half."""
    return jax.random.uniform(as_key(key, "open_uniform"), shape, dtype) + jnp.finfo(dtype).eps / 2
