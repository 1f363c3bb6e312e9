import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers, special
from probjax._checks import check_count
from probjax._jaxpr import fused
from probjax._pytree import alias, static
from probjax._sharing import original
from probjax.constraints import corr_cholesky, positive
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._multivariate.matrices import diagonal_matrix


class LKJBase(Distribution):
    """What a correlation matrix and its Cholesky factor share."""

    dim: int = static()
    concentration: Param = param(positive, default=1.0)

    def __post_init__(self) -> None:
        check_count(self.dim, "dim", type(self).__name__)
        super().__post_init__()

    @property
    def event_shape(self) -> Shape:
        return (self.dim, self.dim)

    @property
    def _shapes(self) -> tuple[Array, Array]:
        """Rows are independent. After the first, a squared diagonal entry is ``Beta(a, b)``."""
        b = jnp.arange(1, self.dim, dtype=self.dtype) / 2
        return self.concentration[..., None] + ((self.dim - 1) / 2 - b), b

    @property
    def _log_peak(self) -> Array:
        # Row k adds lgamma(a + k / 2) - lgamma(a), which is that of row k - 2 plus log(a).
        a, k = self._shapes[0], np.arange(1, self.dim)
        repeats = ((self.dim + 1 - k) // 2).astype(a.dtype)
        first = special.lgamma_difference(a[..., :1], 0.5).sum(-1) * (self.dim // 2)
        rest = special.row_sum(repeats[1:] * jnp.log(a[..., 1:]))
        return first + rest - self.dim * (self.dim - 1) / 4 * math.log(math.pi)

    def _sample_factor(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        log_y = samplers.log_gamma(first, self._shapes[0], (*shape[:-2], self.dim - 1))
        log_y = jnp.maximum(log_y, 1.8 * math.log(jnp.finfo(self.dtype).tiny))
        rows = jnp.tril(samplers.normal(second, shape, self.dtype), -1)
        rows += _diagonal_after(1, math.sqrt(2) * jnp.exp(log_y / 2))
        return rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)

    @property
    def _spread(self) -> Array:
        """The variance of an entry below the diagonal."""
        return 1 / (2 * self.concentration[..., None, None] + (self.dim - 1))

    def _mode(self) -> Array:
        return jnp.where(self.concentration[..., None, None] >= 1, jnp.eye(self.dim), jnp.nan)


class LKJCholesky(LKJBase):
    """LKJ distribution of the Cholesky factor of a correlation matrix.

    The matrix has a density in proportion to ``det^(concentration - 1)`` (Lewandowski, Kurowicka
    and Joe, 2009). The factor's density is over its entries below the diagonal. The mode is NaN for
    a ``concentration`` below 1.
    """

    support = corr_cholesky
    _sample = alias("_sample_factor")

    def _log_prob(self, x: Array) -> Array:
        d = self._replace(concentration=original(self.concentration))
        return d._log_peak + special.row_sum((d._shapes[0] - 1) * log_square_diagonal(x))

    def _diagonal_moments(self) -> tuple[Array, Array]:
        """The mean square of each diagonal entry, and the log of its mean over the root of that."""
        a, b = self._shapes
        ends = jnp.stack([a, a + b])
        # lgamma(x + 1/2) - lgamma(x) - log(x) / 2, which tends to -1/8x + 1/192x³.
        remainder = special.stirling_error(ends + 0.5) - special.stirling_error(ends)
        low, high = ends * special.log1pmx(0.5 / ends) + remainder
        u, v = 1 / jnp.maximum(ends, 1)
        series = -b * u * v * (1 / 8 - (u**2 + u * v + v**2) / 192)
        return a / (a + b), jnp.where(a > 100, series, low - high)

    def _mean(self) -> Array:
        square, gap = self._diagonal_moments()
        return _diagonal_after(1, jnp.sqrt(square) * jnp.exp(gap))

    def _variance(self) -> Array:
        square, gap = self._diagonal_moments()
        below = jnp.tri(self.dim, k=-1, dtype=self.dtype)
        return below * self._spread + _diagonal_after(0, -square * jnp.expm1(2 * gap))

    def _covariance(self) -> Array:
        # Rows are independent, and the sign of each entry below the diagonal is a fair coin.
        flat = self._variance().reshape(*self.batch_shape, self.dim**2)
        return diagonal_matrix(flat).reshape(self.batch_shape + self.event_shape * 2)

    def _entropy(self) -> Array:
        a, b = self._shapes
        return ((a - 1) * special.digamma_difference(a, b)).sum(-1) - self._log_peak


def log_square_diagonal(tril: Array) -> Array:
    """After the first entry, of a factor whose rows have length 1."""
    rest = special.row_sum(jnp.tril(tril, -1)[..., 1:, :-1] ** 2)
    return _log_square(special.diagonal(tril)[..., 1:], rest)


@fused
def _log_square(entry: Array, rest: Array) -> Array:
    """An entry near 1 has lost the digits that the ``rest`` of its row's squares still have."""
    return jnp.where(rest < 0.5, jnp.log1p(-rest), 2 * jnp.log(entry))


def _diagonal_after(first: float, rest: Array) -> Array:
    return diagonal_matrix(jnp.insert(rest, 0, first, -1))
