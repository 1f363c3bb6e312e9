"""Where a bijector takes a set."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from probjax.constraints import Constraint, _Independent, _Interval, independent, real

if TYPE_CHECKING:
    from probjax.bijectors._bijector import Bijector


def entrywise(constraint: Constraint) -> Constraint:
    """``constraint`` without the axes that ``independent`` added."""
    return entrywise(constraint.base) if isinstance(constraint, _Independent) else constraint


def image(step: "Bijector", inputs: Constraint) -> Constraint:
    """The image of ``inputs``: exact for an interval under a monotone map, else the codomain."""
    interval = entrywise(inputs)
    whole = independent(step.codomain, max(inputs.event_dim - step.event_dim, 0))
    if step.event_dim or not isinstance(interval, _Interval):
        return whole
    if interval is real and step.domain is real:
        return whole
    try:
        sign = step.sign
    except NotImplementedError:
        return whole
    dtype = jnp.result_type(interval.low, interval.high, *jax.tree.leaves(step), float)
    low, high = (jnp.asarray(bound, dtype) for bound in (interval.low, interval.high))
    if isinstance(domain := step.domain, _Interval) and domain is not real:
        low = jnp.where(low < domain.low, domain.low, low)
        high = jnp.where(high > domain.high, domain.high, high)
    a, b = _limit(step, low), _limit(step, high)
    is_open = [interval.open_low, interval.open_high]
    # With a sign that is an array, which end is which is not known while tracing.
    open_low, open_high = is_open[::sign] if isinstance(sign, int) else [all(is_open)] * 2
    ends = jnp.where(sign > 0, a, b), jnp.where(sign > 0, b, a)
    return independent(_Interval(*ends, open_low, open_high), inputs.event_dim)


def _limit(step: "Bijector", x: Array) -> Array:
    """``step(x)``, constant where either is infinite, which would make gradients NaN."""
    y = jax.lax.stop_gradient(step(x))
    smooth = jnp.isfinite(x) & jnp.isfinite(y)
    stand_in = jax.lax.stop_gradient(step.domain.feasible_like(x))
    return jnp.where(smooth, step(jnp.where(smooth, x, stand_in)), y)
