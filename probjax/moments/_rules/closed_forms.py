"""Functions of a normal value whose moments are known exactly."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from probjax.special import normal_hazard_excess


class Fit(NamedTuple):
    """The best straight line through a function of a random value.

    Attributes:
        noise: The variance that the line leaves unexplained.
    """

    mean: Array
    slope: Array
    noise: Array


def power(mu: Array, var: Array, n: int) -> Fit:
    """``x**n``, from its expansion in Hermite polynomials, whose terms do not cancel."""
    raw = [jnp.ones_like(mu), mu]
    for k in range(2, n + 1):
        raw.append(mu * raw[-1] + (k - 1) * var * raw[-2])
    noise = jnp.zeros_like(mu)
    for k in range(2, n + 1):
        noise += float(math.factorial(k) * math.comb(n, k) ** 2) * var**k * raw[n - k] ** 2
    return Fit(raw[n], n * raw[n - 1], noise)


def exp(mu: Array, var: Array) -> Fit:
    mean = jnp.exp(mu + var / 2)
    return Fit(mean, mean, mean**2 * jnp.maximum(jnp.expm1(var) - var, 0))


def wave(value: Array, slope: Array, var: Array) -> Fit:
    """A sine or a cosine, from its value and slope at the mean."""
    damping = jnp.exp(-var / 2)
    odd = jnp.maximum(-jnp.expm1(-2 * var) / 2 - var * damping**2, 0)
    return Fit(
        value * damping, slope * damping, (value * jnp.expm1(-var)) ** 2 / 2 + slope**2 * odd
    )


def hinge(gap: Array, var: Array, above: Array, bend: Array, jump: Array | None = None) -> Fit:
    """What a function gains by switching to its other straight branch when ``g`` crosses 0.

    Counting from the likelier branch keeps the relative accuracy of the tails.

    Args:
        gap, var: The mean and variance of ``g``. The fit's slope is per unit of ``g``.
        above: Whether the mean is on the upper side.
        bend, jump: The upper branch less the lower: its slope in ``g``, and its value at 0.
    """
    sign = jnp.where(above, 1, -1)
    gap = jnp.clip(gap, -1e30, 1e30)  # An infinite one, as from a mask, would give `0 * inf`.
    spread = var > jnp.finfo(var.dtype).tiny ** 0.6  # Below, the slope of `inverse` overflows.
    inverse = lax.rsqrt(jnp.where(spread, var, 1))
    distance = jnp.where(spread, jnp.minimum(sign * gap * inverse, 15), 15)
    excess = normal_hazard_excess(distance)
    density = jnp.exp(-(distance**2) / 2) / math.sqrt(2 * math.pi)
    # The chance of the other side, and the first two moments of the overshoot into it.
    chance = density / (distance + excess)
    first, second = chance * excess, chance * (1 - distance * excess)
    rise = bend * var * inverse
    if jump is None:
        noise = rise**2 * jnp.maximum(second - first**2 - chance**2, 0)
        return Fit(rise * first, -sign * bend * chance, noise)
    step = jnp.where(chance > 0, -sign * jump, 0)
    mean, along = step * chance + rise * first, step * density + rise * chance
    square = step**2 * chance + 2 * step * rise * first + rise**2 * second
    slope = -sign * (bend * chance + step * density * inverse)
    return Fit(mean, slope, jnp.maximum(square - mean**2 - along**2, 0))
