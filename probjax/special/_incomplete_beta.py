"""The regularised incomplete beta functions, their logarithms and their inverses.

`_tails` describes the method. The kernel is ``x**a y**b / B(a, b)`` with ``y = 1 - x``. Each upper
tail is a lower one in the mirror: ``1 - I(a, b, x) = I(b, a, y)``.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from probjax.special import _tails
from probjax.special._densities import log_beta_density, log_kernel
from probjax.special._derivatives import with_partials
from probjax.special._elementary import expm1mx, log_ratio, logits_to_probs
from probjax.special._elementwise import elementwise, float_bits, nan_unless
from probjax.special._log_gamma import lgamma1p, log_rising_excess
from probjax.special._proportion import Proportion, log_scaled
from probjax.special._tails import Tail


def _fraction_rate(p: Proportion) -> Array:
    """The contracted fraction of DiDonato and Morris (1992), "Algorithm 708".

    Written in terms of the excess, it loses nothing when ``x`` rounds to 1.
    """
    a, b, x, y = p.a, p.b, p.x, p.y

    def terms(m: Array) -> tuple[Array, Array]:
        left, right = 1 / (a + (2 * m - 1)), 1 / (a + (2 * m + 1))
        shared = m * (b - m) * x * left
        numerator = shared * (a + (m - 1)) * ((a + b + (m - 1)) * x * left)
        return numerator, m + shared + (a + m) * right * (p.excess + 1 + m * (1 + y))

    return _tails.continued_fraction(a / (a + 1) * (1 + p.excess), terms)


@jax.jit
def _tail(point: Proportion) -> Tail:
    large = jnp.minimum(point.a, point.b) >= _tails.LARGE_SHAPE[float_bits(point.a)]
    # Small shapes split at x = (a + 1) / (a + b + 2), where both fractions converge equally fast.
    upper = _tails.is_upper(point.excess, jnp.where(large, 0, point.x - point.y))
    p = point.mirrored(upper)
    a, b, n = p.a, p.b, p.a + p.b
    kernel = log_kernel(p)

    sigma = jax.lax.rsqrt(1 / a + 1 / b)
    curvature = _tails.deviance_curvature(a, p.excess) + _tails.deviance_curvature(b, -p.excess)
    z = p.excess * jnp.sqrt(curvature)
    central = sigma / _tails.uniform_expansion(z, (a - b) / n / sigma, 1 / n)
    is_central = large & (p.excess <= _tails.CENTRAL_WIDTH * sigma)
    rate = jnp.where(is_central, central, _fraction_rate(p))

    # Every term is proportional to a, so the complement keeps its digits however small a is.
    series = _tails.power_series(a, lambda m: (m - b) * p.x / m)
    log_power = a * log_scaled(b + 1, p.x, p.log_x, jnp.ones_like(a))
    log_series = log_power + log_rising_excess(b, n, a) - lgamma1p(a) + jnp.log1p(series)
    is_series = (a < 1) & (p.x <= 0.5)

    return Tail(
        upper,
        jnp.where(is_series, log_series, kernel - jnp.log(rate)),
        kernel,
        jnp.where(is_series, a * jnp.exp(b * p.log_y) / (1 + series), rate),
    ).with_limits(
        none_below=(point.log_x == -jnp.inf) | (point.a == jnp.inf) | (point.b == 0),
        none_above=(point.log_y == -jnp.inf) | (point.b == jnp.inf) | (point.a == 0),
        valid=point.is_valid,
    )


def _tail_at(a: Array, b: Array, x: Array) -> Tail:
    return _tail(Proportion.from_probs(a, b, x))


def _tail_at_logit(a: Array, b: Array, logit: Array) -> Tail:
    return _tail(Proportion.from_logits(a, b, logit))


def _tail_at_odds(a: Array, b: Array, odds: Array) -> Tail:
    return _tail(Proportion.from_odds(a, b, odds))


@elementwise
@with_partials(None, None, lambda _, a, b, odds: _tail_at_odds(a, b, odds).side_rate(False) / odds)
def log_betainc_odds(a: Array, b: Array, odds: Array) -> Array:
    """`log_betainc_logit` from finite odds, whose digits a large logit would not keep."""
    return _tail_at_odds(a, b, odds).log_side(upper=False)


def _log_density(a: Array, b: Array, x: Array) -> Array:
    """`log_beta_density`, extended to the shapes at which all the mass sits at one end."""
    degenerate = (jnp.minimum(a, b) == 0) | (a + b == jnp.inf)
    return jnp.where(degenerate & (x >= 0) & (x <= 1), -jnp.inf, log_beta_density(a, b, x))


def _log_slope(upper: bool, log_mass: Array, a: Array, b: Array, x: Array) -> Array:
    # In a far tail the density and the mass have huge logarithms, but their ratio is at hand.
    tail = _tail_at(a, b, x)
    direct = jnp.where(log_mass == -jnp.inf, jnp.inf, tail.rate / (x * (1 - x)))
    size = jnp.where(tail.upper == upper, direct, jnp.exp(_log_density(a, b, x) - log_mass))
    return nan_unless(log_mass <= 0, -size if upper else size)


@elementwise
@with_partials(None, None, lambda _, *args: jnp.exp(_log_density(*args)))
def betainc(a: Array, b: Array, x: Array) -> Array:
    """The regularised incomplete beta function (DiDonato and Morris 1992; Temme 1979).

    >>> print(f"{betainc(2.5, 6e6, 4e-7):.5f}")
    0.55923

    Args:
        a, b, x: Shapes of at least 0, and a point from 0 to 1.

    Returns:
        ``I(a, b, x)``, the probability that a Beta(a, b) variable is at most ``x``.
    """
    return jnp.exp(_tail_at(a, b, x).log_side(upper=False))


@elementwise
@with_partials(None, None, lambda _, *args: -jnp.exp(_log_density(*args)))
def betaincc(a: Array, b: Array, x: Array) -> Array:
    """The complement of the regularised incomplete beta function.

    Args:
        a, b, x: Shapes of at least 0, and a point from 0 to 1.

    Returns:
        ``1 - betainc(a, b, x)``, relatively accurate when it is small.
    """
    return jnp.exp(_tail_at(a, b, x).log_side(upper=True))


@elementwise
@with_partials(None, None, functools.partial(_log_slope, False))
def log_betainc(a: Array, b: Array, x: Array) -> Array:
    """The log of the regularised incomplete beta function.

    Args:
        a, b, x: Shapes of at least 0, and a point from 0 to 1.

    Returns:
        The log of `betainc`, relatively accurate from far below underflow to next to 0.
    """
    return _tail_at(a, b, x).log_side(upper=False)


@elementwise
@with_partials(None, None, functools.partial(_log_slope, True))
def log_betaincc(a: Array, b: Array, x: Array) -> Array:
    """The log of the complement of the regularised incomplete beta function.

    Args:
        a, b, x: Shapes of at least 0, and a point from 0 to 1.

    Returns:
        The log of `betaincc`, relatively accurate from far below underflow to next to 0.
    """
    return _tail_at(a, b, x).log_side(upper=True)


@elementwise
@with_partials(None, None, lambda _, *args: jnp.exp(_tail_at_logit(*args).log_kernel))
def betainc_logit(a: Array, b: Array, logit: Array) -> Array:
    """The regularised incomplete beta function, from a logit.

    Args:
        a, b, logit: Shapes of at least 0, and the logit of the point ``x``.

    Returns:
        ``betainc(a, b, x)``. The complement is at ``(b, a, -logit)``.
    """
    return jnp.exp(_tail_at_logit(a, b, logit).log_side(upper=False))


@elementwise
@with_partials(None, None, lambda _, *args: _tail_at_logit(*args).side_rate(upper=False))
def log_betainc_logit(a: Array, b: Array, logit: Array) -> Array:
    """The log of the regularised incomplete beta function, from a logit.

    >>> print(f"{log_betainc_logit(7, 1, -130):.1f}")
    -910.0

    Args:
        a, b, logit: Shapes of at least 0, and the logit of the point ``x``.

    Returns:
        ``log_betainc(a, b, x)``. The complement's is at ``(b, a, -logit)``.
    """
    return _tail_at_logit(a, b, logit).log_side(upper=False)


# The inverses solve for t = logit(x) - log(a / b), which resolves a narrow peak and outlasts
# underflow of x and y. The mirror image of t is -t.


def _tail_at_t(a: Array, b: Array, t: Array) -> Tail:
    p = Proportion.from_logits(a, b, t + log_ratio(a, b))
    excess = jnp.where(jnp.abs(t) < 1, -a * p.y * (t + expm1mx(t)), p.excess)
    return _tail(p._replace(excess=excess))


def _upper_bound(a: Array, b: Array, surprisal: Array) -> Array:
    """A t above which at most ``exp(-surprisal)`` lies.

    By Chernoff's bound it is enough that either shape's share of the deviance reaches `surprisal`.
    """
    rise, fall = _tails.chernoff_radius(surprisal, a), _tails.chernoff_radius(surprisal, b)
    from_a = jnp.log1p(rise) - jnp.log1p(-a * rise / b)  # NaN if it would put x above 1.
    from_b = fall + jnp.log1p(-b * jnp.expm1(-fall) / a)
    return jnp.fmin(from_a, from_b)


@with_partials(*_tails.root_partials(_tail_at_t, 2, upper=False))
def _root(a: Array, b: Array, p: Array) -> Array:
    def bound(surprisal: Array, upper: Array) -> Array:
        return jnp.where(upper, _upper_bound(a, b, surprisal), -_upper_bound(b, a, surprisal))

    t = _tails.solve(functools.partial(_tail_at_t, a, b), bound, p, upper=False)
    return nan_unless((a > 0) & (b > 0), t)


@with_partials(
    lambda x, a, b, t: x * _from_t(b, a, -t) / a,
    lambda x, a, b, t: -x * _from_t(b, a, -t) / b,
    lambda x, a, b, t: x * _from_t(b, a, -t),
)
def _from_t(a: Array, b: Array, t: Array) -> Array:
    # Going through the logit would round t to the size of log(a / b).
    odds = a / b * jnp.exp(t)
    x = jnp.where(odds < 1, odds / (1 + odds), 1 - 1 / (1 + odds))
    return jnp.where(jnp.abs(t) < 20, x, logits_to_probs(t + log_ratio(a, b)))


@elementwise
def betaincinv(a: Array, b: Array, p: Array) -> Array:
    """The inverse of the regularised incomplete beta function: a quantile of Beta(a, b).

    Args:
        a, b, p: Positive shapes, and a probability from 0 to 1.

    Returns:
        The ``x`` with ``betainc(a, b, x) = p``.
    """
    return _from_t(a, b, _root(a, b, p))


@elementwise
def betainccinv(a: Array, b: Array, q: Array) -> Array:
    """The inverse of the complemented incomplete beta function: an upper quantile of Beta(a, b).

    Args:
        a, b, q: Positive shapes, and the probability of the upper tail, from 0 to 1.

    Returns:
        The ``x`` with ``betaincc(a, b, x) = q``.
    """
    return _from_t(a, b, -_root(b, a, q))


@elementwise
def betaincinv_logit(a: Array, b: Array, p: Array) -> Array:
    """The inverse of the regularised incomplete beta function, as a logit.

    Args:
        a, b, p: Positive shapes, and a probability from 0 to 1.

    Returns:
        The logit of `betaincinv`. For an upper tail ``q``, use ``-betaincinv_logit(b, a, q)``.
    """
    return _root(a, b, p) + log_ratio(a, b)
