"""What the families on the simplex have in common."""

import jax.numpy as jnp
from jax import Array

from probjax.distributions._multivariate.matrices import outer


def sum_of_others(x: Array) -> Array:
    """``x.sum(-1) - x`` for ``x >= 0``, also where one entry is nearly the whole sum."""
    largest = jnp.arange(x.shape[-1]) == x.argmax(-1, keepdims=True)
    rest = jnp.where(largest, 0, x).sum(-1, keepdims=True)
    return jnp.where(largest, rest, x.sum(-1, keepdims=True) - x)


def one_hot_variance(probs: Array) -> Array:
    return probs * sum_of_others(probs)


def one_hot_covariance(probs: Array) -> Array:
    diagonal = jnp.eye(probs.shape[-1], dtype=bool)
    return jnp.where(diagonal, one_hot_variance(probs)[..., None], -outer(probs, probs))


def with_total(x: Array) -> Array:
    """``x`` with its sum as one more entry, so that a formula is compiled once for both."""
    return jnp.concatenate([x, x.sum(-1, keepdims=True)], -1)


def less_total(terms: Array) -> Array:
    """The sum of the terms for the entries of ``with_total``, less the term for their sum."""
    return terms[..., :-1].sum(-1) - terms[..., -1]
