import math

import jax.numpy as jnp
from jax import Array

from probjax.distributions._continuous.cauchy import arccot
from probjax.distributions._continuous.symmetric import Symmetric
from probjax.samplers import quarter_sine


class SoftLaplace(Symmetric):
    """Hyperbolic secant distribution, a smooth Laplace: density ∝ ``1 / cosh((x - loc) / scale)``.

    SciPy's ``hypsecant``.
    """

    def _standard_log_prob(self, z: Array) -> Array:
        size = jnp.where(z < 0, -z, z)
        return math.log(2 / math.pi) - size - jnp.log1p(jnp.exp(-2 * size))

    def _standard_log_cdf(self, z: Array) -> Array:
        size = jnp.where(z < 0, -z, z)
        tail = 2 / math.pi * arccot(jnp.exp(jnp.minimum(size, 20)))
        beyond = jnp.where(size > 20, 20 - size, 0)  # There the tail is an exponential.
        return jnp.where(z < 0, jnp.log(tail) + beyond, jnp.log1p(-tail * jnp.exp(beyond)))

    def _standard_icdf(self, p: Array) -> Array:
        # It is asinh(tan(π (p - 1/2))), with the tangent as in `Cauchy`.
        cosine = quarter_sine(2 * jnp.where(p < 0.5, p, 1 - p))
        sine = quarter_sine(jnp.where(p < 0.5, 1 - 2 * p, 2 * p - 1))
        size = jnp.log1p((sine + sine * sine / (1 + cosine)) / cosine)
        return jnp.where(p < 0.5, -size, size)

    def _variance(self) -> Array:
        return self._stddev() ** 2

    def _stddev(self) -> Array:
        return math.pi / 2 * self.scale

    def _kurtosis(self) -> float:
        return 2.0

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + math.log(2 * math.pi)
