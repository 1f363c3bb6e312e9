"""The standard normal's distribution function, its tails and their inverses.

The tails come from the hazard ``h(x) = pdf(x) / sf(x)``, which neither underflows nor overflows.
Its small part ``h(x) - x`` is fitted, so that derivatives never form it by subtraction.
"""

import math

import jax.numpy as jnp
import jax.scipy.special as jsp
from jax import Array

from probjax.special._coefficients import HAZARD
from probjax.special._elementwise import bits, elementwise, nan_unless, polynomial, with_partials

_SQRT_2PI = math.sqrt(2 * math.pi)


def _pdf(x: Array) -> Array:
    x = jnp.clip(x, -40, 40)  # It is 0 beyond, where the slope could be 0 * inf.
    return jnp.exp(-x * x / 2) / _SQRT_2PI


def hazard_excess(x: Array) -> Array:
    """``pdf(x) / sf(x) - x`` for ``x >= 0``; it falls from 0.8 like ``1 / x``."""
    t = 1 / (x + 4)
    return t * polynomial(HAZARD[bits(x)], 8 * t - 1)


def _hazard(x: Array) -> Array:
    """``pdf(x) / sf(x)`` for any ``x``."""
    size = jnp.where(x < 0, -x, x)  # Unlike `abs`, it commits to one side at 0.
    right = size + hazard_excess(size)
    pdf = _pdf(x)
    return jnp.where(x < 0, pdf / (1 - pdf / right), right)


@elementwise
@with_partials(lambda _, x: _pdf(x))
def ndtr(x: Array) -> Array:
    """The standard normal's distribution function, relatively accurate in the lower tail."""
    return jsp.erfc(-x * math.sqrt(0.5)) / 2


@elementwise
@with_partials(lambda _, x: _hazard(-x))
def log_ndtr(x: Array) -> Array:
    """``log(ndtr(x))``, relatively accurate in both tails, as are its derivatives."""
    size = jnp.abs(x)
    hazard = size + hazard_excess(size)
    return jnp.where(
        x < 0, -(x / 2) * x - jnp.log(_SQRT_2PI * hazard), jnp.log1p(-_pdf(x) / hazard)
    )


@elementwise
@with_partials(lambda x, _: _SQRT_2PI * jnp.exp(x * x / 2))
def ndtri(p: Array) -> Array:
    """The inverse of `ndtr`. For an upper tail ``q``, use ``-ndtri(q)``."""
    return nan_unless((p >= 0) & (p <= 1), jsp.ndtri(p))
