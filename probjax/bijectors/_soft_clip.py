import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax.bijectors._interval import OntoInterval
from probjax.constraints import Constraint, positive
from probjax.special import log1mexp, quotient

_FAR = 1e3  # Stands for the distance to an infinite bound: its exp(-_FAR) is 0 in any precision.


class SoftClip(OntoInterval):
    """Soft clipping: a smooth, increasing map onto ``(low, high)`` that is ``x`` well inside.

    With ``s = softness``, it is ``low + s softplus((x - low) / s) - s softplus((x - high) / s)``,
    which nears ``clip(x, low, high)`` as ``s`` nears 0. Either bound may be infinite.

    >>> SoftClip(0.0, 10.0, 0.1)([5.0, 1e3]).round(4).tolist()
    [5.0, 10.0]
    """

    low: Any = -math.inf
    high: Any = math.inf
    softness: Any = 1.0

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return super().arg_constraints | {"softness": positive}

    def _gap(self, start: Array, end: Array, bounded: Array) -> Array:
        """``end - start`` in units of ``softness``."""
        return jnp.where(bounded, quotient(jnp.where(bounded, end - start, 0), self.softness), _FAR)

    def _gaps(self, x: Array) -> tuple[Array, Array, Array]:
        """How far ``x`` is above ``low`` and below ``high``, and ``log(1 - exp(-width))``."""
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        log_share = log1mexp(-self._gap(self.low, self.high, has_low & has_high))
        return self._gap(self.low, x, has_low), self._gap(x, self.high, has_high), log_share

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        # The result is `softness * softplus(t)` inside the nearer bound, in which nothing cancels.
        above, below, log_share = self._gaps(x)
        from_low = above < below
        near, far = jnp.where(from_low, above, below), jnp.where(from_low, below, above)
        pull = jax.nn.log_sigmoid(far) + log_share
        t = near + pull
        start = jnp.where(t > 0, x, jnp.where(from_low, self.low, self.high))
        step = jnp.where(t > 0, pull + jax.nn.softplus(-t), jax.nn.softplus(t))
        y = start + self.softness * jnp.where(from_low, step, -step)
        return y, jax.nn.log_sigmoid(near) + pull

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        above, below, log_share = self._gaps(y)
        left, right = log1mexp(-above), log1mexp(-below)
        return y + self.softness * (left - right), log_share - left - right
