import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape, check_count
from probjax._pytree import static
from probjax.constraints import Constraint, independent
from probjax.distributions._distribution import Distribution, check_distribution_type


class Independent(Distribution):
    """``base`` with its last ``ndims`` batch axes taken as part of one value.

    >>> from probjax import Normal
    >>> d = Independent(Normal(jnp.zeros((5, 3)), 1.0), 1)
    >>> d.batch_shape, d.event_shape
    ((5,), (3,))
    """

    base: Distribution
    ndims: int = static()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_distribution_type(self.base, "Independent: base")
        check_count(self.ndims, "ndims", "Independent", minimum=0)
        if self.ndims > len(self.base.batch_shape):
            raise ValueError(
                "Independent: ndims must be at most the rank of the base's batch shape "
                f"{self.base.batch_shape}, got {self.ndims}"
            )

    @property
    def batch_shape(self) -> Shape:
        shape = self.base.batch_shape
        return shape[: len(shape) - self.ndims]

    @property
    def event_shape(self) -> Shape:
        return self.base.batch_shape[len(self.batch_shape) :] + self.base.event_shape

    @property
    def support(self) -> Constraint:
        return independent(self.base.support, self.ndims)

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def has_grad(self) -> bool:
        return self.base.has_grad

    def _fill_ignored(self, x: Array) -> Array:
        return self.base._fill_ignored(x)

    def _sum(self, x: Array) -> Array:
        return x.sum(range(-self.ndims, 0))

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.base.sample(key, self._sample_shape(shape))

    def _sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        x, log_prob = self.base.sample_and_log_prob(key, self._sample_shape(shape))
        return x, self._sum(log_prob)

    def _log_prob(self, x: Array) -> Array:
        return self._sum(self.base.log_prob(x))

    # The cumulative hooks are reached only with ndims = 0.

    def _log_cdf(self, x: Array) -> Array:
        return self.base.log_cdf(x)

    def _log_sf(self, x: Array) -> Array:
        return self.base.log_sf(x)

    def _mean(self) -> Array:
        return self.base.mean()

    def _variance(self) -> Array:
        return self.base.variance()

    def _stddev(self) -> Array:
        return self.base.stddev()

    def _mode(self) -> Array:
        return self.base.mode()

    def _entropy(self) -> Array:
        return self._sum(self.base.entropy())

    def _covariance(self) -> Array:
        count, size = math.prod(self.event_shape[: self.ndims]), math.prod(self.base.event_shape)
        blocks = self.base.covariance().reshape(*self.batch_shape, count, size, 1, size)
        matrix = jnp.where(jnp.eye(count, dtype=bool)[:, None, :, None], blocks, 0)
        return matrix.reshape(self.batch_shape + self.event_shape * 2)
