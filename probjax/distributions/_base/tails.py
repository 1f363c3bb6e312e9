"""The base of families that compute the logs of the CDF and the survival function together."""

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._base.distribution import Distribution


class BothTails(Distribution):
    """Derives the larger tail from the smaller, which is the more exact."""

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        """The logs of the mass below ``x`` and above it."""
        raise NotImplementedError

    def _log_cdf(self, x: Array) -> Array:
        return _from_smaller_tail(*self._log_tails(x))

    def _log_sf(self, x: Array) -> Array:
        return _from_smaller_tail(*self._log_tails(x)[::-1])


def _from_smaller_tail(log_share: Array, log_rest: Array) -> Array:
    large = log_share > log_rest
    return jnp.where(large, special.log1mexp(jnp.where(large, log_rest, -1)), log_share)
