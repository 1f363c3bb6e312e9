"""The CDF, marginals and conditionals of the multivariate normals."""

import itertools

import jax
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose
from scipy import special, stats

import probjax as pj
from tests.distributions.multivariate_cases import EXAMPLES

GRID = np.linspace(-60, 60, 60_001)


def one_factor_log_cdf(x, loadings):
    """For correlations ``loadings[i] * loadings[j]``, by the trapezoidal rule over the factor."""
    x, loadings = np.asarray(x, float), np.asarray(loadings, float)
    given = special.log_ndtr((x - loadings * GRID[:, None]) / np.sqrt(1 - loadings**2)).sum(1)
    return special.logsumexp(given - GRID**2 / 2) + np.log(0.002 / np.sqrt(2 * np.pi))


@jax.jit
def log_cdf_and_slopes(x, loadings):
    def log_cdf(x, loadings):
        return pj.LowRankMultivariateNormal(0.0, loadings[:, None], 1 - loadings**2).log_cdf(x)

    return jax.value_and_grad(log_cdf, (0, 1))(x, loadings)


def check(x, loadings, rtol, atol):
    x, loadings = np.float32(x), np.float32(loadings)
    got, slopes = jax.device_get(log_cdf_and_slopes(x, loadings))
    expected = one_factor_log_cdf(x, loadings)
    assert_allclose(got, expected, rtol, atol, err_msg=f"{x} {loadings}")
    return x, loadings, expected, slopes


def check_slopes(x, loadings, value, slopes):
    step = 1e-6 * np.cos(np.arange(len(x)))
    assert_allclose(slopes[0] @ step, one_factor_log_cdf(x + step, loadings) - value, rtol=2e-3)
    assert_allclose(slopes[1] @ step, one_factor_log_cdf(x, loadings + step) - value, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.optimized
def test_two_dimensions_are_accurate_in_the_tails_and_at_strong_correlations():
    points = [(0, 0), (1e-3, 0), (-1, 2), (1.5, 1.5), (-8, -9), (-20, 3), (0.5, inf), (3, -3)]
    for x, loadings in itertools.product(points, [(0.5, 0), (0.75, -0.5), (255 / 256, 255 / 256)]):
        assert np.isfinite(check(x, loadings, 2e-6, 2e-7)[3]).all()
    check((-0.1, 0.05), (255 / 256, -255 / 256), 2e-6, 0)
    check_slopes(*check((-1, 0.5), (0.75, -0.5), 2e-6, 0))


def test_the_orthant_at_correlation_one_half_is_a_third():
    d = pj.MultivariateNormal([1, 2], [[4, 1], [1, 1]])
    x = [[1, 2], [inf, inf], [-inf, 0], [np.nan, 0], [1, inf]]
    assert_allclose(d.cdf(x), [1 / 3, 1, 0, np.nan, 0.5], rtol=1e-6)


@pytest.mark.slow
def test_more_dimensions_are_relatively_accurate_by_quasi_monte_carlo():
    loadings = [0.9, -0.5, 0.7, 0.3, 0.8]
    for x in ([0, 0, 0, 0, 0], [1, inf, 2, -1, 0.5], [-6, -5, -7, -4, -6], [3, 3, 3, 3, 3]):
        assert np.isfinite(check(x, loadings, 1e-6, 2e-4)[3]).all()
    check_slopes(*check([0.5, -1, 1, 0, -2], loadings, 0, 2e-4))


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize(
    "name", ["MultivariateNormal", "MultivariateNormalDiag", "LowRankMultivariateNormal"]
)
def test_marginals_and_conditionals_match_the_formulas(name):
    values = np.array([[1.0], [-2.0]])

    @jax.jit
    def run(d):
        parts = d, d.marginal([-1, 0]), d.condition(1, values)
        assert {type(part) for part in parts} == {type(d)}
        return [(part.mean(), part.covariance()) for part in parts]

    (mean, k), marginal, conditional = jax.device_get(run(EXAMPLES[name]))
    assert_allclose(marginal[0], mean[::-2])
    assert_allclose(marginal[1], k[::-2, ::-2], rtol=1e-5)
    gain = k[::2, 1] / k[1, 1]
    assert_allclose(conditional[0], mean[::2] + gain * (values - mean[1]), rtol=1e-5)
    assert_allclose(conditional[1], [k[::2, ::2] - np.outer(gain, k[1, ::2])] * 2, rtol=1e-5)


def test_the_cdf_of_independent_entries_is_a_product():
    d = EXAMPLES["MultivariateNormalDiag"]
    assert_allclose(d.log_cdf(-30.0), stats.norm(d.loc, d.scale_diag).logcdf(-30).sum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.marginal([0, -3]), ValueError, "indices must be a list of distinct entries"),
        (lambda d: d.marginal([3]), IndexError, "indices must select from 3 entries"),
        (lambda d: jax.jit(d.marginal)(0), TypeError, "indices must not be traced"),
        (lambda d: d.condition([True, False, True], 1.0), ValueError, "must end in the 2 entries"),
        (lambda d: d.sf(0.0), NotImplementedError, "sf needs a univariate distribution"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(EXAMPLES["MultivariateNormal"])
