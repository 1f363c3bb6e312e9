import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, linen, nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import probjax as pj
from probjax.nn import bayesianize
from tests.marks import mostly_slow
from tests.nn.models import MODELS, TOKENS, Tied, mlp, normal, normalised

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 4000)
X = normal(4, 3)


def weights_of(model):
    return np.concatenate([w.ravel() for w in jax.tree.leaves(nnx.state(model, nnx.Param))])


def loss(model, x, key):
    y, losses = model(x, key=key)
    return jnp.sum(jnp.sin(y)) + pj.total_loss(losses, dataset_size=100)


@pytest.mark.every_jax
@pytest.mark.parametrize("estimator", ["weights", "local"])
@pytest.mark.parametrize("name", mostly_slow(MODELS, ["Linear", "BatchNorm and Dropout", "tied"]))
def test_works_on_any_model(name, estimator):
    build, x = MODELS[name]
    plain = build(nnx.Rngs(0))
    model = bayesianize(plain, init_scale=0.01, estimator=estimator)
    grads = jax.jit(jax.grad(lambda m: m(x, key=KEY)[0].std()))(model)
    assert all(g.any() for n, g in nnx.as_pure(grads.log_scale).items() if "bias" not in n)

    model.eval()
    plain.eval()
    assert_array_equal(jax.jit(lambda m: m.mean_model()(x))(model), nnx.jit(lambda m: m(x))(plain))
    ys, losses = jax.jit(jax.vmap(lambda key: model(x, key=key)))(KEYS[:3])
    assert 0 < np.abs(ys[0] - ys[1]).max() < 0.5
    w = weights_of(plain).astype(float)
    assert_allclose(losses["weight_kl"], np.sum(np.log(100) + (1e-4 + w**2 - 1) / 2), rtol=1e-5)


def test_outputs_have_the_moments_of_the_posterior():
    plain = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    model = bayesianize(plain, init_scale=0.5)
    ys = jax.vmap(lambda key: model(X, key=key)[0])(KEYS)
    stddev = 0.5 * np.sqrt((X**2).sum(1, keepdims=True) + 1)
    assert_allclose((ys.mean(0) - plain(X)) / stddev, 0, atol=5 / len(KEYS) ** 0.5)
    assert_allclose(ys.std(0) / stddev, 1, atol=5 / (2 * len(KEYS)) ** 0.5)
    assert_allclose(model.sample_model(KEYS[0])(X), ys[0], atol=1e-6)


def test_tied_weights_stay_tied_through_an_update():
    model = bayesianize(Tied(nnx.Rngs(0)))
    assert len(model.posterior()) == 3
    step = jax.jit(lambda m: jax.tree.map(jnp.subtract, m, jax.grad(loss)(m, TOKENS, KEY)))
    plain = step(model).mean_model()
    assert type(plain) is Tied
    assert plain.first is plain.second
    assert plain.readout is plain.embed.embedding


def test_leaves_the_plain_model_alone():
    plain = normalised(nnx.Rngs(0))
    model = bayesianize(plain)
    model(X, key=KEY)
    model.eval()
    model.mean_model().layers[2].kernel[...] = jnp.zeros((3, 2))
    assert not plain.layers[0].mean[...].any()
    assert not plain.layers[1].deterministic
    assert model.loc["layers/2/kernel"][...].any()


def test_dropout_follows_the_key_and_the_mode():
    rngs = nnx.Rngs(0)
    model = bayesianize(nnx.Sequential(nnx.Linear(3, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))
    dropped = jax.jit(lambda model, key: model(X, key=key)[0] == 0)
    assert_array_equal(dropped(model, KEY), model(X, key=KEY)[0] == 0)
    assert (dropped(model, KEY) != dropped(model, KEYS[1])).mean() > 0.3
    assert not dropped(nnx.view(model, deterministic=True), KEY).any()
    model.eval()
    assert not dropped(model, KEY).any()
    model.train()
    assert dropped(model, KEY).any()


def test_keeps_the_mode_that_the_model_came_in():
    plain = normalised(nnx.Rngs(0))
    plain.eval()
    model = bayesianize(plain, init_scale=1e-6)
    assert_allclose(jax.jit(lambda: model(X, key=KEY)[0])(), plain(X), atol=1e-4)


def objective_loss(model, num_samples):
    objective = pj.elbo(pj.likelihoods.categorical, num_samples=num_samples)
    batch, context = (X, np.arange(4) % 2), pj.Context(dataset_size=10)
    return objective(model, batch, key=KEY, context=context)[0].mean()


def by_nnx_grad(model, num_samples):
    nnx.grad(lambda m: objective_loss(m, num_samples))(model)
    return model


def by_returning_the_model(model, num_samples):
    return jax.jit(jax.grad(lambda m: (objective_loss(m, num_samples), m), has_aux=True))(model)[1]


def by_train_step(model, num_samples):
    objective = pj.elbo(pj.likelihoods.categorical, num_samples=num_samples)
    state = pj.TrainState.create(model, optax.sgd(0.1))
    step = jax.jit(pj.train_step, static_argnames="objective")
    return step(state, (X, np.arange(4) % 2), objective=objective, key=KEY, dataset_size=10)[
        0
    ].model


@pytest.mark.parametrize("num_samples", mostly_slow([1, 3], [1]))
@pytest.mark.parametrize("route", [by_nnx_grad, by_returning_the_model, by_train_step])
def test_batch_statistics_get_one_update_a_step(route, num_samples):
    model = route(bayesianize(normalised(nnx.Rngs(0))), num_samples)
    assert_allclose(model.mean_model().layers[0].mean[...], 0.1 * X.mean(0), rtol=1e-5)


def test_an_update_that_cannot_get_out_raises():
    model = bayesianize(normalised(nnx.Rngs(0)))
    with pytest.raises(errors.TraceContextError, match=r"model.eval\(\)"):
        jax.vmap(lambda key: model(X, key=key))(KEYS[:2])


def test_only_parameters_take_gradients():
    model = bayesianize(normalised(nnx.Rngs(0)), prior=pj.nn.centered_prior(), select="kernel")
    model.eval()
    grads = jax.grad(loss)(model, X, KEY)
    assert not any(g.any() for g in jax.tree.leaves((grads.priors, grads.state)))
    assert all(g.any() for g in jax.tree.leaves((grads.loc, grads.log_scale, grads.point)))


@pytest.mark.parametrize(
    "select",
    [
        lambda m: "layers/2",
        lambda m: "layers.2",
        lambda m: ["2/kernel", "*/2/bias"],
        lambda m: m.layers[2],
        lambda m: nnx.PathContains(2),
        lambda m: lambda path, variable: variable.shape[-1] == 2,
    ],
)
def test_select_takes_the_last_layer(select):
    plain = mlp(nnx.Rngs(0))
    model = bayesianize(plain, select=select(plain), init_scale=0.1)
    assert set(model.posterior()) == {"layers/2/kernel", "layers/2/bias"}
    assert_array_equal(model.sample_model(KEY).layers[0].kernel[...], plain.layers[0].kernel[...])


@pytest.mark.parametrize(
    ("prior", "density", "exact"),
    [
        (pj.Normal(0.5, 2.0), stats.norm(0.5, 2).pdf, True),
        (pj.Laplace(0.0, 0.5), stats.laplace(0, 0.5).pdf, True),
        (pj.Independent(pj.Normal([0.0, 0.0], 2.0), 1), stats.norm(0, 2).pdf, True),
        (pj.nn.centered_prior(0.5), stats.norm(0.25, 0.5).pdf, True),
        (
            pj.nn.scale_mixture_prior(1.0, 0.1, 0.25),
            lambda w: 0.25 * stats.norm.pdf(w) + 0.75 * stats.norm.pdf(w, 0, 0.1),
            False,
        ),
    ],
)
def test_kl_to_any_prior_matches_quadrature(prior, density, exact):
    model = bayesianize(jnp.multiply, params=jnp.full(2, 0.25), prior=prior, init_scale=0.2)
    kls = jax.vmap(lambda key: model(1.0, key=key)[1]["weight_kl"])(KEYS)
    q = stats.norm(0.25, 0.2)
    expected = 2 * integrate.quad(lambda w: q.pdf(w) * (q.logpdf(w) - np.log(density(w))), -2, 2)[0]
    assert (np.ptp(kls) == 0) == exact
    assert kls.mean() == pytest.approx(
        expected, rel=1e-4, abs=5 * float(kls.std()) / len(KEYS) ** 0.5
    )


def test_bfloat16_weights_get_a_float32_posterior():
    plain = nnx.Linear(3, 2, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model = bayesianize(plain, estimator="local")
    y, losses = model(X, key=KEY)
    assert y.dtype == model.mean_model().kernel.dtype == jnp.bfloat16
    assert losses["weight_kl"].dtype == model.loc["kernel"].dtype == jnp.float32


def test_keeps_the_losses_of_a_stochastic_model():
    model = bayesianize(pj.nn.StochasticSequential(z=pj.nn.GaussianLatent(3, 2, rngs=nnx.Rngs(0))))
    assert {n: v.shape for n, v in model(X, key=KEY)[1].items()} == {"z/kl": (4,), "weight_kl": ()}


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        return linen.Dropout(0.5, deterministic=not train)(linen.Dense(16)(x))


@pytest.mark.parametrize("estimator", ["weights", "local"])
def test_linen_module(estimator):
    net = LinenNet()
    model = bayesianize(net, params=net.init(KEY, X, train=False), estimator=estimator)
    y, model = jax.jit(lambda m: (m(X, key=KEY)[0], m))(model)
    assert (y == 0).any()
    model.eval()
    variables = model.mean_model().variables
    assert_allclose(variables["batch_stats"]["BatchNorm_0"]["mean"], 0.1 * X.mean(0), rtol=1e-5)
    assert_allclose(model(X, key=KEY)[0], net.apply(variables, X, train=False), atol=0.02)


class ModeAsArgument(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.zeros(()))

    def __call__(self, x, train=False):
        return self.w[...] + train


class LinenModeAsArgument(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        self.sow("log", "input", x)
        return self.param("w", linen.initializers.zeros, ()) + train


class LinenModeAsField(linen.Module):
    training: bool = False

    @linen.compact
    def __call__(self, x):
        return self.param("w", linen.initializers.zeros, ()) + self.training


@pytest.mark.parametrize("kind", [ModeAsArgument, LinenModeAsArgument, LinenModeAsField])
def test_a_mode_that_the_model_holds_itself_follows_train_and_eval(kind):
    model = bayesianize(kind(), params=None if kind is ModeAsArgument else kind().init(KEY, X))
    modes = []
    for switch in (lambda: None, model.train, model.eval):
        switch()
        modes.append(round(float(model((X, X), key=KEY)[0])))  # The tuple stays one argument.
    assert modes == [0, 1, 0]


def test_select_finds_a_tied_weight_by_any_of_its_names():
    model = bayesianize(Tied(nnx.Rngs(0)), select=["readout", "second/kernel"])
    assert set(model.posterior()) == {"embed/embedding", "first/kernel"}


def test_apply_function():
    def apply(params, x, shift=0.0):
        return x @ params[0]["w"] + params[1] + shift

    params = ({"w": normal(3, 2)}, 1.0)
    model = bayesianize(apply, params=params, select="w")
    assert list(model.posterior()) == ["params/0/w"]
    assert_allclose(model(X, shift=2.0, key=KEY)[0], apply(params, X, 2.0), atol=0.02)
    assert_allclose(model.mean_model()(X), apply(params, X), rtol=1e-5)
    assert jax.tree.structure(model.mean_model().variables) == jax.tree.structure(params)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"init_scale": 0.0}, ValueError, "init_scale must be positive and finite, got 0.0"),
        ({"estimator": "flipout"}, ValueError, "'weights' or 'local', got 'flipout'"),
        ({"select": "head"}, ValueError, r"'layers/0/bias'.*got 'head'"),
        ({"select": ["layers/0", "layer/2"]}, ValueError, "got 'layer/2'"),
        ({"select": 3}, TypeError, "select must be"),
        ({"prior": 1.0}, TypeError, "prior of 'layers/0/bias' must be a probjax distribution"),
        ({"prior": pj.Poisson(1.0)}, ValueError, "must cover all real numbers"),
        ({"prior": pj.Normal(jnp.zeros((3, 8)))}, ValueError, r"broadcast to its shape \(8,\)"),
        ({"params": {}}, ValueError, "leave params out"),
        ({"model": LinenNet()}, ValueError, "needs its parameters"),
        ({"model": nnx.Linear}, TypeError, "model must be an NNX module"),
        ({"model": bayesianize(mlp(nnx.Rngs(0)))}, ValueError, "Bayesian already"),
    ],
)
def test_bad_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        bayesianize(**{"model": mlp(nnx.Rngs(0))} | arguments)


def test_a_missing_key_raises():
    model = bayesianize(mlp(nnx.Rngs(0)))
    with pytest.raises(TypeError, match="key"):
        model(X)
    with pytest.raises(TypeError, match="key must be a PRNG key"):
        model(X, key=None)


def test_an_ensemble_is_refused_since_one_member_would_owe_the_kl_of_all():
    ensemble = pj.nn.Ensemble(nnx.Linear(3, 2, rngs=nnx.Rngs(seed)) for seed in range(2))
    with pytest.raises(ValueError, match="must not be or hold an Ensemble, got a Sequential"):
        pj.nn.bayesianize(nnx.Sequential(ensemble))
