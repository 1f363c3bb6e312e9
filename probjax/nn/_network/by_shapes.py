"""Remembers what tracing found out about a model, which its values and its rows do not change."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from probjax.nn._network.graph_module import GraphModule

_M = TypeVar("_M", bound=GraphModule)
_T = TypeVar("_T")


def once_for_each_shape(f: Callable[[_M, Any], _T]) -> Callable[[_M, Any], _T]:
    """Runs ``f(model, inputs)`` once for each structure of a model, and of a row of its inputs."""

    @functools.lru_cache(64)
    def slot(key: Hashable) -> list[_T]:
        return []

    @functools.wraps(f)
    def remembered(model: _M, inputs: Any) -> _T:
        if not (found := slot((_layout(model, 0), _layout(inputs, 1)))):
            found.append(f(model, inputs))
        return found[0]

    return remembered


def _layout(tree: Any, first_axis: int) -> Hashable:
    def of_leaf(x: Any) -> Hashable:
        is_array = isinstance(x, jax.Array | np.ndarray)
        return (x.ndim, x.shape[first_axis:], x.dtype) if is_array else x

    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(of_leaf, leaves)
