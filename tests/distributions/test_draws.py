"""Each family's draws against its CDF, which `test_accuracy` holds to SciPy's, across regimes."""

import jax
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose
from scipy import stats

import probjax as pj
from tests.marks import mostly_slow

KEY, DRAWS = jax.random.key(0), 200_000
SHAPES = np.array([0.05, 0.999, 1, 30, 1e7])
FIRST, SECOND = np.array([[0.1, 0.5, 2, 1e6, 1e7], [0.3, 1e5, 2, 3, 1e7]])
BOUNDS = np.array(
    [
        (-1, 2),
        (0, inf),
        (0.01, 3),
        (-inf, -4),
        (30, 30.01),
        (1e3, inf),
        (-1e-5, 2e-5),
        (2, 2.001),
        (3.9, inf),
        (-inf, inf),
        (-0.015, 0.016),
    ]
).T


def twin_of_truncated(base, low, high):
    return lambda x: (base.sf(low) - base.sf(x)) / (base.sf(low) - base.sf(high))


# The families that do more than invert their own CDF at a uniform draw, and SciPy's CDF.
CASES = {
    "Gamma": (pj.Gamma(SHAPES, 3.0), stats.gamma(SHAPES, 0, 1 / 3).cdf),
    "InverseGamma": (pj.InverseGamma(SHAPES, 3.0), stats.invgamma(SHAPES, 0, 3).cdf),
    "FisherSnedecor": (pj.FisherSnedecor(FIRST, SECOND), stats.f(FIRST, SECOND).cdf),
    "FisherSnedecor's limit": (pj.FisherSnedecor([6.0], inf), stats.gamma(3, 0, 1 / 3).cdf),
    "StudentT": (pj.StudentT([*SHAPES, inf], 1.0, 2.0), stats.t([*SHAPES, inf], 1, 2).cdf),
    "Cauchy": (pj.Cauchy([1.0], 2.0), stats.cauchy(1, 2).cdf),
    "Weibull": (pj.Weibull(2.0, [0.1, 50]), stats.weibull_min([0.1, 50], 0, 2).cdf),
    "Gumbel": (pj.Gumbel([1.0], 2.0), stats.gumbel_r(1, 2).cdf),
    "GeneralizedNormal": (
        pj.GeneralizedNormal(0.0, 2.0, [0.1, 1.5, 50]),
        stats.gennorm([0.1, 1.5, 50], 0, 2).cdf,
    ),
    "InverseGaussian": (
        pj.InverseGaussian([1e6, 2, 1e-3], 3.0),
        stats.invgauss(np.array([1e6, 2, 1e-3]) / 3, 0, 3).cdf,
    ),
    "VonMises": (pj.VonMises(3.0, [1e-3, 2, 1e6]), stats.vonmises([1e-3, 2, 1e6], 3).cdf),
    "TruncatedNormal": (
        pj.TruncatedNormal(-2 * BOUNDS[0].clip(0), 2.0, *2 * (BOUNDS - BOUNDS[0].clip(0))),
        stats.truncnorm(*BOUNDS, -2 * BOUNDS[0].clip(0), 2).cdf,
    ),
    "Truncated": (
        pj.Truncated(pj.Logistic(), [-1, 3, 100, 0], [2, inf, 101, 1e-4]),
        twin_of_truncated(stats.logistic, [-1, 3, 100, 0], [2, inf, 101, 1e-4]),
    ),
    "Truncated counts": (
        pj.Truncated(pj.Geometric(probs=0.25), [1, 20], [9, inf]),
        twin_of_truncated(stats.geom(0.25, -1), [0, 19], [9, inf]),
    ),
    "Geometric": (
        pj.Geometric(probs=[0.9, 1e-3, 2**-12, 1e-8]),
        stats.geom([0.9, 1e-3, 2**-12, 1e-8], -1).cdf,
    ),
    "DiscreteUniform": (
        pj.DiscreteUniform([3, -2, -(2**24)], [3, 4, 2**24]),
        stats.randint(*np.array([[3, -2, -(2**24)], [4, 5, 2**24 + 1]])).cdf,
    ),
    "NegativeBinomial": (
        pj.NegativeBinomial(SHAPES, probs=0.875),
        stats.nbinom(SHAPES, 0.125).cdf,
    ),
    "BetaBinomial": (
        pj.BetaBinomial(FIRST, SECOND, 40),
        lambda x: stats.betabinom(40, FIRST, SECOND).cdf(x),
    ),
    "OrderedLogistic": (
        pj.OrderedLogistic([0.5], [-1.0, 2.0]),
        lambda x: stats.logistic.cdf(np.array([-1, 2, inf])[x.astype(int)] - 0.5),
    ),
    "MixtureSameFamily": (
        pj.MixtureSameFamily(pj.Categorical(probs=[[1, 3], [1, 0]]), pj.Normal([-1.0, 2.0])),
        lambda x: stats.norm.cdf(x + 1) * [0.25, 1] + stats.norm.cdf(x - 2) * [0.75, 0],
    ),
}


@pytest.mark.parametrize("family", mostly_slow(CASES, ["Gamma", "Geometric"]))
def test_draws_follow_the_law(family):
    d, cdf = CASES[family]
    x = np.asarray(d.sample(KEY, DRAWS), float)
    at = np.quantile(x, np.linspace(0.02, 0.98, 49), 0, method="lower")
    # The Dvoretzky-Kiefer-Wolfowitz bound at a level of 1e-6, which is 0.6%.
    assert_allclose((x[:, None] <= at).mean(0), cdf(at), rtol=0, atol=(7.3 / DRAWS) ** 0.5)


@pytest.mark.parametrize("d", [pj.Geometric(probs=1e-8), pj.DiscreteUniform(-(2**24), 2**24)])
def test_draws_skip_no_count(d):
    x = np.asarray(d.sample(KEY, DRAWS))
    assert stats.chisquare(np.bincount(x % 64)).pvalue > 1e-4


def test_directions_follow_the_law():
    kappa, t = np.array([0, 3, 1e6]), np.linspace(0, 1, 20_001)[1:, None]
    x = np.asarray(pj.VonMisesFisher(np.eye(5)[0], kappa).sample(KEY, DRAWS), float)
    angle = np.arctan2(np.linalg.norm(x[..., 1:], axis=-1), x[..., 0])
    grid = t * [np.pi, np.pi, 0.01]
    cdf = np.cumsum(np.exp(kappa * (np.cos(grid) - 1)) * np.sin(grid) ** 3, 0)
    got = (angle[:, None] <= grid[::400]).mean(0)
    assert_allclose(got, cdf[::400] / cdf[-1], rtol=0, atol=(7.3 / DRAWS) ** 0.5)


@pytest.mark.slow
def test_truncated_normal_draws_have_the_gradient_of_their_mean():
    def both(row):
        d = pj.TruncatedNormal(*row)
        return d.sample(KEY, DRAWS).mean(), d.mean()

    rows = np.array([(0.5, 2, -1, inf), (0, 1, -inf, -4), (0, 1, 18, 18.125), (1, 3, -1, 0)])
    got, expected = jax.jit(jax.vmap(jax.jacrev(both)))(rows)
    assert_allclose(got, expected, rtol=0.02, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "d",
    [
        pj.StudentT(0.05),
        pj.InverseGamma(0.02),
        pj.FisherSnedecor(0.05, 0.05),
        pj.StudentT(inf),
        pj.LogNormal(50, 15),
        pj.Pareto(1, 0.02),
    ],
    ids=repr,
)
def test_draws_that_overflow_leave_gradients_finite(d):
    def loss(d):
        return jax.numpy.log(jax.numpy.abs(d.sample(KEY, 2000))).mean()

    assert np.isfinite(jax.tree.leaves(jax.jit(jax.grad(loss))(d))).all()
