"""`mcmc_posterior` against posteriors that are known exactly."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import probjax as pj

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
# Correlated inputs, whose scales differ by 10,000.
X = RNG.normal(size=(2000, 3)) @ [[1, 0, 0], [0.8, 0.6, 0], [0, 0, 1]] * [100, 1, 0.01]
Y = X @ [0.02, -1, 1] + 0.5 * RNG.normal(size=2000)
QUICK = {"key": KEY, "num_steps": 300, "num_chains": 2, "progress": False}


def linear(w, x):
    return x @ w


def noise(output):
    return pj.Normal(output, 0.5)


def sample(data=(X[:40], Y[:40]), **options):
    return pj.mcmc_posterior(linear, data, noise, params=np.zeros(3, np.float32), **QUICK | options)


def draws_of(model):
    (draws,) = model.weight_posterior.draws.values()
    return np.asarray(draws, float)


def assert_conjugate(model, x, y, weights=1):
    """Within 4 standard errors, by the effective sample size that the model reports."""
    covariance = np.linalg.inv((x.T * weights) @ x / 0.25 + np.eye(3))
    mean = covariance @ (x.T * weights) @ y / 0.25
    white = (draws_of(model) - mean) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    error = float(model.diagnostics["ess"]) ** -0.5
    assert error < 0.08
    assert model.diagnostics["r_hat"] < 1.05
    assert_allclose(white.mean(0), 0, atol=4 * error)
    assert_allclose(np.cov(white.T), np.eye(3), atol=4 * 2**0.5 * error)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("method", "rows"), [("mclmc", 40), ("nuts", 40), ("sghmc", 2000)])
def test_the_defaults_match_bayesian_linear_regression(method, rows):
    x, y = X[:rows], Y[:rows]
    assert_conjugate(sample((x, y), method=method, num_steps=None, num_chains=8), x, y)


@pytest.mark.slow
def test_weights_count_as_copies_in_batches_too():
    weights, y = np.arange(40) % 3, np.where(np.arange(40) % 3, Y[:40], np.nan)
    batches = ((X[rows], y[rows], weights[rows]) for rows in (slice(25), slice(25, 40)))
    assert_conjugate(sample(batches, num_steps=9000), X[:40], Y[:40], weights)


@pytest.mark.slow
def test_one_weight_with_a_skewed_posterior_and_a_wall_of_nan():
    """The rate of a Poisson, which is NaN below 0, where the posterior has much of its mass."""
    data, options = (np.ones(2), np.array([0, 1])), {"params": 1.0, "num_steps": 12_000}
    model = pj.mcmc_posterior(jnp.multiply, data, pj.Poisson, **QUICK | options)
    rate = np.linspace(0, 6, 6001)
    cdf = integrate.cumulative_trapezoid(rate * np.exp(-2 * rate - rate**2 / 2), rate, initial=0)
    distance = stats.kstest(draws_of(model), lambda x: np.interp(x, rate, cdf / cdf[-1])).statistic
    assert distance < 0.07  # The 0.1% level for 800 independent draws.


@pytest.mark.slow
def test_chains_that_start_at_nan_go_on_from_another():
    def positive_only(w, x):
        return x @ jnp.sqrt(w)

    start, options = np.array([0.01, 0.01, 3], np.float32), QUICK | {"num_chains": 6}
    model = pj.mcmc_posterior(positive_only, (X[:40], Y[:40]), noise, params=start, **options)
    assert model.diagnostics["restarts"] > 0
    assert model.diagnostics["divergences"] > 0
    assert (draws_of(model) > 0).all()
    assert len(np.unique(draws_of(model)[-6:], axis=0)) == 6
    with pytest.raises(ValueError, match="must be finite at the model's weights or near them"):
        pj.mcmc_posterior(positive_only, (X[:40], Y[:40]), noise, params=start - 99, **options)


@pytest.mark.slow
def test_r_hat_finds_chains_in_different_modes():
    def two_modes(output):
        return pj.Normal(output**2, 0.01)

    start = np.array([0.001, 1, -1], np.float32)
    data, options = (np.eye(3)[[0] * 40], np.ones(40)), QUICK | {"num_chains": 8}
    model = pj.mcmc_posterior(linear, data, two_modes, params=start, **options)
    assert model.diagnostics["r_hat"] > 3


@pytest.mark.every_jax
@pytest.mark.slow
def test_a_last_layer_predicts_draws_and_saves_like_any_posterior(tmp_path, capsys):
    rngs, x, y = nnx.Rngs(0), X[:40] / X.std(0), (Y[:40] > 0).astype(int)
    plain = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.tanh, nnx.Linear(4, 2, rngs=rngs))
    before, classes = np.array(plain.layers[2].kernel[...]), pj.likelihoods.categorical
    options = {"select": "layers/2", "prior": pj.Normal(0.0, 3.0)}
    model = pj.mcmc_posterior(
        plain, (x, y), classes, **QUICK | {"progress": True}, **options, num_samples=25
    )
    assert "300/300" in (log := capsys.readouterr().err)
    assert "r_hat" in log
    assert_array_equal(plain.layers[2].kernel[...], before)

    draws, hidden = model.weight_posterior.draws, np.tanh(plain.layers[0](x))
    logits = hidden @ np.asarray(draws["layers/2/kernel"]) + draws["layers/2/bias"][:, None]
    p = pj.predict(model, x, classes, key=KEY)
    assert_allclose(p.distribution.probs, jax.nn.softmax(logits).mean(0), atol=1e-5)
    assert (p.epistemic > 0).all()
    assert pj.sample_outputs(model, x, key=KEY, num_samples=3).shape == (3, 40, 2)

    pj.save(tmp_path / "model", model)
    assert pj.load(tmp_path / "model", model).diagnostics == model.diagnostics
    blank = pj.posteriors.SampleSet(jax.tree.map(jnp.zeros_like, draws))
    loaded = pj.load(tmp_path / "model", pj.nn.bayesianize(plain, **options).with_posterior(blank))
    assert_array_equal(pj.predict(loaded, x, classes, key=KEY).epistemic, p.epistemic)


@pytest.mark.slow
def test_the_key_decides_the_draws(strict_promotion):
    first = draws_of(sample())
    assert_array_equal(first, draws_of(sample()))
    assert (first != draws_of(sample(key=jax.random.key(1)))).any(1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gibbs"}, "method must be .*'mclmc'.*got 'gibbs'"),
        ({"num_chains": 0}, "num_chains must be at least 1, got 0"),
        ({"num_steps": 5}, "num_steps must be at least 30, got 5"),
        ({"num_samples": 401}, "num_samples must be at most 400.*got 401"),
        ({"batch_size": 8}, "batch_size needs method='sghmc', got 8"),
        ({"tolerance": 0}, "tolerance must be positive and finite, got 0"),
        ({"data": (X[:9], Y[:8])}, "rows"),
        ({"data": (X[:2], np.array([0, np.nan]))}, "mcmc_posterior: .*nan"),
        ({"data": (np.r_[X[:5], [[0, np.nan, 0]]], Y[:6]), "method": "sghmc"}, "nan for row 5"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sample(**options)


def test_a_nan_is_found_behind_one_that_the_model_handles():
    def fills_the_first(w, x):  # The second column's NaN reaches only the gradient.
        return jnp.nan_to_num(x[:, 0]) * w[0] + jnp.nan_to_num(x[:, 1] * w[1])

    x = X[:6].copy()
    x[1, 0] = x[4, 1] = np.nan
    with pytest.raises(ValueError, match="gradient, got nan for row 4"):
        pj.mcmc_posterior(
            fills_the_first, (x, Y[:6]), noise, params=np.zeros(2), method="sghmc", **QUICK
        )


def test_says_how_to_install_blackjax(monkeypatch):
    monkeypatch.setitem(sys.modules, "blackjax", None)
    with pytest.raises(ImportError, match=r"mcmc_posterior needs blackjax.*\[mcmc\]"):
        sample()
