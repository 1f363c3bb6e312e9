"""``jit`` for closures: functions that trace to the same jaxpr share one compiled program."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import backend, core

from probjax._checks import Shape, is_traced
from probjax._jaxpr.exact_key import NoKeyError, exact_key
from probjax._jaxpr.jax_internals import is_transforming, jit_context, opened, setting
from probjax._jaxpr.padding import pad_to, padded_jaxpr

_DEBUGGING = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")


class _Cache:
    """A least-recently-used (LRU) cache, which ``jax.clear_caches`` empties."""

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._lock = threading.Lock()
        backend.register_backend_cache(self, name)

    def get(self, key: Hashable, build: Callable[[], Any]) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                return entry
        entry = build()  # Outside the lock, so that other threads need not wait for it.
        with self._lock:
            self._entries[key] = entry
            while len(self._entries) > self.size:
                self._entries.popitem(last=False)
        return entry

    def cache_clear(self) -> None:
        with self._lock:
            self._entries.clear()


_EXECUTABLES = _Cache(128, "probjax executables")
# Saves tracing the twins again. It is apart, so that growing data evict no executable.
_PADDED = _Cache(32, "probjax padded programs")


def cached_jit(
    f: Callable[..., Any],
    *,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    out_shardings: Any = None,
    compiler_options: Mapping[str, Any] | None = None,
    twins: Sequence[Callable[..., Any]] = (),
) -> Callable[..., Any]:
    """Like ``jax.jit``, but compiles nothing if another function has traced to the same jaxpr.

    The result traces ``f`` once for each signature, and sees what ``f`` closes over as it is then.
    Closed-over arrays become arguments of the program, so their values may differ. Python numbers
    are part of it. Under a transformation, or with a host callback in ``f``, this is plain ``jit``.

    A twin is ``f`` with other sizes or numbers inside it. Those become run-time values, by the
    first of the ``twins`` for which ``padding.py`` can do that. The results are those of ``f``.
    """
    static = (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)
    options = dict(compiler_options or {})
    settings: dict[str, Any] = {"static_argnums": static, "donate_argnums": donate_argnums}
    if out_shardings is not None:
        settings["out_shardings"] = out_shardings

    def jit(g: Callable[..., Any]) -> Any:
        return jax.jit(_fresh(g), compiler_options=options or None, **settings)

    plain = jit(f)
    known: dict[Hashable, Callable[..., Any]] = {}

    def prepare(args: Any, kwargs: Any, leaves: list[Any]) -> Callable[..., Any]:
        # No trace outlives this. While one does, JAX reuses its float32 copy of a float64 NumPy
        # array in every other trace, even after the array has changed.
        own = jit(f)
        others = [functools.partial(jit(twin).trace, *args, **kwargs) for twin in twins]
        try:
            shared = _shared(own.trace(*args, **kwargs), others, leaves, out_shardings, options)
        except NoKeyError:
            return lambda args, kwargs, _: own(*args, **kwargs)
        return lambda _, __, leaves: shared(leaves)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_transforming() or any(map(setting, _DEBUGGING)):
            return plain(*args, **kwargs)
        fixed = {i % len(args): (type(args[i]), args[i]) for i in static}
        leaves, tree = jax.tree.flatten(([x for i, x in enumerate(args) if i not in fixed], kwargs))
        signature = tree, *fixed.values(), jit_context(), *map(_signature, leaves)
        if (program := known.get(signature)) is None:
            program = known[signature] = prepare(args, kwargs, leaves)
        return program(args, kwargs, leaves)

    return call


def cached_compile(f: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """As ``cached_jit``, compiled now for arguments like ``args``. Any thread may then call it."""
    traced = jax.jit(_fresh(f)).trace(*args)
    try:
        shared = _shared(traced, (), jax.tree.leaves(args), None, {})
    except NoKeyError:
        return traced.lower().compile()
    return lambda *args: shared(jax.tree.leaves(args))


def _fresh(f: Callable[..., Any]) -> Callable[..., Any]:
    """``f`` as a new function. JAX may hold a trace of the old one, with values of that time."""

    def fresh(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs)

    fresh.__name__ = fresh.__qualname__ = getattr(getattr(f, "func", f), "__name__", "program")
    return fresh


def _signature(x: Any) -> Hashable:
    """The type of an argument, and the devices that it ties a program to."""
    return jax.typeof(x), x.sharding if getattr(x, "committed", False) else None


class _Program(NamedTuple):
    """An executable, the constants that it needs first, and the shapes of the function's own."""

    executable: Any
    sizes: list[Any]
    shapes: list[Shape]


def _shared(
    traced: Any,
    twins: Sequence[Callable[[], Any]],
    leaves: list[Any],
    out_shardings: Any,
    options: dict[str, Any],
) -> Callable[[list[Any]], Any]:
    """A traced function of flat arguments, run by the executable that all its equals share."""
    (jaxpr, consts), out_tree = opened(traced.jaxpr), traced.out_tree
    if len(leaves) != len(jaxpr.invars):
        raise NoKeyError("a closed-over tracer or reference")
    donated = tuple(i + 1 for i, x in enumerate(jax.tree.leaves(traced.args_info)) if x.donated)
    layout = _for_each_leaf(out_shardings, out_tree)
    compiler = _Compiler(traced.fun_name, donated, layout, tuple(options.items()))
    consts = [_as_argument(x, leaves) for x in consts]

    def exact() -> _Program:
        return _Program(compiler.executable(jaxpr, consts, leaves), [], [x.shape for x in consts])

    def padded() -> _Program:
        for twin in twins:
            try:
                closed, shapes = padded_jaxpr(jaxpr, twin().jaxpr)
            except Exception:  # A function may raise anything for sizes that it was not made for.
                continue
            sizes = [_as_argument(x, leaves) for x in closed.consts]
            arrays = [*sizes, *map(pad_to, consts, shapes)]
            return _Program(compiler.executable(opened(closed)[0], arrays, leaves), sizes, shapes)
        return exact()

    program = _PADDED.get(compiler.key(jaxpr, consts, leaves), padded) if twins else exact()
    arrays = [*program.sizes, *map(pad_to, consts, program.shapes)]
    return functools.partial(_call, program.executable, arrays, out_tree)


def _call(executable: Any, consts: list[Any], out_tree: Any, leaves: list[Any]) -> Any:
    return jax.tree.unflatten(out_tree, executable(consts, *leaves))


@dataclasses.dataclass(frozen=True)
class _Compiler:
    """The options of ``jit``, for a function of a list of constants and then flat arguments."""

    name: str = dataclasses.field(compare=False)
    donated: tuple[int, ...]
    out_shardings: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    def key(self, jaxpr: Any, consts: list[Any], leaves: list[Any]) -> Hashable:
        return self, jit_context(), *map(_signature, [*consts, *leaves]), exact_key(jaxpr)

    def executable(self, jaxpr: Any, consts: list[Any], leaves: list[Any]) -> Any:
        """It holds on to no jaxpr, whose derivative rules would keep the user's model alive."""

        def run(consts: list[Any], *leaves: Any) -> tuple[Any, ...]:
            own = len(jaxpr.constvars)
            closed = core.ClosedJaxpr(jaxpr, consts[:own])
            return tuple(core.jaxpr_as_fun(closed)(*consts[own:], *leaves))

        def build() -> Any:
            run.__name__ = run.__qualname__ = self.name
            options: dict[str, Any] = {"compiler_options": dict(self.options) or None}
            options |= {"donate_argnums": self.donated, "out_shardings": self.out_shardings}
            return jax.jit(run, **options).lower(consts, *leaves).compile()

        return _EXECUTABLES.get(self.key(jaxpr, consts, leaves), build)


def _as_argument(const: Any, leaves: list[Any]) -> Any:
    """A closed-over array as it is now, free to follow the arguments to their devices."""
    if is_traced(const) or not isinstance(const, np.ndarray | np.generic | jax.Array):
        raise NoKeyError(type(const).__name__)
    if not isinstance(const, jax.Array):
        with jax.set_mesh(None):
            return jax.device_put(np.array(const))
    if const.committed:
        others = {frozenset(x.devices()) for x in leaves if getattr(x, "committed", False)}
        if not (mesh := jax.sharding.get_mesh()).empty:
            others.add(frozenset(mesh.devices.flat))
        if others - {frozenset(const.devices())}:
            raise NoKeyError("an array on other devices")
    return const


def _for_each_leaf(prefix: Any, tree: Any) -> tuple[Any, ...]:
    """The shardings in a prefix of a tree, one for each leaf of the tree."""
    outline: Any
    shardings, outline = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
    parts = outline.flatten_up_to(jax.tree.unflatten(tree, range(tree.num_leaves)))
    pairs = zip(shardings, parts, strict=True)
    return tuple(sharding for sharding, part in pairs for _ in jax.tree.leaves(part))
