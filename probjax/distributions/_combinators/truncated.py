from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import DTypeLike

from probjax import samplers
from probjax._checks import is_traced
from probjax.bijectors import straight_through
from probjax.constraints import IntervalSet
from probjax.distributions._base import Distribution, Shape, quadrature, variates
from probjax.distributions._base.arithmetic import (
    safe_divide,
    where_needed,
)
from probjax.distributions._base.quadrature import Bound, Integrator
from probjax.distributions._base.rounding import to_support
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._combinators import far_tail
from probjax.distributions._combinators.composite import check_no_atoms
from probjax.distributions._combinators.interval_mass import log_mass
from probjax.distributions._combinators.mixture_base import MixtureBase
from probjax.distributions._combinators.restricted import Bounded, Renormalized
from probjax.distributions._continuous.normal import Normal
from probjax.distributions._continuous.truncated_normal import TruncatedNormal
from probjax.samplers import INVALID_COUNT

_FAR = 20  # In nats below a probability of 1. From there on, a difference of logs loses digits.


class Truncated(Bounded, Renormalized):
    """Truncated distribution: a univariate ``base``, given that its value lies in ``[low, high]``.

    Quantiles come from a search of the CDF, and moments and entropy from quadrature.

    >>> from probjax import Cauchy
    >>> print(f"{Truncated(Cauchy(), low=0.0).cdf(1.0):.3f}")
    0.500
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        check_no_atoms(self.base, "Truncated: base")
        if (
            self.validate_args is not False
            and not is_traced(ok := self._overlaps())
            and not ok.all()
        ):
            raise ValueError(f"Truncated: [low, high] must overlap the base's support, got {self}")

    def _overlaps(self) -> Array:
        low, high = self._ends
        return low < high

    def _validity(self, skip: Container[str] = ()) -> Array | None:
        ok = super()._validity(skip)
        return None if ok is None else ok & self._overlaps()

    @property
    def support(self) -> IntervalSet:
        (low, high), whole = self._bounds, self.base._range("Truncated")
        low = jnp.where(low < whole.low, whole.low, low)
        high = jnp.where(high > whole.high, whole.high, high)
        return IntervalSet(low, high, integer=whole.is_discrete)

    # A normal base has closed forms, which the formulas then work on.

    def _prepare(self, *dtypes: DTypeLike) -> tuple[Any, Array | None]:
        d, ok = super()._prepare(*dtypes)
        return d._in_closed_form(), ok

    def _prepare_shared(self, dtype: DTypeLike, skip: Container[str] = ()) -> Any:
        return super()._prepare_shared(dtype, skip)._in_closed_form()

    def _in_closed_form(self) -> Distribution:
        if type(base := self.base) is not Normal:
            return self
        return TruncatedNormal(base.loc, base.scale, self.low, self.high, validate_args=False)

    def _log_total(self) -> Array:
        total = log_mass(self.base, *self._ends)
        return nan_unless_valid(total, total > -jnp.inf)

    def _log_prob(self, x: Array) -> Array:
        return self._over_total(self.base.log_prob(x), x)

    def _log_share(self, a: Array, b: Array) -> Array:
        return self._over_total(log_mass(self.base, a, b), a + self.support.is_discrete, b)

    def _over_total(self, log_value: Array, *points: Array) -> Array:
        """The base's log-density at one point, or log-mass from one to another, less the total."""
        total = self._log_total()
        plain = log_value - total
        d, points, rough, size = stop_gradient((self, points, plain, -total))

        def exact() -> Array:
            value = d._far_out(*points)
            # A tail that is too heavy for it is not far enough out to have lost many digits.
            is_trusted = jnp.abs(value - rough) < 16 * jnp.finfo(size.dtype).eps * size
            return jnp.where(is_trusted, value, rough)

        return straight_through(plain, where_needed(size > _FAR, exact, rough))

    def _far_out(self, *points: Array) -> Array:
        """``_over_total`` in a tail, where both terms are taken relative to the inner bound."""
        base, low, high = self.base, self.support.low, self.support.high
        is_upper = base.log_prob(low) > base.log_prob(high)

        def outwards(a: Array, b: Array) -> tuple[Array, Array]:
            return jnp.where(is_upper, a, b), jnp.where(is_upper, b - a, a - b)

        (bound, whole), (start, step) = outwards(low, high), outwards(points[0], points[-1])
        part = far_tail.log_mass_ratio(base, start, step) if len(points) == 2 else 0
        total = far_tail.log_mass_ratio(base, bound, whole)
        return far_tail.log_ratio(base, bound, start - bound) + part - total

    def _solve(self, excess: Callable[[Array], Array], log_q: Array, lower: Array) -> Array:
        """Without ``_far_out``, which is costly and would move the root by only its rounding."""
        (low, high), wanted = self._ends, log_q + self._log_total()

        def plain_excess(x: Array) -> Array:
            mass = log_mass(self.base, jnp.where(lower, low, x), jnp.where(lower, x, high))
            return jnp.where(lower, 1, -1) * (mass - wanted)

        return super()._solve(plain_excess, log_q, lower)

    def _sample(self, key: Array, shape: Shape) -> Array:
        fixed = stop_gradient(self)
        if self.support.is_discrete:
            return fixed._sample_counts(key, shape)
        u = samplers.open_uniform(key, shape, self._float_dtype)
        return variates.at_fixed_cdf(self, fixed._at_shares(u, 1 - u))

    def _sample_counts(self, key: Array, shape: Shape) -> Array:
        """By rejection where the interval holds enough, since a count's quantile is a search."""
        first, second = jax.random.split(key)

        def propose(key: Array) -> Array:
            x = self.base.sample(key, self._sample_shape(shape))
            return jnp.where(self.support.check(x), x, INVALID_COUNT)

        def search() -> Array:
            u = samplers.open_uniform(second, shape, self._float_dtype)
            return to_support(self._icdf(u), self.support, self.dtype)

        likely = self._log_total() > -3
        x = variates.redraw(propose, first, jnp.full(shape, INVALID_COUNT, self.dtype), likely)
        return where_needed(x == INVALID_COUNT, search, x)

    def _split_mass(self) -> tuple[Array, Array, Array, Array]:
        """The base's mass before, in and after the interval, and whether floats resolve it."""
        before, mass, after = quadrature.split_mass(self.base, *self._ends)
        # Not so for a sliver of a tail, or one that underflows.
        return before, mass, after, (mass >= jnp.minimum(before, after) / 64) & (mass >= 1e-20)

    def _at_shares(self, below: Array, above: Array) -> Array:
        if self.support.is_discrete:
            return super()._at_shares(below, above)
        before, mass, after, is_resolved = self._split_mass()
        x = self.base._at_shares(before + below * mass, after + above * mass)

        def search() -> Array:
            q = jnp.broadcast_to(jnp.minimum(below, above), x.shape)
            return self._at_tail(q, below < above)

        return to_support(where_needed(~is_resolved, search, x), self.support, x.dtype)

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        own = super()._integrator(low, high)
        if not isinstance(self.base, MixtureBase):
            return own
        # Quantiles jump between a mixture's peaks, so it is better taken by components.
        _, mass, _, is_resolved = self._split_mass()
        part = self.base._integrator(*quadrature.overlap(low, high, *self._ends))
        weight = safe_divide(1, jnp.where(is_resolved, mass, 0))
        return quadrature.combine([part, own], [weight, jnp.where(is_resolved, 0.0, 1.0)])
