"""Keeps draws in the support when they are rounded to their type."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax.constraints import Constraint, _Independent, _Interval, _Simplex, real
from probjax.distributions._atoms import IntervalWithAtoms


def to_support(x: Array, support: Constraint, dtype: np.dtype) -> Array:
    """Draws as ``dtype``, moved off a bound that they have rounded to: it may be a pole or a zero.

    A count too large for ``dtype`` becomes its lowest value, which is no count.
    """
    if jnp.issubdtype(dtype, jnp.integer):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x.astype(dtype)
        return jnp.where(x < float(jnp.iinfo(dtype).max), x.astype(dtype), jnp.iinfo(dtype).min)
    x = x.astype(dtype)
    while isinstance(support, _Independent):
        support = support.base
    if isinstance(support, _Simplex):
        return jnp.maximum(x, jnp.finfo(dtype).tiny)
    if support is real or support.is_discrete or not isinstance(support, _Interval):
        return x
    if isinstance(support, IntervalWithAtoms):
        return x
    low, high = (jax.lax.stop_gradient(jnp.asarray(b, dtype)) for b in (support.low, support.high))
    tiny = jnp.finfo(dtype).tiny  # What lies between it and 0 counts as 0.
    first = jnp.where(low == 0, tiny, jnp.nextafter(low, high))
    last = jnp.where(high == 0, -tiny, jnp.nextafter(high, low))
    return jnp.where(x < first, first, jnp.where(x > last, last, x))
