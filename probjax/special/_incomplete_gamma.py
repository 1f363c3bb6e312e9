"""The regularised incomplete gamma functions, their logarithms and their inverses.

`_tails` describes the method. The kernel is ``x**a exp(-x) / gamma(a)``.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from probjax.special import _tails
from probjax.special._derivatives import forward_mode, with_partials
from probjax.special._elementary import deviance, expm1mx, log_quotient
from probjax.special._elementwise import elementwise, float_bits, nan_unless
from probjax.special._log_gamma import factorial_remainder, lgamma1p
from probjax.special._tails import Tail


def _log_kernel(a: Array, x: Array, log_x_over_a: Array, excess: Array) -> Array:
    return jnp.log(a) - factorial_remainder(a) - deviance(a, x, excess, -log_x_over_a)


def _fraction_rate(a: Array, x: Array, excess: Array, upper: Array) -> Array:
    """The limits of the beta function's fraction as either shape grows; above, it is Legendre's."""

    def terms(m: Array) -> tuple[Array, Array]:
        left, right = 1 / (a + (2 * m - 1)), 1 / (a + (2 * m + 1))
        numerator = m * (a + (m - 1)) * left * x * (x * left)
        denominator = m + m * x * left + (a + m) * right * (excess + (2 * m + 1))
        return (
            jnp.where(upper, m * (a - m), numerator),
            jnp.where(upper, (2 * m + 1) - excess, denominator),
        )

    first = jnp.where(upper, 1 - excess, a / (a + 1) * (1 + excess))
    return _tails.continued_fraction(first, terms)


@jax.jit
def _tail(a: Array, x: Array, log_x: Array, log_x_over_a: Array, excess: Array) -> Tail:
    """`x` comes in every form that the regimes need precisely; ``excess = a - x``."""
    large = a >= _tails.LARGE_SHAPE[float_bits(a)]
    upper = _tails.is_upper(excess, jnp.where(large, 0, -1))
    log_kernel = _log_kernel(a, x, log_x_over_a, excess)

    sigma, distance = jnp.sqrt(a), jnp.where(upper, -excess, excess)
    z = distance * jnp.sqrt(_tails.deviance_curvature(a, excess))
    central = sigma / _tails.uniform_expansion(z, jnp.where(upper, 1, -1) / sigma, 0.0)
    is_central = large & (distance <= _tails.CENTRAL_WIDTH * sigma)
    rate = jnp.where(is_central, central, _fraction_rate(a, x, excess, upper))

    # Every term is proportional to a, so the complement keeps its digits however small a is.
    series = _tails.power_series(a, lambda n: -x / n)
    log_series = a * log_x - lgamma1p(a) + jnp.log1p(series)
    is_series = (a < 1) & ~upper

    return Tail(
        upper,
        jnp.where(is_series, log_series, log_kernel - jnp.log(rate)),
        log_kernel,
        jnp.where(is_series, a * jnp.exp(-x) / (1 + series), rate),
    ).with_limits(
        none_below=(log_x == -jnp.inf) | (a == jnp.inf),
        none_above=(x == jnp.inf) | (a == 0),
        valid=(a >= 0) & (x >= 0),
    )


def _tail_at(a: Array, x: Array) -> Tail:
    return _tail(a, x, jnp.log(x), log_quotient(x, a), a - x)


def tail_with_logarithm(a: Array, x: Array, log_x: Array) -> Tail:
    """For an ``x`` that may have underflowed."""
    tiny = x < jnp.finfo(x.dtype).tiny
    log_x_over_a = jnp.where(tiny, log_x - jnp.log(a), log_quotient(x, a))
    return _tail(*jnp.broadcast_arrays(a, x, log_x, log_x_over_a, a - x))


def _log_density(a: Array, x: Array) -> Array:
    inside = _log_kernel(a, x, log_quotient(x, a), a - x) - jnp.log(x)
    at_zero = jnp.where(a == 1, 0, (1 - a) * jnp.inf)
    value = jnp.where(x == 0, at_zero, jnp.where(jnp.isinf(a - x), -jnp.inf, inside))
    return nan_unless((a >= 0) & (x >= 0), value)


def _log_slope(upper: bool, log_mass: Array, a: Array, x: Array) -> Array:
    # In a far tail the density and the mass have huge logarithms, but their ratio is at hand.
    tail = _tail_at(a, x)
    limit = jnp.where(x == jnp.inf, 1, jnp.inf)
    direct = jnp.where(log_mass == -jnp.inf, limit, tail.rate / x)
    size = jnp.where(tail.upper == upper, direct, jnp.exp(_log_density(a, x) - log_mass))
    return nan_unless((a >= 0) & (x >= 0), -size if upper else size)


@elementwise
@with_partials(None, lambda _, a, x: jnp.exp(_log_density(a, x)))
def gammainc(a: Array, x: Array) -> Array:
    """The regularised lower incomplete gamma function (Temme 1979).

    >>> print(f"{gammainc(1e8, 1.0001e8):.5f}")
    0.84134

    Args:
        a, x: The shape and the point, both at least 0.

    Returns:
        ``P(a, x)``, the probability that a Gamma(a) variable is at most ``x``.
    """
    return jnp.exp(_tail_at(a, x).log_side(upper=False))


@elementwise
@with_partials(None, lambda _, a, x: -jnp.exp(_log_density(a, x)))
def gammaincc(a: Array, x: Array) -> Array:
    """The regularised upper incomplete gamma function (Temme 1979).

    Args:
        a, x: The shape and the point, both at least 0.

    Returns:
        ``Q(a, x) = 1 - P(a, x)``, relatively accurate when it is small.
    """
    return jnp.exp(_tail_at(a, x).log_side(upper=True))


@elementwise
@with_partials(None, functools.partial(_log_slope, False))
def log_gammainc(a: Array, x: Array) -> Array:
    """The log of the regularised lower incomplete gamma function.

    Args:
        a, x: The shape and the point, both at least 0.

    Returns:
        ``log P(a, x)``, relatively accurate from far below underflow to next to 0.
    """
    return _tail_at(a, x).log_side(upper=False)


@elementwise
@with_partials(None, functools.partial(_log_slope, True))
def log_gammaincc(a: Array, x: Array) -> Array:
    """The log of the regularised upper incomplete gamma function.

    Args:
        a, x: The shape and the point, both at least 0.

    Returns:
        ``log Q(a, x)``, relatively accurate from far below underflow to next to 0.
    """
    return _tail_at(a, x).log_side(upper=True)


# The inverses solve for t = log(x / a), which resolves a narrow peak and outlasts underflow of x.


@forward_mode
def _from_t(a: Array, t: Array) -> Array:
    return jnp.where(jnp.isinf(t), jnp.where(t < 0, 0, t), a * jnp.exp(t))


def _tail_at_t(a: Array, t: Array) -> Tail:
    x = a * jnp.exp(t)
    excess = jnp.where(jnp.abs(t) < 1, -a * (t + expm1mx(t)), a - x)
    return _tail(a, x, jnp.log(a) + t, t, excess)


def _root_finder(upper: bool) -> Callable[[Array, Array], Array]:
    @with_partials(*_tails.root_partials(_tail_at_t, 1, upper))
    def root(a: Array, probability: Array) -> Array:
        def bound(surprisal: Array, upper: Array) -> Array:
            # Chernoff: a tail holds at most exp(-deviance), and the deviance is a expm1mx(t).
            radius = _tails.chernoff_radius(surprisal, a)
            return jnp.where(upper, jnp.log1p(radius), -radius)

        t = _tails.solve(functools.partial(_tail_at_t, a), bound, probability, upper)
        return nan_unless(a > 0, t)

    return root


_lower_root, _upper_root = _root_finder(upper=False), _root_finder(upper=True)


@elementwise
def gammaincinv(a: Array, p: Array) -> Array:
    """The inverse of the regularised lower incomplete gamma function: a quantile of Gamma(a).

    Args:
        a, p: A positive shape, and a probability from 0 to 1.

    Returns:
        The ``x`` with ``gammainc(a, x) = p``.
    """
    return _from_t(a, _lower_root(a, p))


@elementwise
def gammainccinv(a: Array, q: Array) -> Array:
    """The inverse of the regularised upper incomplete gamma function.

    Args:
        a, q: A positive shape, and the probability of the upper tail, from 0 to 1.

    Returns:
        The ``x`` with ``gammaincc(a, x) = q``.
    """
    return _from_t(a, _upper_root(a, q))
