import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.bijectors import increasing_root
from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, Shape, divide, param, variates
from probjax.distributions._base.arithmetic import gauss_legendre, log_add_exp
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.special import derivative, elementwise, forward_mode, with_partials, zero_partial


class ExponentiallyModifiedGaussian(Distribution):
    """Ex-Gaussian of reaction times: the sum of ``Normal(loc, scale)`` and ``Exponential(rate)``.

    SciPy's ``exponnorm(1 / (rate scale), loc, scale)``.
    """

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    rate: Param = param(positive, default=1.0)
    support = real

    def _standardize(self, x: Array) -> tuple[Array, Array]:
        return divide(x - self.loc, self.scale), self.rate * self.scale

    def _sample(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        delay = divide(variates.exponential(first, shape, self.dtype), self.rate)
        return self.loc + (self.scale * samplers.normal(second, shape, self.dtype) + delay)

    def _log_prob(self, x: Array) -> Array:
        return jnp.log(self.rate) + _log_pending(*self._standardize(x))

    def _log_cdf(self, x: Array) -> Array:
        return _log_tail(*self._standardize(x), 0)

    def _log_sf(self, x: Array) -> Array:
        return _log_tail(*self._standardize(x), 1)

    def _mean(self) -> Array:
        return self.loc + 1 / self.rate

    def _variance(self) -> Array:
        return self._stddev() ** 2

    def _stddev(self) -> Array:
        return jnp.hypot(self.scale, 1 / self.rate)

    def _skewness(self) -> Array:
        return 2 / (self.rate * self._stddev()) ** 3

    def _kurtosis(self) -> Array:
        return 6 / (self.rate * self._stddev()) ** 4

    def _mode(self) -> Array:
        u = self.rate * self.scale
        return self.loc + self.scale * increasing_root(lambda z: -derivative(_log_pending)(z, u), u)

    def _entropy(self) -> Array:
        # The trapezoid rule in asinh(z / 4), which is even over the peak and geometric in the tail.
        u = self.rate * self.scale
        end = jax.lax.stop_gradient(jnp.arcsinh(2.5 + 10 / u))
        v = jnp.linspace(-1.6, end, 4 * special.float_bits(u), dtype=u.dtype)
        log_density = _log_pending(*jnp.broadcast_arrays(4 * jnp.sinh(v), u))
        mass = jnp.exp(log_density) * jnp.cosh(v)
        return -(mass * log_density).sum(0) / mass.sum(0) - jnp.log(self.rate)


@forward_mode
@jax.jit
def _log_pending(z: Array, u: Array) -> Array:
    """The log-probability that the normal part is below ``z`` and the sum, of rate ``u``, above."""
    w = z - u
    hazard = special.normal_tail_hazard(jnp.where(w < 0, -w, w))
    early = -z * (z / 2) - HALF_LOG_2PI - jnp.log(hazard)
    late = u * (u / 2 - z) + jnp.log1p(-jnp.exp(-w * (w / 2) - HALF_LOG_2PI) / hazard)
    return jnp.where(w < 0, early, late)


@elementwise
@with_partials(None, None, zero_partial)
@jax.jit
def _log_tail(z: Array, u: Array, upper: Array) -> Array:
    pending, begun = _log_pending(z, u), special.log_ndtr(z)
    above = log_add_exp(special.log_ndtr(-z), pending)
    # The CDF is the difference of those two. Where they are close, the log of their ratio is the
    # integral of the normal's hazard less its argument.
    nodes, weights = gauss_legendre(special.float_bits(z) // 5, z.dtype, z.ndim)
    t = nodes * u - z
    excess = jnp.where(t < 0, derivative(special.log_ndtr)(-t) - t, special.normal_hazard_excess(t))
    hazards = special.normal_tail_hazard(u - z) / special.normal_tail_hazard(-z)
    direct = jnp.where(z < 0, jnp.log(hazards), begun - pending)
    gap = jnp.where(u < jnp.maximum(-z / 2, 1), u * (weights * excess).sum(0), direct)
    below = jnp.where(begun > -jnp.inf, begun + special.log1mexp(-gap), begun)
    is_above = above < -math.log(2)
    smaller = jnp.where(is_above, above, below)
    return jnp.where(is_above == (upper == 1), smaller, special.log1mexp(smaller))
