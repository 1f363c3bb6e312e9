"""Truncated normal draws by inversion, exact however short or far out the interval is."""

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._base import divide
from probjax.distributions._base.arithmetic import where_needed
from probjax.special import float_bits, normal_hazard_integral, normal_tail_hazard

_FAR = 40  # Standard deviations in which any tail vanishes.
_NEWTON_STEPS = {32: 2, 64: 4}


def from_uniform(u: Array, loc: Array, scale: Array, low: Array, high: Array) -> Array:
    """The draw that a uniform ``u`` stands for."""

    def standardize(distance: Array) -> Array:
        far = jnp.abs(distance) > _FAR * scale
        return jnp.where(far, _FAR * jnp.sign(distance), divide(jnp.where(far, 0, distance), scale))

    # Mirrored so that the interval reaches further up than down, and its upper tails are small.
    mirrored = high - loc < loc - low
    side = jnp.where(mirrored, -1, 1)
    first, last = jnp.where(mirrored, high, low), jnp.where(mirrored, low, high)
    start, stop = standardize(side * (first - loc)), standardize(side * (last - loc))
    width = standardize(high - low)
    # Tails cannot resolve a short interval or a far one. Those are measured from their first end.
    unresolved = (start > 4) | (width < 1 / 32)
    onwards, after = (special.ndtr(-jnp.where(unresolved, 0, z)) for z in (start, stop))
    tail = jnp.minimum(after + u * (onwards - after), 1 - jnp.finfo(u.dtype).epsneg)

    def from_first_end() -> Array:
        origin = jnp.where(unresolved, first, loc)
        return origin + side * scale * _excess(u, divide(side * (origin - loc), scale), width)

    return where_needed(unresolved, from_first_end, loc - side * scale * special.ndtri(tail))


def _excess(u: Array, start: Array, width: Array) -> Array:
    """A draw from ``[start, start + width]``, less ``start``, which is above or close to 0."""
    target = -jnp.log1p(u * jnp.expm1(-normal_hazard_integral(start, width)))
    # The hazard's slope is between 0.63 and 1, so a constant one gives a guess within 5%.
    hazard = normal_tail_hazard(start)
    t = 2 * target / hazard / (1 + jnp.sqrt(1 + 1.6 * target / hazard / hazard))
    for _ in range(_NEWTON_STEPS[float_bits(u)]):
        t -= (normal_hazard_integral(start, t) - target) / normal_tail_hazard(start + t)
    return t
