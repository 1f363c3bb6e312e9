"""Gaussian and Student's t processes, and the Gaussian copula, against float64 formulas."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probjax as pj

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 2)), RNG.normal(size=6)


def matern(length, xp=jnp):
    def kernel(a, b):
        r = xp.linalg.norm((a - b) / length, axis=-1)
        return (1 + r) * xp.exp(-r)

    return kernel


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Matern:
    length: jax.Array

    def __call__(self, a, b):
        return matern(self.length)(a, b)


def prior(length):
    return X.sum(1), matern(length, np)(X[:, None], X) + 0.1 * np.eye(6)


def test_gradients_reach_closures_and_pytrees_through_a_distance_of_0():
    @jax.jit
    @jax.value_and_grad
    def log_prob(lengths):
        kernels = matern(lengths[0]), Matern(lengths[1])
        return sum(pj.GaussianProcess(k, X, jnp.sum, 0.1).log_prob(Y) for k in kernels)

    here, there = (stats.multivariate_normal(*prior(a)).logpdf(Y) for a in (1.5, 1.5 + 1e-6))
    value, slopes = log_prob(np.array([1.5, 1.5]))
    assert_allclose(value, 2 * here, rtol=1e-5)
    assert_allclose(slopes, (there - here) / 1e-6, rtol=1e-4)


def test_vmap_makes_a_batch_of_kernels_and_an_equal_closure_has_an_equal_structure():
    def make(length):
        return pj.GaussianProcess(matern(length), X, jnp.sum, 0.1)

    lengths = np.array([0.5, 2.0])
    first, second = (jax.jit(jax.vmap(lambda a: make(a)))(lengths) for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    covariance, variance = jax.jit(lambda d: (d.joint().covariance(), d.marginals().variance()))(
        first
    )
    assert_allclose(covariance, [prior(a)[1] for a in lengths], atol=1e-6)
    assert_allclose(variance, 1.1, rtol=1e-6)


@pytest.mark.usefixtures("strict_promotion")
def test_conditioning_in_two_rounds_matches_the_formulas():
    @jax.jit
    def run(y):
        d = pj.StudentTProcess([5.0, np.inf], matern(1.0), X[:2], jnp.sum, 0.1)
        d = d.condition(y[:2], X[2:4]).condition(y[2:4], X[4:])
        return d.mean(), d.covariance(), d.marginals().variance(), d.log_prob(y[4:])

    (mean, k), (got_mean, covariance, variance, log_prob) = prior(1.0), run(Y)
    gain, errors = np.linalg.solve(k[:4, :4], k[:4, 4:]).T, (Y - mean)[:4]
    rest, squares = k[4:, 4:] - gain @ k[:4, 4:], errors @ np.linalg.solve(k[:4, :4], errors)
    assert_allclose(got_mean, [mean[4:] + gain @ errors] * 2, rtol=1e-4)
    assert_allclose(covariance, [rest * (3 + squares) / 7, rest], rtol=1e-4)
    assert_allclose(variance, np.diagonal(covariance, 0, 1, 2), rtol=1e-5)
    whole, past = (stats.multivariate_t(mean[:n], 0.6 * k[:n, :n], 5).logpdf(Y[:n]) for n in (6, 4))
    assert_allclose(log_prob[0], whole - past, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.optimized
def test_dense_points_and_a_smooth_kernel_need_no_noise():
    x, new = np.linspace(0, 5, 400), np.linspace(0.1, 4.9, 400)

    @jax.jit
    def run(length):
        def kernel(a, b):
            return 100 * jnp.exp(-(((a - b) / length) ** 2) / 2)

        posterior = pj.GaussianProcess(kernel, x).condition(np.sin(x), new)
        return posterior.mean(), posterior.stddev(), posterior.sample(jax.random.key(0))

    mean, stddev, draw = jax.device_get(run(1.0))
    assert_allclose(mean, np.sin(new), atol=1e-3)
    assert 0 < stddev.min() < stddev.max() < 0.05  # That of the prior is 10.
    assert_allclose(draw, np.sin(new), atol=0.3)
    for length in (0.01, 30.0, 1e3):
        assert np.isfinite(run(length)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.GaussianProcess(jnp.subtract, X), r"one number .* got shape \(2,\)"),
        (lambda: pj.GaussianProcess(jnp.dot, X).condition(Y, Y), "must end in the 2 features"),
        (lambda: pj.GaussianProcess(jnp.dot, X).condition(Y * np.nan), "observations must be"),
        (lambda: pj.GaussianCopula(pj.Poisson(1.0), np.eye(2)), "must be continuous"),
        (lambda: pj.GaussianCopula(pj.Normal(Y), np.eye(2)), r"end in the size 2 .* got \(6,\)"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_a_copula_matches_scipy_in_both_tails():
    correlation, rates = np.array([[1, -0.6], [-0.6, 1]]), np.array([1.0, 2.0])
    x = np.array([[0.5, 1.0], [1e-20, 3.0], [200.0, 1e-3], [-1.0, 1.0], [0.0, 1.0]])
    got = jax.jit(lambda x: pj.GaussianCopula(pj.Exponential(rates), correlation).log_prob(x))(x)
    marginals = stats.expon(scale=1 / rates)
    below, above = marginals.cdf(x[:3]), marginals.sf(x[:3])
    z = np.where(below < above, stats.norm.ppf(below), stats.norm.isf(above))
    each = marginals.logpdf(x[:3]) - stats.norm.logpdf(z)
    assert_allclose(
        got[:3], stats.multivariate_normal.logpdf(z, None, correlation) + each.sum(1), 1e-5
    )
    assert got[3] == -np.inf
    assert np.isfinite(got[4])
