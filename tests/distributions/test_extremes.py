"""Closed forms where a formula overflows, underflows or meets the end of its support."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import log
from numpy.testing import assert_allclose

import probjax as pj
from probjax.bijectors import Affine, Exp, Power

KEY = jax.random.key(0)
HALVES = pj.Categorical(probs=[0.5, 0.5])
kl = pj.kl_divergence

VALUES = [
    (lambda t: pj.Categorical(logits=[0, t]).entropy(), -20, 21 * np.exp(-20)),
    (lambda t: pj.Categorical(logits=[0, t]).log_prob(0), -20, -np.exp(-20)),
    (lambda p: pj.Categorical(probs=[1, p]).log_prob(0), 1e-10, -1e-10),
    (lambda s: pj.LogNormal(0, s).stddev(), 7, np.exp(49)),
    (
        lambda s: pj.TransformedDistribution(
            pj.Normal(), [Affine(2, -s), Exp(), Power(-0.5), Affine(1, -3)]
        ).stddev(),
        12,
        3 * np.exp(35),
    ),
    (lambda k: pj.Poisson(3).cdf(k), 3.4e38, 1),
    (lambda s: pj.IntervalCensored(pj.LogNormal(0, s)).log_prob([0, 1]), 2, log(0.5)),
    (lambda s: pj.Weibull(s, 1 / 40).mean(), 1e-20, 8.15915e27),
    (lambda s: pj.Gumbel(0, s).stddev(), 1e-20, 1e-20 * np.pi / 6**0.5),
    (lambda s: pj.TruncatedNormal(0, s, 0, 1).variance(), 1e20, 1 / 12),
    (lambda a: pj.Kumaraswamy(a, 1e3).variance(), 1e-3, 0),
    (lambda t: pj.Geometric(logits=t).entropy(), -100, 101),
    (lambda t: pj.Geometric(logits=t).log_cdf(1), -100, log(2) - 100),
    (lambda x: pj.Triangular().log_cdf(x), 1e-20, log(2e-40)),
    (lambda t: kl(pj.Geometric(logits=t), pj.Geometric(logits=t + 1)), -100, np.e - 2),
    (lambda x: kl(pj.Cauchy(x), pj.Cauchy()), 1e20, log(1e40 / 4)),
    (lambda s: kl(pj.Laplace(0, s), pj.Normal(0, s)), 1e20, log(np.pi / 2) / 2),
    (lambda w: kl(pj.Uniform(0, w), pj.Beta(2, 2)), 1e-8, 1 - log(6e-16)),
    (lambda w: kl(pj.Uniform(0, w), pj.Beta(2, 1e6)), 1e-6, 1.5),
    (
        lambda h: kl(pj.Uniform(1 - h, 1 + h), pj.Gamma(2**20, 2**20)),
        2**-10,
        log(np.pi / 2) / 2 + 1 / 6,
    ),
    (
        lambda p: pj.MixtureSameFamily(pj.Categorical(probs=[p, 1]), pj.Gamma([0.5, 1])).prob(0),
        0,
        1,
    ),
]
SLOPES = [
    (lambda m: pj.Gumbel(m).cdf(-100), 0, 0),
    (lambda m: pj.GeneralizedExtremeValue(m, 1, 0).cdf(-100), 0, 0),
    (lambda s: pj.Censored(pj.Weibull(s, 50), high=10).log_prob(0.5), 1, -50),
    (lambda m: pj.MixtureSameFamily(HALVES, pj.Gumbel([0, m])).log_prob(0), 100, 0),
    (lambda k: pj.IntervalCensored(pj.Weibull(1, k)).log_prob([1e-9, 2e-9]), 1, log(4e-9)),
    (lambda r: pj.Censored(pj.Poisson(r), high=3).log_prob(0), 0, -1),
    (lambda p: pj.Censored(pj.Binomial(5, probs=p), high=3).log_prob(0), 0, -5),
    (lambda t: pj.Categorical(logits=[t, -20]).log_prob(0), 0, np.exp(-20)),
    (lambda t: pj.Categorical(logits=[t, 0, 0]).log_prob(0), 0, 2 / 3),
    (lambda x: pj.Gamma(1, 2).log_prob(x), 0, -2),
    (lambda x: pj.Weibull(2, 1).log_prob(x), 0, -0.5),
    (lambda x: pj.Kumaraswamy(1, 3.5).log_prob(x), 0, -2.5),
    (lambda x: pj.Dirichlet([1, 2, 3]).log_prob([x, 0.5 - x, 0.5]), 0, -2),
    (lambda p: pj.Geometric(probs=p).cdf(0), 1, 1),
    (lambda t: pj.Geometric(logits=t).entropy(), -50, -1),
    (lambda t: pj.Bernoulli(logits=t).stddev(), 100, -np.exp(-50) / 2),
    (lambda r: pj.Exponential(r).cdf(1e20), 1e-20, 1e20 / np.e),
    (lambda s: kl(pj.Normal(0, 1e-20), pj.Normal(0, s)), 2e-20, 3.75e19),
]


@pytest.mark.parametrize(("f", "at", "expected"), VALUES)
def test_values(f, at, expected):
    assert_allclose(jax.jit(f)(float(at)), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("f", "at", "expected"), SLOPES)
def test_gradients(f, at, expected):
    assert_allclose(jax.jit(jax.grad(f))(float(at)), expected, rtol=1e-4)


def half(x):
    return jnp.asarray(x, jnp.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: pj.Independent(pj.Dirichlet(half([[1, 2, 3]])), 1),
        lambda: pj.LKJCholesky(3, half(1)),
        lambda: pj.VonMisesFisher(half([0, 0, 1]), 5),
        lambda: pj.Wishart(3, scale_tril=half(np.eye(3))),
        lambda: pj.ZeroInflated(pj.Kumaraswamy(half(0.3), 0.3), gate=half(0.3)),
        lambda: pj.GeneralizedPareto(0, [1, 1e-3], [20, 10]),
        lambda: pj.GeneralizedExtremeValue(0, [1, 1e-3, 1], [20, 10, -20]),
    ],
)
def test_rounded_draws_have_a_finite_log_prob(make):
    d = make()
    assert np.isfinite(d.log_prob(d.sample(KEY, 2000)).astype(float)).all()


def test_a_mode_too_large_for_its_type_is_no_count():
    d = pj.Poisson([3.5, 1e10])
    assert jax.jit(pj.Poisson.mode)(d).tolist() == [3, -(2**31)]
    with pytest.raises(OverflowError, match="Poisson: the mode must fit in int32"):
        d.mode()
    with pytest.raises(OverflowError, match="Geometric: a draw must fit in int32"):
        pj.Geometric(probs=1e-12).sample(KEY, 10)


@pytest.mark.slow
def test_a_sum_over_counts_that_float32_cannot_resolve_is_nan():
    entropy = pj.Binomial([1e9, 1e15, 1e30], probs=0.5).entropy()
    np.testing.assert_allclose(entropy, [np.log(np.pi * np.e * 5e8) / 2, np.nan, np.nan], 1e-4)
