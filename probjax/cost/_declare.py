"""Costs that a function states for itself, left as marks in its jaxpr."""

import functools
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._checks import check_callable, describe
from probjax._jaxpr import internals
from probjax.cost._tracing import Size, Unknowns
from probjax.symbolic import is_sympy

_F = TypeVar("_F", bound=Callable[..., Any])

# Marks are made only for a count, and JAX must not take such a trace for a plain one.
counting = jax.make_user_context(False)

_COVERED = "probjax.covered"
_MARK = re.compile(r"probjax\.flops\[(.*?)\]")
_expression_names: dict[Any, str] = {}  # A mark is text, and a symbol's name does not identify it.


def declare(cost: Any) -> Callable[[_F], _F]:
    """Declares a custom FLOP count for a function, or for a layer's ``__call__``.

    ``flops`` then takes this in place of the operations inside, wherever the call is made: times
    the length of a ``scan`` or the size of a ``vmap`` around it, and once more for each derivative
    taken through it. Outside ``flops`` the function is as it was.

    >>> from probjax.cost import flops
    >>> @declare(lambda x: 20 * x.size)
    ... def activation(x):
    ...     return jnp.tanh(x)
    >>> flops(lambda x: activation(x) + 1, jnp.ones(3))
    63

    Args:
        cost: A non-negative integer or an expression; or a function that gives one from the
            arguments of the call, ``self`` included.

    Returns:
        A decorator for the function.
    """
    is_function = callable(cost) and not is_sympy(cost, "Expr")
    if not is_function:
        _text(cost)

    def decorate(f: _F) -> _F:
        check_callable("declare: what it decorates", f)

        @functools.wraps(f, updated=())
        def declared(*args: Any, **kwargs: Any) -> Any:
            if not counting.value:
                return f(*args, **kwargs)
            with jax.named_scope(_COVERED):
                text = _text(cost(*args, **kwargs) if is_function else cost)
                output = f(*args, **kwargs)
            return _marked(output, text)

        return cast(_F, declared)

    return decorate


def declared_cost(eqn: Any, unknowns: Unknowns) -> Size | None:
    """What a declaration makes an equation cost, or ``None`` if none bears on it."""
    scopes = internals.scopes(eqn)
    if _COVERED in scopes:
        return 0
    if (mark := _MARK.search(scopes)) is None:
        return None
    if eqn.primitive.name != "optimization_barrier":
        return 0
    names = {name: expr for expr, name in _expression_names.items()}
    batch = max((unknowns.shape(x.aval)[:-2] for x in eqn.outvars), key=len)
    return unknowns.size(mark[1], **names) * math.prod(batch)


def _marked(output: Any, cost: str) -> Any:
    """``output``, with its arrays passed through one identity whose name holds the cost.

    Transformations then do the bookkeeping: a derivative repeats the identity, and ``vmap`` puts
    its axes before the two that each array has there.
    """
    leaves, structure = jax.tree.flatten(output)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array)}
    floats = {i: x for i, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    carriers = floats or arrays or {-1: jnp.zeros(())}
    with jax.named_scope(f"probjax.flops[{cost}]"):
        rows = lax.optimization_barrier({i: x.ravel()[None] for i, x in carriers.items()})
        marked = {i: row.squeeze(0).reshape(carriers[i].shape) for i, row in rows.items()}
    # The rest have no derivative, and only need to come after it.
    if others := {i: x for i, x in arrays.items() if i not in marked}:
        marked |= lax.optimization_barrier((others, lax.stop_gradient(rows)))[0]
    return jax.tree.unflatten(structure, [marked.get(i, x) for i, x in enumerate(leaves)])


def _text(cost: Any) -> str:
    if is_sympy(cost, "Expr"):
        return _expression_names.setdefault(cost, f"declared{len(_expression_names)}")
    if jax.export.is_symbolic_dim(cost):
        return str(cost)
    if isinstance(cost, numbers.Real) and 0 <= float(cost) < math.inf and not cost % 1:
        return str(math.floor(cost))
    raise ValueError(
        f"declare: cost must be a non-negative integer or an expression, got {describe(cost)}"
    )
