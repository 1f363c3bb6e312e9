"""The base of the generalized extreme value and generalized Pareto distributions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, divide, param
from probjax.special import expm1_over, log1p_over


class ExtremeValueBase(Distribution):
    """``loc + scale (exp(concentration t) - 1) / concentration``, for a standard variable ``t``."""

    loc: Param = param(real)
    scale: Param = param(positive)
    concentration: Param = param(real)

    @property
    def _end(self) -> Array:
        """The bound that a concentration other than 0 puts on values."""
        return self.loc - self.scale / jnp.where(self.concentration == 0, 1, self.concentration)

    def _standardize(self, x: Array) -> Array:
        return log1p_over(divide(x - self.loc, self.scale), self.concentration)

    def _from_standard(self, t: Array) -> Array:
        return self.loc + self.scale * expm1_over(t, self.concentration)

    def _moment_unless_heavy(self, order: int, formula: Callable[[Array], Array]) -> Array:
        """A standardized moment, from a ``formula`` for concentrations below ``1 / order``."""
        c = self.concentration
        value = formula(jnp.where(c * order < 1, c, 0))
        return jnp.where(c * order < 1, value, jnp.where(c < 0.5, jnp.inf, jnp.nan))

    def _from_draw(self, t: Array) -> Array:
        """Held where neither the value nor its standardisation overflows."""
        c = jax.lax.stop_gradient(jnp.where(self.concentration == 0, 1, self.concentration))
        scale = jnp.maximum(jax.lax.stop_gradient(self.scale), 1)
        limit = jnp.log(jnp.finfo(t.dtype).max / 1e4 / scale * jnp.minimum(jnp.abs(c), 1))
        return self._from_standard(jnp.where(self.concentration * t > limit, limit / c, t))
