"""Finds softmax and normalisation in expressions, however they were spelled.

Names cannot tell: JAX inlines both. What is not found here takes sigma points, and is slower.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from probjax.moments._core import ops
from probjax.moments._core.nodes import Formula, Node, Resolve, constant, elementwise, is_node
from probjax.moments._core.random import Random
from probjax.moments._rules.normalization import by_rows, centre, normalise, softmax

_MIN_ROW = 16  # The closed form for normalisation is an expansion in one over the row's length.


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
    if rule := _softmax(node):  # Far from normal: a function of it must still see the logits.
        return dataclasses.replace(node, rule=rule)
    rule = _normalise(node)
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


def _softmax(node: Node) -> Callable[[Resolve], Random] | None:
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


def _normalise(node: Node) -> Callable[[Resolve], Random] | None:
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
