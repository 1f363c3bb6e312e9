"""The directed graph of a ``JointNamed``: its order, and visiting its parts in that order."""

import graphlib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from probjax._checks import Shape, as_array, drop_last_axes
from probjax._pytree import Pytree, static
from probjax.distributions._base import Distribution
from probjax.distributions._base.batched import common_batch_shape
from probjax.distributions._combinators.composite import check_array_valued
from probjax.distributions._discrete.deterministic import Deterministic

Named: TypeAlias = dict[str, Array]
Visit: TypeAlias = Callable[[str, Distribution], Array]


class Graph(Pytree):
    """Distributions, and functions that give one from the values of their parents."""

    parts: dict[str, Any]
    order: tuple[tuple[str, tuple[str, ...]], ...] = static()  # Each name, after its parents.

    @classmethod
    def of(cls, parts: Any) -> Self:
        if not isinstance(parts, Mapping) or not all(isinstance(name, str) for name in parts):
            raise TypeError(f"JointNamed: parts must be a dictionary by name, got {parts!r}")
        if not parts:
            raise ValueError("JointNamed: parts must hold a distribution, got none")
        parents = {name: _parents(name, parts[name], parts) for name in sorted(parts)}
        try:
            names = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            raise ValueError(
                "JointNamed: parts must not depend on each other in a circle, got the cycle "
                + " -> ".join(error.args[1])
            ) from None
        # As a `Partial`, a plain function is part of the tree's structure.
        nodes = {
            name: Partial(part) if jax.tree_util.all_leaves([part]) else part
            for name, part in parts.items()
        }
        return cls(nodes, tuple((name, parents[name]) for name in names))

    def distribution(self, name: str, values: Named) -> Distribution:
        """That of one part, given the values of its parents."""
        d = self.parts[name]
        if not isinstance(d, Distribution):
            try:
                d = d(**{parent: values[parent] for parent in dict(self.order)[name]})
            except Exception as error:
                error.add_note(f"This happened in the part {name!r} of a JointNamed.")
                raise
        if not isinstance(d, Distribution):
            raise TypeError(
                f"JointNamed: the function for {name!r} must return a probjax distribution, got "
                f"{type(d).__name__}. For a derived quantity, return Deterministic(value)"
            )
        check_array_valued(d, f"JointNamed: {name!r}")
        return d

    def walk(self, visit: Visit) -> Named:
        """The value of every part: ``visit(name, distribution)``, unless it is derived."""
        values: Named = {}
        for name, _ in self.order:
            d = self.distribution(name, values)
            values[name] = d.loc if isinstance(d, Deterministic) else visit(name, d)
        return values

    def survey(self, look: Callable[[str, Distribution], Shape | None]) -> dict[str, Any]:
        """The shape and type of every part, with nothing computed.

        ``look`` sees each part that is not derived, and may give another shape for its value.
        """

        def run(zero: Array) -> Named:
            def visit(name: str, d: Distribution) -> Array:
                shape = look(name, d)
                return jnp.full(whole_shape(d) if shape is None else shape, zero, d.dtype)

            return self.walk(visit)

        return jax.eval_shape(run, 0.0)

    def check_names(self, values: Any, subject: str) -> dict[str, Any]:
        """``values`` as a dictionary, whose keys must name parts."""
        if not hasattr(values, "keys"):
            raise TypeError(f"{subject} must be a dictionary by name, got {type(values).__name__}")
        if unknown := [name for name in dict(values) if name not in self.parts]:
            raise ValueError(
                f"{subject} must name parts out of {sorted(self.parts)}, got unknown {unknown}"
            )
        return dict(values)


def _parents(name: str, part: Any, names: Collection[str]) -> tuple[str, ...]:
    if isinstance(part, Distribution):
        return ()
    if not callable(part):
        raise TypeError(
            f"JointNamed: {name!r} must be a probjax distribution or a function that returns one, "
            f"got {type(part).__name__}"
        )
    parents, bound = [], getattr(part, "keywords", ())
    for p in inspect.signature(part).parameters.values():
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise TypeError(
                f"JointNamed: the function for {name!r} must take parts by name, got {str(p)!r}"
            )
        if p.name in names and p.name not in bound:
            parents.append(p.name)
        elif p.default is p.empty:
            raise ValueError(
                f"JointNamed: the function for {name!r} must take parts out of {sorted(names)}, "
                f"got the unknown name {p.name!r}"
            )
    return tuple(parents)


def whole_shape(d: Distribution) -> Shape:
    return d.batch_shape + d.event_shape


def as_parent(d: Distribution, x: Array) -> Array:
    """A value of ``d`` for other parts to use: of the type of its draws, and in its support.

    One outside has made the density 0 already, and must not make a child's parameters invalid.
    """
    x = x if d.support.is_discrete else x.astype(jnp.result_type(x, d.dtype))
    inside = jnp.expand_dims(d.support.check(x), range(-len(d.event_shape), 0))
    x = jnp.where(inside, x, jax.lax.stop_gradient(d.support.feasible_like(x)))
    return x.astype(d.dtype) if d.support.is_discrete else x


def with_leading_axes(
    values: Mapping[str, Any], shapes: Mapping[str, Shape], batch_shape: Shape, subject: str
) -> tuple[Named, Shape]:
    """The ``values`` that have ``shapes``, with their leading axes broadcast, and those axes."""
    if missing := [name for name in shapes if name not in values]:
        raise ValueError(f"{subject} must have the parts {list(shapes)}, got none for {missing}")
    arrays = {name: as_array(values[name], f"{subject}[{name!r}]") for name in shapes}
    axes = {name: drop_last_axes(x.shape, len(shapes[name])) for name, x in arrays.items()}
    for name, x in arrays.items():
        if x.shape != axes[name] + shapes[name]:
            raise ValueError(f"{subject}[{name!r}] must end in shape {shapes[name]}, got {x.shape}")
    leading = common_batch_shape({"the model": batch_shape} | axes, subject)
    return {
        name: jnp.broadcast_to(x, leading + shapes[name]) for name, x in arrays.items()
    }, leading
