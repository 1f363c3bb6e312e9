"""The covariances and gains of a Kalman filter, which do not depend on the observed values.

They are computed from square roots, so they stay positive and need half the digits. The parallel
form is from Yaghoobi, Corenflos, Hassan and Särkkä (2022), "Parallel square-root statistical linear
regression for inference in nonlinear state space models".
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probjax._promotion import standard_promotion
from probjax.distributions._multivariate.matrices import invert_lower, matmul
from probjax.distributions._structured.batching import everywhere
from probjax.distributions._structured.roots import beside, lower_half, triangularize, widened
from probjax.distributions._structured.sequences.scans import (
    at_every_step,
    linear_recurrence,
    prepend,
    scan,
    varying_like,
)
from probjax.special import diagonal, solve_lower

_Span = tuple[Array, Array, Array]


class Dynamics(NamedTuple):
    """The matrices of each step, and roots of the covariances of its two noises."""

    transition: Array
    transition_root: Array
    observation: Array
    observation_root: Array


class Gains(NamedTuple):
    """The result of each step's measurement update."""

    gain: Array
    whitener: Array  # The inverse Cholesky factor of the innovation's covariance.
    covariance: Array  # Of the filtered state.
    tril: Array  # Its root, which has no derivative.


def congruence(a: Array, covariance: Array) -> Array:
    return matmul(matmul(a, covariance), a.mT)


def _joint_root(root: Array, observation: Array, noise_root: Array) -> Array:
    """The triangular root of the covariance of an observation and the state, in that order."""
    # With the noise last, the reflections lose nothing of it beside a diffuse state.
    above = beside(matmul(observation, root), noise_root)
    below = jnp.broadcast_to(root, above.shape[:-2] + root.shape[-2:])
    return triangularize(jnp.concatenate([above, widened(below, above.shape[-1])], -2))


def _blocks(joint: Array, states: int) -> tuple[Array, Array, Array]:
    """Roots of the innovation, of what it explains of the state, and of the rest of the state."""
    m = joint.shape[-1] - states
    return joint[..., :m, :m], joint[..., m:, :m], joint[..., m:, m:]


def _predict(tril: Array, step: Dynamics) -> Array:
    return beside(matmul(step.transition, tril), step.transition_root)


def _advance(root: Array, step: Dynamics) -> tuple[Array, Array]:
    joint = _joint_root(root, step.observation, step.observation_root)
    return _predict(_blocks(joint, len(root))[2], step), joint


class _Progress(NamedTuple):
    step: Array
    root: Array
    joints: Array  # Only written to: reading it in the loop would copy it at every step.
    previous: Array
    anchor: Array  # The joint root at the last step that was a power of 2.
    is_steady: Array


def _until_steady(root: Array, steps: Dynamics, num_steps: int) -> Array:
    """Stops once the covariances have converged, as those of a constant model mostly do."""
    step, root = jax.tree.map(lambda x: x[0], steps), varying_like(root, steps)
    size, eps = len(root) + len(step.observation), float(jnp.finfo(root.dtype).eps)

    def advance(now: _Progress) -> _Progress:
        root, joint = _advance(now.root, step)
        # Slow convergence hides in one step's rounding, and a cycle in a longer comparison.
        change = jnp.abs(joint - now.previous) + jnp.abs(joint - now.anchor)
        # A change as small as rounding may be a drift, which must not add up over all steps.
        share = now.step.astype(joint.dtype) / num_steps
        negligible = jnp.minimum(64 * eps, eps**0.5 * share) * diagonal(joint)[:, None]
        has_doubled = now.step & (now.step - 1) == 0
        anchor = jnp.where(has_doubled, joint, now.anchor)
        is_steady = has_doubled & everywhere(change <= negligible)
        joints = jax.lax.dynamic_update_index_in_dim(now.joints, joint, now.step, 0)
        return _Progress(now.step + 1, root, joints, joint, anchor, is_steady)

    joints = jnp.zeros_like(root, shape=(num_steps, size, size))
    start = _Progress(
        jnp.int32(0), root, joints, joints[0], joints[0], jnp.zeros_like(root, bool, ())
    )
    end = jax.lax.while_loop(lambda now: (now.step < num_steps) & ~now.is_steady, advance, start)
    return jnp.where(jnp.arange(num_steps)[:, None, None] < end.step, end.joints, end.previous)


def _observe(
    transition: Array, root: Array, observation: Array, noise_root: Array
) -> tuple[Array, Array, Array]:
    """A step whose end is observed, given the state at its start.

    Returns:
        The slope of the end in the start, a root of the end's covariance, and a root of the
        information that the observation holds about the start.
    """
    innovation, explained, rest = _blocks(
        _joint_root(root, observation, noise_root), root.shape[-2]
    )
    seen = solve_lower(innovation, matmul(observation, transition))
    return transition - matmul(explained, seen), rest, seen.mT


def _join(early: _Span, late: _Span) -> _Span:
    unit = jnp.eye(early[0].shape[-1], dtype=early[0].dtype)
    slope, root, information = _observe(*early[:2], late[2].mT, unit)
    roots = jnp.stack([beside(matmul(late[0], root), late[1]), beside(information, early[2])])
    root, information = triangularize(roots)
    return matmul(late[0], slope), root, information


def _in_parallel(root: Array, steps: Dynamics, num_steps: int) -> Array:
    steps = jax.tree.map(lambda x: at_every_step(x, num_steps), steps)
    transitions = prepend(jnp.zeros_like(steps.transition[0]), steps.transition)
    roots = prepend(root, widened(steps.transition_root, root.shape[-1]))
    slope, rest, information = _observe(transitions, roots, *steps[2:])
    trils = jax.lax.associative_scan(_join, (slope, rest, triangularize(information)))[1]
    return _joint_root(prepend(root, _predict(trils, steps)), *steps[2:])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def riccati(root: Array, steps: Dynamics, num_steps: int, parallel: bool) -> Gains:
    """The gains of all steps, from a ``root`` of the first state's covariance."""
    states = len(root)
    root = widened(root, states + steps.transition_root.shape[-1])
    if parallel:
        joints = _in_parallel(root, steps, num_steps)
    elif all(len(x) == 1 for x in steps):
        joints = _until_steady(root, steps, num_steps)
    else:
        joints = scan(_advance, root, steps)
    innovation, explained, tril = _blocks(joints, states)
    whitener = invert_lower(innovation)
    return Gains(matmul(explained, whitener), whitener, matmul(tril, tril.mT), tril)


def _plus_transpose(a: Array) -> Array:
    return a + a.mT


@riccati.defjvp
@standard_promotion
def _riccati_jvp(
    num_steps: int,
    parallel: bool,
    primals: tuple[Array, Dynamics],
    tangents: tuple[Array, Dynamics],
) -> tuple[Gains, Gains]:
    """In terms of covariances, which inverts only the innovation's.

    The gain minimizes the filtered covariance, so its own change adds nothing to that.
    """
    (root, (f, q, h, r)), (d_root, (df, dq, dh, dr)) = primals, tangents
    k, w, p, tril = gains = riccati(*primals, num_steps, parallel)
    kept, dh_p = jnp.eye(len(root), dtype=root.dtype) - matmul(k, h), matmul(dh, p)
    d_first, d_noise = (_plus_transpose(matmul(a, b.mT)) for a, b in ((d_root, root), (dr, r)))
    k_dr = matmul(k, d_noise)
    by_update = matmul(k_dr, k.mT) - _plus_transpose(matmul(k, dh_p))
    by_step = _plus_transpose(matmul(matmul(df, p), f.mT) + matmul(dq, q.mT))
    d_prior = linear_recurrence(
        congruence, d_first, matmul(f, kept), congruence(f, by_update) + by_step, parallel
    )
    d_cross, dh_k = matmul(d_prior, h.mT), matmul(dh, k)
    dk = matmul(matmul(kept, d_cross) + dh_p.mT - k_dr, matmul(w.mT, w)) - matmul(k, dh_k)
    whitened = congruence(w, matmul(h, d_cross) + d_noise)
    whitened += _plus_transpose(matmul(matmul(w, dh_k), invert_lower(w)))
    dw, dp = -matmul(lower_half(whitened), w), congruence(kept, d_prior) + by_update
    return gains, Gains(dk, dw, dp, jnp.zeros_like(tril))
