"""The families against SciPy, in float32 over wide parameters and far tails, and in float64."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import probjax as pj
from tests.distributions.cases import CASES
from tests.distributions.derived_cases import DERIVED
from tests.distributions.sweep import QUANTILES, REFERENCES, TINY, is_right, run_probjax
from tests.marks import mostly_slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def sweep(case):
    """For each method, the inputs and whether the result is right."""
    params, p, x, results = run_probjax(case)
    for name, got in results.items():
        at = p if name in QUANTILES else x
        yield name, [*params, at, got], is_right(case, name, params, at, got)
    draws = jax.jit(lambda d: d.sample_and_log_prob(jax.random.key(0)))(case.make(*params))
    yield "log_prob of its samples", [*params, *draws], np.isfinite(draws[1])


@pytest.mark.parametrize(
    "family",
    mostly_slow(CASES | DERIVED, ["Normal", "Gumbel", "Poisson"]),
)
def test_is_right_in_float32(family):
    case = (CASES | DERIVED)[family]
    faults = [
        f"{name}: {ok.mean():.2%} right; wrong at {np.transpose(columns)[~ok][:3].tolist()}"
        for name, columns, ok in sweep(case)
        if ok.mean() < 0.999
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "name",
    mostly_slow(
        ["Gamma", "StudentT", "Weibull", "GeneralizedPareto", "InverseGaussian", "Binomial"],
        ["Weibull"],
    ),
)
def test_float64_reaches_ten_digits(name):
    case, p = CASES[name], np.array([1e-6, 0.01, 0.3, 0.9])
    twin = case.reference(*case.example)
    x = twin.ppf(p)
    with jax.enable_x64():
        d = case.make(*case.example)
        got = jax.device_get(jax.jit(lambda d: (d.log_prob(x), d.cdf(x), d.icdf(p)))(d))
    log_prob = REFERENCES["log_prob"](twin, x)
    np.testing.assert_allclose(got, [log_prob, twin.cdf(x), x], rtol=1e-10)


@pytest.mark.slow
def test_limits_that_are_still_distributions():
    x = np.float32([0.5, 2, 30])

    @jax.jit
    def methods(d):
        return d.log_prob(x), d.log_sf(x), d.mean(), d.variance(), d.entropy()

    for d, limit in [
        (pj.StudentT(np.inf), pj.Normal()),
        (pj.HalfStudentT(np.inf), pj.HalfNormal()),
        (pj.GeneralizedPareto(0, 1, 0), pj.Exponential()),
        (pj.GeneralizedExtremeValue(0, 1, 0), pj.Gumbel()),
        (pj.ContinuousBernoulli(logits=0), pj.Uniform()),
        (pj.FisherSnedecor(6, np.inf), pj.Gamma(3, 3)),
        (pj.FisherSnedecor(np.inf, 10), pj.InverseGamma(5, 5)),
    ]:
        np.testing.assert_allclose(
            np.hstack(methods(d)), np.hstack(methods(limit)), rtol=1e-5, atol=1e-7
        )
        assert np.isfinite(jax.tree.leaves(jax.jit(jax.grad(lambda d: d.log_prob(0.25)))(d))).all()
    for d in (pj.Geometric(probs=1), pj.NegativeBinomial(0, probs=0.5), pj.Binomial(3, probs=0)):
        assert d.log_prob([0, 1]).tolist() == [0, -np.inf]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pj.Uniform([0, 2], 1), r"high must be greater than low, got 1.0 at index \(1,\)"),
        (lambda: pj.Triangular(0, 1, 2), "peak must be between low and high"),
        (lambda: pj.FisherSnedecor(np.inf, np.inf), "df2 must be finite if df1 is infinite"),
        (lambda: pj.Geometric(probs=0), r"probs must be in \(0, 1\]"),
        (lambda: pj.Binomial(2.5, probs=0.5), "total_count must be a non-negative integer"),
        (lambda: pj.OrderedLogistic(0, [1, 0]), "strictly increasing"),
    ],
)
def test_rules_between_parameters_are_checked(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_traced_breach_of_such_a_rule_gives_nan():
    assert np.isnan(jax.jit(lambda high: pj.Uniform(1.0, high).mean())(0.0))


@pytest.mark.slow
def test_the_sweep_sees_textbook_formulas_fail():
    class Textbook(pj.Poisson):
        def _log_prob(self, x):
            return jax.scipy.stats.poisson.logpmf(x, self.rate)

        def _log_sf(self, x):
            return jax.numpy.log(1 - self._cdf(x))

        def _icdf(self, p):
            return jax.numpy.round(self.rate + self.rate**0.5 * pj.special.ndtri(p))

    case = dataclasses.replace(CASES["Poisson"], make=Textbook)
    assert {name for name, _, ok in sweep(case) if ok.mean() < 0.95} == {
        "log_prob",
        "log_sf",
        "icdf",
    }


def test_ordered_logistic_is_a_binned_logistic():
    predictor, cutpoints = np.array([[-40.0], [0.5], [30.0]]), np.array([-1, 0, 2**-12, 3])
    d, k = pj.OrderedLogistic(predictor, cutpoints), np.arange(4)
    np.testing.assert_allclose(d.log_cdf(k), stats.logistic.logcdf(cutpoints, predictor), rtol=1e-4)
    np.testing.assert_allclose(d.log_sf(k), stats.logistic.logsf(cutpoints, predictor), rtol=1e-4)


def test_continuous_bernoulli_mirrors():
    t, x = np.float32([[1e-4], [3.0], [200.0]]), np.float32([2**-20, 0.25, 0.875])
    rising, falling = pj.ContinuousBernoulli(logits=t), pj.ContinuousBernoulli(logits=-t)
    np.testing.assert_allclose(rising.log_cdf(x), falling.log_sf(1 - x), rtol=1e-4, atol=TINY)
    np.testing.assert_allclose(rising.isf(x), 1 - falling.icdf(x), rtol=1e-4)


@pytest.mark.parametrize("name", mostly_slow(CASES, ["Normal", "Gamma", "Beta", "Poisson"]))
def test_summaries_match_scipy(name):
    case = CASES[name]
    d, twin = case.make(*case.example), case.reference(*case.example)
    got = jax.jit(lambda d: (d.mean(), d.variance(), d.entropy()))(d)
    np.testing.assert_allclose(got, [twin.mean(), twin.var(), twin.entropy()], rtol=1e-5)
