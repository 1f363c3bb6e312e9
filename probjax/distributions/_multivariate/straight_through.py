import jax
from jax import Array

from probjax._checks import Shape
from probjax.distributions._multivariate.one_hot_categorical import OneHotCategorical


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """A ``OneHotCategorical`` whose samples have the derivative of ``probs``.

    This straight-through estimator is biased: it is no reparameterisation, so ``has_grad`` is
    false, and ``empirical_kl`` does not use it.
    """

    def _sample(self, key: Array, shape: Shape) -> Array:
        return _with_slope_of(super()._sample(key, shape), self.probs)

    def _sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        x = super()._sample(key, shape)
        return _with_slope_of(x, self.probs), self._log_prob(x)


@jax.custom_jvp
def _with_slope_of(x: Array, probs: Array) -> Array:
    """Exactly ``x``, which ``x + probs - stop_gradient(probs)`` is not."""
    return x


@_with_slope_of.defjvp
def _jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _with_slope_of(*primals), tangents[0] + tangents[1]
