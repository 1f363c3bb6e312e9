"""The base of families whose two halves have one shape and two scales, and meet at the mode."""

from jax import Array

from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, param


class TwoPiece(Distribution):
    """A family gives its lower tail at ``loc`` 0. The upper one is that with the scales swapped."""

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    support = real

    @property
    def _sides(self) -> tuple[Array, Array]:
        """The scales to the left and to the right."""
        raise NotImplementedError

    @staticmethod
    def _log_mass_below(x: Array, left: Array, right: Array) -> Array:
        raise NotImplementedError

    @staticmethod
    def _with_mass_below(p: Array, left: Array, right: Array) -> Array:
        raise NotImplementedError

    def _log_cdf(self, x: Array) -> Array:
        return self._log_mass_below(x - self.loc, *self._sides)

    def _log_sf(self, x: Array) -> Array:
        return self._log_mass_below(self.loc - x, *self._sides[::-1])

    def _icdf(self, p: Array) -> Array:
        return self.loc + self._with_mass_below(p, *self._sides)

    def _isf(self, p: Array) -> Array:
        return self.loc - self._with_mass_below(p, *self._sides[::-1])

    def _mode(self) -> Array:
        return self.loc
