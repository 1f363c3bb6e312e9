"""The base of location-scale families that are symmetric about their location."""

import jax.numpy as jnp
from jax import Array

from probjax.constraints import positive, real
from probjax.distributions._base import Centered, Param, Shape, divide, param, variates


class Symmetric(Centered):
    """A family gives its formulas at ``loc`` 0 and ``scale`` 1."""

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    support = real

    def _standard_log_prob(self, z: Array) -> Array:
        raise NotImplementedError

    def _standard_log_cdf(self, z: Array) -> Array:
        raise NotImplementedError

    def _standard_icdf(self, p: Array) -> Array:
        raise NotImplementedError

    def _sample(self, key: Array, shape: Shape) -> Array:
        side, u = variates.uniform_pair(key, shape, self.dtype)
        z = jnp.sign(side) * self._standard_icdf(u / 2)
        reach = jnp.finfo(z.dtype).max / 4 / jnp.maximum(self.scale, 1)  # Heavy tails overflow.
        return self.loc + self.scale * jnp.clip(z, -reach, reach)

    def _log_prob(self, x: Array) -> Array:
        return self._standard_log_prob(divide(x - self.loc, self.scale)) - jnp.log(self.scale)

    def _log_cdf(self, x: Array) -> Array:
        return self._standard_log_cdf(divide(x - self.loc, self.scale))

    def _log_sf(self, x: Array) -> Array:
        return self._standard_log_cdf(-divide(x - self.loc, self.scale))

    def _log_tails_around(self, a: Array, b: Array) -> tuple[Array, Array]:
        # An upper tail is the lower tail at the mirror image, so each bound needs only one.
        side = jnp.where(b - self.loc < self.loc - a, 1, -1)
        mirrored = self._replace(loc=side * self.loc)
        ends = jnp.where(side > 0, b, -a), jnp.where(side > 0, a, -b)
        return mirrored.log_cdf(ends[0]), mirrored.log_cdf(ends[1])

    def _skewness(self) -> Array | float:
        return 0.0

    def _icdf(self, p: Array) -> Array:
        return self.loc + self.scale * self._standard_icdf(p)

    def _isf(self, p: Array) -> Array:
        return self.loc - self.scale * self._standard_icdf(p)
