"""A function of trees and modules, as a function from a list of float arrays to another."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import check_callable
from probjax._pytree import paired

Arrays: TypeAlias = list[Array]
# The second argument is a type for all the floats that the function holds fixed, or `None`.
Flat: TypeAlias = Callable[[Arrays, Any], Arrays]


class Argument:
    """One input of a function, or the module that the function is.

    Attributes:
        tree: The input, with each module replaced by its parameters.
    """

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.is_checked = name, True
        self._structure: Any
        nodes, self._structure = jax.tree.flatten(value, _is_module)
        parts = [_split(node) if _is_module(node) else (node, lambda x, _: x) for node in nodes]
        self.tree = self._structure.unflatten(part for part, _ in parts)
        self._merges = [merge for _, merge in parts]

    def floats(self) -> dict[str, Any]:
        """The arrays to differentiate in, by name, as they were given."""
        leaves = jax.tree.leaves_with_path(self.tree) if self.is_checked else []
        return {self.name + _name(path): x for path, x in leaves if is_float(x)}

    def filled(self, arrays: Any, dtype: Any) -> Any:
        """The input, with the next of ``arrays`` for its floats."""
        if self.is_checked:
            tree = jax.tree.map(lambda x: next(arrays) if is_float(x) else x, self.tree)
        else:
            tree = cast(self.tree, dtype)
        pairs = zip(self._merges, self._structure.flatten_up_to(tree), strict=True)
        return self._structure.unflatten(merge(part, dtype) for merge, part in pairs)


class Call:
    """``f(*inputs)``. The parameters of the modules that ``f`` is made of vary too."""

    def __init__(self, caller: str, f: Callable[..., Any], inputs: Any, no_grads: Any) -> None:
        check_callable(f"{caller}: f", f)
        self.caller, self._f = caller, f
        self.inputs = [Argument(f"inputs[{i}]", x) for i, x in enumerate(as_tuple(inputs))]
        if no_grads is not None:
            self._skip(no_grads)
        self._held: dict[int, Any] = {}
        _with_modules(f, lambda module: self._held.setdefault(id(module), module))
        held = dict(enumerate(self._held.values()))
        self.module = Argument("f", held if len(held) > 1 else held.get(0))
        for argument in self.inputs:
            _refuse_complex(argument.tree if argument.is_checked else None, argument.name, caller)
        named = [item for a in (*self.inputs, self.module) for item in a.floats().items()]
        self.names, self.given = [name for name, _ in named], [x for _, x in named]
        self.arrays = list(map(jnp.asarray, self.given))
        self.output = self._call(self.arrays, None)
        _refuse_complex(self.output, "the output", caller)
        self.outputs = _floats(self.output)

    def __call__(self, arrays: Arrays, dtype: Any) -> Arrays:
        return _floats(self._call(arrays, dtype))

    def cotangents(self, grad_outputs: Any) -> Arrays:
        """A gradient for each float in the output, from a user's."""
        if type(self.output) in (tuple, list):
            outputs = {f"[{i}]": y for i, y in enumerate(self.output)}
        else:
            outputs = {"": self.output}
        return self.aligned("grad_outputs", grad_outputs, outputs, "outputs")

    def aligned(self, name: str, given: Any, trees: dict[str, Any], what: str) -> Arrays:
        """For each float in ``trees``, its counterpart in ``given``. ``None`` stands for zeros."""
        pairs = self._one_each(name, given, trees.items(), what)
        return [x for entry, (at, tree) in pairs for x in self._like(name + at, entry, tree)]

    def _one_each(self, name: str, given: Any, items: Collection[Any], what: str) -> Iterator[Any]:
        if len(entries := as_tuple(given)) != len(items):
            raise ValueError(
                f"{self.caller}: {name} must have one entry for each of {len(items)} {what}, "
                f"got {len(entries)}"
            )
        return zip(entries, items, strict=True)

    def _like(self, name: str, given: Any, tree: Any) -> Arrays:
        if not _floats(tree):
            return []
        arrays = []
        for path, value, part in paired(given, tree, f"{self.caller}: {name}", ValueError):
            if value is None or not _floats(part):
                arrays += [jnp.zeros_like(x) for x in _floats(part)]
            elif is_float(part) and jnp.shape(value) == jnp.shape(part):
                arrays.append(jnp.asarray(value, jnp.result_type(part)))
            else:
                raise ValueError(
                    f"{self.caller}: {name}{_name(path)} must have shape "
                    f"{jax.tree.map(jnp.shape, part)}, got {jnp.shape(value)}"
                )
        return arrays

    def _call(self, arrays: Arrays, dtype: Any) -> Any:
        remaining = iter(arrays)
        *inputs, module = (a.filled(remaining, dtype) for a in (*self.inputs, self.module))
        copies = dict(zip(self._held, jax.tree.leaves(module, _is_module), strict=True))
        return _with_modules(self._f, lambda original: copies[id(original)])(*inputs)

    def _skip(self, no_grads: Any) -> None:
        for skip, argument in self._one_each("no_grads", no_grads, self.inputs, "inputs"):
            if not isinstance(skip, bool | np.bool_):
                raise TypeError(f"{self.caller}: no_grads must hold booleans, got {skip!r}")
            if not skip and jax.tree.leaves(argument.tree) and not argument.floats():
                raise ValueError(
                    f"{self.caller}: no_grads must be true for an input with no floats, "
                    f"got False for {argument.name}"
                )
            argument.is_checked = not skip


def as_tuple(x: Any) -> tuple[Any, ...]:
    """A tuple or a list holds several arguments. Anything else is one, a named tuple too."""
    return tuple(x) if type(x) in (tuple, list) else (x,)


def is_float(x: Any) -> bool:
    return isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating))


def cast(tree: Any, dtype: Any) -> Any:
    """``tree`` with its arrays of floats in ``dtype``, unless that is ``None``."""

    def convert(x: Any) -> Any:
        return jnp.asarray(x, dtype) if is_float(x) and type(x) is not float else x

    return tree if dtype is None else jax.tree.map(convert, tree)


def _floats(tree: Any) -> Arrays:
    return [jnp.asarray(x) for x in jax.tree.leaves(tree) if is_float(x)]


def _refuse_complex(tree: Any, name: str, caller: str) -> None:
    for x in jax.tree.leaves(tree):
        if isinstance(x, complex | Array | np.ndarray) and jnp.iscomplexobj(x):
            raise TypeError(f"{caller}: {name} must be real, got {jnp.result_type(x)}")


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path).removesuffix(".value")


def _is_module(x: Any) -> bool:
    """Nothing is one before Flax has been imported."""
    return isinstance(x, getattr(sys.modules.get("flax.nnx"), "Module", ()))


def _with_modules(f: Any, replace: Callable[[Any], Any]) -> Any:
    """``f`` with each module replaced: itself, a method's owner, or a part of a ``partial``."""
    if _is_module(f):
        return replace(f)
    if inspect.ismethod(f) and _is_module(f.__self__):
        return types.MethodType(f.__func__, replace(f.__self__))
    if not isinstance(f, functools.partial):
        return f
    parts = f.func, f.args, f.keywords
    func, args, keywords = jax.tree.map(
        lambda x: _with_modules(x, replace), parts, is_leaf=_is_module
    )
    return functools.partial(func, *args, **keywords)


def _split(module: Any) -> tuple[Any, Callable[[Any, Any], Any]]:
    """Its parameters, and a function that makes a copy around others: calls change no state."""
    from flax import nnx

    graphdef, params, *rest = nnx.split(module, nnx.Param, ...)
    return params, lambda params, dtype: nnx.merge(graphdef, params, *cast(rest, dtype), copy=True)
