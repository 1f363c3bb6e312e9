"""Matches targets to the distribution predicted for them, one to one."""

import contextlib
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import Values, as_array, drop_trailing_ones, eagerly, is_traced, widen
from probjax._promotion import standard_promotion
from probjax._weighting import match_weights, ratio, weighted
from probjax.constraints import Constraint
from probjax.distributions import (
    Categorical,
    Distribution,
    Independent,
    MixtureSameFamily,
    check_distribution_type,
    require,
)

_D = TypeVar("_D", bound=Distribution)


def as_prediction(d: _D) -> _D:
    """``d``, with methods that match up a value's trailing axes of size 1 as well."""
    return d._replace(_paired=True)


@standard_promotion
def match_targets(
    d: Distribution,
    y: Values,
    caller: str,
    *,
    within: Constraint | None = None,
    weights: Any = None,
) -> Array:
    """``y`` in the shape of a sample of ``d``. Only trailing axes of size 1 may differ.

    Broadcasting would pair each of ``(B, 1)`` targets with all of ``(B,)`` predictions. Targets
    must lie ``within`` a set, by default the support. Those of weight 0 are replaced.
    """
    check_distribution_type(d, f"{caller}: the prediction")
    family, shape = type(d).__name__, d.batch_shape + d.event_shape
    y = as_array(y, f"{caller}: targets")
    if drop_trailing_ones(y.shape) != drop_trailing_ones(shape):
        is_one_hot = isinstance(d, Categorical) and y.shape == (*shape, d.num_classes)
        raise ValueError(
            f"{caller}: targets must have the shape {shape} of the predicted {family}, "
            f"got {y.shape}{'. For one-hot labels, pass y.argmax(-1)' if is_one_hot else ''}"
        )
    weights = match_weights(weights, shape, caller)
    # Concrete targets stay so, and can be checked.
    with contextlib.nullcontext() if is_traced(y) else eagerly():
        y = y.reshape(shape)
        if weights is not None:
            stand_in = jax.lax.stop_gradient(d.support.feasible_like(widen(y)))
            stand_in = stand_in.astype(y.dtype) if d.support.is_discrete else stand_in
            y = jnp.where(weights == 0, stand_in, y)
        counted = d._fill_ignored(y)
    kind = "label" if d.support.is_discrete else "value"
    subject = f"{caller}: {kind} out of range for {family}: each target"
    require(d.support if within is None else within, counted, subject)
    return y


@standard_promotion
def target_log_probs(d: Distribution, y: Values, weights: Any, caller: str) -> Array:
    """The log-probabilities of the targets times their weights, in the batch shape of ``d``."""
    y = match_targets(d, y, caller, weights=weights)
    return weighted_log_prob(d, y, match_weights(weights, y.shape, caller), caller)


def weighted_log_prob(d: Distribution, y: Array, weights: Any, caller: str) -> Array:
    """As ``target_log_probs``, for targets and weights that are matched already."""
    rank = len(d.batch_shape)
    if weights is None or len(drop_trailing_ones(weights.shape)) <= rank:
        return weighted(d.log_prob(y), weights)
    if isinstance(d, Independent):
        return weighted_log_prob(d.base, y, weights, caller).sum(range(-d.ndims, 0))
    if isinstance(d, MixtureSameFamily):
        # The heaviest entry says how often the whole value counts. Those of weight 0 marginalize.
        copies = weights.max(tuple(range(rank, y.ndim)), keepdims=True)
        shares, y = (jnp.expand_dims(a, rank) for a in (ratio(weights, copies), y))
        y = jnp.broadcast_to(y, d.components.batch_shape + d.event_shape)
        log_probs = weighted_log_prob(d.components, y, shares, caller)
        return weighted(jax.nn.logsumexp(d.mixing.logits + log_probs, -1), copies)
    raise ValueError(
        f"{caller}: weights must not go beyond the batch shape {d.batch_shape} of the predicted "
        f"{type(d).__name__}, whose entries have no separate probabilities, "
        f"got shape {drop_trailing_ones(weights.shape)}"
    )


@standard_promotion
def as_univariate(d: Distribution, caller: str) -> Distribution:
    """``d`` as a batch of scalar distributions in float32 or wider, undoing ``as_prediction``."""
    check_distribution_type(d, f"{caller}: distribution")
    while isinstance(d, Independent):
        d = d.base
    if isinstance(d, MixtureSameFamily) and d.event_shape:
        axis, rank = len(d.batch_shape), len(d.event_shape)
        entries = as_univariate(d.components, caller)
        entries = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, axis + rank), entries)
        d = MixtureSameFamily(d.mixing.reshape(d.batch_shape + (1,) * rank), entries)
    if d.event_shape:
        raise ValueError(
            f"{caller}: distribution must be a batch of univariate ones, got a "
            f"{type(d).__name__} with event shape {d.event_shape}"
        )
    return d._prepare()[0]


def sum_rows(x: Array) -> Array:
    """One number for each row."""
    return x.sum(range(1, x.ndim))
