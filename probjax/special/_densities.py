"""The binomial, beta and Poisson log-densities, split into terms that do not cancel.

The saddle-point form is from Loader (2000), "Fast and accurate computation of binomial
probabilities". Here Stirling's formula is applied at each count plus 1, so that small counts need
no branch of their own. A body under `jit` is traced once, however many derivatives call it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from probjax.special._derivatives import derivative, with_partials, zero_partial
from probjax.special._elementary import (
    log_ratio,
    logistic_density,
    logits_to_probs,
    quotient,
    relative_difference,
)
from probjax.special._elementwise import elementwise, nan_unless
from probjax.special._log_gamma import (
    LOG_SQRT_2PI,
    digamma_difference,
    digamma_excess,
    lgamma1p,
    log_minus_digamma,
    stirling,
    trigamma,
)
from probjax.special._log_series import Scaled, log_over, log_power
from probjax.special._proportion import Proportion

_Constructor = Callable[[Array, Array, Array], Proportion]


def _log_powers(p: Proportion, drop: int, x: Scaled, y: Scaled) -> Array:
    """``(a - drop) log(x / x0) + (b - drop) log(y / y0)``, for the ``x`` and ``y`` of `p`.

    ``x0 = 1 - y0 = (a + 1) / (a + b + 2)`` is where `_log_binomial_peak` is taken.
    """
    n, excess = p.a + p.b + 2, p.excess + (p.y - p.x)
    successes = log_power(p.a - drop, 1 + drop, x.times(n), excess)
    return successes + log_power(p.b - drop, 1 + drop, y.times(n), -excess)


@jax.jit
def _log_binomial_peak(a: Array, b: Array) -> Array:
    """`log_binomial` at ``(a + 1) / (a + b + 2)``, by Stirling's formula."""
    a1, b1, n = a + 1, b + 1, a + b + 2
    variance = a1 * (b1 / n) * ((n - 1) / n) ** 2
    return stirling(n) - stirling(a1) - stirling(b1) - jnp.log(variance) / 2 - LOG_SQRT_2PI


def _log_harmonic(a: Array, b: Array) -> Array:
    """``log(a b / (a + b))``."""
    small, large = jnp.minimum(a, b), jnp.maximum(a, b)
    return jnp.log(small / (1 + small / large))


def _log_binomial(p: Proportion) -> Array:
    value = _log_binomial_peak(p.a, p.b) + _log_powers(p, 0, p.scaled_x, p.scaled_y)
    return jnp.where(jnp.isinf(p.a - p.b) & ~jnp.isnan(p.x), -jnp.inf, value)


def log_mass(p: Proportion) -> Array:
    """`_log_binomial`, relatively accurate too where one outcome is nearly certain."""
    n = p.a + p.b
    all_alike = jnp.where(n == 0, 0, n * jnp.where(p.a == 0, p.log_y, p.log_x))
    return nan_unless(p.is_valid, jnp.where((p.a == 0) | (p.b == 0), all_alike, _log_binomial(p)))


def log_kernel(p: Proportion) -> Array:
    """``log(x**a y**b / B(a, b))``."""
    return _log_binomial(p) + _log_harmonic(p.a, p.b)


@with_partials(
    lambda _, a, b, *rest: derivative(digamma_difference)(a, b),
    lambda _, a, b, *rest: trigamma(a + b),
    lambda score, *_: jnp.ones_like(score),
    zero_partial,
)
def _log_plus_digammas(a: Array, b: Array, log_x: Array, centred_log: Array) -> Array:
    """``log_x + digamma(a + b) - digamma(a)``, given ``log(x (a + b + 1) / (a + 1))`` precisely."""
    return centred_log + digamma_excess(a, a + b, b)


def _shape_score(p: Proportion, x: Scaled) -> Array:
    """``log(x) + digamma(a + b) - digamma(a)``, whose large logarithms cancel near the mean."""
    centred_log = log_over(x.times(p.a + p.b + 1), p.a + 1, p.excess + p.y)
    return nan_unless(p.is_valid, _log_plus_digammas(p.a, p.b, p.log_x, centred_log))


def _count_score(p: Proportion) -> Array:
    """``log(x) + digamma(a + b + 1) - digamma(a + 1)``; like `xlogy`, 0 at ``a = x = 0``."""
    score = _shape_score(p._replace(a=p.a + 1, excess=p.excess + p.y), p.scaled_x)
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
@jax.jit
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
    return log_mass(Proportion.from_probs(successes, failures, probs))


@elementwise
@with_partials(
    *_shape_partials(_count_score, Proportion.from_logits), lambda _, *args: _logits_score(*args)
)
@jax.jit
def log_binomial_logit(successes: Array, failures: Array, logits: Array) -> Array:
    """The binomial log-probability from logits, in the saddle-point form of Loader (2000).

    Args:
        successes, failures, logits: Real counts of at least 0, and the log-odds of a success.

    Returns:
        `log_binomial` at ``probs = logits_to_probs(logits)``, even if that rounds to 0 or 1.
    """
    return log_mass(Proportion.from_logits(successes, failures, logits))


@elementwise
@with_partials(
    *_shape_partials(lambda p: _shape_score(p, p.scaled_x), Proportion.from_logits),
    lambda _, *args: _logits_score(*args),
)
@jax.jit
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
    return jnp.where((p.a == 1) & (p.x == 0), 0, _shape_score(p, Scaled.of(p.x)))


@elementwise
@with_partials(
    *_shape_partials(_density_shape_score, Proportion.from_probs),
    lambda _, a, b, x: nan_unless((a > 0) & (b > 0), _probs_score(a - 1, b - 1, x)),
)
@jax.jit
def log_beta_density(a: Array, b: Array, x: Array) -> Array:
    """The log-density of Beta(a, b), in the saddle-point form of Loader (2000).

    Args:
        a, b, x: Positive shapes, and a point from 0 to 1.

    Returns:
        ``log(x**(a - 1) (1 - x)**(b - 1) / B(a, b))``, or its limit at either end.
    """
    p, n = Proportion.from_probs(a, b, x), a + b + 2
    peak = _log_binomial_peak(a, b) + _log_harmonic(a, b) + jnp.log(n / (a + 1) * (n / (b + 1)))
    value = peak + _log_powers(p, 1, Scaled.of(p.x), Scaled.of(p.y))
    return nan_unless((a > 0) & (b > 0) & p.is_valid, jnp.where(jnp.isinf(a - b), -jnp.inf, value))


def _beta_binomial_count_score(a: Array, b: Array, k: Array, f: Array) -> Array:
    return digamma_difference(k + 1, f) - digamma_difference(a + k, b + f)


def _beta_binomial_shape_score(a: Array, b: Array, k: Array, f: Array) -> Array:
    return digamma_difference(a, k) - digamma_difference(a + b, k + f)


@elementwise
@with_partials(
    lambda _, a, b, k, f: _beta_binomial_shape_score(a, b, k, f),
    lambda _, a, b, k, f: _beta_binomial_shape_score(b, a, f, k),
    lambda _, a, b, k, f: _beta_binomial_count_score(a, b, k, f),
    lambda _, a, b, k, f: _beta_binomial_count_score(b, a, f, k),
)
@jax.jit
def log_beta_binomial(a: Array, b: Array, successes: Array, failures: Array) -> Array:
    """Likelihood times prior over posterior, at the probability at which nothing cancels."""
    k, f = successes, failures
    c, d = a + k, b + f
    n = c + d + 2
    x, y = (c + 1) / n, (d + 1) / n  # The posterior's `_log_powers` are 0 there.
    excess = (a + 1) * (f / n) - (b + 1) * (k / n) + (x - y)
    prior = Proportion(a, b, x, y, jnp.log(x), jnp.log(y), excess)
    likelihood = prior._replace(a=k, b=f, excess=(x - y) - excess)
    powers = sum(_log_powers(p, 0, Scaled.of(x), Scaled.of(y)) for p in (prior, likelihood))
    peaks = _log_binomial_peak(k, f) + (_log_binomial_peak(a, b) - _log_binomial_peak(c, d))
    value = powers + peaks + (_log_harmonic(a, b) - _log_harmonic(c, d))
    return jnp.where(k + f == 0, 0, value)


def poisson_rate_score(k: Array, rate: Array) -> Array:
    """``k / rate - 1``, which is -1 at ``k = 0`` whatever the rate."""
    score = relative_difference(k, jnp.where((k == 0) & (rate == 0), 1, rate))
    return nan_unless((k >= 0) & (rate >= 0), score)


@elementwise
@with_partials(
    lambda _, k, rate: jnp.where((k == 0) & (rate >= 0), 0, log_ratio(k, rate)),
    lambda _, k, rate: -poisson_rate_score(k, rate),
)
@jax.jit
def poisson_deviance(k: Array, rate: Array) -> Array:
    """Half the Poisson unit deviance: the KL divergence from Poisson(k) to Poisson(rate).

    Args:
        k, rate: At least 0. The derivative in ``k``, which diverges at 0, is taken to be 0 there.

    Returns:
        ``k log(k / rate) + rate - k >= 0``, relatively accurate for ``k ~ rate``.
    """
    value = -log_power(k, 0, Scaled.of(rate), k - rate)
    value = jnp.where(k == 0, rate - k, jnp.where(jnp.isinf(k - rate), jnp.inf, value))
    return nan_unless((k >= 0) & (rate >= 0), value)


def _poisson_count_score(_: Array, k: Array, rate: Array) -> Array:
    """``log(rate) - digamma(k + 1)``; like `xlogy`, it drops the logarithm at ``k = rate = 0``."""
    log = log_ratio(jnp.where((k == 0) & (rate == 0), 1, rate), jnp.where(k < 1, 1, k))
    correction = jnp.where(k < 1, derivative(lgamma1p)(k), 1 / k - log_minus_digamma(k))
    return nan_unless(k >= 0, log - correction)


@elementwise
@with_partials(_poisson_count_score, lambda _, k, rate: poisson_rate_score(k, rate))
@jax.jit
def log_poisson(k: Array, rate: Array) -> Array:
    """The Poisson log-probability, in the saddle-point form of Loader (2000).

    >>> print(f"{log_poisson(3_001_000, 3e6):.5f}")
    -8.54281

    Args:
        k, rate: At least 0. The count need not be whole.

    Returns:
        ``k log(rate) - rate - lgamma(k + 1)``.
    """
    k1 = k + 1
    peak = -jnp.log(k1) / 2 - LOG_SQRT_2PI - stirling(k1)
    value = peak + log_power(k, 1, Scaled.of(rate), (k - rate) + 1)
    value = jnp.where(k == 0, k - rate, jnp.where(jnp.isinf(k - rate), -jnp.inf, value))
    return nan_unless((k >= 0) & (rate >= 0), value)
