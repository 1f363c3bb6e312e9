"""Scopes that give symbols values, and that JAX's caches of traced functions can tell apart."""

import contextlib
import hashlib
import numbers
import sys
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import check_choice, describe, is_traced

Kind: TypeAlias = Literal["static", "tensor"]
KINDS: tuple[Kind, ...] = ("static", "tensor")


class _Binding(NamedTuple):
    value: Any
    fingerprint: Hashable  # Equal only for values that would be traced alike.


class _Scope(threading.local):
    def __init__(self) -> None:
        self.bindings: dict[tuple[Kind, Any], _Binding] = {}


_scope = _Scope()
# `jit`, `scan`, `checkpoint` and the rest reuse a trace only under an equal value of this.
_cache_key = jax.make_user_context(frozenset())


@contextlib.contextmanager
def bind(values: Mapping[Any, Any], kind: Kind = "static") -> Iterator[None]:
    """Binds symbols to values inside a ``with`` block, in this thread.

    An inner block overrides the outer ones and inherits the rest. The two kinds do not affect each
    other. JAX traces and compiles afresh under bindings that it has not met, so no cached function
    sees old values. To vary an array without compiling, bind an argument inside ``jit``.

    >>> from probjax.symbolic import Symbol, evaluate
    >>> x = Symbol("x")
    >>> def square(value):
    ...     with bind({x: value}, kind="tensor"):
    ...         return evaluate(x**2, kind="tensor")
    >>> float(jax.jit(jax.grad(square))(3.0))
    6.0

    Args:
        values: From each symbol to its value.
        kind: ``"static"`` for numbers that Python can see, such as sizes. ``"tensor"`` for arrays,
            which may be traced.

    Returns:
        A context manager.
    """
    check_choice(kind, KINDS, "kind", "bind")
    if not isinstance(values, Mapping):
        raise TypeError(f"bind: values must map symbols to values, got {describe(values)}")
    outer = _scope.bindings
    inner = dict(outer)
    for symbol, value in values.items():
        if not is_sympy(symbol, "Symbol"):
            raise TypeError(f"bind: each key of values must be a Symbol, got {symbol!r}")
        inner[kind, symbol] = (_static if kind == "static" else _tensor)(symbol, value)
    _scope.bindings = inner
    try:
        with _cache_key(frozenset((slot, b.fingerprint) for slot, b in inner.items())):
            yield
    finally:
        _scope.bindings = outer


def current_bindings(kind: Kind) -> dict[Any, Any]:
    """The symbols that have a value of this kind, with their values."""
    return {symbol: b.value for (own, symbol), b in _scope.bindings.items() if own == kind}


def is_sympy(x: Any, class_name: str) -> bool:
    """Whether ``x`` is an instance of a SymPy class. Nothing is before SymPy has been imported."""
    return isinstance(x, getattr(sys.modules.get("sympy"), class_name, ()))


def _static(symbol: Any, value: Any) -> _Binding:
    if jax.export.is_symbolic_dim(value):
        return _Binding(value, value)
    if is_traced(value):
        raise TypeError(
            f"bind: the static value of {symbol} must be known to Python, got a traced "
            f"{describe(value)}. Use kind='tensor'"
        )
    if isinstance(value, Array | np.ndarray | np.generic) and not value.ndim:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"bind: the static value of {symbol} must be a real number, got {describe(value)}"
        )
    return _number(int(value) if isinstance(value, numbers.Integral) else float(value))


def _tensor(symbol: Any, value: Any) -> _Binding:
    if type(value) in (bool, int, float, complex):
        return _number(value)
    if is_traced(value) or jax.export.is_symbolic_dim(value):
        value = jnp.asarray(value)
    if isinstance(value, Array):
        return _Binding(value, _Identity(value))
    array = np.array(value)  # A copy, since the caller's can change in place.
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"bind: the tensor value of {symbol} must be an array, got {value!r}")
    return _Binding(array, (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()))


def _number(value: complex) -> _Binding:
    return _Binding(value, repr(value))  # Tells 1 from 1.0, and 0.0 from -0.0.


class _Identity:
    """Stands for one immutable array or tracer in a cache's key, without keeping it alive."""

    def __init__(self, value: Array) -> None:
        self._id, self._reference = id(value), weakref.ref(value)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        value = self._reference()
        if value is None or not isinstance(other, _Identity):
            return self is other
        return value is other._reference()
