"""Gathers a call's losses, whether it returns them or adds them on the way."""

import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from probjax._promotion import standard_promotion
from probjax.losses import Losses
from probjax.nn._network.audit import Audit, Terms
from probjax.nn._network.example_rows import finding_rows
from probjax.nn._network.parents import as_parent
from probjax.nn._network.reports import Ledger, is_recording, recording
from probjax.nn._network.rerun import Call
from probjax.nn._network.signature import is_by_name, signature_of, takes_key, with_key


@dataclasses.dataclass
class _Collector:
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    losses: Losses = dataclasses.field(default_factory=dict)
    terms: Terms = dataclasses.field(default_factory=list)  # As they were given.

    def add(self, name: str, value: ArrayLike) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"the name of a loss must be a non-empty string, got {name!r}")
        try:
            loss = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"loss {name!r} must be an array, got {value!r}") from error
        self.terms.append((name, value))
        if (earlier := self.losses.get(name)) is not None:
            if earlier.ndim and loss.ndim and earlier.shape != loss.shape:
                raise ValueError(
                    f"losses named {name!r} are summed and must have one shape, "
                    f"got {earlier.shape} and {loss.shape}"
                )
            loss = earlier + loss
        self.losses[name] = loss


_collector: contextvars.ContextVar[_Collector] = contextvars.ContextVar("collector")


def add_loss(name: str, value: ArrayLike) -> None:
    """Reports an auxiliary loss from inside a layer, to the nearest collector.

    ``collect_losses``, ``StochasticSequential``, ``bayesianize`` and ``elbo`` all collect.

    Args:
        name: Losses added under one name are summed. One named ``weight_...`` is for the data set.
        value: In nats, for each example.

    Raises:
        RuntimeError: If no collector is open, or a JAX transformation stands between it and here.
    """
    collector = _collector.get(None)
    if collector is None:
        raise RuntimeError(
            f"add_loss({name!r}): no collector is open, so the loss would be dropped. "
            "Wrap the calling function in collect_losses"
        )
    if collector.trace != get_opaque_trace_state():
        raise RuntimeError(
            f"add_loss({name!r}): a JAX transformation (jit, vmap, scan, grad, ...) stands between "
            "this call and its collector, and a value cannot leave it this way. Put "
            "collect_losses inside the transformation and return the losses through it"
        )
    collector.add(name, value)


def collect_losses(f: Callable[..., Any]) -> Callable[..., tuple[Any, Losses]]:
    """Collects the auxiliary losses that ``f`` gives to ``add_loss``.

    >>> @collect_losses
    ... def layer(x):
    ...     add_loss("activity", x**2)
    ...     return x + 1
    >>> layer(3)
    (4, {'activity': Array(9, dtype=int32...)})

    Args:
        f: A function, a method such as ``__call__``, or a module.

    Returns:
        A function that accepts ``key``, even if ``f`` has no use for one, and returns ``(output,
        losses)``. If ``f`` is stochastic already, the losses that it returns are merged in. So
        are those that it drops, of the Bayesian blocks, latent layers and containers that it calls.
    """
    if not callable(f):
        raise TypeError(f"collect_losses: f must be callable, got {f!r}")
    if isinstance(f, nnx.Module):
        return _Collecting(f)

    @functools.wraps(f, updated=())
    def collecting(*args: Any, **kwargs: Any) -> tuple[Any, Losses]:
        return _collect(f, args, kwargs)

    collecting.__signature__ = with_key(signature_of(f))  # type: ignore[attr-defined]
    return collecting


class _Collecting(nnx.Module):
    """``collect_losses`` of a module. A function would hide its parameters from training."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def _call_signature(self) -> inspect.Signature:
        return with_key(signature_of(self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Losses]:
        return _collect(self.module, args, kwargs)


def call_layer(
    layer: Callable[..., Any], args: tuple[Any, ...], key: Array, **kwargs: Any
) -> tuple[Any, Losses]:
    """Calls a stochastic module, a plain module or a function as if it were the first.

    The losses include those of the modules inside that it does not pass on.
    """
    if is_by_name(layer, args):
        kwargs, args = {**args[0], **kwargs}, args[1:]
    return _audited(Call(layer, args, kwargs | ({"key": key} if takes_key(layer) else {})), key)


def _collect(
    f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Losses]:
    call = Call(f, args, kwargs)
    if not is_recording():
        return _audited(call, kwargs.get("key") if takes_key(f) else None)
    output, collector = _run(call)  # The caller around this one makes up for what is dropped.
    return output, collector.losses


@standard_promotion
def _audited(call: Call, key: Array | None) -> tuple[Any, Losses]:
    def run(call: Call, ledger: Ledger) -> tuple[Any, _Collector]:
        with recording(ledger, is_model=isinstance(call.f, nnx.Module)):
            return _run(call)

    def results(call: Call) -> tuple[Any, Losses]:
        output, collector = run(call, Ledger())
        return output, collector.losses

    with finding_rows(call, results):
        output, collector = run(call, ledger := Ledger())
        audit = Audit(call, lambda *args: run(*args)[1].terms, ledger, list(collector.terms))
        for name, value in audit.corrections(key):
            collector.add(name, value)
    return output, collector.losses


def _run(call: Call) -> tuple[Any, _Collector]:
    f, kwargs = call.f, call.kwargs
    if "key" not in signature_of(f).parameters:
        kwargs = {name: value for name, value in kwargs.items() if name != "key"}
    collector = _Collector()
    token = _collector.set(collector)
    try:
        with as_parent(f):
            output = f(*call.args, **kwargs)
    finally:
        _collector.reset(token)
    is_pair = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping)
    if is_pair and takes_key(f):
        output, returned = output
        for name, value in returned.items():
            collector.add(name, value)
    return output, collector
