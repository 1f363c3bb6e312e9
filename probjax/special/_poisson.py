"""The Poisson and gamma density, split into terms that do not cancel.

The saddle-point form is from Loader (2000), "Fast and accurate computation of binomial
probabilities".
"""

import jax.numpy as jnp
from jax import Array

from probjax.special._derivatives import derivative, with_partials
from probjax.special._elementary import deviance, log_quotient, log_ratio, relative_difference
from probjax.special._elementwise import elementwise, nan_unless
from probjax.special._log_gamma import factorial_remainder, lgamma1p, log_minus_digamma


def _rate_score(k: Array, rate: Array) -> Array:
    """``k / rate - 1``, which is -1 at ``k = 0`` whatever the rate."""
    score = relative_difference(k, jnp.where((k == 0) & (rate == 0), 1, rate))
    return nan_unless((k >= 0) & (rate >= 0), score)


@elementwise
@with_partials(
    lambda _, k, rate: jnp.where((k == 0) & (rate >= 0), 0, log_ratio(k, rate)),
    lambda _, k, rate: -_rate_score(k, rate),
)
def poisson_deviance(k: Array, rate: Array) -> Array:
    """``k log(k / rate) + rate - k >= 0``, relatively accurate for ``k ~ rate``.

    It is the KL divergence from Poisson(k) to Poisson(rate). The derivative in ``k``, which
    diverges at ``k = 0``, is taken to be 0 there.
    """
    value = jnp.where(
        jnp.isinf(k - rate), jnp.inf, deviance(k, rate, k - rate, log_quotient(k, rate))
    )
    return nan_unless((k >= 0) & (rate >= 0), value)


def _count_score(_: Array, k: Array, rate: Array) -> Array:
    """``log(rate) - digamma(k + 1)``; like `xlogy`, it drops the logarithm at ``k = rate = 0``."""
    log = log_ratio(jnp.where((k == 0) & (rate == 0), 1, rate), jnp.where(k < 1, 1, k))
    correction = jnp.where(k < 1, derivative(lgamma1p)(k), 1 / k - log_minus_digamma(k))
    return nan_unless(k >= 0, log - correction)


@elementwise
@with_partials(_count_score, lambda _, k, rate: _rate_score(k, rate))
def log_poisson(k: Array, rate: Array) -> Array:
    """``k log(rate) - rate - lgamma(k + 1)`` for real ``k, rate >= 0``.

    >>> print(f"{log_poisson(3_001_000, 3e6):.5f}")
    -8.54281
    """
    return -poisson_deviance(k, rate) - factorial_remainder(k)
