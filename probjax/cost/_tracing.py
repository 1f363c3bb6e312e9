"""Traces a function on shapes alone, with JAX's symbolic dimensions in place of symbols."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from probjax import symbolic
from probjax._jaxpr import partition
from probjax.symbolic import current_bindings, symbols_in

Size: TypeAlias = Any  # An int, or a SymPy expression.


class Unknowns:
    """The symbols of a tree that have no static value, each with a dimension to stand for it."""

    def __init__(self, tree: Any) -> None:
        known = current_bindings("static")
        self.symbols: dict[str, Any] = {}
        for symbol in symbols_in(tree):
            if symbol not in known:
                stem = re.sub(r"^\d|\W", "_", symbol.name, flags=re.ASCII)
                self.symbols[f"{stem}_{len(self.symbols)}"] = symbol
        self._dims = jax.export.symbolic_shape(",".join(self.symbols)) if self.symbols else ()

    def trace(self, f: Callable[..., Any], *args: Any) -> Any:
        """The jaxpr of ``f(*args)``. Arrays and floats are traced, and the rest is passed on."""

        def call(*arrays: Array) -> list[Any]:
            results = f(*jax.tree.unflatten(structure, merge(arrays)))
            return [x for x in jax.tree.leaves(results) if isinstance(x, Array)]

        with self._bound():
            leaves, structure = jax.tree.flatten(args)
            arrays, merge = partition(symbolic.evaluate(leaves), is_array)
            return jax.make_jaxpr(call)(*arrays).jaxpr

    def size(self, dim: Any, **names: Any) -> Size:
        """A dimension, or its text, in terms of the symbols."""
        if isinstance(dim, int | np.integer) or str(dim).isdigit():
            return int(dim)
        import sympy

        functions = {"floordiv": operator.floordiv, "mod": operator.mod}
        names |= functions | {"max": sympy.Max, "min": sympy.Min} | self.symbols
        text = str(dim).replace("^", "**")
        # The caller's own JAX dimensions are known by name alone, as SymPy's plain symbols are.
        others = {name: sympy.Symbol(name) for name in re.findall(r"[^\W\d]\w*", text)}
        return sympy.parse_expr(text, others | names)

    def shape(self, x: Any) -> tuple[Size, ...]:
        """The shape of an array in terms of the symbols."""
        return tuple(map(self.size, getattr(x, "shape", ())))

    @contextlib.contextmanager
    def _bound(self) -> Iterator[None]:
        try:
            with symbolic.bind(dict(zip(self.symbols.values(), self._dims, strict=True))):
                yield
        except Exception as error:
            if self.symbols:
                error.add_note(
                    f"The sizes {', '.join(self.symbols)} are symbolic here, and known only to be "
                    "positive. If the function needs more, bind them, or write the size in a form "
                    "that shows it, such as `n + 8` or `4 * n`."
                )
            raise


def name_unknowns(tree: Any, is_shape: Callable[[Any], bool] = lambda _: False) -> Any:
    """``tree`` with a new symbol for each size that is ``None``, and float32 for a bare shape.

    A ``None`` in the first axis is the batch, which is the same for all.
    """
    batch = functools.cache(lambda: symbolic.Symbol("batch"))

    def named(shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            n if n is not None else symbolic.Symbol(f"axis{axis}") if axis else batch()
            for axis, n in enumerate(shape)
        )

    def spec(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct) and None in x.shape:
            return x.update(shape=named(x.shape))
        return jax.ShapeDtypeStruct(named(x), np.float32) if is_shape(x) else x

    return jax.tree.map(spec, tree, is_leaf=is_shape)


def is_array(x: Any) -> bool:
    """Whether ``x`` is traced, and not passed on as it is."""
    return isinstance(x, Array | np.ndarray | np.inexact | jax.ShapeDtypeStruct | float | complex)
