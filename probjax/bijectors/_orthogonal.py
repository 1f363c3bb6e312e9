"""Orthogonal maps of vectors: they keep lengths, and their log-determinant is 0."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import fft

from probjax._checks import Shape
from probjax.bijectors._bijector import check_event_shape
from probjax.bijectors._linear import Linear
from probjax.constraints import Constraint, independent, real


class _Orthogonal(Linear):
    def _rotate(self, x: Array, *, inverse: bool) -> Array:
        raise NotImplementedError

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._rotate(x, inverse=False), jnp.zeros((), x.dtype)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._rotate(y, inverse=True), jnp.zeros((), y.dtype)


class DiscreteCosine(_Orthogonal):
    """Discrete cosine transform (DCT) of type II; SciPy's ``dct(x, norm="ortho")``.

    It nearly decorrelates a smooth time series, which helps mean-field inference and MCMC.

    >>> float(DiscreteCosine()([1.0, 1.0, 1.0, 1.0])[0])
    2.0
    """

    def _rotate(self, x: Array, *, inverse: bool) -> Array:
        return (fft.idct if inverse else fft.dct)(x, norm="ortho") if x.size else x


class Haar(_Orthogonal):
    """Haar wavelet transform of a vector of any length, with the coarsest coefficient first.

    At each scale, an entry that has no partner is kept as it is, after that scale's differences.

    >>> Haar()([3.0, 3.0, 1.0, 1.0]).round(4).tolist()
    [4.0, 2.0, 0.0, 0.0]
    """

    def _rotate(self, x: Array, *, inverse: bool) -> Array:
        half = x.shape[-1] // 2
        if not half:
            return x
        pairs, rest = x[..., : 2 * half], x[..., 2 * half :]
        if inverse:
            coarse = self._rotate(pairs[..., :half], inverse=True)
            pairs = jnp.stack(_butterfly(coarse, pairs[..., half:]), -1).reshape(pairs.shape)
            return jnp.concatenate([pairs, rest], -1)
        coarse, fine = _butterfly(pairs[..., ::2], pairs[..., 1::2])
        return jnp.concatenate([self._rotate(coarse, inverse=False), fine, rest], -1)


class Householder(_Orthogonal):
    """Householder flow (Tomczak and Welling, 2016): a reflection along each row of ``vectors``.

    ``vectors`` has shape ``(..., k, n)``, and a row of zeros does nothing. Any orthogonal matrix
    of size ``n`` is a product of at most ``n`` reflections.

    >>> Householder([[1.0, 0.0]])([3.0, 4.0]).tolist()
    [-3.0, 4.0]
    """

    vectors: Any

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"vectors": independent(real, 2)}

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, self.vectors.shape[-1:])
        return shape

    def _rotate(self, x: Array, *, inverse: bool) -> Array:
        def reflect(x: Array, v: Array) -> tuple[Array, None]:
            square = jnp.maximum((v * v).sum(-1, keepdims=True), 0.5)  # At least 1, unless 0.
            return x - 2 * (v * x).sum(-1, keepdims=True) / square * v, None

        size = jax.lax.stop_gradient(jnp.abs(self.vectors).max(-1, keepdims=True, initial=0))
        rows = jnp.moveaxis(self.vectors / jnp.where(size == 0, 1, size), -2, 0)
        x = jnp.broadcast_to(x, self.forward_shape(x.shape))
        return jax.lax.scan(reflect, x, rows, reverse=inverse)[0]


def _butterfly(a: Array, b: Array) -> tuple[Array, Array]:
    """Its own inverse."""
    return (a + b) * math.sqrt(0.5), (a - b) * math.sqrt(0.5)
