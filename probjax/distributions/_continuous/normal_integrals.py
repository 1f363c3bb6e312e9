"""Quadrature rules for integrals against the normal density."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._base.arithmetic import gauss_legendre

_FALL = {32: 18, 64: 40}  # Of the log-density, from the start of a tail to where it is cut off.
_TAIL_NODES = {32: 16, 64: 36}
_REACH = 14  # In standard deviations. The density underflows float32 there.


def tail_rule(start: Array, limit: Array | float = math.inf) -> tuple[Array, Array, Array]:
    """For the integral of ``exp(-(start + d)² / 2) f(d)`` over ``0 <= d <= limit``.

    ``f`` must vary slowly, and ``start`` be above -2.

    Returns:
        The nodes ``d`` and their weights, along a new first axis, and the log of the weights' unit.
    """
    bits = special.float_bits(start)
    reach = 2 * _FALL[bits] / (jnp.hypot(start, math.sqrt(2 * _FALL[bits])) + start)
    length = jnp.minimum(jax.lax.stop_gradient(reach), limit)
    nodes, weights = gauss_legendre(_TAIL_NODES[bits], start.dtype, length.ndim)
    d = nodes * length
    return d, weights * jnp.exp(-d * (start + d / 2)), jnp.log(length) - start * (start / 2)


def split_rule(bend: Array) -> tuple[Array, Array]:
    """Nodes and weights, along a new first axis, for the mean of a function of a standard normal.

    The function may turn however sharply at ``bend``: the nodes are spaced geometrically near it.
    """
    step, first = {32: (0.5, -16), 64: (0.25, -36)}[special.float_bits(bend)]
    u = jnp.arange(first, 2 * _REACH, step, dtype=bend.dtype).reshape(-1, *[1] * bend.ndim)
    bend = jnp.clip(jax.lax.stop_gradient(bend), -_REACH, _REACH)
    z = bend + jnp.concatenate([-jax.nn.softplus(u), jax.nn.softplus(u)])
    weights = jnp.concatenate([jax.nn.sigmoid(u)] * 2) * jnp.exp(-z * z / 2)
    return z, weights / weights.sum(0)
