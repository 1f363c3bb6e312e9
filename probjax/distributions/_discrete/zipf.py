import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import greater_than, positive_integer
from probjax.distributions._base import Distribution, Param, Shape, param


class Zipf(Distribution):
    """Zipf (zeta) distribution, the discrete power law: mass ``k^-power / ζ(power)`` from 1 on.

    SciPy's ``zipf``. A draw overflows int32 with a probability of about ``2e9^(1 - power)``, so for
    a power below 2 consider ``Truncated``.
    """

    power: Param = param(greater_than(1))
    support = positive_integer

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.zipf(key, self.power, shape)

    def _log_prob(self, x: Array) -> Array:
        return -self.power * jnp.log(x) - special.log_zeta(self.power)

    def _log_cdf(self, x: Array) -> Array:
        return special.log1mexp(self._log_sf(x))

    def _log_sf(self, x: Array) -> Array:
        s, start = jnp.broadcast_arrays(self.power, x + 1)
        return special.log_hurwitz_zeta(s, start) - special.log_zeta(self.power)

    def _cumulants(self, order: int) -> tuple[Array, list[Array]]:
        """Whether those up to ``order`` exist, and the cumulants of ``x - 1``."""
        exists = self.power > order + 1
        steps = jnp.arange(order + 1, dtype=self._float_dtype).reshape(-1, *[1] * self.power.ndim)
        log_sums = special.log_zeta(jnp.where(exists, self.power, order + 2) - steps)
        powers = jnp.expm1(log_sums - log_sums[0])  # The moments of x, less 1.
        moments = [jnp.diff(powers, n, axis=0)[0] for n in range(1, order + 1)]
        cumulants: list[Array] = []
        for n, moment in enumerate(moments):
            lower = (math.comb(n, i) * cumulants[i] * moments[n - 1 - i] for i in range(n))
            cumulants.append(moment - sum(lower))
        return exists, cumulants

    def _standardized_cumulant(self, order: int) -> Array:
        exists, (_, variance, *_, last) = self._cumulants(order)
        value = last / variance / variance ** (order / 2 - 1)
        return jnp.where(exists, value, jnp.where(self.power > 3, jnp.inf, jnp.nan))

    def _mean(self) -> Array:
        exists, cumulants = self._cumulants(1)
        return jnp.where(exists, 1 + cumulants[0], jnp.inf)

    def _variance(self) -> Array:
        exists, cumulants = self._cumulants(2)
        return jnp.where(exists, cumulants[1], jnp.inf)

    def _skewness(self) -> Array:
        return self._standardized_cumulant(3)

    def _kurtosis(self) -> Array:
        return self._standardized_cumulant(4)

    def _mode(self) -> Array:
        return jnp.ones_like(self.power)

    def _entropy(self) -> Array:
        value, slope = jax.jvp(special.log_zeta, (self.power,), (self.power,))
        return value - slope
