"""The base of families that a link function, such as the logarithm, makes symmetric."""

import jax.numpy as jnp
from jax import Array

from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, param
from probjax.distributions._continuous.symmetric import Symmetric


class Linked(Distribution):
    """``_link(x)`` increases, and follows ``_latent``. By default the link is the logarithm."""

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)

    @property
    def _latent(self) -> Symmetric:
        raise NotImplementedError

    def _link(self, x: Array) -> Array:
        return jnp.log(x)

    def _inverse_link(self, z: Array) -> Array:
        return jnp.exp(z)

    def _log_cdf(self, x: Array) -> Array:
        return self._latent._log_cdf(self._link(x))

    def _log_sf(self, x: Array) -> Array:
        return self._latent._log_sf(self._link(x))

    def _log_tails_around(self, a: Array, b: Array) -> tuple[Array, Array]:
        support = self._range("cdf")

        def link(x: Array) -> Array:
            below, above = x <= support.low, x >= support.high
            z = self._link(jnp.where(below | above, 0.5, x))
            return jnp.where(below, -jnp.inf, jnp.where(above, jnp.inf, z))

        return self._latent._log_tails_around(link(a), link(b))

    def _icdf(self, p: Array) -> Array:
        return self._inverse_link(self._latent._icdf(p))

    def _isf(self, p: Array) -> Array:
        return self._inverse_link(self._latent._isf(p))
