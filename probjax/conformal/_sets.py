"""Nonconformity scores for classes. They use log-probabilities, which do not round to 0 or 1."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import is_traced
from probjax._targets import as_univariate
from probjax.constraints import IntervalSet
from probjax.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    MixtureSameFamily,
    OneHotCategorical,
    OrderedLogistic,
)

SET_SCORES = ("lac", "aps", "raps")


def family_of(d: Any) -> Distribution:
    """What ``d`` is a mixture of, or else ``d``."""
    return family_of(d.components) if isinstance(d, MixtureSameFamily) else d


def has_classes(d: Distribution) -> bool:
    return isinstance(family_of(d), Categorical | Bernoulli | OneHotCategorical | OrderedLogistic)


def class_log_probs(d: Distribution, caller: str) -> Array:
    """Along a new last axis. The classes of a count are 0 to its largest value."""
    if isinstance(family := family_of(d), OneHotCategorical):
        values = jnp.eye(family.num_classes)
    else:
        d = as_univariate(d, caller)
        own: Any = family_of(d).support
        is_known = isinstance(own, IntervalSet) and own.is_discrete and not is_traced(own)
        if not (is_known and np.min(own.low) >= 0 and np.max(own.high) < np.inf):
            raise TypeError(
                f"{caller}: sets need a distribution over classes or bounded counts, such as a "
                f"Categorical, got a {type(family).__name__}"
            )
        values = jnp.arange(int(np.max(own.high)) + 1)
    return _log_probs(d, values)


@jax.jit
def _log_probs(d: Distribution, values: Array) -> Array:
    d = d._prepare()[0]
    if isinstance(d, Categorical):
        return d.logits
    return jax.vmap(d.log_prob, out_axes=-1)(values)


@functools.partial(jax.jit, static_argnames="score")
def class_scores(
    log_probs: Array, score: str, key: Array | None, penalty: Array, free_classes: Array
) -> Array:
    """That of every class. Without a key, APS counts none of a class's own probability."""
    if score == "lac":
        return -log_probs
    order = jnp.argsort(-log_probs, -1)
    ranked = jnp.take_along_axis(log_probs, order, -1)
    # APS is the mass of the likelier classes. The log of the rest has the same order, and digits.
    rest = jax.lax.cumlogsumexp(ranked, ranked.ndim - 1, reverse=True)
    scores = rest[..., :1] - rest
    if key is not None:
        u = jax.random.uniform(key, (*ranked.shape[:-1], 1), ranked.dtype)
        scores -= jnp.log1p(-u * jnp.where(ranked < rest, jnp.exp(ranked - rest), 1))
    if score == "raps":
        rank = jnp.arange(1, ranked.shape[-1] + 1)
        scores = -jnp.expm1(-scores) + penalty * jnp.maximum(rank - free_classes, 0)
    return jnp.take_along_axis(scores, jnp.argsort(order, -1), -1)


@jax.jit
def within(scores: Array, threshold: Array) -> Array:
    """A tie is inside, even if rounding differs between two programs. So is NaN."""
    return ~(scores > threshold + 4 * jnp.finfo(scores.dtype).eps * abs(threshold))
