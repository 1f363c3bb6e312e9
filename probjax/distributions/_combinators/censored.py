import jax
import jax.numpy as jnp
from jax import Array

from probjax._pytree import alias
from probjax.constraints import IntervalSet
from probjax.distributions._base import IntervalWithAtoms, Shape, is_atom, quadrature
from probjax.distributions._base.quadrature import Bound, Integrator
from probjax.distributions._combinators.restricted import Bounded


class Censored(Bounded):
    """Censored distribution: a univariate ``base`` clipped to ``[low, high]``.

    Each bound has the mass beyond it. ``log_prob`` is a log-mass at the bounds: the likelihood of
    the tobit and survival models.

    >>> from probjax import Normal
    >>> print(f"{Censored(Normal(), low=0.0).prob(0.0):.3f}")
    0.500
    """

    has_grad = alias("base.has_grad")
    _cdf = alias("base.cdf")
    _sf = alias("base.sf")
    _log_cdf = alias("base.log_cdf")
    _log_sf = alias("base.log_sf")

    @property
    def support(self) -> IntervalSet:
        whole = self.base._range("Censored")
        low, high = (self._clip(jnp.asarray(b, self.low.dtype)) for b in (whole.low, whole.high))
        if whole.is_discrete:
            return IntervalSet(low, high, integer=True)
        # A bound that cuts nothing off has no mass, and NaN equals no value.
        atoms = (
            jnp.where(self.low > whole.low, self.low, jnp.nan),
            jnp.where(self.high < whole.high, self.high, jnp.nan),
        )
        if isinstance(whole, IntervalWithAtoms):
            return whole._replace(low=low, high=high, atoms=atoms + whole.atoms)
        return IntervalWithAtoms(low, high, atoms=atoms)

    def _clip(self, x: Array) -> Array:
        low, high = self._bounds
        return jnp.where(x < low, low, jnp.where(x > high, high, x))

    def _sample(self, key: Array, shape: Shape) -> Array:
        x = self.base.sample(key, self._sample_shape(shape))
        if jnp.issubdtype(x.dtype, jnp.integer):  # A float cannot hold every count.
            clipped = self._clip(x.astype(self.low.dtype))
            return jnp.where(clipped == x, x, clipped.astype(x.dtype))
        return self._clip(x)

    def _log_prob(self, x: Array) -> Array:
        (low, high), whole = self._bounds, self.base._range("Censored")
        at_low, at_high = (x == low) & (low > whole.low), (x == high) & (high < whole.high)
        beyond = self.base.log_sf(high - 1 if whole.is_discrete else high)
        if isinstance(whole, IntervalWithAtoms):
            on_atom = is_atom(whole, high)
            beyond = jnp.where(on_atom, jnp.logaddexp(beyond, self.base.log_prob(high)), beyond)
        inside = self.base.log_prob(x)
        log_prob = jnp.where(at_low, self.base.log_cdf(low), jnp.where(at_high, beyond, inside))
        return jnp.where(at_low & at_high, 0, log_prob)

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        first, last = self._bounds
        ends = jnp.stack([first, last])
        masses = jnp.stack([self.base.cdf(first), self.base.sf(last)])
        masses = jnp.where((low < ends) & (ends <= high), masses, 0)
        stand_in = jax.lax.stop_gradient(self.support.feasible_like(ends))
        atoms = quadrature.at_points(jnp.where(masses > 0, ends, stand_in), masses)
        between = self.base._integrator(*quadrature.overlap(low, high, first, last))
        return quadrature.combine([atoms, between])

    def _icdf(self, p: Array) -> Array:
        return self._clip(self.base.icdf(p))

    def _isf(self, p: Array) -> Array:
        return self._clip(self.base.isf(p))
