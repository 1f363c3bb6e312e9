"""Gumbel-softmax, or Concrete, latents (Maddison and others 2017; Jang and others 2017).

At a low temperature their samples round to the corners, where a density can no longer tell them
apart. So the ratio of two densities is taken before the sigmoid or softmax, whose Jacobian cancels.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax.distributions import (
    Bernoulli,
    Distribution,
    Gumbel,
    Logistic,
    OneHotCategorical,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
    nan_unless_valid,
    safe_multiply,
    to_support,
)

_DISCRETE: dict[type, Any] = {
    RelaxedBernoulli: Bernoulli,
    RelaxedOneHotCategorical: OneHotCategorical,
}


def is_relaxed(q: Distribution, p: Distribution) -> bool:
    """Whether ``q`` is relaxed, and ``p`` of its family or of the discrete one that it relaxes."""
    return type(q) in _DISCRETE and isinstance(p, type(q) | _DISCRETE[type(q)])


def as_discrete(q: Any, *, like: Distribution) -> Distribution:
    """``q`` at a temperature of 0 if ``like`` is of that discrete family; else ``q``."""
    if is_relaxed(q, like) and like.support.is_discrete:
        return _DISCRETE[type(q)](logits=q.logits)
    return q


def relaxed_draw(q: Any, p: Any, key: Array) -> tuple[Array, Array]:
    """A draw of ``q`` and ``log q - log p`` there; for a discrete ``p``, mixed over the classes."""
    dtype, (q, ok), (p, _) = q.dtype, q._prepare(), p._prepare()
    binary = isinstance(q, RelaxedBernoulli)
    log_q, log_p = _class_logits(q), _class_logits(p)
    if binary:  # One draw, where a pair of Gumbels would take two.
        noise = Logistic().sample(key, q.batch_shape)[..., None] * jnp.array([0, 1])
    else:
        noise = Gumbel().sample(key, log_q.shape)
    live = log_q > -jnp.inf
    scores = (jnp.where(live, log_q, 0) + noise) / q.temperature[..., None]
    z = jax.nn.softmax(scores, where=live)
    if p.support.is_discrete:
        log_ratio = safe_multiply(z, jnp.where(live, log_q - log_p, 0)).sum(-1)
    else:
        log_ratio = _log_density(scores, log_q, q, live) - _log_density(scores, log_p, p, live)
        same_classes = (live == (log_p > -jnp.inf)).all(-1)
        log_ratio = jnp.where(same_classes, log_ratio, jnp.inf)
    z = to_support(z[..., 1] if binary else z, q.support, dtype)
    return nan_unless_valid(z, ok, len(q.event_shape)), nan_unless_valid(log_ratio, ok)


def _class_logits(d: Any) -> Array:
    return d.logits if d.event_shape else jnp.stack([d._log_q, d._log_p], -1)


def _log_density(scores: Array, logits: Array, d: Any, live: Array) -> Array:
    """That of ``log_softmax(scores)``, less a constant: Maddison and others, equation 26."""
    terms = jnp.where(live, logits, 0) - d.temperature[..., None] * scores
    terms = jnp.where(live, jax.nn.log_softmax(terms, where=live), 0)
    return (live.sum(-1) - 1) * jnp.log(d.temperature) + terms.sum(-1)
