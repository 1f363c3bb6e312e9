"""The base of families that have a rule of their own for every central moment."""

from jax import Array

from probjax.distributions._base.distribution import Distribution


class ByCentralMoments(Distribution):
    """Derives the variance, the skewness and the kurtosis."""

    def _central_moment(self, order: int) -> Array:
        raise NotImplementedError

    def _variance(self) -> Array:
        return self._central_moment(2)

    def _skewness(self) -> Array:
        return self._central_moment(3) / self._central_moment(2) ** 1.5

    def _kurtosis(self) -> Array:
        return self._central_moment(4) / self._central_moment(2) ** 2 - 3
