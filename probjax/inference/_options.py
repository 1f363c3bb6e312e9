"""The settings of ``laplace_posterior``, and the start that all its methods make from them."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from probjax._devices import Placement
from probjax._targets import match_targets
from probjax._weighting import each_weight
from probjax.data import pairs
from probjax.distributions import Distribution
from probjax.inference._rows import counted_rows, local, own_share
from probjax.nn import AT_MEAN, Bayesian, Network, Prior, bayesianize, place
from probjax.posteriors import Weights
from probjax.prediction import Likelihood

NAME = "laplace_posterior"


@dataclasses.dataclass(frozen=True)
class Options:
    likelihood: Likelihood
    prior: Prior | None
    select: Any
    num_samples: int | None
    key: Array
    batch_size: int
    curvature: str
    linearize: bool
    memory_budget: int
    rank: int | None
    mesh: Mesh | None
    progress: bool

    def bayesianized(self, model: Any, prior: Prior | None) -> Bayesian:
        bayesian = bayesianize(model, prior=prior, select=self.select)
        bayesian.eval()
        return bayesian

    def placed(self, model: Bayesian, data: Any) -> tuple[Weights, Network, Placement]:
        """The weights and the network, on this process's devices, and the whole mesh."""
        model, placement = place(model, self.mesh, None, NAME, data)
        arrays = model.weight_posterior.mean(), model._network._replace(mode=AT_MEAN)
        if placement.is_distributed:
            arrays = local(placement).replicate(placement.fetch(arrays))
        return *arrays, placement


def batches(data: Any, name: str, placement: Placement) -> Iterator[Any]:
    """This process's rows that count, as ``(x, y, weights, row numbers)``."""
    return counted_rows(own_share(pairs(data, name, NAME), placement))


def checked_targets(d: Distribution, y: Any, weights: Any, rows: Iterable[int], name: str) -> Array:
    """As ``match_targets``, for the ``rows`` of ``name``, one of which any error then names."""
    try:
        return match_targets(d, y, NAME, weights=weights)
    except ValueError as error:
        if y.size != math.prod(d.batch_shape + d.event_shape) or d.batch_shape[:1] != y.shape[:1]:
            raise
        of_all = error
    weights = each_weight(weights, y.shape, NAME)
    for i, row in enumerate(rows):
        match_targets(d[i], y[i], f"{NAME}: row {row} of {name}", weights=weights[i])
    raise of_all


def prior_variance(name: str, prior: Distribution) -> Array:
    if not jnp.isfinite(variance := prior.variance()).all():
        raise ValueError(
            f"{NAME}: the prior of {name!r} must have a finite variance, "
            f"got a {type(prior).__name__} without one"
        )
    return variance


def labelled(model: Bayesian, curvature: str, log_evidence: float) -> Bayesian:
    # Past the model's own method, which would pass a name on to any inner module that has it.
    nnx.Module.__setattr__(model, "curvature", curvature)
    model.log_evidence = nnx.data(jnp.asarray(log_evidence))
    return model
