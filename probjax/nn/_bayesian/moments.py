"""The moments of a model's output over its weights, its own noise and uncertain inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.export import is_symbolic_dim

from probjax._jaxpr import row_sizes, with_fast_convolutions
from probjax.losses import Losses, is_per_dataset
from probjax.moments import (
    MAX_TRACKED,
    Ledger,
    MuCov,
    MuVar,
    Random,
    covariance_blocks,
    interpret,
    mean_of,
    settle,
    summary,
)
from probjax.nn._network.collect import call_layer
from probjax.nn._network.state import seeded, track_updates, write

_MAX_ELEMENTS, _MAX_ROWS = 2**21, 512  # In one array, and in one turn.
_MAX_COUPLED_OUTPUTS = 512  # For rows that cannot be taken apart. Each costs a pass of them all.
_SYMBOLIC_ROWS = 32  # In one turn, if the number of rows is not known. Fewer cost as much.


@dataclasses.dataclass
class _Result:
    """A leaf of what a model returns, as a node or a certain array."""

    value: Any
    dtype: Any

    def mean(self) -> Array:
        return jnp.asarray(mean_of(settle(self.value)), self.dtype)


# From the leaves of an output and the number of rows, to what is wanted of each.
_Report: TypeAlias = Callable[[Sequence[_Result], Any], list[Any]]


@dataclasses.dataclass(frozen=True)
class _Request:
    """What to compute, and the arguments that are not arrays.

    Attributes:
        correlated: ``None`` to keep correlations wherever that is affordable.
    """

    correlated: bool | None
    report: _Report
    structure: Any
    static: tuple[Any, ...]


def model_moments(
    model: nnx.Module, args: Any, kwargs: Any, correlated: bool, covariance: bool
) -> tuple[Any, Losses]:
    """What the ``moments`` method of a module returns."""
    if covariance and not correlated:
        raise ValueError("moments: covariance=True needs correlated=True, got correlated=False")
    return run(model, args, kwargs, bool(correlated), _covariances if covariance else _variances)


def _variances(results: Sequence[_Result], rows: Any) -> list[Any]:
    return [summary(result.value, result.dtype) for result in results]


def _covariances(results: Sequence[_Result], rows: Any) -> list[Any]:
    def of_each_row(x: Any, dtype: Any) -> Any:
        if not (isinstance(x, Random) or jnp.issubdtype(dtype, jnp.floating)):
            return x
        mu = jnp.asarray(mean_of(x))
        event = mu.shape[1:] if mu.shape[:1] == (rows,) else mu.shape
        if not isinstance(x, Random):
            return MuCov(mu, jnp.zeros(mu.shape + event, mu.dtype))
        return MuCov(mu, covariance_blocks(x, math.prod(event)).reshape(mu.shape + event))

    return [of_each_row(settle(result.value), result.dtype) for result in results]


def run(
    model: nnx.Module,
    args: Any,
    kwargs: Any,
    correlated: bool | None,
    report: _Report,
) -> tuple[Any, Losses]:
    """What ``report`` makes of the output, and the expected losses."""
    leaves, structure = jax.tree.flatten((args, kwargs), _is_muvar)
    count = len(jax.tree.leaves(args, _is_muvar))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array | np.ndarray | MuVar)}
    static = tuple(None if i in arrays else x for i, x in enumerate(leaves))
    rows = {i: x for i, x in arrays.items() if i < count and x.ndim}
    shared = {i: x for i, x in arrays.items() if i not in rows}
    request = _Request(correlated, report, structure, static)
    output, losses, state = _run(request, *nnx.split(model), rows, shared)
    write(model, state)
    return output, losses


@functools.partial(jax.jit, static_argnums=0)
def _run(
    request: _Request, graphdef: Any, state: Any, rows: dict[int, Any], shared: dict[int, Any]
) -> tuple[Any, Losses, Any]:
    blocks = _blocks(nnx.merge(graphdef, state, copy=True))
    weights, kls = [b._weight_moments() for b in blocks], [b._kl({}) for b in blocks]

    def call(weights: Any, arrays: dict[int, Any]) -> tuple[Any, Losses, Any]:
        model = nnx.merge(graphdef, state, copy=True)
        for block, values, kl in zip(_blocks(model), weights, kls, strict=True):
            block._pin(values, kl)
        leaves = (arrays.get(i, x) for i, x in enumerate(request.static))
        (args, kwargs), changes = request.structure.unflatten(leaves), track_updates(model)
        # Draws are averaged over, so the keys only tell one from another.
        with seeded(model, jax.random.key(0)) as stand_in:
            output, losses = call_layer(stand_in, args, jax.random.key(1), **kwargs)
        return output, losses, changes()

    def call_on_one(weights: Any, arrays: dict[int, Any]) -> tuple[Any, Losses, Any]:
        assert sizes is not None
        output, losses, changes = call(weights, arrays)
        leaves = map(jnp.reshape, jax.tree.leaves(output), sizes.shapes)
        return jax.tree.unflatten(jax.tree.structure(output), leaves), losses, changes

    def moments(f: Any, rows: dict[int, Any], correlated: bool) -> tuple[Any, Losses, Any]:
        inputs = jax.tree.leaves(rows | shared, _is_muvar)
        count = sum(x.size for x in inputs if _is_muvar(x) and x.var is not None)
        capacity = 2 * MAX_TRACKED if correlated and 0 < count <= MAX_TRACKED else 0
        results, structure = interpret(
            f, weights, rows | shared, Ledger(correlated, capacity), average_draws=True
        )
        output, *others = structure.unflatten(_Result(*result) for result in results)
        leaves, structure = jax.tree.flatten(output)
        length = next((x.shape[0] for x in rows.values()), None)
        output = jax.tree.unflatten(structure, request.report(leaves, length))
        return output, *jax.tree.map(_Result.mean, others)

    sizes = row_sizes(lambda rows: call(_means(weights), rows | _means(shared)), _means(rows))
    if sizes is None:
        output = jax.eval_shape(lambda: call(_means(weights), _means(rows | shared))[0])
        return moments(call, rows, _affordable(request.correlated, output))
    correlated = request.correlated is not False
    footprint = sizes.activations
    if correlated:
        footprint = sizes.outputs * max(footprint, sizes.shared_weights)
    size = min(max(_MAX_ELEMENTS // max(footprint, 1), 1), _MAX_ROWS)
    output, losses, _ = _by_row(lambda row: moments(call_on_one, row, correlated), rows, size)

    def joined(x: Array) -> Array:
        return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])

    def average(name: str, loss: Array) -> Array:
        return loss[0] if is_per_dataset(name) and loss.shape != (0,) else loss.mean()

    losses = {n: joined(x) if x.ndim > 1 else average(n, x) for n, x in losses.items()}
    return jax.tree.map(joined, output), losses, {}


def _affordable(correlated: bool | None, output: Any) -> bool:
    count = sum(x.size for x in jax.tree.leaves(output))
    if correlated and (is_symbolic_dim(count) or count > _MAX_COUPLED_OUTPUTS):
        raise ValueError(
            "moments: correlated=True takes one example at a time, but these examples depend "
            "on each other, as under batch normalisation in training mode, or on keyword "
            f"arguments. Together they may have {_MAX_COUPLED_OUTPUTS} outputs, got {count}. Call "
            "model.eval(), pass what has a row for each example by position, or use "
            "correlated=False"
        )
    return bool(correlated)


def _by_row(f: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """``f`` of each row as a batch of one, stacked: ``size`` rows at a time, compiled once."""
    count = jax.tree.leaves(rows)[0].shape[0]
    some = jax.vmap(lambda row: f(jax.tree.map(lambda x: x[None], row)))
    if is_symbolic_dim(count):
        size = min(size, _SYMBOLIC_ROWS)
        index = jnp.arange((count + size - 1) // size * size).reshape(-1, size)
        stacks = jax.lax.map(some, jax.tree.map(lambda x: jnp.take(x, index, 0, mode="clip"), rows))
        return jax.tree.map(lambda x: x[jnp.divmod(jnp.arange(count), size)], stacks)
    if count <= size:
        return some(rows)
    turns = -(-count // size)
    size = -(-count // turns)
    starts = np.minimum(size * np.arange(turns), count - size)  # The last turn overlaps.

    @jax.checkpoint
    @with_fast_convolutions
    def turn(start: Array) -> Any:
        return some(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), rows))

    def joined(x: Array) -> Array:
        return jnp.concatenate([x[:-1].reshape(-1, *x.shape[2:]), x[-1, turns * size - count :]])

    return jax.tree.map(joined, jax.lax.map(turn, jnp.asarray(starts)))


def _blocks(model: nnx.Module) -> list[Any]:
    """The Bayesian blocks of a model, each once."""
    return [module for _, module in nnx.iter_modules(model) if hasattr(module, "_pin")]


def _is_muvar(x: Any) -> bool:
    return isinstance(x, MuVar)


def _means(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.mu if _is_muvar(x) else x, tree, is_leaf=_is_muvar)
