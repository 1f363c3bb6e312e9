import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers, special
from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, Shape, divide, param, safe_log
from probjax.distributions._continuous.cauchy import Cauchy, arccot

_LOG_NORMALIZER = math.log(2 * math.pi**3) / 2
_ENTROPY = 2.1098718360616475  # At scale 1, by quadrature.


class Horseshoe(Distribution):
    """Horseshoe prior for sparsity: ``Normal(0, s)`` with ``s ~ HalfCauchy(scale)``.

    From Carvalho, Polson and Scott (2010). ``s`` is integrated out exactly, not by their bounds.
    The density has a pole at 0, and tails too heavy for a mean.
    """

    scale: Param = param(positive, default=1.0)
    support = real

    def _sample(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        local = Cauchy(jnp.zeros((), self.dtype), validate_args=False)._sample(first, shape)
        return self.scale * (local * samplers.normal(second, shape, self.dtype))

    def _log_prob(self, x: Array) -> Array:
        size, log_scale = jnp.where(x == 0, 1, jnp.abs(x)), jnp.log(self.scale)
        return jnp.where(x == 0, jnp.inf, _log_density(jnp.log(size) - log_scale) - log_scale)

    def _log_cdf(self, x: Array) -> Array:
        z = divide(x, self.scale)
        tail = _tail(jnp.where(z < 0, -z, z))
        return jnp.where(z < 0, safe_log(tail), jnp.log1p(-tail))

    def _log_sf(self, x: Array) -> Array:
        return self._log_cdf(-x)

    def _invert_tail(self, p: Array, *, upper: bool) -> Array:
        # The CDF rounds to a half on a short interval, of which the search would give the start.
        return jnp.where(p == 0.5, 0, super()._invert_tail(p, upper=upper))

    def _mean(self) -> Array:
        return jnp.full_like(self.scale, jnp.nan)

    _variance = _skewness = _kurtosis = _mean

    def _mode(self) -> Array:
        return jnp.zeros_like(self.scale)

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + _ENTROPY


def _log_density(log_z: Array) -> Array:
    return special.log_scaled_exp1(2 * log_z - math.log(2)) - _LOG_NORMALIZER


@special.with_partials(
    lambda _, z: -jnp.exp(_log_density(jnp.log(jnp.maximum(z, jnp.finfo(z.dtype).tiny))))
)
def _tail(z: Array) -> Array:
    """The mass above ``z >= 0``: a Cauchy's tail, averaged over a half-normal scale."""
    # The trapezoid rule, in a variable in which the weights decay double-exponentially.
    u = np.arange(-3.75, 2.5, {32: 1 / 8, 64: 1 / 32}[special.float_bits(z)])
    scales = np.exp(u - np.exp(-u))
    weights = np.exp(-(scales**2) / 2) * scales * (1 + np.exp(-u))
    rule = np.reshape([scales, weights / (math.pi * weights.sum())], (2, -1, *[1] * z.ndim))
    scale, weight = jnp.asarray(rule, z.dtype)
    return jnp.where(z == 0, 0.5, (weight * arccot(z / scale)).sum(0))
