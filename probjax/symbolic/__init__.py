"""Symbols that stand for sizes or arrays, and scopes that give them values.

SymPy takes a while to import, so it loads with the first use of ``Symbol``.
"""

from typing import TYPE_CHECKING, Any

from probjax.symbolic._bindings import bind, current_bindings, is_sympy
from probjax.symbolic._evaluate import evaluate, evaluate_shape, is_expr, symbols_in

__all__ = ["Symbol", "bind", "evaluate", "is_expr"]

if TYPE_CHECKING:
    from probjax.symbolic._algebra import Symbol
else:

    def __getattr__(name: str) -> Any:
        if name != "Symbol":
            raise AttributeError(f"module 'probjax.symbolic' has no attribute {name!r}")
        from probjax.symbolic._algebra import Symbol

        return Symbol

    def __dir__() -> list[str]:
        return list(__all__)
