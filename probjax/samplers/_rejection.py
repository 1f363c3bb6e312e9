"""Rejection sampling that redraws only the rejects.

An element's draw is its first accepted proposal, and a proposal depends on nothing but the seed,
the element's index and parameters, and the round. So the order of the work is free, and the two
schedules here give the same draws.

A proposal reports its own rejection, by being `rejected`. A separate flag would not do: XLA may
compute it in another fusion, round differently, and contradict the value. For the same reason,
verdicts are read only from arrays that a loop or a scatter has put in memory.

A proposal should compile to one kernel, since each further one would hash the noise anew. On a CPU,
XLA ends a kernel at a quotient, root or logarithm that is used twice, unless it is made `opaque`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from probjax._checks import Shape
from probjax.samplers._noise import Noise, flat_index

Proposal: TypeAlias = Callable[..., Array]
_Arrays = TypeVar("_Arrays")

INVALID_COUNT = jnp.iinfo(jnp.int32).min
# Every proposal here succeeds with probability above 0.5, so 64 fail with less than 1e-19.
_MAX_ROUNDS = 64
_MANY_DRAWS = 1024  # Fewer do not repay the fixed costs of the schedule for a CPU.
_LONG_AXIS = 512  # On a CPU, XLA vectorises only the last axis, and leaves a remainder in each row.
_WORD = 32
# Enough lanes to outweigh the fixed cost of a step, and so few that they finish close together.
_MIN_LANES, _MAX_LANES, _WORDS_PER_LANE = 32, 4096, 8


def rejected(dtype: DTypeLike) -> Array:
    """What a proposal returns in order to be redrawn."""
    return jnp.asarray(jnp.inf if jnp.issubdtype(dtype, jnp.floating) else -1, dtype)


def first_accepted(propose: Proposal, seed: Array, shape: Shape, *parameters: Array) -> Array:
    """For each element, the first value of ``propose(noise, *parameters)`` that is not `rejected`.

    ``propose`` is elementwise. Its NaN or `INVALID_COUNT` for invalid parameters is accepted.
    """
    # Lanes trade arithmetic for many short steps and scatters, which suits a CPU.
    return _Draws.of(propose, seed, shape, parameters).run(_in_lanes, _in_rounds)


def first_proposal(propose: Proposal, seed: Array, shape: Shape, *parameters: Array) -> Array:
    """`first_accepted`, for a method that rejects nothing."""
    return _Draws.of(propose, seed, shape, parameters).run(_one_vectorised_round, _one_round)


def on_explicit_mesh(x: Array) -> bool:
    """Whether ``x``, or a `vmap` around it, may be split over axes that forbid plain indexing."""
    return jax.sharding.AxisType.Explicit in jax.typeof(x).sharding.mesh.axis_types


def if_any(condition: Array, run: Callable[[], _Arrays], skip: Callable[[], _Arrays]) -> _Arrays:
    """``run()`` if ``condition`` holds anywhere, and else ``skip()``."""
    # On a CPU, XLA vectorises a reduction of floats but not of booleans.
    needed = condition.astype(jnp.float32).max(initial=0) > 0
    if on_explicit_mesh(condition):  # There JAX cannot `vmap` a `cond` that reads a constant.
        return jax.tree.map(functools.partial(jnp.where, needed), run(), skip())
    return lax.cond(needed, run, skip)


class _Draws(NamedTuple):
    """An array of draws to make. ``like`` lends loops its dtype, shape and place on a mesh."""

    propose: Proposal
    seed: Array
    like: Array
    parameters: tuple[Array, ...]

    @classmethod
    def of(
        cls, propose: Proposal, seed: Array, shape: Shape, parameters: tuple[Array, ...]
    ) -> "_Draws":
        propose = jax.jit(functools.partial(_per_element, propose))
        parameters = tuple(jnp.expand_dims(p, range(len(shape) - p.ndim)) for p in parameters)
        like = propose(Noise(seed, flat_index(shape), jnp.uint32(0)), *parameters)  # Never run.
        return cls(propose, seed, like, parameters)

    def run(
        self, many_on_cpu: Callable[["_Draws"], Array], otherwise: Callable[["_Draws"], Array]
    ) -> Array:
        size = self.like.size
        if on_explicit_mesh(self.like) or not (
            isinstance(size, int) and _MANY_DRAWS <= size < 2**31
        ):
            return otherwise(self)
        return lax.platform_dependent(
            cpu=lambda: many_on_cpu(self), default=lambda: otherwise(self)
        )

    def proposals(self, turn: Array) -> Array:
        index = flat_index(self.like.shape, zero=turn > _MAX_ROUNDS)
        return self.propose(Noise(self.seed, index, turn), *self.parameters)


def _per_element(propose: Proposal, noise: Noise, *parameters: Array) -> Array:
    """Hides from XLA that a parameter is shared, and from every compiler that it is constant.

    XLA would otherwise fold and hoist the arithmetic on it, into dozens of small kernels that are
    slow to compile and that round differently under `jit` or `vmap`. LLVM does see that no odd
    number is 0, and so does that arithmetic once, ahead of the kernel's loop.
    """
    # The zeros give the noise the parameters' place on an Explicit mesh.
    element = sum((jnp.zeros_like(p, jnp.uint32) for p in parameters), noise.element)
    never = (noise.round > _MAX_ROUNDS) | ((element | 1) == 0)
    hidden = (jnp.where(never, jnp.zeros((), p.dtype), p) for p in parameters)
    return propose(noise._replace(element=element), *hidden)


def _is_rejected(values: Array) -> Array:
    return values == rejected(values.dtype)


def _one_round(draws: _Draws) -> Array:
    """The first proposals, put in memory by a loop whose length XLA cannot know."""
    start, end = jnp.uint32(0), lax.optimization_barrier(jnp.uint32(1))
    return lax.fori_loop(start, end, lambda t, _: draws.proposals(t), jnp.zeros_like(draws.like))


def _one_vectorised_round(draws: _Draws) -> Array:
    shape = draws.like.shape
    if shape[-1] >= _LONG_AXIS:
        return _one_round(draws)
    flat = tuple(
        (p if p.size == 1 else jnp.broadcast_to(p, shape)).ravel() for p in draws.parameters
    )
    return _one_round(draws._replace(like=draws.like.ravel(), parameters=flat)).reshape(shape)


def _in_rounds(draws: _Draws) -> Array:
    """Proposes for every element until the last is accepted."""

    def unfinished(state: tuple[Array, Array]) -> Array:
        return (state[0] < _MAX_ROUNDS) & _is_rejected(state[1]).any()

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, values = state
        return turn + 1, jnp.where(_is_rejected(values), draws.proposals(turn), values)

    like = draws.like
    start = jnp.zeros_like(like.sum(), jnp.uint32), jnp.full_like(like, rejected(like.dtype))
    return lax.while_loop(unfinished, step, start)[1]


class _Lanes(NamedTuple):
    """Each lane's word, the bits of it that are still rejected, and the round of the lowest."""

    word: Array
    bits: Array
    turn: Array
    values: Array


def _in_lanes(draws: _Draws) -> Array:
    """Proposes once for every element, and then redraws the rejects in parallel lanes.

    The rejects are marked by bits, and lane ``i`` works through words ``i``, ``i + lanes`` and so
    on, with one proposal a step. It moves on when one is accepted, so a reject holds up no other
    lane. That compacts the rejects with no prefix sum, no sort and no buffer that could overflow.
    """
    shape, size = draws.like.shape, draws.like.size
    first = _one_vectorised_round(draws).ravel()
    marks = _pack(_is_rejected(first))
    words = marks.size
    lanes = min(max(-(-words // (16 * _WORDS_PER_LANE)) * 16, _MIN_LANES), _MAX_LANES)

    def step(state: _Lanes) -> _Lanes:
        word, bits, turn, values = state
        # An idle lane writes out of bounds.
        element = jnp.where(
            bits == 0, size, lax.population_count(~bits & (bits - 1)) * words + word
        )
        own = (_gather(p, shape, element) for p in draws.parameters)
        proposals = draws.propose(Noise(draws.seed, element, turn), *own)
        values = values.at[element].set(proposals, mode="drop")
        again = _is_rejected(values.at[element].get(mode="fill", fill_value=0))
        again &= turn + 1 < _MAX_ROUNDS
        bits = jnp.where(again, bits, bits & (bits - 1))
        word = jnp.where(bits == 0, word + lanes, word)
        bits = jnp.where(bits == 0, marks.at[word].get(mode="fill", fill_value=0), bits)
        return _Lanes(word, bits, jnp.where(again, turn + 1, 1), values)

    def steps(state: _Lanes) -> _Lanes:
        # Under `vmap` each test of the condition copies all values, so it is not made every step.
        return lax.fori_loop(0, max(words // lanes // 2, 1), lambda _, state: step(state), state)

    zeros = jnp.zeros_like(marks, shape=lanes)
    start = _Lanes(zeros + lax.iota(jnp.uint32, lanes), marks[:lanes], zeros + 1, first)
    return lax.while_loop(lambda state: state.word.min() < words, steps, start).values.reshape(
        shape
    )


def _pack(flags: Array) -> Array:
    """Words in which bit ``j`` of word ``i`` is ``flags[j * words + i]``."""
    rows = jnp.pad(flags, (0, -flags.size % _WORD)).reshape(_WORD, -1).astype(jnp.uint32)
    return (rows << lax.iota(jnp.uint32, _WORD)[:, None]).sum(0, jnp.uint32)


def _gather(parameter: Array, shape: Shape, element: Array) -> Array:
    """``broadcast_to(parameter, shape).ravel()[element]``, without the broadcast."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.shape != shape:
        position = jnp.zeros_like(element)
        for axis, length in enumerate(parameter.shape):
            if length > 1:
                position = position * length + element // math.prod(shape[axis + 1 :]) % length
        element = position
    return parameter.ravel().at[element].get(mode="clip")
