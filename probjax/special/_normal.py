"""The standard normal's distribution function, its tails and their inverses.

The tails come from the hazard ``h(x) = pdf(x) / sf(x)``, which neither underflows nor overflows.
Its small part ``h(x) - x`` is fitted, so that derivatives never form it by subtraction.
"""

import math

import jax.numpy as jnp
import jax.scipy.special as jsp
from jax import Array

from probjax.special._coefficients import CENTRAL_QUANTILE, HAZARD, TAIL_QUANTILE
from probjax.special._derivatives import forward_mode, with_partials
from probjax.special._elementary import expm1, log1mexp
from probjax.special._elementwise import elementwise, float_bits, nan_unless
from probjax.special._polynomials import DecayingFit, polynomial

_SQRT_2 = math.sqrt(2)
_SQRT_2PI = math.sqrt(2 * math.pi)

normal_hazard_excess = DecayingFit(HAZARD, shift=4, scale=8)


def _pdf(x: Array) -> Array:
    return jnp.where(jnp.abs(x) > 40, 0, jnp.exp(-x * x / 2) / _SQRT_2PI)


def _abs(x: Array) -> Array:
    """``|x|``, with the slope at 0 that goes with branches on ``x < 0``."""
    return jnp.where(x < 0, -x, x)


def normal_tail_hazard(x: Array) -> Array:
    """``pdf(x) / sf(x)`` for ``x >= 0``."""
    return x + normal_hazard_excess(x)


def _hazard(x: Array) -> Array:
    upper, pdf = normal_tail_hazard(_abs(x)), _pdf(x)
    return jnp.where(x < 0, pdf / (1 - pdf / upper), upper)


@elementwise
@with_partials(lambda _, x: _pdf(x))
def ndtr(x: Array) -> Array:
    """The standard normal's cumulative distribution function (CDF).

    Args:
        x: Any real number. For the upper tail, pass ``-x``.

    Returns:
        The probability of at most ``x``, relatively accurate in the lower tail.
    """
    return jsp.erfc(-x / _SQRT_2) / 2


@elementwise
@with_partials(lambda _, x: _hazard(-x))
def log_ndtr(x: Array) -> Array:
    """The log of the standard normal's CDF.

    Args:
        x: Any real number. For the upper tail, pass ``-x``.

    Returns:
        ``log(ndtr(x))``, relatively accurate in both tails, as are its derivatives.
    """
    hazard = normal_tail_hazard(jnp.abs(x))
    lower = -(x / 2) * x - jnp.log(_SQRT_2PI * hazard)
    return jnp.where(x < 0, lower, jnp.log1p(-_pdf(x) / hazard))


@elementwise
@forward_mode
def erfcx(x: Array) -> Array:
    """The scaled complementary error function.

    Args:
        x: Any real number.

    Returns:
        ``exp(x**2) erfc(x)``, which falls like ``1 / (sqrt(pi) x)``.
    """
    positive = math.sqrt(2 / math.pi) / normal_tail_hazard(_SQRT_2 * _abs(x))
    return jnp.where(x < 0, 2 * jnp.exp(x * x) - positive, positive)


@elementwise
@with_partials(lambda x, _: _SQRT_2PI * jnp.exp(x * x / 2))
def ndtri(p: Array) -> Array:
    """The standard normal's quantile function, or probit.

    Args:
        p: From 0 to 1. For an upper tail ``q``, use ``-ndtri(q)``.

    Returns:
        The ``x`` with ``ndtr(x) = p``.
    """
    if float_bits(p) == 64:
        return nan_unless((p >= 0) & (p <= 1), jsp.ndtri(p))
    # One logarithm serves both tails in this variable, from Giles (2011), "Approximating the
    # erfinv function". It is NaN outside the domain.
    w = -jnp.log(4 * p * (1 - p))
    root = jnp.sqrt(w)
    central = polynomial(CENTRAL_QUANTILE[32], w / 2 - 1)
    tail = root * polynomial(TAIL_QUANTILE[32], 5 / root - 1.5)
    return (2 * p - 1) * jnp.where(w < 4, central, tail)


@elementwise
@with_partials(lambda x, _: 1 / _hazard(-x))
def ndtri_exp(log_p: Array) -> Array:
    """The standard normal's quantile function, from a log-probability.

    >>> print(f"{ndtri_exp(-1e4):.3f}")
    -141.380

    Args:
        log_p: At most 0. Its exponential may underflow.

    Returns:
        The ``x`` with ``log_ndtr(x) = log_p``.
    """
    upper = log_p > -math.log(2)
    moderate = ndtri(jnp.where(upper, -jnp.expm1(log_p), jnp.exp(log_p)))
    # Far out, z**2 / 2 = -log_p - log(sqrt(2 pi) h(z)) is a contraction by 1 / z**2 < 1 / 150.
    z = _SQRT_2 * jnp.sqrt(-log_p)
    for _ in range({32: 3, 64: 7}[float_bits(log_p)]):
        z = _SQRT_2 * jnp.sqrt(-log_p - jnp.log(_SQRT_2PI * normal_tail_hazard(z)))
    far = (log_p < -80) & (log_p > -jnp.inf)
    return jnp.where(far, -z, jnp.where(upper, -moderate, moderate))


def normal_hazard_integral(start: Array, width: Array) -> Array:
    """``log(sf(start) / sf(start + width))`` for ``start >= 0``, proportional to the width."""
    secant = normal_hazard_excess.secant(start, start + width)
    growth = width * (1 + secant) / normal_tail_hazard(start)
    return width * (start + width / 2) + jnp.log1p(growth)


def _log_sf_ratio(near: Array, far: Array) -> Array:
    """``log(sf(far) / sf(near))`` for ``0 <= near <= far``."""
    return jnp.where(far == jnp.inf, -far, -normal_hazard_integral(near, far - near))


def _reflected(low: Array, high: Array) -> tuple[Array, Array]:
    """The interval, reflected if need be so that its midpoint is not negative."""
    reflect = high < -low
    return jnp.where(reflect, -high, low), jnp.where(reflect, -low, high)


def _central_mass(low: Array, high: Array) -> Array:
    """``ndtr(high) - ndtr(low)`` for ``low <= 0 <= high``, as a sum of two positive terms."""

    def half(x: Array) -> Array:
        return jnp.where(x > 40, 0.5, jsp.erf(x / _SQRT_2) / 2)

    return half(high) + half(-low)


def _density_over_mass(end: Array, low: Array, high: Array) -> Array:
    """``pdf(end) / (ndtr(high) - ndtr(low))``, with the common Gaussian factor divided out."""
    near, far = _reflected(low, high)
    decay = jnp.exp((near - end) * (near + end) / 2)
    share = jnp.where(far == jnp.inf, 1, -expm1(_log_sf_ratio(near, far)))
    value = jnp.where(
        near < 0, _pdf(end) / _central_mass(near, far), decay * normal_tail_hazard(near) / share
    )
    return nan_unless(low <= high, jnp.where(jnp.isinf(end), 0, value))


@elementwise
@with_partials(
    lambda _, low, high: -_density_over_mass(low, low, high),
    lambda _, low, high: _density_over_mass(high, low, high),
)
def log_ndtr_difference(low: Array, high: Array) -> Array:
    """The log of the standard normal's mass in an interval.

    Args:
        low, high: The ends, with ``low <= high``, however close or far out.

    Returns:
        ``log(ndtr(high) - ndtr(low))``.
    """
    near, far = _reflected(low, high)
    one_sided = log_ndtr(-near) + log1mexp(_log_sf_ratio(near, far))
    outside = ndtr(near) + ndtr(-far)
    central = jnp.where(outside < 0.5, jnp.log1p(-outside), jnp.log(_central_mass(near, far)))
    return nan_unless(low <= high, jnp.where(near < 0, central, one_sided))
