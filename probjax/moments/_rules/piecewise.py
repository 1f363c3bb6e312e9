"""What the text of an elementwise formula says about its graph: degree, kinks and jumps."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._jaxpr import bodies, internals, opened
from probjax.distributions import safe_divide
from probjax.moments._core import ops
from probjax.moments._core.nodes import Formula, Step

# Operations that switch between two smooth branches, and the branches: where the first argument is
# below the second, or below 0, and where it is above.
_BRANCHES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "max": (lambda a, b: b, lambda a, b: a),
    "min": (lambda a, b: a, lambda a, b: b),
    "abs": (jnp.negative, lambda a: a),
    "sign": (lambda a: -jnp.ones_like(a), jnp.ones_like),
    "gt": (lambda a, b: False, lambda a, b: True),
    "ge": (lambda a, b: False, lambda a, b: True),
    "lt": (lambda a, b: True, lambda a, b: False),
    "le": (lambda a, b: True, lambda a, b: False),
}
_LINEAR = {"add", "add_any", "sub", "neg", "max", "min", "abs", "select_n", "stop_gradient"}
_MAX_NESTING, _MAX_SWITCHES = 2, 8


class Piecewise:
    """The smooth pieces of a formula, as a function of some of its values, by default the first.

    Attributes:
        degrees: The degree of each value as a polynomial between the switches, or infinity.
        switches: The steps that have a kink or a jump.
        located: Those whose place can be solved for.
        has_ties: Whether the result at a single point can differ from that on both sides.
    """

    def __init__(self, formula: Formula, variables: Collection[int] = (0,)) -> None:
        self.formula, self.steps = formula, dict(formula.numbered)
        count = formula.num_inputs + formula.num_operands
        self.degrees: list[float] = [int(i in variables) for i in range(count)]
        self.inner: list[frozenset[int]] = [frozenset()] * count  # The switches under each value.
        self.switches: list[int] = []
        self.located: list[int] = []
        self.has_ties = False
        for slot, step in formula.numbered:
            self._add(slot, step)
        self.degree = self.degrees[-1]

    def _add(self, slot: int, step: Step) -> None:
        degrees = [self.degrees[i] for i in step.args]
        inner = frozenset().union(*(self.inner[i] for i in step.args))
        to_integer = step.op == "convert_element_type" and jnp.issubdtype(step.dtype, jnp.integer)
        if max(degrees) and (step.op in _BRANCHES or step.op in ops.STAIRS or to_integer):
            self.switches.append(slot)
            is_simple = len(inner) <= _MAX_NESTING and inner <= set(self.located)
            has_room = len(self.located) < _MAX_SWITCHES
            if step.op in _BRANCHES and max(degrees) == 1 and is_simple and has_room:
                self.located.append(slot)
            inner |= {slot}
        is_test = step.op in ("eq", "ne") and len(set(step.args)) == 2
        self.has_ties |= bool(max(degrees)) and (is_test or step.op == "sign")
        self.degrees.append(_degree(step, degrees))
        self.inner.append(inner)

    @property
    def has_hidden_jumps(self) -> bool:
        hidden = (self.steps[slot].op for slot in self.switches if slot not in self.located)
        return not set(hidden) <= {"max", "min", "abs"}

    @property
    def is_activation(self) -> bool:
        """Whether this is one of JAX's activation functions, scaled and shifted in any way."""
        signatures: list[Any] = [0] + [None] * (len(self.degrees) - len(self.steps) - 1)
        for step in self.formula.steps:
            signatures.append(_signature(step.op, [signatures[i] for i in step.args]))
        return self.degree == math.inf and signatures[-1] in _activations()

    def branches(self, sides: dict[int, bool]) -> dict[int, Callable[..., Array]]:
        """Replacements for steps, which keep each switch on the given side."""

        def branch(step: Step, above: bool, *args: Any) -> Array:
            arrays = jnp.broadcast_arrays(*args)
            dtype = bool if step.op in ops.COMPARISONS else jnp.result_type(*arrays)
            chosen = jnp.asarray(_BRANCHES[step.op][above](*arrays), dtype)
            return jnp.broadcast_to(chosen, arrays[0].shape)

        return {s: functools.partial(branch, self.steps[s], above) for s, above in sides.items()}

    def gap(self, slot: int, results: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
        """What a switch compares with 0, and its slope."""
        first, second = [*(results[i] for i in self.steps[slot].args), (0.0, None)][:2]
        slopes = [0.0 if slope is None else slope for _, slope in (first, second)]
        return first[0] - second[0], slopes[0] - slopes[1]

    def breakpoints(self, values: Sequence[Any]) -> Iterator[Array]:
        """The offsets from ``values[0]`` of kinks, jumps and the centres of curves."""
        tangent = jnp.ones_like(values[0])
        for slot in self.located:
            under = sorted(self.inner[slot] - {slot})
            for sides in itertools.product((False, True), repeat=len(under)):
                branches = self.branches(dict(zip(under, sides, strict=True)))
                yield _zero(*self.gap(slot, self.formula.tangents(values, tangent, branches)))
        curves = (s for i, s in self.steps.items() if self.degrees[i] > 1 and s.op not in _LINEAR)
        arguments = {i for step in curves if step.op != "mul" for i in step.args}
        centres = sorted(i for i in arguments if self.degrees[i] == 1 and not self.inner[i])
        if centres and self.degree == math.inf:
            results = self.formula.tangents(values, tangent)
            yield from (_zero(*results[i]) for i in centres[:_MAX_SWITCHES])


def _zero(value: Array, slope: Array) -> Array:
    return -safe_divide(jnp.where(jnp.isfinite(value), value, 0), slope)


def _degree(step: Step, degrees: list[float]) -> float:
    if not max(degrees) or step.op == "sign" or not jnp.issubdtype(step.dtype, jnp.floating):
        return 0
    if step.op in _LINEAR or (step.op == "div" and not degrees[1]):
        return max(degrees)
    if step.op == "mul":
        return sum(degrees)
    power = 2 if step.op == "square" else dict(step.params).get("y", -1)
    return power * degrees[0] if power > 0 else math.inf


def _signature(op: str, args: Sequence[int | None]) -> int | None:
    """A hash of the nonlinear steps up to ``op``, from those of its arguments. None if certain."""
    uncertain = sorted(arg for arg in args if arg is not None)
    is_affine = op in ("add", "sub", "neg", "mul") or (op == "div" and args[1] is None)
    if len(uncertain) == 1 and (is_affine or op in internals.IDENTITIES):
        return uncertain[0]
    return hash((op, *uncertain)) if uncertain else None


@functools.cache
def _activations() -> frozenset[int]:
    """The signatures of the functions that few nodes are enough for, as this JAX writes them."""

    def of(jaxpr: Any, args: Sequence[int | None]) -> list[Any]:
        known = dict(zip(map(id, opened(jaxpr)[0].invars), args, strict=True))
        for eqn in jaxpr.eqns:
            op, given = eqn.primitive.name, [known.get(id(atom)) for atom in eqn.invars]
            found = of(bodies(eqn)[0], given) if op in internals.CALLS else [_signature(op, given)]
            known.update(zip(map(id, eqn.outvars), found, strict=True))
        return [known.get(id(atom)) for atom in opened(jaxpr)[0].outvars]

    nn, exact_gelu = jax.nn, functools.partial(jax.nn.gelu, approximate=False)
    functions: list[Any] = [nn.tanh, nn.sigmoid, lax.erf, nn.silu, nn.gelu, exact_gelu, nn.mish]
    functions += [nn.softplus, nn.log_sigmoid, nn.elu, nn.selu, nn.celu]
    x = jax.ShapeDtypeStruct((2,), jnp.float32)
    return frozenset(of(jax.make_jaxpr(f)(x), [0])[0] for f in functions)
