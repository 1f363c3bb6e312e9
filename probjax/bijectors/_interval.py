import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.bijectors._bijector import Bijector
from probjax.bijectors._floats import bounded_exp, strictly_between
from probjax.constraints import Constraint, IntervalSet, extended_real
from probjax.special import forward_mode, log_quotient, quotient


@forward_mode
def _share_of_width(half: Array, logits: Array) -> Array:
    """Never forms the whole width, which may overflow, in its value or in its slope."""
    half_share = half * special.logits_to_probs(logits)
    return half_share + half_share


class OntoInterval(Bijector):
    """An increasing map onto ``(low, high)``."""

    low: Any
    high: Any
    sign = 1

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"low": extended_real, "high": extended_real}

    def _further_constraints(self) -> dict[str, Constraint]:
        return {"high": IntervalSet(self.low, math.inf, open_low=True, text="greater than low")}

    @property
    def codomain(self) -> Constraint:
        return IntervalSet(self.low, self.high, open_low=True, open_high=True)

    def _into_codomain(self, y: Array) -> Array:
        return strictly_between(y, self.low, self.high)


class Interval(OntoInterval):
    """An increasing map onto ``(low, high)``, which no finite input leaves.

    Entry by entry, it is a scaled sigmoid between finite bounds, ``low + exp(x)`` or
    ``high - exp(-x)`` if one is infinite, and the identity if both are.

    >>> Interval(2.0, [4.0, math.inf])(0.0).tolist()
    [3.0, 3.0]
    """

    def _bounds(self) -> tuple[Array, Array, Array, Array, Array]:
        """Which bounds are finite, their values or 0, and half the width or 1."""
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0)
        return has_low, has_high, low, high, jnp.where(has_low & has_high, high / 2 - low / 2, 1)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        has_low, has_high, low, high, half = self._bounds()
        both = has_low & has_high
        from_low = jnp.where(both, x < 0, has_low)  # The nearer bound keeps more digits.
        z = jnp.where(from_low, x, -x)
        gap = jnp.where(both, _share_of_width(*jnp.broadcast_arrays(half, z)), bounded_exp(z))
        y = jnp.where(from_low, low + gap, high - gap)
        log_det = jnp.where(both, jnp.log(half) + math.log(2) + z - 2 * jax.nn.softplus(z), z)
        bounded = has_low | has_high
        return jnp.where(bounded & (z != jnp.inf), y, x), jnp.where(bounded, log_det, 0)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        has_low, has_high, low, high, half = self._bounds()
        both = has_low & has_high
        scale = jnp.where(both & (half > 1), 0.5, 1)  # A whole gap could overflow.
        above = jnp.where(has_low, scale * y - scale * low, 1)
        below = jnp.where(has_high, scale * high - scale * y, 1)
        log_width = jnp.where(both, jnp.log(half) + jnp.log(2 * scale**2), 0)
        offset = jnp.where(both, y - (low / 2 + high / 2), 0)
        central = both & (jnp.abs(offset) < half / 2)  # Where the ratio is near 1.
        near = 2 * jnp.arctanh(quotient(*jnp.broadcast_arrays(jnp.where(central, offset, 0), half)))
        x = jnp.where(central, near, log_quotient(above, below))
        return jnp.where(has_low | has_high, x, y), log_width - jnp.log(above) - jnp.log(below)
