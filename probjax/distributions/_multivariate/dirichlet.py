import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax.constraints import independent, positive, simplex
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._continuous import standard_gamma
from probjax.distributions._multivariate import proportions


class Dirichlet(Distribution):
    """Dirichlet distribution: density ∝ ``prod(x^(concentration - 1))`` on the simplex.

    SciPy's ``dirichlet``. The mode is NaN if several faces are poles, or the density is flat.
    """

    concentration: Param = param(independent(positive, 1))
    support = simplex

    @property
    def event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    @property
    def _total(self) -> Array:
        return self.concentration.sum(-1, keepdims=True)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.dirichlet(key, self.concentration, shape[:-1])

    def _log_prob(self, x: Array) -> Array:
        # Independent gamma variables, given that their sum is at its mean.
        a, total = proportions.with_total(self.concentration), self._total
        x = jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1)
        inner = jnp.where(x == 0, 1, x)
        log_x = jnp.log(inner)
        terms = standard_gamma.log_kernel(a, total * inner, jnp.log(total) + log_x) - log_x
        terms = jnp.where(x == 0, jnp.where(a < 1, jnp.inf, jnp.log(total) - total * x), terms)
        return jnp.where(((x == 0) & (a > 1)).any(-1), -jnp.inf, proportions.less_total(terms))

    def _mean(self) -> Array:
        return self.concentration / self._total

    def _variance(self) -> Array:
        return proportions.one_hot_variance(self._mean()) / (self._total + 1)

    def _covariance(self) -> Array:
        return proportions.one_hot_covariance(self._mean()) / (self._total[..., None] + 1)

    def _mode(self) -> Array:
        a = self.concentration
        if a.shape[-1] == 1:
            return jnp.ones_like(a)
        excess = jnp.maximum(a - 1, 0)
        excess = jnp.where((a > 1).any(-1, keepdims=True), excess, a == 1)
        undefined = ((a < 1).sum(-1) > 1) | (a == 1).all(-1)
        return jnp.where(undefined[..., None], jnp.nan, excess / excess.sum(-1, keepdims=True))

    def _entropy(self) -> Array:
        a = self.concentration
        mean_log = -special.digamma_difference(a, proportions.sum_of_others(a)).sum(-1)
        return (
            proportions.less_total(standard_gamma.entropy_of_log(proportions.with_total(a)))
            + mean_log
        )
