"""The cases of `densities.py`: every family and KL divergence that NumPyro or TFP has too.

A case gives the parameters for a layout, and `density_peers.py` says how each library takes them.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

POINTS = 100_000


@dataclasses.dataclass
class Draws:
    """Makes parameters of the shape ``batch``. Locations have the shape ``places``."""

    batch: tuple
    places: tuple
    rng: np.random.Generator

    def place(self, *event):
        return self.rng.normal(size=self.places + event)

    def real(self, *event):
        return self.rng.normal(size=self.batch + event)

    def size(self, low=0.5, high=2.0, *event):
        """Spread evenly over the orders of magnitude between two bounds."""
        return np.exp(self.rng.uniform(np.log(low), np.log(high), self.batch + event))

    def shape(self, *event):
        return self.size(0.5, 50, *event)

    def chance(self):
        return self.rng.uniform(0.05, 0.95, self.batch)

    def count(self):
        return self.rng.integers(10, 100, self.batch)

    def probs(self, classes):
        return self.rng.dirichlet(np.full(classes, 2.0), self.batch)

    def tril(self, n):
        return np.tril(self.real(n, n), -1) / n + self.size(0.5, 2, n, 1) * np.eye(n)

    def definite(self, n):
        tril = self.tril(n)
        return tril @ tril.mT


@dataclasses.dataclass
class Case:
    """``values(rng, points, *parameters)`` lie in the support. A KL has a second family instead."""

    family: str
    parameters: Callable
    values: Callable | str
    points: int = POINTS
    layouts: tuple = ("shared", "own")

    def arguments(self, layout):
        """The parameters, and the values or else the parameters of the second distribution."""
        rng, n = np.random.default_rng(0), self.points
        own = Draws((n,), (n,), rng)
        draws = {"own": own, "shared": Draws((), (), rng), "own location": Draws((), (n,), rng)}
        if isinstance(self.values, str):  # Many posteriors, and one prior or one for each.
            second = CASES[self.values].parameters
            return _narrow(self.parameters(own)), _narrow(second(draws[layout]))
        parameters = self.parameters(draws[layout])
        return _narrow(parameters), _narrow([self.values(rng, n, *parameters)])[0]


def _narrow(arrays):
    return [np.asarray(x, np.int32 if np.asarray(x).dtype.kind in "iu" else "f4") for x in arrays]


def _real(*event):
    return lambda rng, n, *_: rng.normal(size=(n, *event))


def _positive(rng, n, *_):
    return rng.gamma(2.0, 1.0, n)


def _unit(rng, n, *_):
    return rng.uniform(0.001, 0.999, n)


def _below(limit):
    return lambda rng, n, *_: rng.integers(limit, size=n)


def _between(rng, n, *parameters):
    low, high = parameters[-2:]
    return low + (high - low) * _unit(rng, n)


def _counts(rng, n, *_):
    return rng.multinomial(20, np.full(10, 0.1), n)


def _covariances(rng, n, *_):
    roots = rng.normal(size=(n, 4, 12))
    return roots @ roots.swapaxes(1, 2) / 12


def _correlation_factors(rng, n, *_):
    return _unit_rows(np.linalg.cholesky(_covariances(rng, n)))


def _unit_rows(factors):
    return factors / np.linalg.norm(factors, axis=-1, keepdims=True)


def _correlations(rng, n, *_):
    factors = _correlation_factors(rng, n)
    return factors @ factors.mT


def _centered(rng, n, *_):
    x = rng.normal(size=(n, 8))
    return x - x.mean(-1, keepdims=True)


def _directions(rng, n, *_):
    x = rng.normal(size=(n, 3))
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def _rankings(rng, n, *_):
    return rng.random((n, 8)).argsort()


def _intervals(rng, n, *_):
    return rng.uniform(0.5, 2, (n, 2)).cumsum(-1)


def _located(family, parameters=lambda d: (d.place(), d.size()), values=None, points=POINTS):
    """Also as in a regression, where only the location is a point's own."""
    return Case(family, parameters, values or _real(), points, ("shared", "own location", "own"))


def _vectors(family, parameters):
    return _located(family, parameters, _real(8), 10_000)


_CASES = [
    *map(_located, ["Normal", "Laplace", "Logistic", "Cauchy", "Gumbel"]),
    _located("LogNormal", values=_positive),
    _located("StudentT", lambda d: (d.size(2, 50), d.place(), d.size())),
    _located("AsymmetricLaplace", lambda d: (d.place(), d.size(), d.size())),
    _located("VonMises", lambda d: (d.place(), d.shape()), _unit),
    _located("TruncatedNormal", lambda d: (d.place(), d.size(), -d.size(), d.size()), _between),
    Case("Truncated Cauchy", lambda d: (d.real(), d.size(), -d.size(), d.size()), _between),
    Case("Uniform", lambda d: (-d.size(), d.size()), _between),
    Case("LogUniform", lambda d: (d.size(0.1, 1), d.size(2, 10)), _between),
    *(Case(f, lambda d: (d.size(),), _positive) for f in ["HalfNormal", "HalfCauchy"]),
    Case("Exponential", lambda d: (d.size(),), _positive),
    Case("Chi2", lambda d: (d.shape(),), _positive),
    *(Case(f, lambda d: (d.shape(), d.size()), _positive) for f in ["Gamma", "InverseGamma"]),
    Case("Weibull", lambda d: (d.size(), d.size()), _positive),
    Case("Pareto", lambda d: (d.size(), d.shape()), lambda rng, n, s, _: s / _unit(rng, n)),
    *(Case(f, lambda d: (d.shape(), d.shape()), _unit) for f in ["Beta", "Kumaraswamy"]),
    Case("BetaProportion", lambda d: (d.chance(), d.shape()), _unit),
    Case("Gompertz", lambda d: (d.size(), d.size()), _unit),
    Case("Levy", lambda d: (-d.size(), d.size()), _positive),
    Case("Dagum", lambda d: (d.size(), d.size(), d.size()), _positive),
    Case("Horseshoe", lambda d: (d.size(),), _real()),
    _located("SoftLaplace"),
    _located("LogLogistic", values=_positive),
    _located("LogitNormal", values=_unit),
    *(
        _located(family, lambda d: (d.place(), d.size(), d.size()))
        for family in ["TwoPieceNormal", "ExponentiallyModifiedGaussian"]
    ),
    _located("JohnsonSU", lambda d: (d.real(), d.size(), d.place(), d.size())),
    Case("RelaxedBernoulli", lambda d: (d.size(), d.real()), _unit),
    Case("Transformed Normal", lambda d: (d.real(), d.size()), _unit),
    Case("TanhNormal", lambda d: (d.real(), d.size()), _unit),
    Case("Bernoulli", lambda d: (d.chance(),), _below(2)),
    Case("Bernoulli from logits", lambda d: (d.real(),), _below(2)),
    Case("Binomial", lambda d: (d.count(), d.chance()), _below(10)),
    Case("Binomial from logits", lambda d: (d.count(), d.real()), _below(10)),
    Case("BetaBinomial", lambda d: (d.shape(), d.shape(), d.count()), _below(10)),
    Case("Geometric", lambda d: (d.chance(),), _below(10)),
    Case("Poisson", lambda d: (d.shape(),), lambda rng, n, rate: rng.poisson(rate, n)),
    Case("NegativeBinomial", lambda d: (d.shape(), d.real()), _below(50)),
    Case("NegativeBinomial2", lambda d: (d.shape(), d.shape()), _below(50)),
    Case("Skellam", lambda d: (d.shape(), d.shape()), _below(10), 20_000),
    Case("Zipf", lambda d: (1 + d.size(),), lambda rng, n, _: rng.integers(1, 50, n)),
    Case("ZeroInflated Poisson", lambda d: (d.shape(), d.chance()), _below(10)),
    Case("Hurdle Poisson", lambda d: (d.shape(), d.chance()), _below(10)),
    Case("Folded Normal", lambda d: (d.real(), d.size()), _positive),
    Case("Quantized Logistic", lambda d: (d.real(), d.size()), _below(10)),
    Case("IntervalCensored Weibull", lambda d: (d.size(), d.size()), _intervals),
    Case("DiscreteUniform", lambda d: (-d.count(), d.count()), _below(10)),
    Case("Categorical, 10", lambda d: (d.real(10),), _below(10), 10_000),
    Case("Categorical, 1,000", lambda d: (d.real(1000),), _below(1000), 1024),
    Case("Categorical, 32,000", lambda d: (d.real(32_000),), _below(32_000), 64, ("own",)),
    Case("Categorical from probs, 10", lambda d: (d.probs(10),), _below(10), 10_000),
    _located("OrderedLogistic", lambda d: (d.place(), np.sort(d.real(4))), _below(5), 20_000),
    Case("Mixture of normals, 8", lambda d: (d.real(8), d.real(8), d.shape(8)), _real(), 20_000),
    Case("Mixture of families", lambda d: (d.real(3), d.real(), d.size()), _real(), 20_000),
    Case("Multinomial, 10", lambda d: (d.probs(10),), _counts, 10_000),
    Case("Multinomial from logits, 10", lambda d: (d.real(10),), _counts, 10_000),
    Case("DirichletMultinomial, 10", lambda d: (d.shape(10),), _counts, 10_000),
    Case(
        "Dirichlet, 10",
        lambda d: (d.shape(10),),
        lambda rng, n, _: rng.dirichlet(np.full(10, 2.0), n),
        10_000,
    ),
    _vectors("Independent Normal, 8", lambda d: (d.place(8), d.size(0.5, 2, 8))),
    _vectors("MultivariateNormal, 8", lambda d: (d.place(8), d.tril(8))),
    _located("MultivariateNormal, 64", lambda d: (d.place(64), d.tril(64)), _real(64), 256),
    *(
        _vectors(f"MultivariateNormal from {form}, 8", lambda d: (d.place(8), d.definite(8)))
        for form in ["covariance", "precision"]
    ),
    _vectors("MultivariateStudentT, 8", lambda d: (d.size(2, 50), d.place(8), d.tril(8))),
    _vectors("LowRankMultivariateNormal, 8", lambda d: (d.place(8), d.real(8, 2), d.shape(8))),
    Case("GaussianRandomWalk, 64", lambda d: (d.size(),), _real(64), 2000),
    Case("GaussianCopula, 4", lambda d: (d.real(4), _unit_rows(d.tril(4))), _real(4), 10_000),
    Case("MatrixNormal, 4", lambda d: (d.real(4, 4), d.tril(4), d.tril(4)), _real(4, 4), 2000),
    Case("Wishart, 4", lambda d: (d.size(5, 50), d.tril(4)), _covariances, 2000),
    Case("InverseWishart, 4", lambda d: (d.size(5, 50), d.tril(4)), _covariances, 2000),
    Case("WishartCholesky, 4", lambda d: (d.size(5, 50), d.tril(4)), _correlation_factors, 2000),
    Case("LKJ, 4", lambda d: (d.shape(),), _correlations, 2000),
    Case("ZeroSumNormal, 8", lambda d: (d.size(),), _centered, 10_000, ("shared",)),
    Case("ProjectedNormal, 3", lambda d: (d.real(3),), _directions, 20_000),
    Case("PlackettLuce, 8", lambda d: (d.shape(8),), _rankings, 10_000),
    Case("LKJCholesky, 4", lambda d: (d.shape(),), _correlation_factors, 10_000),
]
CASES = {case.family: case for case in _CASES}

_PAIRS = [
    *((f, f) for f in ["Normal", "Gamma", "Beta", "Dirichlet, 10", "Categorical from probs, 10"]),
    *((f, f) for f in ["Independent Normal, 8", "MultivariateNormal, 8"]),
    ("Weibull", "Gamma"),
]
DIVERGENCES = {
    f"KL {p}" + (f" to {q}" if q != p else ""): dataclasses.replace(
        CASES[p], values=q, layouts=("shared", "own")
    )
    for p, q in _PAIRS
}
