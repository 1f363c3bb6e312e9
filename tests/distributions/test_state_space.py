"""Linear Gaussian models against one dense normal in float64, and a loop on long series."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, signal, stats

import probjax as pj

pytestmark = pytest.mark.usefixtures("strict_promotion")

KEY, STEPS = jax.random.key(0), 4
RNG = np.random.default_rng(0)
# Noise reaches only the first two states, and the third is 0 after the first step.
PARTS = {
    "f": np.array([[0.9, 0.5, 0.3], [-0.2, 1.0, 0.0], [0.0, 0.0, 0.0]]),
    "g": np.array([[1.0], [0.5], [0.0]]),
    "h": RNG.normal(size=(2, 3)),
    "drift": np.array([0.3]),
    "q": np.array([0.7]),
    "bias": np.array([1.0, -1.0]),
    "r": np.array([[0.8, 0.0], [0.4, 0.5]]),
    "mean": np.array([0.5, -0.5, 2.0]),
    "scale": np.array([1.0, 2.0, 0.5]),
}
X = np.array([[0.5, -1.0], [np.nan, 0.3], [np.nan, np.nan], [2.0, 1.0]])


def model(p, num_steps=STEPS, **options):
    return pj.LinearGaussianStateSpace(
        num_steps,
        p["f"],
        pj.MultivariateNormalDiag(p["drift"], p["q"]),
        p["h"],
        pj.MultivariateNormal(p["bias"], scale_tril=jnp.tril(p["r"])),
        pj.MultivariateNormalDiag(p["mean"], p["scale"]),
        selection_matrix=p["g"],
        **options,
    )


def dense(p, x, until=STEPS):
    """The log-likelihood, and the posterior mean and covariance of all states together."""
    f, h = np.broadcast_to(p["f"], (STEPS - 1, 3, 3)), np.broadcast_to(p["h"], (STEPS, 2, 3))
    spread = np.linalg.inv(np.eye(3 * STEPS) - np.pad(linalg.block_diag(*f), [(3, 0), (0, 3)]))
    mean = spread @ np.concatenate([p["mean"], *[p["g"] @ p["drift"]] * (STEPS - 1)])
    root = spread @ linalg.block_diag(np.diag(p["scale"]), *[p["g"] * p["q"]] * (STEPS - 1))
    seen = (~np.isnan(x) & (np.arange(STEPS) < until)[:, None]).ravel()
    h, noise = linalg.block_diag(*h)[seen], np.kron(np.eye(STEPS), np.tril(p["r"]))[seen]
    prior, errors = root @ root.T, (x - p["bias"]).ravel()[seen] - h @ mean
    total = h @ prior @ h.T + noise @ noise.T
    gain = np.linalg.solve(total, h @ prior).T
    log_prob = (
        -(errors @ np.linalg.solve(total, errors) + np.linalg.slogdet(2 * np.pi * total)[1]) / 2
    )
    return log_prob, (mean + gain @ errors).reshape(STEPS, 3), prior - gain @ h @ prior


def blocks(covariance):
    return np.einsum("titj->tij", covariance.reshape(STEPS, 3, STEPS, 3))


@jax.jit(static_argnames=["parallel", "time_varying"])
def infer(p, x, **options):
    d, mask = model(p, **options), ~jnp.isnan(x)
    states = d.filter(x, mask=mask), d.smooth(x, mask=mask)
    return d.log_prob(x, mask=mask), *((s.mean(), s.covariance()) for s in states)


def check_inference(p, **options):
    log_prob, filtered, smoothed = jax.device_get(infer(p, X, **options))
    expected, mean, covariance = dense(p, X)
    assert_allclose(log_prob, expected, rtol=1e-5)
    for t in range(STEPS):
        _, so_far, spread = dense(p, X, t + 1)
        size = np.sqrt(np.diag(blocks(spread)[t])) + 0.1
        assert_allclose((filtered[0][t] - so_far[t]) / size, 0, atol=3e-4)
        assert_allclose((filtered[1][t] - blocks(spread)[t]) / np.outer(size, size), 0, atol=3e-4)
    assert_allclose(smoothed[0], mean, rtol=3e-4, atol=3e-4)
    assert_allclose(smoothed[1], blocks(covariance), rtol=3e-4, atol=3e-4)


@pytest.mark.parametrize("scale", [1, 300], ids=["moderate", "diffuse"])
def test_inference_matches_a_dense_normal(scale):
    check_inference(PARTS | {"scale": scale * PARTS["scale"]})


@pytest.mark.slow
def test_gains_that_have_converged_are_those_of_a_longer_recursion():
    @jax.jit
    def entropies(p):
        return [model(p, 600, mask=mask).entropy() for mask in (None, np.ones(600, bool))]

    for q in (1.0, 1e-3):  # The second is still converging at the end.
        assert_allclose(*entropies(PARTS | {"q": np.array([q])}), rtol=1e-6)


def test_a_variance_that_grows_by_little_at_each_step_is_not_taken_as_converged():
    @jax.jit
    def variances(scales):
        step, noise, initial = (pj.MultivariateNormalDiag(0.0, scale[None]) for scale in scales)
        return pj.LinearGaussianStateSpace(20_000, [[1]], step, [[1]], noise, initial).variance()

    expected = 1e6 + 1 + 4 * np.arange(20_000)
    assert_allclose(variances(np.array([2, 1, 1e3]))[:, 0], expected, rtol=5e-3)


@pytest.mark.slow
def test_a_parallel_scan_with_time_varying_matrices_does_too():
    varying = {"f": PARTS["f"] * [[[1]], [[-1]], [[0.5]]], "h": RNG.normal(size=(STEPS, 2, 3))}
    names = ("transition_matrix", "observation_matrix")
    check_inference(PARTS | varying, parallel=True, time_varying=names)


@pytest.mark.slow
def test_gradients_match_differences_with_singular_noise():
    def ours(p):
        d = model(p, mask=~np.isnan(X))
        states = d.smooth(X)
        return d.log_prob(X) + states.mean().sum() + states.covariance()[:, :2, :2].sum()

    def theirs(p):
        log_prob, mean, covariance = dense(p, X)
        return log_prob + mean.sum() + blocks(covariance)[:, :2, :2].sum()

    for name, slope in jax.device_get(jax.jit(jax.grad(ours))(PARTS)).items():
        step = 1e-6 * RNG.normal(size=slope.shape)
        change = theirs(PARTS | {name: PARTS[name] + step}) - theirs(PARTS)
        assert_allclose((slope * step).sum(), change, rtol=2e-3, err_msg=name)


@pytest.mark.slow
def test_posterior_draws_and_forecasts_match_a_dense_normal():
    @jax.jit
    def run(p):
        draws = model(p).posterior_sample(KEY, X, 20_000, mask=~np.isnan(X))
        future = model(p, 3).forecast(X[:3], 1, mask=~np.isnan(X[:3]))
        return draws, future.marginals().log_prob(X[3:])

    draws, log_prob = jax.device_get(run(PARTS))
    whole, mean, covariance = dense(PARTS, X)
    error = 5 * np.sqrt(2 / len(draws))  # Five standard errors, for variances of at most 1.
    assert_allclose(draws.mean(0), mean, atol=error)
    assert_allclose(np.cov(draws.reshape(len(draws), -1).T), covariance, atol=error)
    assert_allclose(log_prob, whole - dense(PARTS, X, 3)[0], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.optimized
def test_100_000_steps_stay_right_in_float32():
    """A level that drifts far from 0 at a fixed, unknown slope, from a diffuse prior."""
    steps, rng = 100_000, np.random.default_rng(1)
    x = np.float32(1e3 + np.cumsum(0.01 + 0.1 * rng.normal(size=steps)) + rng.normal(size=steps))

    @jax.jit
    def run(x):
        noises = pj.MultivariateNormalDiag(0.0, [0.1]), pj.MultivariateNormalDiag(0.0, [1.0])
        initial, f = pj.MultivariateNormalDiag(0.0, [1e4, 1e2]), [[1, 1], [0, 1]]
        d = pj.LinearGaussianStateSpace(
            steps, f, noises[0], [[1, 0]], noises[1], initial, selection_matrix=[[1], [0]]
        )
        states = d.filter(x)
        return d.log_prob(x), states.mean(), states.stddev()

    level, slope, a, b, c = 0.0, 0.0, 1e8, 0.0, 1e4  # The covariance is [[a, b], [b, c]].
    rows = []
    for y in x.tolist():
        s, error = a + 1, y - level
        level, slope = level + a / s * error, slope + b / s * error
        a, b, c = a / s, b / s, c - b * b / s
        rows.append((error, s, level, slope, a, c))
        level, a, b = level + slope, a + 2 * b + c + 0.01, b + c
    errors, variances, *states = np.transpose(rows)
    means, scales = np.transpose(states[:2]), np.sqrt(states[2:]).T
    log_prob, got_means, got_scales = jax.device_get(run(x))
    assert_allclose(log_prob, stats.norm.logpdf(errors, 0, np.sqrt(variances)).sum(), rtol=3e-7)
    drift = steps * 2.0**-24  # The slope's variance never settles, and is rounded at each step.
    assert_allclose((got_means - means) / scales, 0, atol=drift)
    assert_allclose(got_scales, scales, rtol=drift)


def test_a_random_walk_and_an_autoregression_match_dense_normals():
    coefficients, x = [0.5, -0.3], np.array([0.5, -1.0, 2.0, 1.0])

    @jax.jit
    def run(scale):
        ar = pj.AutoregressiveProcess(coefficients, scale, 4, loc=1.0)
        parts = pj.AutoregressiveProcess(coefficients, scale, 2, loc=1.0)
        split = parts.log_prob(x[:2]) + parts.forecast(x[:2], 2).log_prob(x[2:])
        return [
            (d.log_prob(x), d.covariance()) for d in (pj.GaussianRandomWalk(scale, 4), ar)
        ], split

    found, split = run(2.0)
    for (log_prob, covariance), lags, loc in zip(found, ([1], coefficients), (0, 1), strict=True):
        root = signal.lfilter([2], [1, *-np.array(lags)], np.eye(4), 0)
        assert_allclose(covariance, root @ root.T, rtol=1e-5)
        assert_allclose(
            log_prob, stats.multivariate_normal.logpdf(x - loc, None, root @ root.T), 1e-6
        )
    assert_allclose(split, log_prob, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model(PARTS | {"h": np.eye(3)}), r"observation_matrix must end in \(2, 3\)"),
        (lambda: model(PARTS | {"g": None}), r"pass a selection_matrix of shape \(3, 1\)"),
        (lambda: model(PARTS).smooth(X, mask=np.ones((3, 2), bool)), "mask must end in"),
        (lambda: model(PARTS, time_varying="observation_noise"), "axis of size 4 last"),
        (
            lambda: model(
                PARTS | {"h": np.ones((4, 2, 3))}, time_varying="observation_matrix"
            ).forecast(X, 1),
            "mask the later ones",
        ),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)
