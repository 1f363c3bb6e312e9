"""Scores of a predicted distribution against the true targets. Each is a scalar."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import check_count
from probjax._targets import match_targets, sum_rows
from probjax.distributions import Bernoulli, Categorical, Distribution

__all__ = ["accuracy", "calibration_error", "nll"]


def nll(distribution: Distribution, y: ArrayLike) -> Array:
    """The negative log-likelihood of a row, in nats, averaged over the rows."""
    return -sum_rows(distribution.log_prob(match_targets(distribution, y, "nll"))).mean()


def accuracy(distribution: Categorical | Bernoulli, y: ArrayLike) -> Array:
    """The share of targets that are the most likely class."""
    return _hits(distribution, y, "accuracy").mean()


def calibration_error(
    distribution: Categorical | Bernoulli, y: ArrayLike, *, num_bins: int = 15
) -> Array:
    """The expected calibration error: the mean gap between confidence and accuracy.

    Predictions are grouped by the probability of their most likely class into ``num_bins`` bins of
    equal width, each closed on the right, and a bin counts in proportion to its size.
    """
    check_count(num_bins, "num_bins", "calibration_error")
    hits = _hits(distribution, y, "calibration_error").ravel()
    confidence = distribution.prob(distribution.mode()).ravel()
    bins = jnp.clip(jnp.ceil(confidence * num_bins).astype(int) - 1, 0, num_bins - 1)
    return jnp.abs(jnp.bincount(bins, hits - confidence, length=num_bins)).sum() / hits.size


def _hits(distribution: Distribution, y: ArrayLike, caller: str) -> Array:
    if not isinstance(distribution, Categorical | Bernoulli):
        raise TypeError(
            f"{caller}: distribution must be a Categorical or a Bernoulli, "
            f"got {type(distribution).__name__}"
        )
    y = match_targets(distribution, y, caller)
    return (distribution.mode() == y).astype(jnp.float32)
