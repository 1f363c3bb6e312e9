"""Recursions over the steps of one sequence, in order or as a parallel prefix scan.

Arrays have time as their first axis, with size 1 if they are the same at every step. Entry ``t`` of
a transition leads from step ``t`` to step ``t + 1``, so the last has no effect.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def scan(
    step: Callable[[Array, Any], tuple[Array, Any]],
    carry: Array,
    inputs: Any,
    reverse: bool = False,
) -> Any:
    """The outputs of ``lax.scan``, which does not copy the inputs that are constant."""
    length = max(map(len, jax.tree.leaves(inputs)))
    varying = jax.tree.map(lambda x: x if len(x) == length else None, inputs)

    def body(carry: Array, now: Any) -> tuple[Array, Any]:
        return step(carry, jax.tree.map(lambda x, y: x[0] if y is None else y, inputs, now))

    return jax.lax.scan(body, varying_like(carry, inputs), varying, reverse=reverse)[1]


def varying_like(carry: Array, inputs: Any) -> Array:
    """Inside ``shard_map``, a loop's state has to vary from the start as its inputs do."""
    return sum((jnp.zeros_like(x, carry.dtype, ()) for x in jax.tree.leaves(inputs)), carry)


def at_every_step(x: Array, num_steps: int) -> Array:
    return jnp.broadcast_to(x, (num_steps, *x.shape[1:]))


def prepend(first: Array, transitions: Array) -> Array:
    """What leads into each step, from what leads out of it."""
    return jnp.concatenate([first[None], transitions[:-1]])


def backwards(transitions: Array) -> Array:
    """The transitions of the sequence in reverse."""
    return jnp.roll(transitions[::-1], -1, 0)


def linear_recurrence(
    act: Callable[[Array, Array], Array],
    first: Array,
    matrices: Array,
    offsets: Array,
    parallel: bool,
) -> Array:
    """The sequence with ``x[0] = first`` and ``x[t + 1] = act(matrices[t], x[t]) + offsets[t]``."""
    if not parallel:
        return scan(lambda x, now: (act(now[0], x) + now[1], x), first, (matrices, offsets))

    def compose(early: tuple[Array, Array], late: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.matmul(late[0], early[0], precision="highest"), act(late[0], early[1]) + late[1]

    matrices = prepend(jnp.zeros_like(matrices[0]), at_every_step(matrices, len(offsets)))
    return jax.lax.associative_scan(compose, (matrices, prepend(first, offsets)))[1]
