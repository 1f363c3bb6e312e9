"""Picks parameters by name and optimiser states by type, and makes arguments to trace with."""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
from flax import nnx
from jax import Array

from probjax.data import NoData, Source
from probjax.nn import leaves_of


def named(params: nnx.State, names: Container[str]) -> dict[str, Array]:
    """The arrays that have those names."""
    return {x.name: x.value for x in leaves_of(dict(nnx.to_flat_state(params))) if x.name in names}


def map_named(f: Callable[[str, Array], Any], names: Container[str], params: nnx.State) -> Any:
    """``params`` with ``f(name, array)`` in place of the arrays that have those names."""

    def visit(path: tuple[Any, ...], variable: Any) -> Any:
        name = "/".join(map(str, path))
        return jax.tree.map(functools.partial(f, name), variable) if name in names else variable

    return nnx.map_state(visit, params) if names else params


def with_named(params: nnx.State, arrays: dict[str, Array] | None) -> nnx.State:
    """``params`` with ``arrays`` in place of those that have their names."""
    return map_named(lambda name, _: arrays[name], arrays, params) if arrays else params


def find_states(opt_state: Any, kind: Any) -> list[Any]:
    """The outermost states of that type, however the transformations are chained or wrapped."""
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def abstract(x: Any, *shape: int) -> jax.ShapeDtypeStruct:
    """An array of that shape, with the type that JAX would give ``x``."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(shape, dtype)


def abstract_batch(source: Source) -> Any:
    """The shapes and types of a full batch."""
    example = None if isinstance(source, NoData) else source.example()
    return jax.tree.map(lambda x: abstract(x, source.batch_size, *x.shape[1:]), example)
