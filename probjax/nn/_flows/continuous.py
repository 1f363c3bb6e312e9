"""The layers of a continuous flow, and the differentiable adaptive solver that they need."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._pytree import static
from probjax.nn._flows.layers import Layers, Network

_State: TypeAlias = tuple[Array, Array, Array]  # Values, times and step sizes.

# Dormand and Prince (1980). The last stage is at the result, which is of order 5.
_STAGES = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0],
        [1 / 5, 0, 0, 0, 0, 0, 0],
        [3 / 40, 9 / 40, 0, 0, 0, 0, 0],
        [44 / 45, -56 / 15, 32 / 9, 0, 0, 0, 0],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0, 0],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0, 0],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
    ]
)
_ORDER_4 = np.array([5179 / 57600, 0, 7571 / 16695, 393 / 640, -92097 / 339200, 187 / 2100, 1 / 40])


class ContinuousLayers(Layers):
    """Follows ``dx/dt = network(x, t)`` from time 0 to 1.

    The log-determinant is the integral of the trace of the network's Jacobian, which is exact.
    """

    tolerance: float = static()
    max_steps: int = static()

    def _layer(self, network: Network, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        def rates(z: Array, t: Array) -> Array:
            def velocity(x: Array) -> Array:
                return network(jnp.concatenate([x, 1 - t if inverse else t], -1), self.condition)

            def own_slope(unit: Array) -> Array:
                return (push(jnp.broadcast_to(unit, x.shape)) * unit).sum(-1, keepdims=True)

            v, push = jax.linearize(velocity, z[..., :-1])
            trace = jax.vmap(own_slope)(jnp.eye(self.features, dtype=z.dtype)).sum(0)
            return jnp.concatenate([v, trace], -1) * (-1 if inverse else 1)

        start = jnp.concatenate([x, jnp.zeros_like(x[..., :1])], -1)
        z = _solve(rates, start, self.tolerance, self.max_steps)
        return z[..., :-1], z[..., -1]


def _solve(
    rates: Callable[[Array, Array], Array], start: Array, tolerance: float, max_steps: int
) -> Array:
    """``z(1)`` for ``dz/dt = rates(z, t)``; NaN for a row that ``max_steps`` do not take there.

    Each row has its own step size, so it does not depend on the others. The loop has a fixed
    length and skips the steps that no row needs, so both modes of autodiff pass through it.
    """

    def combine(weights: Array | np.ndarray, slopes: Array) -> Array:
        return (jnp.asarray(weights, start.dtype) * jnp.moveaxis(slopes, 0, -1)).sum(-1)

    @jax.checkpoint  # Or a skipped step would fill all that this one stores with zeros.
    def attempt(state: _State) -> _State:
        z, t, size = state
        is_last = size >= 1 - t
        size = jnp.where(is_last, 1 - t, size)

        def stage(slopes: Array, i: Array) -> tuple[Array, None]:
            weights = jnp.asarray(_STAGES, z.dtype)[i]
            slope = rates(z + size * combine(weights, slopes), t + size * weights.sum())
            return slopes.at[i].set(slope), None

        slopes = jax.lax.scan(stage, jnp.zeros_like(jnp.stack([z] * 7)), jnp.arange(7))[0]
        error = size * combine(_STAGES[-1] - _ORDER_4, slopes) / (tolerance * (1 + jnp.abs(z)))
        error = jax.lax.stop_gradient(jnp.abs(error).max(-1, keepdims=True))
        refused = error > 1  # NaN is accepted, and so ends that row.
        return (
            jnp.where(refused, z, z + size * combine(_STAGES[-1], slopes)),
            jnp.where(refused, t, jnp.where(is_last, 1, t + size)),
            size * jnp.clip(0.9 * error**-0.2, 0.2, 5),
        )

    @jax.checkpoint  # The backward pass keeps only the state of each step.
    def step(state: _State, _: None) -> tuple[_State, None]:
        return jax.lax.cond((state[1] < 1).any(), attempt, lambda state: state, state), None

    t = jnp.zeros_like(start[..., :1])
    (z, t, _), _ = jax.lax.scan(step, (start, t, t + 0.25), length=max_steps)
    return z * jnp.where(t == 1, 1, jnp.nan)
