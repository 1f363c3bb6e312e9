"""Training mode for a model of which some layers are frozen."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from flax import linen, nnx

from probjax.nn._network.signature import mode_flags
from probjax.nn._network.state import modules_of

_FLAGS = ("deterministic", "use_running_average")  # What `train()` clears and `eval()` sets.
_interceptions = jax.make_user_context(())


def is_evaluating(model: nnx.Module) -> bool:
    """Whether ``model`` has layers with a mode, and all are as ``eval()`` leaves them."""
    flags = _flags(model)
    return bool(flags) and all(getattr(module, name) is True for module, name in flags)


def start_training(model: nnx.Module) -> None:
    """``model.train()``, but layers that are in evaluation mode while others are not stay so.

    Their owner has frozen them. A model that is wholly in evaluation mode says no such thing.
    """
    flags = [] if is_evaluating(model) else _flags(model)
    frozen = [(module, name) for module, name in flags if getattr(module, name) is True]
    model.train()
    for module, name in frozen:
        setattr(module, name, True)


class _RunningAverages(nnx.BatchNorm):
    def __call__(self, x: Any, use_running_average: Any = None, **options: Any) -> Any:
        return super().__call__(x, True, **options)


@functools.cache
def with_running_averages(kind: type[nnx.BatchNorm]) -> type:
    """A subclass that stays in evaluation mode although a call passes it another."""
    bases = (_RunningAverages,) if kind is nnx.BatchNorm else (kind, _RunningAverages)
    return type(kind.__name__, bases, {})


@functools.cache
def ignoring_mode_arguments(kind: Any) -> Any:
    """A subclass that keeps to its own mode, even if a call passes it another."""
    ignored = {"inference", *mode_flags(True)}

    class InOwnMode(kind):
        @functools.wraps(kind.__call__)
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return super().__call__(*args, **{n: x for n, x in kwargs.items() if n not in ignored})

    return InOwnMode


@contextlib.contextmanager
def intercepting(intercept: Callable[..., Any], identity: Hashable) -> Iterator[None]:
    """Linen's ``intercept_methods``, but ``jit`` keeps traces for each ``identity`` apart."""
    with linen.intercept_methods(intercept), _interceptions((*_interceptions.value, identity)):
        yield


def running_averages_in(layers: frozenset[Any]) -> contextlib.AbstractContextManager[None]:
    """A context in which Linen's ``BatchNorm`` layers at those paths are in evaluation mode."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, is_call = context.module, context.method_name == "__call__"
        if not (is_call and isinstance(layer, linen.BatchNorm) and layer.path in layers):
            return call(*args, **kwargs)
        # The mode may be a field or an argument, but not both. The layer is `apply`'s own copy.
        object.__setattr__(layer, "use_running_average", None)
        return call(*args[:1], **kwargs | {"use_running_average": True})

    return intercepting(intercept, layers) if layers else contextlib.nullcontext()


def _flags(model: nnx.Module) -> list[tuple[nnx.Module, str]]:
    modules = modules_of(model, nnx.Module)
    return [(module, name) for module in modules for name in _FLAGS if hasattr(module, name)]
