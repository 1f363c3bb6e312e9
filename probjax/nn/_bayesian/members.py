"""Models that stand for several equally likely ones: ensembles, and sample sets of weights."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
from flax import nnx
from jax import Array


class Members(Protocol):
    """The models that one stands for, as ``Ensemble`` has them.

    Attributes:
        members: A module with the structure of each. Its arrays may be those of all.
    """

    @property
    def members(self) -> Any: ...
    def __len__(self) -> int: ...
    def map(self, f: Callable[..., Any], *args: Any) -> Any: ...


class HasMembers:
    """A module that may stand for several models."""

    def _members(self) -> Members | None:
        raise NotImplementedError


def members_of(model: Any) -> Members | None:
    """The members of ``model``, or ``None`` if it is a single model."""
    return model._members() if isinstance(model, HasMembers) else None


def holds_members(model: nnx.Module) -> bool:
    """Whether ``model`` or any module inside it has members."""
    return any(members_of(module) is not None for _, module in nnx.iter_modules(model))


def mean_over_members(f: Callable[..., Any], model: Any, key: Array, *args: Array) -> Any:
    """``f(model, key, *args)``; or its mean over the members, with a key and a row for each."""
    if (members := members_of(model)) is None:
        return f(model, key, *args)
    results = members.map(f, jax.random.split(key, len(members)), *args)
    return jax.tree.map(lambda stacked: stacked.mean(0), results)
