import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from scipy import special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression, QuantileRegressor

import probjax as pj
from probjax.conformal import calibrate
from probjax.conformal._quantile import ranks

N, KEY = 199, jax.random.key(0)
RNG = np.random.default_rng(0)
Z, SCALE = RNG.normal(size=N), RNG.uniform(0.5, 2, N)
LOGITS = 2 * RNG.normal(size=(N, 4))
LABELS = (LOGITS + RNG.gumbel(size=(N, 4))).argmax(-1)
RANK = 180  # Of 199 at level 0.9.


def covered(calibrated, d, y, **options):
    low, high = map(np.asarray, calibrated.interval(d, **options))
    assert low.shape == high.shape == np.shape(y)
    return (low <= y) & (y <= high)


def holds(sets, labels=LABELS):
    return np.asarray(sets)[np.arange(len(labels)), labels]


@pytest.mark.parametrize(
    ("count", "level", "rank"),
    [(7, 0.75, 6), (9, 0.9, 9), (19, np.float32(0.95), 19), (9, 1 - 0.7, 3), (9, 0.91, np.inf)],
)
def test_the_finite_sample_rank(count, level, rank):
    d = pj.Normal(0.0, 1.0)
    low, high = calibrate(d, list(range(count, 0, -1)), level).interval(d)
    np.testing.assert_allclose([low, high], [-rank, rank], 2e-6)


def test_ranks_are_those_of_exact_arithmetic():
    for share in [Fraction(k, 100) for k in range(1, 100)] + [Fraction(2, 3), Fraction(999, 1000)]:
        assert ranks(300, float(share)).tolist() == [math.ceil(n * share) for n in range(1, 302)]


def mixture(components):
    return pj.MixtureSameFamily(pj.Categorical(logits=np.zeros(2)), components)


CASES = {
    "normal": lambda: (pj.Normal(Z, SCALE), Z[::-1]),
    "saturated CDF": lambda: (pj.Normal(Z, 1e-4 * SCALE), 1e3 + 100 * Z[::-1]),
    "a scale too fine for floats": lambda: (pj.Normal(100 + Z, 1e-9), Z[::-1]),
    "heavy tails": lambda: (pj.Cauchy(Z, SCALE), 1 / Z[::-1]),
    "outside the support": lambda: (pj.Uniform(Z, Z + SCALE), 3 * Z[::-1]),
    "mixture": lambda: (mixture(pj.Normal(np.c_[Z, -Z], 0.1)), Z[::-1]),
    "points": lambda: (pj.Deterministic(Z), Z[::-1] ** 3),
    "an atom": lambda: (pj.Censored(pj.Normal(Z - 1, SCALE), 0.0), abs(Z[::-1])),
}


@pytest.mark.parametrize("name", CASES)
def test_an_interval_is_finite_and_covers_exactly_the_rank(name):
    d, y = CASES[name]()
    calibrated = calibrate(d, y)
    assert np.isfinite(calibrated.interval(d)).all()
    assert covered(calibrated, d, y).sum() == RANK


@pytest.mark.parametrize("outside", [0, 1, 2])
def test_rare_targets_that_the_model_rules_out_cost_no_coverage(outside):
    """Each of 20 rows is the new one in turn, so the share covered is the exact probability."""
    d, y = pj.Uniform(np.zeros(20), 1.0), np.linspace(0.02, 0.9, 20)
    y[:outside] = 1.001  # Only just outside, and yet not the worst by their distances.
    d = d._replace(high=jnp.where(y > 1, 1.0, 30 * SCALE[:20]))
    others = np.array([np.delete(np.arange(20), i) for i in range(20)])

    def interval(i, others):
        return calibrate(d[others], jnp.array(y)[others], score="absolute").interval(d[i])

    low, high = jax.jit(jax.vmap(interval))(np.arange(20), others)
    assert ((low <= y) & (y <= high)).sum() == 18
    assert (low.min() == 0) == (outside == 0)


def test_intervals_of_a_normal_are_those_of_its_normalized_residuals():
    y = 3 * SCALE * Z
    p = pj.Prediction(pj.Normal(np.zeros((N, 1)), SCALE[:, None]), None, None)
    calibrated = jax.jit(calibrate)(p, y)
    low, high = jax.jit(lambda c, p: c.interval(p))(calibrated, p)
    expected = np.sort(3 * abs(Z))[RANK - 1] * SCALE
    np.testing.assert_allclose([low, high], [-expected, expected], 1e-5)


@pytest.mark.parametrize("score", ["normalized", "cqr", "absolute"])
def test_targets_that_all_tie_are_covered(score):
    """Each of the 199 columns has one target, in float64, and a threshold of its own."""
    d, y = pj.Normal(np.tile(10 * Z, (9, 1)), SCALE), np.tile(Z[::-1] ** 3, (9, 1))
    assert covered(calibrate(d, y, score=score), d, y).all()


@pytest.mark.slow
def test_counts_get_whole_ends_in_the_support():
    rates = np.exp(2 * Z - 1)
    d, y = pj.Poisson(rates), np.random.default_rng(1).poisson(2 * rates)
    calibrated = calibrate(d, y)
    ends = np.array(calibrated.interval(d))
    assert RANK <= covered(calibrated, d, y).sum() < N
    assert ends.min() == 0
    assert (ends % 1 == 0).all()


def test_several_outputs_are_covered_each_or_together():
    y, zeros = np.c_[Z, 10 * Z[::-1]], np.zeros((N, 2))
    d = pj.MultivariateNormalDiag(zeros, np.ones(2))
    assert covered(calibrate(d, y), d, y).sum(0).tolist() == [RANK, RANK]
    assert covered(calibrate(d, y, joint=True), d, y).all(1).sum() == RANK


def test_masked_targets_are_ignored():
    d, mask = pj.Normal(np.zeros(N), 1.0), np.arange(N) < 99
    calibrated = calibrate(pj.Masked(d, mask), np.where(mask, Z, np.nan))
    np.testing.assert_allclose(calibrated.interval(d)[1], np.sort(abs(Z[:99]))[89], 1e-5)


def test_each_group_has_its_own_rank_and_an_unseen_one_everything():
    d, groups = pj.Normal(np.zeros(N), 1.0), np.repeat([7, 3, 5], [99, 95, 5])
    expected = np.repeat(
        [np.sort(abs(Z[:99]))[89], np.sort(abs(Z[99:194]))[86], np.inf], [99, 95, 5]
    )
    names = pd.Series(groups).map({7: "a", 3: "b", 5: "c"}).astype("category")
    by_name, by_number = calibrate(d, Z, groups=names), calibrate(d, Z, groups=groups[:, None])
    high = jax.jit(lambda c, groups: c.interval(d, groups=groups)[1])
    np.testing.assert_allclose(by_name.interval(d, groups=names)[1], expected, 1e-5)
    np.testing.assert_allclose(high(by_number, groups), expected, 1e-5)
    assert np.isinf(high(by_number, groups + 1)).all()
    assert np.isinf(by_name.interval(d, groups=["z"] * N)).all()


@pytest.mark.parametrize("score", ["aps", "raps"])
def test_adaptive_sets_are_those_of_a_loop(score):
    scores = np.empty((N, 4))
    for i, p in enumerate(special.softmax(LOGITS, -1)):
        for k in range(4):
            scores[i, k] = p[p > p[k]].sum() + (score == "raps") * 0.1 * max(
                (p >= p[k]).sum() - 2, 0
            )
    d = pj.Categorical(logits=LOGITS)
    sets = calibrate(d, LABELS, score=score, penalty=0.1, free_classes=2).sets(d)
    np.testing.assert_array_equal(sets, scores <= np.sort(holds(scores))[RANK - 1])


@pytest.mark.parametrize("score", ["lac", "aps"])
def test_a_model_that_is_sure_and_wrong_still_gives_sets_that_are_not_full(score):
    d = pj.Categorical(logits=1e3 * LOGITS[::-1])
    assert holds(calibrate(d, LABELS, score=score).sets(d)).sum() == RANK


def test_randomized_sets_have_exact_coverage_where_all_scores_would_tie():
    d, (first, second) = pj.Categorical(probs=np.full((2000, 2), [0.7, 0.3])), jax.random.split(KEY)
    y = (np.arange(2000) < 600).astype(int)
    assert calibrate(d, y, score="aps").sets(d).all()
    sets = calibrate(d, y, score="aps", key=first).sets(d, key=second)
    assert abs(holds(sets, y).mean() - 0.9) < 0.03  # 4 standard errors.


def test_each_class_is_covered_and_a_rare_one_is_always_in():
    d, labels = pj.Categorical(logits=LOGITS), np.minimum(LABELS, 2)
    sets = calibrate(d, labels, by_class=True).sets(d)
    for k, count in enumerate(np.bincount(labels)):
        assert sets[labels == k, k].sum() == math.ceil(Fraction(9, 10) * (count + 1))
    assert sets[:, 3].all()


def test_every_way_to_write_classes_gives_the_same_sets():
    logits, y = LOGITS[:, 1] - LOGITS[:, 0], LABELS % 2
    d = pj.Categorical(logits=LOGITS[:, :2])
    expected = calibrate(d, y).sets(d)
    for d, targets in [
        (pj.likelihoods.bernoulli(logits[:, None]), y[:, None] == 1),
        (pj.OneHotCategorical(logits=LOGITS[:, :2]), np.eye(2)[y]),
        (mixture(pj.OrderedLogistic(np.c_[logits, logits], [0.0])), y),
    ]:
        found = jax.jit(lambda d, y: calibrate(d, y).sets(d))(d, targets)
        np.testing.assert_array_equal(found, expected)


def test_the_same_as_mapie():
    x, new, options = LOGITS, LOGITS[::-1] + 0.1, {"confidence_level": 0.9, "prefit": True}
    classifier, y = LogisticRegression().fit(x, LABELS), LOGITS.sum(1) + SCALE * Z
    theirs = SplitConformalClassifier(classifier, **options).conformalize(x, LABELS)
    d, d_new = (pj.Categorical(probs=classifier.predict_proba(rows)) for rows in (x, new))
    np.testing.assert_array_equal(
        calibrate(d, LABELS).sets(d_new), theirs.predict_set(new)[1][..., 0]
    )

    line = LinearRegression().fit(x, y)
    theirs = SplitConformalRegressor(line, **options).conformalize(x, y).predict_interval(new)[1]
    d, d_new = (pj.Normal(line.predict(rows), SCALE) for rows in (x, new))
    np.testing.assert_allclose(
        calibrate(d, y, score="absolute").interval(d_new), theirs[..., 0].T, atol=1e-5
    )

    lines = [QuantileRegressor(quantile=q, alpha=0).fit(x[:99], y[:99]) for q in (0.05, 0.95, 0.5)]
    theirs = ConformalizedQuantileRegressor(lines, **options).conformalize(x, y)
    theirs = theirs.predict_interval(x, symmetric_correction=True)[1]
    low, high = (line.predict(x) for line in lines[:2])
    d = pj.Normal((low + high) / 2, (high - low) / 2 / stats.norm.ppf(0.95))
    np.testing.assert_allclose(
        calibrate(d, y, score="cqr").interval(d), theirs[..., 0].T, atol=1e-5
    )


NORMAL, CLASSES = pj.Normal(np.zeros(N), 1.0), pj.Categorical(logits=LOGITS)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: calibrate(NORMAL, Z, 90), ValueError, "level must be one number between 0 and 1"),
        (lambda: calibrate(Z, Z), TypeError, "must be a probjax distribution"),
        (lambda: calibrate(NORMAL, Z[:5]), ValueError, r"must have the shape \(199,\)"),
        (lambda: calibrate(NORMAL, Z * np.nan), ValueError, "got nan"),
        (lambda: calibrate(jax.jit(pj.Normal)(jnp.log(Z)), Z), ValueError, "NaN in row 1"),
        (lambda: calibrate(CLASSES, LABELS + 1), ValueError, "label out of range"),
        (lambda: calibrate(NORMAL, Z, score="aps"), TypeError, "distribution over classes"),
        (lambda: calibrate(NORMAL, Z, by_class=True), ValueError, "by_class needs"),
        (lambda: calibrate(NORMAL, Z, groups=[None] + ["a"] * 198), ValueError, "none missing"),
        (lambda: calibrate(NORMAL, Z, groups=LABELS).interval(NORMAL), ValueError, "groups must"),
        (lambda: calibrate(NORMAL, Z).sets(NORMAL), TypeError, "Call interval instead"),
        (
            lambda: calibrate(CLASSES, LABELS).sets(pj.Bernoulli(probs=0.5)),
            ValueError,
            "the 4 classes",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
