"""What a layer's signature says about how to call it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def signature_of(f: Any) -> inspect.Signature:
    """That of ``f``, or ``(*args, **kwargs)`` where Python cannot tell.

    A module that passes its arguments on to another says so with ``_call_signature``.
    """
    try:
        return getattr(f, "_call_signature", None) or inspect.signature(f)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def takes_key(f: Any) -> bool:
    """Whether ``f`` has a parameter for a PRNG key. Attention's ``key, value`` is no such thing."""
    parameters = signature_of(f).parameters
    if "key" not in parameters:
        return False
    return parameters["key"].kind is inspect.Parameter.KEYWORD_ONLY or "value" not in parameters


def with_key(signature: inspect.Signature) -> inspect.Signature:
    """``signature`` with a keyword-only ``key``, unless it has a parameter of that name."""
    if "key" in signature.parameters:
        return signature
    key = inspect.Parameter("key", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), key], key=lambda p: p.kind)
    return signature.replace(parameters=parameters)


def mode_flags(deterministic: bool) -> dict[str, bool]:
    """The customary names for a mode that is passed as an argument, with their values."""
    flags = dict.fromkeys(("train", "training", "is_training"), not deterministic)
    return flags | dict.fromkeys(("deterministic", "use_running_average"), deterministic)


def mode_arguments(
    f: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    deterministic: bool | None,
    flags: Callable[[bool], dict[str, bool]] = mode_flags,
) -> dict[str, bool]:
    """Those that ``f`` takes and is not given. With no mode set, its own defaults hold."""
    values = flags(bool(deterministic))
    return {
        name: values[name]
        for name, p in open_parameters(f, args, kwargs).items()
        if name in values and (deterministic is not None or p.default is p.empty)
    }


def open_parameters(
    f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, inspect.Parameter]:
    """The parameters of ``f`` that these arguments leave unfilled."""
    parameters = signature_of(f).parameters
    positional = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    filled = {*positional[: len(args)], *kwargs}
    return {name: p for name, p in parameters.items() if name not in filled}


def spread(f: Any, x: Any) -> tuple[Any, ...]:
    """The positional arguments that pass ``x`` to ``f``: a tuple's items if it takes that many."""
    if type(x) is not tuple:
        return (x,)
    try:
        signature_of(f).bind_partial(*x, **({"key": None} if takes_key(f) else {}))
    except TypeError:
        return (x,)
    return x


def is_by_name(f: Any, args: tuple[Any, ...]) -> bool:
    """Whether ``args`` is one dictionary that names the first parameter of ``f``, and others too.

    Such is a tokenizer's output, for ``f(input_ids, attention_mask)``.
    """
    if len(args) != 1 or not isinstance(args[0], Mapping):
        return False
    is_named = [name in args[0] for name in signature_of(f).parameters]
    return any(is_named[:1]) and any(is_named[1:])
