"""Supports of distributions that have both a density and single points of positive mass."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from probjax._pytree import field, static
from probjax.constraints import Constraint, IntervalSet


class IntervalWithAtoms(IntervalSet):
    """An interval in which ``log_prob`` is a log-mass at ``atoms``, and a log-density elsewhere.

    An atom may lie on a bound, so there the CDF need not be 0 and draws are not moved off it.
    """

    atoms: tuple[Array, ...] = field(default=())
    only_atoms: bool = static(default=False)  # If so, there is no density, and more atoms.


def is_atom(support: Constraint, x: Array) -> Array:
    """Whether ``log_prob(x)`` is a log-mass under a distribution with this support."""
    if not isinstance(support, IntervalWithAtoms):
        return jnp.array(support.is_discrete)
    matches = [x == atom for atom in support.atoms]
    return functools.reduce(jnp.logical_or, matches, jnp.array(support.only_atoms))


def just_below(x: Array, support: Constraint) -> Array:
    """The open lower bound that takes in the mass at ``x``, and nothing before it."""
    if support.is_discrete:
        return jnp.ceil(x) - 1
    if not isinstance(support, IntervalWithAtoms):
        return x
    fixed = jax.lax.stop_gradient(x)
    step = jnp.maximum(fixed - jnp.nextafter(fixed, -jnp.inf), jnp.finfo(x.dtype).tiny)
    return x - jnp.where(jnp.isfinite(x), step, 0)
