"""Runs an algorithm that is written for one member of a batch on all of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def over_batch(f: Callable[..., Any], args: tuple[Any, ...], ranks: tuple[Any, ...]) -> Any:
    """``jnp.vectorize`` for trees: ``f`` sees the last ``ranks`` axes of each array in ``args``.

    Work on arrays that lack a batch axis is done once for that axis.
    """
    arrays, structure = jax.tree.flatten(args)
    own = jax.tree.leaves(jax.tree.map(lambda _, rank: rank, args, ranks))
    batch = jnp.broadcast_shapes(*(x.shape[: x.ndim - n] for x, n in zip(arrays, own, strict=True)))
    arrays = [
        jax.lax.broadcast_to_rank(x, len(batch) + n) for x, n in zip(arrays, own, strict=True)
    ]

    def mapped(*arrays: Array) -> Any:
        return f(*jax.tree.unflatten(structure, arrays))

    for axis in reversed(range(len(batch))):
        axes = [0 if x.shape[axis] == batch[axis] else None for x in arrays]
        arrays = [x if a == 0 else x.squeeze(axis) for x, a in zip(arrays, axes, strict=True)]
        mapped = jax.vmap(mapped, tuple(axes))
    return mapped(*arrays)


def split_like(table: Array, index: Array) -> Array:
    """On an Explicit mesh, a table that ``vmap`` shares must be split as its integer index is."""
    is_explicit = jax.typeof(index).sharding.mesh.explicit_axes
    return table + (0 * index).astype(table.dtype) if is_explicit else table


@jax.custom_batching.custom_vmap
def everywhere(ok: Array) -> Array:
    """Whether ``ok`` holds throughout, in all members under ``vmap`` too.

    A branch or a loop on it stays one, where ``vmap`` would run both sides and select.
    """
    return ok.all()


@everywhere.def_vmap
def _everywhere_mapped(size: int, is_mapped: list[bool], ok: Array) -> tuple[Array, bool]:
    return everywhere(ok), False
