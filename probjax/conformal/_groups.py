"""The groups of Mondrian conformal prediction, by labels of any kind."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from probjax._checks import Shape, describe, drop_trailing_ones, is_traced


def labels_of(groups: Any) -> tuple[Any, ...]:
    """The distinct ones, in order."""
    if is_traced(groups):
        raise TypeError(
            "calibrate: groups must not be traced, since they decide the shape of the result, got "
            f"{describe(groups)}. Close over them"
        )
    labels = set(np.ravel(groups).tolist())
    kinds = {isinstance(x, numbers.Real) or type(x) for x in labels}
    if len(kinds) > 1 or any(x != x for x in labels):
        raise ValueError(
            "calibrate: groups must be labels of one kind with none missing, "
            f"got {sorted(labels, key=str)[:10]}"
        )
    return tuple(sorted(labels))


def group_index(groups: Any, labels: tuple[Any, ...] | None, rows: Shape, caller: str) -> Any:
    """The place of each row's label among ``labels``, or their number if it is not there."""
    if labels is None:
        return np.zeros(rows, np.int32)
    if drop_trailing_ones(np.shape(groups)) != drop_trailing_ones(rows):
        raise ValueError(
            f"{caller}: groups must have one label for each row, and so the shape {rows}, "
            f"got {np.shape(groups)}"
        )
    if is_traced(groups):
        known, groups = jnp.array(labels), jnp.reshape(jnp.asarray(groups), rows)
        index = jnp.searchsorted(known, groups)
        return jnp.where(known[index] == groups, index, len(labels))
    places = {label: i for i, label in enumerate(labels)}
    found = [places.get(label, len(labels)) for label in np.ravel(groups).tolist()]
    return np.array(found, np.int32).reshape(rows)
