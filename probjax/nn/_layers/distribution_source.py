"""A distribution given to a module: either fixed, or made by another module and so trained."""

from typing import Any

import jax
from flax import nnx

from probjax.distributions import Distribution, check_distribution_type
from probjax.nn._layers.sequential import hidden_module
from probjax.nn._network.state import Fixed


def hold(source: Any, subject: str) -> Any:
    """``source`` in a form that a module can keep as an attribute."""
    if isinstance(source, Distribution):
        return Fixed(source)
    if not callable(source) or isinstance(source, type):
        raise TypeError(
            f"{subject} must be a distribution or a module that gives one, got {source!r}"
        )
    check_not_hidden(source, subject)
    return source


def distribution_from(held: Any, subject: str) -> Distribution:
    """The current distribution of what ``hold`` returned."""
    d = jax.lax.stop_gradient(held.get_value()) if isinstance(held, Fixed) else held()
    check_distribution_type(d, f"{subject}, when called,")
    return d


def check_not_hidden(f: Any, subject: str) -> None:
    if not isinstance(f, nnx.Module) and (hidden := hidden_module(f)) is not None:
        raise TypeError(
            f"{subject} must not be a method or a partial of a module, whose parameters would "
            f"never train, got one of {type(hidden).__name__}. Pass a module"
        )
