"""Widens a regressor's predictions at input values that no training row comes near.

Every draw of a small network goes on in a straight line past the data, so the draws can agree and
all be wrong. Here the slope along an input is uncertain over the gap to that input's nearest
training value: by a multiple of its own size, and as far as it varies among the training rows.
A linear effect is therefore extrapolated as it is, and nothing changes amid the data.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._promotion import standard_promotion
from probjax.sklearn._network import Parameters, regression

_MEAN_DOUBT = 2.0  # That multiple is exponential over the draws, so some stay nearly as they were.


class Extrapolation:
    """What the training rows ``x`` cover, and the ``slopes`` of the fit at some of them."""

    def __init__(self, x: np.ndarray, slopes: np.ndarray) -> None:
        self.values = [np.unique(column) for column in x.T]
        size = np.sqrt(np.mean(slopes**2, 0))
        self.nonlinearity = slopes.std(0) / np.where(size > 0, size, 1)

    def gaps(self, x: np.ndarray) -> np.ndarray:
        """Each value's distance to the nearest one seen, times its input's nonlinearity."""
        gaps = np.empty_like(x)
        for i, (seen, new) in enumerate(zip(self.values, x.T, strict=True)):
            above = np.searchsorted(seen, new)
            neighbors = seen.take([above - 1, above], mode="clip")
            gaps[:, i] = np.abs(neighbors - new).min(0)
        return gaps * self.nonlinearity


@jax.jit
@standard_promotion
def mean_slopes(draws: Parameters, gain: Array, x: Array) -> Array:
    return jax.vmap(lambda w: _slopes(w, x, gain))(draws).mean(0)


@jax.jit
@standard_promotion
def widened(draws: Parameters, gain: Array, x: Array, gaps: Array) -> tuple[Array, Array, Array]:
    """The parameters of a Student's t for each row and draw."""

    def one(w: Parameters, doubt: Array) -> tuple[Array, Array, Array]:
        df, loc, scale = regression(w, x, gain)
        error = doubt * jnp.linalg.norm(_slopes(w, x, gain) * gaps, axis=1)
        return df, loc, jnp.hypot(scale, error)

    count = len(draws["last"])
    doubts = -_MEAN_DOUBT * jnp.log((jnp.arange(count, dtype=x.dtype) + 0.5) / count)
    return jax.vmap(one, out_axes=1)(draws, doubts)


def _slopes(w: Parameters, x: Array, gain: Array) -> Array:
    return jax.grad(lambda x: regression(w, x, gain)[1].sum())(x)
