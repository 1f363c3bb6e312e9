"""Hyperbolic functions whose values and slopes survive saturation."""

import math

import jax.numpy as jnp
from jax import Array

from probjax.special import with_partials


@with_partials(lambda _, x: jnp.tanh(x))
def log_cosh(x: Array) -> Array:
    """Relatively accurate near 0, and free of overflow."""
    size = jnp.abs(x)
    far = size - math.log(2) + jnp.log1p(jnp.exp(-2 * size))
    return jnp.where(size < 1, -jnp.log1p(-(jnp.tanh(x) ** 2)) / 2, far)


@with_partials(lambda _, x: jnp.exp(-2 * log_cosh(x)))
def tanh(x: Array) -> Array:
    """With a slope that stays accurate once the value rounds to 1."""
    return jnp.tanh(x)


@with_partials(
    lambda h, a, b: a / jnp.where(h == 0, 1, h), lambda h, a, b: b / jnp.where(h == 0, 1, h)
)
def hypot(a: Array, b: Array) -> Array:
    """With slopes of 0 at the origin, where JAX's are NaN in some versions."""
    return jnp.hypot(a, b)


@with_partials(lambda _, x: 1 / hypot(jnp.ones_like(x), x))
def arcsinh(x: Array) -> Array:
    """JAX's own slope squares ``x``, and so is 0 beyond 2e19."""
    return jnp.arcsinh(x)
