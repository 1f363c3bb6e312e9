import math

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import nonnegative
from probjax.distributions._base import Shape, quadrature, variates
from probjax.distributions._base.arithmetic import log_limit_at_zero, moment_beyond
from probjax.distributions._continuous.linked import Linked
from probjax.distributions._continuous.logistic import Logistic
from probjax.samplers import quarter_sine


class LogLogistic(Linked):
    """Log-logistic (Fisk) distribution: ``exp`` of ``Logistic(loc, scale)``.

    SciPy's ``fisk(1 / scale, 0, exp(loc))``.
    """

    support = nonnegative

    @property
    def _latent(self) -> Logistic:
        return Logistic(self.loc, self.scale, validate_args=False)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return variates.scaled_exp(1, self._latent._sample(key, shape))

    def _log_prob(self, x: Array) -> Array:
        log_x = jnp.log(jnp.where(x == 0, 1, x))
        limit = log_limit_at_zero(1 / self.scale, -self.loc)
        return jnp.where(x == 0, limit, self._latent._log_prob(log_x) - log_x)

    def _mean(self) -> Array:
        s = jnp.where(self.scale < 1, self.scale, 0.25)
        mean = jnp.exp(self.loc) * (math.pi * s / quarter_sine(2 * jnp.where(s < 0.5, s, 1 - s)))
        return jnp.where(self.scale < 1, mean, jnp.inf)

    def _variance(self) -> Array:
        # It is mean² (tan(b) / b - 1) at b = π scale, with sin(b) - b cos(b) as a series.
        s = jnp.where(self.scale < 0.5, self.scale, 0.25)
        terms = [(-1) ** n * (2 * n + 2) / math.factorial(2 * n + 3) for n in range(11)]
        excess = special.polynomial(terms, (math.pi * s) ** 2) / quarter_sine(1 - 2 * s)
        spread = (math.pi * s * self._replace(scale=s)._mean()) ** 2 * excess
        return jnp.where(self.scale < 0.5, spread, jnp.inf)

    def _skewness(self) -> Array:
        return moment_beyond(3, 1 / self.scale, lambda index: _standardized_moment(1 / index, 3))

    def _kurtosis(self) -> Array:
        return moment_beyond(
            4, 1 / self.scale, lambda index: _standardized_moment(1 / index, 4) - 3
        )

    def _mode(self) -> Array:
        s = jnp.where(self.scale < 1, self.scale, 0.25)
        return jnp.where(self.scale < 1, jnp.exp(self.loc - 2 * s * jnp.arctanh(s)), 0)

    def _entropy(self) -> Array:
        return self._latent._entropy() + self.loc


def _standardized_moment(scale: Array, order: int) -> Array:
    """By quadrature about the median: the closed form cancels at a small scale."""
    integrate = Logistic(jnp.zeros_like(scale), validate_args=False)._integrator(
        -math.inf, math.inf
    )
    return quadrature.standardized_moment(
        lambda f: integrate(lambda z: f(special.expm1_over(z, scale))), order
    )
