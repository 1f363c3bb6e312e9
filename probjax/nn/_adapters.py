"""NNX modules around the other ways to write a model, so that one mechanism serves all."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from probjax.nn._signature import signature_of

# Linen has no modes: by custom, `__call__` takes one of these. The value is that for training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def as_nnx(model: Any, params: Any) -> nnx.Module:
    """``model`` as an NNX module, holding ``params`` if it does not hold its own."""
    if isinstance(model, nnx.Module):
        if params is not None:
            raise ValueError("bayesianize: an NNX module holds its parameters; leave params out")
        return model
    if not callable(model) or isinstance(model, type):
        raise TypeError(
            "bayesianize: model must be an NNX module, a Linen module or a function "
            f"apply(params, x), got {model!r}"
        )
    if params is None:
        raise ValueError(
            "bayesianize: a Linen module or a function needs its parameters, as in "
            "bayesianize(model, params=params), got params=None"
        )
    return LinenModel(model, params) if isinstance(model, linen.Module) else Applied(model, params)


class Applied(nnx.Module):
    """``apply(params, x)`` with its parameters bound. ``variables`` gives them back."""

    def __init__(self, apply: Callable[..., Any], params: Any) -> None:
        self.apply = apply
        self.params = nnx.data(_wrap(nnx.Param, params))

    @property
    def variables(self) -> Any:
        return _unwrap(self.params)

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_of(jax.tree_util.Partial(self.apply, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(self.variables, *args, **kwargs)


class LinenModel(nnx.Module):
    """A Linen module with its variables bound. ``variables`` gives them back, for ``apply``."""

    def __init__(self, module: linen.Module, variables: Mapping[str, Any]) -> None:
        if "params" not in variables:
            variables = {"params": variables}
        self.module = module
        self.params = nnx.data(_wrap(nnx.Param, variables["params"]))
        others = {name: tree for name, tree in variables.items() if name != "params"}
        self.collections = nnx.data(_wrap(nnx.BatchStat, others))
        self.rngs = nnx.Rngs(0)
        self.deterministic = False

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": _unwrap(self.params), **_unwrap(self.collections)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = signature_of(self.module.__call__)
        given = signature.bind_partial(*args, **kwargs).arguments
        for name, in_training in _MODE_ARGUMENTS.items():
            if name in signature.parameters and name not in given:
                kwargs[name] = in_training != self.deterministic
        variables = self.variables
        # Linen draws from "params" for any stream that it is not given, dropout's too.
        output, updated = self.module.apply(
            variables, *args, **kwargs, rngs={"params": self.rngs()}, mutable=list(self.collections)
        )
        if not self.deterministic:
            for name, tree in self.collections.items():
                held = jax.tree.leaves(tree, is_leaf=_is_variable)
                for variable, value in zip(held, jax.tree.leaves(updated[name]), strict=True):
                    variable.set_value(value)
        return output


def _is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def _wrap(kind: type[nnx.Variable], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: kind(jnp.asarray(leaf)), tree)


def _unwrap(tree: Any) -> Any:
    return jax.tree.map(lambda variable: variable.get_value(), tree, is_leaf=_is_variable)
