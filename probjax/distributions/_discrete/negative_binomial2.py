import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import IntervalSet, nonnegative, nonnegative_integer
from probjax.distributions._base import Param, Shape, param
from probjax.distributions._base.arithmetic import reciprocal
from probjax.distributions._discrete.summation import Summed


class NegativeBinomial2(Summed):
    """Negative binomial by its mean (NB2): variance ``mean + mean² / concentration``.

    It is the overdispersed Poisson of count regression, and is ``Poisson(mean)`` at an infinite
    ``concentration``. SciPy's ``nbinom(concentration, concentration / (concentration + mean))``.

    >>> float(NegativeBinomial2(3.0, 2.0).variance())
    7.5
    """

    loc: Param = param(nonnegative, alias="mean")
    concentration: Param = param(IntervalSet(0, math.inf, open_low=True, text="positive"))
    support = nonnegative_integer

    @property
    def _shape(self) -> Array:
        """``concentration``, but no larger than where rounding hides all trace of it."""
        most = jax.lax.stop_gradient(1 + self.loc) / jnp.finfo(self._float_dtype).eps ** 2
        return jnp.where(self.concentration > most, most, self.concentration)

    @property
    def _odds(self) -> Array:
        return self.loc / self._shape

    @property
    def _last_count(self) -> Array:
        return jnp.floor(self.loc + 12 * self._stddev() + 60 * (1 + self._odds))

    def _sample(self, key: Array, shape: Shape) -> Array:
        rate_key, count_key = jax.random.split(key)
        return samplers.poisson(
            count_key, samplers.gamma(rate_key, self._shape, shape) * self._odds
        )

    def _log_prob(self, x: Array) -> Array:
        impossible = (self.loc == 0) & (x > 0)
        count = jnp.where(impossible, 0, x)
        log_prob = special.log_negative_binomial(count, self.loc, self._shape)
        return jnp.where(impossible, -jnp.inf, log_prob)

    def _log_cdf(self, x: Array) -> Array:
        odds = jnp.where(self._odds == 0, 1, self._odds)
        value = special.log_betainc_odds(self._shape, x + 1, reciprocal(odds))
        return jnp.where(self._odds == 0, jnp.where(x == 0, -self.loc, 0), value)

    def _log_sf(self, x: Array) -> Array:
        odds = jnp.where(self._odds == 0, 1, self._odds)
        value = special.log_betainc_odds(x + 1, self._shape, odds)
        return jnp.where(self._odds == 0, self._log_prob(x + 1), value)

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return self.loc * (1 + self._odds)

    def _skewness(self) -> Array:
        return (1 + 2 * self._odds) / self._stddev()

    def _kurtosis(self) -> Array:
        return 6 / self._shape + 1 / self._variance()

    def _mode(self) -> Array:
        return jnp.floor(jnp.maximum(self.loc - self._odds, 0))
