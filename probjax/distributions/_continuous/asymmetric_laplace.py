import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import positive
from probjax.distributions._base import Param, divide, param
from probjax.distributions._continuous.two_piece import TwoPiece


class AsymmetricLaplace(TwoPiece):
    """Asymmetric Laplace distribution, with exponential tails of two scales.

    They are ``scale * asymmetry`` to the left and ``scale / asymmetry`` to the right. SciPy's
    ``laplace_asymmetric(asymmetry, loc, scale)``.
    """

    asymmetry: Param = param(positive, default=1.0)

    @property
    def _sides(self) -> tuple[Array, Array]:
        return self.scale * self.asymmetry, self.scale / self.asymmetry

    def _log_prob(self, x: Array) -> Array:
        left, right = self._sides
        return divide(x - self.loc, jnp.where(x < self.loc, left, -right)) - jnp.log(left + right)

    @staticmethod
    def _log_mass_below(x: Array, left: Array, right: Array) -> Array:
        log_above = -divide(jnp.where(x < 0, 1, x), right) - jnp.log1p(left / right)
        return jnp.where(
            x < 0, divide(x, left) - jnp.log1p(right / left), special.log1mexp(log_above)
        )

    @staticmethod
    def _with_mass_below(p: Array, left: Array, right: Array) -> Array:
        falling = jnp.log(p) + jnp.log1p(right / left)
        return jnp.where(
            falling < 0, left * falling, -right * (jnp.log1p(-p) + jnp.log1p(left / right))
        )

    def _mean(self) -> Array:
        left, right = self._sides
        return self.loc + (right - left)

    def _variance(self) -> Array:
        left, right = self._sides
        return left**2 + right**2

    def _skewness(self) -> Array:
        left, right = (side / jnp.hypot(*self._sides) for side in self._sides)
        return 2 * (right**3 - left**3)

    def _kurtosis(self) -> Array:
        left, right = (side / jnp.hypot(*self._sides) for side in self._sides)
        return 6 * (right**4 + left**4)

    def _entropy(self) -> Array:
        left, right = self._sides
        return 1 + jnp.log(left + right)
