import jax.numpy as jnp
from jax import Array

from probjax.constraints import Constraint, IntervalSet
from probjax.distributions._base import Shape, safe_log, variates
from probjax.distributions._continuous.extreme_value_base import ExtremeValueBase
from probjax.distributions._continuous.hazard import HazardBase
from probjax.distributions._continuous.pareto import pareto_kurtosis, pareto_skewness


class GeneralizedPareto(ExtremeValueBase, HazardBase):
    """Generalized Pareto distribution, of the peaks over a threshold; SciPy's ``genpareto``.

    Its survival function is ``(1 + concentration z)^(-1 / concentration)``, where ``z`` is
    ``(x - loc) / scale``. A concentration of 0 gives an exponential distribution.
    """

    @property
    def support(self) -> Constraint:
        high = jnp.where(self.concentration < 0, self._end, jnp.inf)
        return IntervalSet(self.loc, high, open_high=True)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._from_draw(variates.exponential(key, shape, self.dtype))

    def _log_prob(self, x: Array) -> Array:
        return -(1 + self.concentration) * self._standardize(x) - jnp.log(self.scale)

    def _log_hazard(self, x: Array) -> Array:
        return safe_log(self._standardize(x))

    def _at_hazard(self, hazard: Array) -> Array:
        return self._from_standard(hazard)

    def _mean(self) -> Array:
        c = self.concentration
        return jnp.where(c < 1, self.loc + self.scale / jnp.where(c < 1, 1 - c, 1), jnp.inf)

    def _variance(self) -> Array:
        finite = self.concentration < 0.5
        c = jnp.where(finite, self.concentration, 0)
        return jnp.where(finite, (self.scale / (1 - c)) ** 2 / (1 - 2 * c), jnp.inf)

    def _skewness(self) -> Array:
        return self._moment_unless_heavy(3, pareto_skewness)

    def _kurtosis(self) -> Array:
        return self._moment_unless_heavy(4, pareto_kurtosis)

    def _mode(self) -> Array:
        c = self.concentration
        return self.loc - self.scale / jnp.where(c < -1, c, jnp.inf)

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + self.concentration + 1
