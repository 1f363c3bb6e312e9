"""Values of the families against SciPy, and at their limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import probjax as pj
from tests.marks import mostly_slow

KEY = jax.random.key(0)
PROBS = np.array([0.125, 0.5, 0.0, 0.375])
CLASSES = stats.rv_discrete(values=(range(4), PROBS))
CASES = {
    "Normal": (pj.Normal(1.0, 2.0), stats.norm(1, 2)),
    "Laplace": (pj.Laplace(-1.0, 0.5), stats.laplace(-1, 0.5)),
    "Bernoulli probs": (pj.Bernoulli(probs=0.75), stats.bernoulli(0.75)),
    "Bernoulli logits": (pj.Bernoulli(logits=-1.5), stats.bernoulli(special.expit(-1.5))),
    "Categorical probs": (pj.Categorical(probs=8 * PROBS), CLASSES),
    "Categorical logits": (pj.Categorical(logits=jnp.log(PROBS) + 3), CLASSES),
    "Poisson small": (pj.Poisson(2.5), stats.poisson(2.5)),
    "Poisson by its log-rate": (pj.Poisson(log_rate=-0.5), stats.poisson(np.exp(-0.5))),
    "Poisson large": (pj.Poisson(300.0), stats.poisson(300)),
}
TAILS = np.array([1e-9, 1e-4, 0.1, 0.3, 0.7, 0.99], np.float32).astype(float)


@pytest.mark.parametrize("name", mostly_slow(CASES, ["Normal", "Categorical logits"]))
def test_methods_match_scipy(name):
    d, reference = CASES[name]
    x = np.concatenate([reference.ppf(TAILS), reference.isf(TAILS)]).astype(np.float32)
    density = reference.logpmf if d.support.is_discrete else reference.logpdf
    assert_allclose(d.log_prob(x), density(x.astype(float)), rtol=1e-5)
    for ours, theirs in [(d.cdf, "cdf"), (d.sf, "sf"), (d.log_cdf, "logcdf"), (d.log_sf, "logsf")]:
        assert_allclose(ours(x), getattr(reference, theirs)(x.astype(float)), rtol=1e-4)
    assert_allclose(d.icdf(TAILS), reference.ppf(TAILS), rtol=1e-5, atol=1e-6)
    assert_allclose(d.isf(TAILS), reference.isf(TAILS), rtol=1e-5, atol=1e-6)
    ours = [d.mean(), d.variance(), d.stddev(), d.entropy(), jnp.log(d.perplexity())]
    theirs = [reference.mean(), reference.var(), reference.std(), *[reference.entropy()] * 2]
    assert_allclose(ours, theirs, rtol=1e-5)
    assert d.log_prob(d.mode()) >= d.log_prob(x).max()


@pytest.mark.parametrize(("d", "reference"), CASES.values(), ids=CASES)
def test_samples_follow_the_law(d, reference):
    x, n = np.asarray(d.sample(KEY, 100_000)), 100_000
    points = reference.ppf(np.linspace(0.01, 0.99, 50))
    # The Dvoretzky-Kiefer-Wolfowitz bound, at a level of 1e-6.
    assert_allclose((x[:, None] <= points).mean(0), reference.cdf(points), atol=(7.3 / n) ** 0.5)
    assert jnp.isfinite(d.log_prob(x)).all()


@pytest.mark.optimized
@pytest.mark.parametrize("rate", [9.99, 10.0, 1e7, 1e9])
def test_poisson_draws_keep_their_law_at_large_rates(rate):
    x = np.asarray(pj.Poisson(rate).sample(KEY, 100_000), float)
    assert abs(x.mean() - rate) < 5 * (rate / len(x)) ** 0.5
    assert x.var() == pytest.approx(rate, rel=5 * (2.1 / len(x)) ** 0.5)
    assert (x % 2).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.optimized
def test_quantiles_invert_a_discrete_cdf_at_its_steps():
    d, k = pj.Poisson(4.0), jnp.arange(12.0)
    assert_array_equal(d.icdf(d.cdf(k)), k)
    assert_array_equal(d.isf(d.sf(k)), k)


def test_enumerates_the_support():
    d = pj.Categorical(logits=jnp.arange(6.0).reshape(2, 3))
    assert d.has_enumerate_support
    assert not pj.Poisson(1.0).has_enumerate_support
    assert d.enumerate_support().shape == (3, 2)
    assert_allclose(d.prob(d.enumerate_support()).sum(0), 1, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("f", "at", "value", "slope"),
    [
        (lambda p: pj.Bernoulli(probs=p).log_prob(1), 1.0, 0, 1),
        (lambda p: pj.Bernoulli(probs=p).log_prob(0), 0.0, 0, -1),
        (lambda p: pj.Bernoulli(probs=p).log_prob(0), 1.0, -inf, 0),
        (lambda t: pj.Bernoulli(logits=t).log_prob(1), inf, 0, 0),
        (lambda t: pj.Bernoulli(logits=t).entropy(), -inf, 0, 0),
        (lambda t: pj.Bernoulli(logits=t).log_prob(0), 200.0, -200, -1),
        (lambda r: pj.Poisson(r).log_prob(0), 0.0, 0, -1),
        (lambda r: pj.Poisson(r).log_prob(2), 0.0, -inf, 0),
        (lambda r: pj.Poisson(r).cdf(0), 0.0, 1, -1),
        (lambda r: pj.Poisson(r).log_prob(3001000), 3e6, -8.542814774, 1 / 3000),
        (lambda t: pj.Poisson(log_rate=t).log_prob(0), -inf, 0, 0),
        (lambda t: pj.likelihoods.poisson(t).log_prob(3), -200.0, -600 - np.log(6), 3),
        (lambda t: pj.likelihoods.poisson(t).log_prob(100), -85.0, -8863.7394, 100),
        (jax.grad(lambda t: pj.Poisson(log_rate=t).log_prob(1e6)), 1.0, 1e6 - np.e, -np.e),
        (lambda t: pj.Poisson(log_rate=t).log_sf(1), -200.0, -400 - np.log(2), 2),
        (lambda t: pj.Truncated(pj.Poisson(log_rate=t), 1).log_prob(2), -99.0, -99.693147, 1),
        (lambda t: pj.kl_divergence(pj.Poisson(1.0), pj.Poisson(log_rate=t)), -200.0, 199, -1),
        (
            lambda t: pj.kl_divergence(pj.Bernoulli(probs=0.5), pj.Poisson(log_rate=t)),
            -200.0,
            100 - np.log(2),
            -0.5,
        ),
        (lambda p: pj.Categorical(probs=[1.0, p]).log_prob(0), 0.0, 0, -1),
        (lambda t: pj.Categorical(logits=[0.0, t, 0.0]).entropy(), -inf, np.log(2), 0),
        (lambda s: pj.Normal(0.0, s).log_prob(1e-30), 1e-30, 67.658614, 0),
        (lambda s: pj.Normal(0.0, s).log_prob(2e25), 1e25, -60.483566, 3e-25),
        (
            lambda p: pj.MixtureSameFamily(pj.Categorical(probs=[1.0, p]), pj.Poisson([1, 2])).prob(
                0
            ),
            0.0,
            np.exp(-1),
            np.exp(-2) - np.exp(-1),
        ),
    ],
)
def test_limits_have_the_right_value_and_gradient(f, at, value, slope):
    got, grad = jax.value_and_grad(f)(at)
    assert_allclose(got, value, rtol=1e-5)
    assert_allclose(grad, slope, rtol=1e-4, atol=0 if slope else 1e-6 / min(abs(at) or 1, 1))


def test_mixture_matches_scipy():
    d = pj.MixtureSameFamily(pj.Categorical(probs=[0.25, 0.75]), pj.Normal([-2, 1], [0.5, 2]))
    parts = [stats.Normal(mu=-2, sigma=0.5), stats.Normal(mu=1, sigma=2)]
    reference, x = stats.Mixture(parts, weights=[0.25, 0.75]), np.array([-40.0, -2, 0, 9, 50])
    assert_allclose(d.log_prob(x), reference.logpdf(x), rtol=1e-5)
    assert_allclose(d.log_cdf(x[:4]), reference.logcdf(x[:4]), rtol=1e-4)
    assert_allclose(d.log_sf(x[1:]), reference.logccdf(x[1:]), rtol=1e-4)
    assert_allclose(d.icdf(TAILS), reference.icdf(TAILS), rtol=1e-4)
    assert_allclose(jax.grad(d.icdf)(0.3), 1 / reference.pdf(reference.icdf(0.3)), rtol=1e-4)
    assert_allclose([d.mean(), d.variance()], [reference.mean(), reference.variance()], rtol=1e-5)
    assert stats.kstest(np.asarray(d.sample(KEY, 20_000), float), reference.cdf).pvalue > 1e-4
    assert d.has_grad


@pytest.mark.optimized
def test_mixture_variance_does_not_cancel():
    d = pj.MixtureSameFamily(pj.Categorical(probs=[1, 1]), pj.Normal([9999, 10001], 1.0))
    assert d.variance() == pytest.approx(2)


def test_covariance_of_a_mixture_of_vectors_matches_its_samples():
    parts = pj.Independent(pj.Normal([[0.0, 1.0], [2.0, -1.0]], [[1.0, 0.5], [0.3, 1.0]]), 1)
    d = pj.MixtureSameFamily(pj.Categorical(probs=[0.4, 0.6]), parts)
    assert_allclose(d.covariance(), np.cov(d.sample(KEY, 200_000).T), atol=0.03)  # 6 s.e.
