"""The Hurwitz zeta function, by the Euler-Maclaurin formula."""

import math

import jax.numpy as jnp
from jax import Array

from probjax.special._derivatives import forward_mode
from probjax.special._elementwise import float_bits

_DIRECT_TERMS = {32: 5, 64: 10}
_CORRECTIONS = {32: 3, 64: 7}
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B_2, B_4, ...


def _log_zeta(s: Array, log_step: list[Array | float], end: Array | float) -> Array:
    """``log(q**s zeta(s, q))``, given ``log(1 + n / q)`` for ``n`` from 1 up to ``end - q``."""
    *terms, last = (jnp.exp(-s * step) for step in log_step)
    capped = jnp.minimum(s, 50 * end)  # Beyond that the last term is 0, and the series overflows.
    correction, rising = jnp.full_like(s, 0.5), capped / end
    for j, bernoulli in enumerate(_BERNOULLI[: _CORRECTIONS[float_bits(s)]], 1):
        correction += bernoulli / math.factorial(2 * j) * rising
        rising *= (capped + (2 * j - 1)) / end * ((capped + 2 * j) / end)
    # The integral is formed in units of the end, which may be close to overflow.
    rest = (sum(terms) + last * correction) / end + last / (s - 1)
    return jnp.where(rest * end < jnp.inf, jnp.log1p(rest * end), jnp.log(rest) + jnp.log(end))


@forward_mode
def log_zeta(s: Array) -> Array:
    """The log of Riemann's ``zeta(s)`` for ``s > 1``, relatively accurate as it nears 0."""
    count = _DIRECT_TERMS[float_bits(s)]
    return _log_zeta(s, [math.log1p(n) for n in range(1, count + 1)], 1.0 + count)


@forward_mode
def log_hurwitz_zeta(s: Array, q: Array) -> Array:
    """The log of the sum of ``(q + n)**-s`` over ``n >= 0``, for ``s > 1`` and ``q >= 1``."""
    count = _DIRECT_TERMS[float_bits(s)]
    return _log_zeta(s, [jnp.log1p(n / q) for n in range(1, count + 1)], q + count) - s * jnp.log(q)
