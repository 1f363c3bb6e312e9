"""One row for each univariate family: an example, SciPy's twin, and where its parameters roam."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import special, stats

import probjax as pj
from tests.distributions import twins


def size(rng, n):
    return 10 ** rng.uniform(-3, 6, n)


def place(rng, n):
    return rng.choice([-1, 0, 1], n) * size(rng, n)


def count(rng, n):
    return np.ceil(10 ** rng.uniform(0, 6, n))


def chance(rng, n):
    return special.expit(logit(rng, n))


def logit(rng, n):
    return rng.uniform(-14, 14, n)


def between(low, high):
    return lambda rng, n: rng.uniform(low, high, n)


def tail_index(rng, n):
    return rng.choice([-1, 0, 1], n) * 10 ** rng.uniform(-6, 0.3, n)


class _HalfT(stats.rv_continuous):
    def _logpdf(self, x, df):
        return stats.t.logpdf(x, df) + np.log(2)

    def _cdf(self, x, df):
        return np.where(x**2 < df, stats.f.cdf(x**2, 1, df), 1 - self._sf(x, df))

    def _sf(self, x, df):
        return 2 * stats.t.sf(x, df)


class _Kumaraswamy(stats.rv_continuous):
    def _logpdf(self, x, a, b):
        return np.log(a * b) + special.xlogy(a - 1, x) + (b - 1) / b * self._logsf(x, a, b)

    def _logsf(self, x, a, b):
        return b * np.where(x**a < 0.5, np.log1p(-(x**a)), np.log(-np.expm1(a * np.log(x))))

    def _cdf(self, x, a, b):
        return -np.expm1(self._logsf(x, a, b))

    def _sf(self, x, a, b):
        return np.exp(self._logsf(x, a, b))


for _twin in (_HalfT, _Kumaraswamy):
    _twin._pdf = lambda self, *arguments: np.exp(self._logpdf(*arguments))
HALF_T, KUMARASWAMY = _HalfT(a=0, shapes="df"), _Kumaraswamy(a=0, b=1, shapes="a, b")


def triangular(low, high, peak):
    """SciPy's, with the tail after the peak taken from its mirror image, where it cannot cancel."""
    twin = stats.triang((peak - low) / (high - low), low, high - low)
    mirror, rising = stats.triang((high - peak) / (high - low), -high, high - low), twin.cdf
    twin.cdf = lambda x: np.where(x < peak, rising(x), 1 - mirror.cdf(-x))
    twin.sf = lambda x: np.where(x < peak, 1 - rising(x), mirror.cdf(-x))
    return twin


@dataclasses.dataclass
class Case:
    make: Callable
    reference: Callable
    example: tuple
    ranges: tuple
    points: int = 2000  # Of the sweep. Fewer where the reference is a sum or an integral.


CASES = {
    "Normal": Case(pj.Normal, stats.norm, (1, 2), (place, size)),
    "Laplace": Case(pj.Laplace, stats.laplace, (-1, 0.5), (place, size)),
    "Logistic": Case(pj.Logistic, stats.logistic, (1, 2), (place, size)),
    "Cauchy": Case(pj.Cauchy, stats.cauchy, (1, 2), (place, size)),
    "StudentT": Case(pj.StudentT, stats.t, (9.5, 1, 2), (size, place, size)),
    "Gumbel": Case(pj.Gumbel, stats.gumbel_r, (1, 2), (place, size)),
    "Uniform": Case(
        pj.Uniform, lambda a, b: stats.uniform(a, b - a), (-1, 2), (lambda *a: -size(*a), size)
    ),
    "HalfNormal": Case(pj.HalfNormal, lambda s: stats.halfnorm(0, s), (2,), (size,)),
    "HalfCauchy": Case(pj.HalfCauchy, lambda s: stats.halfcauchy(0, s), (2,), (size,)),
    "LogNormal": Case(
        pj.LogNormal,
        lambda m, s: stats.lognorm(s, 0, np.exp(m)),
        (1, 0.4),
        (between(-20, 20), size),
    ),
    "Exponential": Case(pj.Exponential, lambda r: stats.expon(0, 1 / r), (2,), (size,)),
    "Weibull": Case(pj.Weibull, lambda s, k: stats.weibull_min(k, 0, s), (2, 1.5), (size, size)),
    "Pareto": Case(pj.Pareto, lambda s, a: stats.pareto(a, 0, s), (2, 9), (size, size)),
    "Gamma": Case(pj.Gamma, lambda a, r: stats.gamma(a, 0, 1 / r), (2.5, 2), (size, size)),
    "Chi2": Case(pj.Chi2, stats.chi2, (1.5,), (size,)),
    "InverseGamma": Case(
        pj.InverseGamma, lambda a, r: stats.invgamma(a, 0, r), (9, 2), (size, size)
    ),
    "Beta": Case(pj.Beta, stats.beta, (2.5, 1.5), (size, size)),
    "FisherSnedecor": Case(pj.FisherSnedecor, stats.f, (5, 20), (size, size)),
    "HalfStudentT": Case(pj.HalfStudentT, lambda df, s: HALF_T(df, 0, s), (9.5, 2), (size, size)),
    "Kumaraswamy": Case(pj.Kumaraswamy, KUMARASWAMY, (2.5, 1.5), (size, size)),
    "ContinuousBernoulli": Case(
        lambda t: pj.ContinuousBernoulli(logits=t),
        lambda t: stats.truncexpon(-t, 0, -1 / t),
        (-1.5,),
        (lambda *a: -size(*a),),
    ),
    "InverseGaussian": Case(
        pj.InverseGaussian, lambda m, c: stats.invgauss(m / c, 0, c), (2, 9), (size, size)
    ),
    "Triangular": Case(
        pj.Triangular,
        triangular,
        (-1, 2, 0.5),
        (lambda *a: -size(*a), size, between(-1e-3, 1e-3)),
    ),
    "LogUniform": Case(
        pj.LogUniform,
        stats.loguniform,
        (0.5, 3),
        (lambda *a: 1 / (1 + size(*a)), lambda *a: 1 + size(*a)),
    ),
    "AsymmetricLaplace": Case(
        pj.AsymmetricLaplace,
        lambda m, s, k: stats.laplace_asymmetric(k, m, s),
        (1, 2, 0.7),
        (place, size, lambda *a: size(*a) ** 0.5),
    ),
    "GeneralizedNormal": Case(
        pj.GeneralizedNormal,
        lambda m, s, b: stats.gennorm(b, m, s),
        (1, 2, 1.5),
        (place, size, lambda *a: size(*a) ** 0.25),
    ),
    "GeneralizedPareto": Case(
        pj.GeneralizedPareto,
        lambda m, s, c: stats.genpareto(c, m, s),
        (1, 2, -0.2),
        (place, size, tail_index),
    ),
    "GeneralizedExtremeValue": Case(
        pj.GeneralizedExtremeValue,
        lambda m, s, c: stats.genextreme(-c, m, s),
        (1, 2, 0.1),
        (place, size, tail_index),
    ),
    "SkewNormal": Case(pj.SkewNormal, twins.skew_normal, (1, 2, 3), (place, size, place), 200),
    "BetaProportion": Case(
        pj.BetaProportion, lambda m, c: stats.beta(m * c, (1 - m) * c), (0.4, 6), (chance, size)
    ),
    "Gompertz": Case(pj.Gompertz, lambda c, r: stats.gompertz(c, 0, 1 / r), (0.5, 2), (size, size)),
    "LogLogistic": Case(
        pj.LogLogistic,
        lambda m, s: stats.fisk(1 / s, 0, np.exp(m)),
        (1, 0.1),
        (between(-20, 20), lambda *a: 1 / size(*a) ** 0.5),
    ),
    "Levy": Case(pj.Levy, stats.levy, (1, 2), (place, size)),
    "Rice": Case(pj.Rice, twins.rice, (3, 2), (size, size), 200),
    "Rayleigh": Case(pj.Rayleigh, lambda s: stats.rayleigh(0, s), (2,), (size,)),
    "Frechet": Case(pj.Frechet, lambda s, k: stats.invweibull(k, 0, s), (2, 9), (size, size)),
    "Dagum": Case(pj.Dagum, twins.dagum, (0.7, 9, 2), (size,) * 3),
    "JohnsonSU": Case(
        pj.JohnsonSU, stats.johnsonsu, (0.5, 2, 1, 2), (between(-9, 9), size, place, size)
    ),
    "LogitNormal": Case(
        pj.LogitNormal, lambda m, s: stats.johnsonsb(-m / s, 1 / s), (0.5, 0.8), (logit, size)
    ),
    "ExponentiallyModifiedGaussian": Case(
        pj.ExponentiallyModifiedGaussian, twins.ex_gaussian, (1, 2, 0.4), (place, size, size), 200
    ),
    "SoftLaplace": Case(pj.SoftLaplace, stats.hypsecant, (1, 2), (place, size)),
    "DiscreteUniform": Case(
        lambda n: pj.DiscreteUniform(-2, n), lambda n: stats.randint(-2, n + 1), (5,), (count,)
    ),
    "Bernoulli": Case(lambda p: pj.Bernoulli(probs=p), stats.bernoulli, (0.3,), (chance,)),
    "Poisson": Case(pj.Poisson, stats.poisson, (2.5,), (size,)),
    "Binomial": Case(lambda n, p: pj.Binomial(n, probs=p), stats.binom, (12, 0.3), (count, chance)),
    "Geometric": Case(
        lambda p: pj.Geometric(probs=p), lambda p: stats.geom(p, -1), (0.3,), (chance,)
    ),
    "NegativeBinomial2": Case(
        pj.NegativeBinomial2, lambda m, r: stats.nbinom(r, r / (r + m)), (4, 2.5), (size, size)
    ),
    "Skellam": Case(pj.Skellam, twins.skellam, (4, 2.5), (size, size), 200),
    "Zipf": Case(pj.Zipf, twins.zipf, (6.5,), (lambda *a: 1.5 + size(*a) ** 0.25,)),
    "Hypergeometric": Case(
        lambda a, b, n: pj.Hypergeometric(a + b, a, n % (a + b)),
        lambda a, b, n: stats.hypergeom(a + b, a, n % (a + b)),
        (12, 8, 12),
        (count,) * 3,
        100,
    ),
    "NegativeBinomial": Case(
        lambda r, t: pj.NegativeBinomial(r, logits=t),
        lambda r, t: stats.nbinom(r, special.expit(-t)),
        (2.5, 0.5),
        (size, between(-14, 2)),
    ),
}
