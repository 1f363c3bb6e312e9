"""Log-masses of counts in saddle-point form, as in `_densities`."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax.special._bessel import RADIUS, log_debye_correction, log_series
from probjax.special._densities import log_mass, log_poisson, poisson_rate_score
from probjax.special._derivatives import forward_mode, with_partials
from probjax.special._elementary import deviance, log_quotient
from probjax.special._elementwise import elementwise, float_bits
from probjax.special._log_gamma import digamma_excess, factorial_remainder
from probjax.special._log_series import Scaled, log_power
from probjax.special._proportion import Proportion


def _concentration_score(_: Array, k: Array, mean: Array, r: Array) -> Array:
    """Its terms in ``1 / r`` cancel, and are left out."""
    ratio = (r + k + 1) / (r + 1) * (r / (r + mean))
    shortfall = (mean - k * (r / (r + 1))) / (r + mean)  # 1 - ratio
    curved = log_power(jnp.ones_like(r), 0, Scaled(ratio), shortfall)
    return digamma_excess(r, r + k, k) + curved - k / (r + 1) / (r + mean)


@elementwise
@with_partials(
    None,
    lambda _, k, mean, r: poisson_rate_score(k, mean) * (r / (r + mean)),
    _concentration_score,
)
@jax.jit
def log_negative_binomial(k: Array, mean: Array, r: Array) -> Array:
    """The log-mass at ``k`` of the negative binomial with variance ``mean + mean**2 / r``."""
    return log_mass(Proportion.from_odds(k, r, mean / r)) + jnp.log(r / (r + k))


@elementwise
@forward_mode
@jax.jit
def log_skellam(k: Array, a: Array, b: Array) -> Array:
    """The log-probability that a Poisson(a) count exceeds a Poisson(b) count by ``k >= 0``.

    Away from the origin it is the deviances of the likeliest two counts with that difference, and
    Debye's correction to the Bessel function. Only ``a b`` enters, not its root, whose slope at 0
    is infinite.
    """
    size = lax.stop_gradient(jnp.hypot(k, 2 * jnp.sqrt(a) * jnp.sqrt(b)))
    total = size * jnp.sqrt((k / size) ** 2 + 4 * (a / size) * (b / size))
    first = total / 2 + k / 2  # The second is `b * ratio`.
    ratio, log_ratio, gap = a / first, log_quotient(a, first), (k - (a - b)) / (first + b)
    fall = deviance(first, a, first * gap, -log_ratio)
    fall += b * deviance(ratio, jnp.ones_like(b), -gap, log_ratio)
    series = log_poisson(k, a) - b + log_series(k, 4 * a * b)
    return jnp.where(size < RADIUS[float_bits(k)], series, log_debye_correction(k, total) - fall)


def _determinant(a: Array, b: Array, c: Array, d: Array) -> Array:
    """``a d - b c``, from halves of the numbers, whose products are exact (Dekker 1971)."""
    info = jnp.finfo(a.dtype)
    high = [lax.reduce_precision(x, info.nexp, info.nmant // 2) for x in (a, b, c, d)]
    low = [x - part for x, part in zip((a, b, c, d), high, strict=True)]

    def cross(left: list[Array], right: list[Array]) -> Array:
        return left[0] * right[3] - left[1] * right[2]

    return cross(high, high) + (cross(high, low) + cross(low, high) + cross(low, low))


@jax.jit
def _deviance(count: Array, mean: Array, excess: Array) -> Array:
    return deviance(count, mean, excess, jnp.log(count / mean))


@jax.jit
def _log_ways(whole: Array, part: Array, rest: Array) -> Array:
    """What Stirling's leading terms leave of a binomial coefficient."""
    return factorial_remainder(whole) - (factorial_remainder(part) + factorial_remainder(rest))


@jax.jit
def log_hypergeometric(k: Array, population: Array, successes: Array, draws: Array) -> Array:
    """The log-probability of ``k`` successes in draws without replacement. It has no slopes."""
    k, population, successes, draws = lax.stop_gradient((k, population, successes, draws))
    failures, left, size = population - successes, population - draws, jnp.maximum(population, 1)
    a, b, c = k, successes - k, draws - k  # The cells of a two-by-two table.
    d = failures - c
    excess = _determinant(a, b, c, d) / size  # Of each cell over its mean, up to the sign.

    def fall(cell: Array, row: Array, column: Array, sign: int) -> Array:
        return _deviance(cell, row * (column / size), sign * excess)

    ways = _log_ways(successes, a, b) + _log_ways(failures, c, d)
    ways -= _log_ways(population, draws, left)
    falls = fall(a, successes, draws, 1) + fall(b, successes, left, -1)
    falls += fall(c, failures, draws, -1) + fall(d, failures, left, 1)
    return jnp.minimum(ways - falls, 0)
