"""One pass over inputs and targets, with their weights."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import jax

from probjax._checks import Place, Shape, at_index
from probjax._weighting import as_weights
from probjax.data._convert import Locate
from probjax.data._rows import count_rows
from probjax.data._sources.blocks import as_arrays
from probjax.data._sources.reader import Reader


def pairs(data: Any, name: str, caller: str) -> Iterator[tuple[Any, Any, Any]]:
    """``split_batch`` of ``data`` if that is one batch of arrays, or else of each batch in it."""
    if not _is_batches(data):
        yield as_arrays(split_batch(data, caller, name), name)[0]
        return
    if isinstance(data, Sized) and len(data) == sys.maxsize:  # Grain's length for repeating.
        raise ValueError(f"{caller}: {name} must end, got an endless {type(data).__name__}")
    reader = Reader(data, name)
    if reader.first is None:
        raise ValueError(f"{caller}: {name} must not be empty, got no batch")
    for i, (batch, _) in enumerate(reader.read(0, 0, None, None)):
        place = functools.partial(_place, functools.partial(reader.locate, 0, i), name)
        yield split_batch(batch, caller, f"a batch of {name}", place)


def split_batch(
    data: Any, caller: str, name: str = "batch", place: Place = at_index
) -> tuple[Any, Any, Any]:
    """The inputs, the targets and the checked weights, or ``None``, all with equal row counts."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise TypeError(
            f"{caller}: {'a batch' if name == 'batch' else name} must be a pair (x, y) or a triple "
            f"(x, y, weights), got {jax.tree.structure(data)}"
        )
    x, y, weights = (*data, None)[:3]
    rows, weights = count_rows(data[:2], name), as_weights(weights, f"{caller}: weights", place)
    if weights is not None and weights.shape[:1] != (rows,):
        raise ValueError(
            f"{caller}: weights must have a first axis for the {rows} rows of {name}, got shape "
            f"{weights.shape}. For class weights, pass class_weights[y]"
        )
    return x, y, weights


def _place(locate: Locate, name: str, index: Shape) -> str:
    return f"{at_index(index[1:])} in {locate(index[0])} of {name}"


def _is_batches(data: Any) -> bool:
    if isinstance(data, tuple | list):
        return all(isinstance(item, tuple | list) for item in data)
    is_whole = isinstance(data, str | Mapping) or hasattr(data, "__array__")
    return isinstance(data, Iterable) and not is_whole
