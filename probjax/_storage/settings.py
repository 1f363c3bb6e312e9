"""The settings of a model: what is not an array, and yet decides what the arrays compute.

They are plain values by path, such as ``"layers/0/strides": 2`` and ``"layers/1": "relu"``.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import inspect
import itertools
import json
import math
import re
import types
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

import probjax.bijectors
import probjax.distributions
import probjax.nn
import probjax.posteriors
from probjax._checks import is_key, is_traced
from probjax._pytree import Pytree
from probjax._storage import functions
from probjax._storage.functions import is_library, name_of

PUBLIC = {
    kind: name
    for package in (probjax.bijectors, probjax.distributions, probjax.nn, probjax.posteriors)
    for name in package.__all__
    if isinstance(kind := getattr(package, name), type)
}
# Attributes that set a mode, a starting value or a way to compute the same thing.
_INCIDENTAL = re.compile(
    r"deterministic|use_running_average|use_mean|train|(is_)?training|decode|name"
    r"|validate_args|vectorize|unroll|declared_sizes|axis_name|axis_index_groups|use_fast_variance"
    r"|mesh|conv_general_dilated|pytree__\w+|object__\w+|(\w+_)?(init(?!_value)|initiali[sz]er"
    r"|seed|rngs?|promote_dtype|param_dtype|dot_general|sharding|metadata)(_\w+)?"
)
# And those that matter to a run, but may differ in a model that is loaded to predict.
_OF_TRAINING = re.compile(
    r"momentum|estimator|sample_kl|lr|learning_rate|weight_decay|batch_size|preferred_element_type"
    r"|(\w+_)?(epochs|dtype|p?drop(out)?)(_\w+)?"
)
_LOCATION = re.compile(r"(\w+_)?(dir|directory|folder|file|filename|path)")
_PRECISION = re.compile(r"(\w+_)?precision(_\w+)?")  # Of products; or, as a number, of noise.
_DURATION = re.compile(r"\w*(steps|epochs|iters|iterations|boundaries|transition_begin)\w*", re.I)
_OF_LOGS = {"[]=", ".append", ".extend", ".insert", ".pop", ".clear", ".update", ".setdefault"}
_OF_SHAPES = re.compile(r"\.?reshape|\.shape|len|-?\d+")
_PER_AXIS = ("strides", "input_dilation", "kernel_dilation")  # None, 1 and (1, 1) are all one.
_CONTAINERS = (nnx.Module, nnx.Pytree, nnx.Sequential, linen.Module)
_MODULES = nnx.Module | linen.Module
MADE_BY = "made by "  # Stands for a library's closure, whose own name says nothing.
_DEPTH, _MOST_ITEMS = 40, 1000

_Path = tuple[Any, ...]


def settings_of(tree: Any, of_run: bool = False) -> dict[str, Any]:
    """The settings of the modules, pytrees and functions in ``tree``.

    ``of_run`` adds those that only training sees, the code of users' functions, and all that a
    function closes over, such as an optimiser's learning rate.
    """
    walk = _Walk(of_run)
    walk.visit((), tree, is_static=of_run)
    return json.loads(json.dumps(walk.settings))


def differing_setting(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """The first difference. A setting that only one side has may be from another release."""
    for name in (name for name in saved if name in given):
        there, here = saved[name], given[name]
        if name.endswith("(activations)"):  # Code may be rearranged, so only a swap counts.
            differs = bool(set(there) - set(here) and set(here) - set(there))
        else:
            differs = not _same(there, here)
        if differs:
            return f"{repr(name) if name else 'the whole'} is {there} there and {here} here"
    return None


def longer_schedules(saved: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """The settings that count steps or epochs and have grown, as when they follow ``epochs``."""

    def has_grown(there: Any, here: Any) -> bool:
        a, b = np.asarray(there), np.asarray(here)
        are_numbers = a.shape == b.shape and {a.dtype.kind, b.dtype.kind} <= set("if")
        return are_numbers and bool((a <= b).all() and (a < b).any())

    return {
        name
        for name in saved.keys() & given.keys()
        if _DURATION.fullmatch(name.removesuffix("/(keys)").rpartition("/")[2])
        and has_grown(saved[name], given[name])
    }


class _Walk:
    def __init__(self, of_run: bool) -> None:
        self.settings: dict[str, Any] = {}
        self._of_run = of_run
        self._open: set[int] = set()
        self._followed: dict[int, Any] = {}  # Functions. Held, so that no other gets their id.

    def visit(self, path: _Path, x: Any, is_static: bool = True) -> None:
        """Records ``x``. A number that is not static is a leaf, and is saved as an array."""
        if id(x) in self._open or len(path) > _DEPTH:
            return
        self._open.add(id(x))
        if isinstance(x, nnx.Variable):
            self.visit(path, x.get_raw_value(), is_static=False)
        elif isinstance(x, jax.Array | np.ndarray):
            if is_static and self._of_run:
                self._visit_array(path, x)
        elif (plain := _plain(x)) is not ...:
            if is_static:
                self._record(path, plain)
        elif isinstance(x, list | tuple | nnx.List | Mapping | nnx.Dict):
            self._visit_items(path, x, is_static)
        elif isinstance(x, Pytree):
            self._record(path, _kind(x))
            for name, field in x._fields.items():
                if field.init and name != "validate_args":
                    self.visit(
                        (*path, name), vars(x)[name], field.static or (is_static and self._of_run)
                    )
        elif isinstance(x, _MODULES):
            self._visit_module(path, x)
        elif not is_static:
            if probjax.nn.is_equinox(x):
                fixed = (f.name for f in dataclasses.fields(x) if f.metadata.get("static"))
                self._visit_attributes(path, {name: getattr(x, name) for name in fixed})
            if not jax.tree_util.all_leaves([x]):
                for key, child in jax.tree.leaves_with_path(x, lambda child: child is not x):
                    self.visit((*path, jax.tree_util.keystr(key, simple=True)), child, False)
        elif callable(x):
            self._visit_callable(path, x)
        elif _is_record(x):
            self._visit_attributes(path, _attributes(x))
        self._open.remove(id(x))

    def _record(self, path: _Path, value: Any) -> None:
        if len(text := json.dumps(value)) > 300:
            value = f"{text[:60]}... (CRC-32 {zlib.crc32(text.encode()):08x})"
        self.settings[_name(path)] = value

    def _visit_array(self, path: _Path, x: Any) -> None:
        is_readable = not (is_traced(x) or is_key(x)) and getattr(x, "is_fully_addressable", True)
        if not (is_readable and x.dtype.kind in "biuf"):
            return
        values = np.asarray(x).flat[:: 1 + x.size // 2**16]  # It may be a whole data set.
        if x.size > 8:  # Sums in which each entry and its place count, and nothing cancels.
            weights = np.linspace(1, 2, values.size)
            values = np.array([(v * weights).sum(where=v > 0) for v in (values, -1.0 * values)])
        self._record(path, values.tolist() if x.ndim else values.item())

    def _visit_items(self, path: _Path, x: Any, is_static: bool) -> None:
        if isinstance(x, Mapping | nnx.Dict):
            items = ((key, x[key]) for key in x if isinstance(key, str | int | float))
            if is_static and x and all(type(key) in (int, float) for key in x):
                self._record((*path, "(keys)"), sorted(x))  # Such as a schedule's boundaries.
        elif hasattr(x, "_fields"):
            items = zip(x._fields, x, strict=True)  # type: ignore[assignment]
        else:
            items = enumerate(x)  # type: ignore[assignment]
            if is_static:
                self._record(path, f"a list of {len(x)}")
        for key, item in itertools.islice(items, _MOST_ITEMS):
            self._visit_attributes(path, {key: item}, is_static)

    def _visit_attributes(
        self, path: _Path, values: Mapping[Any, Any], is_static: bool = True
    ) -> None:
        for key, value in values.items():
            if self._counts(key, value) or not is_static or isinstance(value, _MODULES):
                self.visit((*path, key), value, is_static)

    def _counts(self, attribute: Any, value: Any) -> bool:
        name = _name((attribute,))
        if _LOCATION.fullmatch(name) and isinstance(value, str | None):
            return False
        if _PRECISION.fullmatch(name):
            return isinstance(value, int | float | np.number)
        return not (
            _INCIDENTAL.fullmatch(name) or (_OF_TRAINING.fullmatch(name) and not self._of_run)
        )

    def _visit_module(self, path: _Path, module: Any) -> None:
        self._record(path, _kind(module))
        values, kind = _attributes(module), type(module)
        if is_library(kind):
            if "_names" in values:  # Which weights a wrapper acts on.
                values["select"] = values["_names"]
            values = {name: x for name, x in values.items() if not name.startswith("_")}
            values |= {name: _per_axis(values[name]) for name in _PER_AXIS if name in values}
        else:
            if activations := functions.activations_in(kind):
                self._record((*path, "(activations)"), activations)
            # Such as all of a script's arguments, of which a model reads a few.
            for name in [name for name, x in values.items() if _is_bag(x)]:
                values[name] = _fields_read(_attributes(values[name]), functions.words_in(kind))
        if isinstance(module, nnx.Dropout | linen.Dropout) and not self._of_run:
            return
        if isinstance(module, probjax.nn.Bayesian):
            self._visit_bayesian(path, module)
        # Its own arrays are saved, and are no settings.
        own = {n: x for n, x in values.items() if not isinstance(x, jax.Array | np.ndarray)}
        self._visit_attributes(path, dict(sorted(own.items())))

    def _visit_bayesian(self, path: _Path, module: Any) -> None:
        def visit_network() -> None:
            arrays: Any = collections.defaultdict(lambda: np.zeros((), np.float32))
            self.visit((*path, "network"), module._blueprint.build(arrays, jax.random.key(0)))

        self.visit((*path, "weight_posterior"), module.weight_posterior, is_static=False)
        jax.eval_shape(visit_network)  # So that nothing is computed.

    def _visit_callable(self, path: _Path, f: Any) -> None:
        inner = inspect.unwrap(f)
        if isinstance(f, functools.partial):
            self._visit_partial(path, f)
        elif inspect.isfunction(inner) and not is_library(inner):
            self._visit_users_function(path, inner)
        elif inspect.isfunction(inner) and "<locals>" in inner.__qualname__:
            self._record(path, MADE_BY + inner.__qualname__.partition(".")[0].lstrip("_"))
            self._visit_attributes(path, functions.enclosed(inner) if self._is_new(f) else {})
        elif hasattr(f, "__name__"):
            self._record(path, name_of(f))
            if inspect.ismethod(f):
                self.visit((*path, "self"), f.__self__)
        else:
            self._record(path, name_of(type(f)))
            if self._of_run and not is_library(type(f)):
                self._record((*path, "(code)"), sorted(functions.words_in(type(f))))
            self._visit_attributes(path, _attributes(f) if self._is_new(f) else {})

    def _visit_partial(self, path: _Path, f: functools.partial[Any]) -> None:
        self.visit(path, f.func)
        usual = functions.defaults(f.func)
        given = {n: _text(x) for n, x in sorted(f.keywords.items()) if self._counts(n, x)}
        texts = [f"{n}={text}" for n, text in given.items() if text != _text(usual.get(n, ...))]
        if texts := [*map(_text, f.args), *texts]:
            self._record(path, f"{self.settings.get(_name(path))}({', '.join(texts)})")
        self._visit_attributes(path, {str(i): x for i, x in enumerate(f.args)} | f.keywords)

    def _visit_users_function(self, path: _Path, f: types.FunctionType) -> None:
        body, is_lambda = functions.body_of(f), f.__name__ == "<lambda>"
        # Durations are recorded by name alone, so that a longer one can be told from other changes.
        read = (x for n, x in body.values.items() if callable(x) or not _DURATION.fullmatch(n))
        words = sorted((body.words | set(map(_text, read))) - {""})
        if not is_lambda:
            self._record(path, name_of(f))
            if self._of_run:
                self._record((*path, "(code)"), words)
            elif activations := functions.activations_in(f):
                self._record((*path, "(activations)"), activations)
        elif len(words) == 1 and any(map(callable, body.values.values())):
            self._record(path, words[0])  # It only passes its arguments on.
        elif any("reshape" in word for word in words) and all(map(_OF_SHAPES.fullmatch, words)):
            self._record(path, "a reshape")  # There are many ways to write a flattening.
        else:
            self._record(path, f"a lambda of {' '.join(words) or 'its arguments'}")
            self._record((*path, "(numbers)"), " ".join(functions.numbers_in(f)))
        values = body.values if is_lambda or self._of_run else functions.enclosed(f)
        for name, x in (values | functions.defaults(f)).items() if self._is_new(f) else ():
            is_table = isinstance(x, list) or (isinstance(x, dict) and set(map(type, x)) == {int})
            if is_table and (not x or body.words & _OF_LOGS):
                continue
            if not is_table and (_is_record(x) or isinstance(x, dict)):
                x = _fields_read(x if isinstance(x, dict) else _attributes(x), body.words)
                x = {n: v for n, v in x.items() if n not in functions.fields_set_by(f)}
            if not functions.is_foreign(x, f):
                self._visit_attributes(path, {name: x})

    def _is_new(self, f: Any) -> bool:
        """Whether the walk has yet to follow ``f``, to which there may be very many ways."""
        is_new = id(f) not in self._followed
        self._followed[id(f)] = f
        return is_new


def _name(path: _Path) -> str:
    return "/".join(str(part).lstrip("_") for part in path)


def _plain(x: Any) -> Any:
    """``x`` as JSON holds it, or ``...`` if it is more than numbers and text."""
    if isinstance(x, enum.Enum):
        return x.name
    if isinstance(x, np.generic):
        return _plain(x.item())
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if isinstance(x, np.dtype) or (
        isinstance(x, type) and isinstance(getattr(x, "dtype", 0), np.dtype)
    ):
        return np.dtype(x).name
    if isinstance(x, list | tuple | set | frozenset | range) and not hasattr(x, "_fields"):
        items = [_plain(item) for item in x]
        if not any(item is ... for item in items):
            return sorted(items, key=str) if isinstance(x, set | frozenset) else items
    return ...


def _text(x: Any) -> str:
    """A number, a name or a tuple of those, as text. Anything else is empty."""
    if isinstance(x, tuple):
        return f"({', '.join(map(_text, x))})"
    if not isinstance(x, list) and (plain := _plain(x)) is not ...:
        return functions.number_text(plain) if isinstance(plain, int | float) else str(plain)
    return name_of(x) if callable(x) and hasattr(x, "__name__") else ""


def _is_record(x: Any) -> bool:
    is_namespace = isinstance(x, types.SimpleNamespace | argparse.Namespace)
    return is_namespace or (dataclasses.is_dataclass(x) and not callable(x))


def _is_bag(x: Any) -> bool:
    """Whether ``x`` is a script's arguments, or a plain object of a user's class."""
    if isinstance(x, argparse.Namespace):
        return True
    is_known = isinstance(x, _MODULES | Pytree | nnx.Variable | enum.Enum | Collection)
    is_plain = not (is_known or _is_record(x) or callable(x) or is_library(type(x)))
    return is_plain and jax.tree_util.all_leaves([x])


def _fields_read(fields: Mapping[Any, Any], words: set[str]) -> dict[Any, Any]:
    return {name: x for name, x in fields.items() if {f".{name}", repr(name)} & words}


def _attributes(x: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(x) and not isinstance(x, nnx.Module):
        # Linen's `parent` is the scope of a running call.
        fields = (field.name for field in dataclasses.fields(x) if field.name != "parent")
        return {name: getattr(x, name, None) for name in fields}
    state = functions.fields_set_by(type(x).__call__)
    return {name: value for name, value in getattr(x, "__dict__", {}).items() if name not in state}


def _per_axis(value: Any) -> Any:
    values = set(jax.tree.leaves(value)) or {1}
    return values.pop() if len(values) == 1 else value


def _kind(x: Any) -> str:
    """The name of a class, where that says what it computes. A user's model may be renamed."""
    is_function = isinstance(x, nnx.Module) and not is_library(type(x)) and not nnx.state(x)
    for kind in type(x).__mro__:
        if kind in PUBLIC:
            return PUBLIC[kind]
        if kind in _CONTAINERS or kind is Pytree:
            break
        if kind.__module__.startswith("flax.") or issubclass(kind, probjax.nn.Bayesian):
            return name_of(kind)
        if not is_library(kind) and (is_function or isinstance(x, Pytree)):
            return name_of(kind)
    return "a pytree" if isinstance(x, Pytree) else "a module"


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return math.isclose(a, b, rel_tol=1e-6) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)
