"""One row for each univariate family: an example, SciPy's twin, and where its parameters roam."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import special, stats

import probjax as pj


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


@dataclasses.dataclass
class Case:
    make: Callable
    reference: Callable
    example: tuple
    ranges: tuple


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
    "Bernoulli": Case(lambda p: pj.Bernoulli(probs=p), stats.bernoulli, (0.3,), (chance,)),
    "Poisson": Case(pj.Poisson, stats.poisson, (2.5,), (size,)),
    "Binomial": Case(lambda n, p: pj.Binomial(n, probs=p), stats.binom, (12, 0.3), (count, chance)),
    "Geometric": Case(
        lambda p: pj.Geometric(probs=p), lambda p: stats.geom(p, -1), (0.3,), (chance,)
    ),
    "NegativeBinomial": Case(
        lambda r, t: pj.NegativeBinomial(r, logits=t),
        lambda r, t: stats.nbinom(r, special.expit(-t)),
        (2.5, 0.5),
        (size, between(-14, 2)),
    ),
}
