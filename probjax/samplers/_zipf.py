"""Zipf draws, by rejection from a rounded Pareto (Devroye 1986, section X.6.1)."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._checks import Shape
from probjax._jaxpr import opaque
from probjax.samplers._noise import Noise, as_seed
from probjax.samplers._rejection import first_accepted, rejected


@jax.jit(static_argnums=2)
def zipf(key: Array, power: Array, shape: Shape) -> Array:
    """Counts from 1 on, as floats, since they may be too large for int32. They stop at 1e30."""
    return first_accepted(_propose, as_seed(key, "zipf"), shape, lax.stop_gradient(power) - 1)


def _propose(noise: Noise, index: Array) -> Array:
    v, u = noise.pair(index.dtype)
    k = jnp.floor(opaque(jnp.exp(jnp.minimum(-jnp.log(u) / index, math.log(1e30)))))
    # The Pareto's mass from k to k + 1, over k^-power. It is least at 1.
    excess = -k * jnp.expm1(-index * jnp.log1p(1 / k))
    refused = (k > 1) & (jnp.abs(v) * excess > -jnp.expm1(-index * math.log(2)))
    return jnp.where(refused, rejected(k.dtype), k)
