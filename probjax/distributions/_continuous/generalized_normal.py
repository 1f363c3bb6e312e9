import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import positive, real
from probjax.distributions._base import Param, Shape, param, variates
from probjax.distributions._base.arithmetic import lgamma_curvature
from probjax.distributions._continuous import standard_gamma
from probjax.distributions._continuous.symmetric import Symmetric


class GeneralizedNormal(Symmetric):
    """Generalized normal: density ∝ ``exp(-|(x - loc) / scale|^power)``; SciPy's ``gennorm``."""

    loc: Param = param(real)
    scale: Param = param(positive)
    power: Param = param(positive)

    @property
    def _log_peak(self) -> Array:
        return -math.log(2) - special.lgamma_difference(1.0, 1 / self.power)

    def _sample(self, key: Array, shape: Shape) -> Array:
        # A uniform variable, between bounds whose power is a gamma variable.
        (first, second), s = jax.random.split(key), 1 / self.power
        bound = variates.scaled_exp(self.scale, s * samplers.log_gamma(first, 1 + s, shape))
        return self.loc + bound * variates.uniform_pair(second, shape, self.dtype)[0]

    def _standard_log_prob(self, z: Array) -> Array:
        size = jnp.abs(jnp.where(z == 0, 1, z)) ** self.power
        # At the centre, only a normal has a finite curvature other than 0.
        return self._log_peak - jnp.where(z == 0, jnp.where(self.power == 2, z**2, 0), size)

    def _standard_log_cdf(self, z: Array) -> Array:
        log_y = self.power * jnp.log(jnp.abs(jnp.where(z == 0, 1, z)))
        log_tail = standard_gamma.log_tail(1 / self.power, jnp.exp(log_y), log_y, upper=True)
        log_tail -= math.log(2)
        central = jnp.log(0.5 + jnp.where(z == 0, z, 0) * jnp.exp(self._log_peak))
        return jnp.select([z < 0, z == 0], [log_tail, central], special.log1mexp(log_tail))

    def _standard_icdf(self, p: Array) -> Array:
        a, tails = 1 / self.power, jnp.where(p == 0.5, 0.5, 2 * jnp.minimum(p, 1 - p))
        size = standard_gamma.scaled_quantile(a, tails, jnp.ones_like(a), power=a, upper=True)
        central = jnp.where(p == 0.5, p - 0.5, 0) * jnp.exp(jnp.minimum(-self._log_peak, 80))
        return jnp.select([p < 0.5, p == 0.5], [-size, central], size)

    def _variance(self) -> Array:
        return self.scale**2 * jnp.exp(special.lgamma_difference(1 / self.power, 2 / self.power))

    def _kurtosis(self) -> Array:
        s = 1 / self.power
        return jnp.exp(4 * s**2 * lgamma_curvature(s, 2 * s)) - 3

    def _entropy(self) -> Array:
        return 1 / self.power - self._log_peak + jnp.log(self.scale)
