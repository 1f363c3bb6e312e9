import jax.numpy as jnp
from jax import Array

from probjax.constraints import Constraint, _Interval, positive, real
from probjax.distributions._arithmetic import (
    divide,
    expm1_over,
    log1p_over,
    safe_log,
)
from probjax.distributions._batched import Param, param
from probjax.distributions._hazard import ByHazard


class GeneralizedPareto(ByHazard):
    """Survival function ``(1 + concentration z)^(-1 / concentration)``; SciPy's ``genpareto``.

    ``z`` is ``(x - loc) / scale``. A concentration of 0 gives an exponential distribution.
    """

    loc: Param = param(real)
    scale: Param = param(positive)
    concentration: Param = param(real)

    @property
    def support(self) -> Constraint:
        c = self.concentration
        end = self.loc - self.scale / jnp.where(c == 0, 1, c)
        return _Interval(self.loc, jnp.where(c < 0, end, jnp.inf), open_high=True)

    def _standardize(self, x: Array) -> Array:
        """Is a standard exponential variable."""
        return log1p_over(divide(x - self.loc, self.scale), self.concentration)

    def _log_prob(self, x: Array) -> Array:
        return -(1 + self.concentration) * self._standardize(x) - jnp.log(self.scale)

    def _log_hazard(self, x: Array) -> Array:
        return safe_log(self._standardize(x))

    def _at_hazard(self, hazard: Array) -> Array:
        return self.loc + self.scale * expm1_over(hazard, self.concentration)

    def _mean(self) -> Array:
        c = self.concentration
        return jnp.where(c < 1, self.loc + self.scale / jnp.where(c < 1, 1 - c, 1), jnp.inf)

    def _variance(self) -> Array:
        c = jnp.where(self.concentration < 0.5, self.concentration, 0)
        return jnp.where(
            self.concentration < 0.5, (self.scale / (1 - c)) ** 2 / (1 - 2 * c), jnp.inf
        )

    def _mode(self) -> Array:
        return self.loc - self.scale / jnp.where(
            self.concentration < -1, self.concentration, jnp.inf
        )

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + self.concentration + 1
