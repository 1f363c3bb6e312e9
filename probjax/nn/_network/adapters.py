"""NNX modules around the other ways to write a model, so that one mechanism serves all."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from probjax._promotion import standard_promotion
from probjax.nn._equinox.mirror import Mirror, is_equinox, restored
from probjax.nn._equinox.model import EquinoxModel
from probjax.nn._network.modes import running_averages_in
from probjax.nn._network.signature import mode_arguments, mode_flags, signature_of
from probjax.nn._network.state import is_variable, values_of


@standard_promotion
def as_nnx(model: Any, params: Any = None, *, batched: bool | None = None) -> nnx.Module:
    """Wraps a Linen module, a function or an Equinox model as an NNX module that takes batches.

    ``fit``, ``predict`` and the like do this by themselves. Call it for a layer of a larger model,
    for the ``like`` of ``load``, or to set ``batched``.

    >>> model = as_nnx(lambda params, x: params["slope"] * x, {"slope": 2.0})
    >>> model(jnp.ones(2)).tolist(), float(model.variables["slope"])
    ([2.0, 2.0], 2.0)

    Args:
        model: A Linen module, a function ``apply(params, x)`` or an Equinox module. An NNX module
            is returned as it is.
        params: The variables of a Linen module, the parameters of a function, or the
            ``eqx.nn.State`` of an Equinox model that has one.
        batched: Whether an Equinox model takes a batch. If not, it is mapped over the rows with
            ``vmap``. By default the shapes that it accepts decide.

    Returns:
        A module whose ``variables`` are ``params`` with their current values, or whose ``module``
        is the current Equinox model.
    """
    if batched is not None and not (isinstance(batched, bool) and is_equinox(model)):
        raise TypeError(
            "as_nnx: batched must be True or False, and is for an Equinox model, "
            f"got {batched!r} and a {type(model).__name__}"
        )
    return adapt(model, params, "as_nnx", batched)


def adapt(model: Any, params: Any, caller: str, batched: bool | None = None) -> nnx.Module:
    """``as_nnx``, with errors that name the ``caller``."""
    if isinstance(model, nnx.Module):
        if params is not None:
            raise ValueError(f"{caller}: an NNX module holds its parameters; leave params out")
        return model
    if not callable(model) or isinstance(model, type):
        raise TypeError(
            f"{caller}: model must be an NNX module, a Linen module, an Equinox module or a "
            f"function apply(params, x), got {model!r}"
        )
    if is_equinox(model):
        return EquinoxModel(model, params, batched, caller)
    if params is None:
        raise ValueError(
            f"{caller}: a Linen module or a function needs its parameters, as in "
            f"{caller}(model, ..., params=params), got params=None"
        )
    return LinenModel(model, params) if isinstance(model, linen.Module) else Applied(model, params)


def as_given(model: Any, given: Any) -> Any:
    """Undoes ``adapt(given, ...)`` where ``given`` is of a kind that holds its parameters."""
    return model.module if is_equinox(given) and isinstance(model, EquinoxModel) else model


class Applied(nnx.Module):
    """``apply(params, x)`` with its parameters bound. ``variables`` gives them back."""

    def __init__(self, apply: Callable[..., Any], params: Any) -> None:
        self.apply = apply
        self.params = nnx.data(_wrap(nnx.Param, params))
        if self._call_signature.parameters.keys() & mode_flags(True):
            self.deterministic: bool | None = None

    @property
    def variables(self) -> Any:
        return restored(self.params)

    @property
    def _call_signature(self) -> inspect.Signature:
        return signature_of(jax.tree_util.Partial(self.apply, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs |= mode_arguments(self, args, kwargs, getattr(self, "deterministic", None))
        return self.apply(self.variables, *args, **kwargs)


class LinenModel(nnx.Module):
    """A Linen module with its variables bound. ``variables`` gives them back, for ``apply``."""

    _frozen_layers: frozenset[tuple[str, ...]] = frozenset()  # See `Freezing`.

    def __init__(self, module: linen.Module, variables: Mapping[str, Any]) -> None:
        if "params" not in variables:
            variables = {"params": variables}
        self.module = module
        self.params = nnx.data(_wrap(nnx.Param, variables["params"]))
        others = {name: tree for name, tree in variables.items() if name != "params"}
        kinds = {name: nnx.Cache if name == "cache" else nnx.BatchStat for name in others}
        self.collections = nnx.data({n: _wrap(kinds[n], tree) for n, tree in others.items()})
        self.rngs = nnx.Rngs(0)
        self.deterministic: bool | None = None  # Until set, the module's own defaults hold.
        # Fields such as `decode` are attributes here, where `eval(decode=True)` looks for them.
        self._fields = tuple(
            field.name
            for field in dataclasses.fields(module)
            if isinstance(getattr(module, field.name, ...), bool | int | float | str | None)
            and field.init
            and field.name not in ("name", "parent", *mode_flags(True), *dir(self))
        )
        for name in self._fields:
            setattr(self, name, getattr(module, name))

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": values_of(self.params), **values_of(self.collections)}

    @property
    def _call_signature(self) -> inspect.Signature:
        return signature_of(self.module.__call__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Linen has no modes. By custom they are arguments of `__call__`, or fields.
        module = self.module.clone(**{name: getattr(self, name) for name in self._fields})
        kwargs |= mode_arguments(self, args, kwargs, self.deterministic)
        if self.deterministic is not None:
            flags = mode_flags(self.deterministic)
            fields = {field.name for field in dataclasses.fields(module)}
            for name, p in self._call_signature.parameters.items():
                if name in flags.keys() & fields and p.default is None:  # Linen refuses both.
                    flags[name] = kwargs.pop(name, flags[name])
            modes: dict[str, Any] = {n: flags[n] for n in flags.keys() & fields - kwargs.keys()}
            module = module.clone(**modes)
        # Linen draws from "params" for any stream that it is not given, dropout's too.
        streams, mutable = {"params": self.rngs()}, list(self.collections)
        with running_averages_in(self._frozen_layers):
            output, updated = module.apply(
                self.variables, *args, **kwargs, rngs=streams, mutable=mutable
            )
        for name, tree in self.collections.items():
            held, values = jax.tree.leaves(tree, is_variable), jax.tree.leaves(updated[name])
            is_fixed = self.deterministic and name == "batch_stats"
            if not is_fixed and len(held) == len(values):  # `sow` appends: a log, and not state.
                for variable, value in zip(held, values, strict=True):
                    variable.set_value(value)
        return output


def _wrap(kind: type[nnx.Variable], tree: Any) -> Any:
    def is_boxed(x: Any) -> bool:
        return isinstance(x, linen.Partitioned)

    def wrap(leaf: Any) -> Any:
        if is_equinox(leaf):
            return Mirror(leaf)
        if not is_boxed(leaf):
            return kind(jnp.asarray(leaf))
        variable = kind(jnp.asarray(leaf.value), out_sharding=leaf.names, eager_sharding=False)
        return leaf.replace_boxed(variable)

    return jax.tree.map(wrap, tree, is_leaf=lambda x: is_boxed(x) or is_equinox(x))
