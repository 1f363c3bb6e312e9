import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import Constraint, greater_than_eq, positive
from probjax.distributions._base import Param, Shape, param, variates
from probjax.distributions._base.arithmetic import moment_beyond
from probjax.distributions._continuous.hazard import HazardBase


class Pareto(HazardBase):
    """Pareto distribution: CDF ``1 - (scale / x)^alpha``; SciPy's ``pareto(alpha, 0, scale)``."""

    scale: Param = param(positive)
    alpha: Param = param(positive)

    @property
    def support(self) -> Constraint:
        return greater_than_eq(self.scale)

    def _sample(self, key: Array, shape: Shape) -> Array:
        hazard = variates.exponential(key, shape, self.dtype)
        return variates.scaled_exp(self.scale, hazard / self.alpha)

    def _log_prob(self, x: Array) -> Array:
        at_scale = special.log_ratio(self.alpha, self.scale)
        return at_scale - (self.alpha + 1) * special.log_ratio(x, self.scale)

    def _log_hazard(self, x: Array) -> Array:
        return jnp.log(self.alpha * special.log_ratio(x, self.scale))

    def _at_hazard(self, hazard: Array) -> Array:
        root = jnp.exp(hazard / self.alpha / 2)  # As in `Weibull`.
        return root * (self.scale * root)

    def _mean(self) -> Array:
        a = jnp.where(self.alpha > 1, self.alpha, 2)
        return jnp.where(self.alpha > 1, self.scale * a / (a - 1), jnp.inf)

    def _variance(self) -> Array:
        a = jnp.where(self.alpha > 2, self.alpha, 3)
        return jnp.where(self.alpha > 2, (self.scale / (a - 1)) ** 2 * a / (a - 2), jnp.inf)

    def _skewness(self) -> Array:
        return moment_beyond(3, self.alpha, lambda a: pareto_skewness(1 / a))

    def _kurtosis(self) -> Array:
        return moment_beyond(4, self.alpha, lambda a: pareto_kurtosis(1 / a))

    def _mode(self) -> Array:
        return self.scale

    def _entropy(self) -> Array:
        return special.log_ratio(self.scale, self.alpha) + 1 / self.alpha + 1


def pareto_skewness(c: Array) -> Array:
    """That of a generalized Pareto distribution, for a concentration below 1 / 3."""
    return 2 * (1 + c) * jnp.sqrt(1 - 2 * c) / (1 - 3 * c)


def pareto_kurtosis(c: Array) -> Array:
    """The same for a concentration below 1 / 4."""
    return 6 * (1 + c * (1 - c * (6 + 2 * c))) / ((1 - 3 * c) * (1 - 4 * c))
