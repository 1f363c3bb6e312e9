"""Random draws inside a function, such as dropout masks, taken as noise to average over."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._jaxpr import internals, walk
from probjax.moments._core.nodes import Node, is_node, leaf
from probjax.moments._core.random import Context, source, widened


def has_draws(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in internals.RAW_DRAWS for eqn in walk(jaxpr))


def averaged(
    eqn: Any, args: Sequence[Any], context: Context, call: Callable[..., list[Node]]
) -> Node | None:
    """The noise that a call of a known sampler stands for. ``call(f, *args)`` interprets ``f``."""
    if not (sampler := internals.sampler_name(eqn)):
        return None
    aval, parameters = eqn.outvars[0].aval, args[1:]
    is_mapped = np.ndim(args[0]) > 0  # Then parameters may be aligned otherwise.
    if any(is_node(x) or (is_mapped and 0 < np.ndim(x) < aval.ndim) for x in parameters):
        return None
    if sampler == "bernoulli":
        p = jnp.broadcast_to(jnp.clip(widened(parameters[0]), 0, 1), aval.shape)
        return leaf(source(context, p, p * (1 - p)), bool)
    zeros = widened(jnp.zeros(aval.shape, aval.dtype))
    z = leaf(source(context, zeros, zeros + 1))
    return z if sampler == "normal" else call(_uniform, z, *map(widened, parameters))[0]


def _uniform(z: Array, low: Array, high: Array) -> Array:
    eps = jnp.finfo(z.dtype).eps
    return low + (high - low) * (eps + (1 - 2 * eps) * (1 + jax.lax.erf(z / 2**0.5)) / 2)
