"""The binomial, beta and Poisson log-densities, split into terms that do not cancel.

The saddle-point form is from Loader (2000), "Fast and accurate computation of binomial
probabilities".
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from probjax.special._derivatives import derivative, with_partials, zero_partial
from probjax.special._elementary import (
    deviance,
    log_quotient,
    log_ratio,
    logistic_density,
    logits_to_probs,
    quotient,
    refine_log_ratio,
    relative_difference,
)
from probjax.special._elementwise import elementwise, nan_unless
from probjax.special._log_gamma import (
    digamma_difference,
    digamma_excess,
    factorial_remainder,
    lgamma1p,
    log_minus_digamma,
    trigamma,
)
from probjax.special._proportion import Proportion, log_scaled

_Constructor = Callable[[Array, Array, Array], Proportion]


def _log_binomial(p: Proportion) -> Array:
    a, b, n = p.a, p.b, p.a + p.b
    value = (
        (factorial_remainder(n) - factorial_remainder(a) - factorial_remainder(b))
        - deviance(a, n * p.x, p.excess, -log_scaled(n, p.x, p.log_x, a))
        - deviance(b, n * p.y, -p.excess, -log_scaled(n, p.y, p.log_y, b))
    )
    return jnp.where(jnp.isinf(a - b) & ~jnp.isnan(p.x), -jnp.inf, value)


def log_kernel(p: Proportion) -> Array:
    """``log(x**a y**b / B(a, b))``."""
    small, large = jnp.minimum(p.a, p.b), jnp.maximum(p.a, p.b)
    return _log_binomial(p) + jnp.log(small / (1 + small / large))  # log(a b / (a + b))


@with_partials(
    lambda _, a, b, *rest: derivative(digamma_difference)(a, b),
    lambda _, a, b, *rest: trigamma(a + b),
    lambda score, *_: jnp.ones_like(score),
    zero_partial,
)
def _log_plus_digammas(a: Array, b: Array, log_x: Array, centred_log: Array) -> Array:
    """``log_x + digamma(a + b) - digamma(a)``, given ``log(x (a + b + 1) / (a + 1))`` precisely."""
    return centred_log + digamma_excess(a, a + b, b)


def _shape_score(p: Proportion) -> Array:
    """``log(x) + digamma(a + b) - digamma(a)``, whose large logarithms cancel near the mean."""
    a1, n1 = p.a + 1, p.a + p.b + 1
    rough = log_scaled(n1, p.x, p.log_x, a1)
    centred_log = refine_log_ratio(rough, -p.excess - p.y, a1 + n1 * p.x)
    return nan_unless(p.is_valid, _log_plus_digammas(p.a, p.b, p.log_x, centred_log))


def _count_score(p: Proportion) -> Array:
    """``log(x) + digamma(a + b + 1) - digamma(a + 1)``; like `xlogy`, 0 at ``a = x = 0``."""
    score = _shape_score(p._replace(a=p.a + 1, excess=p.excess + p.y))
    return nan_unless(p.a >= 0, jnp.where((p.a == 0) & (p.log_x == -jnp.inf), 0, score))


def _shape_partials(
    score: Callable[[Proportion], Array], proportion: _Constructor
) -> tuple[Callable[..., Array], ...]:
    return (
        lambda _, *args: score(proportion(*args)),
        lambda _, *args: score(proportion(*args).mirrored()),
    )


def _probs_score(a: Array, b: Array, x: Array) -> Array:
    """The slope of ``a log(x) + b log(1 - x)``, in which a zero power contributes nothing."""
    below, above = jnp.where((a == 0) & (x == 0), 1, x), jnp.where((b == 0) & (x == 1), 1, 1 - x)
    return nan_unless((x >= 0) & (x <= 1), quotient(a, below) - quotient(b, above))


@with_partials(
    lambda _, a, b, logits: logits_to_probs(-logits),
    lambda _, a, b, logits: -logits_to_probs(logits),
    lambda _, a, b, logits: -(a + b) * logistic_density(logits),
)
def _logits_score(a: Array, b: Array, logits: Array) -> Array:
    """The slope of ``a log(x) + b log(1 - x)`` in the logit of ``x``."""
    p = Proportion.from_logits(a, b, logits)
    return nan_unless(p.is_valid, p.excess)


@elementwise
@with_partials(
    *_shape_partials(_count_score, Proportion.from_probs),
    lambda _, a, b, x: nan_unless((a >= 0) & (b >= 0), _probs_score(a, b, x)),
)
def log_binomial(successes: Array, failures: Array, probs: Array) -> Array:
    """The binomial log-probability, in the saddle-point form of Loader (2000).

    >>> print(f"{log_binomial(5e6, 5e6, 0.5):.5f}")
    -8.28484

    Args:
        successes, failures: Real counts ``s, f >= 0``, since a small one may be lost in their sum.
        probs: From 0 to 1.

    Returns:
        ``log(C(s + f, s) probs**s (1 - probs)**f)``.
    """
    p = Proportion.from_probs(successes, failures, probs)
    return nan_unless(p.is_valid, _log_binomial(p))


@elementwise
@with_partials(
    *_shape_partials(_count_score, Proportion.from_logits), lambda _, *args: _logits_score(*args)
)
def log_binomial_logit(successes: Array, failures: Array, logits: Array) -> Array:
    """The binomial log-probability from logits, in the saddle-point form of Loader (2000).

    Args:
        successes, failures, logits: Real counts of at least 0, and the log-odds of a success.

    Returns:
        `log_binomial` at ``probs = logits_to_probs(logits)``, even if that rounds to 0 or 1.
    """
    p = Proportion.from_logits(successes, failures, logits)
    return nan_unless(p.is_valid, _log_binomial(p))


@elementwise
@with_partials(
    *_shape_partials(_shape_score, Proportion.from_logits), lambda _, *args: _logits_score(*args)
)
def log_beta_kernel(a: Array, b: Array, logit: Array) -> Array:
    """The log-density of the logit of a Beta(a, b) variable.

    Args:
        a, b, logit: Positive shapes, and any real number.

    Returns:
        ``log(x**a (1 - x)**b / B(a, b))`` at ``x = logits_to_probs(logit)``.
    """
    return nan_unless((a > 0) & (b > 0), log_kernel(Proportion.from_logits(a, b, logit)))


def _density_shape_score(p: Proportion) -> Array:
    """Like `xlogy`, it is 0 where the density has the factor ``0**0``."""
    return jnp.where((p.a == 1) & (p.x == 0), 0, _shape_score(p))


@elementwise
@with_partials(
    *_shape_partials(_density_shape_score, Proportion.from_probs),
    lambda _, a, b, x: nan_unless((a > 0) & (b > 0), _probs_score(a - 1, b - 1, x)),
)
def log_beta_density(a: Array, b: Array, x: Array) -> Array:
    """The log-density of Beta(a, b), in the saddle-point form of Loader (2000).

    Args:
        a, b, x: Positive shapes, and a point from 0 to 1.

    Returns:
        ``log(x**(a - 1) (1 - x)**(b - 1) / B(a, b))``, or its limit at either end.
    """
    p = Proportion.from_probs(a, b, x)
    near, far = jnp.where(x == 0, a, b), jnp.where(x == 0, b, a)
    at_end = jnp.where(near == 1, jnp.log(far), (1 - near) * jnp.inf)
    value = jnp.where((x == 0) | (x == 1), at_end, log_kernel(p) - p.log_x - p.log_y)
    return nan_unless((a > 0) & (b > 0), value)


def _poisson_rate_score(k: Array, rate: Array) -> Array:
    """``k / rate - 1``, which is -1 at ``k = 0`` whatever the rate."""
    score = relative_difference(k, jnp.where((k == 0) & (rate == 0), 1, rate))
    return nan_unless((k >= 0) & (rate >= 0), score)


@elementwise
@with_partials(
    lambda _, k, rate: jnp.where((k == 0) & (rate >= 0), 0, log_ratio(k, rate)),
    lambda _, k, rate: -_poisson_rate_score(k, rate),
)
def poisson_deviance(k: Array, rate: Array) -> Array:
    """Half the Poisson unit deviance: the KL divergence from Poisson(k) to Poisson(rate).

    Args:
        k, rate: At least 0. The derivative in ``k``, which diverges at 0, is taken to be 0 there.

    Returns:
        ``k log(k / rate) + rate - k >= 0``, relatively accurate for ``k ~ rate``.
    """
    value = jnp.where(
        jnp.isinf(k - rate), jnp.inf, deviance(k, rate, k - rate, log_quotient(k, rate))
    )
    return nan_unless((k >= 0) & (rate >= 0), value)


def _poisson_count_score(_: Array, k: Array, rate: Array) -> Array:
    """``log(rate) - digamma(k + 1)``; like `xlogy`, it drops the logarithm at ``k = rate = 0``."""
    log = log_ratio(jnp.where((k == 0) & (rate == 0), 1, rate), jnp.where(k < 1, 1, k))
    correction = jnp.where(k < 1, derivative(lgamma1p)(k), 1 / k - log_minus_digamma(k))
    return nan_unless(k >= 0, log - correction)


@elementwise
@with_partials(_poisson_count_score, lambda _, k, rate: _poisson_rate_score(k, rate))
def log_poisson(k: Array, rate: Array) -> Array:
    """The Poisson log-probability, in the saddle-point form of Loader (2000).

    >>> print(f"{log_poisson(3_001_000, 3e6):.5f}")
    -8.54281

    Args:
        k, rate: At least 0. The count need not be whole.

    Returns:
        ``k log(rate) - rate - lgamma(k + 1)``.
    """
    return -poisson_deviance(k, rate) - factorial_remainder(k)
