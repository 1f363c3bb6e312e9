"""Maximum likelihood and variational inference reach answers that are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special, stats

import probjax as pj
from probjax.nn import trainable

KEY, CONTEXT = jax.random.key(0), pj.Context(dataset_size=100)
MEAN, COVARIANCE = np.array([1.0, -2.0]), np.array([[1.0, 0.6], [0.6, 0.5]])
PRECISION = np.linalg.inv(COVARIANCE)
LOG_EVIDENCE = np.linalg.slogdet(2 * np.pi * COVARIANCE)[1] / 2


def log_density(z):
    return -(z - MEAN) @ PRECISION @ (z - MEAN) / 2


def train(model, objective, data=None, *, steps, rate=0.05, **options):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps), b2=0.99)
    if data is None:
        options |= {"epochs": 4, "steps_per_epoch": steps // 4}
    return pj.fit(model, objective, data, key=KEY, optimizer=optimizer, progress=False, **options)


def test_a_mixture_is_fitted_as_by_expectation_maximisation():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(-2, 0.5, 300), rng.normal(1, 1, 700)])
    probs, loc, scale = np.full(2, 0.5), np.array([-1.0, 1.0]), np.ones(2)
    model = trainable(pj.MixtureSameFamily(pj.Categorical(probs=probs), pj.Normal(loc, scale)))
    for _ in range(200):
        shares = special.softmax(np.log(probs) + stats.norm.logpdf(x[:, None], loc, scale), 1)
        probs, loc = shares.mean(0), x @ shares / shares.sum(0)
        scale = np.sqrt((shares * (x[:, None] - loc) ** 2).sum(0) / shares.sum(0))
    d = train(model, pj.maximum_likelihood(), x, steps=400, epochs=400, batch_size=1000).model()
    assert_allclose(
        [d.mixing.probs, d.components.loc, d.components.scale], [probs, loc, scale], atol=2e-3
    )


@pytest.mark.slow
def test_a_conditional_flow_learns_a_regression():
    rng = np.random.default_rng(0)
    c = rng.normal(size=(4000, 1))
    noise = rng.multivariate_normal([0, 0], COVARIANCE, len(c))
    flow = pj.nn.MaskedAutoregressiveFlow(
        2, condition_features=1, num_layers=2, hidden=(16,), rngs=nnx.Rngs(0)
    )
    data = c, c * MEAN + noise
    result = train(
        flow, pj.maximum_likelihood(), data, steps=600, rate=0.02, epochs=30, batch_size=200
    )
    truth = -stats.multivariate_normal([0, 0], COVARIANCE).logpdf(noise).mean()
    assert result.history["nll"][-1] == pytest.approx(truth, abs=0.03)


@pytest.mark.slow
def test_a_diagonal_posterior_matches_the_precision():
    model = trainable(pj.Normal(np.zeros(2)))
    q = train(model, pj.variational(log_density, num_samples=64), steps=1000).model()
    assert_allclose(q.loc, MEAN, atol=0.03)
    assert_allclose(q.scale, np.diag(PRECISION) ** -0.5, rtol=0.03)


def test_a_full_rank_posterior_is_exact():
    model = trainable(pj.MultivariateNormal(np.zeros(2), scale_tril=np.eye(2)))
    result = train(model, pj.variational(log_density, estimator="path"), steps=1000)
    assert_allclose(result.model().loc, MEAN, atol=1e-3)
    assert_allclose(result.model().covariance(), COVARIANCE, atol=1e-3)
    assert -result.history["loss"][-1] == pytest.approx(LOG_EVIDENCE, abs=1e-3)


@pytest.mark.slow
def test_a_flow_posterior_follows_a_curve():
    def banana(z):
        return -(z[0] ** 2) / 2 - 2 * (z[1] - z[0] ** 2) ** 2

    flow = pj.nn.InverseAutoregressiveFlow(2, num_layers=2, hidden=(32,), rngs=nnx.Rngs(0))
    result = train(flow, pj.variational(banana, num_samples=64), steps=1000, rate=0.01)
    assert -result.history["loss"][-1] == pytest.approx(np.log(np.pi), abs=0.02)


def test_a_discrete_posterior_trains_by_the_score_function():
    scores = jnp.array([0.0, 1.0, -1.0])
    model = trainable(pj.Categorical(logits=np.zeros(3)))
    q = train(model, pj.variational(lambda z: scores[z]), steps=600).model()
    assert_allclose(q.probs, special.softmax(scores), atol=1e-3)


@pytest.mark.slow
def test_batches_are_scaled_to_the_whole_data():
    counts = np.random.default_rng(0).poisson(3.0, 40)

    def log_joint(log_rate, batch, scale):
        return scale * (batch * log_rate - jnp.exp(log_rate)).sum()

    objective = pj.variational(log_joint, num_samples=64)
    q = train(trainable(pj.Normal()), objective, counts, steps=1600, epochs=400, batch_size=10)
    assert q.model().loc == pytest.approx(np.log(counts.mean()), abs=0.02)
    assert q.model().scale == pytest.approx(counts.sum() ** -0.5, rel=0.05)


def test_variational_reports_the_nll_of_a_row_without_the_prior():
    def log_joint(mean, batch, scale):
        return pj.Normal(5.0).log_prob(mean) + scale * pj.Normal(mean).log_prob(batch).sum()

    objective, rows = pj.variational(log_joint), np.float32([0.5, 2.0, -1.0])
    score = jax.jit(lambda q: objective(q, rows, key=KEY, context=pj.Context(dataset_size=30)))
    nll = score(trainable(pj.Normal(1.0, 1e-6)))[1]["nll"]
    assert_allclose(nll, -stats.norm.logpdf(rows, 1.0).mean(), rtol=1e-5)


def test_a_joint_takes_a_pair_as_its_value():
    model, batch = trainable(pj.Joint((pj.Normal(), pj.Exponential()))), (MEAN, np.ones(2))
    loss, _ = pj.maximum_likelihood()(model, batch, key=KEY, context=CONTEXT)
    assert_allclose(loss, 1 - stats.norm.logpdf(MEAN), rtol=1e-6)


@pytest.mark.parametrize(
    ("d", "objective", "batch", "message"),
    [
        (pj.Normal(np.zeros(3)), pj.maximum_likelihood(), np.ones(3), "an axis of rows"),
        (pj.Normal(np.zeros(3)), pj.maximum_likelihood(), np.ones((5, 1)), r"the shape \(3,\)"),
        (pj.Exponential(), pj.maximum_likelihood(), -np.ones(3), "each value must be non-neg"),
        (pj.Normal(np.zeros(3)), pj.variational(lambda z: z), None, "must return a scalar"),
    ],
)
def test_what_does_not_fit_raises(d, objective, batch, message):
    with pytest.raises(ValueError, match=message):
        objective(trainable(d), batch, key=KEY, context=CONTEXT)


def test_a_pair_is_not_stacked_for_a_model_that_takes_no_condition():
    with pytest.raises(TypeError, match="must be one array"):
        pj.maximum_likelihood()(trainable(pj.Normal()), (MEAN, MEAN), key=KEY, context=CONTEXT)


@pytest.mark.parametrize(
    ("data", "steps", "message"),
    [(None, None, "got neither"), (MEAN, 5, "is for an iterable"), (None, 0, "must be at least 1")],
)
def test_fit_takes_data_or_a_number_of_steps(data, steps, message):
    model, objective = trainable(pj.Normal()), pj.variational(jnp.square)
    with pytest.raises(ValueError, match=message):
        pj.fit(model, objective, data, key=KEY, epochs=1, steps_per_epoch=steps)


def test_a_log_density_that_is_not_finite_stops_fit():
    with pytest.raises(pj.NonFiniteLossError, match="log_density is nan"):
        train(trainable(pj.Normal()), pj.variational(jnp.log), steps=8)
