"""Takes a Flax model apart into named arrays, and puts it together again from others."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from probjax.nn._network.signature import signature_of
from probjax.nn._network.state import reseed, variables_of


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of a model, with the variable that holds it."""

    name: str
    path: tuple[Any, ...]
    variable: Any
    value: Any


def leaves_of(variables: Mapping[tuple[Any, ...], Any]) -> Iterator[Leaf]:
    """Names arrays by their paths, as in ``"layers/0/kernel"``."""
    for path, variable in variables.items():
        values = jax.tree.leaves(variable)
        for i, value in enumerate(values):
            name = "/".join(map(str, path if len(values) == 1 else (*path, i)))
            yield Leaf(name, path, variable, value)


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Where a variable goes, and what it is made of."""

    path: tuple[Any, ...]
    treedef: Any
    names: tuple[str, ...]
    stream_shape: tuple[int, ...] | None  # Set for a random stream, whose values are not stored.


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Everything about a model but its arrays, tied weights included."""

    name: str
    graphdef: Any = dataclasses.field(repr=False)
    slots: tuple[_Slot, ...] = dataclasses.field(repr=False)
    signature: inspect.Signature = dataclasses.field(repr=False, compare=False)

    @classmethod
    def of(cls, model: Any) -> "Blueprint":
        slots = (
            _Slot(
                path,
                jax.tree.structure(variable),
                tuple(leaf.name for leaf in leaves_of({path: variable})),
                jnp.shape(variable.get_value()) if isinstance(variable, nnx.RngState) else None,
            )
            for path, variable in variables_of(model).items()
        )
        return cls(type(model).__name__, nnx.graphdef(model), tuple(slots), signature_of(model))

    def build(self, arrays: Mapping[str, Array], key: Array) -> Any:
        """A new model that holds ``arrays``, with random streams that start from ``key``."""

        def fill(slot: _Slot) -> Any:
            if slot.stream_shape is not None:
                return slot.treedef.unflatten([jnp.zeros(slot.stream_shape, jnp.uint32)])
            return slot.treedef.unflatten([arrays[name] for name in slot.names])

        state = nnx.from_flat_state({slot.path: fill(slot) for slot in self.slots})
        model = nnx.merge(self.graphdef, state, copy=True)
        reseed(model, key)
        return model
