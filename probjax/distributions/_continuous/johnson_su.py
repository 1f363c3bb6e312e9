import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.bijectors import increasing_root
from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._base.arithmetic import log1p_square
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.distributions._continuous.normal_integrals import split_rule

_FAR = 1e18  # Its square is in range, and 1 is as nothing beside it.


class JohnsonSU(Distribution):
    """Johnson's SU: ``skewness + tailweight asinh((x - loc) / scale)`` is a standard normal.

    SciPy's ``johnsonsu``. A positive ``skewness`` lengthens the left tail, and a small
    ``tailweight`` both.
    """

    slant: Param = param(real, alias="skewness")
    tailweight: Param = param(positive)
    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    support = real

    def _to_normal(self, x: Array) -> Array:
        return self.slant + self.tailweight * _asinh(x - self.loc, self.scale)

    def _from_normal(self, z: Array) -> Array:
        half = (z - self.slant) / self.tailweight / 2  # The sinh alone may overflow.
        return self.loc + 2 * self.scale * jnp.sinh(half) * jnp.cosh(half)

    def _sample(self, key: Array, shape: Shape) -> Array:
        w = (samplers.normal(key, shape, self.dtype) - self.slant) / self.tailweight
        reach = jnp.log(jnp.finfo(w.dtype).max / 4 / jnp.maximum(self.scale, 1))
        return self.loc + self.scale * jnp.sinh(jnp.clip(w, -reach, reach))

    def _log_prob(self, x: Array) -> Array:
        z, log_peak = self._to_normal(x), special.log_ratio(self.tailweight, self.scale)
        return log_peak - HALF_LOG_2PI - (z * z + log1p_square(x - self.loc, self.scale)) / 2

    def _log_cdf(self, x: Array) -> Array:
        return special.log_ndtr(self._to_normal(x))

    def _log_sf(self, x: Array) -> Array:
        return special.log_ndtr(-self._to_normal(x))

    def _icdf(self, p: Array) -> Array:
        return self._from_normal(special.ndtri(p))

    def _isf(self, p: Array) -> Array:
        return self._from_normal(-special.ndtri(p))

    @property
    def _moment_terms(self) -> tuple[Array, Array, Array]:
        """Johnson's (1949) ``ω``, ``ω - 1`` and ``Ω``."""
        t = (1 / self.tailweight) ** 2
        return jnp.exp(t), jnp.expm1(t), self.slant / self.tailweight

    def _mean(self) -> Array:
        w, _, angle = self._moment_terms
        return self.loc - self.scale * jnp.where(angle == 0, angle, jnp.sqrt(w) * jnp.sinh(angle))

    def _variance(self) -> Array:
        w, excess, angle = self._moment_terms
        return self.scale**2 * excess * (w * jnp.cosh(2 * angle) + 1) / 2

    def _skewness(self) -> Array:
        w, excess, angle = self._moment_terms
        third = w * (w + 2) * jnp.sinh(3 * angle) + 3 * jnp.sinh(angle)
        return -jnp.sqrt(w * excess / 2) * third / (w * jnp.cosh(2 * angle) + 1) ** 1.5

    def _kurtosis(self) -> Array:
        # The fourth cumulant, with its factor ω - 1 taken out.
        w, excess, angle = self._moment_terms
        first = w * w * (((w + 3) * w + 6) * w + 6) * jnp.cosh(4 * angle)
        fourth = first + 4 * w * (w + 3) * jnp.cosh(2 * angle) - 3 * excess
        return excess * fourth / (2 * (w * jnp.cosh(2 * angle) + 1) ** 2)

    def _mode(self) -> Array:
        a, b = self.slant, self.tailweight
        return self.loc + self.scale * jnp.sinh(
            increasing_root(lambda w: jnp.tanh(w) + b * (a + b * w), a)
        )

    def _entropy(self) -> Array:
        z, weights = split_rule(self.slant)
        w = (z - self.slant) / self.tailweight
        log_cosh = (weights * jnp.logaddexp(w, -w)).sum(0) - math.log(2)
        return special.log_ratio(self.scale, self.tailweight) + HALF_LOG_2PI + 0.5 + log_cosh


def _slope(_: Array, x: Array, scale: Array) -> Array:
    y = x / scale
    return jnp.where(jnp.abs(y) > _FAR, 1 / jnp.abs(x), jax.lax.rsqrt(1 + y * y) / scale)


@special.with_partials(_slope, lambda value, x, scale: -x * _slope(value, x, scale) / scale)
def _asinh(x: Array, scale: Array) -> Array:
    """``asinh(x / scale)``, in operations that fuse and with slopes that do not overflow."""
    size = jnp.abs(x / scale)
    rise = size + size * size / (1 + jnp.sqrt(1 + size * size))
    value = jnp.log1p(jnp.where(size > _FAR, size, rise)) + jnp.where(size > _FAR, math.log(2), 0)
    return jnp.where(x < 0, -value, value)
