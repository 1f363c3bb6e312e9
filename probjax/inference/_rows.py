"""One pass over the data in chunks of a fixed size, shared out among devices and processes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from probjax._devices import Placement, gather, is_same_everywhere
from probjax._weighting import row_weights
from probjax.data import count_rows

_SAMPLE_ROWS, _SAMPLE_BYTES = 4096, 2**26
_COPIED_BYTES = 2**26  # At a time, to leave rows out of data that may be memory-mapped.


def local(placement: Placement) -> Placement:
    """This process's devices. Processes work apart, since their streams need not be as long."""
    if not placement.is_distributed:
        return placement
    return Placement(Mesh(np.array(jax.local_devices()), ("rows",)), ("rows",))


def summed(tree: Any, placement: Placement) -> Any:
    """The sum of a tree of NumPy arrays over all processes."""
    if not placement.is_distributed:
        return tree
    return jax.tree.map(lambda x: x.sum(0, np.float64), gather(tree))


def own_share(pairs: Iterator[Any], placement: Placement) -> Iterator[Any]:
    """This process's rows of each batch, on the host. Those that all hold are dealt out."""

    def on_host(x: Any) -> np.ndarray:
        return np.asarray(x if getattr(x, "is_fully_addressable", True) else placement.fetch(x))

    batches: Iterator[Any] = (jax.tree.map(on_host, pair) for pair in pairs)
    first = next(batches)
    batches = itertools.chain([first], batches)
    if not (placement.is_distributed and is_same_everywhere(first)):
        return batches

    def share(batch: Any) -> Any:
        if batch is not first and not is_same_everywhere(batch):
            raise ValueError(
                "laplace_posterior: the processes' batches must be all the same or all their own, "
                "but they began alike and now differ"
            )
        return _take(batch, slice(jax.process_index(), None, jax.process_count()))

    return map(share, batches)


def counted_rows(batches: Iterator[Any]) -> Iterator[Any]:
    """Batches ``(x, y, weights, row numbers)`` less their rows of weight 0; at least one batch."""
    end, is_empty = 0, True
    for batch in batches:
        count, weights = count_rows(batch), batch[2]
        batch, end = (*batch, np.arange(end, end + count)), end + count
        kept = batch[3] if weights is None else np.flatnonzero(row_weights(weights))
        step = max(_COPIED_BYTES * count // sum(x.nbytes + 1 for x in jax.tree.leaves(batch)), 1)
        if count and len(kept) == count:
            yield batch
        else:
            yield from (_take(batch, kept[i : i + step]) for i in range(0, len(kept), step))
        is_empty &= not len(kept)
    if is_empty:
        yield _take(batch, slice(0))


class Rows:
    """The rows of a sequence of batches, whatever their sizes.

    Attributes:
        taken: How many have been taken.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)
        self._waiting = next(self._batches)
        self.taken = 0

    @property
    def in_sight(self) -> int:
        """How many are known to be left: all of an array's, or the rest of a stream's batch."""
        return count_rows(self._waiting)

    def example(self, count: int = 1) -> Any:
        """``count`` rows, which are not taken."""
        return jax.tree.map(lambda x: np.resize(x[:count], (count, *x.shape[1:])), self._waiting)

    def available(self, most: int) -> int:
        """How many of the next ``most`` rows there are like one another in shape."""
        parts = [self._waiting]
        while sum(map(count_rows, parts)) < most and (batch := next(self._batches, None)):
            parts = [part for part in parts if count_rows(part)]
            if parts and row_type(batch) != row_type(parts[0]):
                self._batches = itertools.chain([batch], self._batches)
                break
            parts.append(batch)
        if len(parts) > 1:
            parts = [jax.tree.map(lambda *xs: np.concatenate(xs), *parts)]
        self._waiting = parts[0]
        return min(count_rows(self._waiting), most)

    def take(self, count: int, size: int) -> Any:
        """The next ``count`` rows, which must be available, repeated to make ``size``."""
        chunk = _take(self._waiting, slice(count) if count == size else np.arange(size) % count)
        self._waiting, self.taken = _take(self._waiting, slice(count, None)), self.taken + count
        return chunk

    def sample(self) -> "Rows":
        """Some of the rows, which are not taken: from all over an array, or a stream's first."""
        row_bytes = sum(x.nbytes for x in jax.tree.leaves(self.example()))
        count = self.available(min(_SAMPLE_ROWS, _SAMPLE_BYTES // row_bytes + 1))
        chosen = np.arange(count) * self.in_sight // max(count, 1)
        return Rows([_take(self._waiting, chosen)])


def _take(batch: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], batch)


def row_type(batch: Any) -> Any:
    """What batches have in common if their rows can be joined."""
    return jax.tree.structure(batch), *((x.shape[1:], x.dtype) for x in jax.tree.leaves(batch))
