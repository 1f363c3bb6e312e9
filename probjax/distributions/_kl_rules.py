"""Closed forms of ``KL(p || q)``.

Within a family each is a sum of non-negative terms, so that it stays accurate when ``p`` is close
to ``q``, where the textbook forms cancel.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._arithmetic import relative_entropy
from probjax.distributions._bernoulli import Bernoulli
from probjax.distributions._categorical import Categorical
from probjax.distributions._independent import Independent
from probjax.distributions._kl import kl_divergence, register_kl
from probjax.distributions._laplace import Laplace
from probjax.distributions._normal import Normal
from probjax.distributions._poisson import Poisson


@register_kl(Normal, Normal)
def _normal_normal(p: Normal, q: Normal) -> Array:
    z = (p.loc - q.loc) / q.scale
    return (z**2 + special.expm1mx(2 * special.log_ratio(p.scale, q.scale))) / 2


@register_kl(Laplace, Laplace)
def _laplace_laplace(p: Laplace, q: Laplace) -> Array:
    shift = special.expm1mx(-jnp.abs(p.loc - q.loc) / p.scale)
    return special.expm1mx(special.log_ratio(p.scale, q.scale)) + p.scale / q.scale * shift


@register_kl(Normal, Laplace)
def _normal_laplace(p: Normal, q: Laplace) -> Array:
    gap = p.loc - q.loc
    z = gap / p.scale / math.sqrt(2)
    mean_distance = p.scale * math.sqrt(2 / math.pi) * jnp.exp(-(z**2)) + gap * jax.lax.erf(z)
    constant = (math.log(2 / math.pi) - 1) / 2
    return mean_distance / q.scale - special.log_ratio(p.scale, q.scale) + constant


@register_kl(Laplace, Normal)
def _laplace_normal(p: Laplace, q: Normal) -> Array:
    z = (p.loc - q.loc) / q.scale
    constant = math.log(math.pi / 2) / 2 - 1
    return z**2 / 2 + (p.scale / q.scale) ** 2 - special.log_ratio(p.scale, q.scale) + constant


@register_kl(Bernoulli, Bernoulli)
def _bernoulli_bernoulli(p: Bernoulli, q: Bernoulli) -> Array:
    success = relative_entropy(p.probs, p._log_p, q.probs, q._log_p)
    return success + relative_entropy(p._q, p._log_q, q._q, q._log_q)


@register_kl(Categorical, Categorical)
def _categorical_categorical(p: Categorical, q: Categorical) -> Array:
    if p.num_classes != q.num_classes:
        raise ValueError(
            "kl_divergence: p and q must have the same number of classes, "
            f"got {p.num_classes} and {q.num_classes}"
        )
    return relative_entropy(p.probs, p.logits, q.probs, q.logits).sum(-1)


@register_kl(Poisson, Poisson)
def _poisson_poisson(p: Poisson, q: Poisson) -> Array:
    return special.poisson_deviance(p.rate, q.rate)


@register_kl(Independent, Independent)
def _independent_independent(p: Independent, q: Independent) -> Array:
    # Peels off the axes that both treat as independent; one side may have more.
    shared = min(p.ndims, q.ndims)
    a, b = (d._replace(ndims=d.ndims - shared) if d.ndims > shared else d.base for d in (p, q))
    return kl_divergence(a, b).sum(range(-shared, 0))
