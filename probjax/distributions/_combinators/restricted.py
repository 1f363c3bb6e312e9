"""The bases of distributions that are confined to ``[low, high]``."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import eagerly
from probjax._pytree import alias
from probjax.constraints import Constraint, IntervalSet, extended_real
from probjax.distributions._base import BothTails, Param, param
from probjax.distributions._base.bisection import first_nonnegative
from probjax.distributions._base.rounding import to_support
from probjax.distributions._combinators.composite import Wrapper, check_univariate


class Bounded(Wrapper):
    """A univariate ``base`` and two bounds, which are rounded inwards if it is discrete."""

    low: Param = param(extended_real, default=-math.inf)
    high: Param = param(extended_real, default=math.inf)
    _has_integer_bounds = alias("base.support.is_discrete")

    def __post_init__(self) -> None:
        check_univariate(self.base, f"{type(self).__name__}: base")
        super().__post_init__()

    def _further_constraints(self) -> dict[str, Constraint]:
        if self._has_integer_bounds:
            with eagerly():
                first = jnp.ceil(self.low)
            return {"high": IntervalSet(first, math.inf, text="at least low, rounded up")}
        return {"high": above(self.low)}

    @property
    def _bounds(self) -> tuple[Array, Array]:
        if self._has_integer_bounds:
            return jnp.ceil(self.low), jnp.floor(self.high)
        return self.low, self.high


def above(low: Array) -> Constraint:
    return IntervalSet(low, math.inf, open_low=True, text="greater than low")


class Renormalized(BothTails):
    """Derives the tails and quantiles from the probability of a subinterval."""

    if TYPE_CHECKING:

        @property
        def support(self) -> IntervalSet: ...

    def _log_share(self, a: Array, b: Array) -> Array:
        """``log P(a < X <= b)``, for ``a <= b`` between ``_ends``."""
        raise NotImplementedError

    @property
    def _ends(self) -> tuple[Array, Array]:
        """The ``a`` and ``b`` that take in everything."""
        support = self.support
        return support.low - 1 if support.is_discrete else support.low, support.high

    def _log_tail(self, x: Array, lower: Array | bool) -> Array:
        low, high = self._ends
        return self._log_share(jnp.where(lower, low, x), jnp.where(lower, x, high))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        rank = max(x.ndim, len(self.batch_shape))
        below, above = self._log_tail(x, jnp.array([True, False]).reshape(2, *[1] * rank))
        return below, above

    def _cdf(self, x: Array) -> Array:
        return jnp.minimum(jnp.exp(self._log_tail(x, True)), 1)

    def _sf(self, x: Array) -> Array:
        return jnp.minimum(jnp.exp(self._log_tail(x, False)), 1)

    def _invert_tail(self, p: Array, *, upper: bool) -> Array:
        if self.support.is_discrete:
            return super()._invert_tail(p, upper=upper)
        p = jnp.broadcast_to(p, jnp.broadcast_shapes(p.shape, self.batch_shape))
        # The smaller of the two probabilities is the one that is known exactly.
        return self._at_tail(jnp.where(p <= 0.5, p, 1 - p), (p <= 0.5) != upper)

    def _at_tail(self, q: Array, lower: Array) -> Array:
        """The value whose lower or upper tail is ``q``, which has the batch axes."""
        log_q = jnp.log(q)

        def excess(x: Array) -> Array:
            return jnp.where(lower, 1, -1) * (self._log_tail(x, lower) - log_q)

        def solve(f: Callable[[Array], Array], _: Array) -> Array:
            return to_support(self._solve(f, log_q, lower), self.support, q.dtype)

        return jax.lax.custom_root(excess, q, solve, lambda slope, y: y / slope(jnp.ones_like(y)))

    def _solve(self, excess: Callable[[Array], Array], log_q: Array, lower: Array) -> Array:
        """The root of the increasing ``excess``, where the lower or upper tail is ``q``."""
        return first_nonnegative(lambda x: excess(jnp.clip(x, *self._ends)), log_q)
