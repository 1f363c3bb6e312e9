"""An example of a model's input, of which only the shapes matter."""

import numbers
from typing import Any

import jax

from probjax.cost import is_array, name_unknowns
from probjax.symbolic import is_sympy


def as_example(example: Any, caller: str) -> Any:
    """``example`` with a ``ShapeDtypeStruct`` for each shape, and a symbol for ``None``."""
    for shape in filter(_is_shape, jax.tree.leaves(example, _is_shape)):
        if any(isinstance(n, numbers.Integral) and int(n) < 0 for n in shape):
            raise ValueError(
                f"{caller}: a size in example must be non-negative, or None or a symbol if it is "
                f"unknown, got {shape}"
            )
    specs = name_unknowns(example, _is_shape)
    if not any(map(is_array, jax.tree.leaves(specs))):
        raise TypeError(
            f"{caller}: example must be an array, a jax.ShapeDtypeStruct, a shape as a tuple, or a "
            f"tree of those, got {example!r}"
        )
    return specs


def _is_shape(x: Any) -> bool:
    return type(x) is tuple and all(
        n is None or isinstance(n, numbers.Integral) or is_sympy(n, "Expr") for n in x
    )
