"""The modified Bessel function of the first kind, of real order ``v >= 0``.

Within a radius of the origin in ``r = hypot(v, x)`` we use the power series, or Gauss's continued
fraction for the ratio; their terms are all positive. Outside it we use Debye's uniform expansion,
written in powers of ``1 / r`` rather than ``1 / v`` so that it holds down to order 0.
"""

import jax.numpy as jnp
from jax import Array, lax

from probjax.special._coefficients import DEBYE
from probjax.special._densities import log_poisson
from probjax.special._derivatives import derivative, forward_mode, with_partials
from probjax.special._elementary import log_quotient
from probjax.special._elementwise import elementwise, float_bits, nan_unless
from probjax.special._log_gamma import LOG_SQRT_2PI
from probjax.special._polynomials import nested, polynomial

RADIUS = {32: 12, 64: 30}
_SERIES_TERMS = {32: 20, 64: 48}
_DEBYE_TERMS = {32: 8, 64: 14}
# Of 1 - I_1(x) / I_0(x) in powers of 1 / x: the quotient of Hankel's expansions (DLMF 10.40.1).
_I0E_SLOPE = (1 / 2, 1 / 8, 1 / 8, 25 / 128, 13 / 32, 1073 / 1024, 103 / 32, 375733 / 32768)


def log_series(v: Array, square: Array) -> Array:
    """``log(I_v(x) gamma(v + 1) / (x / 2)**v)``, from the square of ``x``."""
    terms = _SERIES_TERMS[float_bits(v)]
    return jnp.log1p(nested(lambda k, inner: square / (4 * k * (v + k)) * (1 + inner), terms, v))


@with_partials(lambda r, v, x: v / r, lambda r, v, x: x / r)
def _radius(v: Array, x: Array) -> Array:
    return jnp.hypot(v, x)


def log_debye_correction(v: Array, r: Array) -> Array:
    """``log(I_v(x)) - r + v asinh(v / x)``."""
    terms = [polynomial(row, (v / r) ** 2) for row in DEBYE[1 : _DEBYE_TERMS[float_bits(r)]]]
    return jnp.log1p(polynomial(terms, 1 / r) / r) - jnp.log(r) / 2 - LOG_SQRT_2PI


@elementwise
@forward_mode
def log_bessel_ive(order: Array, x: Array) -> Array:
    """The log of the exponentially scaled modified Bessel function of the first kind.

    >>> print(f"{log_bessel_ive(1000, 10):.2f}")
    -4312.67

    Args:
        order, x: At least 0. The order may be any such real number.

    Returns:
        ``log(I_order(x)) - x``, also where SciPy's ``ive`` underflows.
    """
    v, r = order, _radius(order, x)
    series = log_poisson(v, x / 2) - x / 2 + log_series(v, x * x)
    gap = v * (v / (r + x))  # r - x
    asinh = jnp.where(v < x, jnp.log1p((v + gap) / x), log_quotient(v + r, x))
    debye = gap - v * asinh + log_debye_correction(v, r)
    value = jnp.where(r < RADIUS[float_bits(x)], series, jnp.where(r == jnp.inf, -r, debye))
    return nan_unless((v >= 0) & (x >= 0), jnp.where(x == jnp.inf, -jnp.inf, value))


def _log_i0e_slope(_: Array, x: Array) -> Array:
    """``I_1(x) / I_0(x) - 1``, from its asymptotic series where the difference would cancel."""
    series = -polynomial(_I0E_SLOPE, 1 / x) / x
    return jnp.where(x < RADIUS[32], lax.bessel_i1e(x) / lax.bessel_i0e(x) - 1, series)


@with_partials(_log_i0e_slope)
def _log_i0e_in_float32(x: Array) -> Array:
    return jnp.log(lax.bessel_i0e(x))


def log_bessel_i0e(x: Array) -> Array:
    """``log_bessel_ive(0, x)``, to an absolute error of rounding, and in float32 with no loop."""
    return _log_i0e_in_float32(x) if float_bits(x) == 32 else log_bessel_ive(0.0, x)


@elementwise
@forward_mode
def bessel_iv_ratio(order: Array, x: Array) -> Array:
    """The ratio of modified Bessel functions ``I_(order + 1)(x) / I_order(x)``.

    Args:
        order, x: At least 0.

    Returns:
        From 0 to 1. At order ``d / 2 - 1``, the norm of a von Mises-Fisher's mean in ``R^d``.
    """
    v, r = order, _radius(order, x)
    fraction = nested(
        lambda k, inner: x / (2 * (v + k) + x * inner), _SERIES_TERMS[float_bits(x)], x
    )
    # Outside the radius, the ratio is the slope of Debye's log(I_v(x) / x**v). Both forms of its
    # leading term are x / (r + v); the first keeps an accurate slope as it levels off at 1.
    leading = jnp.where(v < x, 1 - (v + v * (v / (r + x))) / (r + v), x / (r + v))
    debye = leading + derivative(lambda x: log_debye_correction(v, _radius(v, x)))(x)
    value = jnp.where(r < RADIUS[float_bits(x)], fraction, debye)
    limit = jnp.where(v < x, 1, jnp.where(x < v, 0, jnp.nan))
    return nan_unless((v >= 0) & (x >= 0), jnp.where(r == jnp.inf, limit, value))
