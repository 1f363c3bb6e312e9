"""Moments, intervals and expectations, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose
from scipy import integrate, stats

import probjax as pj
from probjax.distributions import Param, param
from tests.distributions.cases import CASES
from tests.marks import mostly_slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("name", mostly_slow(CASES, ["Gamma", "FisherSnedecor", "Binomial"]))
def test_skewness_and_kurtosis_match_scipy(name):
    case = CASES[name]
    got = jax.jit(lambda d: (d.skewness(), d.kurtosis()))(case.make(*case.example))
    assert_allclose(got, case.reference(*case.example).stats("sk"), rtol=1e-4, atol=1e-5)


def test_moments_that_do_not_exist():
    @jax.jit
    def shape(d):
        return d.skewness(), d.kurtosis()

    index = np.array([1.5, 2.5, 3.5])
    assert_allclose(shape(pj.StudentT(index)), [[nan, nan, 0], [nan, inf, inf]])
    assert_allclose(shape(pj.InverseGamma(index)), [[nan, inf, 96**0.5], [nan, inf, inf]], 1e-6)
    assert_allclose(shape(pj.Bernoulli(probs=0.0)), [nan, nan])


def test_a_parameter_can_have_the_name_of_a_method():
    class ByMean(pj.Distribution):
        scale: Param = param(pj.constraints.positive, alias="mean")
        support = pj.constraints.nonnegative

        def _mean(self):
            return self.scale

    assert ByMean(mean=2.0).mean() == ByMean(2.0).scale == 2
    assert repr(ByMean(2.0)).startswith("ByMean(mean=2.0")
    with pytest.raises(ValueError, match="ByMean: mean must be positive"):
        ByMean(-1.0)
    with pytest.raises(NotImplementedError, match="ByMean has no formula for variance"):
        ByMean(2.0).variance()


def summaries(d):
    return d.mean(), d.variance(), d.entropy()


def by_scipy(twin, low, high, clip=False):
    """The mean, variance and entropy of `twin`, truncated or else clipped."""
    atoms = [(low, twin.cdf(low)), (high, twin.sf(high))] if clip else []
    atoms = [(x, mass) for x, mass in atoms if mass > 0]
    total = 1 if clip else twin.sf(low) - twin.sf(high)

    def average(f):
        return integrate.quad(lambda x: f(x) * twin.pdf(x) / total, low, high, epsabs=0)[0]

    mean = average(lambda x: x) + sum(x * mass for x, mass in atoms)
    variance = average(lambda x: (x - mean) ** 2) + sum((x - mean) ** 2 * p for x, p in atoms)
    entropy = np.log(total) - average(twin.logpdf) - sum(p * np.log(p) for _, p in atoms)
    return mean, variance, entropy


@pytest.mark.slow
def test_truncated_moments_with_heavy_tails_and_far_out():
    rows = [(2.5, 1.5, inf), (1.5, 1, 50), (0.5, 2, 4), (15, 1e3, 1e4), (3, 2, 2.01)]
    rows = np.float32(rows).astype(float)
    alpha, low, high = np.r_[rows, [(1.5, 2, inf), (1, 2, inf)]].T
    got = np.transpose(jax.jit(summaries)(pj.Truncated(pj.Pareto(1.0, alpha), low, high)))
    assert_allclose(got[:5], [by_scipy(stats.pareto(a), *ends) for a, *ends in rows], rtol=1e-4)
    assert_allclose(got[5:, :2], [[6, inf], [inf, inf]], rtol=1e-4)
    assert np.isnan(pj.Cauchy().expect(lambda x: x))


@pytest.mark.slow
def test_censored_moments_and_their_slopes():
    rows = np.array([(0.5, 0, inf), (-9, 0, inf), (1, -1, 2)])

    def run(loc):
        return jnp.stack(summaries(pj.Censored(pj.Normal(loc), *rows.T[1:])), -1)

    def exact(step):
        return np.array([by_scipy(stats.norm(m + step), a, b, clip=True) for m, a, b in rows])

    got, slopes = jax.jit(lambda loc: jax.jvp(run, (loc,), (np.ones(3, "f"),)))(rows[:, 0])
    assert_allclose(got[:, :2], exact(0)[:, :2], rtol=1e-4)
    assert_allclose(got[:, 2], exact(0)[:, 2], atol=1e-5)
    assert_allclose(slopes, (exact(1e-4) - exact(-1e-4)) / 2e-4, rtol=1e-3, atol=1e-7)


def test_a_transformed_normal_has_the_moments_of_a_log_normal():
    def run(scale):
        d = pj.TransformedDistribution(pj.Normal(0.5, scale), pj.bijectors.Exp())
        return *summaries(d), d.skewness(), d.expect(lambda x: x, high=1.0)

    scale = np.array([0.05, 1, 2.5, 5.5])
    twin = stats.lognorm(scale, 0, np.exp(0.5))
    below = twin.mean() * stats.norm.cdf(-0.5 / scale - scale)
    expected = twin.mean(), twin.var(), twin.entropy(), twin.stats("s"), below
    assert_allclose(jax.jit(run)(scale), expected, rtol=1e-4)
    slope = jax.jit(jax.grad(lambda scale: run(scale)[0].sum()))(scale)
    assert_allclose(slope, scale * twin.mean(), rtol=1e-4)


@pytest.mark.slow
def test_the_exponential_of_a_heavy_tail_has_no_mean():
    exp = pj.bijectors.Exp()
    assert np.all(pj.TransformedDistribution(pj.StudentT([3, 30], [[0]], 0.01), exp).mean() == inf)
    means = pj.TransformedDistribution(pj.Exponential([0.9, 1, 1.05]), exp).mean()
    assert_allclose(means, [inf, inf, 21], rtol=1e-4)


@pytest.mark.slow
def test_expectations_of_counts_and_their_slopes():
    def run(p):
        d = pj.Geometric(probs=p)
        return d.expect(lambda k: jnp.stack([k, k**2])), d.expect(lambda k: k % 2, 3, 900)

    p = np.float32([0.5, 1e-2, 1e-3, 1e-6])
    (moments, odd), (slopes, _) = jax.jit(lambda p: jax.jvp(run, (p,), (jnp.ones(4),)))(p)
    p, q = p.astype(float), 1 - p.astype(float)
    assert_allclose(moments, [q / p, q * (1 + q) / p**2], rtol=1e-4)
    assert_allclose(slopes[0], -1 / p**2, rtol=1e-3)
    assert_allclose(odd, (p * q ** np.arange(3, 901, 2)[:, None]).sum(0), rtol=1e-4)


@pytest.mark.slow
def test_a_truncated_mixture_with_distant_peaks():
    parts = pj.Normal([0.0, 50.0], [1.0, 0.1])
    d = pj.Truncated(pj.MixtureSameFamily(pj.Categorical(probs=[0.5, 0.5]), parts), low=0.0)
    assert_allclose(d.mean(), ((2 / np.pi) ** 0.5 + 100) / 3, rtol=1e-5)


def test_median_and_interval():
    d, twin = pj.Gumbel([0.0, 1.0], 2.0), stats.gumbel_r([0, 1], 2)
    assert_allclose(d.median(), twin.median(), rtol=1e-6)
    assert_allclose(d.interval(1 - 1e-9), twin.interval(1 - 1e-9), rtol=1e-6)
    with pytest.raises(ValueError, match=r"level must be in \[0, 1\], got 95"):
        d.interval(95)
    with pytest.raises(ValueError, match=r"must end in batch shape \(2,\), got \(2, 1\)"):
        jax.eval_shape(lambda: d.expect(lambda x: x[:, None]))
    with pytest.raises(NotImplementedError, match="median needs a univariate"):
        pj.Independent(d, 1).median()


def test_draws_of_a_mixture_have_slopes_in_weights_and_components():
    def mean(w, loc):
        d = pj.MixtureSameFamily(pj.Categorical(probs=[w, 1 - w]), pj.Normal(loc))
        return d.sample(jax.random.key(0), 100_000).mean()

    in_weight, in_loc = jax.jit(jax.grad(mean, (0, 1)))(0.3, np.array([-1.0, 2.0]))
    assert_allclose(in_weight, -3, atol=0.03)  # 5 standard errors.
    assert_allclose(in_loc, [0.3, 0.7], atol=0.007)


def test_no_draw_can_move_over_a_gap_between_components():
    def mean(w):
        parts = [pj.Uniform(0.0, 1.0), pj.Uniform([0.5, 2.0], 3.0)]
        d = pj.Mixture(pj.Categorical(probs=jnp.stack([w, 1 - w], -1)), parts)
        return d.sample(jax.random.key(0), 100_000).mean(0).sum()

    assert_allclose(jax.jit(jax.grad(mean))(np.full(2, 0.5)), [-1.25, nan], atol=0.02)
