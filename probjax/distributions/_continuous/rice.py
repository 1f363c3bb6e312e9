import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.bijectors import increasing_root
from probjax.constraints import nonnegative, positive
from probjax.distributions._base import (
    ByCentralMoments,
    Param,
    Shape,
    divide,
    param,
    safe_log,
)
from probjax.distributions._base.arithmetic import gauss_legendre
from probjax.distributions._continuous.normal_integrals import tail_rule
from probjax.special import derivative, elementwise, with_partials, zero_partial


class Rice(ByCentralMoments):
    """Rice (Rician) distribution: the norm of a normal point in the plane, as in MRI magnitudes.

    The point's mean lies at ``distance`` from the origin, and each coordinate has the standard
    deviation ``scale``. SciPy's ``rice(distance / scale, 0, scale)``.
    """

    distance: Param = param(nonnegative)
    scale: Param = param(positive, default=1.0)
    support = nonnegative

    @property
    def _ratio(self) -> Array:
        return divide(self.distance, self.scale)

    def _standardize(self, x: Array) -> tuple[Array, Array, Array]:
        return divide(x, self.scale), divide(x - self.distance, self.scale), self._ratio

    def _sample(self, key: Array, shape: Shape) -> Array:
        along, across = self.scale * samplers.normal(key, (2, *shape), self.dtype)
        return jnp.hypot(self.distance + along, across)

    def _log_prob(self, x: Array) -> Array:
        z, offset, b = self._standardize(x)
        return safe_log(x) - 2 * jnp.log(self.scale) + _log_bessel(b, z) - offset * (offset / 2)

    def _log_cdf(self, x: Array) -> Array:
        return _log_tail(*self._standardize(x), 0)

    def _log_sf(self, x: Array) -> Array:
        return _log_tail(*self._standardize(x), 1)

    def _rule(self) -> tuple[Array, Array, Array]:
        """Nodes ``(x - distance) / scale`` along a first axis, their masses and log-densities.

        The moments have closed forms too, but the central ones cancel at a large distance.
        """
        b = self._ratio
        nodes, weights = gauss_legendre(2 * special.float_bits(b), b.dtype, b.ndim)
        before = jnp.minimum(b, 9)
        rise = (before + 9) * nodes**2  # The square smooths the logarithm at 0.
        z, offset = (b - before) + rise, rise - before
        log_density = jnp.log(z) + _log_bessel(b, z) - offset**2 / 2
        mass = weights * nodes * jnp.exp(log_density)
        return offset, mass / mass.sum(0), log_density

    def _central_moment(self, order: int) -> Array:
        """In units of ``scale``."""
        offset, mass, _ = self._rule()
        return (mass * (offset - (mass * offset).sum(0)) ** order).sum(0)

    def _mean(self) -> Array:
        offset, mass, _ = self._rule()
        return self.distance + self.scale * (mass * offset).sum(0)

    def _variance(self) -> Array:
        return self.scale**2 * self._central_moment(2)

    def _mode(self) -> Array:
        b = self._ratio
        slope = derivative(_log_bessel, 1)
        return self.scale * increasing_root(lambda z: z - b - 1 / z - slope(b, z), b, low=0)

    def _entropy(self) -> Array:
        _, mass, log_density = self._rule()
        return jnp.log(self.scale) - (mass * log_density).sum(0)


def _log_bessel(b: Array, z: Array) -> Array:
    return special.log_bessel_i0e(jnp.minimum(b * z, jnp.finfo(z.dtype).max))


@elementwise
@with_partials(None, None, None, zero_partial)
@jax.jit
def _log_tail(z: Array, offset: Array, b: Array, upper: Array) -> Array:
    """Marcum's Q function or its complement. The smaller is integrated outwards from ``z``."""
    above = offset * (z + b) > 2 * math.log(2)
    side = jnp.where(above, 1, -1)
    d, weights, log_unit = tail_rule(side * offset, jnp.where(above, jnp.inf, z))
    t = z + side * d
    tail = log_unit + jnp.log((weights * t * jnp.exp(_log_bessel(b, t))).sum(0))
    tail = jnp.where(log_unit > -jnp.inf, tail, -jnp.inf)
    return jnp.where(above == (upper == 1), tail, special.log1mexp(tail))
