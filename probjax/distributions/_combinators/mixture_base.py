"""The formulas of a mixture, however it holds its components."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._pytree import alias
from probjax.constraints import Constraint, IntervalSet, independent
from probjax.distributions._base import Distribution, IntervalWithAtoms, is_atom, safe_multiply
from probjax.distributions._base.arithmetic import safe_log1m
from probjax.distributions._base.rounding import widen_within


class MixtureBase(Distribution):
    """A draw of the component that the ``Categorical`` ``_choice`` picks."""

    has_grad = False  # The choice is discrete.
    _choice = alias("mixing")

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
