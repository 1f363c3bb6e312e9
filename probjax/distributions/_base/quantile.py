"""Quantiles of any univariate distribution, from its CDF alone."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

if TYPE_CHECKING:
    from probjax.distributions._base.distribution import Distribution


def search_quantile(d: "Distribution", p: Array, *, upper: bool) -> Array:
    """``d.icdf(p)``, or ``d.isf(p)`` if ``upper``, for ``0 < p < 1``, with implicit derivatives."""
    p = jnp.broadcast_to(p, jnp.broadcast_shapes(p.shape, d.batch_shape))
    if d.support.is_discrete:
        # Leans by an ulp towards the lower value, so that icdf(cdf(k)) is k despite rounding.
        p = p * (1 + (1 if upper else -1) * jnp.finfo(p.dtype).eps)
    below, above = (1 - p, p) if upper else (p, 1 - p)

    def excess(x: Array) -> Array:
        # The smaller of the two probabilities is the one that is known exactly.
        return jnp.where(below <= above, d.cdf(x) - below, above - d.sf(x))

    if d.support.is_discrete:
        return jax.lax.stop_gradient(first_nonnegative(excess, p))
    return jax.lax.custom_root(
        excess, p, first_nonnegative, lambda slope, y: y / slope(jnp.ones_like(y))
    )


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
