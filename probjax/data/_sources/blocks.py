"""Stacks of batches that one compiled call can loop over."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from probjax.data._rows import count_rows

# Small beside any data set worth not copying. An accelerator's steps are so short that it needs
# more of them to outweigh the cost of a call.
_HOST_BYTES, _DEVICE_BYTES = 2**24, 2**28
_STEPS = 256


@dataclasses.dataclass(frozen=True)
class Block:
    """``count`` batches of ``rows`` rows, stacked. Padding after them keeps the shape constant.

    ``cursors`` has the state of a stream's iterator after each batch.
    """

    batches: Any
    count: int
    rows: int
    cursors: Sequence[str | None] = ()


def most_batches(batch_bytes: int) -> int:
    """How many batches a block may hold."""
    budget = _HOST_BYTES if jax.default_backend() == "cpu" else _DEVICE_BYTES
    return max(1, min(_STEPS, budget // max(batch_bytes, 1)))


def count_bytes(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def as_arrays(tree: Any, name: str) -> tuple[Any, int]:
    """A pytree of NumPy or JAX arrays, none of them copied, and their number of rows."""
    rows = count_rows(tree, name)
    if rows == 0:
        raise ValueError(f"{name} must not be empty, got 0 rows")
    tree = jax.tree.map(lambda x: x if isinstance(x, Array) else np.asarray(x), tree)
    for path, x in jax.tree.leaves_with_path(tree):
        if isinstance(x, np.ndarray) and x.dtype.kind in "OSUTMm":
            raise TypeError(f"{name}{jax.tree_util.keystr(path)} must hold numbers, got {x.dtype}")
    return tree, rows
