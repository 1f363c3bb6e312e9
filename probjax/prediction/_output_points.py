"""Fixed points that stand in for draws of a model's output, from one pass of its moments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from probjax.losses import Losses
from probjax.moments import points
from probjax.nn import run, spread


def output_points(model: Any, x: Any, correlated: bool | None, count: int) -> tuple[Any, Losses]:
    """The output at ``count`` or so equal points, on a new leading axis, and the losses."""
    output, losses = run(model, spread(model, x), {}, correlated, _at_points(count))
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), output), losses


@functools.cache  # The same function is compiled once.
def _at_points(count: int) -> Any:
    return lambda results, rows: points([result.value for result in results], count, rows)
