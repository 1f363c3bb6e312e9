"""Sample weights: frequencies, so that a weight of 2 is two copies and a weight of 0 is none.

Weights cover the leading axes of the targets. A row counts as often as its heaviest target, so one
with some padding is one row, and one with nothing else is none. ``None`` stands for all ones.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import (
    Place,
    Shape,
    as_numpy,
    at_index,
    check_float_range,
    drop_trailing_ones,
    eagerly,
    is_key,
    is_traced,
    wide_dtype,
    widen,
)


def as_weights(weights: Any, subject: str, place: Place = at_index) -> Any:
    """``weights`` as floats, on the host if concrete. An invalid one raises, or is NaN if traced.

    ``place`` gives the words for an index.
    """
    if weights is None:
        return None
    if is_traced(weights) or not getattr(weights, "is_fully_addressable", True):
        weights = widen(jnp.asarray(weights))
        return jnp.where((weights >= 0) & (weights < jnp.inf), weights, jnp.nan)
    host = as_numpy(weights, subject, place)
    if host.dtype.kind not in "biu" and not jnp.issubdtype(host.dtype, jnp.floating):
        raise TypeError(f"{subject} must be an array of real numbers, got {host.dtype}")
    check_float_range(host, subject, place)
    floats = host.astype(wide_dtype(jax.dtypes.canonicalize_dtype(host.dtype)), copy=False)
    if not (is_valid := (floats >= 0) & (floats < np.inf)).all():
        index = tuple(map(int, np.unravel_index(is_valid.argmin(), host.shape)))
        raise ValueError(
            f"{subject} must be finite and not negative, got {host[index]}{place(index)}"
        )
    return floats


def match_weights(weights: Any, shape: Shape, caller: str) -> Any:
    """``weights``, checked and with axes of size 1 added, to broadcast to targets of ``shape``."""
    if (weights := as_weights(weights, f"{caller}: weights")) is None:
        return None
    own = drop_trailing_ones(weights.shape)
    if own != shape[: len(own)] or (not own and drop_trailing_ones(shape[:1])):
        options = dict.fromkeys(shape[: n + 1] for n in range(len(shape) or 1))
        raise ValueError(
            f"{caller}: weights must have the shape {' or '.join(map(str, options))}, for each row "
            f"or each target, got {weights.shape}. For class weights, pass class_weights[y]"
        )
    return weights.reshape(own + (1,) * (len(shape) - len(own)))


def each_weight(weights: Any, shape: Shape, caller: str) -> np.ndarray:
    """A weight for each of the targets of ``shape``, on the host."""
    matched = match_weights(weights, shape, caller)
    return np.broadcast_to(np.float32(1) if matched is None else matched, shape)


def row_weights(weights: Any) -> Any:
    """How many times each row counts."""
    if weights is None or weights.ndim < 2:
        return weights
    axes = tuple(range(1, weights.ndim))
    return weights.max(axes, initial=0) + 0 * weights.sum(axes)  # XLA's maximum may drop a NaN.


def within_rows(weights: Any) -> Any:
    """``weights`` over that of their row: those of the targets in each of its copies."""
    if weights is None:
        return None
    with eagerly():
        return ratio(weights, row_weights(weights).reshape((-1,) + (1,) * (weights.ndim - 1)))


def weighted(values: Array, weights: Any) -> Array:
    """``values`` times the ``weights`` of their leading axes: 0 for a weight of 0, even of NaN."""
    if weights is None:
        return values
    own = drop_trailing_ones(weights.shape)
    weights = weights.reshape(own + (1,) * (values.ndim - len(own)))
    return weights * jnp.where(weights == 0, 0, values)


def weighted_mean(values: Array, weights: Any, if_none: float = np.nan) -> Array:
    """The mean of ``values`` under the ``weights`` of their leading axes."""
    if weights is None:
        return values.mean()
    return ratio(weighted(values, weights).mean(), weights.mean(), if_none)


def ratio(total: Any, weight: Any, if_none: float = 0.0) -> Array:
    """``total / weight``, with a finite gradient where the weight is 0."""
    return jnp.where(weight == 0, if_none, total / jnp.where(weight == 0, 1, weight))


def fill_ignored_rows(x: Any, weights: Any) -> Any:
    """Inputs in which the rows that count take turns to stand in for those of weight 0.

    Masking a row's loss is not enough: a NaN inside the model, as from pooling over a mask of
    zeros, would still reach the gradients. And batch statistics see only rows that count. If none
    does, all hold ones, which is a valid mask, token, norm and scale.
    """
    if weights is None or (isinstance(weights, np.ndarray) and row_weights(weights).all()):
        return x
    is_ignored = row_weights(weights) == 0
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return _with_stand_ins(x, is_ignored)
    x = jax.tree.map(jnp.asarray, x)
    layout = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, x)
    return jax.sharding.auto_axes(_with_stand_ins, out_sharding=layout)(x, is_ignored)


def _with_stand_ins(x: Any, is_ignored: Any) -> Any:
    xp = np if isinstance(is_ignored, np.ndarray) else jnp
    counted, count = xp.argsort(is_ignored, stable=True), (~is_ignored).sum()
    turns = (is_ignored.cumsum() - 1) % xp.maximum(count, 1)
    rows = xp.where(is_ignored, counted[turns], xp.arange(len(is_ignored)))

    def fill(leaf: Any) -> Any:
        own = xp if isinstance(leaf, np.ndarray) else jnp
        taken = own.asarray(leaf)[rows]
        return taken if is_key(leaf) else own.where(count > 0, taken, own.ones((), taken.dtype))

    return jax.tree.map(fill, x)
