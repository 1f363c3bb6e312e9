"""Stacks of batches that one compiled call can loop over."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from probjax._checks import is_key
from probjax._devices import Placement
from probjax.data._convert import Locate, for_jax
from probjax.data._gather import take_rows
from probjax.data._rows import count_rows, with_plain_mappings

# Small beside any data set worth not copying. An accelerator's steps are so short that it needs
# more of them to outweigh the cost of a call.
_HOST_BYTES, _DEVICE_BYTES = 2**24, 2**28
_STEPS = 256
_SMALL_BYTES = 2**16  # Gathering so much costs next to nothing.
_FEWEST_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Block:
    """``count`` batches of ``rows`` rows, stacked. Padding after them keeps the shape constant.

    ``cursors`` has the state of a stream's iterator after each batch. If ``is_padded``, the batches
    have been through ``padded_rows``, and only their first ``rows`` rows count.
    """

    batches: Any
    count: int
    rows: int
    cursors: Sequence[str | None] = ()
    is_padded: bool = False


def most_batches(batch_bytes: int) -> int:
    """How many batches a block may hold."""
    budget = _HOST_BYTES if jax.default_backend() == "cpu" else _DEVICE_BYTES
    return max(1, min(_STEPS, budget // max(batch_bytes, 1)))


def padded_batches(count: int, batch_bytes: int, fills_small: bool = False) -> int:
    """The capacity of a block for ``count`` batches. Few exist, so that few programs are needed."""
    least = _SMALL_BYTES // max(batch_bytes, 1) if fills_small else 1
    return min(most_batches(batch_bytes), _round_up(max(count, least)))


def padded_rows(rows: int, batch_size: int, is_alone: bool) -> int | None:
    """How many rows a batch is padded to. A full one is not, unless it is the whole data set."""
    if rows == 1 or (rows == batch_size and not is_alone):  # One row broadcasts, unlike several.
        return None
    width = _round_up(max(rows, _FEWEST_ROWS))
    return min(width, batch_size) if rows < batch_size else width


def _round_up(count: int) -> int:
    """To a power of two; or, if that adds 64 or more, by at most a quarter."""
    power = 1 << (count - 1).bit_length()
    step = max(power // 8, min(power, 64))
    return -(-count // step) * step


def pad_rows(batch: Any, width: int | None, placement: Placement) -> Any:
    """A batch with its rows repeated until there are ``width``."""
    if width is None:
        return batch
    rows = np.resize(np.arange(count_rows(batch)), width)
    return jax.tree.map(lambda x: take(on_host_if_free(x), rows, placement), batch)


def take(x: Any, rows: np.ndarray, placement: Placement) -> Any:
    """``x[rows]``, where ``x`` is."""
    if not isinstance(x, Array):
        return take_rows(x, rows)
    with placement.active():
        return _take(x, rows)


_take = jax.jit(lambda x, rows: x[rows])


def on_host_if_free(x: Any) -> Any:
    """A NumPy array, if that costs next to nothing. To gather from JAX's, each size compiles."""
    is_near = isinstance(x, Array) and not is_key(x) and len(x.devices()) == 1
    if is_near and (jax.default_backend() == "cpu" or (is_small(x) and not x.committed)):
        return np.asarray(x)
    return x


def is_small(x: Any) -> bool:
    """Whether an accelerator gets its rows from the host about as quickly as from itself."""
    return x.nbytes <= 2**20


def count_bytes(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def as_arrays(tree: Any, name: str, locate: Locate = "row {}".format) -> tuple[Any, int]:
    """A pytree of arrays whose rows JAX can take as they are, and their number of rows."""
    rows = count_rows(tree := with_plain_mappings(tree, name), name)
    if rows == 0:
        raise ValueError(f"{name} must not be empty, got 0 rows")
    return for_jax(tree, name, locate), rows
