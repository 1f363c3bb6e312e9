import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers
from probjax._checks import Values, as_array, describe, is_traced
from probjax._promotion import standard_promotion
from probjax._sharing import unrepeat
from probjax.constraints import lower_cholesky, positive_definite, real_vector
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._base.batched import common_batch_shape
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.distributions._multivariate.matrices import (
    ScaleMatrix,
    Unbounded,
    check_event_sizes,
    fill_scalar_loc,
    matmul,
    matvec,
    sum_of_squares,
)
from probjax.distributions._multivariate.normal_cdf import log_normal_cdf
from probjax.special import cholesky, positive_qr, solve_lower, solve_upper


class JointCdf(Distribution):
    """A family of vectors whose ``_log_cdf`` is that of all entries at once, for any value."""

    def _cumulative(self, x: Array, method: str) -> Array:
        if method not in ("cdf", "log_cdf"):
            return super()._cumulative(x, method)
        return _joint_cdf(unrepeat(self), x, method)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _joint_cdf(d: JointCdf, x: Array, method: str) -> Array:
    dtype = d._result_dtype(x)
    d, ok = d._prepare(dtype)
    return nan_unless_valid(getattr(d, f"_{method}")(x.astype(d.dtype)), ok).astype(dtype)


class MultivariateNormalBase(Unbounded, JointCdf):
    """The formulas of a normal vector, for families that hold its covariance differently."""

    loc: Param = param(real_vector)
    support = real_vector

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1:]

    def marginal(self, indices: Any) -> Self:
        """The marginal distribution of some entries.

        Args:
            indices: Distinct integers, a slice or a boolean mask. They must not be traced.

        Returns:
            A distribution of the same family, over those entries in the given order.
        """
        return _select(unrepeat(self), self._positions(indices, "marginal"))

    def condition(self, indices: Any, values: Values) -> Self:
        """The conditional distribution of the other entries, given the values of some.

        Args:
            indices: As for ``marginal``.
            values: One for each index. Their leading axes broadcast with the batch.

        Returns:
            A distribution of the same family, over the other entries in their order.
        """
        caller, known = f"{type(self).__name__}.condition", self._positions(indices, "condition")
        values = jnp.atleast_1d(as_array(values, f"{caller}: values"))
        if values.shape[-1] != len(known):
            raise ValueError(
                f"{caller}: values must end in the {len(known)} entries of indices, "
                f"got shape {values.shape}"
            )
        common_batch_shape([self.batch_shape, values.shape[:-1]], caller)
        rest = np.setdiff1d(np.arange(self.event_shape[0]), known)
        return _select(unrepeat(self), rest, known, values)

    def _positions(self, indices: Any, method: str) -> np.ndarray:
        subject, n = f"{type(self).__name__}.{method}: indices", self.event_shape[0]
        if is_traced(indices):
            raise TypeError(f"{subject} must not be traced, got {describe(indices)}")
        index = indices if isinstance(indices, slice) else np.atleast_1d(indices)
        try:
            found = np.arange(n)[index if isinstance(index, slice) or index.size else slice(0)]
        except IndexError as error:
            raise IndexError(f"{subject} must select from {n} entries: {error}") from None
        if found.ndim != 1 or len(set(found)) < len(found):
            raise ValueError(
                f"{subject} must be a list of distinct entries, got {describe(indices)}"
            )
        return found

    def _marginal(self, entries: Array) -> Self:
        raise NotImplementedError

    def _conditional(self, rest: Array, known: Array, residuals: Array) -> Self:
        """The distribution of ``rest``, given the ``known`` entries less their means."""
        raise NotImplementedError

    def _whiten(self, columns: Array) -> Array:
        """A linear map of ``columns`` after which their lengths are Mahalanobis distances."""
        raise NotImplementedError

    @property
    def _half_log_det(self) -> Array:
        raise NotImplementedError

    def _read_tril(self) -> Array:
        """The dense Cholesky factor of the covariance."""
        raise NotImplementedError

    def _squared_distance(self, x: Array) -> Array:
        return sum_of_squares(self._whiten((x - self.loc)[..., None]))

    def _log_prob(self, x: Array) -> Array:
        return -self._squared_distance(x) / 2 - self._half_log_det - x.shape[-1] * HALF_LOG_2PI

    def _log_cdf(self, x: Array) -> Array:
        return log_normal_cdf(x - self.loc, self._read_tril())

    def _entropy(self) -> Array:
        return self._half_log_det + self.event_shape[0] * (HALF_LOG_2PI + 0.5)


@functools.partial(jax.jit, inline=True)
def _select(
    d: MultivariateNormalBase, rest: Array, known: Any = None, values: Array | None = None
) -> Any:
    dtype = d.dtype if values is None else d._result_dtype(values)
    wide = d._prepare(dtype)[0]
    if values is None:
        new = wide._marginal(rest)
    else:
        new = wide._conditional(rest, known, values - wide.loc[..., known])
    return jax.tree.map(lambda x: x.astype(dtype), new._replace(validate_args=d.validate_args))


class MultivariateNormal(ScaleMatrix, MultivariateNormalBase):
    """Multivariate normal (Gaussian) distribution; SciPy's ``multivariate_normal``.

    A value is ``loc + scale_tril @ z``, for standard normal ``z``. Give exactly one of the three
    matrices. All three can be read. A scalar ``loc`` is the mean of every entry.

    >>> MultivariateNormal([0, 0], [[4, 2], [2, 2]]).scale_tril.tolist()
    [[2.0, 0.0], [1.0, 1.0]]
    """

    covariance_matrix: Param = param(positive_definite, default=None, read="_read_matrix")
    precision_matrix: Param = param(positive_definite, default=None, read="_read_inverse")
    scale_tril: Param = param(lower_cholesky, default=None, read="_read_tril")

    def __post_init__(self) -> None:
        fill_scalar_loc(self, *self._forms)
        super().__post_init__()
        check_event_sizes(self, loc="n", **{self._form: "nn"})

    def _squared_distance(self, x: Array) -> Array:
        column, matrix = (x - self.loc)[..., None], self._given
        # A solve's own derivative is the quicker where many values share a covariance.
        is_shared = jax.export.is_symbolic_dim(column.size) or column.size > matrix.size
        if self._form == "scale_tril" or (is_shared and not self._from_inverse):
            return super()._squared_distance(x)
        return _quadratic_form(self._from_inverse, matrix, column)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.loc + matvec(self.scale_tril, samplers.normal(key, shape, self.dtype))

    def _tril_of(self, entries: Array) -> Array:
        """From the factor's rows: a covariance would square the condition number."""
        return positive_qr(self.scale_tril[..., entries, :].mT)[1].mT

    def _marginal(self, entries: Array) -> Any:
        return MultivariateNormal(self.loc[..., entries], scale_tril=self._tril_of(entries))

    def _conditional(self, rest: Array, known: Array, residuals: Array) -> Any:
        k, tril = len(known), self._tril_of(jnp.concatenate([known, rest]))
        shift = matmul(tril[..., k:, :k], solve_lower(tril[..., :k, :k], residuals[..., None]))
        return MultivariateNormal(self.loc[..., rest] + shift[..., 0], scale_tril=tril[..., k:, k:])

    def _variance(self) -> Array:
        return jnp.linalg.diagonal(self.covariance_matrix)

    def _covariance(self) -> Array:
        return self.covariance_matrix


def _whitened(is_precision: bool, tril: Array, x: Array) -> Array:
    return matmul(x.mT, tril).mT if is_precision else solve_lower(tril, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _quadratic_form(is_precision: bool, matrix: Array, x: Array) -> Array:
    """The squared Mahalanobis length of a column, for a covariance or a precision ``matrix``."""
    return sum_of_squares(_whitened(is_precision, cholesky(matrix), x))


@_quadratic_form.defjvp
@standard_promotion
def _quadratic_form_jvp(
    is_precision: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """An outer product, where the factor's own derivative would take two solves of matrices."""
    (matrix, x), (d_matrix, dx) = primals, tangents
    tril = cholesky(matrix)
    z = _whitened(is_precision, tril, x)
    score = matmul(tril, z) if is_precision else solve_upper(tril.mT, z)
    if is_precision:
        change = 2 * score * dx + x * matmul(d_matrix, x)
    else:
        change = score * (2 * dx - matmul(d_matrix, score))
    return sum_of_squares(z), change.sum((-2, -1))
