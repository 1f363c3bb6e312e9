"""Square roots of covariance matrices, which stay meaningful where those are singular.

A root is any matrix ``a`` with ``a @ a.mT`` the covariance. It carries the precision, but has no
derivative at a singular matrix, so derivatives are carried by the covariance.
"""

import jax
import jax.numpy as jnp
from jax import Array

from probjax._promotion import standard_promotion
from probjax.distributions._multivariate.matrices import matmul
from probjax.distributions._multivariate.normal import MultivariateNormal
from probjax.special import diagonal, solve_lower, without_deadlock

_upper_factor = without_deadlock(
    lambda a: [jnp.linalg.qr(a, mode="r")], lambda a: 2 * a[0] * a[1] ** 2 + 1, "qr"
)


def beside(*matrices: Array) -> Array:
    """A root of the sum of the covariances that ``matrices`` are roots of."""
    rows = jnp.broadcast_shapes(*(a.shape[:-1] for a in matrices))
    return jnp.concatenate([jnp.broadcast_to(a, (*rows, a.shape[-1])) for a in matrices], -1)


def widened(root: Array, columns: int) -> Array:
    """``root`` with zeros appended, if it has fewer than ``columns``."""
    return jnp.pad(root, [(0, 0)] * (root.ndim - 1) + [(0, max(columns - root.shape[-1], 0))])


def triangularize(root: Array) -> Array:
    """The lower triangular root of the same covariance, with no negative diagonal entry."""
    (upper,) = _upper_factor(widened(jax.lax.stop_gradient(root), root.shape[-2]).mT)
    return jnp.where(diagonal(upper)[..., None] < 0, -upper, upper).mT


@jax.custom_jvp
def as_cholesky(covariance: Array, tril: Array) -> Array:
    """``tril`` as a function of its ``covariance``, with no pivot below its row's rounding."""
    info = jnp.finfo(tril.dtype)
    least = info.eps * jnp.abs(tril).max(-1, keepdims=True, initial=0) + 1e3 * info.tiny**0.5
    return jnp.where(jnp.eye(tril.shape[-1], dtype=bool) & (tril < least), least, tril)


@as_cholesky.defjvp
@standard_promotion
def _as_cholesky_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    tril = as_cholesky(*primals)
    return tril, matmul(tril, lower_half(solve_lower(tril, solve_lower(tril, tangents[0]).mT)))


def lower_half(symmetric: Array) -> Array:
    """The lower triangular ``a`` for which ``a + a.mT`` is the given matrix."""
    return (jnp.tril(symmetric) + jnp.tril(symmetric, -1)) / 2


def normal_from_root(mean: Array, covariance: Array, tril: Array) -> MultivariateNormal:
    return MultivariateNormal(mean, scale_tril=as_cholesky(covariance, tril))
