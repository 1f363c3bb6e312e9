import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape
from probjax.constraints import one_hot
from probjax.distributions._base.arithmetic import safe_multiply
from probjax.distributions._base.probs import ClassProbs
from probjax.distributions._multivariate.proportions import one_hot_covariance, one_hot_variance


class OneHotCategorical(ClassProbs):
    """A float vector of zeros with a one in place ``k``, with probability ``probs[..., k]``.

    >>> OneHotCategorical(probs=[0.2, 0.5, 0.3]).mode().tolist()
    [0.0, 1.0, 0.0]
    """

    support = one_hot

    @property
    def event_shape(self) -> Shape:
        return (self.num_classes,)

    @property
    def dtype(self) -> np.dtype:
        return self._float_dtype

    def _encode(self, index: Array) -> Array:
        return jax.nn.one_hot(index, self.num_classes, dtype=self.dtype)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._encode(self._sample_class(key, shape[:-1]))

    def _log_prob(self, x: Array) -> Array:
        return safe_multiply(x, self.logits).sum(-1)

    def _mean(self) -> Array:
        return self.probs

    def _variance(self) -> Array:
        return one_hot_variance(self.probs)

    def _covariance(self) -> Array:
        return one_hot_covariance(self.probs)

    def _mode(self) -> Array:
        return self._encode(self._given.argmax(-1))

    def _entropy(self) -> Array:
        return self._class_entropy()

    def _enumerate_support(self) -> Array:
        return jnp.eye(self.num_classes)
