"""Hidden Markov models against a sum over all paths, and a float64 loop on long series."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import probjax as pj

pytestmark = pytest.mark.usefixtures("strict_promotion")

KEY = jax.random.key(0)
INITIAL, LOCS = np.array([0.5, 0.5, 0.0]), np.array([-1.0, 0.5, 2.0])
DENSE = np.array([[0.7, 0.2, 0.1], [0.3, 0.3, 0.4], [0.1, 0.1, 0.8]])
LEFT_TO_RIGHT = np.array([[0.7, 0.3, 0.0], [0.0, 0.6, 0.4], [0.0, 0.0, 1.0]])
X = np.array([-0.5, np.nan, 1.5, 0.25])
PATHS = np.array(list(itertools.product(range(3), repeat=4)))


def log(p):
    with np.errstate(divide="ignore"):
        return np.log(p)


def model(logits, locs=LOCS, num_steps=4, **options):
    parts = pj.Categorical(probs=INITIAL), pj.Categorical(logits=logits), pj.Normal(locs, 1.0)
    return pj.HiddenMarkovModel(*parts, num_steps, **options)


def log_joint(logits, locs, x, until=4):
    """That of each path with the observations before a step."""
    moves = np.broadcast_to(special.log_softmax(logits, -1), (3, 3, 3))
    fits = np.nan_to_num(stats.norm.logpdf(x[:, None], locs))[range(until), PATHS[:, :until]]
    return (
        log(INITIAL)[PATHS[:, 0]]
        + moves[range(3), PATHS[:, :-1], PATHS[:, 1:]].sum(1)
        + fits.sum(1)
    )


def state_probs(log_weights):
    return np.einsum("p,ptk->tk", special.softmax(log_weights), np.eye(3)[PATHS])


@jax.jit(static_argnames=["parallel", "time_varying"])
def infer(logits, locs, x, **options):
    def log_prob(logits, locs):
        return model(logits, locs, **options).log_prob(x, mask=~jnp.isnan(x))

    d, mask = model(logits, locs, **options), ~jnp.isnan(x)
    return (
        *jax.value_and_grad(log_prob, (0, 1))(logits, locs),
        d.filter(x, mask=mask).probs,
        d.smooth(x, mask=mask).probs,
        d.posterior_mode(x, mask=mask),
        d.posterior_sample(KEY, x, 4000, mask=mask),
    )


def check_inference(logits, locs, x, **options):
    log_prob, slopes, filtered, smoothed, mode, draws = jax.device_get(
        infer(logits, locs, x, **options)
    )
    joint = log_joint(logits, locs, x)
    assert_allclose(log_prob, special.logsumexp(joint), rtol=1e-6)
    expected = [state_probs(log_joint(logits, locs, x, t + 1))[t] for t in range(4)]
    assert_allclose(filtered, expected, atol=1e-5)
    assert_allclose(smoothed, state_probs(joint), atol=1e-5)
    assert_array_equal(mode, PATHS[joint.argmax()])
    shares, probs = (draws[:, None] == PATHS).all(-1).mean(0), special.softmax(joint)
    assert (np.abs(shares - probs) <= 5 * np.sqrt(probs / len(draws)) + 1e-3 * (probs > 0)).all()
    steps = [1e-6 * np.random.default_rng(0).normal(size=a.shape) for a in (logits, locs)]
    moved = special.logsumexp(log_joint(logits + steps[0], locs + steps[1], x))
    change = sum((slope * step).sum() for slope, step in zip(slopes, steps, strict=True))
    assert_allclose(change, moved - special.logsumexp(joint), rtol=1e-3)


@pytest.mark.parametrize("transition", [DENSE, LEFT_TO_RIGHT], ids=["dense", "zeros"])
def test_inference_matches_a_sum_over_paths(transition):
    check_inference(log(transition), LOCS, X)


def test_a_state_that_was_too_unlikely_for_float32_can_come_back():
    check_inference(log(LEFT_TO_RIGHT), LOCS, np.array([0.0, 60.0, 60.0, -200.0]))


@pytest.mark.slow
@pytest.mark.parametrize("first", [DENSE, LEFT_TO_RIGHT], ids=["dense", "zeros"])
def test_a_parallel_scan_with_time_varying_parts_does_too(first):
    logits, locs = log([first, DENSE.T, DENSE[::-1]]), LOCS + np.arange(4)[:, None] / 2
    check_inference(logits, locs, X, parallel=True, time_varying=("transition", "observation"))


def test_batches_of_models_values_and_masks_broadcast():
    logits, x = log([DENSE, LEFT_TO_RIGHT]), np.stack([X, X[::-1], X + 1])[:, None]
    got = jax.jit(lambda x: model(logits).log_prob(x, mask=~jnp.isnan(x)))(x)
    expected = [[special.logsumexp(log_joint(a, LOCS, row)) for a in logits] for (row,) in x]
    assert_allclose(got, expected, rtol=1e-6)


def test_a_forecast_is_the_conditional_distribution_of_the_future():
    @jax.jit
    def scores(logits):
        future = model(logits, num_steps=2, mask=[True, False]).forecast(X[:2], 2)
        return future.log_prob(X[2:]), future.marginals().mean()

    joint, past = (log_joint(log(DENSE), LOCS, X, until) for until in (4, 2))
    log_prob, means = scores(log(DENSE))
    assert_allclose(log_prob, special.logsumexp(joint) - special.logsumexp(past), rtol=1e-6)
    assert_allclose(means, state_probs(past)[2:] @ LOCS, rtol=1e-5)


def test_an_impossible_series_has_probability_0_and_an_invalid_model_nan():
    @jax.jit
    @jax.value_and_grad
    def log_prob(probs, x):
        seen = pj.Categorical(probs=np.eye(3))
        d = pj.HiddenMarkovModel(
            pj.Categorical(probs=INITIAL), pj.Categorical(probs=probs), seen, 4
        )
        return d.log_prob(x)

    value, slopes = log_prob(LEFT_TO_RIGHT, np.array([1, 0, 0, 1]))
    assert value == -np.inf
    assert_array_equal(slopes, 0)
    value, slopes = log_prob(LEFT_TO_RIGHT, np.array([0, 1, 1, 2]))
    assert_allclose(value, np.log(0.5 * 0.3 * 0.6 * 0.4), rtol=1e-6)
    assert_allclose(slopes[1, 1:], [1 / 0.6 - 2, 1 / 0.4 - 2], rtol=1e-5)
    assert np.isfinite(slopes).all()
    value, slopes = log_prob(-LEFT_TO_RIGHT, np.array([0, 1, 1, 2]))
    assert np.isnan([value, slopes[0, 0]]).all()


@pytest.mark.slow
@pytest.mark.optimized
def test_100_000_steps_stay_right_in_float32():
    steps, transition = 100_000, np.array([[0.99, 0.01, 0.0], [0.0, 0.98, 0.02], [0.01, 0.0, 0.99]])
    rng = np.random.default_rng(0)
    x = (LOCS[np.cumsum(rng.random(steps) < 0.01) % 3] + rng.normal(size=steps)).astype(np.float32)

    @jax.jit
    def run(logits):
        d = model(logits, num_steps=steps)
        return d.log_prob(x), d.smooth(x).probs

    likelihoods = stats.norm.pdf(x[:, None], LOCS)
    forward, totals, prior = np.empty((steps, 3)), np.empty(steps), INITIAL
    for t, likelihood in enumerate(likelihoods):
        totals[t] = prior @ likelihood
        forward[t] = prior * likelihood / totals[t]
        prior = forward[t] @ transition
    backward = np.ones((steps, 3))
    for t in range(steps - 1, 0, -1):
        backward[t - 1] = transition @ (backward[t] * likelihoods[t]) / totals[t]
    for least in (0, 1e-14):  # In logarithms, and in rescaled probabilities.
        log_prob, smoothed = run(log(transition + least))
        assert_allclose(log_prob, np.log(totals).sum(), rtol=3e-7)
        assert_allclose(smoothed, forward * backward, atol=1e-5)


def test_a_markov_chain_matches_its_paths():
    @jax.jit
    def run(probs):
        d = pj.MarkovChain(pj.Categorical(probs=INITIAL), pj.Categorical(probs=probs), 4)
        return d.log_prob(PATHS), d.entropy(), d.marginals().probs

    joint = log_joint(log(LEFT_TO_RIGHT), LOCS, X, until=0)
    expected = joint, stats.entropy(np.exp(joint)), state_probs(joint)
    for got, value in zip(run(LEFT_TO_RIGHT), expected, strict=True):
        assert_allclose(got, value, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model(log(DENSE)[:2]), r"transition must end in the 3 states.*got \(2,\)"),
        (lambda: model(log(DENSE), LOCS[:2]), "observation must end in the 3 states"),
        (lambda: model(log(DENSE), num_steps=0), "num_steps must be at least 1, got 0"),
        (lambda: model(log(DENSE), time_varying="transition"), "axis of size 3 before the state"),
        (lambda: model(log(DENSE), time_varying=["initial"]), "time_varying must be 'transition'"),
        (lambda: model(log(DENSE)).smooth(X[:3]), r"must end in event shape \(4,\)"),
        (lambda: model(log(DENSE)).filter(X, mask=[True]), "mask must end in .* the 4 steps"),
        (lambda: model(log(DENSE)).log_prob(X, mask=[0, 1, 2, 1]), "mask must be .*got 2"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)
