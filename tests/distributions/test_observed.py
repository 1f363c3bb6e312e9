"""Distributions of what is observed: intervals, rankings and samples."""

import itertools

import jax
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import probjax as pj


def test_survival_data_of_every_kind():
    x = np.array([[2, 5], [4, inf], [0, 1], [3, 3], [nan, 2], [2, nan], [1, 4]])
    left, right = np.array([[0, 0, 0, 0, 1, 0, 1], [0, 0, 0, 0, 0, 1, 1]], bool)

    def ours(k):
        return pj.IntervalCensored(pj.Weibull(3.0, k), left, right).log_prob(x)

    def theirs(k):
        t = stats.weibull_min(k, 0, 3)
        inside = [t.cdf(5) - t.cdf(2), t.sf(4), t.cdf(1), t.pdf(3)]
        return np.log([*inside, t.cdf(2), t.sf(2), t.cdf(1) + t.sf(4)])

    got, slope = jax.jit(jax.value_and_grad(lambda k: ours(k) @ np.arange(1, 8)))(0.75)
    assert_allclose(got, theirs(0.75) @ np.arange(1, 8), rtol=1e-5)
    assert_allclose(slope, (theirs(0.7501) - theirs(0.7499)) @ np.arange(1, 8) / 2e-4, rtol=1e-4)


def test_intervals_pair_with_the_rows_of_a_prediction():
    d = pj.IntervalCensored(pj.likelihoods.normal(np.zeros((8, 2))), right_censored=np.ones(8))
    assert jax.eval_shape(d.log_prob, np.ones((8, 2))).shape == (8, 1)


def test_repeated_members_score_one_interval():
    def score():
        d = pj.IntervalCensored(pj.Normal()), pj.Quantized(pj.Normal())
        return d[0].broadcast_to(5).log_prob([0, 1]), d[1].broadcast_to(5).log_prob(1)

    assert [x.shape for x in jax.eval_shape(score)] == [(5,), (5,)]


def test_empirical_matches_numpy():
    samples = np.random.default_rng(0).integers(-5, 9, (2, 40))
    p, x = np.array([[0.01], [0.1], [0.5], [0.93]]), np.array([[-9], [0], [0.5], [8]])

    @jax.jit
    def run(d):
        return d.icdf(p), d.isf(1 - p), d.cdf(x), d.prob(x), d.variance(), d.entropy(), d.kurtosis()

    icdf, isf, cdf, prob, *summaries = run(pj.Empirical(samples))
    assert_array_equal([icdf, isf], [np.quantile(samples, p[:, 0], 1, method="inverted_cdf")] * 2)
    assert_allclose(cdf, (samples <= x[..., None]).mean(-1), rtol=1e-6)
    assert_allclose(prob, (samples == x[..., None]).mean(-1), rtol=1e-6)
    entropy = [stats.entropy(np.bincount(row + 5)) for row in samples]
    assert_allclose(summaries, [samples.var(1), entropy, stats.kurtosis(samples, 1)], rtol=1e-5)


def test_empirical_of_weighted_vectors():
    rows, weights = np.array([[1, 2], [0, 5], [1, 2], [1, 0]]), [2, 3, 2, 1]
    d = pj.Empirical(rows, 1, weights=weights)
    covariance, mode, prob = jax.jit(lambda d: (d.covariance(), d.mode(), d.prob(rows)))(d)
    assert_allclose(covariance, np.cov(rows.T, aweights=weights, bias=True), rtol=1e-6)
    assert_array_equal(mode, [1, 2])
    assert_allclose(prob, [1 / 2, 3 / 8, 1 / 2, 1 / 8], rtol=1e-6)


def test_rankings_are_drawn_as_they_are_scored():
    orders, d = np.array(list(itertools.permutations(range(4)))), pj.PlackettLuce([1, 0, 3, 0])
    prob, x = jax.jit(lambda d: (d.prob(orders), d.sample(jax.random.key(0), 10_000)))(d)
    assert_allclose(np.sort(prob)[::-1], [3 / 8] * 2 + [1 / 8] * 2 + [0] * 20, rtol=1e-4)
    assert_allclose((np.asarray(x)[:, None] == orders).all(-1).mean(0), prob, atol=0.025)  # 5 s.e.


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pj.Empirical(np.ones((5, 1))), r"along axis -1, got shape \(5, 1\)"),
        (lambda: pj.Empirical([1, 2], weights=[1, 2, 3]), "each of the 2 samples, got 3"),
        (lambda: pj.IntervalCensored(pj.Normal()).log_prob(1.0), r"axis of \(lower, upper\)"),
        (lambda: pj.Quantized(pj.Poisson(1.0)), "base must be continuous"),
        (lambda: pj.Folded(pj.Deterministic(1.0)), "point masses"),
        (lambda: pj.ZeroSumNormal(1.0, (0,)), "event_shape"),
        (lambda: pj.ProjectedNormal([1.0]), "at least 2 entries"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()
