import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import stats

import probjax as pj
from tests.nn.models import normal, normalised

X, Y = normal(6, 3), normal(6, 2)[::-1]


def test_is_the_log_likelihood_plus_the_log_prior():
    model = pj.nn.bayesianize(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), prior=pj.Laplace(0.0, 2.0))
    f = pj.training.log_posterior(model, (X, Y), pj.Normal)
    w, b = normal(3, 2), np.float32([0.5, -1])
    value, grads = jax.jit(jax.value_and_grad(f))({"kernel": w, "bias": b})
    prior = stats.laplace(0, 2).logpdf(np.append(w, b)).sum()
    assert_allclose(value, stats.norm.logpdf(Y, X @ w + b).sum() + prior, rtol=1e-5)
    assert_allclose(grads["kernel"], X.T @ (Y - X @ w - b) - np.sign(w) / 2, rtol=1e-4)
    assert_allclose(f.position["kernel"], model.posterior()["kernel"].loc)


def test_a_plain_model_gets_a_standard_prior_and_is_run_in_evaluation_mode():
    model = normalised(nnx.Rngs(0))
    f = pj.training.log_posterior(model, (X, Y), pj.Normal)
    model.eval()
    prior = sum(stats.norm.logpdf(w).sum() for w in f.position.values())
    assert_allclose(jax.jit(f)(f.position), stats.norm.logpdf(Y, model(X)).sum() + prior, rtol=1e-5)


def test_blocks_are_named_by_path_and_added_losses_count():
    def penalise(z):
        pj.nn.add_loss("activity", z**2)
        pj.nn.add_loss("weight_decay", 3.0)
        return z

    model = pj.nn.StochasticSequential(pj.nn.bayesianize(jnp.multiply, params=2.0), penalise)
    f = pj.training.log_posterior(model, (X, X), pj.Normal)
    expected = stats.norm.logpdf(X, X / 2).sum() + stats.norm.logpdf(0.5) - np.sum(X**2) / 4 - 3
    assert_allclose(jax.jit(f)({"layers/0/params": 0.5}), expected, rtol=1e-5)


@pytest.mark.parametrize("nested", [False, True])
def test_draws_become_an_ensemble(nested):
    model = pj.nn.bayesianize(jnp.multiply, params=2.0, init_scale=1.0)
    model = pj.nn.StochasticSequential(model) if nested else model
    f, slopes = pj.training.log_posterior(model, (X, X), pj.Normal), np.float32([1, 2, 4])
    ensemble = f.ensemble(dict.fromkeys(f.position, slopes))
    p = pj.predict(ensemble, X, pj.Normal, key=jax.random.key(0))
    assert_allclose(p.distribution.mean(), X * slopes.mean(), rtol=1e-5)
    assert_allclose(p.epistemic, X**2 * slopes.var(), rtol=1e-5)


def test_bad_input_raises():
    rngs = nnx.Rngs(0)
    model = nnx.Linear(3, 2, rngs=rngs)
    f = pj.training.log_posterior(model, (X, Y), pj.Normal)
    with pytest.raises(ValueError, match=r"weights must be a dictionary.*got \{'bias': \(2,\)\}"):
        f({"bias": np.zeros(2)})
    with pytest.raises(ValueError, match="draws must be a dictionary"):
        f.ensemble(f.position)
    with pytest.raises(ValueError, match="label out of range"):
        pj.training.log_posterior(model, (X, np.arange(6)), pj.likelihoods.categorical)
    with pytest.raises(ValueError, match="no latent variables"):
        pj.training.log_posterior(pj.nn.GaussianLatent(3, 2, rngs=rngs), (X, Y), pj.Normal)
    with pytest.raises(TypeError, match="got an Ensemble"):
        pj.training.log_posterior(pj.nn.Ensemble([model]), (X, Y), pj.Normal)


def test_weights_count_as_copies_of_rows():
    def penalise(z):
        pj.nn.add_loss("activity", z**2)
        return z

    linear = pj.nn.bayesianize(nnx.Linear(3, 4, rngs=nnx.Rngs(0)))
    model, copies = pj.nn.StochasticSequential(linear, penalise), np.array([2, 0, 1, 3, 0, 1])
    x, y = np.array(X), np.array([0, -100, 3, 1, 7, 2])
    x[4] = np.nan
    results = []
    for data in (x, y, copies), (x.repeat(copies, 0), y.repeat(copies)):
        f = pj.training.log_posterior(model, data, pj.likelihoods.categorical)
        results.append(jax.jit(jax.value_and_grad(f))(f.position))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), *results)


@pytest.mark.parametrize("likelihood", [pj.Normal, lambda z: pj.Independent(pj.Normal(z), 1)])
def test_each_target_may_have_a_weight(likelihood):
    weights = np.arange(12).reshape(6, 2) % 3 / 2
    data = X, np.where(weights > 0, Y, np.nan), weights
    f = pj.training.log_posterior(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), data, likelihood)
    w, b = normal(3, 2), np.float32([0.5, -1])
    value, grads = jax.jit(jax.value_and_grad(f))({"kernel": w, "bias": b})
    prior = stats.norm.logpdf(np.append(w, b)).sum()
    assert_allclose(value, np.sum(weights * stats.norm.logpdf(Y, X @ w + b)) + prior, rtol=1e-5)
    assert_allclose(grads["kernel"], X.T @ (weights * (Y - X @ w - b)) - w, rtol=1e-4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1, -2, 1, 1, 1], r"weights must be finite and not negative, got -2 at index \(2,\)"),
        (np.full((6, 2), np.nan), r"got nan at index \(0, 0\)"),
        (np.full(6, np.inf), "got inf"),
        (np.ones(2), r"first axis for the 6 rows of data, got shape \(2,\). For class weights"),
        (np.ones((6, 3)), r"shape \(6,\) or \(6, 2\), for each row or each target, got \(6, 3\)"),
    ],
)
def test_bad_weights_raise(weights, message):
    with pytest.raises(ValueError, match=message):
        pj.training.log_posterior(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), (X, Y, weights), pj.Normal)
