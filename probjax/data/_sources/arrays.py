"""Turns the data given to ``fit`` into blocks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import numpy as np
from jax import Array

from probjax._checks import check_count
from probjax._devices import Placement, is_same_everywhere
from probjax.data._gather import take_rows
from probjax.data._loader import Loader
from probjax.data._order import Order
from probjax.data._prefetch import map_ahead
from probjax.data._rows import count_rows
from probjax.data._sources.blocks import (
    Block,
    as_arrays,
    count_bytes,
    is_small,
    most_batches,
    on_host_if_free,
    padded_batches,
    padded_rows,
    take,
)
from probjax.data._sources.digest import Digest
from probjax.data._sources.position import Position
from probjax.data._sources.stream import Stream

Source: TypeAlias = "Arrays | Stream | NoData"


def as_source(
    data: Any,
    name: str,
    placement: Placement,
    batch_size: int,
    *,
    key: Array | None = None,
    dataset_size: int | None = None,
    steps: int | None = None,
) -> "Arrays | Stream":
    """Tells arrays from an iterable of batches. ``key`` shuffles arrays."""
    if isinstance(data, list | tuple):
        if data and (isinstance(data, list) or dataset_size) and _are_batches(data, dataset_size):
            rows = sum(count_rows(batch, name) for batch in data)
            return Stream(data, name, placement, dataset_size, rows, steps)
    elif isinstance(data, Iterator) or (
        jax.tree_util.all_leaves([data]) and not hasattr(data, "__array__")
    ):
        if not isinstance(data, Iterable) or isinstance(data, str):
            raise TypeError(f"fit: {name} must be arrays or an iterable of batches, got {data!r}")
        return Stream(data, name, placement, dataset_size, getattr(data, "dataset_size", 0), steps)
    if steps is not None:
        raise ValueError(
            f"fit: steps_per_epoch is for an iterable of batches or for no data, got {steps} and "
            "arrays, whose epoch is one pass"
        )
    data, rows = as_arrays(data, name)
    data = placement.adopt(data)
    if not placement.is_distributed or is_same_everywhere(data, take_rows):
        return Arrays(data, batch_size, dataset_size, key, placement)
    processes, index = jax.process_count(), jax.process_index()
    check_count(batch_size, "batch_size", f"fit on {processes} processes", minimum=processes)
    share = len(range(index, batch_size, processes))
    own = Loader(data, share, key=None if key is None else jax.random.fold_in(key, index))
    return Stream(own, name, placement, dataset_size, rows, None, is_part=True)


def _are_batches(items: Sequence[Any], dataset_size: int | None) -> bool:
    """Tells ``[batch, batch]`` from ``[x, y]``. Bare arrays need to be alike, and a size."""
    if all(isinstance(item, tuple | list | Mapping) for item in items):
        return True
    kinds = {(getattr(x, "shape", ())[1:], getattr(x, "dtype", None)) for x in items}
    return isinstance(items, list) and dataset_size is not None and len(kinds) == 1


class Arrays:
    """A whole data set, in memory or memory-mapped. A process reads only its devices' rows."""

    parts, fixed_steps, is_held, can_seek = 1, None, True, True
    settings: ClassVar[dict[str, Any]] = {"order": "fit's"}

    def __init__(
        self,
        data: Any,
        batch_size: int,
        dataset_size: int | None,
        key: Array | None,
        placement: Placement,
    ) -> None:
        self.rows, self._placement = count_rows(data), placement
        self._data = data if placement.mesh else jax.tree.map(_nearest, data)
        self.batch_size, self._most_rows = min(batch_size, self.rows), batch_size
        self._loader = Loader(self._data, self.batch_size, key=key)
        self.dataset_size: int | None = dataset_size or self.rows
        self.steps: int | None = len(self._loader)

    def batches(self, epoch: int = 0) -> Iterator[Any]:
        return self._loader.epoch(0)

    def width(self, rows: int) -> int | None:
        """How many rows a batch of ``rows`` is padded to, if it is."""
        return padded_rows(rows, self._most_rows, self.steps == 1)

    def locate(self, epoch: int, step: int, row: int) -> str:
        """Where a row of a batch lies in the user's data."""
        return self._loader._locate(epoch, step, row)

    def digest(self, batches: int | None) -> Digest:
        """That of all the rows, however few ``batches`` a run has read."""
        return Digest().add(self._data).closed()

    def example(self) -> Any:
        """Arrays with the types of a batch, and its shapes but for the rows."""
        return self._data

    def held(self) -> list[Any]:
        """All the rows, as batches of any size."""
        return [self._data]

    def blocks(self, position: Position, waiting: Callable[[], None]) -> Iterator[Block]:
        order, size = self._loader._order(position.epoch), self.batch_size
        full, rest = divmod(self.rows, size) if self.steps != 1 else (0, size)
        batch_bytes = count_bytes(self._data) * size // self.rows
        even = math.ceil(full / math.ceil(full / most_batches(batch_bytes))) if full else 1
        capacity = padded_batches(even, batch_bytes, fills_small=True)
        starts = range(position.steps, full, capacity)
        ends_short = bool(rest) and position.steps <= full

        def block(start: int) -> Block:
            if start == full:
                return self._last_batches([order])
            count = min(capacity, full - start)
            rows = np.resize(order(start * size, (start + count) * size), (capacity, size))
            return Block(self._gather(rows), count, size)

        # The next block is gathered while this one trains, where there is enough to repay a thread.
        on_host = not any(isinstance(x, Array) for x in jax.tree.leaves(self._data))
        threads = int(on_host and len(starts) > 1)
        plan = [*starts, *[full] * ends_short]
        with contextlib.closing(map_ahead(block, plan, workers=threads, ahead=threads)) as blocks:
            yield from blocks

    def whole_epochs(self, start: int, stop: int) -> Block:
        """For data that are one batch: that of each epoch from ``start`` on, as many as fit."""
        return self._last_batches(map(self._loader._order, range(start, stop)))

    def _last_batches(self, orders: Iterable[Order]) -> Block:
        """The batch that ends each of some epochs, padded."""
        rows = (self.rows - 1) % self.batch_size + 1
        width = self.width(rows)
        row_bytes = count_bytes(self._data) // self.rows
        capacity = padded_batches(1, row_bytes * (width or rows), fills_small=True)
        picked = [of(self.rows - rows, self.rows) for of in itertools.islice(orders, capacity)]
        index = np.zeros((capacity, width or rows), int)
        index[: len(picked), :rows] = picked
        return Block(self._gather(index), len(picked), rows, is_padded=width is not None)

    def _gather(self, rows: np.ndarray) -> Any:
        placement = self._placement

        def gather(x: Any) -> Array:
            if isinstance(x, Array) or not placement.is_distributed:
                return placement.put_rows(take(x, rows, placement), axis=1)
            shape, sharding = rows.shape + x.shape[1:], placement.row_sharding(rows.shape[1], 1)

            def read(index: Any) -> np.ndarray:
                return take_rows(x, rows[index[:2]])

            return jax.make_array_from_callback(shape, sharding, read)

        return jax.tree.map(gather, self._data)


class NoData:
    """A number of steps in which the batch is ``None``."""

    batch_size, parts, rows = 0, 1, None

    def __init__(self, steps: int, dataset_size: int | None) -> None:
        self.steps = self.fixed_steps = steps
        self.dataset_size: int | None = dataset_size or 1

    def locate(self, epoch: int, step: int, row: int) -> str:
        return f"step {step}"

    def held(self) -> list[Any]:
        return []

    def blocks(self, position: Position, waiting: Callable[[], None]) -> Iterator[Block]:
        yield Block(None, self.steps - position.steps, 1)


def _nearest(x: Any) -> Any:
    """Moves an array to an accelerator with ample room, which trains faster than a host gathers."""
    if isinstance(x, Array) or jax.default_backend() == "cpu" or is_small(x):
        return on_host_if_free(x)
    memory = jax.local_devices()[0].memory_stats() or {}
    free = memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)
    return jax.device_put(np.asarray(x)) if x.nbytes < free / 8 else x
