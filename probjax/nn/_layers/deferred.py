"""A layer that is declared now, and made once its sizes are known."""

import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from flax.core import FrozenDict
from jax import Array

from probjax._checks import check_callable, describe
from probjax.nn._network.signature import signature_of, spread, takes_key
from probjax.nn._network.state import modules_of
from probjax.symbolic import evaluate, is_expr

# The customary names for the size of an input's last axis.
_INPUT_SIZES = {
    "in_features",
    "num_features",
    "in_channels",
    "in_dim",
    "input_dim",
    "input_size",
    "din",
}

# While `build` traces a model: the input sizes that each declaration has met.
inferred: contextvars.ContextVar[dict["Declaration", dict[str, Any]]]
inferred = contextvars.ContextVar("inferred")


class Deferred(nnx.Module):
    """A lazily initialised layer: ``factory(*args, **kwargs)``, left for ``build`` to call.

    Any argument may be symbolic. An input size may be left out or ``None``, if its parameter is
    named ``in_features``, ``num_features``, ``in_channels``, ``in_dim``, ``input_dim``,
    ``input_size`` or ``din``. ``build`` also fills a parameter named ``rngs`` or ``key``.

    >>> Deferred(nnx.Linear, None, 8)
    Deferred(Linear, in_features=None, out_features=8)

    Args:
        factory: The class of a module, or a function that makes a layer.
    """

    def __init__(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        check_callable("Deferred: factory", factory)
        if isinstance(factory, nnx.Module):
            raise TypeError(
                "Deferred: factory must be a class or a function that makes a layer, got a "
                f"{type(factory).__name__} that is made already"
            )
        self.declaration = Declaration(factory, args, kwargs)

    def __call__(self, *args: Any, key: Array | None = None, **kwargs: Any) -> Any:
        layer = self._temporary_layer(args)
        if takes_key(layer):
            kwargs["key"] = key
        return layer(*(args if len(args) == 1 else spread(layer, args)), **kwargs)

    # `nnx.RNN` asks its cell for these two before it calls it.
    @property
    def num_feature_axes(self) -> int:
        sizes = dict.fromkeys(self.declaration.omitted(), 1)
        return self.declaration.make(sizes, jax.random.key(0)).num_feature_axes

    def initialize_carry(self, input_shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
        cell = self._temporary_layer((None, jax.ShapeDtypeStruct(input_shape, float)))
        return cell.initialize_carry(input_shape, *args, **kwargs)

    def _temporary_layer(self, inputs: tuple[Any, ...]) -> Any:
        """The layer for these inputs, while ``build`` traces."""
        sizes = inferred.get(None)
        if sizes is None:
            raise RuntimeError(f"{self} has no weights yet. Pass its model to pj.nn.build")
        if self.declaration not in sizes:
            sizes[self.declaration] = self.declaration.input_sizes(inputs)
        return self.declaration.make(sizes[self.declaration], jax.random.key(0))

    def __repr__(self) -> str:
        return repr(self.declaration)

    __str__ = __repr__


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Declaration:
    """A call to make later. Copies of a model share it, so it tells which layer is which."""

    factory: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            call = self._call()
            open_ = {*self.omitted(), *({"rngs", "key"} & call.signature.parameters.keys())}
            unfilled = dict.fromkeys(open_ - call.arguments.keys())
            call.signature.bind(*self.args, **self.kwargs, **unfilled)
        except TypeError as error:
            raise TypeError(
                f"Deferred: {self._name} must get every argument but its input size, rngs and key, "
                f"got {error}"
            ) from None

    def omitted(self) -> list[str]:
        """The input sizes that have to be inferred."""
        call = self._call()
        return [
            name
            for name, p in call.signature.parameters.items()
            if name in _INPUT_SIZES and call.arguments.get(name, p.default) in (None, p.empty)
        ]

    def input_sizes(self, inputs: tuple[Any, ...]) -> dict[str, Any]:
        """The omitted sizes, from the arguments of a call. A recurrent cell's carry comes first."""
        if not (omitted := self.omitted()):
            return {}
        is_cell = isinstance(self.factory, type) and issubclass(self.factory, nnx.RNNCellBase)
        x = next(iter(jax.tree.leaves(inputs[is_cell:])), None)
        shape, axes = getattr(x, "shape", ()), self._feature_axes()
        for axis in jax.tree.leaves(axes):
            if not -len(shape) <= axis < len(shape) or jax.export.is_symbolic_dim(shape[axis]):
                raise ValueError(
                    f"build: to infer {omitted[0]} of {self}, its input must have an axis {axis} "
                    f"of known size, got {f'shape {shape}' if hasattr(x, 'shape') else repr(x)}"
                )
        return dict.fromkeys(omitted, jax.tree.map(shape.__getitem__, axes))

    def make(self, input_sizes: Mapping[str, Any], key: Array) -> Any:
        """The layer, with its symbolic sizes at their static values."""
        call = self._call()
        declared = {n: v for n, v in self._arguments().items() if is_expr(v)}
        call.arguments.update({n: evaluate(v) for n, v in call.arguments.items()}, **input_sizes)
        if "rngs" in call.signature.parameters:
            call.arguments.setdefault("rngs", nnx.Rngs(key))
        if "key" in call.signature.parameters:
            call.arguments.setdefault("key", key)
        try:
            layer = self.factory(*call.args, **call.kwargs)
        except Exception as error:
            sizes = evaluate(declared) | dict(input_sizes)
            error.add_note(f"Raised while building {self} with {sizes}.")
            raise
        check_callable(f"build: what {self._name} returns", layer)
        if isinstance(layer, nnx.Module):
            record_declared_sizes(layer, declared | dict.fromkeys(input_sizes))
        return layer

    def _call(self) -> inspect.BoundArguments:
        factory: Any = self.factory
        if isinstance(factory, type):  # The metaclass of modules hides their signature.
            factory = jax.tree_util.Partial(factory.__init__, None)  # type: ignore[misc]
        return signature_of(factory).bind_partial(*self.args, **self.kwargs)

    def _arguments(self) -> dict[str, Any]:
        """Those that were given, by name."""
        call = self._call()
        kinds = {name: p.kind for name, p in call.signature.parameters.items()}
        named = {
            n: v for n, v in call.arguments.items() if kinds[n] != inspect.Parameter.VAR_KEYWORD
        }
        return named | self.kwargs

    def _feature_axes(self) -> Any:
        """Flax's own layers can be told to find their features elsewhere than last."""
        if not getattr(self.factory, "__module__", "").startswith("flax."):
            return -1
        arguments = self._arguments()
        axes = arguments.get("axis", arguments.get("feature_axes", -1))
        return axes if isinstance(axes, int) else tuple(axes)

    @property
    def _name(self) -> str:
        return getattr(self.factory, "__name__", None) or repr(self.factory)

    def __repr__(self) -> str:
        arguments = (f"{name}={describe(value)}" for name, value in self._arguments().items())
        return f"Deferred({', '.join([self._name, *arguments])})"


def record_declared_sizes(layer: nnx.Module, sizes: Mapping[str, Any]) -> None:
    """Keeps sizes readable in the form they were declared in, as ``layer.declared_sizes``."""
    known = {**getattr(layer, "declared_sizes", {}), **sizes}
    hashable = {name: tuple(v) if isinstance(v, list) else v for name, v in known.items()}
    layer.declared_sizes = nnx.static(FrozenDict(hashable))  # type: ignore[attr-defined]


def deferred_in(model: nnx.Module) -> list[Deferred]:
    """The layers of a model that are still to be built, each once."""
    return modules_of(model, Deferred)


def check_built(model: nnx.Module, caller: str) -> None:
    """Raises if a model has layers that are still to be built."""
    if unbuilt := deferred_in(model):
        raise ValueError(f"{caller}: model must have been through pj.nn.build, got {unbuilt[0]}")
