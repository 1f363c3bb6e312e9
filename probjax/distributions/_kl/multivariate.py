"""Closed forms of ``KL(p || q)`` between distributions of vectors and matrices.

As far as possible each is a sum of non-negative terms, which stays accurate for ``p`` near ``q``.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax._jaxpr import fused
from probjax._promotion import standard_promotion
from probjax._sharing import original
from probjax.distributions._base.arithmetic import gauss_legendre, not_below_zero
from probjax.distributions._combinators.independent import Independent
from probjax.distributions._continuous import standard_gamma
from probjax.distributions._continuous.normal import Normal, divergence_of_scales
from probjax.distributions._continuous.von_mises import VonMises
from probjax.distributions._kl.registry import kl_divergence, no_rule, register_kl
from probjax.distributions._multivariate import von_mises_fisher as vmf
from probjax.distributions._multivariate.dirichlet import Dirichlet
from probjax.distributions._multivariate.inverse_wishart import InverseWishart
from probjax.distributions._multivariate.lkj import LKJ
from probjax.distributions._multivariate.lkj_cholesky import LKJBase, LKJCholesky
from probjax.distributions._multivariate.matrices import diagonal_matrix, matmul, sum_of_squares
from probjax.distributions._multivariate.matrix_normal import MatrixNormal
from probjax.distributions._multivariate.normal import MultivariateNormal, MultivariateNormalBase
from probjax.distributions._multivariate.normal_diag import MultivariateNormalDiag
from probjax.distributions._multivariate.normal_low_rank import LowRankMultivariateNormal
from probjax.distributions._multivariate.wishart import Wishart, WishartBase
from probjax.distributions._multivariate.wishart_cholesky import WishartCholesky
from probjax.distributions._multivariate.zero_sum_normal import ZeroSumNormal
from probjax.special import diagonal, row_sum, solve_lower

_Sparse = LowRankMultivariateNormal | MultivariateNormalDiag


@fused
@special.with_partials(
    lambda _, a, c, rate: special.derivative(special.lgamma_bregman, 0)(a, c),
    lambda _, a, c, rate: special.derivative(special.lgamma_bregman, 1)(a, c),
    special.zero_partial,
)
def _between_gammas(a: Array, c: Array, rate: Array) -> Array:
    """With the slopes that it has at rate 1, since the rate cancels between shares and total."""
    return standard_gamma.divergence(a, c, rate)


def _between_dirichlets(a: Array, c: Array) -> Array:
    # Gamma variables are their sum and their shares; the rate makes the sums' means agree.
    total, other = row_sum(a), row_sum(c)
    shares = _between_gammas(a, c, (other / total)[..., None]).sum(-1)
    return not_below_zero(shares - _between_gammas(total, other, other / total))


@register_kl(Dirichlet, Dirichlet)
def _dirichlet_dirichlet(p: Dirichlet, q: Dirichlet) -> Array:
    return _between_dirichlets(original(p.concentration, 1), original(q.concentration, 1))


@register_kl(LKJ, LKJ)
@register_kl(LKJCholesky, LKJCholesky)
def _lkj_lkj(p: LKJBase, q: LKJBase) -> Array:
    a, c = (jnp.stack(jnp.broadcast_arrays(*d._shapes), -1) for d in (p, q))
    return _between_dirichlets(a, c).sum(-1)


@jax.custom_jvp
def _below_diagonal(a: Array, b: Array) -> Array:
    """That part of ``inv(b) @ a``, for Cholesky factors. From ``a - b``, so it vanishes with it."""
    # Scaling the columns of `b` to the diagonal of `a` changes only the quotient's diagonal.
    return solve_lower(b, jnp.tril(a - b * (diagonal(a) / diagonal(b))[..., None, :], -1))


@_below_diagonal.defjvp
@standard_promotion
def _below_diagonal_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    below = _below_diagonal(a, b)
    whole = below + diagonal_matrix(special.quotient(diagonal(a), diagonal(b)))
    return below, jnp.tril(solve_lower(b, jnp.tril(da) - matmul(jnp.tril(db), whole)), -1)


def _quotient(a: Array, b: Array) -> tuple[Array, Array]:
    """Of ``inv(b) @ a``: the logs of its diagonal's squares, and the sum of the other squares."""
    return 2 * special.log_ratio(diagonal(a), diagonal(b)), sum_of_squares(_below_diagonal(a, b))


_between_scales = fused(divergence_of_scales)


def _between_factors(a: Array, b: Array) -> Array:
    """The KL between centred normal distributions with these Cholesky factors."""
    scales = _between_scales(diagonal(a), diagonal(b)).sum(-1)
    return scales + sum_of_squares(_below_diagonal(a, b)) / 2


@register_kl(MultivariateNormal, MultivariateNormal)
@register_kl(MultivariateNormal, MultivariateNormalDiag)
@register_kl(MultivariateNormal, LowRankMultivariateNormal)
@register_kl(MultivariateNormalDiag, MultivariateNormal)
@register_kl(LowRankMultivariateNormal, MultivariateNormal)
def _dense_dense(p: MultivariateNormalBase, q: MultivariateNormalBase) -> Array:
    return _between_factors(p._read_tril(), q._read_tril()) + q._squared_distance(p.loc) / 2


@register_kl(MultivariateNormalDiag, MultivariateNormalDiag)
def _diagonal_diagonal(p: MultivariateNormalDiag, q: MultivariateNormalDiag) -> Array:
    scales = _between_scales(original(p.scale_diag, 1), original(q.scale_diag, 1)).sum(-1)
    return scales + q._squared_distance(p.loc) / 2


@register_kl(Independent, MultivariateNormalBase)
@register_kl(MultivariateNormalBase, Independent)
def _with_independent_normals(p: Any, q: Any) -> Array:
    def as_vector(d: Any) -> MultivariateNormalBase:
        if not isinstance(d, Independent):
            return d
        if isinstance(d.base, MultivariateNormalBase):
            return d.base
        if isinstance(d.base, Normal):
            return MultivariateNormalDiag(d.base.loc, d.base.scale, validate_args=False)
        raise no_rule(type(p), type(q))

    return kl_divergence(as_vector(p), as_vector(q))


def _rank(d: _Sparse) -> int:
    return d.cov_factor.shape[-1] if isinstance(d, LowRankMultivariateNormal) else 0


def _with_rank(d: _Sparse, rank: int) -> LowRankMultivariateNormal:
    if isinstance(d, MultivariateNormalDiag):
        factor = jnp.zeros((*d.event_shape, rank), d.dtype)
        return LowRankMultivariateNormal(d.loc, factor, d.scale_diag**2, validate_args=False)
    padding = [(0, 0)] * (d.cov_factor.ndim - 1) + [(0, rank - _rank(d))]
    return d._replace(cov_factor=jnp.pad(d.cov_factor, padding))


@register_kl(LowRankMultivariateNormal, LowRankMultivariateNormal)
@register_kl(LowRankMultivariateNormal, MultivariateNormalDiag)
@register_kl(MultivariateNormalDiag, LowRankMultivariateNormal)
def _low_rank_low_rank(first: _Sparse, second: _Sparse) -> Array:
    p, q = (_with_rank(d, max(_rank(first), _rank(second))) for d in (first, second))
    n, (p_basis, p_r), (q_basis, q_r) = p.event_shape[0], p._regression(), q._regression()
    log_ratios = special.log_ratio(p.cov_diag, q.cov_diag)

    # The textbook form, whose terms are of size n however small the result.
    leverage = (q_basis[..., :n, :] ** 2).sum(-1)
    trace = (p.cov_diag / q.cov_diag * (1 - leverage)).sum(-1)
    trace += sum_of_squares(q._whiten(p.cov_factor))
    capacities = special.log_ratio(jnp.linalg.diagonal(p_r), jnp.linalg.diagonal(q_r)).sum(-1)
    textbook = (trace - n - log_ratios.sum(-1)) / 2 - capacities

    # The chain rule: the KL of values and factors together, less that of factors given values.
    # Both are of second order in the parameters' differences.
    loadings = sum_of_squares((p.cov_factor - q.cov_factor) / q._noise_scale)
    joint = (special.expm1mx(log_ratios).sum(-1) + loadings) / 2
    p_gain, q_gain = (
        matmul(basis[..., n:, :], (basis[..., :n, :] / d._noise_scale).mT)
        for d, basis in ((p, p_basis), (q, q_basis))
    )
    gap = matmul(q_r, p_gain - q_gain)
    means = sum_of_squares(matmul(gap, p.cov_factor)) + sum_of_squares(gap * p._noise_scale.mT)
    chained = joint - _between_factors(q_r.mT, p_r.mT) - means / 2

    centred = not_below_zero(jnp.where(joint < n, chained, textbook))
    return centred + q._squared_distance(p.loc) / 2


@register_kl(MatrixNormal, MatrixNormal)
def _matrix_normal_matrix_normal(p: MatrixNormal, q: MatrixNormal) -> Array:
    # The quotient of the whole factors is the Kronecker product of these two.
    (rows, below_rows), (columns, below_columns) = map(_quotient, p._factors, q._factors)
    diagonal = special.expm1mx(rows[..., :, None] + columns[..., None, :]).sum((-2, -1))
    below = below_rows * (jnp.exp(columns).sum(-1) + below_columns)
    below += below_columns * jnp.exp(rows).sum(-1)
    return (diagonal + below + q._squared_distance(p.loc)) / 2


def _between_wisharts(p: WishartBase, q: WishartBase, a: Array, b: Array) -> Array:
    """Entry by entry of Bartlett's decomposition, at the relative scale ``inv(b) @ a``."""
    log_rates, below = _quotient(a, b)
    rates = (jnp.linalg.diagonal(a) / jnp.linalg.diagonal(b)) ** 2
    gammas = standard_gamma.divergence(p._shapes, q._shapes, rates)
    return (gammas + p._offsets * special.expm1mx(log_rates)).sum(-1) + p._df / 2 * below


@register_kl(Wishart, Wishart)
@register_kl(WishartCholesky, WishartCholesky)
def _wishart_wishart(p: Wishart | WishartCholesky, q: Wishart | WishartCholesky) -> Array:
    return _between_wisharts(p, q, p.scale_tril, q.scale_tril)


@register_kl(InverseWishart, InverseWishart)
def _inverse_wishart_inverse_wishart(p: InverseWishart, q: InverseWishart) -> Array:
    return _between_wisharts(p, q, q.scale_tril, p.scale_tril)


@register_kl(ZeroSumNormal, ZeroSumNormal)
def _zero_sum_normals(p: ZeroSumNormal, q: ZeroSumNormal) -> Array:
    return p._dimension * divergence_of_scales(p.scale, q.scale)


@register_kl(vmf.VonMisesFisher, vmf.VonMisesFisher)
def _von_mises_fisher_von_mises_fisher(p: vmf.VonMisesFisher, q: vmf.VonMisesFisher) -> Array:
    versine = ((p._direction - q._direction) ** 2).sum(-1) / 2
    return _between_directions(p.event_shape[0], p.concentration, q.concentration, versine)


@register_kl(VonMises, VonMises)
def _von_mises_von_mises(p: VonMises, q: VonMises) -> Array:
    versine = 2 * jnp.sin((p.loc - q.loc) / 2) ** 2
    return _between_directions(2, p.concentration, q.concentration, versine)


def _between_directions(n: int, a: Array, b: Array, versine: Array) -> Array:
    """From concentration ``a`` to ``b``, with ``1 - versine`` the cosine between the modes."""
    a, b = jnp.broadcast_arrays(a, b)
    turn = b * vmf.mean_cosine(n, a) * versine
    peaks = vmf.log_peak(n, jnp.stack([a, b]))
    direct = peaks[0] - peaks[1] + (b - a) * vmf.mean_versine(n, a)
    # That is the remainder of a Taylor series. For close concentrations, in its integral form:
    nodes, weights = gauss_legendre(12, a.dtype)
    curvature = vmf.cosine_variance(n, a[..., None] + (b - a)[..., None] * nodes)
    integral = (b - a) ** 2 * (weights * (1 - nodes) * curvature).sum(-1)
    close = jnp.abs(b - a) < jnp.maximum(2 * jnp.minimum(a, b), n)
    return turn + jnp.where(close, integral, direct)
