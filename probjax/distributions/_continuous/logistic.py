import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._base.arithmetic import log_logistic_density
from probjax.distributions._continuous.symmetric import Symmetric


class Logistic(Symmetric):
    """Logistic distribution: CDF ``sigmoid((x - loc) / scale)``; SciPy's ``logistic``."""

    def _standard_log_prob(self, z: Array) -> Array:
        return log_logistic_density(z)

    def _standard_log_cdf(self, z: Array) -> Array:
        return jax.nn.log_sigmoid(z)

    def _standard_icdf(self, p: Array) -> Array:
        return special.probs_to_logits(p)

    def _variance(self) -> Array:
        return (math.pi * self.scale) ** 2 / 3

    def _stddev(self) -> Array:
        return math.pi / math.sqrt(3) * self.scale

    def _kurtosis(self) -> float:
        return 1.2

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + 2
