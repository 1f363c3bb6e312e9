"""Rejection sampling that redraws only the rejects.

An element's draw is its first accepted proposal, and a proposal depends on nothing but the seed,
the element's index and parameters, and the round. So the order of the work is free, and the two
schedules here give the same draws.

A proposal reports its own rejection, by being `rejected`. A separate flag would not do: XLA may
compute it in another fusion, round differently, and contradict the value. For the same reason,
verdicts are read only from arrays that a loop or a scatter has put in memory.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from probjax._checks import Shape
from probjax.samplers._noise import Noise, flat_index

Proposal: TypeAlias = Callable[..., Array]
_Lanes: TypeAlias = tuple[Array, Array, Array]  # Each lane's element and round, and all values.

INVALID_COUNT = jnp.iinfo(jnp.int32).min
# Every proposal here succeeds with probability above 0.65, so 64 fail with less than 1e-29.
_MAX_ROUNDS = 64
# Enough lanes to outweigh the fixed cost of a step, and few enough to stay in cache.
_MIN_LANES, _MAX_LANES = 256, 32768


def rejected(dtype: DTypeLike) -> Array:
    """What a proposal returns in order to be redrawn."""
    return jnp.asarray(jnp.inf if jnp.issubdtype(dtype, jnp.floating) else -1, dtype)


def first_accepted(propose: Proposal, seed: Array, shape: Shape, *parameters: Array) -> Array:
    """For each element, the first value of ``propose(noise, *parameters)`` that is not `rejected`.

    ``propose`` is elementwise. Its NaN or `INVALID_COUNT` for invalid parameters is accepted.
    """
    propose, size = jax.jit(functools.partial(_per_element, propose)), math.prod(shape)
    parameters = tuple(jnp.expand_dims(p, range(len(shape) - p.ndim)) for p in parameters)
    # Never computed: it lends the loops its dtype, its shape and its place on a mesh.
    like = propose(Noise(seed, flat_index(shape), jnp.uint32(0)), *parameters)
    in_rounds = functools.partial(_in_rounds, propose, seed, like, parameters)
    in_lanes = functools.partial(_in_lanes, propose, seed, like, parameters)
    if on_explicit_mesh(like) or not (isinstance(size, int) and 4 * _MIN_LANES <= size < 2**31):
        return in_rounds()
    # Lanes trade arithmetic for many short steps and scatters, which suits a CPU.
    return lax.platform_dependent(cpu=in_lanes, default=in_rounds)


def on_explicit_mesh(x: Array) -> bool:
    """Whether ``x``, or a `vmap` around it, may be split over axes that forbid plain indexing."""
    return jax.sharding.AxisType.Explicit in jax.typeof(x).sharding.mesh.axis_types


def _per_element(propose: Proposal, noise: Noise, *parameters: Array) -> Array:
    """Hides from XLA that a parameter is shared or constant.

    It would otherwise fold and hoist the arithmetic on it, into dozens of small kernels that are
    slow to compile and that round differently under `jit` or `vmap`.
    """
    never = noise.round > (noise.element | _MAX_ROUNDS)
    return propose(noise, *(jnp.where(never, jnp.zeros((), p.dtype), p) for p in parameters))


def _is_rejected(values: Array) -> Array:
    return values == rejected(values.dtype)


def _in_rounds(propose: Proposal, seed: Array, like: Array, parameters: tuple[Array, ...]) -> Array:
    """Proposes for every element until the last is accepted."""

    def unfinished(state: tuple[Array, Array]) -> Array:
        return (state[0] < _MAX_ROUNDS) & _is_rejected(state[1]).any()

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, values = state
        proposals = propose(Noise(seed, flat_index(like.shape), turn), *parameters)
        return turn + 1, jnp.where(_is_rejected(values), proposals, values)

    start = jnp.zeros_like(like.sum(), jnp.uint32), jnp.full_like(like, rejected(like.dtype))
    return lax.while_loop(unfinished, step, start)[1]


def _in_lanes(propose: Proposal, seed: Array, like: Array, parameters: tuple[Array, ...]) -> Array:
    """Lane ``i`` makes one proposal a step, for elements ``i``, ``i + lanes`` and so on.

    It moves on when one is accepted, so a reject costs one more proposal and holds up no other
    lane. That compacts the rejects with no prefix sum, no sort and no buffer that could overflow.
    """
    size = like.size
    lanes = min(max(size // 512 * 16, _MIN_LANES), _MAX_LANES)  # 32 elements each, if possible.

    def step(_: Array, state: _Lanes) -> _Lanes:
        element, turn, values = state
        own = (_gather(p, like.shape, element) for p in parameters)
        values = values.at[element].set(propose(Noise(seed, element, turn), *own), mode="drop")
        again = _is_rejected(values.at[element].get(mode="clip")) & (turn + 1 < _MAX_ROUNDS)
        following = jnp.minimum(element + lanes, size)  # A lane that is done writes out of bounds.
        return jnp.where(again, element, following), jnp.where(again, turn + 1, 0), values

    # Under `vmap` each test of the condition copies all values, so it is made about ten times.
    steps = functools.partial(lax.fori_loop, 0, max(size // lanes // 8, 2), step)
    zeros = jnp.zeros_like(like, jnp.uint32, lanes)
    start = zeros + lax.iota(jnp.uint32, lanes), zeros, jnp.zeros_like(like, shape=size)
    return lax.while_loop(lambda state: state[0].min() < size, steps, start)[2].reshape(like.shape)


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
