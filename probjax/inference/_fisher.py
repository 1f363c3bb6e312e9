"""The diagonal of the Fisher information of a model's weights."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from probjax._checks import widen
from probjax._targets import weighted_log_prob
from probjax._weighting import match_weights, weighted
from probjax.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Normal,
    Poisson,
    kl_divergence,
)
from probjax.inference._options import NAME
from probjax.inference._squared_gradients import sum_of_squares

MAX_OUTPUTS = 256  # In a row, unless draws stand in for them. Each costs a backward pass.
# Families whose KL has the right second derivative at its minimum, where some rules have a seam.
_EXACT = (Bernoulli, Categorical, Normal, Poisson)
_DRAWS = 256  # Of each target of any other family. They cost no pass of the model.


def fisher_diagonal(
    forward: Callable[[Any, Any], Any],
    likelihood: Callable[[Any], Distribution],
    weights: Any,
    x: Any,
    sample_weights: Array | None,
    is_counted: Array,
    key: Array,
    num_samples: int | None,
) -> Any:
    """The sum over the counted rows of ``x`` of ``diag(Jᵀ Λ J)``.

    ``J`` is the Jacobian of ``forward(weights, row)``, and ``Λ`` is the information that a target
    holds about the output, times its weight: whole, or of the rank of ``num_samples`` draws.
    """
    rows, sample_weights = jax.tree.map(
        lambda a: a[:, None], (x, sample_weights)
    )  # Batches of one.
    unravel = ravel_pytree(forward(weights, jax.tree.map(lambda leaf: leaf[0], rows)))[1]

    def output(weights: Any, row: Any) -> Array:
        return ravel_pytree(forward(weights, row))[0]

    def distribution(flat: Array) -> Distribution:
        return likelihood(unravel(flat.astype(outputs.dtype)))

    def gradient(row: Any, cotangent: Array) -> Any:
        return jax.vjp(lambda weights: output(weights, row), weights)[1](cotangent)[0]

    outputs = jax.vmap(output, (None, 0))(weights, rows)
    wide = widen(outputs)
    keys = jax.random.split(key, len(wide))
    if num_samples is None and wide.shape[1] > MAX_OUTPUTS:
        num_samples = 1

    @jax.vmap
    def roots_of(output: Array, own: Any, key: Array) -> Array:
        if num_samples is None:
            return root(information(distribution, output, own, key))
        return scores(distribution, output, own, key, num_samples)

    roots = jnp.where(is_counted[:, None, None], roots_of(wide, sample_weights, keys), 0)
    return sum_of_squares(gradient, rows, roots.astype(outputs.dtype))


def weights_for(d: Distribution, weights: Array | None) -> Array | None:
    """The weights of an example, matched to its targets."""
    return None if weights is None else match_weights(weights, d.batch_shape + d.event_shape, NAME)


def scores(
    distribution: Callable[[Array], Distribution],
    output: Array,
    weights: Any,
    key: Array,
    count: int,
) -> Array:
    """``R`` with ``E[RᵀR] = Λ``, from ``count`` draws of the target."""
    roots = jax.tree.map(jnp.sqrt, weights_for(here := distribution(output), weights))

    @jax.grad
    def score(output: Array, target: Array) -> Array:
        return weighted_log_prob(distribution(output), target, roots, NAME).sum()

    targets = here.sample(key, count)
    return jax.vmap(score, (None, 0))(output, targets) / math.sqrt(count)


def information(
    distribution: Callable[[Array], Distribution], output: Array, weights: Any, key: Array
) -> Array:
    """``Λ``: the curvature of the KL at its minimum, which is the covariance of the score."""
    if type(here := distribution(output)) in _EXACT:
        own = weights_for(here, weights)
        return jax.hessian(lambda o: weighted(kl_divergence(here, distribution(o)), own).sum())(
            output
        )
    drawn = scores(distribution, output, weights, key, _DRAWS)
    return jnp.matmul(drawn.T, drawn, precision="highest")


def root(matrix: Array) -> Array:
    """``R`` with ``RᵀR = Λ``."""

    def eliminate(rest: Array, i: Array) -> tuple[Array, Array]:
        # Cholesky's steps, less the pivots that are only rounding: logits have a null direction.
        is_null = rest[i, i] <= 1e-5 * jnp.abs(matrix[i, i])
        row = jnp.where(is_null, 0, rest[i] * jax.lax.rsqrt(rest[i, i]))
        return rest - jnp.outer(row, row), row

    # The largest first, so that what is left at the end is small beside it.
    return jax.lax.scan(eliminate, matrix, jnp.argsort(-jnp.diagonal(matrix)))[1]
