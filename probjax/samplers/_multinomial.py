"""Multinomial draws, as one binomial draw for each class from the trials that are left."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from probjax._checks import Shape, widen
from probjax.samplers._arguments import ShapeLike, as_classes, result_shape
from probjax.samplers._counts import as_count, draw_binomial
from probjax.samplers._noise import as_seed, subseed
from probjax.samplers._rejection import INVALID_COUNT


def multinomial(
    key: Array, total_count: ArrayLike, probs: ArrayLike, shape: ShapeLike | None = None
) -> Array:
    """Int32 counts along the last axis, which ``shape`` leaves out, that sum to ``total_count``.

    ``probs`` is divided by its sum.

    >>> int(multinomial(jax.random.key(0), 1_000_000_001, jnp.array([0.2, 0.3, 0.5])).sum())
    1000000001
    """
    n, p = as_count(total_count, "multinomial"), as_classes(probs, "probs", "multinomial")
    shape = result_shape(shape, "multinomial", total_count=n.shape, probs=p.shape[:-1])
    return _multinomial(as_seed(key, "multinomial"), n, p, shape)


@functools.partial(jax.jit, static_argnums=3)
def _multinomial(seed: Array, n: Array, p: Array, shape: Shape) -> Array:
    p = jnp.moveaxis(widen(lax.stop_gradient(p)), -1, 0)
    onwards = lax.cumsum(p, reverse=True)
    valid = (n >= 0) & (p >= 0).all(0) & (onwards[0] > 0) & (onwards[0] < jnp.inf)

    def take(left: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        number, own, later = inputs
        total = jnp.where(own + later > 0, own + later, 1)
        count = draw_binomial(subseed(seed, number), left, own / total, later / total, shape)
        return left - count, count

    # A draw has the type, sharding included, that the loop's state must have from the start.
    start = n + jnp.zeros_like(draw_binomial(seed, n, p[0], p[0], shape))
    last, counts = lax.scan(take, start, (jnp.arange(p.shape[0] - 1), p[:-1], onwards[1:]))
    counts = jnp.moveaxis(jnp.concatenate([counts, last[None]]), 0, -1)
    return jnp.where(valid[..., None], counts, INVALID_COUNT)
