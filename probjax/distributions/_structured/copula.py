import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers, special
from probjax._checks import drop_last_axes, widen
from probjax._pytree import alias
from probjax.constraints import Constraint, corr_cholesky, corr_matrix, independent
from probjax.distributions._base import Distribution, IntervalWithAtoms, Param, Shape, param
from probjax.distributions._base.arithmetic import where_needed
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._combinators.composite import check_univariate
from probjax.distributions._multivariate.matrices import WithMatrices, gram, log_det_lower, matvec
from probjax.distributions._multivariate.normal import JointCdf
from probjax.distributions._multivariate.normal_cdf import log_normal_cdf


class GaussianCopula(JointCdf, WithMatrices):
    """Gaussian copula: a vector with any marginals, whose normal scores are jointly normal.

    Give exactly one of the two matrices. Both can be read.

    >>> from probjax import Exponential
    >>> d = GaussianCopula(Exponential([1.0, 2.0]), [[1.0, 0.5], [0.5, 1.0]])
    >>> print(f"{d.cdf(d.marginal_dist.icdf(0.5)):.4f}")
    0.3333

    Args:
        marginal_dist: Univariate and continuous. Its last batch axis is that of the vector.
        correlation_matrix, correlation_cholesky: Of the normal scores, and its Cholesky factor.
    """

    marginal_dist: Distribution
    correlation_matrix: Param = param(corr_matrix, default=None, read="_read_matrix")
    correlation_cholesky: Param = param(corr_cholesky, default=None, read="_read_tril")

    _forms = ("correlation_matrix", "correlation_cholesky")
    has_grad = alias("marginal_dist.has_grad")
    _mean = alias("marginal_dist.mean")
    _variance = alias("marginal_dist.variance")
    _stddev = alias("marginal_dist.stddev")

    def __post_init__(self) -> None:
        check_univariate(self.marginal_dist, "GaussianCopula: marginal_dist")
        support = self.marginal_dist.support
        if support.is_discrete or isinstance(support, IntervalWithAtoms):
            raise ValueError(
                "GaussianCopula: marginal_dist must be continuous, with no point masses, "
                f"got a {type(self.marginal_dist).__name__}"
            )
        super().__post_init__()
        if (shape := self.marginal_dist.batch_shape)[-1:] not in ((), (1,), self.event_shape):
            raise ValueError(
                "GaussianCopula: the batch shape of marginal_dist must end in the size "
                f"{self.event_shape[0]} of the correlation matrix, got {shape}"
            )
        whole = self.marginal_dist._broadcast_batch(self.batch_shape + self.event_shape)
        self._set(marginal_dist=whole._replace(_paired=False), _paired=False)

    def _param_batch_shapes(self) -> dict[str, Shape]:
        own = drop_last_axes(self.marginal_dist.batch_shape, 1)
        return super()._param_batch_shapes() | {"marginal_dist": own}

    @property
    def event_shape(self) -> Shape:
        return next(vars(self)[name].shape[-1:] for name in self.arg_constraints)

    @property
    def support(self) -> Constraint:
        return independent(self.marginal_dist.support, 1)

    def _read_matrix(self) -> Array:
        matrix = vars(self)["correlation_matrix"]
        return gram(self._read_tril()) if matrix is None else special.symmetric_part(matrix)

    def _read_tril(self) -> Array:
        if (tril := vars(self)["correlation_cholesky"]) is not None:
            return jnp.tril(tril)
        matrix = vars(self)["correlation_matrix"]
        return special.cholesky(widen(matrix)).astype(matrix.dtype)

    def _scores(self, x: Array) -> tuple[Array, Array]:
        """Normal scores, from the smaller tail, and where that tail is empty."""
        below, above = self.marginal_dist.log_cdf(x), self.marginal_dist.log_sf(x)
        tail = jnp.where(below < above, below, above)
        is_edge, least = tail == -jnp.inf, 0.9 * math.log(jnp.finfo(x.dtype).tiny)
        tail = jnp.where(is_edge, least, tail)
        usual = special.ndtri(jnp.exp(jnp.where(tail < least, least, tail)))
        z = where_needed(tail < least, lambda: special.ndtri_exp(tail), usual)
        return jnp.where(below < above, z, -z), is_edge

    def _score_arrays(self, x: Array, dtype: np.dtype) -> Array:
        """The marginals check the support."""
        d = self._prepare_shared(dtype)
        return nan_unless_valid(d._log_prob(x.astype(dtype)), self._validity())

    def _log_prob(self, x: Array) -> Array:
        z, tril = self._scores(x)[0], self._read_tril()
        white = special.solve_lower(tril, z[..., None])[..., 0]
        terms = self.marginal_dist.log_prob(x) + (z - white) * (z + white) / 2
        return special.sum_of_log_probs(terms, 1, self.support.check(x)) - log_det_lower(tril)

    def _log_cdf(self, x: Array) -> Array:
        z, is_edge = self._scores(x)
        z = jnp.where(is_edge, jax.lax.stop_gradient(z) * jnp.inf, z)
        return log_normal_cdf(z, self._read_tril())

    def _sample(self, key: Array, shape: Shape) -> Array:
        z = matvec(self._read_tril(), samplers.normal(key, shape, self.dtype))
        tail = special.ndtr(jnp.where(z < 0, z, -z))
        return jnp.where(z < 0, self.marginal_dist.icdf(tail), self.marginal_dist.isf(tail))

    def _entropy(self) -> Array:
        return self.marginal_dist.entropy().sum(-1) + log_det_lower(self._read_tril())
