import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.bijectors import increasing_root
from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, Shape, divide, param, safe_multiply
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.distributions._continuous.normal_integrals import tail_rule
from probjax.special import derivative, elementwise, forward_mode


class SkewNormal(Distribution):
    """Skew normal (Azzalini 1985): density ``2 φ(z) Φ(skewness z) / scale``.

    Here ``z = (x - loc) / scale``. SciPy's ``skewnorm(skewness, loc, scale)``.
    """

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    slant: Param = param(real, default=0.0, alias="skewness")
    support = real

    @property
    def _standard_mean(self) -> Array:
        return math.sqrt(2 / math.pi) * self.slant / jnp.hypot(1, self.slant)

    def _sample(self, key: Array, shape: Shape) -> Array:
        folded, plain = samplers.normal(key, (2, *shape), self.dtype)
        norm = jnp.hypot(1, self.slant)
        return self.loc + self.scale * (self.slant / norm * jnp.abs(folded) + plain / norm)

    def _log_prob(self, x: Array) -> Array:
        z = divide(x - self.loc, self.scale)
        log_peak = math.log(2) - HALF_LOG_2PI - jnp.log(self.scale)
        return log_peak - z * (z / 2) + special.log_ndtr(safe_multiply(self.slant, z))

    def _log_cdf(self, x: Array) -> Array:
        return _log_below(divide(x - self.loc, self.scale), self.slant)

    def _log_sf(self, x: Array) -> Array:
        return _log_below(divide(self.loc - x, self.scale), -self.slant)

    def _mean(self) -> Array:
        return self.loc + self.scale * self._standard_mean

    def _variance(self) -> Array:
        return self._stddev() ** 2

    def _stddev(self) -> Array:
        return self.scale * jnp.sqrt(1 - self._standard_mean**2)

    def _skewness(self) -> Array:
        m = self._standard_mean
        return (2 - math.pi / 2) * m**3 / (1 - m * m) ** 1.5

    def _kurtosis(self) -> Array:
        m = self._standard_mean
        return 2 * (math.pi - 3) * m**4 / (1 - m * m) ** 2

    def _mode(self) -> Array:
        a = self.slant
        z = increasing_root(lambda z: z - a * derivative(special.log_ndtr)(a * z), a)
        return self.loc + self.scale * z

    def _entropy(self) -> Array:
        # A normal's, less what |z| tells about the sign of z.
        norm = jnp.hypot(1, self.slant)
        y, weights, log_unit = tail_rule(jnp.zeros_like(norm))
        w = self.slant / norm * y
        log_p = special.log_ndtr(jnp.stack([w, -w]))
        doubt = -(weights * jnp.exp(log_p + w * w / 2 + log_unit) * log_p).sum((0, 1))
        sign_entropy = math.sqrt(2 / math.pi) * doubt / norm
        return jnp.log(self.scale) + (HALF_LOG_2PI + 0.5 - math.log(2)) + sign_entropy


@elementwise
@forward_mode
@jax.jit
def _log_below(z: Array, slant: Array) -> Array:
    """The log of the CDF, ``Φ(z) - 2 T(z, slant)`` with Owen's T, as sums that do not cancel."""
    h, a = (jnp.where(x < 0, -x, x) for x in (z, slant))
    # The thin tail beyond h is the integral of 2 φ(x) Φ(-a x), a normal density over a hazard.
    norm = jnp.hypot(1, a)
    d, weights, log_unit = tail_rule(h * norm)
    mass = (weights / special.normal_tail_hazard(a * h + a / norm * d)).sum(0)
    thin = jnp.where(log_unit > -jnp.inf, log_unit + jnp.log(mass / (math.pi * norm)), -jnp.inf)
    both = math.log(2) + special.log_ndtr(-h)
    thick = both + jnp.log1p(-jnp.exp(jnp.where(thin < both, jnp.minimum(thin - both, -0.5), -1)))
    left, right = jnp.where(slant < 0, thick, thin), jnp.where(slant < 0, thin, thick)
    middle = jax.lax.erf(h / math.sqrt(2))
    past_zero = jnp.where(right < -1, special.log1mexp(right), jnp.log(middle + jnp.exp(left)))
    return jnp.where(z < 0, left, past_zero)
