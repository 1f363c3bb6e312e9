import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Param, divide, param
from probjax.distributions._continuous.hazard import HazardBase


class Gompertz(HazardBase):
    """Gompertz distribution of lifetimes: CDF ``1 - exp(-concentration (exp(rate x) - 1))``.

    SciPy's ``gompertz(concentration, 0, 1 / rate)``.
    """

    concentration: Param = param(positive)
    rate: Param = param(positive, default=1.0)
    support = nonnegative

    def _log_prob(self, x: Array) -> Array:
        t = self.rate * x
        root = jnp.expm1(t / 2)  # exp(t) may overflow where the hazard does not.
        hazard = self.concentration * root * (root + 2)
        log_peak = jnp.log(self.concentration) + jnp.log(self.rate)
        return jnp.where(hazard == jnp.inf, -jnp.inf, log_peak + t - hazard)

    def _log_hazard(self, x: Array) -> Array:
        t = self.rate * x
        return jnp.log(self.concentration) + t + special.log1mexp(-t)

    def _at_hazard(self, hazard: Array) -> Array:
        return divide(jnp.log1p(divide(hazard, self.concentration)), self.rate)

    def _mean(self) -> Array:
        return jnp.exp(special.log_scaled_exp1(jnp.log(self.concentration))) / self.rate

    def _variance(self) -> Array:
        # The trapezoid rule in the log of the cumulative hazard, which is an exponential variable.
        step = {32: 1 / 3, 64: 1 / 6}[special.float_bits(self.rate)]
        t = jnp.arange(-8 / step, 4, step, dtype=self.dtype).reshape(-1, *[1] * self.rate.ndim)
        x = jax.nn.softplus(t - jnp.log(self.concentration)) / self.rate
        return step * (jnp.exp(t - jnp.exp(t)) * (x - self._mean()) ** 2).sum(0)

    def _mode(self) -> Array:
        return jnp.maximum(-jnp.log(self.concentration), 0) / self.rate

    def _entropy(self) -> Array:
        return 1 - jnp.log(self.concentration) - jnp.log(self.rate) - self.rate * self._mean()
