"""What is saved of an object: its arrays by name, and what tells it from others of their shapes.

Names are paths of attributes and keys. Nothing here records a module or a private class.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from probjax._checks import describe, is_traced
from probjax._pytree import Pytree
from probjax._storage.settings import PUBLIC, settings_of
from probjax.bijectors import Bijector
from probjax.distributions import Distribution

_MODES = ("deterministic", "use_running_average", "use_mean")
_LEAVES = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, bool, int, float, complex)

_Path = tuple[Any, ...]


class Contents:
    """Any pytree of arrays, distributions, bijectors and Flax modules, taken apart.

    Attributes:
        arrays: Each array by name. One that several modules share is there once.
        parts: For each distribution, bijector and module of probjax, its kind and fixed settings.
        modes: The flags that ``train()`` and ``eval()`` set, by name.
    """

    def __init__(self, tree: Any, subject: str) -> None:
        self._tree = tree
        nodes, self._outer = jax.tree.flatten_with_path(
            tree, lambda node: _is_module(node) or isinstance(node, nnx.Variable)
        )
        self._nodes = [(_plain(path), node) for path, node in nodes]
        roots = [(path, node) for path, node in self._nodes if _is_module(node)]
        self._roots = [path for path, _ in roots]
        modules = [module for _, module in roots]
        self._graphdef, state = nnx.split(modules, graph=True)
        self._variables = dict(nnx.to_flat_state(state))

        held = [(path, node) for path, node in self._nodes if not _is_module(node)]
        self._others = [node for _, node in held]
        held += [(self._rooted(path), variable) for path, variable in self._variables.items()]
        self.arrays: dict[str, Any] = {}
        for name, leaf in (pair for path, node in held for pair in _named_leaves(path, node)):
            if not is_numeric(leaf) or is_traced(leaf):
                raise TypeError(
                    f"{subject} must hold only arrays of numbers, outside any JAX transformation, "
                    f"got {describe(leaf)} at {name!r}"
                )
            if name in self.arrays:
                raise ValueError(f"{subject} must give each array its own path, got {name!r} twice")
            self.arrays[name] = leaf

        self.parts = dict(_parts((), tree))
        for path, variable in self._variables.items():
            self.parts |= _parts(self._rooted(path), variable)
        self.modes: dict[str, bool | None] = {}
        for path, module in self._modules(modules):
            self.parts |= _described(path, module, _numbers_of(module))
            for flag in _MODES:
                if isinstance(value := vars(module).get(flag, ...), bool | None):
                    self.modes[_name((*path, flag))] = value

    @functools.cached_property
    def matrices(self) -> set[str]:
        """The names of the arrays that are batches of matrices in a distribution or a bijector."""
        owners = {
            name for kind, name in PUBLIC.items() if issubclass(kind, Distribution | Bijector)
        }
        return {
            name
            for name, leaf in self.arrays.items()
            if len(getattr(leaf, "shape", ())) > 2
            and self.parts.get(name.rpartition("/")[0], {}).get("kind") in owners
        }

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The plain values and the functions that decide what is computed from the arrays."""
        return settings_of(self._tree)

    def rebuild(self, arrays: Mapping[str, Any], modes: Mapping[str, bool | None]) -> Any:
        """A new object like the one taken apart, with other arrays and modes."""
        structure = jax.tree.structure([self._others, list(self._variables.values())])
        others, variables = jax.tree.unflatten(structure, [arrays[name] for name in self.arrays])
        state = nnx.from_flat_state(dict(zip(self._variables, variables, strict=True)))
        modules = nnx.merge(self._graphdef, state, copy=True)
        for path, module in self._modules(modules):
            for flag in _MODES:
                if (name := _name((*path, flag))) in modes and name in self.modes:
                    setattr(module, flag, modes[name])
        queues = {True: iter(modules), False: iter(others)}
        nodes = [next(queues[_is_module(node)]) for _, node in self._nodes]
        return jax.tree.unflatten(self._outer, nodes)

    def changes_from(self, base: "Contents") -> "Contents":
        """The arrays that are not the very ones of ``base``, which has the same names."""
        changed = {name: x for name, x in self.arrays.items() if x is not base.arrays[name]}
        return Contents(changed, "the changes")

    def _modules(self, roots: Sequence[Any]) -> Iterator[tuple[_Path, Any]]:
        for path, node in nnx.iter_graph(roots, graph=True):
            if isinstance(node, nnx.Module):
                yield self._rooted(path), node

    def _rooted(self, path: _Path) -> _Path:
        return (*self._roots[path[0]], *path[1:])


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module | nnx.Rngs | nnx.Optimizer)


def is_numeric(leaf: Any) -> bool:
    is_text = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "OSUTMm"
    return isinstance(leaf, _LEAVES) and not is_text


def _plain(path: Any) -> _Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _name(path: _Path) -> str:
    return "/".join(map(str, path))


def _children(path: _Path, node: Any) -> list[tuple[_Path, Any]] | None:
    """One level down, or ``None`` at a leaf. A variable adds nothing to the path."""
    if isinstance(node, nnx.Variable):
        return [(path, node.get_raw_value())]
    if _is_module(node) or jax.tree_util.all_leaves([node]):
        return None
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [((*path, *_plain(key)), child) for key, child in children]


def _named_leaves(path: _Path, node: Any) -> Iterator[tuple[str, Any]]:
    children = _children(path, node)
    if children is None:
        yield _name(path), node
    for child in children or ():
        yield from _named_leaves(*child)


def _parts(path: _Path, node: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(node, Pytree):
        fixed = (n for n, f in node._fields.items() if f.static and f.init and n != "validate_args")
        yield from _described(path, node, {n: vars(node)[n] for n in fixed}).items()
    for child in _children(path, node) or ():
        yield from _parts(*child)


def _numbers_of(module: Any) -> dict[str, Any]:
    return {n: v for n, v in vars(module).items() if type(v) in (int, float) and n[0] != "_"}


def _described(path: _Path, node: Any, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    kind = next((PUBLIC[base] for base in type(node).__mro__ if base in PUBLIC), None)
    if kind is None:
        return {}
    plain = {name: value for name, value in settings.items() if _is_plain(value)}
    return {_name(path): json.loads(json.dumps({**plain, "kind": kind}))}


def _is_plain(value: Any) -> bool:
    return all(type(leaf) in (bool, int, float, str) for leaf in jax.tree.leaves(value))
