"""Poisson and binomial densities, split into terms that do not cancel.

The forms are from Loader (2000), "Fast and accurate computation of binomial probabilities".
"""

import math

import jax.numpy as jnp
from jax import Array

from probjax.special._coefficients import LGAMMA1P, STIRLING
from probjax.special._elementary import (
    atanh_remainder,
    log_quotient,
    log_ratio,
    relative_difference,
)
from probjax.special._elementwise import (
    bits,
    elementwise,
    nan_unless,
    polynomial,
    slope,
    with_partials,
)

LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def lgamma1p(x: Array) -> Array:
    """``lgamma(1 + x)`` for ``0 <= x <= 1``, relatively accurate at both of its zeros."""
    return x * (x - 1) * polynomial(LGAMMA1P[bits(x)], 2 * x - 1)


def stirling_tail(n: Array) -> Array:
    """`stirling_error` for ``n >= 1``."""
    t = 1 / (n + 1)
    return t * polynomial(STIRLING[bits(n)], 4 * t - 1)


@elementwise
def stirling_error(n: Array) -> Array:
    """``lgamma(n + 1) - log(sqrt(2 pi n) (n / e)**n)`` for real ``n >= 0``; about ``1 / 12n``."""
    small = n < 1
    m = jnp.where(small, n, 1)
    direct = lgamma1p(m) - (m + 0.5) * jnp.log(m) + (m - LOG_SQRT_2PI)
    return jnp.where(small, direct, stirling_tail(jnp.where(small, 1, n)))


def _is_valid(k: Array, rate: Array) -> Array:
    return (k >= 0) & (rate >= 0)


def _rate_score(k: Array, rate: Array) -> Array:
    """``k / rate - 1``, which is -1 at ``k = 0`` whatever the rate."""
    safe_rate = jnp.where((k == 0) & (rate == 0), 1, rate)
    return nan_unless(_is_valid(k, rate), relative_difference(k, safe_rate))


def _deviance_count_slope(_: Array, k: Array, rate: Array) -> Array:
    # The slope at k = 0 is -inf; 0 keeps it out of gradients that pass through a zero count.
    zero = (k == 0) & (rate >= 0)
    return log_ratio(jnp.where(zero, 1, k), jnp.where(zero, 1, rate))


def deviance(k: Array, rate: Array, excess: Array, log_k_over_rate: Array) -> Array:
    """`poisson_deviance`, for callers who know ``excess = k - rate`` and the log more precisely."""
    r = excess / (k + rate)
    near = r * (excess + 2 * r * r * k * atanh_remainder(r))
    return jnp.where(jnp.abs(r) <= 1 / 3, near, k * log_k_over_rate - excess)


@elementwise
@with_partials(_deviance_count_slope, lambda _, k, rate: -_rate_score(k, rate))
def poisson_deviance(k: Array, rate: Array) -> Array:
    """``k log(k / rate) + rate - k >= 0``, relatively accurate for ``k ~ rate``.

    It is the KL divergence from Poisson(k) to Poisson(rate). The derivative in ``k``, which
    diverges at ``k = 0``, is taken to be 0 there.
    """
    value = jnp.where(k == 0, rate, deviance(k, rate, k - rate, log_quotient(k, rate)))
    return nan_unless(_is_valid(k, rate), jnp.where(jnp.isinf(k - rate), jnp.inf, value))


def _log_poisson_count_slope(_: Array, k: Array, rate: Array) -> Array:
    """``log(rate) - digamma(k + 1)``; like `xlogy`, it drops the logarithm at ``k = rate = 0``."""
    small = k < 1
    low, high = jnp.where(small, k, 1), jnp.where(small, 1, k)
    correction = jnp.where(small, slope(lgamma1p, low), slope(stirling_tail, high) + 0.5 / high)
    safe_rate = jnp.where((k == 0) & (rate == 0), 1, rate)
    return nan_unless(k >= 0, log_ratio(safe_rate, high) - correction)


@elementwise
@with_partials(_log_poisson_count_slope, lambda _, k, rate: _rate_score(k, rate))
def log_poisson(k: Array, rate: Array) -> Array:
    """``k log(rate) - rate - lgamma(k + 1)`` for real ``k, rate >= 0``.

    >>> print(f"{log_poisson(3_001_000, 3e6):.5f}")
    -8.54281
    """
    log_k, log_rate = jnp.log(k), jnp.log(rate)
    direct = jnp.where(k == 0, 0, k * log_rate) - rate - lgamma1p(k)
    spread = deviance(k, rate, k - rate, log_quotient(k, rate))
    saddle = -spread - (log_k / 2 + LOG_SQRT_2PI + stirling_tail(k))
    value = jnp.where(jnp.isinf(k - rate), -jnp.inf, jnp.where(k < 1, direct, saddle))
    return nan_unless(_is_valid(k, rate), value)
