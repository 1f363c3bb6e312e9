"""Fixed points that stand in for draws of a model's output, from one pass of its moments."""

from typing import Any

import jax
import jax.numpy as jnp

from probjax.losses import Losses
from probjax.nn import model_points, spread


def output_points(model: Any, x: Any, correlated: bool | None, count: int) -> tuple[Any, Losses]:
    """The output at ``count`` or so equal points, on a new leading axis, and the losses."""
    output, losses = model_points(model, spread(model, x), correlated, count)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), output), losses
