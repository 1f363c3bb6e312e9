import jax.numpy as jnp
from jax import Array

from probjax.bijectors import straight_through
from probjax.distributions._base import Shape
from probjax.distributions._multivariate.one_hot_categorical import OneHotCategorical


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """One-hot categorical distribution with the straight-through estimator (Bengio et al., 2013).

    Samples have the derivative of ``probs``. That gradient is biased: it is no reparameterization,
    so ``has_grad`` is false, and ``empirical_kl`` does not use it.
    """

    def _sample(self, key: Array, shape: Shape) -> Array:
        return straight_through(jnp.broadcast_to(self.probs, shape), super()._sample(key, shape))

    def _sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        x = super()._sample(key, shape)
        return straight_through(jnp.broadcast_to(self.probs, shape), x), self._log_prob(x)
