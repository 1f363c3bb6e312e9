"""The Kalman filter and smoother for one sequence, on the gains of ``riccati``.

The smoother combines the filter with a backward information filter, which is itself a Kalman filter
of the transposed model. Unlike the Rauch-Tung-Striebel form, it inverts no state covariance.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probjax._promotion import standard_promotion
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.distributions._multivariate.matrices import (
    diagonal_matrix,
    log_det_lower,
    matmul,
    matvec,
)
from probjax.distributions._structured.roots import as_cholesky, beside, triangularize
from probjax.distributions._structured.sequences.riccati import (
    Dynamics,
    Gains,
    congruence,
    riccati,
)
from probjax.distributions._structured.sequences.scans import (
    at_every_step,
    backwards,
    linear_recurrence,
)
from probjax.special import positive_qr, row_sum, solve_lower, solve_upper


class Model(NamedTuple):
    """The first state, and each step's matrices and the means of its noises."""

    mean: Array
    root: Array
    steps: Dynamics
    drift: Array
    bias: Array
    mask: Array  # 1 for the entries that each step observes.


RANKS = Model(1, 2, Dynamics(3, 3, 3, 3), 2, 2, 2)  # type: ignore[arg-type]


class Moments(NamedTuple):
    """A normal vector, or one for each step. Derivatives go through the covariance."""

    mean: Array
    covariance: Array
    tril: Array


def masked(model: Model, mask: Array) -> Model:
    """The model in which each missing entry is standard noise, unrelated to all else."""
    rows, (_, _, observation, root) = mask[..., None], model.steps
    root = beside(rows * root, diagonal_matrix(1 - mask))
    steps = model.steps._replace(observation=rows * observation, observation_root=root)
    return model._replace(steps=steps, mask=mask)


def _gains(model: Model, parallel: bool) -> Gains:
    return riccati(model.root, model.steps, len(model.mask), parallel)


def _innovations(model: Model, gain: Array, x: Array, parallel: bool) -> tuple[Array, Array]:
    """The errors in predicting each observation, and the filtered means."""
    f, _, h, _ = model.steps
    forward, x = matmul(f, gain), model.mask * (x - model.bias)
    closed_loop = f - matmul(forward, h)
    inputs = jax.lax.stop_gradient((model.mean, closed_loop, matvec(forward, x) + model.drift))
    rough = linear_recurrence(matvec, *inputs, parallel)
    # Iterative refinement: a large mean swallows the small updates of a long series.
    errors, growth = x - matvec(h, rough), f - jnp.eye(f.shape[-1], dtype=f.dtype)
    lost = (rough - jnp.roll(rough, -1, 0)) + matvec(growth, rough) + model.drift
    lost += matvec(forward, errors)
    rest = linear_recurrence(matvec, model.mean - rough[0], closed_loop, lost, parallel)
    errors -= matvec(h, rest)
    return errors, rough + (rest + matvec(gain, errors))


def log_likelihood(model: Model, x: Array, parallel: bool) -> Array:
    gain, whitener, *_ = _gains(model, parallel)
    z = matvec(whitener, _innovations(model, gain, x, parallel)[0])
    return (log_det_lower(whitener) - row_sum(z**2 / 2 + model.mask * HALF_LOG_2PI)).sum()


def entropy(model: Model, parallel: bool) -> Array:
    whitener = _gains(model, parallel).whitener
    return (row_sum(model.mask) * (HALF_LOG_2PI + 0.5) - log_det_lower(whitener)).sum()


def filtered(model: Model, x: Array, parallel: bool) -> Moments:
    gain, _, covariance, tril = _gains(model, parallel)
    return Moments(_innovations(model, gain, x, parallel)[1], covariance, tril)


def _through(state: Moments, matrix: Array, noise_mean: Array, noise_root: Array) -> Moments:
    return Moments(
        matvec(matrix, state.mean) + noise_mean,
        congruence(matrix, state.covariance) + matmul(noise_root, noise_root.mT),
        triangularize(beside(matmul(matrix, state.tril), noise_root)),
    )


def next_state(model: Model, x: Array, parallel: bool) -> Moments:
    """The state one step after the last."""
    found = filtered(model, x, parallel), model.steps[0], model.drift, model.steps[1]
    return _through(*jax.tree.map(lambda x: x[-1], found))


def marginals(model: Model, parallel: bool) -> Moments:
    """Each observation, given no other."""
    f, _, h, r = model.steps
    one = jnp.ones((1, 1, 1), f.dtype)
    blind = model.steps._replace(observation=0 * f[:1, :1], observation_root=one)
    *_, covariance, tril = _gains(model._replace(steps=blind), parallel)
    drift = at_every_step(model.drift, len(tril))
    mean = linear_recurrence(matvec, model.mean, f, drift, parallel)
    return _through(Moments(mean, covariance, tril), h, model.bias, r)


def sample(model: Model, first: Array, noise: Array, parallel: bool) -> Array:
    """Observations, from standard normal noise for the first state and for each step."""
    f, q, h, r = model.steps
    moves, errors = jnp.split(noise, [q.shape[-1]], -1)
    first, moves = model.mean + matvec(model.root, first), model.drift + matvec(q, moves)
    states = linear_recurrence(matvec, first, f, moves, parallel)
    return matvec(h, states) + model.bias + matvec(r, errors)


def _backward_gains(model: Model, parallel: bool) -> Gains:
    """For each transition, what the later observations tell of its noise and of its mean."""
    f, q, h, r = model.steps
    seen = solve_lower(positive_qr(r.mT)[1].mT, h).mT
    unit = jnp.eye(q.shape[-1], dtype=q.dtype)[None]
    steps = jax.tree.map(backwards, Dynamics(f.mT, seen, q.mT, unit))
    return jax.tree.map(backwards, riccati(seen[-1], steps, len(model.mask), parallel))


@jax.custom_jvp
def _inform(
    covariance: Array, information: Array, roots: tuple[Array, Array]
) -> tuple[Array, Array]:
    """``inv(inv(covariance) + information)`` and its triangular root, from the roots of both."""
    tril, root = jax.lax.stop_gradient(roots)
    # The precision of the whitened state. With its entries reversed, all factors stay triangular.
    precision = beside(
        matmul(tril.mT, root)[..., ::-1, :], jnp.eye(root.shape[-1], dtype=root.dtype)
    )
    tril = solve_upper(triangularize(precision)[..., ::-1, ::-1], tril.mT).mT
    return matmul(tril, tril.mT), tril


@_inform.defjvp
@standard_promotion
def _inform_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    p, tril = _inform(*primals)
    kept = jnp.eye(p.shape[-1], dtype=p.dtype) - matmul(p, primals[1])
    dp = congruence(kept, tangents[0]) - congruence(p, tangents[1])
    return (p, tril), (dp, jnp.zeros_like(tril))


def _posterior(model: Model, x: Array, parallel: bool) -> tuple[Moments, Array, Array]:
    """The smoothed states, and the transitions and noise roots of their Markov chain."""
    f, q, h, _ = model.steps
    past, future = _gains(model, parallel), _backward_gains(model, parallel)
    errors, mean = _innovations(model, past.gain, x, parallel)
    transitions = f - matmul(q, matmul(future.gain.mT, f))
    # The score of the later observations at the filtered mean, where it is small.
    scores = matvec(h.mT, matvec(past.whitener.mT, matvec(past.whitener, errors)))
    scores, updates = (jnp.roll(a, -1, 0) for a in (scores, matvec(past.gain, errors)))
    scores = matvec(transitions.mT, scores) + matvec(f.mT, matvec(future.covariance, updates))
    reverse = backwards(transitions.mT), backwards(scores)
    scores = linear_recurrence(matvec, jnp.zeros_like(mean[0]), *reverse, parallel)[::-1]
    back = at_every_step(f.mT, len(x)).at[-1].set(0)
    roots = past.tril, matmul(back, future.tril)
    covariance, tril = _inform(past.covariance, congruence(back, future.covariance), roots)
    states = Moments(mean + matvec(covariance, scores), covariance, tril)
    return states, transitions, matmul(q, future.whitener.mT)


def smoothed(model: Model, x: Array, parallel: bool) -> Moments:
    return _posterior(model, x, parallel)[0]


def posterior_sample(model: Model, x: Array, first: Array, noise: Array, parallel: bool) -> Array:
    """States, from standard normal noise for the first and for each transition."""
    states, transitions, roots = _posterior(model, x, parallel)
    first = matvec(as_cholesky(states.covariance[0], states.tril[0]), first)
    return states.mean + linear_recurrence(
        matvec, first, transitions, matvec(roots, noise), parallel
    )
