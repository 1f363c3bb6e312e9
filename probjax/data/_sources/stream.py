"""Blocks from an iterable of batches, of which each process may hold a part."""

import collections
import functools
import itertools
import math
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._devices import Placement, gather, is_same_everywhere
from probjax.data._gather import take_rows
from probjax.data._loader import Loader
from probjax.data._rows import count_rows, with_plain_mappings
from probjax.data._sources.blocks import (
    Block,
    count_bytes,
    most_batches,
    pad_rows,
    padded_batches,
    padded_rows,
)
from probjax.data._sources.digest import Digest
from probjax.data._sources.position import Position
from probjax.data._sources.reader import Item, Reader


class Stream:
    """One pass for each epoch; or, given ``steps``, one pass in all, cut into epochs of that many.

    Attributes:
        parts: How many processes add rows of their own to each batch.
        fixed_steps: ``steps``, as given.
        batch_size: The rows of the first batch, over all parts.
        is_held: Whether all the rows can be looked at without iterating, as a list's can.
        settings: What else decides the batches, where that is known.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        name: str,
        placement: Placement,
        dataset_size: int | None,
        own_rows: int | None,
        steps: int | None,
        is_part: bool = False,
    ) -> None:
        if isinstance(batches, Iterator) and steps is None:
            raise TypeError(
                f"fit: {name} must be iterable once for each epoch, got a "
                f"{type(batches).__name__}, which one pass uses up. Pass a list, an object "
                "with an __iter__ method, or for training steps_per_epoch"
            )
        length = len(batches) if isinstance(batches, Sized) else None
        if length == sys.maxsize and steps is None:  # How Grain says that it repeats for ever.
            raise ValueError(
                f"fit: {name} must end, or come with steps_per_epoch, got an endless "
                f"{type(batches).__name__}"
            )
        self._reader = Reader(batches, name)
        self._name, self._placement, self.fixed_steps = name, placement, steps
        first = self._reader.first
        told = placement.from_all([0 if first is None else count_rows(first), own_rows, length])
        if not all(rows for rows, _, _ in told):
            raise ValueError(f"{name} must not be empty, got no batch in epoch 1")
        self._held, self.settings = _contents(batches)
        self.is_held, self.can_seek = bool(self._held), self._reader.can_seek
        is_shared = placement.is_distributed and not is_part and told.count(told[0]) == len(told)
        seed = np.array(self.settings.get("order") or (), np.uint32)
        is_shared = is_shared and is_same_everywhere([first, self._held, seed], take_rows)
        # What cannot be compared now is compared as it comes.
        self._must_agree = is_shared and not (self.is_held and not self.settings.get("transform"))
        told = told[:1] if is_shared else told
        first_rows, sizes, lengths = zip(*told, strict=True)
        self.parts, self.batch_size = len(told), sum(first_rows)
        self.rows: int | None = sum(sizes) if all(sizes) else None
        self.dataset_size: int | None = dataset_size or self.rows
        self.steps: int | None = steps or (max(lengths) if all(lengths) else None)

    def batches(self, epoch: int = 0) -> Iterator[Any]:
        """For validation: the same batches after each epoch, unless the iterable shuffles."""
        position = Position(epoch=0 if self._reader.is_indexed else epoch)
        return (batch for batch, _ in self._items(position))

    def width(self, rows: int) -> int | None:
        """How many rows a batch of ``rows`` is padded to, if it is."""
        return padded_rows(rows, self.batch_size, self.steps == 1 and self.fixed_steps is None)

    def example(self) -> Any:
        """Arrays with the types of a batch, and its shapes but for the rows."""
        return self._reader.first

    def held(self) -> list[Any]:
        """This process's rows, as batches of any size, if they can be had without iterating."""
        return [] if self.settings.get("transform") else self._held

    def keep_digests(self) -> None:
        """Has ``digest`` cover what is read from now on."""
        if not self.is_held:
            self._reader.keep_digests((self.can_seek and self.fixed_steps) or math.inf)

    def read_again(self, batches: int | None) -> None:
        """Reads the first ``batches`` of the first pass, or all, for their digest."""
        if not self.is_held and batches != 1:
            collections.deque(self._reader.read(0, 0, batches, None), maxlen=0)

    def digest(self, batches: int | None) -> Digest:
        """That of this process's rows: all if they are held, or else of the first ``batches``."""
        if self.is_held:
            return functools.reduce(Digest.add, self._held, Digest()).closed()
        return self._reader.digest(math.inf if batches is None else batches)

    def locate(self, epoch: int, step: int, row: int) -> str:
        """Where a row of a batch lies in the user's data."""
        if self.fixed_steps is not None:
            epoch, step = 0, epoch * self.fixed_steps + step
        if self.parts > 1:
            return f"row {row} of the processes' joined batch {step}"
        return self._reader.locate(epoch, step, row)

    def blocks(self, position: Position, waiting: Callable[[], None]) -> Iterator[Block]:
        """``waiting`` is called after each batch, since a block of them may be long in coming."""
        # The first block of a layout fixes its length, so that it compiles once.
        capacities = position.capacities
        group: list[Item] = []
        layout = ""

        def block() -> Block:
            batches, cursors = zip(*group, strict=True)
            group.clear()
            capacity = padded_batches(len(batches), count_bytes(batches[0]))
            padding = capacities.setdefault(layout, capacity) - len(batches)
            width = self.width(rows := count_rows(batches[0]))
            wide = [pad_rows(batch, width, self._placement) for batch in batches]
            stacked = jax.tree.map(self._stack, *wide, *wide[-1:] * padding)
            return Block(stacked, len(batches), rows, cursors, is_padded=width is not None)

        for batch, cursor in self._items(position):
            waiting()
            own = _layout(batch)
            if group and own != layout:
                yield block()
            layout = own
            group.append((batch, cursor))
            if len(group) == capacities.get(layout, most_batches(count_bytes(batch))):
                yield block()
        if group:
            yield block()

    def _items(self, position: Position) -> Iterator[Item]:
        epoch, steps, rows = position.epoch, position.steps, position.rows
        if self.fixed_steps is None:
            items = self._reader.read(epoch, steps, None, position.cursor)
        else:
            start = epoch * self.fixed_steps
            items = self._reader.read(0, start + steps, start + self.fixed_steps, position.cursor)
        items = ((self._placement.adopt(batch), cursor) for batch, cursor in items)
        items = self._agreeing(items) if self._must_agree else items
        for item in self._joined(items, position.cursor) if self.parts > 1 else items:
            steps, rows = steps + 1, rows + count_rows(item[0])
            yield item
        if self.fixed_steps is not None and steps < self.fixed_steps:
            raise ValueError(
                f"fit: with steps_per_epoch={self.fixed_steps}, {self._name} must last for all "
                f"epochs, but it ended after {start + steps} batches"
            )
        if steps == 0:
            raise ValueError(f"{self._name} must not be empty, got no batch in epoch {epoch + 1}")
        if (
            epoch == 0
            and self.fixed_steps is None
            and self.dataset_size
            and rows > self.dataset_size
        ):
            warnings.warn(
                f"an epoch of {self._name} has {rows} rows, but dataset_size is "
                f"{self.dataset_size}. It should count rows, not batches: it scales the KL",
                stacklevel=2,
            )

    def _agreeing(self, items: Iterator[Item]) -> Iterator[Item]:
        """The batches, as long as every process has the same ones."""
        for i, item in enumerate(itertools.chain(items, [None])):
            if not is_same_everywhere(item and item[0]):
                raise ValueError(
                    f"fit: the processes' batches of {self._name} must be the same throughout, or "
                    f"differ from the first on, but they began alike and now differ, {i} batches "
                    "further. Seed them alike, or let each process start with rows of its own"
                )
            if item is not None:
                yield item

    def _joined(self, items: Iterator[Item], cursor: str | None) -> Iterator[Item]:
        """Batches of every process's rows, until all have run out."""
        batch = self._placement.adopt(self._reader.first)
        while True:
            nothing = jax.tree.map(lambda x: x[:0], batch)
            batch, cursor = next(items, (nothing, cursor))
            kind = zlib.crc32(_layout(batch, first_axis=1).encode())
            counts, kinds = gather(np.array([count_rows(batch), kind], np.uint32)).T.tolist()
            if not any(counts):
                return
            if len(set(kinds)) > 1:
                raise ValueError(
                    f"fit: the processes' batches of {self._name} must differ in their number of "
                    f"rows alone, but not all have this one's {_layout(batch, first_axis=1)}"
                )
            yield _join(batch, counts, self._placement), cursor

    def _stack(self, *arrays: Any) -> Array:
        if not any(isinstance(x, Array) for x in arrays):
            return self._placement.put_rows(np.stack(arrays), axis=1)
        with self._placement.active():
            return self._placement.put_rows(_stack(arrays), axis=1)


_stack = jax.jit(jnp.stack)


def _contents(batches: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arrays behind a loader or a list, and how a loader makes batches of them."""
    if isinstance(batches, Loader):
        settings = {
            "order": batches._seed,
            "batches": len(batches),
            "transform": batches._transform,
        }
        return [batches._data], settings
    if isinstance(batches, list | tuple):
        arrays = (
            jax.tree.map(lambda x: x if isinstance(x, Array) else np.asarray(x), b)
            for b in with_plain_mappings(batches)
        )
        return list(arrays), {"order": None, "batches": len(batches), "transform": None}
    return [], {}


def _join(batch: Any, counts: list[int], placement: Placement) -> Any:
    """One batch from each process's ``counts`` rows. Only uneven parts travel between hosts."""
    assert placement.mesh is not None
    most = max(counts)
    if min(counts) == most and most % jax.local_device_count() == 0:
        sharding = placement.sharding(placement.mesh.axis_names)
        with jax.set_mesh(None):
            return jax.make_array_from_process_local_data(sharding, batch)
    parts = gather(jax.tree.map(lambda x: np.resize(x, (most, *x.shape[1:])), batch))
    is_real = np.arange(most) < np.array(counts)[:, None]
    return jax.tree.map(lambda x: x[is_real], parts)


def _layout(batch: Any, first_axis: int = 0) -> str:
    return ", ".join(
        f"{jax.tree_util.keystr(path)}: {x.dtype}{list(x.shape[first_axis:])}"
        for path, x in jax.tree.leaves_with_path(batch)
    )
