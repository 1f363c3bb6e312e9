"""What a layer's signature says about how to call it."""

import inspect
from collections.abc import Callable
from typing import Any


def signature_of(f: Callable[..., Any]) -> inspect.Signature:
    """That of ``f``, or ``(*args, **kwargs)`` where Python cannot tell."""
    try:
        return inspect.signature(f)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def takes_key(f: Callable[..., Any]) -> bool:
    """Whether ``f`` has a parameter for a PRNG key. Attention's ``key, value`` is no such thing."""
    parameters = signature_of(f).parameters
    if "key" not in parameters:
        return False
    return parameters["key"].kind is inspect.Parameter.KEYWORD_ONLY or "value" not in parameters


def spread(f: Callable[..., Any], x: Any) -> tuple[Any, ...]:
    """The positional arguments that pass ``x`` to ``f``: a tuple's items if it takes that many."""
    if not isinstance(x, tuple):
        return (x,)
    try:
        signature_of(f).bind_partial(*x, **({"key": None} if takes_key(f) else {}))
    except TypeError:
        return (x,)
    return x
