import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from sklearn import calibration
from sklearn.metrics import brier_score_loss, roc_auc_score

import probjax as pj
from tests.marks import mostly_slow

RNG = np.random.default_rng(0)
PROBS = special.softmax(2 * RNG.normal(size=(200, 4)), -1)
LABELS = RNG.integers(4, size=200)
LOC, SCALE, Y = RNG.normal(size=200), RNG.uniform(0.5, 2, 200), 2 * RNG.normal(size=200)


def test_brier_score_matches_scikit_learn():
    many, two = pj.Categorical(probs=PROBS), pj.Bernoulli(probs=PROBS[:, 0])
    brier = jax.jit(pj.metrics.brier_score)
    assert_allclose(brier(many, LABELS), brier_score_loss(LABELS, PROBS), rtol=1e-5)
    assert_allclose(brier(two, LABELS % 2), brier_score_loss(LABELS % 2, PROBS[:, 0]), rtol=1e-5)


def test_calibration_curve_matches_scikit_learn():
    curve = jax.jit(pj.metrics.calibration_curve)(pj.Categorical(probs=PROBS), LABELS)
    confidence, accuracy, size = np.asarray(curve)
    expected = calibration.calibration_curve(
        PROBS.argmax(1) == LABELS, PROBS.max(1), n_bins=15, strategy="uniform"
    )
    assert_allclose([accuracy[size > 0], confidence[size > 0]], expected, rtol=1e-5)
    assert size.sum() == 200
    assert np.isnan(accuracy[size == 0]).all()


@pytest.mark.optimized
def test_calibration_error_does_not_drift_over_many_predictions():
    labels = np.arange(2_000_000) % 10 < 9
    error = jax.jit(pj.metrics.calibration_error)(
        pj.Bernoulli(probs=np.full(2_000_000, 0.9)), labels
    )
    assert error < 1e-4


@pytest.mark.parametrize("name", ["accuracy", "brier_score", "calibration_error"])
def test_what_jit_hides_from_the_checks_gives_nan(name):
    score = jax.jit(lambda z, y: getattr(pj.metrics, name)(pj.Categorical(logits=z), y))
    assert np.isnan(score(np.zeros((2, 3)), np.array([0, 3])))
    assert np.isnan(score(np.array([[0, 1, 2], [0, np.nan, 1]]), np.array([0, 1])))


@pytest.mark.parametrize("level", [0.5, 0.95])
def test_intervals_match_scipy(level):
    d, (low, high) = pj.Normal(LOC, SCALE), stats.norm(LOC, SCALE).interval(level)
    coverage = pj.metrics.interval_coverage(d, Y[:, None], level=level)
    assert_allclose(coverage, np.mean((low <= Y) & (high >= Y)), rtol=1e-6)
    assert_allclose(pj.metrics.interval_width(d, level=level), np.mean(high - low), rtol=1e-5)


def test_an_interval_of_counts_includes_its_ends():
    low, high = stats.poisson(4).interval(0.9)
    y = np.array([low - 1, low, high, high + 1])
    assert pj.metrics.interval_coverage(pj.Poisson(np.full(4, 4.0)), y, level=0.9) == 0.5


def mixture(family):
    mixing = pj.Categorical(probs=[0.3, 0.7])
    return pj.MixtureSameFamily(mixing, family([-3.0, 2.0], [0.5, 1.0]))


def mixture_cdf(family):
    return lambda x: 0.3 * family.cdf(x, -3, 0.5) + 0.7 * family.cdf(x, 2, 1)


CONTINUOUS = {
    "normal": (lambda: pj.Normal(1.0, 2.0), stats.norm(1, 2).cdf),
    "normals": (lambda: mixture(pj.Normal), mixture_cdf(stats.norm)),
    "logistics": (lambda: mixture(pj.Logistic), mixture_cdf(stats.logistic)),
    "cauchy": (lambda: pj.Cauchy(1.0, 0.5), stats.cauchy(1, 0.5).cdf),
    "weibull": (lambda: pj.Weibull(2.0, 0.7), stats.weibull_min(0.7, scale=2).cdf),
}


@pytest.mark.parametrize("name", mostly_slow(CONTINUOUS, ["normal", "normals", "cauchy"]))
def test_crps_matches_its_definition(name):
    make, cdf = CONTINUOUS[name]
    d = make()
    for y in (0.01, 1.5, 60.0):
        pieces = [(-np.inf, 0, 0), (0, y, 0), (y, np.inf, 1)]
        parts = (integrate.quad(lambda x, h: (cdf(x) - h) ** 2, a, b, h)[0] for a, b, h in pieces)
        assert_allclose(pj.metrics.crps(d, y), sum(parts), rtol=1e-4)


def test_crps_of_counts_matches_a_sum():
    for rate, y in [(0.05, 0), (3.0, 5), (3.0, 200), (5000.0, 5040), (3.0, 2.25), (3.0, -1.5)]:
        k = np.arange(-8, 40_000) / 4
        expected = np.sum((stats.poisson(rate).cdf(k) - (k >= y)) ** 2) / 4
        assert_allclose(pj.metrics.crps(pj.Poisson(rate), float(y)), expected, rtol=2e-4)


def test_crps_averages_over_targets_and_has_a_gradient():
    def score(loc):
        return pj.metrics.crps(pj.Independent(pj.Laplace(loc, 2.0), 1), Y[:6].reshape(3, 2))

    value, slope = jax.jit(jax.value_and_grad(score))(jnp.zeros((3, 2)))
    assert_allclose(value, np.mean(abs(Y[:6]) + 2 * np.exp(-abs(Y[:6]) / 2) - 1.5), rtol=1e-4)
    assert_allclose(6 * slope.ravel(), 1 - 2 * stats.laplace.cdf(Y[:6], 0, 2), atol=1e-4)


def test_auroc_matches_scikit_learn_with_ties():
    familiar, unfamiliar = LOC.round(1), (Y[:70] + 1).round(1)
    expected = roc_auc_score(np.arange(270) >= 200, np.concatenate([familiar, unfamiliar]))
    assert_allclose(pj.metrics.auroc(familiar, unfamiliar[:, None]), expected, rtol=1e-6)
    assert np.isnan(pj.metrics.auroc(familiar, np.full(70, np.nan)))


def test_risk_against_coverage_matches_a_loop():
    cases = [
        (pj.Categorical(probs=PROBS), LABELS, PROBS.argmax(1) != LABELS, -PROBS.max(1)),
        (pj.Normal(LOC, SCALE), Y, (LOC - Y) ** 2, SCALE),
    ]
    for d, y, errors, doubt in cases:
        expected = [errors[doubt <= limit].mean() for limit in np.sort(doubt)]
        curve = jax.jit(pj.metrics.risk_coverage)(d, y)
        assert_allclose(curve, [np.arange(1, 201) / 200, expected], rtol=1e-5)
        assert_allclose(curve.area, np.mean(expected), rtol=1e-5)


def test_equally_uncertain_predictions_share_their_errors():
    d = pj.Bernoulli(probs=np.full(4, 0.9))
    curve = pj.metrics.risk_coverage(d, np.array([0, 1, 1, 0]), uncertainty=[1, 1, 0, 2])
    assert_allclose(curve.risk, [0, 1 / 4, 1 / 3, 1 / 2])


@pytest.mark.optimized
def test_a_million_ties_do_not_drift():
    d, y = pj.Normal(np.zeros(1_000_000), 1.0), np.full(1_000_000, 0.3)
    assert_allclose(jax.jit(pj.metrics.risk_coverage)(d, y).risk[::1000], 0.09, rtol=1e-4)


def test_auroc_keeps_float64_apart_and_refuses_labels():
    familiar, unfamiliar = -1 + 1e-10 * LOC, -1 + 1e-10 * (Y + 1)
    expected = roc_auc_score(np.arange(400) >= 200, np.concatenate([familiar, unfamiliar]))
    assert_allclose(pj.metrics.auroc(familiar, unfamiliar), expected, rtol=1e-6)
    assert_allclose(jax.jit(pj.metrics.auroc)(LOC, Y + 1), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="look like labels"):
        pj.metrics.auroc(LABELS % 2, Y)


def test_a_target_outside_the_support_is_a_miss():
    d, y = pj.Uniform(np.zeros(2), 1.0), [0.5, 2]
    assert pj.metrics.interval_coverage(d, y) == 0.5
    assert_allclose(pj.metrics.crps(d, y), (1 / 12 + 4 / 3) / 2, rtol=1e-4)


def test_a_mixture_of_vectors_is_scored_entry_by_entry():
    loc, y, probs = LOC[:24].reshape(4, 2, 3), Y[:12].reshape(4, 3), PROBS[:4, :2]
    components = pj.Independent(pj.Normal(loc, 1.0), 1)
    d = pj.MixtureSameFamily(pj.Categorical(probs=probs), components)
    same = pj.MixtureSameFamily(pj.Categorical(probs=probs[:, None]), pj.Normal(loc.mT, 1.0))
    crps = jax.jit(pj.metrics.crps)
    assert_allclose(crps(d, y), crps(same, y), rtol=1e-6)


def test_only_the_nll_takes_a_mask():
    d = pj.Independent(pj.Masked(pj.Normal(np.zeros(2), 1.0), [True, False]), 1)
    assert_allclose(pj.metrics.nll(d, [1, np.nan]), -stats.norm.logpdf(1), rtol=1e-6)
    for score in (pj.metrics.crps, pj.metrics.interval_coverage, pj.metrics.risk_coverage):
        with pytest.raises(TypeError, match="must not be or hold a Masked"):
            score(d, [1, 100])


def test_labels_may_be_narrow_and_logits_a_list_but_labels_not_one_hot():
    d = pj.likelihoods.categorical(np.eye(300)[[255, 3]].tolist())
    assert pj.metrics.accuracy(d, np.uint8([255, 4])) == 0.5
    with pytest.raises(ValueError, match=r"For one-hot labels, pass y\.argmax"):
        pj.metrics.accuracy(d, np.eye(300)[:2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, d: m.interval_width(d, level=95), "level must be one number between 0 and 1"),
        (lambda m, d: m.interval_coverage(d, Y[1:]), r"shape \(200,\)"),
        (lambda m, d: m.crps(pj.Dirichlet([1.0, 2.0]), [0.5, 0.5]), "univariate"),
        (lambda m, d: m.auroc(PROBS, Y), r"familiar must hold one number.*\(200, 4\)"),
        (lambda m, d: m.auroc(Y, []), "unfamiliar must hold"),
        (lambda m, d: m.risk_coverage(d, Y, uncertainty=PROBS), "uncertainty must have the shape"),
    ],
)
def test_bad_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call(pj.metrics, pj.Normal(LOC, SCALE))
