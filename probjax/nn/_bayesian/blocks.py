"""The Bayesian blocks of a model, and the model at given values of their weights."""

from collections.abc import Mapping
from typing import Any, TypeVar

from flax import nnx
from jax import Array

from probjax.nn._bayesian.ensemble import Ensemble
from probjax.nn._bayesian.module import Bayesian
from probjax.nn._network.network import AT_MEAN
from probjax.posteriors import MeanField, PointMass, Weights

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


def posterior_means(model: Any, caller: str) -> Weights:
    """The mean of each array of random weights, by its full name."""
    return {
        prefix + name: mean
        for prefix, block in bayesian_blocks(model, caller).items()
        for name, mean in block.weight_posterior.mean().items()
    }


def at_weights(model: _M, weights: Mapping[str, Array], caller: str) -> _M:
    """A temporary copy in evaluation mode, whose posteriors are point masses at ``weights``."""
    model = nnx.clone(model)
    AT_MEAN.set_on(model)
    for prefix, block in bayesian_blocks(model, caller).items():
        block._use(PointMass({name: weights[prefix + name] for name in block.priors}))
    return model


def ensemble_of_draws(model: nnx.Module, draws: Mapping[str, Array], caller: str) -> Ensemble:
    """``model`` in evaluation mode at each row of ``draws``, with one copy of its other arrays."""
    model = nnx.clone(model)
    AT_MEAN.set_on(model)
    if isinstance(model, Bayesian):
        return Ensemble._of_draws(model.mean_model(), dict(draws))
    means: Weights = {}
    for prefix, block in bayesian_blocks(model, caller).items():
        if not isinstance(block.weight_posterior, MeanField):
            block._store(PointMass(block.weight_posterior.mean()))
        means |= {f"{prefix}loc/{name}": draws[prefix + name] for name in block.priors}
    return Ensemble._of_draws(model, means)
