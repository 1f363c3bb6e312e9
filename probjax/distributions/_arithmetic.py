"""Arithmetic whose gradients stay right at exact zeros and extreme sizes."""

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special


@jax.custom_jvp
def divide(x: Array, scale: Array) -> Array:
    """``x / scale``. JAX's derivative squares ``scale``, which leaves float32 beyond 1e±19."""
    return x / scale


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, scale), (dx, dscale) = primals, tangents
    z = divide(x, scale)
    return z, (dx - z * dscale) / scale


def log1p_square(z: Array, width: Array | float = 1.0) -> Array:
    """``log(1 + (z / width)²)``, also where the square would overflow."""
    far = jnp.abs(z) > width
    large, small = jnp.where(far, jnp.abs(z), width), jnp.where(far, width, z)
    return 2 * special.log_ratio(large, width) + jnp.log1p(divide(small, large) ** 2)


def log1m_exp_exp(t: Array) -> Array:
    """``log(1 - exp(-exp(t)))``, also where ``exp(t)`` would underflow or overflow."""
    return jnp.where(t < -40, t, special.log1mexp(-jnp.exp(jnp.clip(t, -41, 10))))


def safe_log(p: Array) -> Array:
    """``log p``, with slope 0 at 0, so that an unused zero cannot make a gradient NaN."""
    return jnp.where(p == 0, -jnp.inf, jnp.log(jnp.where(p == 0, 1, p)))


def safe_log1m(p: Array) -> Array:
    """``log(1 - p)``, with slope 0 at 1."""
    return jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))


def weigh(p: Array, x: Array) -> Array:
    """``p * x``, where a weight of zero cancels even an infinite or undefined ``x``."""
    return p * jnp.where((p == 0) & ~jnp.isfinite(x), 0, x)


def log_sum_exp(x: Array, axis: int = -1) -> Array:
    """``logsumexp`` whose gradient is 0, not NaN, where every term is ``-inf``."""
    empty = (x == -jnp.inf).all(axis, keepdims=True)
    total = jax.nn.logsumexp(jnp.where(empty, 0, x), axis)
    return jnp.where(empty.squeeze(axis), -jnp.inf, total)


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
