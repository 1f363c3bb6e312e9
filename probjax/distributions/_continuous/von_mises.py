import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import IntervalSet, nonnegative, real
from probjax.distributions._base import Centered, Param, Shape, param, safe_log
from probjax.distributions._base.arithmetic import gauss_legendre
from probjax.distributions._multivariate.von_mises_fisher import reparameterize_angle


class VonMises(Centered):
    """Von Mises distribution of an angle: density ∝ ``exp(concentration cos(x - loc))``.

    ``log_prob`` has period 2π. Samples, the CDF and quantiles are on ``[loc - π, loc + π]``, as in
    SciPy's CDF and Distributions.jl; PyTorch and NumPyro wrap samples to ``[-π, π]``. The variance
    is circular: 1 less the mean of ``cos(x - loc)``.
    """

    concentration: Param = param(nonnegative)
    support = real

    def _range(self, method: str) -> IntervalSet:
        return IntervalSet(self.loc - math.pi, self.loc + math.pi)

    def _log_density(self, distance: Array) -> Array:
        kappa, turns = self.concentration, distance / (2 * math.pi)
        sine = samplers.quarter_sine(2 * (turns - jnp.round(turns)))  # Of half the distance.
        return -2 * kappa * sine**2 - (special.log_bessel_i0e(kappa) + math.log(2 * math.pi))

    def _log_below(self, angle: Array) -> Array:
        """The log of the mass from ``-π`` to ``angle``, both measured from ``loc``."""
        top, kappa = jnp.where(angle < 0, -angle, angle), self.concentration
        # The tail is integrated from its highest point until the density has fallen by e^-30.
        reach = 2 * jnp.arcsin(jnp.sqrt(jnp.sin(top / 2) ** 2 + 15 / kappa)) - top  # Or NaN: never.
        reach = jax.lax.stop_gradient(jnp.maximum(reach, 15 / kappa))
        length = jnp.where(reach < math.pi - top, reach, jnp.maximum(math.pi - top, 0))
        nodes, weights = gauss_legendre(24, top.dtype, length.ndim)
        half = nodes * length / 2
        mass = length * (weights * jnp.exp(-2 * kappa * jnp.sin(top + half) * jnp.sin(half))).sum(0)
        log_tail = self._log_density(top) + safe_log(mass)
        return jnp.where(angle < 0, log_tail, special.log1mexp(log_tail))

    def _sample(self, key: Array, shape: Shape) -> Array:
        angle = samplers.von_mises(key, self.concentration, shape)
        size = reparameterize_angle(2, jnp.abs(angle), self.concentration)
        return self.loc + jnp.sign(angle) * size

    def _log_prob(self, x: Array) -> Array:
        return self._log_density(x - self.loc)

    def _log_cdf(self, x: Array) -> Array:
        return self._log_below(x - self.loc)

    def _log_sf(self, x: Array) -> Array:
        return self._log_below(self.loc - x)

    def _variance(self) -> Array:
        kappa, u = self.concentration, 1 / jnp.maximum(self.concentration, 100)
        series = u * (1 / 2 + u * (1 / 8 + u * (1 / 8 + u * (25 / 128 + u * 13 / 32))))
        return jnp.where(kappa > 100, series, 1 - special.bessel_iv_ratio(0.0, kappa))

    def _skewness(self) -> float:
        return 0.0

    def _entropy(self) -> Array:
        return self.concentration * self._variance() - self._log_density(jnp.zeros_like(self.loc))
