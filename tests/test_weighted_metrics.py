"""Metrics with weights, against the same rows repeated and deleted."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import probjax as pj
from probjax import metrics

RNG = np.random.default_rng(0)
COPIES = RNG.choice([0, 2, 3, 7], 40)
LOGITS, LABELS = RNG.normal(size=(40, 2, 3)).round(), RNG.integers(3, size=(40, 2))
LOCS, VALUES = RNG.normal(size=(2, 40, 2, 3))


def classes(logits):
    return pj.Categorical(logits=logits)


def normals(loc):
    return pj.Normal(loc, 1 + loc**2)


def area(d, y, **options):
    return metrics.risk_coverage(d, y, **options).area


def width(d, y, **options):
    return metrics.interval_width(d, **options)


def joint(d, y, **options):
    return metrics.joint_nll(normals(jax.numpy.stack([d.loc, d.loc / 2])), y, **options)


OF_CLASSES = [
    metrics.accuracy,
    metrics.brier_score,
    metrics.calibration_curve,
    metrics.calibration_error,
    area,
]
OF_VALUES = [metrics.crps, metrics.interval_coverage, width, area]
PER_ROW = [metrics.nll, joint, functools.partial(joint, group_size=1)]


@pytest.mark.parametrize(
    ("scores", "make", "output", "y", "junk", "of_targets"),
    [
        (OF_CLASSES, classes, LOGITS, LABELS, -100, True),
        (OF_VALUES, normals, LOCS, VALUES, np.nan, False),
    ],
)
def test_a_weight_is_a_number_of_copies(scores, make, output, y, junk, of_targets):
    def run(output, y, weights=None):
        return [score(make(output), y, weights=weights) for score in scores]

    weights = np.c_[COPIES, COPIES[::-1]] if of_targets else COPIES
    rank, spoiled, y_spoiled = weights.ndim, output.copy(), y.copy()
    spoiled[weights == 0], y_spoiled[weights == 0] = np.nan, junk
    repeated = (a.reshape(-1, *a.shape[rank:]).repeat(weights.ravel(), 0) for a in (output, y))
    got, expected = jax.jit(run)(spoiled, y_spoiled, weights), jax.jit(run)(*repeated)
    jax.tree.map(functools.partial(assert_allclose, rtol=2e-5), got, expected)


def test_scores_of_whole_rows():
    @jax.jit
    def run(loc, y, weights=None):
        return [score(normals(loc), y, weights=weights) for score in PER_ROW]

    y = np.where(COPIES[:, None, None], VALUES, np.inf)
    expected = run(LOCS.repeat(COPIES, 0), VALUES.repeat(COPIES, 0))
    assert_allclose(run(LOCS, y, COPIES), expected, rtol=1e-5)


def test_a_mixture_marginalizes_the_entries_that_are_left_out():
    mask = RNG.random((40, 3)) < 0.6
    components = pj.Independent(pj.Normal(LOCS), 1)
    d = pj.MixtureSameFamily(pj.Categorical(probs=[0.3, 0.7]), components)
    got = jax.jit(metrics.nll)(
        d, np.where(mask, VALUES[:, 0], np.nan), weights=mask * COPIES[:, None]
    )
    log_probs = (mask[:, None] * stats.norm.logpdf(VALUES[:, :1], LOCS)).sum(-1)
    nll = -special.logsumexp(log_probs, -1, [0.3, 0.7])
    assert_allclose(got, np.average(nll, weights=COPIES * mask.any(1)), rtol=1e-5)


def test_auroc():
    a, b = LOGITS[:, 0, 0], LOGITS[:, 1, 1] + 1
    got = metrics.auroc(np.where(COPIES, a, np.nan), b, weights=(COPIES, COPIES[::-1]))
    a, b = a.repeat(COPIES), b.repeat(COPIES[::-1])
    assert_allclose(got, stats.mannwhitneyu(b, a).statistic / (len(a) * len(b)), rtol=1e-5)


def test_small_weights_leave_the_area_under_the_risk_as_it_is():
    score = jax.jit(functools.partial(area, classes(LOGITS), LABELS))
    assert_allclose(score(weights=np.full(40, 1e-3)), score(), rtol=1e-5)


def test_bad_weights_raise_or_under_jit_give_nan():
    d, weights = classes(LOGITS), np.where(np.arange(40) == 3, -1.0, 1.0)
    with pytest.raises(ValueError, match=r"^accuracy: weights must .* got -1.0 at index \(3,\)"):
        metrics.accuracy(d, LABELS, weights=weights)
    with pytest.raises(ValueError, match=r"shape \(40,\) or \(40, 2\), .* got \(3,\). For class"):
        metrics.nll(d, LABELS, weights=[1, 2, 3])
    with pytest.raises(ValueError, match=r"not go beyond the batch shape \(40, 2\)"):
        metrics.nll(pj.MultivariateNormal(LOCS, np.eye(3)), VALUES, weights=np.ones((40, 2, 3)))
    scores = jax.jit(
        lambda w: [f(d, LABELS, weights=w) for f in (metrics.nll, metrics.calibration_error)]
    )
    assert np.isnan(scores(weights)).all()
