"""The number of examples in a pytree of arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


def count_rows(tree: Any, name: str = "data") -> int:
    """The size of the first axis, which all the leaves of `tree` must share.

    `name` is what error messages call the tree. Zero rows are not an error.

    >>> count_rows({"x": np.ones((5, 3)), "y": np.ones(5)})
    5
    """
    shapes = [
        (name + jax.tree_util.keystr(path), np.shape(leaf))
        for path, leaf in jax.tree.leaves_with_path(with_plain_mappings(tree, name))
    ]
    if not shapes:
        raise ValueError(f"{name} must hold at least one array, got {tree!r}")
    if any(not shape for _, shape in shapes):
        raise ValueError(
            f"every array in {name} must have a first axis of rows, but {_describe(shapes)}. "
            "A Python list counts as separate values: convert it with numpy.asarray."
        )
    if len({shape[0] for _, shape in shapes}) > 1:
        raise ValueError(
            f"every array in {name} must have the same number of rows, but {_describe(shapes)}"
        )
    return shapes[0][1][0]


def with_plain_mappings(tree: Any, name: str = "data") -> Any:
    """`tree` with a dictionary of arrays for each mapping that is no pytree, as a tokenizer's."""

    def as_array(x: Any, subject: str) -> Any:
        if isinstance(x, list) and len({np.shape(row) for row in x}) > 1:
            raise ValueError(f"the rows of {subject} must have one length, got several. Pad them")
        return np.asarray(x) if isinstance(x, list) else x

    def convert(path: Any, x: Any) -> Any:
        if not isinstance(x, Mapping):
            return x
        return {k: as_array(v, f"{name}{jax.tree_util.keystr(path)}[{k!r}]") for k, v in x.items()}

    return jax.tree.map_with_path(convert, tree)


def _describe(shapes: list[tuple[str, tuple[int, ...]]], limit: int = 20) -> str:
    # A list of 60,000 labels is 60,000 leaves. Where not all fit, one of each count is enough.
    shown = shapes
    if len(shapes) > limit:
        first_with: dict[tuple[int, ...], tuple[str, tuple[int, ...]]] = {}
        for path, shape in shapes:
            first_with.setdefault(shape[:1], (path, shape))
        shown = list(first_with.values())[:limit]
    text = ", ".join(
        f"{path} has {shape[0]} rows" if shape else f"{path} is a scalar" for path, shape in shown
    )
    return text if shown is shapes else f"{text} (of {len(shapes)} leaves)"
