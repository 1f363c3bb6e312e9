"""Batches of a pytree of arrays."""

import math
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from probjax._checks import as_key, check_callable, check_count
from probjax.data._convert import for_jax
from probjax.data._gather import FloatView, take_rows
from probjax.data._order import Order, row_order
from probjax.data._prefetch import map_ahead
from probjax.data._rows import count_rows, with_plain_mappings


class Loader:
    """A data loader: cuts a pytree of arrays into minibatches, without copying the data.

    Each pass over the loader is the next epoch: 0, 1, 2 and so on.

    >>> loader = Loader({"x": np.arange(5)}, batch_size=2)
    >>> [batch["x"].tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]

    Args:
        data: NumPy, memory-mapped or JAX arrays with first axes of one size, in any pytree.
        batch_size: Rows in each batch but the last, which may have fewer.
        key: Shuffles the rows, differently in each epoch. Without it they stay in order.
        transform: A function applied to each batch.
        drop_last: Whether to leave out a last batch with fewer rows.
        num_workers: Threads that prepare batches. The order does not depend on it.
        prefetch: Batches kept ready, beyond the one that each worker is preparing.
        device: A device or sharding to put batches on ahead of use. A last batch whose rows do not
            divide among the shards is replicated along its rows. By default nothing is moved:
            NumPy data gives NumPy batches.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        key: jax.Array | None = None,
        transform: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        prefetch: int = 2,
        device: "jax.Device | Sharding | None" = None,
    ) -> None:
        self._dataset_size = _check_data(data := with_plain_mappings(data))
        self._batch_size = check_count(batch_size, "batch_size", "Loader")
        self._num_workers = check_count(num_workers, "num_workers", "Loader", minimum=0)
        self._prefetch = check_count(prefetch, "prefetch", "Loader", minimum=0)
        if transform is not None:
            check_callable("transform", transform)
        if device is not None:
            _check_device(device, self._batch_size)
        if drop_last and batch_size > self._dataset_size:
            raise ValueError(
                f"with drop_last=True, batch_size must be at most the {self._dataset_size} rows "
                f"of data, got {batch_size}"
            )
        self._data = data
        self._seed = None if key is None else jax.random.key_data(as_key(key, "Loader")).tolist()
        self._transform = transform
        self._device = device
        unused = self._dataset_size % self._batch_size if drop_last else 0
        self._starts = range(0, self._dataset_size - unused, self._batch_size)
        self._next_epoch = 0

    @property
    def dataset_size(self) -> int:
        """The number of rows in the data, those that `drop_last` leaves out included."""
        return self._dataset_size

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return len(self._starts)

    def __iter__(self) -> Generator[Any, None, None]:
        batches = self.epoch(self._next_epoch)
        self._next_epoch += 1
        return batches

    def epoch(self, n: int) -> Generator[Any, None, None]:
        """The batches of epoch `n`, whose order depends only on the key and `n`."""
        return self._epoch(check_count(n, "n", "Loader.epoch", minimum=0), 0)

    def _epoch(self, n: int, first: int) -> Generator[Any, None, None]:
        order, size = self._order(n), self._batch_size
        rows = (order(start, start + size) for start in self._starts[first:])
        # With no thread and no transfer to overlap with, working ahead would only hold memory.
        overlaps = self._num_workers > 0 or self._device is not None
        ahead = self._num_workers + self._prefetch if overlaps else 0
        return map_ahead(self._batch, rows, workers=self._num_workers, ahead=ahead)

    def _order(self, epoch: int) -> Order:
        return row_order(self._dataset_size, self._seed, epoch)

    def _locate(self, epoch: int, batch: int, row: int) -> str:
        """Where a row of a batch lies in the data."""
        start = batch * self._batch_size
        return _name_row(self._order(epoch)(start, start + self._batch_size), row)

    def _batch(self, rows: np.ndarray) -> Any:
        batch = jax.tree.map(lambda array: _take(array, rows), self._data)
        if self._transform is not None:
            batch = self._transform(batch)
        if self._device is None:
            return batch
        batch = for_jax(batch, "Loader: batch", lambda row: f"{_name_row(rows, row)} of data")
        return _place(batch, self._device, len(rows))


def _name_row(rows: np.ndarray, row: int) -> str:
    return f"row {rows[row]}" if row < len(rows) else "a row that the transform added"


def _take(array: Any, rows: np.ndarray) -> Any:
    if isinstance(array, jax.Array) and isinstance(array.sharding, NamedSharding):
        # A mesh with explicit axes refuses to guess the sharding of gathered rows.
        return array.at[rows].get(out_sharding=array.sharding.update(spec=PartitionSpec()))
    # A copy, so a transform that works in place cannot change the data.
    return array[rows] if isinstance(array, jax.Array) else take_rows(array, rows)


def _check_data(data: Any) -> int:
    size = count_rows(data)
    if size == 0:
        raise ValueError("data must have at least one row, got 0")
    for path, leaf in jax.tree.leaves_with_path(data):
        if not isinstance(leaf, np.ndarray | jax.Array | FloatView):
            raise TypeError(
                f"data{jax.tree_util.keystr(path)} must be a NumPy or JAX array, "
                f"got {type(leaf).__name__}. Convert it with numpy.asarray."
            )
    return size


def _check_device(device: Any, batch_size: int) -> None:
    if not isinstance(device, jax.Device | Sharding):
        raise TypeError(
            f"device must be a jax.Device, such as jax.devices()[0], or a sharding, got {device!r}"
        )
    if batch_size % (shards := _row_shards(device)):
        raise ValueError(
            f"batch_size must be a multiple of the {shards} shards that device splits rows into, "
            f"got {batch_size}"
        )


def _place(batch: Any, device: Any, rows: int) -> Any:
    if rows % _row_shards(device):
        # JAX has no uneven shards. Padding would invent rows and dropping would lose them.
        device = device.update(spec=PartitionSpec(None, *device.spec[1:]))
    return jax.device_put(batch, device)


def _row_shards(device: Any) -> int:
    if not isinstance(device, NamedSharding) or not device.spec or device.spec[0] is None:
        return 1
    axes = device.spec[0] if isinstance(device.spec[0], tuple) else (device.spec[0],)
    return math.prod(device.mesh.shape[axis] for axis in axes)
