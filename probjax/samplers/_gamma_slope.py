"""The derivative of a gamma draw ``x`` in its concentration ``a``, at a fixed quantile.

This is the implicit reparameterisation of Figurnov, Mohamed and Mnih (2018), at a fixed cost.
Differentiating the CDF under its integral, and substituting ``x exp(t)`` for the variable, gives

    d log(x) / da = integral of (log(x) - digamma(a) + t) exp(a t - x expm1(t)) dt

from 0 to either infinity, since the integral over the whole line is 0. On the side away from the
peak the integrand decays at once and barely changes sign, which suits Gauss-Legendre quadrature.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax.special import expm1mx, float_bits, log_minus_digamma

# By the width of the float.
_SERIES_TERMS = {32: 14, 64: 26}
_NODES = {32: 12, 64: 32}
_DECAY = {32: 17, 64: 38}  # The integral ends where its exponent has fallen by this much.


def log_slope(a: Array, scale: Array, log_ratio: Array) -> Array:
    """``d log(x) / da`` at ``x = scale exp(log_ratio)``."""
    x = scale * jnp.exp(log_ratio)
    excess = scale * jnp.expm1(log_ratio) + (scale - a)  # x - a
    score = log_ratio + (jnp.log(scale / (a + 1)) + log_minus_digamma(a + 1))
    centred = log_ratio + (jnp.log(scale / a) + log_minus_digamma(a))
    slope = jnp.where(
        x < jnp.clip(a, 1.5, 3), _by_series(a, x, score), _by_quadrature(x, excess, centred)
    )
    # A finite slope keeps the gradient of a draw that has underflowed at 0.
    return jnp.where(a == jnp.inf, 0, jnp.minimum(slope, jnp.finfo(a.dtype).max))


def _by_series(a: Array, x: Array, score: Array) -> Array:
    """For small ``x``, given ``score = log(x) - digamma(a + 1)``.

    The CDF is ``x**a exp(-x) S / gamma(a + 1)``, with ``S = 1 + x / (a + 1) (1 + x / (a + 2) ...``.
    """

    def level(inner: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], None]:
        (series, descent), step = inner, 1 / (a + n)  # S and -dS/da.
        return (1 + x * step * series, x * step * (descent + step * series)), None

    levels = jnp.arange(_SERIES_TERMS[float_bits(x)], 0, -1, dtype=x.dtype)
    series, descent = lax.scan(level, (jnp.ones_like(x), jnp.zeros_like(x)), levels)[0]
    return (descent - score * series) / a


def _by_quadrature(x: Array, excess: Array, score: Array) -> Array:
    """The integral, given ``excess = x - a`` and ``score = log(x) - digamma(a)``."""
    end = lax.stop_gradient(_end_of_integral(x, excess))

    def add(total: Array, node_and_weight: Array) -> tuple[Array, None]:
        t = end * node_and_weight[0]
        height = (score + t) * jnp.exp(-excess * t - x * expm1mx(t))
        return total + node_and_weight[1] * height, None

    nodes, weights = np.polynomial.legendre.leggauss(_NODES[float_bits(x)])
    rule = jnp.asarray(np.stack([nodes + 1, weights], 1) / 2, x.dtype)
    return end * lax.scan(add, jnp.zeros_like(x), rule)[0]


def _end_of_integral(x: Array, excess: Array) -> Array:
    """About the ``t`` at which ``excess t + x expm1mx(t)`` reaches `_DECAY`."""
    drop, slope = 2 * _DECAY[float_bits(x)] / x, jnp.abs(excess) / x
    t = drop / (slope + jnp.sqrt(slope**2 + drop))  # The root if expm1mx(t) were t**2 / 2.
    return jnp.where(excess >= 0, jnp.log1p(t + t**2 / 2), -t - t**2 / 3 * (t**2 / drop))
