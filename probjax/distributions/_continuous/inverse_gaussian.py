import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import positive
from probjax.distributions._base import Distribution, Param, Shape, divide, param, variates
from probjax.distributions._base.arithmetic import gauss_legendre
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.special import derivative, elementwise, forward_mode


class InverseGaussian(Distribution):
    """Inverse Gaussian (Wald) distribution, with mean ``loc``.

    Its density is in proportion to ``x^(-3/2) exp(-concentration (x - loc)² / (2 loc² x))``.
    SciPy's ``invgauss(loc / concentration, 0, concentration)``.
    """

    loc: Param = param(positive)
    concentration: Param = param(positive)
    support = positive

    def _standardize(self, x: Array) -> tuple[Array, Array]:
        root = jnp.sqrt(self.concentration / 2) * jax.lax.rsqrt(x)
        return root * divide(x - self.loc, self.loc), 2 * root

    def _sample(self, key: Array, shape: Shape) -> Array:
        # Michael, Schucany and Haas (1976): a squared normal fixes x / loc up to its reciprocal.
        first, second = jax.random.split(key)
        y = samplers.normal(first, shape, self.dtype) ** 2 * (self.loc / self.concentration / 2)
        ratio = 1 + y + jnp.sqrt(y) * jnp.sqrt(y + 2)
        above = variates.fine_uniform(second, shape, self.dtype) * (1 + ratio) < 1
        x = self.loc * jnp.where(above, ratio, 1 / ratio)
        return variates.at_fixed_cdf(self, jax.lax.stop_gradient(x))

    def _log_prob(self, x: Array) -> Array:
        z, _ = self._standardize(x)
        return jnp.log(self.concentration) / 2 - 1.5 * jnp.log(x) - HALF_LOG_2PI - z**2

    def _log_cdf(self, x: Array) -> Array:
        return _log_tail(*self._standardize(x), 0)

    def _log_sf(self, x: Array) -> Array:
        return _log_tail(*self._standardize(x), 1)

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return self.loc**2 * (self.loc / self.concentration)

    def _skewness(self) -> Array:
        return 3 * jnp.sqrt(self.loc / self.concentration)

    def _kurtosis(self) -> Array:
        return 15 * self.loc / self.concentration

    def _mode(self) -> Array:
        r = 1.5 * self.loc / self.concentration
        return self.loc / (jnp.hypot(1, r) + r)

    def _entropy(self) -> Array:
        # E[log(loc / x)] is the mean of log(1 + t loc / 2 concentration) over an exponential t,
        # found by the trapezoid rule in log t.
        log_t = jnp.linspace(-40, 4, 133, dtype=self.dtype)
        log_ratio = special.log_ratio(self.loc, 2 * self.concentration)
        terms = jnp.exp(log_t - jnp.exp(log_t)) * jax.nn.softplus(log_t + log_ratio[..., None])
        mean_log = jnp.log(self.loc) - terms.sum(-1) / 3
        return 1.5 * mean_log - jnp.log(self.concentration) / 2 + HALF_LOG_2PI + 0.5


@elementwise
@forward_mode
def _log_tail(z: Array, gap: Array, upper: Array) -> Array:
    """The tails are ``exp(-z²) (erfcx(∓z) ± erfcx(z + gap)) / 2``."""
    far = special.erfcx(z + gap)
    below = jnp.log((special.erfcx(-z) + far) / 2) - z**2
    # Over a short gap the difference cancels, and is the integral of a slope instead.
    nodes, weights = gauss_legendre(8, z.dtype, z.ndim)
    integral = -gap * (weights * derivative(special.erfcx)(z + nodes * gap)).sum(0)
    difference = jnp.where(gap < jnp.maximum(z, 1) / 2, integral, special.erfcx(z) - far)
    above = jnp.where(z < 1e18, jnp.log(difference / 2) - z**2, -(z**2))
    is_left = (z < 0) & (below < -math.log(2))
    smaller = jnp.where(is_left, below, above)
    return jnp.where(is_left == (upper == 0), smaller, special.log1mexp(smaller))
