"""Functions that see, and may change, what goes into a layer and what comes out."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from probjax._checks import check_callable
from probjax.losses import Losses
from probjax.nn._network.collect import add_loss, call_layer, collect_losses
from probjax.nn._network.signature import signature_of, takes_key

_PARAMETERS = {"before": ("name", "inputs"), "after": ("name", "inputs", "output")}


class Hook(NamedTuple):
    """A function to call ``"before"`` or ``"after"`` the layer at a position."""

    position: int
    when: str
    function: Callable[..., Any]


class Record(NamedTuple):
    """The arguments of a layer, and its output."""

    inputs: tuple[Any, ...]
    output: Any


def check_hook(hook: Any, when: str) -> None:
    """Raises unless ``hook`` can be called as a hook of its kind."""
    check_callable(f"with_hooks: {when}", hook)
    signature = signature_of(hook)
    try:
        signature.bind(*_PARAMETERS[when], **({"key": None} if takes_key(hook) else {}))
    except TypeError:
        raise TypeError(
            f"with_hooks: {when} must take ({', '.join(_PARAMETERS[when])}), "
            f"got a function of {signature}"
        ) from None


def call_with_hooks(
    call: Callable[[tuple[Any, ...]], tuple[Any, Losses]],
    name: str,
    inputs: tuple[Any, ...],
    hooks: list[tuple[Hook, Array]],
) -> tuple[Record, Losses]:
    """``call(inputs)`` between its hooks, each with its key. Their losses join the layer's."""
    if not hooks:
        output, losses = call(inputs)
        return Record(inputs, output), losses

    def passed_on(value: Any, losses: Losses) -> Any:
        for item in losses.items():
            add_loss(*item)
        return value

    @collect_losses
    def run(inputs: tuple[Any, ...]) -> Record:
        for hook, key in hooks:
            if hook.when == "before":
                new = passed_on(*call_layer(hook.function, (name, inputs), key))
                inputs = inputs if new is None else new if type(new) is tuple else (new,)
        output = passed_on(*call(inputs))
        for hook, key in hooks:
            if hook.when == "after":
                new = passed_on(*call_layer(hook.function, (name, inputs, output), key))
                output = output if new is None else new
        return Record(inputs, output)

    return run(inputs)
