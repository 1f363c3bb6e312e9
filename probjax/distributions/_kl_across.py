"""Closed forms of ``KL(p || q)`` between two families.

It is minus p's entropy, minus the mean under p of q's log-density. That is linear in a few
statistics of the value, so one formula for each q serves every p whose statistics are known.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import special
from probjax.distributions._arithmetic import weigh
from probjax.distributions._bernoulli import Bernoulli
from probjax.distributions._beta import Beta
from probjax.distributions._binomial import Binomial
from probjax.distributions._continuous_bernoulli import ContinuousBernoulli
from probjax.distributions._distribution import Distribution
from probjax.distributions._exponential import Exponential
from probjax.distributions._gamma import GammaBase
from probjax.distributions._gumbel import Gumbel
from probjax.distributions._half_normal import HalfNormal
from probjax.distributions._kl import register_kl
from probjax.distributions._laplace import Laplace
from probjax.distributions._log_normal import LogNormal
from probjax.distributions._logistic import Logistic
from probjax.distributions._normal import HALF_LOG_2PI, Normal
from probjax.distributions._pareto import Pareto
from probjax.distributions._poisson import Poisson
from probjax.distributions._uniform import Uniform


def _mean_log(p: Distribution) -> Array:
    """``E[log x]``."""
    match p:
        case Beta():
            return -special.digamma_difference(*p._shapes)
        case Exponential():
            return -np.euler_gamma - jnp.log(p.rate)
        case GammaBase():
            return special.log_ratio(p._a, p._rate) - special.log_minus_digamma(p._a)
        case LogNormal():
            return p.loc
        case Pareto():
            return jnp.log(p.scale) + 1 / p.alpha
    assert isinstance(p, Uniform)
    return _mean_log_between(p.low, p.high)


def _mean_log_between(low: Array, high: Array) -> Array:
    # Below 0 the KL is infinite anyway; these stand-ins keep its gradient from being NaN.
    low, high = jnp.where(low < 0, 0, low), jnp.where(low < 0, 1, high)
    log_ratio = special.log_ratio(high, jnp.where(low == 0, high, low))
    return jnp.log(high) - 1 + low / (high - low) * log_ratio


def _log_mean_decay(p: Distribution, scale: Array) -> Array:
    """``log E[exp(-x / scale)]``."""
    match p:
        case Exponential():
            return -jnp.log1p(1 / (p.rate * scale))
        case GammaBase():
            return -p._a * jnp.log1p(1 / (p._rate * scale))
        case Normal():
            return (p.scale / scale) ** 2 / 2 - p.loc / scale
    assert isinstance(p, Uniform)
    span = p._width / scale
    return special.log1mexp(-span) - jnp.log(span) - p.low / scale


# The mean of q's log-density under p, for each q.


def _normal(p: Distribution, q: Normal) -> Array:
    squares = (p._variance() + (p._mean() - q.loc) ** 2) / q.scale**2
    return -squares / 2 - jnp.log(q.scale) - HALF_LOG_2PI


def _laplace(p: Normal, q: Laplace) -> Array:
    gap = p.loc - q.loc
    z = gap / p.scale / math.sqrt(2)
    distance = p.scale * math.sqrt(2 / math.pi) * jnp.exp(-(z**2)) + gap * jax.lax.erf(z)
    return -distance / q.scale - jnp.log(2 * q.scale)


def _gumbel(p: Distribution, q: Gumbel) -> Array:
    decay = jnp.exp(_log_mean_decay(p, q.scale) + q.loc / q.scale)
    return (q.loc - p._mean()) / q.scale - decay - jnp.log(q.scale)


def _exponential(p: Distribution, q: Exponential) -> Array:
    return jnp.log(q.rate) - q.rate * p._mean()


def _gamma(p: Distribution, q: GammaBase) -> Array:
    # The density at p's mean, corrected for the curvature of the logarithm.
    mean = jnp.where((p._mean() > 0) & (p._mean() < jnp.inf), p._mean(), 1)
    value = q._log_prob(mean) + (q._a - 1) * (_mean_log(p) - jnp.log(mean))
    return jnp.where(p._mean() == jnp.inf, -jnp.inf, value)


def _pareto(p: Uniform, q: Pareto) -> Array:
    return jnp.log(q.alpha) - _mean_log(p) - q.alpha * (_mean_log(p) - jnp.log(q.scale))


def _uniform(p: Distribution, q: Uniform) -> Array:
    return -jnp.log(q._width)


def _beta(p: Uniform, q: Beta) -> Array:
    a, b = q._shapes
    mean_log1m = _mean_log_between(1 - p.high, 1 - p.low)
    return (a - 1) * _mean_log(p) + (b - 1) * mean_log1m - special.log_beta(a, b)


def _continuous_bernoulli(p: Distribution, q: ContinuousBernoulli) -> Array:
    return q._log_prob(p._mean())


def _register(mean_log_density: Callable[[Any, Any], Array], Q: type, *Ps: type) -> None:
    def rule(p: Distribution, q: Distribution) -> Array:
        inner, outer = p._range("kl_divergence"), q._range("kl_divergence")
        within = (outer.low <= inner.low) & (inner.high <= outer.high)
        return jnp.where(within, jnp.maximum(-p._entropy() - mean_log_density(p, q), 0), jnp.inf)

    for P in Ps:
        register_kl(P, Q)(rule)


def _register_infinite(Ps: list[type], Qs: list[type]) -> None:
    """For pairs in which p always has mass outside q's support."""
    for P in Ps:
        for Q in Qs:
            register_kl(P, Q)(lambda p, q: jnp.asarray(jnp.inf))


_ON_THE_LINE: list[type] = [Gumbel, Laplace, Logistic, Normal]
_FROM_ZERO: list[type] = [Exponential, GammaBase, HalfNormal, LogNormal]
_UNIT: list[type] = [Beta, ContinuousBernoulli]

_register(_normal, Normal, *_UNIT, *_FROM_ZERO, Gumbel, Laplace, Logistic, Pareto, Uniform)
_register(_laplace, Laplace, Normal)
_register(_gumbel, Gumbel, Exponential, GammaBase, Normal, Uniform)
_register(_exponential, Exponential, *_UNIT, GammaBase, HalfNormal, LogNormal, Pareto, Uniform)
_register(_gamma, GammaBase, Beta, Exponential, LogNormal, Pareto, Uniform)
_register(_pareto, Pareto, Uniform)
_register(_uniform, Uniform, *_UNIT)
_register(_beta, Beta, Uniform)
_register(_continuous_bernoulli, ContinuousBernoulli, Beta, Uniform)
_register_infinite(_ON_THE_LINE, [*_FROM_ZERO, Pareto])
_register_infinite([*_ON_THE_LINE, *_FROM_ZERO, Pareto], [*_UNIT, Uniform])
_register_infinite([*_FROM_ZERO, *_UNIT], [Pareto])


@register_kl(Bernoulli, Poisson)
def _bernoulli_poisson(p: Bernoulli, q: Poisson) -> Array:
    return q.rate - weigh(p.probs, jnp.log(q.rate)) - p._entropy()


@register_kl(Poisson, Bernoulli)
@register_kl(Poisson, Binomial)
def _poisson_bounded(p: Poisson, q: Distribution) -> Array:
    return jnp.where(p.rate == 0, -q.log_prob(0), jnp.inf)
