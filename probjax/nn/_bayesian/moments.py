"""The moments of a model's output over its weights, its own noise and uncertain inputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from probjax.losses import Losses, is_per_dataset
from probjax.moments import MuVar, OutputOptions, batch_moments
from probjax.nn._bayesian.fixed_draws import weight_factors
from probjax.nn._network.collect import call_layer
from probjax.nn._network.signature import spread
from probjax.nn._network.state import seeded, track_updates, write


def model_moments(
    model: nnx.Module, args: Any, kwargs: Any, correlated: bool, covariance: bool
) -> tuple[Any, Losses]:
    """What the ``moments`` method of a module returns."""
    if covariance and not correlated:
        raise ValueError("moments: covariance=True needs correlated=True, got correlated=False")
    return _propagate(model, args, kwargs, OutputOptions(bool(correlated), bool(covariance)))


def output_points(model: Any, x: Any, correlated: bool | None, count: int) -> tuple[Any, Losses]:
    """Stand-ins for draws of the output: ``count`` or so sigma points. And the expected losses."""
    options = OutputOptions(correlated, num_points=count)
    output, losses = _propagate(model, spread(model, x), {}, options)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), output), losses


def _propagate(model: Any, args: Any, kwargs: Any, options: OutputOptions) -> tuple[Any, Losses]:
    leaves, structure = jax.tree.flatten((args, kwargs), lambda x: isinstance(x, MuVar))
    count = len(jax.tree.leaves(args, lambda x: isinstance(x, MuVar)))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array | np.ndarray | MuVar)}
    static = tuple(None if i in arrays else x for i, x in enumerate(leaves))
    rows = {i: x for i, x in arrays.items() if i < count and x.ndim}
    shared = {i: x for i, x in arrays.items() if i not in rows}
    output, losses, state = _run((options, structure, static), *nnx.split(model), rows, shared)
    write(model, state)
    return output, losses


@functools.partial(jax.jit, static_argnums=0)
def _run(
    request: Any, graphdef: Any, state: Any, rows: dict[int, Any], shared: dict[int, Any]
) -> tuple[Any, Losses, Any]:
    weights, model_at = weight_factors(nnx.merge(graphdef, state, copy=True))
    options, structure, static = request

    def call(weights: Any, arrays: dict[int, Any]) -> tuple[Any, Losses, Any]:
        model = model_at(weights)
        leaves = (arrays.get(i, x) for i, x in enumerate(static))
        (args, kwargs), changes = structure.unflatten(leaves), track_updates(model)
        # Draws are averaged over, so the keys only tell one from another.
        with seeded(model, jax.random.key(0)) as stand_in:
            output, losses = call_layer(stand_in, args, jax.random.key(1), **kwargs)
        return output, losses, changes()

    return batch_moments(call, weights, rows, shared, options, is_per_dataset)
