"""Root finding by bisection, which gives quantiles from a CDF alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def first_nonnegative(f: Callable[[Array], Array], like: Array) -> Array:
    """The smallest float at which a non-decreasing, elementwise ``f`` is not negative.

    Bisects the bit patterns of floats, which are ordered like integers. So it needs no bracket,
    and is exact after as many steps as the type has bits.
    """
    bits = jnp.finfo(like.dtype).bits
    integer = jnp.dtype(f"int{bits}")

    def to_float(rank: Array) -> Array:
        size = jax.lax.bitcast_convert_type(jnp.abs(rank), like.dtype)
        size = jnp.where(size < jnp.finfo(like.dtype).tiny, 0, size)
        return jnp.where((rank < 0) & (size > 0), -size, size)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)  # Their sum would overflow.
        reached = f(to_float(middle)) >= 0
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    top = jax.lax.bitcast_convert_type(jnp.full_like(like, jnp.inf), integer)
    return to_float(jax.lax.fori_loop(0, bits, halve, (-top, top))[1])
