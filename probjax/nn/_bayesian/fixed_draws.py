"""A model as a function of the independent normals behind its weights, for moment propagation."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array

from probjax.moments import MuVar
from probjax.nn._bayesian.ensemble import Ensemble
from probjax.nn._bayesian.posterior_variables import PosteriorVariables
from probjax.nn._network.state import holds, modules_of
from probjax.posteriors import PointMass, WeightPosterior, Weights


class _FixedDraw(WeightPosterior):
    """``posterior``, but every draw is ``draw``, and the KL is known."""

    posterior: WeightPosterior
    draw: Weights
    divergence: Array

    def mean(self) -> Weights:
        return self.posterior.mean()

    def stddev(self) -> Weights:
        return self.posterior.stddev()

    def sample(self, key: Array) -> Weights:
        return self.draw

    def kl(self, prior: Any, draw: Any = None) -> Array:
        return self.divergence


def weight_factors(
    model: nnx.Module,
) -> tuple[list[dict[str, MuVar]], Callable[[list[Weights]], Any]]:
    """The normals of each Bayesian block, and a function from values of them to a model."""
    if holds(model, Ensemble):
        raise ValueError(
            "moments: an Ensemble must be the outermost module, got one inside another. "
            "Make an ensemble of whole models"
        )
    factors, parts = [], []
    for block in modules_of(model, PosteriorVariables):
        posterior = block.weight_posterior
        own, to_weights = (PointMass(posterior.mean()) if block.use_mean else posterior)._factors()
        factors.append(own)
        parts.append((posterior, to_weights, block._kl(posterior)))

    def model_at(values: list[Weights]) -> Any:
        copy = nnx.clone(model)
        blocks = modules_of(copy, PosteriorVariables)
        for block, own, (posterior, to_weights, kl) in zip(blocks, values, parts, strict=True):
            block._use(_FixedDraw(posterior, to_weights(own), kl))
        return copy

    return factors, model_at
