"""The base of families whose mean and mode are their location."""

from jax import Array

from probjax.constraints import real
from probjax.distributions._base.batched import Param, param
from probjax.distributions._base.distribution import Distribution


class Centered(Distribution):
    loc: Param = param(real)

    def _mean(self) -> Array:
        return self.loc

    def _mode(self) -> Array:
        return self.loc
