"""Priors over weights."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from probjax.distributions import (
    Categorical,
    Distribution,
    MixtureSameFamily,
    Normal,
    check_distribution_type,
)

Prior: TypeAlias = Distribution | Callable[[str, Array], Distribution]


def scale_mixture_prior(
    wide: float = 1.0, narrow: float = 0.0025, wide_fraction: float = 0.5
) -> MixtureSameFamily:
    """The scale mixture prior of Bayes by Backprop (Blundell and others 2015).

    Args:
        wide, narrow: The standard deviations of two normals around 0. The narrow one prunes
            weights, and the wide one lets some grow.
        wide_fraction: The probability of the wide one.

    Returns:
        A ``prior`` for ``bayesianize``.
    """
    if not 0 <= wide_fraction <= 1:
        raise ValueError(
            f"scale_mixture_prior: wide_fraction must be in [0, 1], got {wide_fraction}"
        )
    mixing = Categorical(probs=[wide_fraction, 1 - wide_fraction])
    return MixtureSameFamily(mixing, Normal(0.0, [wide, narrow]))


def centered_prior(scale: float = 0.1) -> Callable[[str, Array], Normal]:
    """A Gaussian prior around the starting weights, which keeps a pretrained model near itself.

    Args:
        scale: Its standard deviation.

    Returns:
        A ``prior`` for ``bayesianize``.
    """
    if not 0 < scale < float("inf"):
        raise ValueError(f"centered_prior: scale must be positive and finite, got {scale}")
    return lambda name, weights: Normal(weights, scale)


def prior_for(prior: Prior | None, name: str, weights: Array) -> Distribution:
    """The prior of one array of weights, checked against it."""
    if prior is None:
        return Normal(jnp.zeros((), weights.dtype), 1.0)
    d = prior(name, weights) if callable(prior) and not isinstance(prior, type) else prior
    subject = f"bayesianize: the prior of {name!r}"
    check_distribution_type(d, subject)
    assert isinstance(d, Distribution)
    try:
        jax.eval_shape(lambda: d.broadcast_to(weights.shape[: weights.ndim - len(d.event_shape)]))
        fits = not d.event_shape or weights.shape[-len(d.event_shape) :] == d.event_shape
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(
            f"{subject} must broadcast to its shape {weights.shape}, "
            f"got batch shape {d.batch_shape} and event shape {d.event_shape}"
        )
    with jax.ensure_compile_time_eval():
        far = jnp.finfo(jnp.float32).max / 2
        covers = jnp.all(
            jnp.stack([d.support.check(jnp.full(d.event_shape, x)) for x in (-far, far)])
        )
    if d.support.is_discrete or (not isinstance(covers, jax.core.Tracer) and not covers):
        raise ValueError(
            f"{subject} must cover all real numbers, or the KL from a normal posterior is "
            f"infinite, got a {type(d).__name__} whose values are {d.support}"
        )
    return d
