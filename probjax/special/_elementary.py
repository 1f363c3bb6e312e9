"""Combinations of logarithms and exponentials that cancel or overflow when written out."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax.special._derivatives import with_partials
from probjax.special._elementwise import elementwise, float_bits, nan_unless
from probjax.special._log_series import log_ratio_parts
from probjax.special._polynomials import polynomial


@with_partials(lambda _, x: jnp.exp(x))
def expm1(x: Array) -> Array:
    """``exp(x) - 1``. JAX differentiates its own as ``expm1(x) + 1``, which is 0 below -17."""
    return jnp.expm1(x)


@with_partials(lambda _, a, b: 1 / b, lambda ratio, a, b: -ratio / b)
def quotient(a: Array, b: Array) -> Array:
    """``a / b``. JAX's own slope has the factor ``b**-2``, which overflows below 1e-19."""
    return a / b


@with_partials(lambda _, a, b: 1 / b, lambda _, a, b: -(a / b) / b)
def relative_difference(a: Array, b: Array) -> Array:
    """``a / b - 1``, with a value that survives ``a ~ b`` and a slope that survives ``a << b``."""
    return jnp.where(jnp.isinf(b), a / b - 1, (a - b) / b)


def atanh_remainder(r: Array) -> Array:
    """``(atanh(r) - r) / r**3`` for ``|r| <= 1/3``."""
    terms = {32: 7, 64: 16}[float_bits(r)]
    return polynomial([1 / (2 * n + 3) for n in range(terms)], r * r)


def _log1pmx_slope(_: Array, x: Array) -> Array:
    return nan_unless(x >= -1, jnp.where(x > 1, 1 / (1 + x) - 1, -x / (1 + x)))


@elementwise
@with_partials(_log1pmx_slope)
def log1pmx(x: Array) -> Array:
    """``log(1 + x) - x``, without cancellation.

    >>> print(f"{log1pmx(1e-6):.5e}")
    -5.00000e-13

    Args:
        x: At least -1.

    Returns:
        At most 0, and relatively accurate near ``x = 0``.
    """
    # log(1 + x) = 2 atanh(r), and the leading term 2 r differs from x by exactly r x.
    r = x / (2 + x)
    near = r * (2 * r * r * atanh_remainder(r) - x)
    far = jnp.where(x == jnp.inf, -x, jnp.log(1 + x) - x)
    return jnp.where(jnp.abs(r) <= 1 / 3, near, far)


def expm1mx_series(x: Array) -> Array:
    """`expm1mx` for ``|x| <= 1``."""
    terms = {32: 10, 64: 18}[float_bits(x)]
    return x * x * polynomial([1 / math.factorial(n + 2) for n in range(terms)], x)


@elementwise
@with_partials(lambda _, x: expm1(x))
def expm1mx(x: Array) -> Array:
    """``exp(x) - 1 - x``, without cancellation.

    Args:
        x: Any real number.

    Returns:
        At least 0, and relatively accurate near ``x = 0``.
    """
    far = jnp.where(x == jnp.inf, x, jnp.exp(x) - (1 + x))
    return jnp.where(jnp.abs(x) <= 1, expm1mx_series(x), far)


@elementwise
@with_partials(lambda _, x: nan_unless(x <= 0, -jnp.exp(x) / jnp.abs(expm1(x))))
def log1mexp(x: Array) -> Array:
    """The log of a probability's complement, from its log (Maechler 2012).

    Args:
        x: At most 0. The sign differs from ``jax.nn.log1mexp``, which takes ``-x``.

    Returns:
        ``log(1 - exp(x))``, which is ``-inf`` at 0.
    """
    # The split at -log 2 is from the paper, "Accurately computing log(1 - exp(-|a|))".
    return jnp.where(x > -math.log(2), jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(x)))


@with_partials(lambda _, a, b: 1 / a, lambda _, a, b: -1 / b)
def log_quotient(a: Array, b: Array) -> Array:
    """``log(a / b)`` to a few ulp of ``max(1, |result|)``, also where ``a / b`` is out of range."""
    ratio = a / b
    in_range = (ratio >= jnp.finfo(a.dtype).tiny) & (ratio < jnp.inf)
    return jnp.log(jnp.where(in_range, ratio, a)) - jnp.where(in_range, 0, jnp.log(b))


def refine_log_ratio(rough: Array, difference: Array, total: Array) -> Array:
    """Makes ``rough = log(a / b)`` relatively accurate near 0, from ``a - b`` and ``a + b``."""
    r = difference / total
    near = 2 * r * (1 + r * r * atanh_remainder(r))
    return jnp.where((jnp.abs(r) <= 1 / 3) & (total < jnp.inf), near, rough)


@elementwise
@with_partials(
    lambda _, a, b: nan_unless((a >= 0) & (b >= 0), 1 / a),
    lambda _, a, b: nan_unless((a >= 0) & (b >= 0), -1 / b),
)
def log_ratio(a: Array, b: Array) -> Array:
    """The log of a ratio, ``log(a / b)``.

    Args:
        a, b: At least 0.

    Returns:
        Relatively accurate for ``a ~ b``, and finite even if ``a / b`` would overflow.
    """
    _, r, rest = log_ratio_parts(a, b)
    smaller, larger = jnp.minimum(a, b), jnp.maximum(a, b)
    limit = jnp.where(smaller >= 0, jnp.sign(a - b), jnp.nan) * jnp.inf
    return jnp.where((smaller > 0) & (larger < jnp.inf), 2 * r + rest, limit)


@elementwise
def xlogy(x: Array, y: Array) -> Array:
    """``x log(y)``, with the convention that ``0 log(0)`` is 0.

    Args:
        x, y: Any real number, and one of at least 0.

    Returns:
        0 at ``x = 0``. If ``y`` is 0 or infinite there, both derivatives are taken to be 0 too.
    """
    return x * jnp.log(jnp.where((x == 0) & ((y == 0) | (y == jnp.inf)), 1, y))


@elementwise
@with_partials(lambda _, p: nan_unless((p >= 0) & (p <= 1), 1 / (p * (1 - p))))
def probs_to_logits(probs: Array) -> Array:
    """The logit function, or log-odds.

    Args:
        probs: From 0 to 1.

    Returns:
        ``log(probs / (1 - probs))``, relatively accurate near one half too.
    """
    return refine_log_ratio(jnp.log(probs / (1 - probs)), 2 * probs - 1, jnp.ones_like(probs))


@with_partials(lambda density, logits: -density * jnp.tanh(logits / 2))
def logistic_density(logits: Array) -> Array:
    """``p (1 - p)``, with the complement computed afresh rather than by subtraction."""
    return jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits)


@elementwise
@with_partials(lambda _, logits: logistic_density(logits))
def logits_to_probs(logits: Array) -> Array:
    """The logistic sigmoid, or expit.

    >>> print(f"{jax.grad(logits_to_probs)(22.0):.3e}")
    2.789e-10

    Args:
        logits: Any real number, or an infinite one.

    Returns:
        ``1 / (1 + exp(-logits))``, with a gradient that stays accurate once the value rounds to 1.
    """
    return jax.nn.sigmoid(logits)


def deviance(k: Array, mean: Array, excess: Array, log_k_over_mean: Array) -> Array:
    """``k log(k / mean) - excess``, where the caller supplies ``excess = k - mean`` precisely."""
    r = excess / (k + mean)  # As in `log1pmx`.
    near = r * (excess + 2 * r * r * k * atanh_remainder(r))
    far = jnp.where(k == 0, mean, k * log_k_over_mean - excess)
    return jnp.where(jnp.abs(r) <= 1 / 3, near, far)


def log1p_over(z: Array, c: Array) -> Array:
    """``log(1 + c z) / c``, smooth through ``c = 0``. Finite where ``c z`` rounds to -1."""
    eps = jnp.finfo(z.dtype).eps
    near = jnp.abs(c * z) < eps**0.25
    w, far = jnp.where(near, c * z, 0), jnp.maximum(jnp.where(near, 1, c * z), eps / 2 - 1)
    series = z * (1 - w * (1 / 2 - w * (1 / 3 - w / 4)))
    return jnp.where(near, series, quotient(jnp.log1p(far), jnp.where(near, 1, c)))


def expm1_over(t: Array, c: Array) -> Array:
    """``(exp(c t) - 1) / c``, the inverse of ``log1p_over``."""
    near = jnp.abs(c * t) < jnp.finfo(t.dtype).eps ** 0.25
    w = jnp.where(near, c * t, 0)
    series = t * (1 + w * (1 / 2 + w * (1 / 6 + w / 24)))
    return jnp.where(near, series, quotient(jnp.expm1(c * t), jnp.where(near, 1, c)))
