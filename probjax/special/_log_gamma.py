"""Remainders and differences of the log-gamma function and its derivatives.

Stirling's formula splits lgamma into elementary terms, whose differences can be rearranged by hand,
and a small fitted remainder, whose differences are secants. The fit holds from 1 on, so differences
first step both ends up with ``lgamma(x) = lgamma(x + 1) - log(x)``.
"""

import math

import jax.numpy as jnp
from jax import Array

from probjax.special._coefficients import LGAMMA1P, STIRLING
from probjax.special._derivatives import derivative, forward_mode, with_partials
from probjax.special._elementary import (
    deviance,
    log_quotient,
    refine_log_ratio,
    relative_difference,
)
from probjax.special._elementwise import elementwise, float_bits, nan_unless
from probjax.special._polynomials import DecayingFit, polynomial

LOG_SQRT_2PI = math.log(2 * math.pi) / 2

_stirling = DecayingFit(STIRLING, shift=1, scale=4)


def lgamma1p(x: Array) -> Array:
    """``lgamma(1 + x)`` for ``0 <= x <= 1``, relatively accurate at both of its zeros."""
    return x * (x - 1) * polynomial(LGAMMA1P[float_bits(x)], 2 * x - 1)


@elementwise
@with_partials(lambda _, n: jnp.where(n == 0, -jnp.inf, _stirling_slope(n)))
def stirling_error(n: Array) -> Array:
    """The error of Stirling's approximation to the log of a factorial (Loader 2000).

    Args:
        n: At least 0. It need not be whole.

    Returns:
        ``lgamma(n + 1) - log(sqrt(2 pi n) (n / e)**n)``, which is about ``1 / 12n``.
    """
    direct = lgamma1p(n) - (n + 0.5) * jnp.log(n) + (n - LOG_SQRT_2PI)
    return jnp.where(n < 1, direct, _stirling(n))


def _stirling_slope(n: Array) -> Array:
    direct = derivative(lgamma1p)(n) - jnp.log(n) - 0.5 / n
    return jnp.where(n < 1, direct, derivative(_stirling)(n))


def factorial_remainder(n: Array) -> Array:
    """``lgamma(n + 1) - n log(n) + n``, which grows from 0 like ``log(2 pi n) / 2``."""
    log_n = jnp.log(n)
    direct = lgamma1p(n) + jnp.where(n == 0, 0, n * (1 - log_n))
    return jnp.where(n < 1, direct, log_n / 2 + LOG_SQRT_2PI + _stirling(n))


@elementwise
@forward_mode
def log_minus_digamma(x: Array) -> Array:
    """The logarithm less the digamma function, without cancellation.

    Args:
        x: At least 0.

    Returns:
        ``log(x) - digamma(x)``, which is infinite at 0 and about ``1 / 2x`` for large ``x``.
    """
    return nan_unless(x >= 0, jnp.where(x == 0, jnp.inf, 0.5 / x - _stirling_slope(x)))


def _digamma(x: Array) -> Array:
    return jnp.log(x) - log_minus_digamma(x)


def trigamma(x: Array) -> Array:
    return 1 / x - derivative(log_minus_digamma)(x)


# The helpers below take x, y and d = y - x, since any one may be too small to get from the others.


def _log_step(x: Array, y: Array, d: Array) -> Array:
    """``log(y / x)``."""
    return refine_log_ratio(log_quotient(y, x), d, x + y)


def log_rising_excess(x: Array, y: Array, d: Array) -> Array:
    """``lgamma(y) - lgamma(x) - d log(x + 1)``, with an error proportional to ``d``."""
    x1, y1 = x + 1, y + 1
    step = _log_step(x1, y1, d)
    shifted = deviance(y1, x1, d, step) - step / 2 + d * _stirling.secant(x1, y1)
    return shifted - _log_step(x, y, d)


def digamma_excess(x: Array, y: Array, d: Array) -> Array:
    """``digamma(y) - digamma(x) - log((y + 1) / (x + 1))``, relatively accurate."""
    x1, y1 = x + 1, y + 1
    secant = derivative(lambda shift: _stirling.secant(x1 + shift, y1 + shift))(jnp.zeros_like(x))
    reciprocals = jnp.where(d > x, 1 / x - 1 / y, d / y / x)
    return d / y1 / (2 * x1) + d * secant + reciprocals


def _digamma_difference(x: Array, y: Array, d: Array) -> Array:
    return _log_step(x + 1, y + 1, d) + digamma_excess(x, y, d)


def _is_valid(x: Array, y: Array) -> Array:
    return (x > 0) & (y > 0)


@elementwise
@with_partials(None, lambda _, x, d: nan_unless(_is_valid(x, x + d), trigamma(x + d)))
def digamma_difference(x: Array, d: Array) -> Array:
    """A difference of digamma functions, relatively accurate for a small step.

    Args:
        x, d: The point and the step. Both ``x`` and ``x + d`` must be positive.

    Returns:
        ``digamma(x + d) - digamma(x)``.
    """
    value = jnp.where(d == jnp.inf, d, _digamma_difference(x, x + d, d))
    return nan_unless(_is_valid(x, x + d), jnp.where((x == jnp.inf) & (d < x), 0, value))


@elementwise
@with_partials(
    lambda _, x, d: digamma_difference(x, d),
    lambda _, x, d: nan_unless(_is_valid(x, x + d), _digamma(x + d)),
)
def lgamma_difference(x: Array, d: Array) -> Array:
    """The log of the rising factorial, or Pochhammer symbol.

    >>> print(f"{lgamma_difference(1e8, 0.5):.5f}")
    9.21034

    Args:
        x, d: The point and the step. Both ``x`` and ``x + d`` must be positive.

    Returns:
        ``lgamma(x + d) - lgamma(x)``.
    """
    value = d * jnp.log1p(x) + log_rising_excess(x, x + d, d)
    limit = jnp.where(d == 0, 0, d * jnp.inf)
    return nan_unless(_is_valid(x, x + d), jnp.where(x + d == jnp.inf, limit, value))


def _bregman_slope(a: Array, b: Array) -> Array:
    """``(a - b) trigamma(a)``, as two factors that each level off for large ``a``."""
    return relative_difference(b, a) * (a * derivative(log_minus_digamma)(a) - 1)


@elementwise
@with_partials(
    lambda _, a, b: nan_unless(_is_valid(a, b), _bregman_slope(a, b)),
    lambda _, a, b: nan_unless(_is_valid(a, b), _digamma_gap(a, b)),
)
def lgamma_bregman(a: Array, b: Array) -> Array:
    """The Bregman divergence of log-gamma: the KL divergence from Gamma(a) to Gamma(b).

    Args:
        a, b: Positive shapes, of two gamma distributions with one rate.

    Returns:
        ``lgamma(b) - lgamma(a) - (b - a) digamma(a) >= 0``, relatively accurate for ``a ~ b``.
    """
    # The divergence is linear in the function, and each convex piece of lgamma adds its own:
    # x log x, -log(x) / 2 and the remainder at x + 1, and -log x from the step up.
    a1, b1, d = a + 1, b + 1, b - a
    step = log_quotient(b1, a1)
    value = (
        deviance(b1, a1, d, step)
        + deviance(a1, b1, -d, -step) / (2 * a1)
        + d * (d * derivative(_stirling.secant)(a1, b1))
        + deviance(a, b, -d, log_quotient(a, b)) / a
    )
    return nan_unless(_is_valid(a, b), jnp.where(jnp.isinf(d), jnp.inf, value))


@with_partials(lambda _, a, b: -trigamma(a), lambda _, a, b: trigamma(b))
def _digamma_gap(a: Array, b: Array) -> Array:
    """``digamma(b) - digamma(a)``."""
    return _digamma_difference(a, b, b - a)


@elementwise
@with_partials(
    lambda _, a, b: nan_unless(b >= 0, -digamma_difference(a, b)),
    lambda _, a, b: nan_unless(a >= 0, -digamma_difference(b, a)),
)
def log_beta(a: Array, b: Array) -> Array:
    """The log of the beta function, SciPy's ``betaln``.

    Args:
        a, b: At least 0, however large or unequal.

    Returns:
        ``lgamma(a) + lgamma(b) - lgamma(a + b)``.
    """
    small, large, n = jnp.minimum(a, b), jnp.maximum(a, b), a + b
    log_share = -jnp.log1p(small / large)  # log(large / n)
    powers = small * log_quotient(small, n) + (large - 1) * log_share - jnp.log(small)
    value = powers + factorial_remainder(a) + factorial_remainder(b) - factorial_remainder(n)
    limit = jnp.where(small == 0, jnp.where(n < jnp.inf, jnp.inf, jnp.nan), -jnp.inf)
    return nan_unless(small >= 0, jnp.where((small == 0) | (n == jnp.inf), limit, value))
