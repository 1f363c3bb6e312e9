import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers
from probjax._checks import check_count
from probjax._pytree import static
from probjax._sharing import original
from probjax.constraints import positive, real_vector
from probjax.distributions._base import Distribution, Param, Shape, divide, param
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.special import row_sum


class NormalInnovations(Distribution):
    """A series in which each value is a linear function of those before it, plus normal noise."""

    scale: Param = param(positive, default=1.0)
    num_steps: int = static(default=1)
    support = real_vector

    def __post_init__(self) -> None:
        self._set(num_steps=check_count(self.num_steps, "num_steps", type(self).__name__))
        super().__post_init__()

    @property
    def event_shape(self) -> Shape:
        return (self.num_steps,)

    def _innovations(self, x: Array) -> Array:
        raise NotImplementedError

    def _driven_by(self, innovations: Array) -> Array:
        """The inverse of ``_innovations``."""
        raise NotImplementedError

    @property
    def _log_normalizer(self) -> Array:
        return self.num_steps * (jnp.log(original(self.scale)) + HALF_LOG_2PI)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._driven_by(self.scale[..., None] * samplers.normal(key, shape, self.dtype))

    def _score_arrays(self, x: Array, dtype: np.dtype) -> Array:
        return nan_unless_valid(
            self._prepare_shared(dtype)._log_prob(x.astype(dtype)), self._validity()
        )

    def _log_prob(self, x: Array) -> Array:
        """Checks the support in the same pass."""
        z = divide(self._innovations(jnp.where(jnp.isinf(x), 0, x)), self.scale[..., None])
        return -row_sum(jnp.where(jnp.isinf(x), jnp.inf, z**2)) / 2 - self._log_normalizer

    def _mean(self) -> Array:
        return self._driven_by(jnp.zeros(self.num_steps, self.dtype))

    _mode = _mean

    def _entropy(self) -> Array:
        return self._log_normalizer + self.num_steps / 2


def padded(x: Array, before: int, after: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])


class GaussianRandomWalk(NormalInnovations):
    """Gaussian random walk: the running sums of ``num_steps`` draws of ``Normal(0, scale)``.

    >>> GaussianRandomWalk(2.0, 3).variance().tolist()
    [4.0, 8.0, 12.0]
    """

    @property
    def _times(self) -> Array:
        return jnp.arange(1, self.num_steps + 1, dtype=self.dtype)

    def _innovations(self, x: Array) -> Array:
        return x - padded(x[..., :-1], 1, 0)

    def _driven_by(self, innovations: Array) -> Array:
        return innovations.cumsum(-1)

    def _variance(self) -> Array:
        return self.scale[..., None] ** 2 * self._times

    def _covariance(self) -> Array:
        return self.scale[..., None, None] ** 2 * jnp.minimum(self._times[:, None], self._times)
