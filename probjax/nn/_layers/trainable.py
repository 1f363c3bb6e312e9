"""Any distribution or bijector as a module, with its parameters stored unconstrained."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from probjax._checks import describe, is_traced, wide_dtype
from probjax._promotion import standard_promotion, standard_promotion_in_methods
from probjax._sharing import repeat, unrepeat
from probjax.bijectors import Bijector, OntoInterval, transform_to
from probjax.constraints import (
    Constraint,
    IntervalSet,
    log_weights,
    real,
    unwrap_independent,
    weights,
)
from probjax.distributions import (
    Batched,
    Bounded,
    Distribution,
    TransformedDistribution,
    TruncatedNormal,
)
from probjax.nn._network.state import Fixed

_T = TypeVar("_T", bound=Distribution | Bijector)
_Visit: TypeAlias = Callable[[str, Array, Constraint], Array]

_ORDERED = ("low", "peak", "high")  # Parameters that must stay in this order.


@standard_promotion_in_methods
class Trainable(nnx.Module, Generic[_T]):
    """A distribution or a bijector with trainable parameters. Calling it gives the current one.

    Attributes:
        raw: The unconstrained parameters, by name.
    """

    def __init__(self, initial: _T, names: Iterable[str]) -> None:
        raw, pins = {}, {}

        def store(name: str, value: Array, constraint: Constraint) -> Array:
            raw[name], pins[name] = _unconstrain(name, value, constraint)
            return value

        _rebuild(unrepeat(initial), store, frozenset(names))  # A shared matrix trains as one.
        self.raw = nnx.data({name: nnx.Param(x) for name, x in raw.items()})
        self.pins = nnx.data({name: Fixed(x) for name, x in pins.items() if x is not None})
        self.initial = Fixed(initial)

    def __call__(self) -> _T:
        return self._at({name: x.get_value() for name, x in self.raw.items()})

    def _at(self, raw: dict[str, Array]) -> _T:
        def load(name: str, value: Array, constraint: Constraint) -> Array:
            pins = self.pins[name].get_value() if name in self.pins else None
            return _constrain(raw[name], pins, constraint)

        return _rebuild(jax.lax.stop_gradient(self.initial.get_value()), load, frozenset(self.raw))

    def distribution(self) -> Distribution:
        """The current distribution, if it was made from one."""
        return self._of_kind(Distribution)

    def bijector(self) -> Bijector:
        """The current bijector, if it was made from one."""
        return self._of_kind(Bijector)

    def _of_kind(self, kind: type) -> Any:
        if not isinstance(initial := self.initial.get_value(), kind):
            raise TypeError(
                f"this Trainable holds a {type(initial).__name__}, not a {kind.__name__}"
            )
        return self()

    def __repr__(self) -> str:
        return f"Trainable({type(self.initial.get_value()).__name__}: {', '.join(self.raw)})"

    __str__ = __repr__


@standard_promotion
def trainable(
    initial: _T, *, fixed: str | Iterable[str] = (), train_bounds: bool = False
) -> Trainable[_T]:
    """Makes a distribution or a bijector trainable, by storing its parameters unconstrained.

    Counts, other integers and data, such as a process's points, stay fixed. So does an entry that
    is infinite, or on the edge of its set, such as a probability of 0, and a parameter that could
    move the inputs of a map out of its domain. A parameter that was broadcast trains for each
    member apart, but a matrix that was given once stays tied.

    >>> from probjax import Gamma
    >>> model = trainable(Gamma(2.0, 1.0), fixed="rate")
    >>> model
    Trainable(Gamma: concentration)
    >>> float(model().mean())
    2.0

    Args:
        initial: A distribution or a bijector, which may be made of others.
        fixed: Parameters or parts to leave as they are, by their paths, such as
            ``"components.scale"`` or ``"mixing"``.
        train_bounds: Whether to train the bounds of truncation, of censoring and of an
            ``Interval`` or ``SoftClip``, which are usually known.

    Returns:
        A module that starts as ``initial``, and whose parameters stay valid under any update.
    """
    if not isinstance(initial, Distribution | Bijector):
        raise TypeError(f"trainable: initial must be a distribution or a bijector, got {initial!r}")
    paths = [fixed] if isinstance(fixed, str) or not isinstance(fixed, Iterable) else list(fixed)
    free = _trained_by_default(initial, train_bounds)
    for path in paths:
        covered = [name for name in free if f"{name}.".startswith(f"{path}.")]
        if not covered:
            raise ValueError(
                f"trainable: each of fixed must lead to one of {[*free]}, got {path!r}"
            )
        free |= dict.fromkeys(covered, False)
    model = Trainable(initial, (name for name, is_free in free.items() if is_free))
    if isinstance(initial, Distribution) and _has_partial_map(initial):
        return Trainable(initial, _domain_preserving(model))
    return model


def _has_partial_map(d: Any) -> bool:
    partial = isinstance(d, TransformedDistribution) and bool(d._domain_checks())
    return partial or any(map(_has_partial_map, d._parts.values()))


def _domain_preserving(model: Trainable) -> list[str]:
    """The parameters that cannot move a map's inputs out of its domain, found by moving each."""
    raw = {name: x.get_value() for name, x in model.raw.items()}
    validity = jax.jit(lambda raw: model._at(raw)._validity())

    def stays_valid(name: str, step: float) -> bool:
        ok = validity(raw | {name: raw[name] + step})
        return ok is None or is_traced(ok) or bool(ok.all())

    return [name for name in raw if all(stays_valid(name, step) for step in (-10.0, 10.0))]


def _is_node(value: Any) -> bool:
    return isinstance(value, Batched | Bijector | Constraint)


def _map_children(f: Callable[[str, Any], Any], node: Any, prefix: str) -> Any:
    """Applies ``f(path, child)`` to the parts of ``node``, and to its undeclared arrays."""
    names = [
        n for n, field in node._fields.items() if not (field.static or n in node.arg_constraints)
    ]

    def apply(path: Any, child: Any) -> Any:
        name = prefix + jax.tree_util.keystr(path, simple=True, separator=".")
        return child if isinstance(child, Constraint) else f(name, child)

    children = {name: vars(node)[name] for name in names}
    return node._replace(**jax.tree.map_with_path(apply, children, is_leaf=_is_node))


def _trained_by_default(node: Any, train_bounds: bool, prefix: str = "") -> dict[str, bool]:
    """The path of each parameter, and whether it is trained unless the user says otherwise."""
    free = {prefix + name: not c.is_discrete for name, c in node.arg_constraints.items()}
    free |= {prefix + name: False for name in getattr(node, "_data_params", ())}
    if isinstance(node, Bounded | TruncatedNormal | OntoInterval):
        movable = train_bounds and not (isinstance(node, Bounded) and node.support.is_discrete)
        free |= {f"{prefix}low": movable, f"{prefix}high": movable}

    def note(name: str, child: Any) -> None:
        if _is_node(child):
            free.update(_trained_by_default(child, train_bounds, f"{name}."))
        else:
            free[name] = bool(jnp.issubdtype(jnp.result_type(child), jnp.floating))

    _map_children(note, node, prefix)
    return free


def _rebuild(node: Any, visit: _Visit, names: frozenset[str], prefix: str = "") -> Any:
    """``node`` with each parameter in ``names`` replaced by ``visit(path, value, its set)``.

    The set of a parameter follows from the new values of those before it.
    """

    def replace(name: str, child: Any) -> Any:
        if _is_node(child):
            return _rebuild(child, visit, names, f"{name}.")
        return visit(name, jnp.asarray(child), real) if name in names else child

    node = _map_children(replace, node, prefix)
    pending = [name for name in node.arg_constraints if prefix + name in names]
    while pending:
        name = pending.pop(0)
        value = visit(prefix + name, vars(node)[name], _allowed(node, name, pending))
        node = repeat(node, name, value, jnp.shape(vars(node)[name]))
    return node


def _allowed(node: Any, name: str, pending: list[str]) -> Constraint:
    """Where a parameter may go, given all the others except those ``pending``."""
    constraint = node.arg_constraints[name]
    further = node._further_constraints()
    if name not in _ORDERED or "high" not in further:
        return further.get(name, constraint)
    # Any of these may be fixed, so a rule such as `high > low` has to work in both directions.
    low, high = constraint.low, constraint.high
    for other in _ORDERED:
        if other in node.arg_constraints and other not in (name, *pending):
            if _ORDERED.index(other) < _ORDERED.index(name):
                low = jnp.maximum(low, vars(node)[other])
            else:
                high = jnp.minimum(high, vars(node)[other])
    return IntervalSet(low, high)


def _edges(constraint: Constraint) -> tuple[Any, Any] | None:
    """The ends of the range of each entry, if entries can be mapped one by one."""
    inner = unwrap_independent(constraint)
    if isinstance(inner, IntervalSet):
        return inner.low, inner.high
    if type(inner) is type(weights):
        return 0.0, math.inf
    return (-math.inf, math.inf) if type(inner) is type(log_weights) else None


def _unconstrain(name: str, value: Array, constraint: Constraint) -> tuple[Array, Array | None]:
    """The raw form of ``value``, and -1 or 1 for each entry that is pinned to an edge."""
    # An update of 1e-3 is lost in bfloat16, so the raw form is kept wider.
    value = jnp.asarray(value, wide_dtype(value.dtype))
    raw, pins = transform_to(constraint).inverse(value), None
    if edges := _edges(constraint):
        pins = (value == edges[1]).astype(jnp.int8) - (value == edges[0])
        raw = jnp.where(pins == 0, raw, 0)
    if not is_traced(raw) and not jnp.isfinite(raw).all():
        raise ValueError(
            f"trainable: {name} must be {constraint}, and not on the edge of that set, "
            f"got {describe(value)}"
        )
    return raw, pins


def _constrain(raw: Array, pins: Array | None, constraint: Constraint) -> Array:
    if pins is not None and type(constraint) is type(weights):  # Their sum must not overflow.
        return jax.nn.softmax(raw, where=pins == 0)
    value = transform_to(constraint)(raw)
    if pins is not None and (edges := _edges(constraint)):
        value = jnp.where(pins < 0, edges[0], jnp.where(pins > 0, edges[1], value))
    return value
