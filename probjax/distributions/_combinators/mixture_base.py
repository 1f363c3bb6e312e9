"""The formulas of a mixture, however it holds its components."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._pytree import alias
from probjax.constraints import Constraint, IntervalSet, independent
from probjax.distributions._base import (
    Distribution,
    IntervalWithAtoms,
    Shape,
    is_atom,
    safe_multiply,
    variates,
)
from probjax.distributions._base.arithmetic import safe_log1m
from probjax.distributions._base.rounding import widen_within
from probjax.special import with_partials, zero_partial


class MixtureBase(Distribution):
    """A draw of the component that the ``Categorical`` ``_choice`` picks."""

    _choice = alias("mixing")

    @property
    def has_grad(self) -> bool:
        """Draws of a univariate density are differentiated implicitly, by way of its CDF."""
        if (
            self.event_shape
            or self.support.is_discrete
            or isinstance(self.support, IntervalWithAtoms)
        ):
            return False
        try:
            jax.eval_shape(lambda d: d.log_cdf(0.0), self)
        except NotImplementedError:
            return False
        return True

    def _draw_chosen(self, key: Array, shape: Shape) -> Array:
        """A draw of the chosen component, with no slope in the weights."""
        raise NotImplementedError

    def _each_range(self) -> tuple[Array, Array]:
        """The least and the greatest value of each component, along a new last axis."""
        raise NotImplementedError

    def _each(self, method: str, *args: Array) -> Array:
        """The results of all components, along a new last axis."""
        raise NotImplementedError

    def _each_log_prob(self, x: Array) -> tuple[Array, int]:
        """The components' log-densities, and their axis: the first or the last, as is quicker."""
        raise NotImplementedError

    def _each_is_atom(self, x: Array) -> Array:
        """Whether each component's ``log_prob(x)`` is a log-mass, along a new last axis."""
        raise NotImplementedError

    def _unbounded_support(self, *, discrete: bool) -> Constraint:
        """The support where those of the components have no simple hull."""
        line = IntervalSet(-math.inf, math.inf, open_low=True, open_high=True, integer=discrete)
        return independent(line, len(self.event_shape))

    def _average(self, x: Array, rank: int = 0) -> Array:
        """The mean over the last axis of ``x``, which follows ``rank`` event axes."""
        return safe_multiply(jnp.expand_dims(self._choice.probs, range(-rank - 1, -1)), x).sum(-1)

    def _sample(self, key: Array, shape: Shape) -> Array:
        if not self.has_grad:
            return self._draw_chosen(key, shape)
        x = variates.at_fixed_cdf(self, jax.lax.stop_gradient(self)._draw_chosen(key, shape))
        low, high = self._each_range()
        goes_on = (low[..., None] <= high[..., None, :]) & (high[..., None] > high[..., None, :])
        has_gap = (~goes_on.any(-2) & (high < high.max(-1, keepdims=True))).any(-1)
        return x + _no_slope_across(has_gap.astype(x.dtype), self._choice.probs.sum(-1))

    def _score_arrays(self, x: Array, dtype: np.dtype) -> Array:
        if self.arg_constraints:
            return super()._score_arrays(x, dtype)
        # The parts mask values and check parameters, and a NaN of any reaches all gradients.
        return self._log_prob(widen_within(x, self.support, dtype))

    def _log_prob(self, x: Array) -> Array:
        choice = self._choice._prepare_shared(x.dtype)
        log_probs, axis = self._each_log_prob(x)
        if isinstance(self.support, IntervalWithAtoms):  # Beside a mass, a density is nothing.
            log_probs, axis = jnp.moveaxis(log_probs, axis, -1), -1
            mass = self._each_is_atom(x) & (log_probs + choice.logits > -jnp.inf)
            ignored = mass.any(-1, keepdims=True) & ~mass & ~jnp.isnan(log_probs)
            log_probs = jnp.where(ignored, -jnp.inf, log_probs)
        return choice._log_expectation(log_probs, axis)

    def _cdf(self, x: Array) -> Array:
        return jnp.minimum(self._average(self._each("cdf", x)), 1)

    def _sf(self, x: Array) -> Array:
        return jnp.minimum(self._average(self._each("sf", x)), 1)

    def _log_cdf(self, x: Array) -> Array:
        rest, direct = self._sf(x), self._choice._log_expectation(self._each("log_cdf", x))
        return jnp.where(rest < 0.5, safe_log1m(rest), direct)

    def _log_sf(self, x: Array) -> Array:
        rest, direct = self._cdf(x), self._choice._log_expectation(self._each("log_sf", x))
        return jnp.where(rest < 0.5, safe_log1m(rest), direct)

    def _invert_tail(self, p: Array, *, upper: bool) -> Array:
        if not isinstance(support := self.support, IntervalWithAtoms):
            return super()._invert_tail(p, upper=upper)
        # A quantile moves with the atom that it is on, and elsewhere against the CDF.
        x = Distribution._invert_tail(*jax.lax.stop_gradient((self, p)), upper=upper)
        density = jax.lax.stop_gradient(jnp.where(is_atom(support, x), 1, self.prob(x)))
        excess = p - self.sf(x) if upper else self.cdf(x) - p
        smooth = x - (excess - jax.lax.stop_gradient(excess)) / jnp.where(density > 0, density, 1)
        return functools.reduce(lambda y, a: jnp.where(x == a, a, y), support.atoms, smooth)

    def _mean(self) -> Array:
        return self._average(self._each("mean"), len(self.event_shape))

    def _offsets(self) -> Array:
        """Each member's mean less the mixture's. Centring first avoids ``E[x²] - E[x]²``."""
        return self._each("mean") - self._mean()[..., None]

    def _variance(self) -> Array:
        within = self._each("variance")
        spread = jnp.where(within == jnp.inf, within, within + self._offsets() ** 2)
        total = self._average(spread, len(self.event_shape))
        diverges = self._average(within, len(self.event_shape)) == jnp.inf
        return jnp.where(diverges, jnp.inf, total)

    def _entropy(self) -> Array:
        # The nodes of a wide component would miss the peak that a narrow one adds to the density.
        if self.support.is_discrete:
            return super()._entropy()
        raise self._no_formula("entropy")

    def _covariance(self) -> Array:
        if not self.event_shape:
            return self._variance()
        within, size = self._each("covariance"), math.prod(self.event_shape)
        flat = self._offsets().reshape(*self.batch_shape, size, self._choice.num_classes)
        between = (flat[..., :, None, :] * flat[..., None, :, :]).reshape(within.shape)
        return self._average(within + between, 2 * len(self.event_shape))


@with_partials(zero_partial, lambda _, gap, weights: jnp.where(gap > 0, jnp.nan, 0))
def _no_slope_across(gap: Array, weights: Array) -> Array:
    """0, with a NaN slope in the weights where they would move draws over a gap in the support."""
    return jnp.zeros_like(weights)


def has_steady_grad(d: Distribution) -> bool:
    """Whether pathwise gradients can be relied on for an average of few draws.

    A mixture's slopes in its weights come from draws between the peaks, which may be very rare.
    """
    parts = jax.tree.leaves(d, is_leaf=lambda part: isinstance(part, MixtureBase))
    return not any(isinstance(part, MixtureBase) for part in parts) and d.has_grad
