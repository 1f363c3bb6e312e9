"""The exponential integral ``E1(x)``, the integral of ``exp(-t) / t`` from ``x`` on."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial

from probjax.special._derivatives import forward_mode
from probjax.special._elementwise import float_bits
from probjax.special._polynomials import polynomial

_SEAM = 1.5  # Below it a power series, and above it a continued fraction.
_SERIES_TERMS = {32: 10, 64: 20}
_FRACTION_DEPTH = {32: 12, 64: 56}


@functools.cache
def _convergent(depth: int) -> tuple[list[float], list[float]]:
    """``x exp(x) E1(x)`` as a ratio of polynomials in ``1 / x``, from DLMF 6.9.1.

    Their coefficients are positive, and they take one division where the fraction takes many.
    """
    above = below = Polynomial([1.0])
    for level in range(2 * depth, 1, -1):
        above, below = below, below + Polynomial([0, level // 2]) * above
    return above.coef.astype(float).tolist(), below.coef.astype(float).tolist()


@forward_mode
@jax.jit
def log_scaled_exp1(log_x: Array) -> Array:
    """``log(exp(x) E1(x))``, from the log of an ``x`` that may be out of range."""
    bits, small = float_bits(log_x), log_x < math.log(_SEAM)
    x = jnp.exp(jnp.where(small, log_x, -log_x))  # Or its reciprocal.
    terms = [(-1) ** n / ((n + 1) * math.factorial(n + 1)) for n in range(_SERIES_TERMS[bits])]
    series = x * polynomial(terms, x) - log_x - np.euler_gamma
    above, below = (polynomial(row, x) for row in _convergent(_FRACTION_DEPTH[bits]))
    return jnp.log(jnp.where(small, series, above / below)) + jnp.where(small, x, -log_x)
