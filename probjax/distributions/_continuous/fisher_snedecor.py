import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax._checks import eagerly
from probjax._jaxpr import fused
from probjax.constraints import Constraint, interval, nonnegative
from probjax.distributions._base import Distribution, Param, Shape, param, variates
from probjax.distributions._base.arithmetic import log_limit_at_zero, moment_beyond, where_needed
from probjax.distributions._continuous import standard_gamma
from probjax.distributions._continuous.degrees_of_freedom import degrees_of_freedom
from probjax.distributions._continuous.gamma import Gamma
from probjax.distributions._continuous.inverse_gamma import InverseGamma


class FisherSnedecor(Distribution):
    """F-distribution: the ratio of ``Chi2(df1) / df1`` to ``Chi2(df2) / df2``; SciPy's ``f``.

    One of the two may be infinite, which makes its factor 1.
    """

    df1: Param = param(degrees_of_freedom)
    df2: Param = param(degrees_of_freedom)
    support = nonnegative

    def _further_constraints(self) -> dict[str, Constraint]:
        with eagerly():
            most = jnp.where(self.df1 == jnp.inf, jnp.finfo(self.df1.dtype).max, jnp.inf)
        return {"df2": interval(0, most)._replace(text="finite if df1 is infinite")}

    @property
    def _shapes(self) -> tuple[Array, Array]:
        a, b = (jnp.where(df == jnp.inf, 1, df / 2) for df in (self.df1, self.df2))
        return a, b

    def _unless_limit(self, value: Array, method: str, *args: Array) -> Array:
        """``value``, or the result of a method of the one factor that is left."""

        def limit() -> Array:
            a, b = self._shapes
            factors = Gamma(a, a, validate_args=False), InverseGamma(b, b, validate_args=False)
            above, below = (getattr(d, method)(*args) for d in factors)
            return jnp.where(self.df2 == jnp.inf, above, below)

        return where_needed(self.df1 + self.df2 == jnp.inf, limit, value)

    def _logit(self, x: Array) -> Array:
        """Is the logit of a Beta variable with those shapes."""
        a, b = self._shapes
        return special.log_ratio(x, b / a)

    def _sample(self, key: Array, shape: Shape) -> Array:
        shapes = jnp.stack([jax.lax.broadcast_to_rank(a, len(shape)) for a in self._shapes])
        above, below = variates.log_unit_gamma(key, shapes, (2, *shape))
        log_x = jnp.where(self.df1 == jnp.inf, 0, above) - jnp.where(self.df2 == jnp.inf, 0, below)
        return variates.scaled_exp(1, log_x)

    def _log_prob(self, x: Array) -> Array:
        return self._unless_limit(_log_density(*self._shapes, x), "log_prob", x)

    def _log_cdf(self, x: Array) -> Array:
        value = special.log_betainc_logit(*self._shapes, self._logit(x))
        return self._unless_limit(value, "log_cdf", x)

    def _log_sf(self, x: Array) -> Array:
        a, b = self._shapes
        return self._unless_limit(special.log_betainc_logit(b, a, -self._logit(x)), "log_sf", x)

    def _icdf(self, p: Array) -> Array:
        a, b = self._shapes
        value = jnp.exp(special.log_ratio(b, a) + special.betaincinv_logit(a, b, p))
        return self._unless_limit(value, "icdf", p)

    def _isf(self, p: Array) -> Array:
        a, b = self._shapes
        value = jnp.exp(special.log_ratio(b, a) - special.betaincinv_logit(b, a, p))
        return self._unless_limit(value, "isf", p)

    def _mean(self) -> Array:
        return jnp.where(self.df2 > 2, 1 + 2 / jnp.where(self.df2 > 2, self.df2 - 2, 1), jnp.inf)

    def _variance(self) -> Array:
        m, n = self.df1, jnp.where(self.df2 > 4, self.df2, 5)
        spread = 2 * (1 + 2 / (n - 2)) ** 2 * (1 / m + (1 + 2 / m) / (n - 4))
        return jnp.where(self.df2 > 4, spread, jnp.inf)

    # In the reciprocals of the degrees of freedom, either of which may be 0.

    def _skewness(self) -> Array:
        def formula(half: Array) -> Array:
            u, v = 1 / self.df1, 0.5 / half
            ratio = 8 * (1 - 4 * v) / (v + u * (1 - 2 * v))
            return (2 * v + u * (1 - 2 * v)) / (1 - 6 * v) * jnp.sqrt(ratio)

        return moment_beyond(3, self.df2 / 2, formula)

    def _kurtosis(self) -> Array:
        def formula(half: Array) -> Array:
            u, v = 1 / self.df1, 0.5 / half
            w = u * (1 - 2 * v)
            excess = v * (5 - 22 * v) + (1 - 4 * v) * w * (w / (v + w))
            return 12 * excess / ((1 - 6 * v) * (1 - 8 * v))

        return moment_beyond(4, self.df2 / 2, formula)

    def _mode(self) -> Array:
        return jnp.maximum(1 - 2 / self.df1, 0) / (1 + 2 / self.df2)

    def _entropy(self) -> Array:
        a, b = self._shapes
        mean_log = special.log_minus_digamma(b) - special.log_minus_digamma(a)
        return self._unless_limit(standard_gamma.entropy_of_log_ratio(a, b) + mean_log, "entropy")


@fused
def _log_density(a: Array, b: Array, x: Array) -> Array:
    inside = special.log_beta_kernel(a, b, special.log_ratio(x, b / a)) - jnp.log(x)
    return jnp.where(x == 0, log_limit_at_zero(a, -(1 + 1 / b) * x), inside)
