"""Traces a call again, on copies of its modules, to see what it does with its data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import errors, nnx
from jax import Array

from probjax._jaxpr import partition
from probjax.nn._network.reuse import no_pass
from probjax.nn._network.state import is_stateful, track_updates, write

# What a call raises if it looks at values in Python, or changes a module that it closes over.
UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, errors.TraceContextError)


@dataclasses.dataclass(frozen=True)
class Call:
    """``f(*args, **kwargs)``, where ``f`` and the arguments may be modules."""

    f: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def state(self) -> nnx.State:
        """The variables of its modules."""
        return nnx.state(self._modules()[0])

    def again(self, run: Callable[["Call"], Any], state: nnx.State | None = None) -> Any:
        """``run`` of a copy, which may hold another state, and changes nothing here."""
        modules, merge = self._modules()
        graphdef, own = nnx.split(modules)
        with no_pass():
            return run(
                Call(*merge(nnx.merge(graphdef, own if state is None else state, copy=True)))
            )

    def batch(self) -> tuple[list[Any], Callable[[list[Any]], "Call"]]:
        """The arrays as long as the first, and the call with others for them."""
        inputs = self.args, self.kwargs
        sizes = (x.shape[0] for x in jax.tree.leaves(inputs, is_stateful) if has_rows(x))
        rows = next(sizes, None)
        arrays, merge = partition(inputs, lambda x: has_rows(x) and x.shape[0] == rows, is_stateful)
        return arrays, lambda arrays: Call(self.f, *merge(arrays))

    def _modules(self) -> tuple[list[Any], Callable[[Any], Any]]:
        return partition((self.f, self.args, self.kwargs), is_stateful, is_stateful)


def call_on_copies(f: Callable[[Any], Any], inputs: Any) -> tuple[Any, Any]:
    """``f(inputs)``, and what it did to those of them that have state, as ``rngs`` does.

    A trace may change only copies. ``update_inputs`` applies the changes outside it.
    """
    held, merge = partition(inputs, is_stateful, is_stateful)
    copies = nnx.clone(nnx.List(held))
    updates = track_updates(copies, ignored=())
    return f(merge(copies)), updates()


def update_inputs(inputs: Any, updates: Any) -> None:
    write(nnx.List(partition(inputs, is_stateful, is_stateful)[0]), updates)


def has_rows(x: Any) -> bool:
    return isinstance(x, Array | np.ndarray) and x.ndim > 0
