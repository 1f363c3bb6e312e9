"""Divides the work of drawing outputs, shaped ``(draws, rows, ...)``, among devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from probjax._devices.placement import Placement


def map_draws(draw: Callable[[Any, Array], Any], x: Any, keys: Array, placement: Placement) -> Any:
    """``draw(x, key)`` for each key, stacked. A device works on one draw at a time."""
    shards, count = placement.shards, len(keys)
    if shards == 1 or _rows(x) >= min(shards, count):
        return jax.lax.map(functools.partial(draw, placement.split_rows(x)), keys)
    # Too few rows to go round, so each device takes draws of its own.
    rounds = keys[np.resize(np.arange(count), (-(-count // shards), shards))]
    each = jax.vmap(functools.partial(draw, x), spmd_axis_name=placement.row_axes)
    outputs = jax.lax.map(lambda keys: each(placement.split_rows(keys)), rounds)
    return jax.tree.map(lambda y: y.reshape(rounds.size, *y.shape[2:])[:count], outputs)


def map_rows(f: Callable[[Any, Any], Any], shared: Any, x: Any, placement: Placement) -> Any:
    """``f(shared, x)``, with each device given its own rows. The compiler cannot split a loop."""
    if placement.shards == 1:
        return f(shared, x)
    rows, axes = _rows(x), placement.row_axes
    padded = np.resize(np.arange(rows), rows + -rows % placement.shards)
    each = jax.shard_map(f, in_specs=(P(), P(axes)), out_specs=P(None, axes), check_vma=False)
    outputs = each(shared, jax.tree.map(lambda a: a[padded] if len(padded) > rows else a, x))
    return jax.tree.map(lambda y: y[:, :rows], outputs)


def _rows(x: Any) -> int:
    return len(jax.tree.leaves(x)[0])
