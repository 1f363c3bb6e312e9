"""Closed forms of ``KL(p || q)`` within a family.

Each is a sum of non-negative terms, so that it stays accurate when ``p`` is close
to ``q``, where the textbook forms cancel.
"""

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._base import (
    BinaryProbs,
    ExponentialFamily,
    divide,
    safe_multiply,
)
from probjax.distributions._base.arithmetic import (
    log1p_square,
    not_below_zero,
    relative_entropy,
    where_needed,
)
from probjax.distributions._base.exponential_family import bregman
from probjax.distributions._combinators.independent import Independent
from probjax.distributions._continuous import standard_gamma
from probjax.distributions._continuous.asymmetric_laplace import AsymmetricLaplace
from probjax.distributions._continuous.beta import BetaBase
from probjax.distributions._continuous.cauchy import Cauchy
from probjax.distributions._continuous.continuous_bernoulli import ContinuousBernoulli
from probjax.distributions._continuous.exponential import Exponential
from probjax.distributions._continuous.frechet import Frechet
from probjax.distributions._continuous.gamma import GammaBase
from probjax.distributions._continuous.gumbel import Gumbel
from probjax.distributions._continuous.half_cauchy import HalfCauchy
from probjax.distributions._continuous.half_normal import HalfNormal
from probjax.distributions._continuous.inverse_gamma import InverseGamma
from probjax.distributions._continuous.inverse_gaussian import InverseGaussian
from probjax.distributions._continuous.laplace import Laplace
from probjax.distributions._continuous.log_normal import LogNormal
from probjax.distributions._continuous.log_uniform import LogUniform
from probjax.distributions._continuous.logit_normal import LogitNormal
from probjax.distributions._continuous.normal import Normal, divergence_of_scales
from probjax.distributions._continuous.pareto import Pareto
from probjax.distributions._continuous.rayleigh import Rayleigh
from probjax.distributions._continuous.tanh_normal import TanhNormal
from probjax.distributions._continuous.uniform import Uniform
from probjax.distributions._continuous.weibull import Weibull
from probjax.distributions._discrete.bernoulli import Bernoulli
from probjax.distributions._discrete.binomial import Binomial
from probjax.distributions._discrete.discrete_uniform import DiscreteUniform
from probjax.distributions._discrete.geometric import Geometric
from probjax.distributions._discrete.negative_binomial import NegativeBinomial
from probjax.distributions._discrete.negative_binomial2 import NegativeBinomial2
from probjax.distributions._discrete.poisson import Poisson
from probjax.distributions._discrete.summation import Summed
from probjax.distributions._discrete.zipf import Zipf
from probjax.distributions._kl.registry import kl_divergence, no_rule, register_kl

_OfNormal = Normal | LogNormal | LogitNormal | TanhNormal  # One map of both keeps the divergence.


@register_kl(Normal, Normal)
@register_kl(LogNormal, LogNormal)
@register_kl(TanhNormal, TanhNormal)
@register_kl(LogitNormal, LogitNormal)
def _normal_normal(p: _OfNormal, q: _OfNormal) -> Array:
    z = divide(p.loc - q.loc, q.scale)
    return z * (z / 2) + divergence_of_scales(p.scale, q.scale)


@register_kl(Laplace, Laplace)
def _laplace_laplace(p: Laplace, q: Laplace) -> Array:
    shift = special.expm1mx(-jnp.abs(p.loc - q.loc) / p.scale)
    return special.expm1mx(special.log_ratio(p.scale, q.scale)) + p.scale / q.scale * shift


@register_kl(AsymmetricLaplace, AsymmetricLaplace)
def _asymmetric_laplaces(p: AsymmetricLaplace, q: AsymmetricLaplace) -> Array:
    # At one location, a choice of side and then an exponential. Both mirrored so that q lies right.
    mirror, shift = q.loc < p.loc, q.loc - p.loc
    (a, b), (c, d) = (
        (jnp.where(mirror, right, left), jnp.where(mirror, left, right))
        for left, right in (p._sides, q._sides)
    )
    left, right, shift = a / (a + b), b / (a + b), jnp.where(mirror, -shift, shift)
    sides = special.poisson_deviance(jnp.stack([left, right]), jnp.stack([c, d]) / (c + d)).sum(0)
    decays = left * special.expm1mx(special.log_ratio(a, c))
    decays += right * special.expm1mx(special.log_ratio(b, d))
    moved = shift * (left / c - right / d) + right * (b / c + b / d) * special.expm1mx(-shift / b)
    return not_below_zero(sides + decays + moved)


@register_kl(HalfNormal, HalfNormal)
def _half_normal_half_normal(p: HalfNormal, q: HalfNormal) -> Array:
    return special.expm1mx(2 * special.log_ratio(p.scale, q.scale)) / 2


@register_kl(Rayleigh, Rayleigh)
def _rayleigh_rayleigh(p: Rayleigh, q: Rayleigh) -> Array:
    return special.expm1mx(2 * special.log_ratio(p.scale, q.scale))


@register_kl(Cauchy, Cauchy)
def _cauchy_cauchy(p: Cauchy, q: Cauchy) -> Array:
    width = 2 * jnp.sqrt(p.scale) * jnp.sqrt(q.scale)
    scales = log1p_square(p.scale - q.scale, width)
    return scales + log1p_square(p.loc - q.loc, p.scale + q.scale)


@register_kl(HalfCauchy, HalfCauchy)
def _half_cauchy_half_cauchy(p: HalfCauchy, q: HalfCauchy) -> Array:
    return log1p_square(p.scale - q.scale, 2 * jnp.sqrt(p.scale) * jnp.sqrt(q.scale))


@register_kl(Uniform, Uniform)
def _uniform_uniform(p: Uniform, q: Uniform) -> Array:
    within = (q.low <= p.low) & (p.high <= q.high)
    margin = jnp.where(within, (p.low - q.low) + (q.high - p.high), 0)
    return jnp.where(within, jnp.log1p(margin / p._width), jnp.inf)


@register_kl(Exponential, Exponential)
def _exponential_exponential(p: Exponential, q: Exponential) -> Array:
    return special.expm1mx(special.log_ratio(q.rate, p.rate))


@register_kl(Pareto, Pareto)
def _pareto_pareto(p: Pareto, q: Pareto) -> Array:
    shift = q.alpha * special.log_ratio(p.scale, q.scale)
    kl = shift + special.expm1mx(special.log_ratio(q.alpha, p.alpha))
    return jnp.where(p.scale >= q.scale, kl, jnp.inf)


def _between_gumbels(ratio: Array, shift: Array) -> Array:
    """``ratio`` is p's scale over q's, and ``shift`` p's location less q's, in q's scales."""
    mismatch = special.lgamma_difference(2.0, ratio - 1) - shift
    return special.expm1mx(mismatch) + special.lgamma_bregman(1.0, ratio)


@register_kl(Gumbel, Gumbel)
def _gumbel_gumbel(p: Gumbel, q: Gumbel) -> Array:
    return _between_gumbels(p.scale / q.scale, (p.loc - q.loc) / q.scale)


@register_kl(Weibull, Weibull)
def _weibull_weibull(p: Weibull, q: Weibull) -> Array:
    # Minus the log of a Weibull variable is a Gumbel one.
    shift = q.concentration * special.log_ratio(q.scale, p.scale)
    return _between_gumbels(q.concentration / p.concentration, shift)


@register_kl(Frechet, Frechet)
def _frechet_frechet(p: Frechet, q: Frechet) -> Array:
    shift = q.concentration * special.log_ratio(p.scale, q.scale)
    return _between_gumbels(q.concentration / p.concentration, shift)


@register_kl(GammaBase, GammaBase)
def _gamma_gamma(p: GammaBase, q: GammaBase) -> Array:
    return standard_gamma.divergence(p._a, q._a, q._rate / p._rate)


@register_kl(InverseGamma, InverseGamma)
def _inverse_gamma_inverse_gamma(p: InverseGamma, q: InverseGamma) -> Array:
    return standard_gamma.divergence(p.concentration, q.concentration, q.rate / p.rate)


@register_kl(BetaBase, BetaBase)
def _beta_beta(p: BetaBase, q: BetaBase) -> Array:
    # Two gamma variables are their sum and their Beta ratio; the rates make the sums' means agree.
    (a, b), (c, d) = p._shapes, q._shapes
    rates = (c + d) / (a + b)
    pair = standard_gamma.divergence(a, c, rates) + standard_gamma.divergence(b, d, rates)
    return not_below_zero(pair - special.gamma_shape_divergence(a + b, c + d))


@register_kl(LogUniform, LogUniform)
def _log_uniform_log_uniform(p: LogUniform, q: LogUniform) -> Array:
    within = (q.low <= p.low) & (p.high <= q.high)
    margin = special.log_ratio(p.low, q.low) + special.log_ratio(q.high, p.high)
    return jnp.where(within, jnp.log1p(jnp.where(within, margin, 0) / p._width), jnp.inf)


@register_kl(DiscreteUniform, DiscreteUniform)
def _discrete_uniform_discrete_uniform(p: DiscreteUniform, q: DiscreteUniform) -> Array:
    within = (q.low <= p.low) & (p.high <= q.high)
    return jnp.where(within, special.log_ratio(q._count, p._count), jnp.inf)


@register_kl(InverseGaussian, InverseGaussian)
def _inverse_gaussian_inverse_gaussian(p: InverseGaussian, q: InverseGaussian) -> Array:
    shift = q.concentration / p.loc * ((p.loc - q.loc) / q.loc) ** 2
    return (special.expm1mx(special.log_ratio(q.concentration, p.concentration)) + shift) / 2


@register_kl(ExponentialFamily, ExponentialFamily)
def _exponential_family(p: ExponentialFamily, q: ExponentialFamily) -> Array:
    if type(p)._log_normalizer is not type(q)._log_normalizer:
        raise no_rule(type(p), type(q))
    return bregman(p._log_normalizer, p._natural_params(), q._natural_params())


@register_kl(ContinuousBernoulli, ContinuousBernoulli)
def _continuous_bernoullis(p: ContinuousBernoulli, q: ContinuousBernoulli) -> Array:
    mirror = jnp.where(p.logits > 0, -1, 1)  # The log-normaliser is small on the negative side.
    return bregman(p._log_normalizer, (mirror * p.logits,), (mirror * q.logits,))


@register_kl(Bernoulli, Bernoulli)
def _bernoulli_bernoulli(p: BinaryProbs, q: BinaryProbs) -> Array:
    success = relative_entropy(p.probs, p._log_p, q.probs, q._log_p)
    return success + relative_entropy(p._q, p._log_q, q._q, q._log_q)


def _by_summation(p: Summed, q: Summed) -> Array:
    """For unequal counts, which have no closed form. ``q`` must reach every count of ``p``."""
    shape = jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
    p, q = p._broadcast_batch(shape), q._broadcast_batch(shape)
    surplus = jnp.maximum(q._last_count - p._last_count, 0)

    def gap(count: Array, rest: Array, log_mass: Array) -> Array:
        return jnp.where(log_mass == -jnp.inf, 0, q._log_mass(count, rest + surplus) - log_mass)

    # E[q / p] is q's mass on p's range, which turns -E[gap] into non-negative terms. The sum finds
    # that mass if q is close to p, and only then does the direct form cancel.
    direct = -p._expect(gap)
    close = direct < 0.01
    inside = p._expect(lambda *at: special.expm1mx(jnp.minimum(jnp.where(close, gap(*at), 0), 80)))
    return jnp.where(close, inside + q.sf(p._last_count), direct)


@register_kl(Binomial, Binomial)
def _binomial_binomial(p: Binomial, q: Binomial) -> Array:
    kl = safe_multiply(p.total_count, _bernoulli_bernoulli(p, q))
    unreachable = (p.total_count > q.total_count) & (p._log_p > -jnp.inf)
    unequal = (p.total_count != q.total_count) & ~unreachable
    return where_needed(unequal, lambda: _by_summation(p, q), jnp.where(unreachable, jnp.inf, kl))


@register_kl(NegativeBinomial, NegativeBinomial)
def _negative_binomials(p: NegativeBinomial, q: NegativeBinomial) -> Array:
    kl = safe_multiply(p.total_count, _bernoulli_bernoulli(p, q) / p._q)
    return where_needed(p.total_count != q.total_count, lambda: _by_summation(p, q), kl)


@register_kl(NegativeBinomial2, NegativeBinomial2)
def _negative_binomials_by_mean(p: NegativeBinomial2, q: NegativeBinomial2) -> Array:
    # For one concentration, the deviances of the mean numbers of successes and of failures.
    r, mean = jnp.maximum(p._shape, q._shape), p.loc
    change = (mean - q.loc) / (r + q.loc)
    stretch = (r + mean) / (r + q.loc)
    failures = special.log_power(jnp.ones_like(stretch), 0, special.Scaled(stretch), -change)
    kl = special.poisson_deviance(mean, q.loc * stretch) - r * failures
    return where_needed(p.concentration != q.concentration, lambda: _by_summation(p, q), kl)


@register_kl(Zipf, Zipf)
def _zipf_zipf(p: Zipf, q: Zipf) -> Array:
    return bregman(special.log_zeta, (p.power,), (q.power,))


@register_kl(Geometric, Geometric)
def _geometric_geometric(p: Geometric, q: Geometric) -> Array:
    # That between the trials, over p.probs, which may underflow.
    failures = relative_entropy(p._q, p._log_q, q._q, q._log_q)
    return special.expm1mx(q._log_p - p._log_p) + divide(failures, jnp.maximum(p.probs, 1e-30))


@register_kl(Poisson, Poisson)
def _poisson_poisson(p: Poisson, q: Poisson) -> Array:
    if p._from_log or q._from_log:
        return relative_entropy(p.rate, p.log_rate, q.rate, q.log_rate)
    return special.poisson_deviance(p.rate, q.rate)


@register_kl(Independent, Independent)
def _independent_independent(p: Independent, q: Independent) -> Array:
    # Peels off the axes that both treat as independent; one side may have more.
    shared = min(p.ndims, q.ndims)
    a, b = (d._replace(ndims=d.ndims - shared) if d.ndims > shared else d.base for d in (p, q))
    return kl_divergence(a, b).sum(range(-shared, 0))
