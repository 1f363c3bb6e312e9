"""The forward-backward and Viterbi algorithms for one sequence of a finite Markov chain.

Arguments are logarithms: ``initial`` of shape ``(K,)``, ``transitions`` ``(1 or T, K, K)`` and the
``evidence`` for each state ``(T, K)``. Messages are rescaled at each step, so none drifts. The
parallel forms are from Hassan, Särkkä and García-Fernández (2021), "Temporal parallelization of
inference in hidden Markov models".
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probjax._promotion import standard_promotion
from probjax.distributions._base.arithmetic import safe_log
from probjax.distributions._base.softmax import softmax
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._multivariate.matrices import matmul
from probjax.distributions._structured.batching import everywhere, split_like
from probjax.distributions._structured.sequences.scans import (
    at_every_step,
    backwards,
    prepend,
    scan,
)
from probjax.special import all_last, row_max, row_sum

_Binary = Callable[[Array, Array], Array]
_Arrays = tuple[Array, Array, Array]

_FEW_STATES = 16  # Up to which a step is written out, which makes it a single fused loop.


def _peak(a: Array) -> Array:
    return row_max(jax.lax.collapse(a, a.ndim - 2))[..., None, None]


def _finite(shift: Array) -> Array:
    """A maximum that can be subtracted, also if all terms are ``-inf``."""
    return jnp.where(shift == -jnp.inf, 0, shift)


def _divisor(size: Array) -> Array:
    return jax.lax.stop_gradient(size) + jnp.finfo(size.dtype).tiny


def _log_sum(terms: Array) -> Array:
    shift = _finite(row_max(terms))
    return safe_log(row_sum(jnp.exp(terms - shift[..., None]))) + shift


def _pairwise(combine: _Binary, terms: Iterable[Array]) -> Array:
    """A reduction as a balanced tree, whose operations need not wait for each other."""
    terms = list(terms)
    if (half := len(terms) // 2) == 0:
        return terms[0]
    return combine(_pairwise(combine, terms[:half]), _pairwise(combine, terms[half:]))


def _scaled_product(a: Array, b: Array) -> Array:
    if b.ndim == 2 and len(b) <= _FEW_STATES:
        total = functools.partial(_pairwise, jnp.add)
        return (total(map(jnp.multiply, a[0], b)) / _divisor(total(a[0])))[None]
    product = matmul(a, b)
    return product / _divisor(_peak(product))


def _log_product(a: Array, b: Array) -> Array:
    product = _log_sum(a[..., None, :] + b.mT[..., None, :, :])
    return product - _peak(product)


def _max_product(a: Array, b: Array) -> Array:
    if b.ndim == 2 and len(b) <= _FEW_STATES:
        largest = functools.partial(_pairwise, lambda x, y: jnp.where(x > y, x, y))
        return (largest(map(jnp.add, a[0], b)) - largest(a[0]))[None]
    product = (a[..., None] + b[..., None, :, :]).max(-2)
    return product - _peak(product)


class _Semiring(NamedTuple):
    """An arithmetic for weights. Its matrix product may rescale the result."""

    matmul: _Binary
    times: _Binary
    one: int


_PROBABILITIES = _Semiring(_scaled_product, jnp.multiply, 1)
_LOGARITHMS = _Semiring(_log_product, jnp.add, 0)
_MAXIMA = _Semiring(_max_product, jnp.add, 0)


def _pass_messages(
    ring: _Semiring, transitions: Array, evidence: Array, parallel: bool, reverse: bool = False
) -> Array:
    """The weight of each state given the evidence before it, or in ``reverse`` that after it."""
    if parallel and reverse:
        return _pass_messages(ring, backwards(transitions.mT), evidence[::-1], parallel)[::-1]
    first = jnp.full_like(evidence[:1], ring.one)
    if parallel:
        spans = jax.lax.associative_scan(ring.matmul, ring.times(evidence[..., None], transitions))
        return prepend(first, ring.matmul(first, spans))[:, 0]

    def step(row: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return ring.matmul(ring.times(row, now[0]), now[1]), row[0]

    transitions = jnp.roll(transitions.mT, 1, 0) if reverse else transitions
    return scan(step, first, (evidence, transitions), reverse)


def _is_safe(probs: Array, parallel: bool) -> Array:
    """Whether these predictions are all so large that what underflowed is nothing beside them."""
    least = jnp.finfo(probs.dtype).tiny ** (0.25 if parallel else 0.4)
    return everywhere(jax.lax.stop_gradient(probs).min(initial=1) > least)


def _with_initial(initial: Array, evidence: Array) -> Array:
    """``initial`` as more evidence of the first step, whose message can then be flat."""
    return jnp.where(jnp.arange(len(evidence))[:, None] == 0, evidence + initial, evidence)


def _relative(evidence: Array) -> tuple[Array, Array]:
    """The evidence less each step's maximum, and that maximum."""
    shift = _finite(row_max(evidence))
    return evidence - shift[..., None], shift


def _sweep(
    initial: Array, transitions: Array, evidence: Array, parallel: bool, reverse: bool = False
) -> _Arrays:
    """Each step's log-weights before and after its evidence, and the log-likelihood.

    Probabilities are the quicker. Logarithms take over if a state becomes too unlikely for them,
    since later evidence may bring it back.
    """
    scores, shifts = _relative(_with_initial(initial, evidence))
    weights, moves = jnp.exp(scores), jnp.exp(transitions)
    probs = _pass_messages(_PROBABILITIES, moves, weights, parallel, reverse)
    is_safe = _is_safe(probs, parallel)
    probs = jnp.where(is_safe, probs, 1)
    totals = row_sum(probs * weights) / row_sum(probs)

    def in_probabilities() -> tuple[Array, Array]:
        return jnp.zeros_like(scores), (safe_log(totals) + shifts).sum()

    def in_logarithms() -> tuple[Array, Array]:
        logs = _pass_messages(_LOGARITHMS, transitions, scores, parallel, reverse)
        terms = _log_sum(logs + scores) - _log_sum(logs) + shifts
        # After an impossible step the messages are NaN.
        is_impossible = ~all_last(terms != -jnp.inf) & all_last(~jnp.isnan(scores), 2)
        return logs, jnp.where(is_impossible, -jnp.inf, terms.sum())

    logs, total = jax.lax.cond(is_safe, in_probabilities, in_logarithms)
    messages = logs + jnp.log(probs)  # One term is 0. Outside the branch, the other needs no copy.
    return messages, messages + scores, total + math.log(len(initial))


def filtered(initial: Array, transitions: Array, evidence: Array, parallel: bool) -> Array:
    """``log p(state[t] | evidence[:t + 1])``, up to a constant for each step."""
    return _sweep(initial, transitions, evidence, parallel)[1]


def _future(initial: Array, transitions: Array, evidence: Array, parallel: bool) -> Array:
    """``log p(evidence[t + 1:] | state[t])``, up to a constant for each step."""
    # `initial` changes nothing, but lets both passes share their exponentials.
    return _sweep(initial, transitions, evidence, parallel, reverse=True)[0]


def smoothed(initial: Array, transitions: Array, evidence: Array, parallel: bool) -> Array:
    """``log p(state[t] | evidence)``, up to a constant for each step."""
    past = filtered(initial, transitions, evidence, parallel)
    return past + _future(initial, transitions, evidence, parallel)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def log_likelihood(initial: Array, transitions: Array, evidence: Array, parallel: bool) -> Array:
    """The log-probability of all the evidence."""
    return _sweep(initial, transitions, evidence, parallel)[2]


@log_likelihood.defjvp
@standard_promotion
def _log_likelihood_jvp(parallel: bool, primals: _Arrays, tangents: _Arrays) -> tuple[Array, Array]:
    """The slopes are the expected counts of states and of transitions (Fisher's identity)."""
    _, past, total = _sweep(*primals, parallel)
    states = softmax(past + _future(*primals, parallel))
    moves = _expected_moves(past[:-1], primals[1], states[1:])
    slopes = (jnp.where(total == -jnp.inf, 0, x) for x in (states[0], moves, states))
    changes = ((slope * dx).sum() for slope, dx in zip(slopes, tangents, strict=True))
    return total, functools.reduce(jnp.add, changes)


def _expected_moves(filtered: Array, transitions: Array, arrivals: Array) -> Array:
    """Shares out the posterior probability of arriving in each state among those before it."""

    def at_each_step(transitions: Array) -> Array:
        origins = filtered[:, None, :] + transitions.mT
        return (jnp.exp(origins - _finite(_log_sum(origins))[..., None]) * arrivals[..., None]).mT

    if len(transitions) > 1:
        return jnp.pad(at_each_step(transitions[:-1]), [(0, 1), (0, 0), (0, 0)])
    before, probs = softmax(filtered), jnp.exp(transitions)
    expected = matmul(before, probs[0])
    return jax.lax.cond(
        _is_safe(expected, parallel=False),
        lambda: probs * matmul(before.T, arrivals / expected),
        lambda: at_each_step(transitions).sum(0, keepdims=True),
    )


def walk(transitions: Array, scores: Array, parallel: bool) -> Array:
    """The path that at each step takes the state whose transition and score add up to most."""
    transitions, scores = jax.lax.stop_gradient((transitions, scores))

    def best(scores: Array) -> Array:
        return jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)

    first, scores = best(scores[0]), jnp.roll(scores, -1, 0)
    transitions = split_like(transitions, first)
    if parallel:
        moves = best(at_every_step(transitions, len(scores)) + scores[:, None, :])
        moves = prepend(jnp.full_like(moves[0], first), moves)
        return jax.lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, -1), moves)[:, 0]
    return scan(lambda i, now: (best(now[0][i] + now[1]), i), first, (transitions, scores))


def backtrack(transitions: Array, scores: Array, parallel: bool) -> Array:
    """``walk`` from the last step to the first. With no possible path, the lowest int32."""
    path = walk(backwards(transitions.mT), scores[::-1], parallel)[::-1]
    return nan_unless_valid(path, jnp.isfinite(row_max(scores[-1])))


def viterbi(initial: Array, transitions: Array, evidence: Array, parallel: bool) -> Array:
    """The most likely path."""
    transitions, scores = jax.lax.stop_gradient(
        (transitions, _relative(_with_initial(initial, evidence))[0])
    )
    best = _pass_messages(_MAXIMA, transitions, scores, parallel)
    return backtrack(transitions, best + scores, parallel)


def posterior_sample(
    initial: Array, transitions: Array, evidence: Array, gumbel_noise: Array, parallel: bool
) -> Array:
    """A path from the posterior, by forward filtering and backward sampling."""
    scores = filtered(initial, transitions, evidence, parallel) + gumbel_noise
    return backtrack(transitions, scores, parallel)


def next_state(initial: Array, transitions: Array, evidence: Array, parallel: bool) -> Array:
    """The logits of the state one step after the last."""
    last = filtered(initial, transitions, evidence, parallel)[-1:]
    return _log_product(last, transitions[-1])[0]
