"""Random draws inside a function, such as dropout masks, taken as noise to average over."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._jaxpr import is_known_sampler, walk
from probjax.moments._nodes import Node, is_node, leaf
from probjax.moments._random import Ledger, source, widened

# What every sampler comes down to. ProbJAX's own hash the words of the key themselves.
RAW_DRAWS = frozenset(
    ["random_bits", "random_gamma", "random_unwrap", "rng_bit_generator", "rng_uniform"]
)


def has_draws(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in RAW_DRAWS for eqn in walk(jaxpr))


def averaged(
    eqn: Any, args: Sequence[Any], ledger: Ledger, call: Callable[..., list[Node]]
) -> Node | None:
    """The noise that a call of a known sampler stands for. ``call(f, *args)`` interprets ``f``."""
    if not is_known_sampler(eqn):
        return None
    name = eqn.params["name"]
    aval, parameters = eqn.outvars[0].aval, args[1:]
    is_mapped = np.ndim(args[0]) > 0  # Then parameters may be aligned otherwise.
    if any(is_node(x) or (is_mapped and 0 < np.ndim(x) < aval.ndim) for x in parameters):
        return None
    if name == "_bernoulli":
        p = jnp.broadcast_to(jnp.clip(widened(parameters[0]), 0, 1), aval.shape)
        return leaf(source(ledger, p, p * (1 - p)), bool)
    zeros = widened(jnp.zeros(aval.shape, aval.dtype))
    z = leaf(source(ledger, zeros, zeros + 1))
    return z if name == "_normal" else call(_uniform, z, *map(widened, parameters))[0]


def _uniform(z: Array, low: Array, high: Array) -> Array:
    eps = jnp.finfo(z.dtype).eps
    return low + (high - low) * (eps + (1 - 2 * eps) * (1 + jax.lax.erf(z / 2**0.5)) / 2)
