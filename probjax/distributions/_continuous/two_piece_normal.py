import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax._jaxpr import broadcast_like
from probjax.constraints import positive
from probjax.distributions._base import Param, Shape, divide, param, variates
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.distributions._continuous.two_piece import TwoPiece


class TwoPieceNormal(TwoPiece):
    """Two-piece (split) normal distribution: halves of two normals that meet at the mode ``loc``.

    Their scales are ``scale / skewness`` to the left and ``scale * skewness`` to the right
    (Fernández and Steel 1998).
    """

    slant: Param = param(positive, default=1.0, alias="skewness")

    @property
    def _sides(self) -> tuple[Array, Array]:
        return self.scale / self.slant, self.scale * self.slant

    def _sample(self, key: Array, shape: Shape) -> Array:
        # By inversion, since choosing a side and then a size would bias the gradient.
        side, u = variates.uniform_pair(key, shape, self.dtype)
        left, right = self._sides
        side, left, right = broadcast_like([side, left, right], [side, left, right])
        near, far = jnp.where(side < 0, left, right), jnp.where(side < 0, right, left)
        return self.loc - jnp.sign(side) * self._with_mass_below(u / 2, near, far)

    def _log_prob(self, x: Array) -> Array:
        left, right = self._sides
        z = divide(x - self.loc, jnp.where(x < self.loc, left, right))
        return -z * (z / 2) - (jnp.log((left + right) / 2) + HALF_LOG_2PI)

    @staticmethod
    def _log_mass_below(x: Array, left: Array, right: Array) -> Array:
        own, other = jnp.where(x < 0, left, right), jnp.where(x < 0, right, left)
        z = divide(jnp.where(x < 0, -x, x), own)
        # The masses outwards and inwards from x. The smaller one gives both logarithms.
        log_outer = special.log_ndtr(-z) + jnp.log(2 * own / (left + right))
        inner = (other + own * jax.lax.erf(z / math.sqrt(2))) / (left + right)
        smaller = jnp.where(inner < 0.5, jnp.log(inner), log_outer)
        return jnp.where((inner < 0.5) == (x < 0), special.log1mexp(smaller), smaller)

    @staticmethod
    def _with_mass_below(p: Array, left: Array, right: Array) -> Array:
        p, left, right = broadcast_like([p, left, right], [p, left, right])
        past = p + (p - 1) * (left / right)  # The share of the right half that lies below.
        is_left, is_near = past < 0, (past >= 0) & (past < 0.5)
        own = jnp.where(is_left, left, right)
        z = special.ndtri(jnp.where(is_left, p, 1 - p) * ((left + right) / (2 * own)))
        near = math.sqrt(2) * jax.lax.erf_inv(jnp.where(is_near, past, 0))
        return own * jnp.where(is_left, z, jnp.where(is_near, near, -z))

    def _mean(self) -> Array:
        left, right = self._sides
        return self.loc + math.sqrt(2 / math.pi) * (right - left)

    def _variance(self) -> Array:
        left, right = self._sides
        return (1 - 2 / math.pi) * (right - left) ** 2 + left * right

    @property
    def _shares(self) -> tuple[Array, Array]:
        """The difference of the scales and their product, in units of the standard deviation."""
        left, right = (side / self._stddev() for side in self._sides)
        return right - left, left * right

    def _skewness(self) -> Array:
        gap, product = self._shares
        return math.sqrt(2 / math.pi) * gap * ((4 / math.pi - 1) * gap**2 + product)

    def _kurtosis(self) -> Array:
        gap, product = self._shares
        return gap**2 * (8 * (math.pi - 3) / math.pi**2 * gap**2 + (3 - 8 / math.pi) * product)

    def _entropy(self) -> Array:
        return jnp.log(sum(self._sides) / 2) + HALF_LOG_2PI + 0.5
