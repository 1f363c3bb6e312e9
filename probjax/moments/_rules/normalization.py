"""Softmax, centring, and layer, RMS, group and batch normalisation: their patterns, then rules.

Names cannot tell them, since JAX inlines them. What is not found takes sigma points, and is slower.
"""

import dataclasses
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
from probjax.moments._core import ops
from probjax.moments._core.nodes import Formula, Node, Resolve, constant, elementwise, is_node
from probjax.moments._core.random import Link, Random, derive, source
from probjax.moments._rules.members import contrast_variance
from probjax.moments._rules.movement import moved
from probjax.moments._rules.sigma_points import average, sigma_points

_MIN_ROW = 16  # The closed form for normalisation is an expansion in one over the row's length.
_total = functools.partial(jnp.sum, axis=-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """The rows of ``x`` along ``axes``."""

    x: Node
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)


def recognised(node: Node) -> Node:
    """``node``, with a rule of its own if it completes a pattern."""
    if not node.coupled or len(node.parents) != 2:
        return node
    if rule := _softmax_rule(node):  # Far from normal: a function of it must still see the logits.
        return dataclasses.replace(node, rule=rule)
    rule = _normalise_rule(node)
    return Node(node.shape, node.dtype, rule=rule) if rule else node


def centred(node: Node) -> _Rows | None:
    """The rows, if ``node`` is ``x`` less their means."""
    if node.op != "sub" or len(node.parents) != 2:
        return None
    x, mean = node.args
    rows = _mean(mean)
    fits = rows and _unshaped(rows.x) is _unshaped(x) and x.shape == node.shape
    return rows if rows and fits and _broadcasts_back(_scalar_path(mean)[0], rows, node) else None


def centring(node: Node, resolve: Resolve) -> Random | None:
    rows = centred(node)
    return by_rows(centre, resolve(rows.x), rows.axes, node.shape) if rows else None


def _softmax_rule(node: Node) -> Callable[[Resolve], Random] | None:
    if node.op != "div" or node.args[0].op != "exp":
        return None
    powers, (path, end) = node.args[0], _scalar_path(node.args[1])
    rows = _summed(end)
    if not rows or rows.x is not powers or any(step.op not in ops.LAYOUTS for step in path):
        return None
    if powers.shape != node.shape or not _broadcasts_back(path, rows, node):
        return None
    logits = powers.args[0]
    if logits.op == "sub" and len(logits.parents) == 2:
        x, shift = logits.args
        if x.shape == node.shape and all(not shift.shape or shift.shape[i] == 1 for i in rows.axes):
            logits = x
    return lambda resolve: by_rows(softmax, resolve(logits), rows.axes, node.shape)


def _normalise_rule(node: Node) -> Callable[[Resolve], Random] | None:
    """``u * g(sum(u**2))`` for any ``g``, where ``u`` may be centred."""
    if node.op not in ("mul", "div"):
        return None
    u, factor = node.args
    if node.op == "mul" and math.prod(u.shape) < math.prod(factor.shape):
        u, factor = factor, u
    (path, end), about_mean = _scalar_path(factor), centred(u)
    if rows := _squared(_summed(end)):
        is_same = _unshaped(rows.x) is _unshaped(u) or (
            about_mean and centred(rows.x) == about_mean and rows.axes == about_mean.axes
        )
        if not is_same or (about_mean and rows.axes != about_mean.axes):
            return None
        rows, divisor = about_mean or rows, 1
    elif about_mean and _fast_variance(end) == about_mean:
        rows, divisor = about_mean, about_mean.length
    else:
        return None
    if rows.length < _MIN_ROW or u.shape != node.shape or not _broadcasts_back(path, rows, node):
        return None
    # The factor as a scalar function of the sum of squares.
    g = squares = Node((), node.dtype)
    g = elementwise(lax.div_p, g, np.float32(divisor))
    for step in (step for step in reversed(path) if step.op not in ops.LAYOUTS):
        g = Node(
            (), step.dtype, step.primitive, [g if is_node(a) else a for a in step.args], step.params
        )
    if node.op == "div":
        g = elementwise(lax.integer_pow_p, g, y=-1)
    if not any(step.op in ("sqrt", "rsqrt", "pow") for step in path):
        return None
    rule = functools.partial(normalise, *Formula.of(g, [squares]), bool(about_mean))
    return lambda resolve: by_rows(rule, resolve(rows.x), rows.axes, node.shape)


def _scalar_path(node: Node) -> tuple[list[Node], Node]:
    """The layouts and scalar functions that lead to ``node``, last first, and their start."""
    path = []
    while len(node.parents) == 1 and (node.op in ops.LAYOUTS or node.root is not node):
        if any(np.ndim(arg) for arg in node.args if not is_node(arg)):
            break
        path.append(node)
        node = node.parents[0]
    return path, node


def _summed(node: Node) -> _Rows | None:
    is_sum = node.op == "reduce_sum" and node.params["axes"]
    return _Rows(node.args[0], tuple(sorted(node.params["axes"]))) if is_sum else None


def _squared(rows: _Rows | None) -> _Rows | None:
    return _Rows(rows.x.args[0], rows.axes) if rows and rows.x.op == "square" else None


def _mean(node: Node) -> _Rows | None:
    path, end = _scalar_path(node)
    rows, steps = _summed(end), [step for step in path if step.op not in ops.LAYOUTS]
    if not rows or len(steps) != 1 or steps[0].op != "div":
        return None
    return rows if constant(steps[0].args[1]) == rows.length else None


def _fast_variance(node: Node) -> _Rows | None:
    """The rows, if ``node`` is ``mean(x**2) - mean(x)**2``."""
    if node.op != "sub" or len(node.parents) != 2 or node.args[1].op != "square":
        return None
    first, second = node.args[0], node.args[1].args[0]
    rows = _mean(second)
    keeps_order = all(s.op != "transpose" for x in (first, second) for s in _scalar_path(x)[0])
    is_same = rows and _squared(_mean(first)) == rows and first.shape == second.shape
    return rows if is_same and keeps_order else None


def _unshaped(node: Node) -> Node:
    while node.op == "reshape":
        node = node.args[0]
    return node


def _broadcasts_back(path: Sequence[Node], rows: _Rows, user: Node) -> bool:
    """Whether ``path`` brings a statistic of each row back to that row's elements."""
    shape = [1 if axis in rows.axes else size for axis, size in enumerate(rows.x.shape)]
    labels = expected = np.arange(math.prod(shape)).reshape(shape)
    if not path or labels.size != math.prod(path[-1].parents[0].shape):
        return not path and labels.size == 1
    labels = labels.reshape(path[-1].parents[0].shape)
    for step in reversed(path):
        if step.op == "transpose":
            labels = labels.transpose(step.params["permutation"])
        elif step.op == "broadcast_in_dim":
            kept = dict(zip(step.params["broadcast_dimensions"], labels.shape, strict=True))
            labels = labels.reshape([kept.get(axis, 1) for axis in range(len(step.shape))])
            labels = np.broadcast_to(labels, step.shape)
        else:
            labels = labels.reshape(step.shape)
    if user.shape == rows.x.shape:
        return bool((labels == expected).all())
    arrived = np.broadcast_to(labels, user.shape).reshape(rows.x.shape)
    return bool((arrived == expected).all())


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
