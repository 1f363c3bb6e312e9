"""Finds the Bayesian parts of a model, and fixes their weights."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from probjax.nn._bayesian.module import Bayesian
from probjax.nn._network.state import copy_of

_M = TypeVar("_M", bound=nnx.Module)


def bayesian_blocks(model: Any, caller: str) -> dict[str, Bayesian]:
    """Each block once, by what goes in front of its weights' names: ``""`` or ``"head/"``."""
    modules = nnx.iter_modules(model) if isinstance(model, nnx.Module) else ()
    blocks = {
        "".join(f"{part}/" for part in path): module
        for path, module in modules
        if isinstance(module, Bayesian)
    }
    if not blocks:
        raise TypeError(
            f"{caller}: model must be Bayesian or hold a Bayesian block, "
            f"got a {type(model).__name__}. Use pj.nn.bayesianize(model)"
        )
    return blocks


def posterior_means(model: Any, caller: str) -> dict[str, Array]:
    """The mean of each array of random weights, by its full name."""
    return {
        prefix + name: loc.get_value()
        for prefix, block in bayesian_blocks(model, caller).items()
        for name, loc in block.loc.items()
    }


def at_weights(model: _M, weights: Mapping[str, Array], caller: str) -> _M:
    """A copy in evaluation mode that uses these weights in place of a draw."""
    model = copy_of(model)
    model.eval()
    model.set_attributes(use_mean=True, raise_if_not_found=False)
    for prefix, block in bayesian_blocks(model, caller).items():
        for name, loc in block.loc.items():
            loc.set_value(jnp.asarray(weights[prefix + name]))
    return model
