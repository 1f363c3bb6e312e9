"""Arithmetic whose gradients stay right at exact zeros and extreme sizes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import special
from probjax._promotion import standard_promotion


@jax.custom_jvp
def divide(x: Array, scale: Array) -> Array:
    """``x / scale``. JAX's derivative squares ``scale``, which leaves float32 beyond 1e±19."""
    return x / scale


@divide.defjvp
@standard_promotion
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, scale), (dx, dscale) = primals, tangents
    z = divide(x, scale)
    return z, (dx - z * dscale) / scale


def safe_sqrt(x: Array) -> Array:
    """The square root, with slope 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def safe_divide(x: Array | float, y: Array) -> Array:
    """``x / y``, and 0 where ``y`` is."""
    return jnp.where(y == 0, 0, divide(x, jnp.where(y == 0, 1, y)))


def not_below_zero(x: Array) -> Array:
    """Undoes rounding below 0. ``maximum`` would also halve or drop the curvature there."""
    return jnp.where(jnp.isneginf(x), 0, x - jax.lax.stop_gradient(jnp.minimum(x, 0)))


def reciprocal(x: Array) -> Array:
    return divide(jnp.ones_like(x), x)


def log1p_square(x: Array, width: Array | float = 1.0, scale: Array | float = 1.0) -> Array:
    """``log(1 + (z / width)²)`` at ``z = x / scale``, also if z² or its slope overflows."""
    return _log1p_square(x, jnp.asarray(width, x.dtype), jnp.asarray(scale, x.dtype))


def _is_far(u: Array) -> Array:
    """Whether 1 is as nothing beside ``u²``, in slopes too."""
    return jnp.abs(u) > 1 / jnp.finfo(u.dtype).eps


def _slope_in_x(_: Array, x: Array, width: Array, scale: Array) -> Array:
    u = x / scale / width
    return jnp.where(_is_far(u), 2 / x, 2 / width * (u / (1 + u * u)) / scale)


def _slope_in_log(u: Array) -> Array:
    return 2 * jnp.where(_is_far(u), 1, u * u / (1 + u * u))


@special.with_partials(
    _slope_in_x,
    lambda _, x, width, scale: -_slope_in_log(x / scale / width) / width,
    lambda _, x, width, scale: -_slope_in_log(x / scale / width) / scale,
)
def _log1p_square(x: Array, width: Array, scale: Array) -> Array:
    z = x / scale
    u = z / width
    far, square = _is_far(u), u * u
    total = jnp.where(far, jnp.abs(z), 1 + square)  # One logarithm serves both branches.
    log, lost = jnp.log(total), jnp.where(square < 1, square - (total - 1), 0)
    return jnp.where(far, 2 * (log - jnp.log(width)), log + lost)


def log1m_exp_exp(t: Array) -> Array:
    """``log(1 - exp(-exp(t)))``, also where ``exp(t)`` would underflow or overflow."""
    return jnp.where(t < -40, t, special.log1mexp(-jnp.exp(jnp.clip(t, -41, 10))))


def log_sigmoid(z: Array) -> Array:
    """``-log(1 + exp(-z))``, which shares its costly steps with that of ``-z`` and its slope."""
    return jnp.where(z < 0, z, 0) - jnp.log1p(jnp.exp(-jnp.abs(z)))


def log_logistic_density(z: Array) -> Array:
    """``log_sigmoid(z) + log_sigmoid(-z)``."""
    return -jnp.abs(z) - 2 * jnp.log1p(jnp.exp(-jnp.abs(z)))


def log_limit_at_zero(power: Array, at_one: Array) -> Array:
    """The log of a density like ``x^(power - 1)`` at 0, which is ``at_one`` for a power of 1."""
    return jnp.where(power == 1, at_one, jnp.where(power < 1, jnp.inf, -jnp.inf))


def lgamma_curvature(x: Array | float, s: Array) -> Array:
    """``(lgamma(x + 2s) - 2 lgamma(x + s) + lgamma(x)) / s²``, also where ``x + s`` rounds."""
    middle = x + s
    near = (s / middle) ** 4 < jnp.finfo(s.dtype).eps
    gap = special.lgamma_bregman(middle, x) + special.lgamma_bregman(middle, x + 2 * s)
    series = jax.lax.polygamma(1.0 + 0 * middle, middle)
    series += s**2 / 12 * jax.lax.polygamma(3.0 + 0 * middle, middle)
    return jnp.where(near, series, gap / jnp.where(near, 1, s) ** 2)


def gauss_legendre(count: int, dtype: np.dtype, ndim: int = 0) -> tuple[Array, Array]:
    """Nodes and weights on ``[0, 1]``, along an axis that goes in front of ``ndim`` others."""
    nodes, weights = np.reshape(np.polynomial.legendre.leggauss(count), (2, count, *[1] * ndim))
    return jnp.asarray((nodes + 1) / 2, dtype), jnp.asarray(weights / 2, dtype)


def safe_exp(t: Array) -> Array:
    """``exp(t)``, with slope 0 where it overflows, so that no gradient is ``0 * inf``."""
    overflows = t > np.log(jnp.finfo(t.dtype).max)
    return jnp.where(overflows, jnp.inf, jnp.exp(jnp.where(overflows, 0, t)))


def safe_log(p: Array) -> Array:
    """``log p``, with slope 0 at 0, so that an unused zero cannot make a gradient NaN."""
    return jnp.where(p == 0, -jnp.inf, jnp.log(jnp.where(p == 0, 1, p)))


def safe_log1m(p: Array) -> Array:
    """``log(1 - p)``, with slope 0 at 1."""
    return jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))


def safe_multiply(p: Array, x: Array) -> Array:
    """``p * x``, where a weight of zero cancels even an infinite or undefined ``x``."""
    return p * jnp.where((p == 0) & ~jnp.isfinite(x), 0, x)


def log_sum_exp(x: Array, axis: int = -1) -> Array:
    """``logsumexp`` whose gradient is 0, not NaN, where every term is ``-inf``."""
    empty = (x == -jnp.inf).all(axis, keepdims=True)
    total = jax.nn.logsumexp(jnp.where(empty, 0, x), axis)
    return jnp.where(empty.squeeze(axis), -jnp.inf, total)


def log_add_exp(a: Array, b: Array) -> Array:
    """The same of two terms."""
    larger, smaller = jnp.where(a < b, b, a), jnp.where(a < b, a, b)
    return larger + jnp.log1p(jnp.exp(jnp.where(larger == -jnp.inf, -jnp.inf, smaller - larger)))


def relative_entropy(p: Array, log_p: Array, q: Array, log_q: Array) -> Array:
    """``p log(p / q) + q - p``: one outcome's share of a KL divergence.

    The last two terms sum to zero over the outcomes, and make every share non-negative, so nothing
    cancels in the sum. The logs carry what is lost when ``p`` or ``q`` underflows.
    """
    never_p, never_q = log_p == -jnp.inf, log_q == -jnp.inf
    gap = jnp.where(never_p | never_q, 0, log_q - log_p)
    close = (jnp.abs(gap) < 1) & ~never_p & ~never_q
    share = jnp.where(close, p * special.expm1mx(jnp.where(close, gap, 0)), q - p - p * gap)
    return jnp.where(never_q & ~never_p, jnp.inf, share)


def moment_beyond(order: int, tail_index: Array, formula: Callable[[Array], Array]) -> Array:
    """A standardized moment, ``formula(tail_index)``, if a tail like ``x^-tail_index`` has one.

    If not it is infinite, or NaN where the variance is infinite too.
    """
    value = formula(jnp.where(tail_index > order, tail_index, order + 1))
    return jnp.where(tail_index > order, value, jnp.where(tail_index > 2, jnp.inf, jnp.nan))


def per_variance(x: Array | float, variance: Array, power: float = 1) -> Array:
    """``x / variance^power``. A point mass has no standardized moments, and gets NaN."""
    return jnp.where(variance > 0, x / jnp.where(variance > 0, variance, 1) ** power, jnp.nan)


def where_needed(mask: Array, costly: Callable[[], Array], usual: Array) -> Array:
    """``where(mask, costly(), usual)``, which does not run ``costly`` if nothing needs it."""
    usual = jnp.broadcast_to(usual, jnp.broadcast_shapes(mask.shape, usual.shape))
    is_needed = mask.sum(dtype=jnp.float32) > 0  # A CPU compiles `any` ten times as slowly.
    return jax.lax.cond(is_needed, lambda: jnp.where(mask, costly(), usual), lambda: usual)
