"""Where the windows of a pooling lie, and the checks on the arguments that say so."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax._checks import Shape, check_count

Sizes: TypeAlias = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Axis:
    """``count`` windows along the axis ``index`` of an input, which has ``length`` elements."""

    index: int
    window: int
    stride: int
    pad: int
    length: int = 0
    count: int = 0

    @property
    def starts(self) -> Any:
        """Where each window begins. Negative in the padding."""
        arange: Any = jnp.arange if jax.export.is_symbolic_dim(self.count) else np.arange
        return arange(self.count, dtype=np.int32) * self.stride - self.pad

    @property
    def edges(self) -> tuple[int, int]:
        """The padding that the windows reach. The second is negative if they leave some input."""
        return self.pad, self.span - self.pad - self.length

    @property
    def span(self) -> int:
        return (self.count - 1) * self.stride + self.window

    @property
    def is_tiled(self) -> bool:
        """Whether the windows meet with no gap and no overlap."""
        return self.span == self.count * self.window

    def count_for(self, length: int, cover_all: bool) -> int:
        if length == 0:
            return 0
        room = length + 2 * self.pad - self.window + (self.stride - 1 if cover_all else 0)
        count = room // self.stride + 1
        return count - ((count - 1) * self.stride >= length + self.pad)


@dataclasses.dataclass(frozen=True)
class Windows:
    """The pooled axes of an array of rank ``ndim``. They are adjacent."""

    axes: tuple[Axis, ...]
    ndim: int

    @classmethod
    def parse(
        cls,
        caller: str,
        shape: Shape,
        window: Sizes,
        stride: Sizes | None,
        pad: Sizes,
        channels_first: bool,
    ) -> "Windows":
        """From a user's arguments. Lengths and counts are left to ``over`` or ``between``."""
        rank = len(window) if _is_sequence(window) else len(shape) - 2  # type: ignore[arg-type]
        if not _is_sequence(window) and not 1 <= rank <= 3:
            raise ValueError(
                f"{caller}: an integer window needs a batch axis, 1 to 3 spatial axes and a "
                f"channel axis, got shape {shape}. A tuple allows any number of batch axes"
            )
        if not 1 <= rank <= 3:
            raise ValueError(f"{caller}: window must have 1 to 3 sizes, got {window!r}")
        if len(shape) <= rank:
            raise ValueError(
                f"{caller}: window {window!r} needs {rank} spatial axes and a channel axis, "
                f"got shape {shape}"
            )
        first = len(shape) - rank - (0 if channels_first else 1)
        sizes = per_axis(window, rank, "window", caller, 1)
        strides = sizes if stride is None else per_axis(stride, rank, "stride", caller, 1)
        pads = per_axis(pad, rank, "pad", caller, 0)
        return cls(tuple(map(Axis, range(first, first + rank), sizes, strides, pads)), len(shape))

    def over(self, caller: str, shape: Shape, cover_all: bool) -> "Windows":
        """Laid over an input of this shape."""
        lengths = self.spatial(shape)
        counts = [a.count_for(n, cover_all) for a, n in zip(self.axes, lengths, strict=True)]
        for axis, length, count in zip(self.axes, lengths, counts, strict=True):
            if length and count < 1:
                raise ValueError(
                    f"{caller}: window must fit in the padded input, got {axis.window} for axis "
                    f"{axis.index} of shape {shape} with pad {axis.pad}"
                )
        return self._placed(lengths, counts)

    def between(self, subject: str, lengths: Shape, counts: Shape) -> "Windows":
        """With these counts, which pooling must give for these lengths, covering all or not."""
        allowed = [
            tuple(a.count_for(n, cover_all) for a, n in zip(self.axes, lengths, strict=True))
            for cover_all in (True, False)
        ]
        if counts not in allowed:
            options = " or ".join(map(str, dict.fromkeys(allowed)))
            raise ValueError(
                f"{subject} must match the windows: the spatial size {lengths} pools to {options}, "
                f"got {counts}"
            )
        return self._placed(lengths, counts)

    def _placed(self, lengths: Sequence[int], counts: Sequence[int]) -> "Windows":
        rows = zip(self.axes, lengths, counts, strict=True)
        axes = tuple(dataclasses.replace(a, length=n, count=count) for a, n, count in rows)
        return Windows(axes, self.ndim)

    @property
    def sizes(self) -> Shape:
        return tuple(axis.window for axis in self.axes)

    @property
    def lengths(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def counts(self) -> Shape:
        return tuple(axis.count for axis in self.axes)

    @property
    def volume(self) -> int:
        """The number of elements in one window."""
        return math.prod(self.sizes)

    def spatial(self, shape: Shape) -> Shape:
        return tuple(shape[axis.index] for axis in self.axes)

    def resized(self, shape: Sequence[Any], spatial: Sequence[Any]) -> tuple[Any, ...]:
        """``shape``, with ``spatial`` in place of its entries for the pooled axes."""
        return *shape[: self.axes[0].index], *spatial, *shape[self.axes[-1].index + 1 :]

    def along(self, axis: Axis, values: Any) -> Any:
        """A vector, shaped to broadcast along ``axis``."""
        return values.reshape([-1 if i == axis.index else 1 for i in range(self.ndim)])

    def flattened(self, x: Array) -> Array:
        """``x``, with its pooled axes as one."""
        return x.reshape(self.resized(x.shape, [math.prod(self.spatial(x.shape))]))

    def reduce(self, operand: Any, initial: Any, combine: Any) -> Any:
        """``lax.reduce_window`` over these windows."""
        ones = (1,) * self.ndim
        sizes = self.resized(ones, self.sizes)
        strides = self.resized(ones, [axis.stride for axis in self.axes])
        edges = [(low, max(high, 0)) for low, high in (axis.edges for axis in self.axes)]
        padding = self.resized([(0, 0)] * self.ndim, edges)
        return lax.reduce_window(operand, initial, combine, sizes, strides, padding)

    def members(self, x: Array, fill: Any) -> Iterator[Array]:
        """For each place in a window, in row-major order, what every window holds there."""
        edges = self.resized([(0, 0, 0)] * self.ndim, [(*axis.edges, 0) for axis in self.axes])
        padded = lax.pad(x, np.asarray(fill, x.dtype), edges)
        strides = self.resized((1,) * self.ndim, [axis.stride for axis in self.axes])
        for place in itertools.product(*map(range, self.sizes)):
            ends = [i + a.span - a.window + 1 for i, a in zip(place, self.axes, strict=True)]
            start = self.resized((0,) * self.ndim, place)
            yield lax.slice(padded, start, self.resized(x.shape, ends), strides)

    def positions(self, indices: Array) -> Array:
        """From places in the windows to places in the flattened input, past its end for padding."""
        position, inside = jnp.zeros_like(indices), jnp.ones((), bool)
        for axis, offset in zip(self.axes, _unravel(indices, self.sizes), strict=True):
            coordinate = offset + self.along(axis, axis.starts)
            position = position * axis.length + coordinate
            inside &= (coordinate >= 0) & (coordinate < axis.length)
        return jnp.where(inside, position, math.prod(self.lengths))

    def indices(self, positions: Array) -> Array:
        """The inverse of ``positions``, with 0 for padding."""
        index = jnp.zeros_like(positions)
        for axis, coordinate in zip(self.axes, _unravel(positions, self.lengths), strict=True):
            index = index * axis.window + coordinate - self.along(axis, axis.starts)
        return jnp.where(positions < math.prod(self.lengths), index, 0)


def per_axis(value: Any, rank: int, name: str, caller: str, minimum: int) -> Shape:
    """One integer for each of ``rank`` axes, from one for all or from a sequence."""
    if not _is_sequence(value):
        value = (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"{caller}: {name} must be an integer, or one for each of {rank} spatial axes, "
            f"got {value!r}"
        )
    return tuple(check_count(size, name, caller, minimum) for size in value)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _unravel(flat: Array, shape: Shape) -> list[Array]:
    return [flat // math.prod(shape[i + 1 :]) % size for i, size in enumerate(shape)]
