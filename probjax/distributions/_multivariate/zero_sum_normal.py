import functools
import math

import jax.numpy as jnp
from jax import Array

from probjax import samplers
from probjax._checks import as_shape, check_count
from probjax._pytree import static
from probjax._sharing import original
from probjax.bijectors import ZeroSum
from probjax.constraints import Constraint, positive, zero_sum
from probjax.distributions._base import Distribution, Param, Shape, divide, param
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.special import sum_last


class ZeroSumNormal(Distribution):
    """Zero-sum normal: independent ``Normal(0, scale)`` entries, given that each axis sums to 0.

    A prior that makes group effects identifiable beside an intercept, as in PyMC and NumPyro. The
    density is over volume within that subspace.

    >>> ZeroSumNormal(2.0, (4,)).variance().tolist()
    [3.0, 3.0, 3.0, 3.0]
    """

    scale: Param = param(positive)
    sizes: Shape = static(alias="event_shape")

    def __post_init__(self) -> None:
        sizes = as_shape(self.sizes)
        if not sizes:
            raise ValueError("ZeroSumNormal: event_shape must have an axis, got ()")
        self._set(sizes=tuple(check_count(n, "event_shape", "ZeroSumNormal") for n in sizes))
        super().__post_init__()

    @property
    def event_shape(self) -> Shape:
        return self.sizes

    @property
    def support(self) -> Constraint:
        return zero_sum(len(self.sizes))

    @property
    def _dimension(self) -> int:
        return math.prod(n - 1 for n in self.sizes)

    def _over_event(self, x: Array, repeats: int = 1) -> Array:
        return jnp.expand_dims(x, range(-repeats * len(self.sizes), 0))

    def _sample(self, key: Array, shape: Shape) -> Array:
        onto = ZeroSum(len(self.sizes))
        noise = samplers.normal(key, onto.inverse_shape(shape), self.dtype)
        return self._over_event(self.scale) * onto(noise)

    def _log_prob(self, x: Array) -> Array:
        scale = original(self.scale)
        squares = sum_last(divide(x, self._over_event(scale)) ** 2, len(self.sizes))
        return -squares / 2 - self._dimension * (jnp.log(scale) + HALF_LOG_2PI)

    def _mean(self) -> Array:
        return jnp.zeros(self.sizes, self.dtype)

    def _mode(self) -> Array:
        return self._mean()

    def _variance(self) -> Array:
        return self._over_event(self.scale**2 * (self._dimension / math.prod(self.sizes)))

    def _covariance(self) -> Array:
        centerings = [jnp.eye(n, dtype=self.dtype) - 1 / n for n in self.sizes]
        unit = functools.reduce(jnp.kron, centerings).reshape(self.sizes * 2)
        return self._over_event(self.scale**2, 2) * unit

    def _entropy(self) -> Array:
        return self._dimension * (jnp.log(self.scale) + HALF_LOG_2PI + 0.5)
