"""Softmax, centring, and layer, RMS, group and batch normalisation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax._checks import Shape
from probjax.distributions import safe_divide, safe_sqrt
from probjax.moments._core.nodes import Formula
from probjax.moments._core.random import Link, Random, derive, source
from probjax.moments._rules.members import contrast_variance
from probjax.moments._rules.movement import moved
from probjax.moments._rules.sigma_points import average, sigma_points

_total = functools.partial(jnp.sum, axis=-1, keepdims=True)


def _times_total(weights: Array, d: Array) -> Array:
    """``weights * _total(d)``, whose transpose XLA's CPU backend miscompiles in jax 0.10.2."""
    return jnp.einsum("ri,r->ri", weights, d.sum(-1), precision="highest")


def by_rows(rule: Callable[[Random], Random], x: Random, axes: Shape, shape: Shape) -> Random:
    """A rule for the rows of a matrix, applied along ``axes``. The result is given ``shape``."""
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    sizes = [x.shape[axis] for axis in order]
    matrix = math.prod(sizes[: -len(axes)]), math.prod(sizes[-len(axes) :])

    def restore(y: Array) -> Array:
        return y.reshape(sizes).transpose(np.argsort(order)).reshape(shape)

    rows = moved(lambda part: part.transpose(order).reshape(matrix), [x], copies=False)
    return moved(restore, [rule(rows)], copies=False)


def softmax(x: Random) -> Random:
    var = contrast_variance(x, (-1,))
    p, p_var = _softmax_moments(x.mu, var)

    def project(d: Array) -> Array:
        """Keeps the sum at 1."""
        return d - _times_total(p, d)

    # The expected slope is diag(p) - E[p pᵀ]: taken as that at the mean, with the right trace.
    leads = p > 0.5  # Where 1 - p would cancel.
    others = jnp.where(leads, _total(jnp.where(leads, 0, p)), 1 - p)
    slope = p * jnp.clip(1 - safe_divide(_total(p_var), _total(p * others)), 0, 1)

    def projected(v: Array) -> Array:
        without = _total(jnp.where(leads, 0, v))
        return others**2 * v + p**2 * jnp.maximum(jnp.where(leads, without, _total(v) - v), 0)

    link = Link(x, lambda d: project(slope * d), lambda v: projected(slope**2 * v))
    unexplained = jnp.maximum(p_var - link.spread(var), 0)
    noise = unexplained * safe_divide(_total(unexplained), _total(projected(unexplained)))
    residual = Link(source(x.context, jnp.zeros_like(p), noise), project, projected)
    return derive(p, [link, residual], var=jnp.maximum(p_var, link.spread(var)))


@jax.jit
def _softmax_moments(mu: Array, var: Array) -> tuple[Array, Array]:
    mu, scale = mu - lax.stop_gradient(mu.max(-1, keepdims=True)), safe_sqrt(var)
    centre = lax.stop_gradient(jax.nn.softmax(mu))

    def sums(z: Array) -> tuple[Array, Array]:
        d = jax.nn.softmax(mu + scale * z) - centre
        return d, d**2

    size = mu.shape[-1]
    shift, square = average(sums, sigma_points(64 if size <= 8 else 128, (size,), mu.dtype))
    return jnp.maximum(centre + shift, 0), jnp.maximum(square - shift**2, 0)


def centre(x: Random) -> Random:
    """``x`` less the mean of its row."""
    n = x.shape[-1]

    def push(d: Array) -> Array:
        return d - d.mean(-1, keepdims=True)

    def spread(v: Array) -> Array:
        return v * (1 - 2 / n) + v.mean(-1, keepdims=True) / n

    return derive(push(x.mu), [Link(x, push, spread)])


def normalise(g: Formula, operands: Sequence[Any], centred: bool, x: Random) -> Random:
    """``u * g(Q)``, where ``Q`` is the sum of squares of the row ``u``, to first order in 1 / n.

    Near the mean of ``Q``, ``g`` is taken as ``Q**-rate`` and ``Q`` as lognormal. Where ``Q``
    varies by more than a tenth, as when one element is loud, ``_normalised_exactly`` takes over.
    """
    u = centre(x) if centred else x
    m, c = u.mu, u.var
    squares = _total(m**2 + c)
    value, slope = g.tangents([squares, *operands], jnp.ones_like(squares))[-1]
    decay = -safe_divide(slope, value)
    rate = decay * squares
    # Relative to the square of Q's mean, so that fourth powers cannot overflow.
    m2, c1 = safe_divide(m**2, squares), safe_divide(c, squares)
    linear, quadratic = 4 * _total(m2 * c1), 2 * _total(c1**2)
    expected = value * (1 + linear + quadratic) ** (rate * (rate + 1) / 2)
    gain = expected * lax.rsqrt(1 + 4 * rate * c1)  # An element's own noise enlarges Q.
    mu = gain * m
    mu = mu - mu.mean(-1, keepdims=True) if centred else mu
    noise = (gain * rate) ** 2 * (m**2 * quadratic + c * (linear + quadratic))
    radial = 2 * decay * m

    def spread(v: Array) -> Array:
        """For a gain of 1."""
        own, with_squares = v, m * v
        if centred:
            n = x.shape[-1]
            own = v * (1 - 2 / n) + _total(v) / n**2
            with_squares -= _total(with_squares) / n
        return jnp.maximum(own - radial * (2 * with_squares - radial * _total(m**2 * v)), 0)

    share = jnp.where(
        (rate > 0) & (rate < 0.501), jnp.clip(100 * (linear + quadratic) - 1, 0, 1), 0
    )
    # There `g` is taken as `value / sqrt(unit * Q + floor)`.
    unit, floor = jnp.where(share > 0, 2 * decay, 0), jnp.where(share > 0, 1 - 2 * rate, 1)
    root, floor = safe_sqrt(unit), jnp.maximum(floor, 0)
    exact_mu, slope, var = _normalised_exactly(root * m, unit * x.var, floor, centred)
    exact_mu, var = value * safe_divide(exact_mu, root), safe_divide(var, unit)
    slope = jnp.minimum(slope, safe_divide(safe_sqrt(var), safe_sqrt(spread(x.var))))
    exact = exact_mu, value * slope, value**2 * jnp.maximum(var - slope**2 * spread(x.var), 0)
    mu, gain, noise = (a + share * (b - a) for a, b in zip((mu, gain, noise), exact, strict=True))

    def push(d: Array) -> Array:
        if centred:
            d = d - d.mean(-1, keepdims=True)
        return gain * (d - _times_total(radial, m * d))

    return derive(mu, [Link(x, push, lambda v: gain**2 * spread(v))], noise)


@functools.partial(jax.jit, static_argnums=3)
def _normalised_exactly(m: Array, c: Array, floor: Array, centred: bool) -> list[Array]:
    """The mean, the expected gain and the variance of ``u / sqrt(sum(u**2) + floor)``.

    Powers of the sum are integrals over ``s`` of ``exp(-s * sum)``, a weight under which normal
    values stay normal. ``m`` and ``c`` are their means and variances, scaled for a sum near 1.
    """
    n = m.shape[-1]

    def terms(node: Array) -> list[Array]:
        s, width = node
        shrink = 1 / (1 + 2 * s * c)
        mean, var, log_weight = shrink * m, shrink * c, _total(jnp.log(shrink)) / 2
        if centred:
            kept = _total(shrink)
            mean -= shrink * _total(mean) / kept
            var = var * (1 - 2 / n) + _total(var) / n**2
            var += (shrink - kept / n) ** 2 / (2 * s * kept)
            log_weight -= jnp.log(kept / n) / 2
        weight = width * jnp.exp(log_weight - s * (_total(mean * m) + floor))
        root = weight * lax.rsqrt(math.pi * s)
        return [root * mean, root * shrink, weight * (mean**2 + var)]

    # The trapezoid rule, after a change of variable that makes both ends fall double-exponentially.
    t = np.arange(-3, 10.5, 0.6)
    s = np.exp(t - np.exp(-t))
    nodes = np.stack([s, len(t) * 0.6 * s * (1 + np.exp(-t))], 1)
    mean, gain, square = average(terms, jnp.asarray(nodes, m.dtype), at_a_time=1)
    return [mean, gain, jnp.maximum(square - mean**2, 0)]
