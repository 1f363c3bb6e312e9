"""Runs Flax modules, which keep random streams and statistics inside, as functions of a key."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jax import Array

_M = TypeVar("_M")
_Variables: TypeAlias = dict[tuple[Any, ...], Any]


class Fixed(nnx.Variable):
    """State that no optimiser should touch."""


def is_module(x: Any) -> bool:
    return isinstance(x, nnx.Module)


def is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def is_trainable(x: Any) -> bool:
    """Whether ``x`` is a parameter that can have a gradient."""
    dtypes = (jax.typeof(leaf).dtype for leaf in jax.tree.leaves(x))
    return isinstance(x, nnx.Param) and all(jnp.issubdtype(d, jnp.inexact) for d in dtypes)


def is_stateful(x: Any) -> bool:
    """Whether a call can change ``x``, as it does a module, a variable or ``nnx.Rngs``."""
    return isinstance(x, nnx.Pytree | nnx.Variable)


def modules_of(model: nnx.Module, kind: type[_M]) -> list[_M]:
    """The modules of that kind in ``model``, itself included, each once."""
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, kind)]


def outermost(model: nnx.Module, test: Callable[[Any], bool]) -> dict[tuple[Any, ...], Any]:
    """The modules that pass ``test`` and are in no other that does, by path."""
    found = {path: module for path, module in nnx.iter_modules(model) if test(module)}
    return {p: m for p, m in found.items() if not any(p[:i] in found for i in range(len(p)))}


def holds(model: Any, kind: type) -> bool:
    """Whether ``model`` is a module of that kind, or has one inside."""
    return is_module(model) and bool(modules_of(model, kind))


def variables_of(module: Any) -> _Variables:
    """The variables and bare arrays of ``module``, each once, by path."""
    return dict(nnx.to_flat_state(nnx.state(module)))


def values_of(variables: Any) -> Any:
    """A tree of variables as the tree of their values."""
    return jax.tree.map(lambda variable: variable.get_value(), variables, is_leaf=is_variable)


def stored_values(variables: Any) -> Any:
    """Like ``values_of``, but past the ``get_value`` that a user's type of variable may have."""
    return jax.tree.map(lambda variable: variable.get_raw_value(), variables, is_leaf=is_variable)


def variable_like(variable: nnx.Variable, value: Any, kind: Any = None) -> nnx.Variable:
    """A variable that holds ``value``, with the metadata of another, and by default its type."""
    return (kind or type(variable)).from_metadata(value, variable.get_metadata())


def reseed(module: Any, key: Array) -> None:
    """Restarts every random stream in ``module`` from its own part of ``key``."""
    for i, stream in enumerate(_streams(module)):
        shape = jnp.shape(stream.count.get_value())
        stream.key.set_value(jax.random.split(jax.random.fold_in(key, i), shape))
        stream.count.set_value(jnp.zeros(shape, jnp.uint32))


@contextlib.contextmanager
def seeded(module: _M, key: Array) -> Iterator[_M]:
    """A stand-in for ``module`` whose random streams start from ``key``.

    The module's own streams do not advance. Its other state follows the stand-in's.
    """
    if not isinstance(module, nnx.Module) or not _streams(module):
        yield module
        return
    stand_in = nnx.clone(module)
    reseed(stand_in, key)
    changes = track_updates(stand_in)
    yield stand_in
    write(module, changes())


def call_on_copy(f: Callable[..., Any], module: Any, *args: Any) -> tuple[Any, _Variables]:
    """``f(module, *args)`` as a pure function: its result, and the state that it assigned."""
    module = nnx.clone(module)
    updates = track_updates(module)
    return f(module, *args), updates()


def map_over_keys(f: Callable[[Any, Array], Any], module: Any, keys: Array) -> Any:
    """``f(module, key)`` for each key, stacked. The module's statistics get the mean update."""
    results, updates = jax.vmap(lambda key: call_on_copy(f, module, key))(keys)
    write_mean(module, updates)
    return results


def track_updates(module: Any, ignored: Any = nnx.Param | nnx.RngState) -> Callable[[], _Variables]:
    """Returns a function that gives the variables assigned since now, less ``ignored`` types."""
    before = {path: jax.tree.leaves(v) for path, v in variables_of(module).items()}

    def is_new(path: tuple[Any, ...], variable: Any) -> bool:
        return list(map(id, before.get(path, ()))) != list(map(id, jax.tree.leaves(variable)))

    return lambda: {
        path: variable
        for path, variable in variables_of(module).items()
        if is_new(path, variable) and not isinstance(variable, ignored)
    }


def write(module: Any, changes: _Variables) -> None:
    """Assigns state in place, as a Flax layer in training mode does."""
    if not changes:
        return
    current = variables_of(module)
    try:
        for path, value in changes.items():
            if isinstance(value, nnx.Variable) and path in current:
                current[path].set_raw_value(value.get_raw_value())
            else:
                nnx.update(module, nnx.from_flat_state({path: value}))
    except errors.TraceContextError as error:
        error.add_note(
            "This model updates its state, and the transformed function only closes over it. "
            "Call model.eval() to keep batch statistics fixed. To train or to advance a cache, "
            "pass the model in as an argument and return it, or use nnx.jit or pj.train_step."
        )
        raise


def write_mean(module: Any, stacked: _Variables) -> None:
    """Assigns the mean of several updates. Counters, which have no mean, take the first."""

    def average(x: Array) -> Array:
        return x.mean(0) if jnp.issubdtype(x.dtype, jnp.inexact) else x[0]

    write(module, jax.tree.map(average, stacked))


def _streams(module: Any) -> list[nnx.RngStream]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]
