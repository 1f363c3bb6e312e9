"""Finds the expressions in a tree or a shape, and replaces them by their values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax._checks import check_choice
from probjax.symbolic._bindings import KINDS, Kind, current_bindings, is_sympy


def is_expr(x: Any) -> bool:
    """Whether a value is symbolic.

    Args:
        x: Anything. Tuples, shapes and other trees are searched.

    Returns:
        True if ``x`` is, or holds, a symbol or an expression.
    """
    return bool(_expressions(x))


def evaluate(x: Any, kind: Kind = "static") -> Any:
    """Evaluates symbolic expressions under the current bindings.

    >>> from probjax.symbolic import Symbol, bind
    >>> n = Symbol("n")
    >>> with bind({n: 3}):
    ...     evaluate((None, 2 * n + 1, n // 2, 0))
    (None, 7, 1, 0)

    Args:
        x: An expression or a comparison, or a tuple, slice, NumPy array, ``jax.ShapeDtypeStruct``
            or other tree of them. Whatever else it holds is left as it is.
        kind: ``"static"`` or ``"tensor"``.

    Returns:
        ``x`` with each expression replaced by its value. A tensor value is an array. A static one
        is a Python number, and an ``int`` if the arithmetic gives an integer.

    Raises:
        ValueError: If a symbol has no value of this kind. There is no partial evaluation.
    """
    check_choice(kind, KINDS, "kind", "evaluate")
    if not is_expr(x):
        return x
    from probjax.symbolic._algebra import compute, exact

    values = current_bindings(kind)
    if missing := [symbol for symbol in symbols_in(x) if symbol not in values]:
        raise ValueError(_unbound_message(missing, kind))

    def value_of(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(shape=evaluate_shape(leaf.shape))
        if not is_expr(leaf):
            return leaf
        if isinstance(leaf, slice):
            return slice(*map(value_of, _parts(leaf)))
        if isinstance(leaf, np.ndarray):
            as_array: Any = jnp.asarray if kind == "tensor" else np.asarray
            return as_array(jax.tree.map(value_of, leaf.tolist()))
        own = {symbol: values[symbol] for symbol in symbols_in(leaf)}
        if kind == "tensor":
            return jnp.asarray(compute(leaf, {s: jnp.asarray(v) for s, v in own.items()}))
        return (compute if any(map(jax.export.is_symbolic_dim, own.values())) else exact)(leaf, own)

    return jax.tree.map(value_of, x)


def evaluate_shape(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """The static value of a shape, whose expressions must give sizes."""
    return tuple(_size(n) if is_sympy(n, "Expr") else n for n in shape)


def _size(expr: Any) -> Any:
    values = current_bindings("static")
    if any(jax.export.is_symbolic_dim(values.get(symbol, 0)) for symbol in expr.free_symbols):
        if expr.as_numer_denom()[1] != 1:
            raise ValueError(f"a size must be a non-negative integer, got {expr}. Divide with //")
        return evaluate(expr)
    size = evaluate(expr)
    if not isinstance(size, int) or size < 0:
        raise ValueError(f"a size must be a non-negative integer, got {expr} = {size}")
    return size


def symbols_in(x: Any) -> list[Any]:
    """The symbols in a tree, each once, in order of name."""
    found = {symbol for expr in _expressions(x) for symbol in expr.free_symbols}
    return sorted(found, key=lambda symbol: symbol.sort_key())


def _expressions(x: Any) -> list[Any]:
    found = []
    for leaf in jax.tree.leaves(x):
        is_condition = is_sympy(leaf, "Basic") and (leaf.is_Relational or leaf.is_Boolean)
        if is_sympy(leaf, "Expr") or is_condition:
            found.append(leaf)
        elif parts := _parts(leaf):
            found += _expressions(parts)
    return found


def _parts(leaf: Any) -> tuple[Any, ...]:
    """What a leaf holds that may be symbolic."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.shape
    if isinstance(leaf, slice):
        return leaf.start, leaf.stop, leaf.step
    return tuple(leaf.flat) if isinstance(leaf, np.ndarray) and leaf.dtype == object else ()


def _unbound_message(symbols: list[Any], kind: Kind) -> str:
    names = [symbol.name for symbol in symbols]
    other = KINDS[kind == "static"]
    if any(symbol in current_bindings(other) for symbol in symbols):
        hint = f"A {other} binding does not count"
    elif any(symbol.name in names for symbol in current_bindings(kind)):
        hint = "The one that is bound is another symbol with the same name"
    else:
        hint = f"Use `with bind({{{names[0]}: ...}}, kind={kind!r})`"
    return f"every symbol needs a {kind} value, got unbound {', '.join(map(repr, names))}. {hint}"
