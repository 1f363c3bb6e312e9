"""Whether a model treats the rows of its input apart, and how much memory one row takes."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from probjax._jaxpr.equations import bodies, variables
from probjax._jaxpr.internals import sampler_name

_ROWS = 1013  # A prime that no layer is likely to have, so that the batch axis can be followed.


@dataclasses.dataclass(frozen=True)
class RowSizes:
    """Numbers of elements, for one row.

    Attributes:
        outputs: In the largest output.
        activations: In the largest array on the way.
        shared_weights: In the largest operand of a product that the row uses more than once.
        shapes: Of the outputs for a batch of one, which a model may squeeze.
    """

    outputs: int
    activations: int
    shared_weights: int
    shapes: tuple[tuple[int, ...], ...]


def row_sizes(f: Callable[[Any], tuple[Any, Any, Any]], args: Any) -> RowSizes | None:
    """``None`` unless each row of output and losses comes from one row of ``args`` alone.

    ``f`` gives an output, losses and new state.
    """
    leaves = jax.tree.leaves(args)
    if len({x.shape[:1] for x in leaves}) != 1 or not leaves[0].ndim:
        return None
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_ROWS, *x.shape[1:]), x.dtype), args)
    try:
        traced, (output, losses, state) = jax.make_jaxpr(f, return_shape=True)(batch)
    except (TypeError, ValueError, AssertionError):  # The first axis has a size of its own.
        return None
    outputs = jax.tree.leaves(output)
    per_row = [*outputs, *(loss for loss in losses.values() if loss.ndim)]
    if jax.tree.leaves(state) or any(x.shape[:1] != (_ROWS,) for x in per_row):
        return None
    eqns = list(_leading_to(traced.jaxpr, traced.jaxpr.outvars[: len(outputs)]))
    if any(map(_mixes_rows, eqns)):
        return None
    shapes = [var.aval.shape for eqn in eqns for var in eqn.outvars]
    return RowSizes(
        max((x.size // _ROWS for x in outputs), default=1),
        max((math.prod(shape) // _ROWS for shape in shapes if _row_axes(shape)), default=1),
        max(map(_shared_weights, eqns), default=0),
        tuple((1, *x.shape[1:]) for x in outputs),
    )


def _leading_to(jaxpr: Any, results: list[Any]) -> Iterator[Any]:
    needed = set(variables(results))
    for eqn in reversed(jaxpr.eqns):
        if needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
            yield from _with_bodies(eqn)


def _with_bodies(eqn: Any) -> Iterator[Any]:
    yield eqn
    if not sampler_name(eqn):  # Which numbers its draws, though they are independent.
        for inner in (inner for body in bodies(eqn) for inner in body.eqns):
            yield from _with_bodies(inner)


def _row_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size and size % _ROWS == 0]


def _mixes_rows(eqn: Any) -> bool:
    before, after = ([_row_axes(v.aval.shape) for v in side] for side in (eqn.invars, eqn.outvars))
    name, params = eqn.primitive.name, eqn.params
    if name == "iota":  # The row's number.
        return params["dimension"] in after[0]
    if any(isinstance(v, Literal) and np.all(v.val == _ROWS) for v in eqn.invars):  # `len(x)`.
        return True
    if not any(before) or not after:
        return False
    if name == "gather" or name.startswith("scatter"):
        axes = params["dimension_numbers"]
        indexed = axes.start_index_map if name == "gather" else axes.scatter_dims_to_operand_dims
        if not set(indexed).isdisjoint(before[0]):
            return True
    if name == "scan":
        return bool(_row_axes((params["length"],)))
    if name == "conv_general_dilated":
        return before[0] != [params["dimension_numbers"].lhs_spec[0]]
    if name.startswith("reduce_window"):
        return any(params["window_dimensions"][axis] > 1 for axis in before[0])
    if name.startswith("cum") or name in ("sort", "rev"):
        along = params.get("dimensions") or [params.get("axis", params.get("dimension"))]
        return not set(along).isdisjoint(before[0])
    return not any(after) or any(len(axes) > 1 for axes in after)


def _shared_weights(eqn: Any) -> int:
    if eqn.primitive.name == "scan":
        return max((v.aval.size for v in eqn.invars if not _row_axes(v.aval.shape)), default=0)
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated", "gather"):
        return 0
    avals = [var.aval for var in eqn.invars]
    is_dense = eqn.primitive.name == "dot_general" and avals[0].shape[:-1] == (_ROWS,)
    return 0 if is_dense else max((a.size for a in avals if not _row_axes(a.shape)), default=0)
