"""``model.moments``, and ``predict`` and ``elbo`` by moments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose
from scipy import integrate, stats

import probjax as pj
from probjax.moments import MuVar
from tests.moments.monte_carlo import errors, fixed
from tests.nn.models import MODELS, mlp, normalised

KEY, X = jax.random.key(0), fixed(6, 3)


def bayesian(make=mlp, scale=0.2, **options):
    return pj.nn.bayesianize(make(nnx.Rngs(0)), init_scale=scale, **options)


@jax.jit
def _draws(model, x):
    graphdef, state = nnx.split(model)
    keys = jax.random.split(KEY, 20_000)
    return jax.vmap(lambda key: nnx.merge(graphdef, state, copy=True)(x, key=key))(keys)


def draws(model, x):
    return np.asarray(_draws(model, x)[0], np.float64)


@pytest.mark.parametrize(
    "name",
    [n if n in ("Conv", "LSTM") else pytest.param(n, marks=pytest.mark.slow) for n in MODELS],
)
def test_layers(name):
    make, x = MODELS[name]
    model = bayesian(make, 0.05)
    model.eval()
    assert np.max(errors(model.moments(x)[0], draws(model, x))) < 0.08


def test_covariance_and_kl():
    model = bayesian()
    (y, losses), (samples, sampled_losses) = model.moments(X, covariance=True), _draws(model, X)
    expected = np.stack([np.cov(samples[:, i].T) for i in range(len(X))])
    assert_allclose(y.cov, expected, atol=0.04 * expected.max())
    assert_allclose(losses["weight_kl"], sampled_losses["weight_kl"][0], 1e-6)


def test_uncertain_inputs_and_linen():
    dense = linen.Dense(2)
    params = dense.init(KEY, X)
    w = params["params"]["kernel"]
    y, _ = pj.nn.bayesianize(dense, params=params, init_scale=0.5).moments(MuVar(X, 0.1))
    assert_allclose(
        y.var, (0.1 * w**2).sum(0) + 0.25 * ((X**2 + 0.1).sum(1, keepdims=True) + 1), 1e-5
    )


def test_a_container_averages_over_latents_dropout_and_a_block_used_twice():
    rngs = nnx.Rngs(0)
    block = pj.nn.bayesianize(nnx.Linear(3, 3, rngs=rngs), init_scale=0.1)
    latent, dropout = pj.nn.GaussianLatent(3, 3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    model = pj.nn.StochasticSequential(latent, block, dropout, block)
    (y, losses), (samples, sampled_losses) = model.moments(X), _draws(model, X)
    assert np.max(errors(y, np.asarray(samples))) < 0.04
    assert losses.keys() == sampled_losses.keys()
    for name, loss in losses.items():
        assert_allclose(loss, sampled_losses[name][0], 1e-5)


def test_batch_statistics_are_updated_and_limit_correlated_mode():
    model = bayesian(normalised, 0.05)
    assert np.max(errors(model.moments(X, correlated=False)[0], draws(model, X))) < 0.04
    assert_allclose(model.state["layers/0/mean"][...], 0.1 * X.mean(0), 1e-5)
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        model.moments(fixed(300, 3))


def test_rows_that_depend_on_each_other_are_not_taken_apart():
    model = pj.nn.bayesianize(lambda w, x: (x - x.mean(0)) @ w, params=jnp.ones(3), init_scale=1.0)
    assert_allclose(model.moments(X)[0].var, ((X - X.mean(0)) ** 2).sum(1), 1e-5)


@pytest.mark.optimized
def test_memory_does_not_grow_with_the_batch():
    def wide(rngs):
        return nnx.Sequential(
            nnx.Linear(3, 512, rngs=rngs), nnx.relu, nnx.Linear(512, 2, rngs=rngs)
        )

    model, x = bayesian(wide), fixed(20_005, 3)
    f = jax.jit(lambda x: model.moments(x)[0])
    assert f.lower(x).compile().memory_analysis().temp_size_in_bytes < len(x) * 512 * 4
    assert_allclose(f(x).var[-7:], f(x[-7:]).var, 1e-4)


def test_a_kl_with_no_closed_form_is_by_quadrature():
    prior = pj.nn.scale_mixture_prior()
    model = pj.nn.bayesianize(
        lambda w, x: w * x, params=jnp.float32(0.02), prior=prior, init_scale=0.05
    )
    q = stats.norm(0.02, 0.05)

    def term(w):
        return q.pdf(w) * (q.logpdf(w) - np.log(stats.norm.pdf(w, 0, [1, 0.0025]).mean()))

    expected = integrate.quad(term, -0.4, 0.4, points=[-0.01, 0, 0.01])[0]
    assert_allclose(model.moments(X)[1]["weight_kl"], expected, 5e-3)


@pytest.mark.parametrize("name", ["categorical", "normal", "bernoulli"])
def test_predict_splits_uncertainty_as_sampling_does(name):
    model, likelihood = bayesian(scale=0.1), getattr(pj.likelihoods, name)
    p = pj.predict(model, X, likelihood, method="moments", batch_size=3)
    q = pj.predict(model, X, likelihood, key=KEY, num_samples=8000)
    assert_allclose(p.aleatoric, q.aleatoric, 0.02)
    assert_allclose(p.epistemic, q.epistemic, 0.08)
    y = q.distribution.sample(KEY)
    assert_allclose(p.distribution.log_prob(y), q.distribution.log_prob(y), atol=0.05)


def headed(head, outputs):
    return bayesian(lambda rngs: nnx.Sequential(nnx.Linear(3, outputs, rngs=rngs), head), 0.4)


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("head", "outputs", "likelihood"),
    [
        (lambda h: nnx.softplus(h)[:, 0], 1, pj.Poisson),
        (nnx.softmax, 3, lambda p: pj.Categorical(probs=p)),
        (lambda h: (h[:, 0], h.sum(1)), 2, lambda both: pj.Normal(both[1] - both[0], 0.5)),
        (lambda h: h.cumsum(1), 48, lambda h: pj.Normal(h[:, -1], 2.0)),
    ],
    ids=["softplus", "softmax", "two leaves", "many outputs"],
)
def test_points_keep_the_range_and_the_covariance_of_outputs(head, outputs, likelihood):
    model, batch = headed(head, outputs), (X, np.arange(6) % 2)

    def loss(**options):
        objective, context = pj.elbo(likelihood, **options), pj.Context(dataset_size=10**6)
        return jax.jit(lambda: objective(model, batch, key=KEY, context=context)[0])()

    assert_allclose(loss(method="moments"), loss(num_samples=20_000), 0.03)


@pytest.mark.slow
def test_moments_export_for_accelerators_with_a_symbolic_batch():
    model = headed(lambda h: nnx.softmax(nnx.gelu(h).reshape(-1, 2, 3).max(1)), 6)
    f = jax.jit(lambda x: jax.tree.leaves(model.moments(x, covariance=True)))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), X.dtype)
    exported = jax.export.export(f, platforms=["cpu", "cuda", "tpu"])(rows)
    assert "f64" not in exported.mlir_module()
    for a, b in zip(exported.call(x := fixed(35, 3)), f(x), strict=True):
        assert_allclose(a, b, 1e-4, 1e-6)


def test_elbo_is_the_sampled_one_without_its_noise():
    model, batch, context = bayesian(), (X, np.arange(6) % 2), pj.Context(dataset_size=100)

    def loss(key, **options):
        objective = pj.elbo(pj.likelihoods.categorical, **options)
        return jax.jit(lambda key: objective(model, batch, key=key, context=context)[0])(key)

    exact = loss(KEY, method="moments")
    assert (exact == loss(jax.random.key(1), method="moments")).all()
    assert_allclose(exact, loss(KEY, num_samples=20_000), atol=0.015)


@pytest.mark.parametrize("make", [mlp, pytest.param(normalised, marks=pytest.mark.slow)])
def test_training_by_moments(make):
    x = fixed(256, 3)
    y, objective = (x[:, 0] > 0).astype(int), pj.elbo(pj.likelihoods.categorical, method="moments")
    options = {"optimizer": optax.adam(0.03), "epochs": 30, "progress": False}
    result = pj.fit(bayesian(make, 0.01), objective, (x, y), key=KEY, **options)
    assert result.history["accuracy"][-1] > 0.8
    assert result.history["loss"][-1] < result.history["loss"][0] - 0.2


@pytest.mark.parametrize(
    "head",
    [
        lambda h, index: h[:, :1].squeeze(),
        lambda h, index: h.squeeze(),
        lambda h, index: h + jnp.arange(len(h))[:, None],
        lambda h, index: h / len(h),
        lambda h, index: h[index],
        lambda h, index: jax.ops.segment_sum(h, index, len(h)),
    ],
)
def test_a_model_that_sees_the_batch_keeps_its_means(head):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(3, 2, rngs=rngs)

        def __call__(self, x, index):
            return head(self.linear(x), index)

    model, index = bayesian(Net), np.array([1, 0, 0, 3, 5, 2])
    expected = model.mean_model()(X, index)
    assert_allclose(model.moments(X, index)[0].mu, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_the_noise_of_a_latent_layer_does_not_tie_rows_together():
    latent, x = pj.nn.GaussianLatent(3, 4, rngs=nnx.Rngs(0)), np.ones((300, 3), np.float32)
    z = pj.nn.StochasticSequential(latent).moments(x)[0]
    assert_allclose(z.var, latent.posterior(x).variance(), 1e-5)


def test_an_ordinal_head_keeps_its_probabilities_in_range():
    def head(h):
        return jnp.diff(jax.nn.sigmoid(h + jnp.array([-1.0, 0, 1])), prepend=0.0, append=1.0)

    model = pj.nn.bayesianize(
        nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), head), init_scale=0.3
    )
    x, key = np.float32([[1, -2, 1], [0, 1, 2]]), jax.random.key(0)
    one_pass, sampled = (
        pj.predict(model, x, lambda p: pj.Categorical(logits=jnp.log(p)), key=key, **how)
        for how in ({"method": "moments"}, {"num_samples": 4000})
    )
    assert_allclose(one_pass.distribution.probs, sampled.distribution.probs, atol=0.01)
