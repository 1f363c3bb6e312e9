import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape
from probjax.constraints import Constraint, boolean
from probjax.distributions._batched import Param, param
from probjax.distributions._composite import Wrapper


class Masked(Wrapper):
    """``base`` with a ``log_prob`` and entropy of 0 wherever ``mask`` is false.

    Values there are ignored, even NaN, so it suits missing data and padding. Draws, moments and the
    mode are those of ``base``. It is not normalised, so it has no CDF. To mask entries of one
    value, wrap it in ``Independent``.

    >>> from probjax import Exponential
    >>> Masked(Exponential(1.0), [True, False]).log_prob([2.0, jnp.nan]).tolist()
    [-2.0, 0.0]
    """

    mask: Param = param(boolean)

    @property
    def support(self) -> Constraint:
        return self.base.support

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def has_grad(self) -> bool:
        return self.base.has_grad

    def _keep(self, x: Array) -> Array:
        return jnp.where(self.mask == 0, 0, x)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.base.sample(key, self._sample_shape(shape))

    def _sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        x, log_prob = self.base.sample_and_log_prob(key, self._sample_shape(shape))
        return x, self._keep(log_prob)

    def _log_prob(self, x: Array) -> Array:
        return self._keep(self.base.log_prob(x))

    def _mean(self) -> Array:
        return self.base.mean()

    def _variance(self) -> Array:
        return self.base.variance()

    def _stddev(self) -> Array:
        return self.base.stddev()

    def _covariance(self) -> Array:
        return self.base.covariance()

    def _mode(self) -> Array:
        return self.base.mode()

    def _entropy(self) -> Array:
        return self._keep(self.base.entropy())

    def _fill_ignored(self, x: Array) -> Array:
        ignored = jnp.expand_dims(self.mask == 0, range(-len(self.event_shape), 0))
        x = self.base._fill_ignored(x).astype(jnp.result_type(self._float_dtype, x))
        return jnp.where(ignored, jax.lax.stop_gradient(self.support.feasible_like(x)), x)
