"""Priors over weights, and the KL divergence from a posterior to one."""

import contextlib
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from probjax.distributions import (
    HALF_LOG_2PI,
    Categorical,
    Distribution,
    Independent,
    MixtureSameFamily,
    Normal,
    check_distribution_type,
    kl_divergence,
)
from probjax.moments import GENTLE, average, regress, sigma_points

Prior: TypeAlias = Distribution | Callable[[str, Array], Distribution]


def scale_mixture_prior(
    wide: float = 1.0, narrow: float = 0.0025, wide_fraction: float = 0.5
) -> MixtureSameFamily:
    """Two normals around 0: the narrow one prunes weights and the wide one lets some grow.

    The prior of Blundell and others (2015), "Weight Uncertainty in Neural Networks".
    """
    if not 0 <= wide_fraction <= 1:
        raise ValueError(
            f"scale_mixture_prior: wide_fraction must be in [0, 1], got {wide_fraction}"
        )
    mixing = Categorical(probs=[wide_fraction, 1 - wide_fraction])
    return MixtureSameFamily(mixing, Normal(0.0, [wide, narrow]))


def centered_prior(scale: float = 0.1) -> Callable[[str, Array], Normal]:
    """A normal around each weight's starting value, which keeps a trained model near itself."""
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


def weight_kl(
    posterior: Normal, log_scale: Array, prior: Distribution, draw: Array | None = None
) -> Array:
    """The KL of one array of weights: in closed form, else from ``draw``, else by quadrature."""
    if type(prior) is Normal:
        # The general rule keeps each term's relative accuracy, which a sum does not need, and
        # takes a logarithm that is known here. That would be a fifth of a training step.
        prior = prior._prepare()[0]
        spread = (posterior.loc - prior.loc) ** 2 + posterior.scale**2
        return jnp.sum(spread * (0.5 / prior.scale**2) - log_scale + (jnp.log(prior.scale) - 0.5))
    q = Independent(posterior, len(prior.event_shape)) if prior.event_shape else posterior
    try:
        return kl_divergence(q, prior).sum()
    except NotImplementedError:
        entropy = jnp.sum(log_scale + HALF_LOG_2PI + 0.5)
        log_prior = _expected_log_prob(posterior, prior) if draw is None else prior.log_prob(draw)
        return -entropy - log_prior.sum()


def _expected_log_prob(posterior: Normal, prior: Distribution) -> Array:
    loc, scale = posterior.mean(), posterior.stddev()
    if prior.event_shape:
        points = sigma_points(64, prior.event_shape, loc.dtype)
        return average(lambda z: prior.log_prob(loc + scale * z), points)
    # A sparse prior has a kink or a spike at its centre, which can be far narrower than `scale`.
    offset = _centre(prior) - loc
    cuts = [offset + side * scale / 4 for side in (-1, 0, 1)]
    return regress(prior.log_prob, loc, scale**2, cuts, GENTLE).mean


def _centre(prior: Distribution) -> Array | float:
    for statistic in (prior.mode, prior.mean):
        with contextlib.suppress(NotImplementedError):
            return jnp.nan_to_num(statistic())
    return 0.0
