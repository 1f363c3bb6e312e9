"""Calls an Equinox model on a batch, with its key, its mode and its state."""

import inspect
from typing import Any

import jax
from jax import Array

from probjax._jaxpr import partition
from probjax.nn._equinox.batching import takes_batches
from probjax.nn._equinox.mirror import Mirror, is_equinox, is_state_index
from probjax.nn._network.modes import ignoring_mode_arguments, is_evaluating
from probjax.nn._network.rerun import has_rows
from probjax.nn._network.signature import (
    mode_arguments,
    mode_flags,
    signature_of,
    takes_key,
    with_key,
)
from probjax.nn._network.state import is_variable, modules_of


class EquinoxModel(Mirror):
    """An Equinox model as an NNX module that takes batches. ``module`` gives it back.

    That module holds its state, such as batch statistics, where ``eqx.nn.State(module)`` finds it.
    """

    def __init__(self, module: Any, state: Any, batched: bool | None, caller: str) -> None:
        super().__init__(_holding(module, state, caller))
        self._batched, parameters = batched, signature_of(module).parameters
        # That of `Sequential` is optional, and is no input even if there is no state.
        is_stateful = bool(self._state_indices()) or self.mirrors("Sequential")
        self._state_name = next((n for n in parameters if "state" in n and is_stateful), None)
        if is_stateful and self._state_name is None:
            raise TypeError(
                f"{caller}: an Equinox model with stateful layers must take a parameter named "
                f"state, and return (output, state), got one that takes {signature_of(module)}"
            )
        if parameters.keys() & _mode_flags(True) and not hasattr(module, "inference"):
            self.deterministic = is_evaluating(self) or None

    @property
    def _call_signature(self) -> inspect.Signature:
        """The module's, with no state, and with any key as a keyword."""
        own = self._own_signature
        hidden = self._state_name, "key" if self._takes_key else None
        signature = own.replace(
            parameters=[p for n, p in own.parameters.items() if n not in hidden]
        )
        return with_key(signature) if self._takes_key else signature

    @property
    def _own_signature(self) -> inspect.Signature:
        return signature_of(object.__new__(self._class).__call__)

    @property
    def _takes_key(self) -> bool:
        return takes_key(object.__new__(self._class).__call__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = kwargs.pop("key", None) if self._takes_key else None
        inputs = args, kwargs
        batched = self._batched if any(map(has_rows, jax.tree.leaves(inputs))) else True
        batched = takes_batches(self, inputs) if batched is None else batched
        output, updates = self._run(inputs, key, batched)
        for i, values in updates.items():
            variables = jax.tree.leaves(self._state_indices()[i].init, is_variable)
            for variable, value in zip(variables, values, strict=True):
                variable.set_value(value)
        return output

    def _run(self, inputs: Any, key: Array | None, batched: bool) -> tuple[Any, dict[int, Any]]:
        """The output, and the new arrays of the parts of the state that changed."""
        if batched:
            return self._apply(inputs, key)
        arrays, merge = partition(inputs, has_rows)
        keys = None if key is None else jax.random.split(key, arrays[0].shape[0])
        run = jax.vmap(
            lambda arrays, key: self._apply(merge(arrays), key),
            out_axes=(0, None),
            axis_name=self._batch_axis_name(),
        )
        return run(arrays, keys)

    def _apply(self, inputs: Any, key: Array | None) -> tuple[Any, dict[int, Any]]:
        import equinox

        module, (args, kwargs) = self.module, inputs
        is_layer = self._class.__module__.startswith("equinox.")  # It follows its own field.
        mode = None if is_layer else getattr(self, "deterministic", None)
        kwargs = kwargs | mode_arguments(self, args, kwargs, mode, _mode_flags)
        if mode is False:
            module = jax.tree.map(_kept_frozen, module, is_leaf=_is_frozen)
        given = self._call_signature.bind_partial(*args, **kwargs).arguments
        if self._takes_key:
            given["key"] = key
        if indices := [index.module for index in self._state_indices()]:
            given[str(self._state_name)] = state = equinox.nn.State(module)
            before = [jax.tree.leaves(state.get(index)) for index in indices]
        call = inspect.BoundArguments(self._own_signature, given)
        output = module(*call.args, **call.kwargs)
        if not indices:
            return output, {}
        output, state = output
        after = enumerate(jax.tree.leaves(state.get(index)) for index in indices)
        return output, {i: new for i, new in after if [*map(id, new)] != [*map(id, before[i])]}

    def _state_indices(self) -> list[Any]:
        return [part for part in modules_of(self, Mirror) if part.mirrors("StateIndex")]

    def _batch_axis_name(self) -> Any:
        """That over which batch normalization averages."""
        parts = modules_of(self, Mirror)
        names = jax.tree.leaves([getattr(part, "axis_name", None) for part in parts])
        return "batch" if "batch" in names or not names else names[0]


def _mode_flags(deterministic: bool) -> dict[str, bool]:
    own = {"inference": deterministic, "enable_dropout": not deterministic}
    return mode_flags(deterministic) | own


def _is_frozen(x: Any) -> bool:
    return (is_equinox(x, "BatchNorm") or is_equinox(x, "Dropout")) and x.inference


def _kept_frozen(x: Any) -> Any:
    """A layer in inference mode, as one that stays so if its model passes ``inference=False``."""
    if not _is_frozen(x):
        return x
    layer = object.__new__(ignoring_mode_arguments(x.__class__))
    vars(layer).update(vars(x))
    return layer


def _holding(module: Any, state: Any, caller: str) -> Any:
    """``module`` with ``state`` as its initial one, under the markers of ``make_with_state``."""
    import equinox

    if state is None:
        try:
            state = equinox.nn.State(module)
        except ValueError:
            raise ValueError(
                f"{caller}: an Equinox model from make_with_state needs its state, as in "
                f"{caller}(model, ..., params=state), got params=None"
            ) from None
    elif not isinstance(state, equinox.nn.State):
        raise ValueError(
            f"{caller}: an Equinox model holds its parameters, so params must be its "
            f"eqx.nn.State or be left out, got a {type(state).__name__}"
        )

    def fill(path: Any, x: Any) -> Any:
        if not is_state_index(x):
            return x
        index = equinox.nn.StateIndex(state.get(x))
        vars(index)["marker"] = type(module).__name__ + jax.tree_util.keystr(path)
        return index

    return jax.tree.map_with_path(fill, module, is_leaf=is_state_index)
