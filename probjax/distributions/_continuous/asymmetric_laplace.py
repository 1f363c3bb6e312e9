import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import positive, real
from probjax.distributions._base import Distribution, Param, divide, param


class AsymmetricLaplace(Distribution):
    """Asymmetric Laplace distribution, with exponential tails of two scales.

    They are ``scale * asymmetry`` to the left and ``scale / asymmetry`` to the right. SciPy's
    ``laplace_asymmetric(asymmetry, loc, scale)``.
    """

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    asymmetry: Param = param(positive, default=1.0)
    support = real

    @property
    def _sides(self) -> tuple[Array, Array]:
        return self.scale * self.asymmetry, self.scale / self.asymmetry

    def _log_prob(self, x: Array) -> Array:
        left, right = self._sides
        return divide(x - self.loc, jnp.where(x < self.loc, left, -right)) - jnp.log(left + right)

    def _log_cdf(self, x: Array) -> Array:
        return _log_mass_below(x - self.loc, *self._sides)

    def _log_sf(self, x: Array) -> Array:
        return _log_mass_below(self.loc - x, *self._sides[::-1])

    def _icdf(self, p: Array) -> Array:
        return self.loc + _quantile(p, *self._sides)

    def _isf(self, p: Array) -> Array:
        return self.loc - _quantile(p, *self._sides[::-1])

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

    def _mode(self) -> Array:
        return self.loc

    def _entropy(self) -> Array:
        left, right = self._sides
        return 1 + jnp.log(left + right)


def _log_mass_below(x: Array, left: Array, right: Array) -> Array:
    log_above = -divide(jnp.where(x < 0, 1, x), right) - jnp.log1p(left / right)
    return jnp.where(x < 0, divide(x, left) - jnp.log1p(right / left), special.log1mexp(log_above))


def _quantile(p: Array, left: Array, right: Array) -> Array:
    falling = jnp.log(p) + jnp.log1p(right / left)
    return jnp.where(
        falling < 0, left * falling, -right * (jnp.log1p(-p) + jnp.log1p(left / right))
    )
