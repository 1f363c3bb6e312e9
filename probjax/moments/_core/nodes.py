"""Uncertain expressions, deferred until their moments are needed.

Elementwise operations, movements and reductions are only recorded. By the time a result is needed
the whole expression is known, and can be treated as the one function that it is.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from probjax._checks import Shape, is_traced
from probjax._jaxpr import bind, names
from probjax.moments._core import ops
from probjax.moments._core.random import Random, next_order, widened

_MAX_READ = 2**12  # Elements of a certain array that are looked at for their signs.


@dataclasses.dataclass(eq=False)
class Node:
    """An uncertain array: an operation on nodes and certain arrays, or a leaf with a ``value``.

    Attributes:
        rule: Gives the moments of an expression that was recognised as a whole.
        root: The node that this is an elementwise function of.
        curved: Whether that function is not affine.
        pair: For a root, the two other roots that it is an elementwise function of, if any.
        base: The node that this is a function of, reductions and movements included.
        has_curve: Whether there is a curve on the way from ``base``.
        pooled: Whether there is a reduction on that way.
        coupled: Whether such a reduction meets its own input again, or is of curved values and
            goes into a singular function. Then the steps cannot be taken one by one.
        positive: Whether the value cannot be negative. It is given for a leaf.
    """

    shape: Shape
    dtype: Any
    primitive: Any = None
    args: Sequence[Any] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    value: Random | None = None
    rule: "Callable[[Resolve], Random] | None" = None
    positive: bool = False
    order: int = dataclasses.field(default_factory=next_order)

    def __post_init__(self) -> None:
        self.op: str = self.primitive.name if self.primitive else ""
        self.parents: list[Node] = list(dict.fromkeys(filter(is_node, self.args)))
        self.depth: int = 1 + max((p.depth for p in self.parents if p.value is None), default=0)
        self.roots: list[Node] = list(dict.fromkeys(parent.root for parent in self.parents))
        in_chain = self.op in ops.ELEMENTWISE and len(self.roots) == 1
        self.root: Node = self.roots[0] if in_chain else self
        self.curved: bool = in_chain and (not self.is_affine or any(p.curved for p in self.parents))
        self.pair: frozenset[Node] | None = self._find_pair()
        bases = {parent.base for parent in self.parents}
        self.base: Node = bases.pop() if len(bases) == 1 else self
        above = self.parents if self.base is not self else []
        self.has_curve: bool = self.curved or any(parent.has_curve for parent in above)
        self.pooled: bool = self.op in ops.AXIS_MIXING or any(p.pooled for p in above)
        self.coupled: bool = self._is_coupled(above)
        self.positive = self.positive or self._is_positive()

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_affine(self) -> bool:
        """Whether the operation is elementwise, and affine in its uncertain arguments."""
        uncertain = [is_node(arg) for arg in self.args]
        match self.op:
            case "add" | "add_any" | "sub" | "neg" | "stop_gradient":
                return self.dtype != bool
            case "mul":
                return not all(uncertain)
            case "div":
                return self.is_float and not uncertain[1]
            case "select_n":
                return not uncertain[0]
        return self.op == "convert_element_type" and self.is_float

    @property
    def is_singular(self) -> bool:
        """Whether the operation has a pole or an end at 0."""
        return self.op in ops.SINGULAR and not self.is_affine and self.params.get("y", -1) < 0

    @property
    def needs_whole_numbers(self) -> bool:
        """Whether this is a curve of an integer, of which a mean and a variance say too little."""
        counts = (p.root is p and jnp.issubdtype(p.dtype, jnp.integer) for p in self.parents)
        return self.op in ops.ELEMENTWISE and not self.is_affine and any(counts)

    def _is_coupled(self, above: "list[Node]") -> bool:
        if self.op in ops.ALONG or any(parent.coupled for parent in above):
            return True
        if self.op not in ops.ELEMENTWISE or not any(parent.pooled for parent in above):
            return False
        return self.root is self or (self.is_singular and self.root.has_curve)

    def _find_pair(self) -> "frozenset[Node] | None":
        if self.op not in ops.ELEMENTWISE or len(self.roots) == 1 or self.rule:
            return None
        for pair in (root.pair for root in self.roots):
            if pair and all(root in pair or root.pair == pair for root in self.roots):
                return pair
        return frozenset(self.roots) if len(self.roots) == 2 else None

    def _is_positive(self) -> bool:
        if self.op in names("exp square abs logistic sqrt rsqrt"):
            return True
        if self.op == "max":
            return any(map(is_positive, self.args))
        if self.op == "select_n":
            test, *cases = self.args
            is_nan = is_node(test) and test.op == "ne" and test.args[0] is test.args[1]
            return all(map(is_positive, cases[:1] if is_nan else cases))
        if self.op in ops.MOVEMENTS:
            return all(map(is_positive, self.args[ops.MOVEMENTS[self.op]]))
        return self.op in ops.SIGN_KEEPING and all(map(is_positive, self.args))


Resolve: TypeAlias = Callable[[Any], Any]  # From a node to its `Random`. A certain array passes.


def is_node(x: Any) -> bool:
    return isinstance(x, Node)


def is_positive(x: Any) -> bool:
    """Whether a node or an array is known to have no negative element."""
    if is_node(x):
        return x.positive
    return not is_traced(x) and np.size(x) <= _MAX_READ and bool((np.asarray(x) >= 0).all())


def leaf(value: Random, dtype: Any = None, positive: bool = False) -> Node:
    dtype = value.mu.dtype if dtype is None else dtype
    return Node(value.shape, dtype, value=value, positive=positive)


def constant(x: Any, default: Any = None) -> Any:
    """The value of a scalar that is known now, as a Python number."""
    return default if is_node(x) or is_traced(x) or np.ndim(x) else np.asarray(x).item()


def elementwise(primitive: core.Primitive, *args: Any, dtype: Any = None, **params: Any) -> Node:
    """A node for an operation that the jaxpr did not have."""
    shape = jnp.broadcast_shapes(*(arg.shape if is_node(arg) else np.shape(arg) for arg in args))
    dtype = next(filter(is_node, args)).dtype if dtype is None else dtype
    return Node(shape, dtype, primitive, args, params)


def between(top: Node, inputs: Collection[Node]) -> list[Node]:
    """The operations that lead from ``inputs`` to ``top``, in order."""
    found, pending = set(), [top]
    while pending:
        if (node := pending.pop()) not in found and node not in inputs:
            found.add(node)
            pending += node.parents
    return sorted(found, key=lambda node: node.order)


@dataclasses.dataclass(frozen=True)
class Step:
    """One operation of a ``Formula``, whose arguments are positions in its list of values."""

    primitive: core.Primitive
    args: tuple[int, ...]
    params: tuple[tuple[str, Any], ...]
    dtype: Any

    @property
    def op(self) -> str:
        return self.primitive.name

    def __call__(self, *args: Any) -> Array:
        """The result, in float32 or wider whatever the model computes in."""
        if self.op == "stop_gradient":
            return lax.stop_gradient(args[0])
        if self.op not in ops.ELEMENTWISE:
            return bind(self.primitive, args, dict(self.params))[0]
        arrays = list(jnp.broadcast_arrays(*args))
        if floats := [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]:
            dtype = jnp.result_type(*floats)
            arrays = [x.astype(dtype) if any(x is y for y in floats) else x for x in arrays]
        params = dict(self.params)
        if self.op == "mul":  # Its parameters differ between versions, and only set the type.
            return lax.mul(*arrays)
        if self.op == "convert_element_type":
            return widened(arrays[0].astype(params["new_dtype"]))
        return widened(bind(self.primitive, arrays, params)[0])


@dataclasses.dataclass(frozen=True)
class Formula:
    """An expression without its arrays. It can be hashed, so its rule is compiled once.

    Its values are numbered: the uncertain inputs, the certain operands, then the steps' results.
    """

    num_inputs: int
    num_operands: int
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, top: Node, inputs: Sequence[Node]) -> tuple["Formula", list[Any]]:
        """The formula for ``top``, and its certain operands."""
        nodes = between(top, inputs)
        operands = {id(arg): arg for node in nodes for arg in node.args if not is_node(arg)}
        slots = {key: i for i, key in enumerate([*map(id, inputs), *operands, *map(id, nodes)])}
        steps = tuple(
            Step(n.primitive, tuple(slots[id(a)] for a in n.args), tuple(n.params.items()), n.dtype)
            for n in nodes
        )
        return cls(len(inputs), len(operands), steps), list(map(widened, operands.values()))

    @property
    def numbered(self) -> list[tuple[int, Step]]:
        return list(enumerate(self.steps, self.num_inputs + self.num_operands))

    def __call__(self, *values: Any) -> Array:
        results = list(values)
        for step in self.steps:
            results.append(step(*(results[i] for i in step.args)))
        return results[-1]

    def tangents(
        self,
        values: Sequence[Any],
        tangent: Array,
        replace: Mapping[int, Callable[..., Array]] | None = None,
    ) -> list[tuple[Any, Any]]:
        """Every value, and how it moves when the first one does: ``None`` if it does not.

        Unlike ``jax.jvp`` this goes through ``stop_gradient``, as noise does.
        """
        results: list[tuple[Any, Any]] = [(values[0], tangent), *((x, None) for x in values[1:])]
        for slot, step in self.numbered:
            f, args = (replace or {}).get(slot, step), [results[i] for i in step.args]
            results.append(
                lax.stop_gradient(args[0]) if step.op == "stop_gradient" else _jvp(f, args)
            )
        return results


def _jvp(f: Callable[..., Array], args: list[tuple[Any, Any]]) -> tuple[Array, Array | None]:
    moving = {i: pair for i, pair in enumerate(args) if pair[1] is not None}

    def of_moving(*xs: Array) -> Array:
        given = dict(zip(moving, xs, strict=True))
        return f(*(given.get(i, x) for i, (x, _) in enumerate(args)))

    if not moving:
        return of_moving(), None
    primals, tangents = zip(*moving.values(), strict=True)
    value, tangent = jax.jvp(of_moving, primals, tangents)
    return value, tangent if jnp.issubdtype(value.dtype, jnp.floating) else None
