"""Scores of predictions for several rows at once, from joint draws of a model's output."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import entr
from jax.typing import ArrayLike

from probjax._checks import as_key, check_count, drop_trailing_ones
from probjax._promotion import standard_promotion
from probjax._targets import match_targets, sum_rows, weighted_log_prob
from probjax._weighting import match_weights, ratio, row_weights, weighted
from probjax.distributions import Bernoulli, Categorical, Distribution, check_distribution_type

_MAX_ELEMENTS = 2**22  # In the predictions for all labelings and some of the candidates.


class BatchBALD(NamedTuple):
    """A batch of rows to label.

    Attributes:
        indices: The rows, in the order in which they were chosen.
        scores: The mutual information between the weights and the labels of the first one, the
            first two, and so on, in nats. The last is the score of the whole batch.
    """

    indices: Array
    scores: Array


@standard_promotion
def joint_nll(
    draws: Distribution,
    y: ArrayLike,
    group_size: int | None = None,
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """The joint negative log-likelihood of groups of rows (Osband and others 2022).

    Unlike ``nll``, it rewards a posterior that knows which of its errors go together.

    >>> always_alike = Bernoulli(probs=[[0.0, 0.0], [1.0, 1.0]])
    >>> round(float(joint_nll(always_alike, [1, 1])), 4)
    0.3466

    Args:
        draws: ``likelihood(sample_outputs(...))``, whose batch shape starts ``(draws, rows)``.
        y: The targets.
        group_size: How many consecutive rows are scored together, by default all. The larger the
            group, the more draws it takes for some to fit all of it.
        weights: For each row or each target. By default all copies are scored together. With a
            ``group_size``, a group counts as often as its heaviest row.

    Returns:
        That of a row, in nats. With a ``group_size`` of 1 it is ``nll``.
    """
    count, rows = _draws_and_rows(draws, "joint_nll")
    size = rows if group_size is None else check_count(group_size, "group_size", "joint_nll")
    draws = draws.broadcast_to(draws.batch_shape)._prepare()[0]
    y = match_targets(draws[0], y, "joint_nll", weights=weights)
    matched = None if weights is None else match_weights(weights, y.shape, "joint_nll")[None]
    log_probs = jax.vmap(sum_rows)(weighted_log_prob(draws, y[None], matched, "joint_nll"))
    copies = jnp.ones(rows, log_probs.dtype) if matched is None else row_weights(matched[0])

    def grouped(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -rows % size)]).reshape(len(x), -1, size)

    repeats = (
        jnp.ones_like(copies, shape=1) if group_size is None else grouped(copies[None])[0].max(-1)
    )
    groups = ratio(grouped(log_probs).sum(-1), repeats[None])
    return weighted(math.log(count) - jax.nn.logsumexp(groups, 0), repeats).sum() / copies.sum()


@standard_promotion
def batch_bald(
    draws: Categorical | Bernoulli, size: int, *, key: Array, num_labelings: int = 4096
) -> BatchBALD:
    """BatchBALD for active learning (Kirsch, van Amersfoort and Gal 2019).

    It greedily chooses the rows whose labels together tell the most about the weights. The rows
    with the highest ``Prediction.epistemic``, their own BALD scores, may all tell the same.

    >>> twins_and_another = Bernoulli(probs=[[0, 0, 0.1], [0, 0, 0.9], [1, 1, 0.1], [1, 1, 0.9]])
    >>> batch_bald(twins_and_another, 2, key=jax.random.key(0)).indices.tolist()
    [0, 2]

    Args:
        draws: ``likelihood(sample_outputs(...))`` for the candidates, with one label for each.
        size: How many to choose. All of them gives the score of a batch that you have chosen.
        key: Decides which labelings of the chosen rows are sampled.
        num_labelings: The score is exact while there are at most this many, and then sampled.

    Returns:
        The rows and their scores, which cannot exceed the log of the number of draws.
    """
    name, key = "batch_bald", as_key(key, "batch_bald")
    count, rows = _draws_and_rows(draws, name)
    if not isinstance(draws, Categorical | Bernoulli) or drop_trailing_ones(draws.batch_shape[2:]):
        raise TypeError(
            f"{name}: draws must be a Categorical or a Bernoulli with one label for each row, got "
            f"a {type(draws).__name__} of batch shape {draws.batch_shape}"
        )
    check_count(num_labelings, "num_labelings", name)
    if check_count(size, "size", name) > rows:
        raise ValueError(f"{name}: size must be at most the {rows} rows of draws, got {size}")
    d = draws._prepare()[0]
    probs = d.probs if isinstance(d, Categorical) else jnp.stack([d.prob(0), d.prob(1)], -1)
    probs = probs.reshape(count, rows, -1).swapaxes(0, 1)

    # The probability of each labeling of the chosen rows, and the posterior over draws given it.
    chances, posteriors = jnp.ones(1, probs.dtype), jnp.full((1, count), 1 / count, probs.dtype)
    is_free, indices, gains = jnp.ones(rows, bool), list[Array](), list[Array]()
    for step_key in jax.random.split(key, size):
        gain = jnp.where(is_free, _information_gains(probs, chances, posteriors), -jnp.inf)
        best = gain.argmax()
        is_free = is_free.at[best].set(False)
        indices.append(best)
        gains.append(gain[best])
        chances, posteriors = _with_label(probs[best], chances, posteriors, step_key, num_labelings)
    return BatchBALD(jnp.stack(indices), jnp.cumsum(jnp.stack(gains)))


def _draws_and_rows(draws: Distribution, caller: str) -> tuple[int, int]:
    check_distribution_type(draws, f"{caller}: draws")
    if len(draws.batch_shape) < 2 or 0 in draws.batch_shape[:2]:
        raise ValueError(
            f"{caller}: the batch shape of draws must start with some draws and some rows, as that "
            f"of likelihood(pj.sample_outputs(...)) does, got {draws.batch_shape}"
        )
    return draws.batch_shape[0], draws.batch_shape[1]


@jax.jit
def _information_gains(probs: Array, chances: Array, posteriors: Array) -> Array:
    """What each row's label adds: its entropy given the labels so far, less that given the draw."""

    def of_row(probs: Array) -> Array:
        entropies = entr(jnp.matmul(posteriors, probs, precision="highest")).sum(-1)
        return (chances * (entropies - (posteriors * entr(probs).sum(-1)).sum(-1))).sum()

    at_a_time = max(_MAX_ELEMENTS // (len(chances) * max(probs.shape[1:])), 1)
    return jax.lax.map(of_row, probs, batch_size=min(at_a_time, len(probs)))


def _with_label(
    probs: Array, chances: Array, posteriors: Array, key: Array, most: int
) -> tuple[Array, Array]:
    """The labelings with one more row: all of them, or ``most`` that are drawn."""
    predicted = jnp.matmul(posteriors, probs, precision="highest")
    chances = (chances[:, None] * predicted).ravel()
    kept = jnp.arange(len(chances))
    if len(chances) > most:
        kept = jax.random.choice(key, len(chances), (most,), p=chances)
        chances = jnp.full(most, 1 / most, chances.dtype)
    earlier, label = jnp.divmod(kept, probs.shape[1])
    joint = posteriors[earlier] * probs.T[label]
    return chances, joint / jnp.maximum(joint.sum(1, keepdims=True), jnp.finfo(joint.dtype).tiny)
