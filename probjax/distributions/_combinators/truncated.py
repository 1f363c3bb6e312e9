from collections.abc import Container

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._checks import is_traced
from probjax._jaxpr import fused
from probjax.constraints import IntervalSet
from probjax.distributions._base import IntervalWithAtoms, Shape, quadrature, variates
from probjax.distributions._base.arithmetic import (
    gauss_legendre,
    log_sum_exp,
    safe_divide,
    where_needed,
)
from probjax.distributions._base.quadrature import Bound, Integrator
from probjax.distributions._base.rounding import to_support
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._combinators.mixture_base import MixtureBase
from probjax.distributions._combinators.restricted import Bounded, Renormalized
from probjax.samplers import INVALID_COUNT


class Truncated(Bounded, Renormalized):
    """Truncated distribution: a univariate ``base``, given that its value lies in ``[low, high]``.

    Quantiles come from a search of the CDF, and moments and entropy from quadrature.

    >>> from probjax import Cauchy
    >>> print(f"{Truncated(Cauchy(), low=0.0).cdf(1.0):.3f}")
    0.500
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.base.support, IntervalWithAtoms):
            raise ValueError(
                "Truncated: base must be either discrete or continuous, "
                f"got {type(self.base).__name__}, which has point masses"
            )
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

    def _log_mass(self, a: Array, b: Array) -> Array:
        """``log P(a < X <= b)`` under the base, as a difference of the smaller tails."""
        whole, cut = self.base._log_tails_around(a, b)
        kept = _log_kept(whole, cut)
        if self.base.support.is_discrete:
            return whole + kept
        short = (kept < -3) & (a < b) & jnp.isfinite(b - a) & jnp.isfinite(whole)

        # The difference cancels on a short interval, where the density can be integrated instead.
        # That fails beside a pole, so it is trusted only within the difference's rounding error.
        @jax.checkpoint  # Or a gradient would set aside all that this needs, even if it is skipped.
        def integrate() -> Array:
            stand_in = jax.lax.stop_gradient(self.base.support.feasible_like(a))
            start, width = jnp.where(short, a, stand_in), jnp.where(short, b - a, 0)
            nodes, weights = gauss_legendre(4, a.dtype, width.ndim)
            terms = self.base.log_prob(start + width * nodes) + jnp.log(weights)
            integral = log_sum_exp(terms, 0) + jnp.log(jnp.where(short, width, 1))
            error = jnp.abs(jnp.exp(integral - whole) - jnp.exp(kept))
            trusted = error <= 32 * jnp.finfo(a.dtype).eps * (1 - whole)
            return jnp.where(trusted, integral, whole + kept)

        return where_needed(short, integrate, whole + kept)

    def _log_total(self) -> Array:
        total = self._log_mass(*self._ends)
        return nan_unless_valid(total, total > -jnp.inf)

    def _log_share(self, a: Array, b: Array) -> Array:
        return self._log_mass(a, b) - self._log_total()

    def _sample(self, key: Array, shape: Shape) -> Array:
        fixed = jax.lax.stop_gradient(self)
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

    def _log_prob(self, x: Array) -> Array:
        return self.base.log_prob(x) - self._log_total()


@fused
def _log_kept(whole: Array, cut: Array) -> Array:
    """``log(1 - exp(cut - whole))``."""
    return jnp.where(cut >= whole, -jnp.inf, special.log1mexp(cut - whole))
