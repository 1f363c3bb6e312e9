import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import (
    positive,
)
from probjax.distributions import _standard_gamma
from probjax.distributions._batched import Param, param
from probjax.distributions._distribution import Distribution


class FisherSnedecor(Distribution):
    """The ratio of ``Chi2(df1) / df1`` to ``Chi2(df2) / df2``; SciPy's ``f``."""

    df1: Param = param(positive)
    df2: Param = param(positive)
    support = positive

    @property
    def _shapes(self) -> tuple[Array, Array]:
        return self.df1 / 2, self.df2 / 2

    def _logit(self, x: Array) -> Array:
        """Is the logit of a Beta variable with those shapes."""
        return special.log_ratio(x, self.df2 / self.df1)

    def _log_prob(self, x: Array) -> Array:
        return special.log_beta_kernel(*self._shapes, self._logit(x)) - jnp.log(x)

    def _log_cdf(self, x: Array) -> Array:
        return special.log_betainc_logit(*self._shapes, self._logit(x))

    def _log_sf(self, x: Array) -> Array:
        a, b = self._shapes
        return special.log_betainc_logit(b, a, -self._logit(x))

    def _icdf(self, p: Array) -> Array:
        a, b = self._shapes
        return jnp.exp(special.log_ratio(b, a) + special.betaincinv_logit(a, b, p))

    def _isf(self, p: Array) -> Array:
        a, b = self._shapes
        return jnp.exp(special.log_ratio(b, a) - special.betaincinv_logit(b, a, p))

    def _mean(self) -> Array:
        n = jnp.where(self.df2 > 2, self.df2, 3)
        return jnp.where(self.df2 > 2, n / (n - 2), jnp.inf)

    def _variance(self) -> Array:
        m, n = self.df1, jnp.where(self.df2 > 4, self.df2, 5)
        return jnp.where(
            self.df2 > 4, 2 * (n / (n - 2)) ** 2 * (1 + (n - 2) / m) / (n - 4), jnp.inf
        )

    def _mode(self) -> Array:
        return jnp.maximum(self.df1 - 2, 0) / self.df1 * self.df2 / (self.df2 + 2)

    def _entropy(self) -> Array:
        a, b = self._shapes
        mean_log = special.log_minus_digamma(b) - special.log_minus_digamma(a)
        return _standard_gamma.entropy_of_log_ratio(a, b) + mean_log
