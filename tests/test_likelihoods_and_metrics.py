import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import accuracy_score, log_loss

import probjax as pj

RNG = np.random.default_rng(0)
LOGITS = 2 * RNG.normal(size=(500, 4)).astype(np.float32)
LABELS = RNG.integers(4, size=500)


def test_likelihoods_read_the_output_as_documented():
    out = np.array([[0.5, -1.0, 2.0, 0.0]], np.float32)
    expected = stats.norm.logpdf(1.0, out[:, :2], np.log1p(np.exp(out[:, 2:])))
    np.testing.assert_allclose(pj.likelihoods.normal(out).log_prob(1.0), expected, rtol=1e-5)
    np.testing.assert_allclose(pj.likelihoods.poisson(out).mean(), np.exp(out), rtol=1e-6)
    np.testing.assert_allclose(pj.likelihoods.bernoulli(out).mean(), special.expit(out), rtol=1e-6)
    assert pj.likelihoods.categorical(jnp.bfloat16(out)).log_prob(0).dtype == jnp.float32


@pytest.mark.parametrize(("name", "width"), [("normal", 2), ("bernoulli", 1), ("categorical", 3)])
def test_likelihoods_pair_targets_with_rows(name, width):
    d = getattr(pj.likelihoods, name)(np.ones((8, width)))
    assert d.log_prob(np.ones(8)).shape == d.log_prob(np.ones((8, 1))).shape == d.batch_shape


def test_normal_needs_an_even_width():
    with pytest.raises(ValueError, match=r"even size.*\(4, 3\)"):
        pj.likelihoods.normal(np.ones((4, 3)))


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None]])
def test_accuracy_and_nll_match_scikit_learn(labels):
    d, probs = pj.Categorical(logits=LOGITS), special.softmax(LOGITS.astype(float), -1)
    assert pj.metrics.accuracy(d, labels) == pytest.approx(accuracy_score(LABELS, probs.argmax(1)))
    assert pj.metrics.nll(d, labels) == pytest.approx(log_loss(LABELS, probs), rel=1e-5)


@pytest.mark.parametrize("binary", [False, True])
def test_calibration_error_matches_a_loop(binary):
    logits, labels = (LOGITS[:, :2], LABELS % 2) if binary else (LOGITS, LABELS)
    probs = special.softmax(logits, -1)
    confidence, hits, expected = probs.max(1), probs.argmax(1) == labels, 0
    for low in np.arange(10) / 10:
        if (members := (confidence > low) & (confidence <= low + 0.1)).any():
            expected += members.mean() * abs(hits[members].mean() - confidence[members].mean())
    d = pj.Bernoulli(probs=probs[:, 1]) if binary else pj.Categorical(probs=probs)
    assert pj.metrics.calibration_error(d, labels, num_bins=10) == pytest.approx(expected, rel=1e-4)


def test_metrics_reject_mismatched_input():
    d = pj.Categorical(logits=LOGITS)
    with pytest.raises(ValueError, match=r"shape \(500,\).*got \(499,\)"):
        pj.metrics.nll(d, LABELS[1:])
    with pytest.raises(ValueError, match=r"label out of range.*got 4"):
        pj.metrics.accuracy(d, LABELS + 1)
    with pytest.raises(TypeError, match="Categorical or a Bernoulli, got Normal"):
        pj.metrics.accuracy(pj.Normal(), 0.0)
