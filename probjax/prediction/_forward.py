"""From inputs to the distribution of their targets."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax import Array

from probjax.distributions import Distribution, check_distribution_type
from probjax.losses import Losses
from probjax.nn import call_layer, seeded, spread

Likelihood: TypeAlias = Callable[[Any], Distribution]


def run_model(model: Any, x: Any, key: Array) -> tuple[Any, Losses]:
    """One pass of a stochastic or plain model, with all its noise taken from ``key``."""
    stream_key, key = jax.random.split(key)
    with seeded(model, stream_key) as stand_in:
        return call_layer(stand_in, spread(stand_in, x), key)


def apply_likelihood(likelihood: Likelihood, output: Any) -> Distribution:
    distribution = likelihood(output)
    check_distribution_type(distribution, "what likelihood returns")
    return distribution


def check_likelihood(likelihood: Any, caller: str) -> None:
    if not callable(likelihood):
        raise TypeError(
            f"{caller}: likelihood must be a function from a model's output to a distribution, "
            f"such as pj.likelihoods.categorical, got {likelihood!r}"
        )
