import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import check_callable, describe, is_traced
from probjax._pytree import Pytree, static
from probjax.bijectors._bijector import Bijector, as_reals, static_range
from probjax.bijectors._floats import from_rank, to_rank
from probjax.bijectors._image import interval_image
from probjax.constraints import Constraint, check_constraint_type, independent, open_interval, real


class Monotone(Bijector):
    """A strictly increasing or decreasing ``function`` of one number in ``(low, high)``.

    The log-determinant comes from autodiff. The inverse is found by bisection, to the last bit, and
    differentiated implicitly. ``function`` is called as ``function(x)``, or ``function(x, params)``
    if there are ``params``: an array that is a leaf of this map. It is one member of ``constraint``
    or a batch of them; without one, it is any finite array, and has no batch axes.

    >>> float(Monotone(lambda x, a: a * x + x**3, 1.0).inverse(10.0))
    2.0
    """

    function: Callable[..., Array] = static()
    params: Any = None
    constraint: Constraint | None = static(default=None, kw_only=True)
    low: float = static(default=-math.inf, kw_only=True)
    high: float = static(default=math.inf, kw_only=True)
    _params_dim: int = static(default=0, init=False)
    _output_dim = 0

    def __post_init__(self) -> None:
        check_callable("Monotone: function", self.function)
        owner = getattr(self.function, "__self__", self.function)
        frozen = isinstance(owner, Pytree | jax.tree_util.Partial)
        if not frozen and any(isinstance(leaf, Array) for leaf in jax.tree.leaves(owner)):
            raise TypeError(
                "Monotone: function must not be a module or its method, whose weights would be "
                f"compiled in and go stale, got a {type(owner).__name__}. Pass them as params"
            )
        self._set(**static_range(self.low, self.high, "Monotone"))
        if self.constraint is not None:
            check_constraint_type(self.constraint, "Monotone: constraint")
            self._set(_params_dim=self.constraint.event_dim)
        elif self.params is not None:
            self._set(_params_dim=as_reals(self.params, "Monotone: params").ndim)
        super().__post_init__()
        if not is_traced(sign := self.sign) and np.isnan(sign).any():
            raise ValueError(
                f"Monotone: function must be strictly monotone on ({self.low}, {self.high}), "
                f"got {describe(self.function)}"
            )

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        if self.params is None:
            return {}
        return {"params": self.constraint or independent(real, self._params_dim)}

    @property
    def domain(self) -> Constraint:
        whole_line = (self.low, self.high) == (-math.inf, math.inf)
        return real if whole_line else open_interval(self.low, self.high)

    @property
    def codomain(self) -> Constraint:
        return interval_image(self, self.domain)

    @property
    @jax.jit
    def sign(self) -> Array:
        """Read from the values at 65 points; NaN if they both rise and fall, or do neither."""
        points = _spread(self.low, self.high).reshape(-1, *(1,) * len(self._batch_shape))
        values = jax.lax.stop_gradient(self._evaluate(jnp.asarray(points, float)))
        steps, rounding = jnp.diff(values, axis=0), 1e-4 * jnp.abs(values[1:]) + 1e-6
        sign = jnp.sign(jnp.nansum(steps, 0))
        return jnp.where((sign * steps < -rounding).any(0) | (sign == 0), jnp.nan, sign)

    def _evaluate(self, x: Array) -> Array:
        def on_one(x: Array, *params: Array) -> Array:
            y = jnp.asarray(self.function(x, *params))
            if y.shape:
                raise ValueError(
                    f"Monotone: function must give one number for one, got shape {y.shape}; "
                    "pass a batch of parameters as params, with their constraint"
                )
            return y.astype(x.dtype)

        if self.params is None:
            return jnp.vectorize(on_one)(x)
        axes = ",".join(f"n{axis}" for axis in range(self._params_dim))
        return jnp.vectorize(on_one, signature=f"(),({axes})->()")(x, self.params)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        y, slope = jax.jvp(self._evaluate, (x,), (jnp.ones_like(x),))
        y = jnp.where(jnp.isinf(x) & jnp.isnan(y), self._level_towards(x), y)
        valid = jnp.where((x < self.low) | (x > self.high), jnp.nan, jnp.abs(self.sign))
        return y * valid, jnp.log(jnp.abs(slope)) * valid

    def _level_towards(self, x: Array) -> Array:
        """Where the function levels off on the side of ``x``, as ``x / (1 + |x|)`` does; or NaN."""
        points = jnp.array([[-1e15, 1e15], [-1e18, 1e18]], x.dtype)
        values = self._evaluate(points.reshape(2, 2, *(1,) * len(self._batch_shape)))
        near, far = jax.lax.stop_gradient(values)
        down, up = jnp.where(jnp.isclose(near, far, 1e-6, 1e-12), far, jnp.nan)
        return jnp.where(x < 0, down, up)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        y, sign = jnp.broadcast_to(y, self.inverse_shape(y.shape)), self.sign.astype(y.dtype)
        x = increasing_root(lambda x: sign * (self._evaluate(x) - y), y, self.low, self.high)
        ends = interval_image(self, self.domain)
        x = x * jnp.where((y >= ends.low) & (y <= ends.high), jnp.abs(sign), jnp.nan)
        return x, -self._forward_and_log_det(x)[1]


def _spread(low: float, high: float) -> np.ndarray:
    """Increasing points in ``(low, high)``, over many orders of magnitude."""
    u = np.linspace(-12, 12, 65)
    if math.isfinite(low) and math.isfinite(high):
        return low + (high - low) / (1 + np.exp(-u))
    if math.isfinite(low) or math.isfinite(high):
        return low + np.exp(u) if math.isfinite(low) else high - np.exp(-u)
    return np.sinh(u)


def increasing_root(
    excess: Callable[[Array], Array], like: Array, low: float = -math.inf, high: float = math.inf
) -> Array:
    """Where an elementwise ``excess`` rises through 0, with implicit derivatives."""
    return jax.lax.custom_root(
        excess,
        jnp.zeros_like(like),
        lambda excess, like: _bisect(excess, like, low, high),
        lambda linear, tangent: tangent / linear(jnp.ones_like(tangent)),
    )


def _bisect(excess: Callable[[Array], Array], like: Array, low: float, high: float) -> Array:
    """The float in ``[low, high]`` that is nearest to the root of an increasing ``excess``.

    Halves the range of floats rather than of numbers, so it needs no bracket and no tolerance.
    Early probes stay near 1, since a function that overflows far out may not be monotone there.
    """
    info = jnp.finfo(like.dtype)
    one, first, last = (to_rank(jnp.full_like(like, x)) for x in (1, low, high))

    def halve(step: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        below, above = bracket
        middle = (below >> 1) + (above >> 1) + (below & above & 1)  # Their sum would overflow.
        reach = one + (1 << jnp.minimum(info.nmant + step, info.bits - 2).astype(one.dtype))
        middle = jnp.clip(jnp.clip(middle, -reach, reach), below, above)
        value = excess(from_rank(middle, like.dtype))
        reached = jnp.where(jnp.isnan(value), (middle > 0) & (middle > first), value >= 0)
        return jnp.where(reached, below, middle), jnp.where(reached, middle, above)

    bracket = jax.lax.fori_loop(0, info.bits + info.nexp, halve, (first, last))
    below, above = (from_rank(rank, like.dtype) for rank in bracket)
    return jnp.where(-excess(below) < excess(above), below, above)
