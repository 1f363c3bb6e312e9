from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._pytree import alias
from probjax.constraints import Constraint, multinomial, nonnegative_integer
from probjax.distributions._base import ClassProbs, Distribution, Param, Shape, param
from probjax.distributions._discrete.binomial import Binomial
from probjax.distributions._multivariate.proportions import one_hot_covariance, one_hot_variance


class MultinomialBase(Distribution):
    """Counts of classes in ``total_count`` draws, whose covariance is a multiple of one draw's."""

    if TYPE_CHECKING:

        @property
        def total_count(self) -> Array: ...

    _probs = alias("probs")
    _dispersion = alias("total_count")  # The multiple.

    @property
    def support(self) -> Constraint:
        return multinomial(self.total_count)

    def _mean(self) -> Array:
        return self.total_count[..., None] * self._probs

    def _variance(self) -> Array:
        return self._dispersion[..., None] * one_hot_variance(self._probs)

    def _covariance(self) -> Array:
        return self._dispersion[..., None, None] * one_hot_covariance(self._probs)


class Multinomial(ClassProbs, MultinomialBase):
    """Multinomial distribution: class counts in ``total_count`` draws; SciPy's ``multinomial``."""

    total_count: Param = param(nonnegative_integer, default=1)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.multinomial(key, self.total_count, self.probs, shape[:-1])

    def _log_prob(self, x: Array) -> Array:
        # Independent Poisson counts, given their sum. A rare class's probability may underflow.
        n, rare = self.total_count, (self.logits < -40) & (x > 0)
        log_rate = jnp.where(rare, self.logits, 0) + jnp.log(jnp.where(rare, n[..., None], 1))
        common = special.log_poisson(x, jnp.where(rare, 1, self._mean()))
        terms = jnp.where(rare, x * log_rate - jax.lax.lgamma(x + 1), common)
        return terms.sum(-1) - special.log_poisson(n, n)

    def _entropy(self) -> Array:
        # As in `_log_prob`, each class has a term, and its count alone is binomial.
        n, means = self.total_count, self._mean()
        counts = Binomial(n[..., None], probs=self.probs, validate_args=False)
        terms = counts._expect(lambda count, *_: special.log_poisson(count, means))
        return special.log_poisson(n, n) - terms.sum(-1)
