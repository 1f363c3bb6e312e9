"""Builds expressions in one spelling, and picks the rule that resolves each."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from probjax._checks import Shape
from probjax._jaxpr import bind
from probjax.moments._core import ops
from probjax.moments._core.nodes import Formula, Node, between, constant, elementwise, is_node
from probjax.moments._core.random import Random, UnsupportedError
from probjax.moments._rules.binary import affine, curve_of_product, join
from probjax.moments._rules.coupled import by_sigma_points, region
from probjax.moments._rules.extrema import reduction
from probjax.moments._rules.linear import summation
from probjax.moments._rules.movement import movement
from probjax.moments._rules.normalization import centring, recognised
from probjax.moments._rules.unary import chain

_MAX_DEPTH = 64  # Resolving recurses, so it is not put off for longer.


def resolve(x: Any) -> Any:
    """The moments of a node, found once. A certain array is returned as it is."""
    if not is_node(x):
        return x
    if x.value is None:
        x.value = _moments(x)
    return x.value


def _moments(node: Node) -> Random:
    if node.rule:
        return node.rule(resolve)
    if node.op in ops.MOVEMENTS:
        return movement(node.primitive, list(map(resolve, node.args)), node.params)
    if node.is_affine and sum(map(is_node, node.args)) == 1:
        return affine(node, resolve)
    if node.coupled and (result := centring(node, resolve) or region(node, resolve)):
        return result
    if node.op == "reduce_sum":
        return summation(node.primitive, [resolve(node.args[0])], node.params)
    if node.op == "reduce_prod" or node.op in ops.ALONG:
        return by_sigma_points(node, node.args[0], resolve)
    if node.op in ops.REDUCTIONS:
        return reduction(node.op, node.args[0], node.params, resolve)
    if node.root is node:
        return join(node, resolve)
    return curve_of_product(node, resolve) or chain(node, resolve)


def known_outcome(test: Any) -> Any:
    """The outcome of a test that noise cannot change, as in checks of arguments; else ``None``."""
    if not is_node(test):
        return test
    if test.op in ("and", "or", "not") or test.op in ops.LAYOUTS:
        args = list(map(known_outcome, test.args))
        is_known = all(arg is not None for arg in args)
        return bind(test.primitive, args, test.params)[0] if is_known else None
    if test.op not in ops.COMPARISONS | {"eq", "ne", "is_finite"} or len(test.parents) != 1:
        return None
    x, bound = test.parents[0], constant(test.args[-1], 1)
    is_sign = test.op in ("ge", "lt") and bound == 0 and x.positive
    if x.is_float and (all(arg is x for arg in test.args) or math.isinf(bound) or is_sign):
        formula, operands = Formula.of(test, [x])
        return formula(resolve(x).mu, *operands)
    return None


def identity(x: Any) -> Any:
    """A key that is the same for the same value."""
    value = constant(x) if isinstance(x, np.ndarray | np.generic | int | float) else None
    return id(x) if value is None else (jnp.result_type(x), repr(value))


@dataclasses.dataclass
class Builder:
    """Makes each distinct expression once, so that a repeated one is known to be the same."""

    made: dict[Any, Node] = dataclasses.field(default_factory=dict)

    def node(self, written: Node) -> Node:
        """The node to use for an operation as the jaxpr has it."""
        op, args, params = written.op, written.args, written.params
        if _changes_nothing(written):
            return args[0]
        if (op == "integer_pow" and params["y"] == 2) or (op == "mul" and args[0] is args[1]):
            return self.node(Node(written.shape, written.dtype, lax.square_p, args[:1]))
        if op == "clamp":
            low, x, high = map(self.commuted, args)
            return self._apply(lax.min_p, self._apply(lax.max_p, x, low), high)
        if op in ("reduce_max", "reduce_min") or (op in ops.ELEMENTWISE and not written.is_affine):
            commuted = [self.commuted(arg) for arg in args]
            if op != "mul" or len({arg.root for arg in commuted}) == 1:
                args = commuted
        node = Node(written.shape, written.dtype, written.primitive, args, params)
        return self._regrouped(node) or self._made(node)

    def _made(self, node: Node) -> Node:
        args = tuple(map(identity, node.args))
        key = node.primitive, args, tuple(node.params.items()), node.shape
        if key not in self.made:
            if node.needs_whole_numbers and not node.coupled:
                raise UnsupportedError("its argument is an uncertain integer")
            # The node keeps its arguments, and so their ids, alive.
            self.made[key, "as written"], self.made[key] = node, recognised(node)
            if node.depth > _MAX_DEPTH:
                resolve(self.made[key])
        return self.made[key]

    def _apply(self, primitive: Any, *args: Any, dtype: Any = None) -> Any:
        if not any(map(is_node, args)):
            return bind(primitive, args, {})[0]
        return self._made(elementwise(primitive, *args, dtype=dtype))

    def _regrouped(self, node: Node) -> Node | None:
        primitive, args = node.primitive, node.args
        if len(args) != 2 or not all(is_node(arg) and arg.is_float for arg in args):
            return None
        if primitive.name in ops.COMPARISONS and args[0].root is not args[1].root:
            gap = self._apply(lax.sub_p, *args)
            return self._apply(primitive, gap, np.float32(0), dtype=node.dtype)
        # Flax normalises as `(x - mean) * (rsqrt(var) * scale)`: the first two belong together.
        x, rest = args
        if primitive.name == rest.op == "mul":
            statistic, scale = rest.args
            is_of_x = is_node(statistic) and statistic.pooled and statistic.base is x.base
            if is_of_x and not (is_node(scale) and scale.base is x.base):
                return self._apply(primitive, self._apply(primitive, x, statistic), scale)
        return None

    def commuted(self, x: Any) -> Any:
        """``move(f(root))`` as ``f(move(root))``, so that a chain goes on after it."""
        if not is_node(x) or x.curved or x.root.op not in ops.MOVEMENTS:
            return x
        if (key := (x, "commuted")) not in self.made:
            if x.root is x:
                self.made[key] = self._moved_first(x)
            else:
                root = self.commuted(x.root)
                self.made[key] = x if root is x.root else self._redone(x, root, lambda a: a)
        return self.made[key]

    def _moved_first(self, x: Node) -> Node:
        inner, *others = self.commuted(x.args[0]), *x.args[1:]
        if not is_node(inner) or not inner.curved or inner.pooled or any(map(is_node, others)):
            return x
        fill = others[0] if x.op == "pad" else x.params.get("fill_value")
        is_no_larger = math.prod(x.shape) <= math.prod(inner.shape)
        is_selection = ops.MOVEMENTS[x.op] == slice(1) and is_no_larger
        if inner.root.shape != inner.shape or not (is_selection or x.op == "pad"):
            return x

        def filled(whole: Any, value: int) -> tuple[list[Any], dict[str, Any]]:
            """The arguments and the parameters that move another array, with this in the gaps."""
            if x.op == "pad":
                return [whole, np.asarray(value, whole.dtype)], dict(x.params)
            return [whole, *others], {**x.params, **({} if fill is None else {"fill_value": value})}

        def move(operand: Any, value: int = 1) -> Any:
            return bind(x.primitive, *filled(jnp.broadcast_to(operand, inner.shape), value))[0]

        root = self._made(Node(x.shape, inner.root.dtype, x.primitive, *filled(inner.root, 1)))
        top = self._redone(inner, root, lambda a: move(a) if np.ndim(a) else a, x.shape)
        if fill is None:
            return top
        cases = [move(True, 0), jnp.asarray(fill, x.dtype), top]
        return self._made(Node(x.shape, x.dtype, lax.select_n_p, cases))

    def _redone(
        self, top: Node, root: Node, change: Callable[[Any], Any], shape: Shape | None = None
    ) -> Node:
        """The chain that ends in ``top``, on another root and with its operands changed."""
        new = {top.root: root}
        for step in between(top, [top.root]):
            args = [new[arg] if is_node(arg) else change(arg) for arg in step.args]
            size = step.shape if shape is None else shape
            new[step] = self._made(Node(size, step.dtype, step.primitive, args, step.params))
        return new[top]


def _changes_nothing(node: Node) -> bool:
    op, first = node.op, node.args[0]
    if not is_node(first) or first.shape != node.shape:
        return False
    if op == "convert_element_type":  # Moments are computed in float32 or wider in any case.
        return first.dtype == node.dtype or (first.is_float and node.is_float)
    if op in ("add", "sub"):
        return constant(node.args[1]) == 0
    if op == "reshape":
        return node.params["dimensions"] is None
    return op in ("broadcast_in_dim", "reduce_precision", "slice")
