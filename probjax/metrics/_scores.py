"""The negative log-likelihood, the accuracy and the Brier score."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._promotion import standard_promotion
from probjax._targets import as_univariate, match_targets, sum_rows, weighted_log_prob
from probjax._weighting import match_weights, row_weights, weighted_mean
from probjax.constraints import real
from probjax.distributions import (
    Batched,
    Bernoulli,
    Categorical,
    Distribution,
    Masked,
    nan_unless_valid,
)


@standard_promotion
def nll(distribution: Distribution, y: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The negative log-likelihood (NLL), also called the log loss.

    >>> round(float(nll(Bernoulli(probs=[0.5, 0.5]), [0, 1])), 4)
    0.6931

    Args:
        distribution: The prediction, whose first batch axis runs over the rows.
        y: The targets. Those of one row are summed over, less any that a ``Masked`` leaves out.
        weights: For each row or each target. A row counts as often as its heaviest target.

    Returns:
        That of one row, in nats, averaged over the rows.
    """
    y = match_targets(distribution, y, "nll", weights=weights)
    matched = match_weights(weights, y.shape, "nll")
    mean = -sum_rows(weighted_log_prob(distribution._prepare()[0], y, matched, "nll")).mean()
    if matched is None:
        return mean
    return mean / row_weights(matched if distribution.batch_shape else matched[None]).mean()


@standard_promotion
def accuracy(
    distribution: Categorical | Bernoulli, y: ArrayLike, *, weights: ArrayLike | None = None
) -> Array:
    """The top-1 classification accuracy.

    >>> float(accuracy(Categorical(probs=[[0.8, 0.2], [0.6, 0.4]]), [0, 1]))
    0.5

    Args:
        distribution: The prediction. For an array of logits, pass ``Categorical(logits=...)``.
        y: The labels, from 0, and not one-hot.
        weights: For each row or each target.

    Returns:
        The share of targets that are the most likely class, or the first of several that tie.
    """
    return weighted_mean(*is_correct(distribution, y, weights, "accuracy"))


@standard_promotion
def brier_score(
    distribution: Categorical | Bernoulli, y: ArrayLike, *, weights: ArrayLike | None = None
) -> Array:
    """The Brier score (Brier 1950): the mean squared error of the predicted probabilities.

    Args:
        distribution, y, weights: As in ``accuracy``.

    Returns:
        A scalar. As in scikit-learn, it is summed over the classes of a ``Categorical``, and is at
        most 2; and it is that of class 1 alone for a ``Bernoulli``, and at most 1.
    """
    d, y, weights = _with_labels(distribution, y, weights, "brier_score")
    if isinstance(d, Bernoulli):
        squares = (d.probs - y) ** 2
    else:
        squares = ((d.probs - jax.nn.one_hot(y.astype(int), d.num_classes)) ** 2).sum(-1)
    return weighted_mean(nan_unless_valid(squares, d.support.check(y)), weights)


def is_correct(
    distribution: Distribution, y: ArrayLike, weights: Any, caller: str
) -> tuple[Array, Any]:
    """1 where the target is the most likely class, 0 if not, NaN if invalid; and the weights."""
    d, y, weights = _with_labels(distribution, y, weights, caller)
    is_valid = d.support.check(y) & ~jnp.isnan(d.log_prob(y))
    return jnp.where(is_valid, d.mode() == y, jnp.float32(jnp.nan)), weights


def with_real_targets(
    distribution: Distribution, y: ArrayLike, weights: Any, caller: str
) -> tuple[Distribution, Array, Any]:
    """Univariate distributions, their targets, which may be any real numbers, and the weights."""
    d = as_univariate(distribution, caller)
    check_unmasked(d, caller)
    y = match_targets(d, y, caller, within=real, weights=weights)
    return d, y, match_weights(weights, y.shape, caller)


def check_unmasked(d: Batched, caller: str) -> None:
    """A mask acts on ``log_prob`` alone, so other scores would count what it leaves out."""
    if isinstance(d, Masked):
        raise TypeError(
            f"{caller}: distribution must not be or hold a Masked. Index the distribution without "
            "its mask, and the targets, by the mask"
        )
    for part in d._parts.values():
        check_unmasked(part, caller)


def _with_labels(
    distribution: Distribution, y: ArrayLike, weights: Any, caller: str
) -> tuple[Categorical | Bernoulli, Array, Any]:
    if not isinstance(distribution, Categorical | Bernoulli):
        raise TypeError(
            f"{caller}: distribution must be a Categorical or a Bernoulli, "
            f"got {type(distribution).__name__}"
        )
    y = match_targets(distribution, y, caller, weights=weights)
    return distribution._prepare()[0], y, match_weights(weights, y.shape, caller)
