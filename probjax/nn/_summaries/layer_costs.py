"""Divides the FLOPs of one pass among the layers of a model.

A copy of the model leaves a mark in the jaxpr wherever a layer's call starts or ends. A mark is a
side effect, so it stays inside its loop and keeps its order through ``propagate``, which name
scopes do not survive.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from probjax._jaxpr import bodies, internals, walk
from probjax.cost import Size, Step, UnknownCostError, Unknowns, Unroller, counting, total, values
from probjax.distributions import Distribution, Joint
from probjax.moments import register_rule
from probjax.nn._bayesian.module import Bayesian
from probjax.nn._layers.sequential import StochasticSequential
from probjax.nn._layers.wrapper import Wrapper
from probjax.nn._network.blueprint import Blueprint, leaves_of
from probjax.nn._network.state import is_module, variables_of

# The calls that lead to a call: for each, the layer's name and how often its caller has called it.
Place: TypeAlias = tuple[tuple[str, int], ...]


@dataclasses.dataclass(frozen=True)
class Row:
    """One call of a layer. Its figures include those of the layers inside it.

    Attributes:
        name: Its path in the model.
        kind: The name of its class or function.
        depth: 0 for the model, 1 for its layers, and so on.
        inputs: The shapes of the arrays among its arguments.
        outputs: The same for its output.
        parameters: The numbers that train, of which a random weight has two.
        flops: For a ``"sample"``, a ``"mean"`` and a ``"moments"`` pass; ``None`` if unknown.
    """

    name: str
    kind: str
    depth: int
    inputs: tuple[tuple[Size, ...], ...]
    outputs: tuple[tuple[Size, ...], ...]
    parameters: int
    flops: dict[str, Size | None]


class Probe:
    """A model whose layers report their calls. With ``marked=False``, only its total is found."""

    def __init__(self, model: nnx.Module, unknowns: Unknowns, marked: bool = True) -> None:
        self.unknowns = unknowns
        self.calls: dict[Place, Row] = {}
        self._marks: dict[str, Place] = {}
        self._starts: set[str] = set()
        self._open: list[tuple[Place, collections.Counter[str]]] = []
        self._model = nnx.clone(model)
        if marked:
            self._instrument(self._model, (), frozenset())

    def costs(self, run: Callable[[Any, Any], Any], example: Any) -> dict[Place, Size | None]:
        """The FLOPs of each call in ``run(model, example)`` that its result needs."""
        self.calls = {}
        with counting(True):
            jaxpr = self.unknowns.trace(lambda x: run(nnx.clone(self._model), x), example)
        steps = list(Unroller(self.unknowns).steps(jaxpr))
        # A call may be traced only for its shapes, or lie in a branch that is counted as a whole.
        branches = (body for step in steps if step.eqn for body in bodies(step.eqn))
        made, hidden = self._started([jaxpr]) | {()}, self._started(branches)
        self.calls = {place: call for place, call in self.calls.items() if place in made}
        owners = _owners(steps, self._marks, values((), jaxpr.invars), values((), jaxpr.outvars))
        shares: dict[Place, list[Any]] = {place: [] for place in ((), *self.calls)}
        for i, owner in owners.items():
            for depth in range(len(owner) + 1):
                shares.setdefault(owner[:depth], []).append(steps[i].cost)
        return {place: None if place in hidden else _known(own) for place, own in shares.items()}

    def _started(self, jaxprs: Iterable[Any]) -> set[Place]:
        """The calls that start in these jaxprs, at any depth."""
        names = {internals.printed_text(eqn) for jaxpr in jaxprs for eqn in walk(jaxpr)}
        return {self._marks[name] for name in names & self._starts}

    def _instrument(
        self, model: Any, path: tuple[str, ...], random: frozenset[int], is_row: bool = True
    ) -> None:
        """Changes a model in place. ``random`` has the ids of the arrays with a posterior."""
        modules = dict(nnx.iter_modules(model))
        for own, module in modules.items():
            name = (*path, *_label(own, modules))
            count = _parameter_count(module, random)
            row = Row("/".join(name), type(module).__name__, 0, (), (), count, {})
            if isinstance(module, Bayesian):
                self._instrument_inside(module, name)
            elif isinstance(module, StochasticSequential | nnx.Sequential):
                for i, layer in enumerate(module.layers):
                    if not isinstance(layer, nnx.Module):
                        label = "/".join((*path, *_label((*own, "layers", i), modules)))
                        kind = getattr(layer, "__name__", type(layer).__name__)
                        module.layers[i] = self._reporting(
                            layer, Row(label, kind, 0, (), (), 0, {})
                        )
            # A wrapper stands for the module that it wraps, and for what it does to the weights.
            is_listed = not isinstance(modules.get(own[:-1]), Wrapper) if own else is_row
            if is_listed and callable(module):
                _override_call(module, self._reporting(type(module).__call__, row, is_method=True))

    def _instrument_inside(self, block: Bayesian, path: tuple[str, ...]) -> None:
        inner = block.mean_model()
        leaves = leaves_of(variables_of(inner))
        random = frozenset(id(leaf.variable) for leaf in leaves if leaf.name in block.priors)
        self._instrument(inner, path, random, is_row=False)
        block._blueprint = Blueprint.of(inner)

    def _reporting(self, f: Any, row: Row, is_method: bool = False) -> Callable[..., Any]:
        @functools.wraps(f, updated=())
        def reporting(*args: Any, **kwargs: Any) -> Any:
            inputs = args[is_method:], {name: x for name, x in kwargs.items() if name != "key"}
            place: Place = ()
            if self._open:
                caller, counts = self._open[-1]
                place = (*caller, (row.name, counts[row.name]))
                counts[row.name] += 1
            seen = dataclasses.replace(row, depth=len(place), inputs=self._shapes(inputs))
            self.calls[place] = seen
            self._starts.add(self._mark(place))
            self._open.append((place, collections.Counter()))
            try:
                result = jax.tree.map(_at_boundary, f(*args, **kwargs), is_leaf=is_module)
            finally:
                self._open.pop()
            self._mark(place[:-1])
            is_pair = type(result) is tuple and len(result) == 2 and isinstance(result[1], Mapping)
            outputs = self._shapes(result[0] if is_pair and "key" in kwargs else result)
            self.calls[place] = dataclasses.replace(seen, outputs=outputs)
            return result

        return reporting

    def _mark(self, place: Place) -> str:
        name = f"probjax.layer{len(self._marks)}"
        self._marks[name] = place
        jax.debug.print(name)  # It never runs.
        return name

    def _shapes(self, tree: Any) -> tuple[tuple[Size, ...], ...]:
        """Those of arrays, and for a distribution that of a draw."""
        shapes = (
            x.batch_shape + x.event_shape if isinstance(x, Distribution) else x.shape
            for x in jax.tree.leaves(tree, _is_plain_distribution)
            if isinstance(x, Array | Distribution)
        )
        return tuple(tuple(map(self.unknowns.size, shape)) for shape in shapes)


def _override_call(module: nnx.Module, method: Callable[..., Any]) -> None:
    """Gives one module another ``__call__``, in a subclass, so that copies of it keep that."""
    cls = type(module)
    options = {"pytree": False} if jax.tree_util.all_leaves([module]) else {}  # Not inherited.
    subclass = type(cls.__name__, (cls,), {"__call__": method}, **options)
    object.__setattr__(module, "__class__", subclass)


def _parameter_count(module: nnx.Module, random: frozenset[int]) -> int:
    """The numbers that train in a module, with two for each in the ``random`` variables."""
    leaves = (x for x in leaves_of(variables_of(module)) if isinstance(x.variable, nnx.Param))
    return sum(int(np.size(x.value)) * (1 + (id(x.variable) in random)) for x in leaves)


def _label(path: tuple[Any, ...], modules: Mapping[tuple[Any, ...], Any]) -> list[str]:
    """A path, in which the layers of a ``StochasticSequential`` go by their names."""
    parts: list[str] = []
    for i, step in enumerate(path):
        holder = modules.get(path[: i - 1]) if i and path[i - 1] == "layers" else None
        if isinstance(holder, StochasticSequential):
            parts[-1] = holder.names[step]
        elif not isinstance(modules.get(path[:i]), Wrapper):
            parts.append(str(step))
    return parts


def _is_plain_distribution(x: Any) -> bool:
    return isinstance(x, Distribution) and not isinstance(x, Joint)


_boundary = internals.identity_primitive("probjax_boundary")
register_rule(_boundary)(lambda x: x)


def _at_boundary(x: Any) -> Any:
    """An identity at which ``propagate`` does the elementwise work that it has deferred."""
    if isinstance(x, Array) and x.ndim and jnp.issubdtype(x.dtype, jnp.floating):
        return _boundary.bind(x)
    return x


def _owners(
    steps: list[Step], marks: Mapping[str, Place], inputs: list[Hashable], results: list[Hashable]
) -> dict[int, Place]:
    """The call to charge for each step that the results need, by its position."""
    place: Place = ()
    places, from_input = [], set(inputs)
    for step in steps:
        place = marks.get(internals.printed_text(step.eqn), place) if step.eqn else place
        places.append(place)
        if not from_input.isdisjoint(step.reads):
            from_input.update(step.writes)

    owners: dict[int, Place] = {}
    first_reader = dict.fromkeys(results, len(steps))
    for i, step in reversed(list(enumerate(steps))):
        if readers := [first_reader[x] for x in step.writes if x in first_reader]:
            # A block prepares the weights of all its layers, each of which pays for its own.
            user = owners.get(min(readers), ())
            is_handed_down = (
                from_input.isdisjoint(step.reads) and user[: len(places[i])] == places[i]
            )
            owners[i] = user if is_handed_down else places[i]
            first_reader.update(dict.fromkeys(step.reads, i))
    return owners


def _known(costs: list[Any]) -> Size | None:
    try:
        return total(costs)
    except UnknownCostError:
        return None
