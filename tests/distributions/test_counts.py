"""What is summed at a fixed cost, against sums over every count in float64."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import probjax as pj
from tests.distributions.cases import chance, size
from tests.distributions.sweep import ULPS

TOTALS = np.array([0, 1, 2, 5, 23, 24, 25, 30, 47, 48, 49, 50, 100, 1000, 20_000] * 4 + [10**6])


def draws(*ranges):
    rng = np.random.default_rng(0)
    return [np.float32(draw(rng, len(TOTALS))).astype(float) for draw in ranges]


def entropy(log_mass):
    return special.entr(np.exp(log_mass)).sum()


@pytest.mark.slow
def test_beta_binomial():
    (a, b), rng = draws(size, size), np.random.default_rng(0)
    levels = np.array([1e-25, 1e-9, 1e-3, 0.4, 0.6])
    x, expected, summaries = [], [], []
    for n, *shapes in zip(TOTALS, a, b, strict=True):
        log_mass = stats.betabinom.logpmf(np.arange(n + 1), n, *shapes)
        cdf = np.logaddexp.accumulate(log_mass)
        sf = np.append(np.logaddexp.accumulate(log_mass[::-1])[-2::-1], -np.inf)
        k = [*np.searchsorted(cdf, np.log(levels)), *np.searchsorted(-sf, -np.log(levels))]
        x.append(k := [*k, *rng.integers(n + 1, size=3)])
        expected.append([log_mass[k], cdf[k], sf[k]])
        summaries.append([entropy(log_mass), log_mass.max()])

    @jax.jit
    def run(d, x):
        return [d.log_prob(x), d.log_cdf(x), d.log_sf(x)], [d.entropy(), d.log_prob(d.mode())]

    got, got_summaries = run(pj.BetaBinomial(a, b, TOTALS), np.transpose(x))
    expected = np.transpose(expected, (1, 2, 0))
    assert_allclose(got[0], expected[0], rtol=1e-5, atol=1e-5)
    assert_allclose(got[1:], expected[1:], rtol=1e-5, atol=1e-4)
    assert_allclose(np.transpose(got_summaries), summaries, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_binomial_entropy_and_kl_to_more_trials():
    p, q = draws(chance, chance)
    q[::2], more = p[::2], TOTALS + np.resize([1, 7, 300], len(TOTALS))
    got = jax.jit(lambda p, q: (p.entropy(), pj.kl_divergence(p, q)))(
        pj.Binomial(TOTALS, probs=p), pj.Binomial(more, probs=q)
    )
    expected = []
    for n, m, *chances in zip(TOTALS, more, p, q, strict=True):
        ours, theirs = stats.binom.logpmf(np.arange(n + 1)[:, None], [n, m], chances).T
        expected.append([entropy(ours), np.exp(ours) @ (ours - theirs)])
    assert_allclose(got[0], np.transpose(expected)[0], rtol=1e-5, atol=1e-6)
    assert_allclose(got[1], np.transpose(expected)[1], rtol=1e-3, atol=1e-8)


@pytest.mark.slow
def test_negative_binomial_entropy_and_kl():
    r, t = np.float32([[1e-3, 0.5, 0.5, 3, 40, 1e4, 1e6], [8, 7, -9, 0, 3, 2, -3]]).astype(float)
    s, u = r * [[1], [1 + 2**-8], [3]], t + np.array([[0.25], [0], [-1]])
    got = jax.jit(lambda p, q: (p.entropy(), pj.kl_divergence(p, q)))(
        pj.NegativeBinomial(r, logits=t), pj.NegativeBinomial(s, logits=u)
    )
    k = np.arange(120_000)[:, None]
    ours = stats.nbinom.logpmf(k, r, special.expit(-t))
    theirs = stats.nbinom.logpmf(k[:, None], s, special.expit(-u))
    assert_allclose(got[0], special.entr(np.exp(ours)).sum(0), rtol=1e-5)
    # The closest pairs' log-means differ by 2^-8, and 4 ulp of a logit move the square of that.
    expected, slack = (np.exp(ours[:, None]) * (ours[:, None] - theirs)).sum(0), 2 * ULPS * 2**8
    assert (abs(got[1] / expected - 1) <= 1e-4 + 2 * slack * (1 + abs(t))).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "log_mass"),
    [
        (
            lambda n, w: pj.Multinomial(n, probs=w),
            lambda x, n, w: stats.multinomial.logpmf(x, n, w / w.sum()),
        ),
        (
            lambda n, w: pj.DirichletMultinomial(w, n),
            lambda x, n, w: stats.dirichlet_multinomial.logpmf(x, w, n),
        ),
    ],
)
def test_entropy_of_vectors_of_counts(make, log_mass):
    n, weights = np.array([1, 9, 200]), np.array([[1, 2, 5], [0.125, 4, 60], [30, 0.5, 2]])
    expected = []
    for total, w in zip(n, weights, strict=True):
        cuts = np.array(list(itertools.combinations_with_replacement(range(total + 1), 2)))
        expected.append(entropy(log_mass(np.diff(cuts, prepend=0, append=total), total, w)))
    assert_allclose(make(n, weights).entropy(), expected, rtol=1e-5)


def test_entropy_at_a_billion_trials_is_that_of_the_limit():
    got = pj.Binomial(1e9, logits=[0.0, 20.0, -20.0, -np.inf]).entropy()
    rare = stats.poisson(1e9 * special.expit(-20)).entropy()
    assert_allclose(got, [stats.norm(0, 1e9**0.5 / 2).entropy(), rare, rare, 0], rtol=1e-5)


@pytest.mark.slow
def test_entropy_has_a_gradient():
    def exact(t):
        return stats.binom(500, special.expit(t)).entropy()

    slope = jax.jit(jax.grad(lambda t: pj.Binomial(500, logits=t).entropy()))(1.0)
    assert_allclose(slope, (exact(1.001) - exact(0.999)) / 0.002, rtol=1e-3)
