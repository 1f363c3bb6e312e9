import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import special
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import Param, divide, param, safe_log
from probjax.distributions._continuous.hazard import HazardBase


class Rayleigh(HazardBase):
    """Rayleigh distribution: CDF ``1 - exp(-x² / (2 scale²))``; SciPy's ``rayleigh``."""

    scale: Param = param(positive, default=1.0)
    support = nonnegative

    def _log_prob(self, x: Array) -> Array:
        z = divide(x, self.scale)
        return safe_log(x) - 2 * jnp.log(self.scale) - z * (z / 2)

    def _log_hazard(self, x: Array) -> Array:
        return 2 * special.log_ratio(x, self.scale) - math.log(2)

    def _at_hazard(self, hazard: Array) -> Array:
        return self.scale * jnp.sqrt(2 * hazard)

    def _mean(self) -> Array:
        return self.scale * math.sqrt(math.pi / 2)

    def _variance(self) -> Array:
        return self._stddev() ** 2

    def _stddev(self) -> Array:
        return self.scale * math.sqrt(2 - math.pi / 2)

    def _skewness(self) -> float:
        return 2 * math.pi**0.5 * (math.pi - 3) / (4 - math.pi) ** 1.5

    def _kurtosis(self) -> float:
        return (32 - 3 * math.pi**2) / (4 - math.pi) ** 2 - 3

    def _mode(self) -> Array:
        return self.scale

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + 1 + (np.euler_gamma - math.log(2)) / 2
