"""An Equinox module as a tree of NNX modules with the same names, and back again.

So all that walks a Flax model applies as it is: selectors, modes, freezing and saved settings.
"""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from probjax.nn._network.graph_module import GraphModule
from probjax.nn._network.state import Fixed, is_stateful


def is_equinox(x: Any, kind: str | None = None) -> bool:
    """Whether ``x`` is an Equinox module, or an instance of that class of ``equinox.nn``."""
    equinox = sys.modules.get("equinox")
    if equinox is None:
        return False
    return isinstance(x, equinox.Module if kind is None else getattr(equinox.nn, kind))


def is_state_index(x: Any) -> bool:
    return is_equinox(x, "StateIndex")


class Mirror(GraphModule):
    """Has an attribute for each field of an Equinox module. ``inference`` gets its name in Flax."""

    def __init__(self, module: Any) -> None:
        fields = vars(module)
        static = {f.name for f in dataclasses.fields(module) if f.metadata.get("static")}
        names = {name: name + "_" * hasattr(type(self), name) for name in fields}
        if "inference" in fields:
            has_statistics = any(map(is_state_index, fields.values()))
            names["inference"] = "use_running_average" if has_statistics else "deterministic"
        for name, value in fields.items():
            held = value if name in static else mirrored(value, is_state_index(module))
            setattr(self, names[name], held)
        self._class: Any = type(module)
        self._attribute_of = tuple(names.items())

    @property
    def module(self) -> Any:
        """The Equinox module, with the current arrays and mode."""
        module = object.__new__(self._class)
        vars(module).update((name, restored(getattr(self, a))) for name, a in self._attribute_of)
        return module

    def mirrors(self, kind: str) -> bool:
        """Whether the module is an instance of that class of ``equinox.nn``."""
        return issubclass(self._class, getattr(sys.modules["equinox"].nn, kind))


def mirrored(tree: Any, is_state: bool = False) -> Any:
    """``tree`` with variables for its arrays. As in Equinox, those of floats are the parameters."""

    def convert(x: Any) -> Any:
        if is_equinox(x):
            return Mirror(x)
        if not isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            return x
        x = jnp.asarray(x) if isinstance(x, np.ndarray) else x
        if is_state:
            return nnx.BatchStat(x)
        return nnx.Param(x) if jnp.issubdtype(x.dtype, jnp.inexact) else Fixed(x)

    return jax.tree.map(convert, tree, is_leaf=is_equinox)


def restored(tree: Any) -> Any:
    """Undoes ``mirrored``."""

    def convert(x: Any) -> Any:
        if isinstance(x, Mirror):
            return x.module
        return x.get_value() if isinstance(x, nnx.Variable) else x

    return jax.tree.map(convert, tree, is_leaf=is_stateful)
