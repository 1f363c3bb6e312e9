"""Formulas for ``y ~ Gamma(a, 1)`` that related families share.

A small shape puts much of the mass where ``y`` underflows, although the variable that a family
derives from it may not. So ``y`` comes with its logarithm, and below ``exp(_LOG_TINY)``, where
``exp(-y)`` is 1, the formulas use that alone.
"""

import math

import jax.numpy as jnp
from jax import Array

from probjax import special

_LOG_TINY = -40


def log_kernel(a: Array, y: Array, log_y: Array) -> Array:
    """The log-density of ``log y``."""
    tiny = log_y < _LOG_TINY
    near_zero = a * log_y - _log_factorial(a)
    return jnp.where(tiny, near_zero, special.log_poisson(a, jnp.where(tiny, 1, y))) + jnp.log(a)


def log_tail(a: Array, y: Array, log_y: Array, *, upper: bool) -> Array:
    """The log of the mass above or below ``y``."""
    tiny = log_y < _LOG_TINY
    below, y = a * jnp.minimum(log_y, _LOG_TINY) - _log_factorial(a), jnp.where(tiny, 1, y)
    if upper:
        return jnp.where(tiny, special.log1mexp(below), special.log_gammaincc(a, y))
    return jnp.where(tiny, below, special.log_gammainc(a, y))


def scaled_quantile(a: Array, p: Array, scale: Array, *, power: Array | int, upper: bool) -> Array:
    """``scale * y**power`` at the ``y`` with mass ``p`` above or below."""
    log_y = ((jnp.log1p(-p) if upper else jnp.log(p)) + _log_factorial(a)) / a
    tiny = log_y < _LOG_TINY
    y = (special.gammainccinv if upper else special.gammaincinv)(jnp.where(tiny, 1, a), p)
    near_zero = jnp.exp(jnp.log(scale) + power * jnp.where(tiny, log_y, 0))
    return jnp.where(tiny, near_zero, scale * y**power)


def entropy_of_log(a: Array) -> Array:
    """The entropy of ``log y``: ``lgamma(a) - a digamma(a) + a``, less the terms that cancel."""
    drop_last_axes = (math.log(2 * math.pi) - jnp.log(a)) / 2
    return drop_last_axes + special.stirling_error(a) + a * special.log_minus_digamma(a)


def entropy_of_log_ratio(a: Array, b: Array) -> Array:
    """The entropy of the log of the ratio of two such variables: a Beta variable's logit."""
    return entropy_of_log(a) + entropy_of_log(b) - entropy_of_log(a + b)


def divergence(a: Array, c: Array, rate: Array) -> Array:
    """``KL(Gamma(a, 1) || Gamma(c, rate))``: a part for the shapes, and one for the means."""
    return divergence_of_shapes(a, c) + special.poisson_deviance(c, a * rate)


def divergence_of_shapes(a: Array, c: Array) -> Array:
    """The KL between gamma distributions with one mean, and shapes ``a`` and ``c``.

    It is the Bregman divergence of ``lgamma(x) - x log x``, which for large shapes is much smaller
    than that of either term. There it comes from Stirling's formula.
    """
    log_ratio, step = special.log_ratio(c, a), c - a
    direct = special.lgamma_bregman(a, c) - special.poisson_deviance(c, a)
    slope = 0.5 / a - special.log_minus_digamma(a)
    remainder = special.stirling_error(c) - special.stirling_error(a) - step * slope
    # The same for close shapes, from the first two terms of the remainder: 1/12x - 1/360x³.
    u, v = 1 / jnp.maximum(a, 1), 1 / jnp.maximum(c, 1)
    series = (step * u) ** 2 * v * (1 / 12 - (v**2 + 2 * u * v + 3 * u**2) / 360)
    close = jnp.abs(log_ratio) < 0.5
    stirling = special.expm1mx(log_ratio) / 2 + jnp.where(close, series, remainder)
    return jnp.where(close & (a < 100), direct, stirling)


def _log_factorial(a: Array) -> Array:
    return special.lgamma_difference(1.0, a)
