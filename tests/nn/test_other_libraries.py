"""Linen modules, functions and Equinox models, wherever an NNX module goes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import probjax as pj
from tests.nn.models import normal

KEY, X, Y = jax.random.key(0), normal(8, 3), np.arange(8) % 2
CLASSES = pj.likelihoods.categorical
RATE = 0.1


def fit(model, **options):
    options |= {"key": KEY, "optimizer": optax.sgd(RATE), "epochs": 1, "progress": False}
    return pj.fit(model, pj.elbo(CLASSES), (X, Y), **options).model


def probs(model, x=X, **options):
    return pj.predict(model, x, CLASSES, **options).distribution.probs


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def close(a, b):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), a, b)


def one_step(apply, params):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(apply(params), Y).mean()

    step = eqx.filter_jit(lambda p: jax.tree.map(lambda g: -RATE * g, eqx.filter_grad(loss)(p)))
    return eqx.apply_updates(params, step(params))


def mlp(seed=0, activation=jnp.tanh):
    return eqx.nn.MLP(3, 2, 4, 1, activation, key=jax.random.key(seed))


def function(params, x, train):
    return x @ params["w"] * (2 if train else 1)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(2)(linen.BatchNorm(not train, momentum=0.5)(x))


class Normalized(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(3, "rows", momentum=0.5, mode="batch")
        self.dropout, self.head = eqx.nn.Dropout(0.5), eqx.nn.Linear(3, 2, key=KEY)

    def __call__(self, x, state, key, inference=True):
        x, state = self.norm(x, state, inference=inference)
        return self.head(self.dropout(x, key=key)), state


class Product(eqx.Module):
    w: jax.Array
    f: object

    def __call__(self, x):
        return self.f(x, self.w)


def test_a_function_trains_in_training_mode_and_predicts_in_the_other():
    params = {"w": normal(3, 2)}
    trained = fit(function, params=params)
    close(trained.variables, one_step(lambda p: function(p, X, True), params))
    close(probs(function, params=params), softmax(X @ params["w"]))


def test_a_linen_module_comes_back_with_its_statistics_and_needs_no_key():
    net = LinenNet()
    variables = jax.jit(lambda: net.init(KEY, X, False))()
    trained = fit(net, params=variables).variables
    close(trained["batch_stats"]["BatchNorm_0"]["mean"], X.mean(0) / 2)
    close(probs(net, params=trained), softmax(net.apply(trained, X, False)))


@pytest.mark.every_jax
def test_an_equinox_model_trains_as_in_equinox_and_comes_back_as_one():
    trained, expected = fit(mlp()), one_step(lambda model: jax.vmap(model)(X), mlp())
    assert type(trained) is eqx.nn.MLP
    assert trained.activation is jnp.tanh
    close(trained.layers, expected.layers)
    close(probs(trained), softmax(jax.vmap(expected)(X)))


@pytest.mark.slow
def test_equinox_state_is_trained_and_handed_back():
    model, state = eqx.nn.make_with_state(Normalized)()
    trained = fit(model, params=state)
    assert trained.dropout.inference
    assert trained.norm.inference
    assert not model.norm.inference
    state = eqx.nn.State(trained)
    close(state.get(model.norm.batch_state_index)[0], X.mean(0) / 2)
    logits = jax.jit(jax.vmap(lambda x: trained(x, state, None)[0]))(X)
    close(probs(trained), softmax(logits))
    again = pj.TrainState.create(trained, optax.sgd(RATE)).model.module
    assert not again.dropout.inference
    assert not again.norm.inference


def test_each_row_of_an_equinox_model_has_its_own_dropout_mask():
    y = pj.nn.as_nnx(eqx.nn.Dropout(0.5))(np.ones((8, 64), np.float32), key=KEY)
    assert len(np.unique(y, axis=0)) == 8
    assert np.unique(y).tolist() == [0, 2]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: w.T @ x,  # For one example, though a batch of 3 would fit.
        lambda x, w: jax.vmap(lambda row: w.T @ row)(x),
        lambda x, w: x @ w,
        lambda x, w: x.reshape(-1, 3) @ w,
    ],
)
def test_an_equinox_model_may_take_an_example_or_a_batch(f):
    w = normal(3, 2)
    close(jax.jit(lambda x: pj.nn.as_nnx(Product(w, f))(x))(X[:3]), X[:3] @ w)


@pytest.mark.every_jax
def test_an_equinox_model_that_runs_both_ways_must_say_which():
    model = Product(w := normal(3, 2), lambda x, w: (x - x.mean(0)) @ w)
    with pytest.raises(ValueError, match=r"runs as either.*batched=False"):
        probs(model)
    close(pj.nn.as_nnx(model, batched=True)(X), (X - X.mean(0)) @ w)
    close(pj.nn.as_nnx(model, batched=False)(X), (X - X.mean(1, keepdims=True)) @ w)


def test_weights_keep_their_equinox_names():
    model = mlp()
    for select in "layers/1", "layers.1", model.layers[1]:
        names = pj.nn.bayesianize(model, select=select).loc
        assert sorted(names) == ["layers/1/bias", "layers/1/weight"]


def test_frozen_equinox_layers_stay_in_inference_mode():
    """``trainable`` freezes the normalization, and its own field the dropout."""
    model = eqx.tree_at(lambda model: model.dropout.inference, Normalized(), True)
    trained = fit(model, trainable=model.head)
    close(trained.norm.batch_state_index.init, model.norm.batch_state_index.init)
    close(trained.head, one_step(lambda head: jax.vmap(head)(X), model.head))


def test_a_function_of_an_equinox_model():
    wrapped = pj.nn.as_nnx(lambda model, x: jax.vmap(model)(x), mlp())
    close(wrapped(X), jax.vmap(wrapped.variables)(X))


def test_ensembles():
    ws = [{"w": normal(3, 2) * k} for k in (1, 2)]
    expected = np.mean([softmax(X @ p["w"]) for p in ws], 0)
    close(probs(pj.nn.Ensemble(function, params=ws)), expected)
    ensemble = pj.nn.Ensemble([mlp(0), mlp(1)])
    close(probs(ensemble), np.mean([softmax(jax.vmap(mlp(i))(X)) for i in (0, 1)], 0))
    close(ensemble[1].module.layers, mlp(1).layers)


@pytest.mark.slow
def test_the_laplace_posterior_of_an_equinox_model_is_that_of_its_nnx_twin():
    conv = eqx.nn.Conv1d(2, 2, 2, key=KEY)
    model = eqx.nn.Sequential([conv, eqx.nn.Lambda(lambda x: jnp.tanh(x).sum(-1))])
    twin = nnx.Conv(2, 2, 2, padding="VALID", rngs=nnx.Rngs(0))
    twin.kernel[...], twin.bias[...] = conv.weight.T, conv.bias[:, 0]
    twin = nnx.Sequential(twin, lambda x: jnp.tanh(x).sum(1))
    signals, found = normal(8, 2, 4), []
    for network, x in (model, signals), (twin, signals.swapaxes(1, 2)):
        posterior = pj.laplace_posterior(network, (x, Y), CLASSES, curvature="kronecker")
        found.append(pj.predict(posterior, x, CLASSES).epistemic)
    np.testing.assert_allclose(*found, rtol=0.02)


@pytest.mark.slow
def test_an_equinox_model_is_checkpointed_saved_and_exported(tmp_path):
    trained = fit(mlp(), checkpoint_dir=tmp_path / "run")
    pj.save(tmp_path / "model", trained)
    for name in "run", "model":
        assert eqx.tree_equal(pj.load(tmp_path / name, mlp(1)), trained)
    with pytest.raises(ValueError, match="activation"):
        pj.load(tmp_path / "model", mlp(activation=jax.nn.relu))
    close(pj.export_predictor(trained, X, CLASSES).call(X[:5])["probs"], probs(trained)[:5])


class Scaled(eqx.Module):
    table: np.ndarray
    dropout: eqx.nn.Dropout
    factor: float
    power: int = eqx.field(static=True, default=1)

    def __call__(self, x, *, key):
        return self.factor * self.dropout(x @ self.table, key=key) ** self.power


@pytest.mark.slow
def test_an_equinox_model_of_numbers_is_saved_as_any_pytree_is(tmp_path):
    model = Scaled(np.full((3, 2), 0.1), eqx.nn.Dropout(0.3, inference=True), 2.0)
    like = Scaled(np.zeros((3, 2)), eqx.nn.Dropout(0.5), 1.0)
    pj.save(tmp_path / "model", model)
    assert eqx.tree_equal(pj.load(tmp_path / "model", like), model)
    with pytest.raises(ValueError, match="'power' is 1 there and 2 here"):
        pj.load(tmp_path / "model", Scaled(like.table, like.dropout, 1.0, power=2))
    trained = fit(like, checkpoint_dir=tmp_path / "run")
    assert eqx.tree_equal(pj.load(tmp_path / "run", like), trained)


def test_the_other_entry_points_take_params():
    w, options = normal(3, 2), {"params": {"w": normal(3, 2)}}
    close(pj.sample_outputs(function, X, key=KEY, num_samples=1, **options)[0], X @ w)
    close(pj.export_predictor(function, X, CLASSES, **options).call(X)["probs"], softmax(X @ w))
    close(pj.log_posterior(function, (X, Y), CLASSES, **options).position, {"params/w": w})
    close(pj.TrainState.create(function, optax.sgd(RATE), **options).model(X), 2 * X @ w)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: probs(LinenNet()), ValueError, r"predict\(model, ..., params=params\)"),
        (lambda: fit(eqx.nn.make_with_state(Normalized)()[0]), ValueError, "params=state"),
        (lambda: fit(mlp(), params={}), ValueError, "must be its eqx.nn.State"),
        (lambda: probs(mlp(), X[:, :2]), TypeError, "on one row of its input"),
        (lambda: pj.nn.as_nnx(function, {}, batched=True), TypeError, "for an Equinox model"),
        (lambda: pj.nn.Ensemble(function, params={"w": X}), TypeError, "params must be a list"),
        (lambda: pj.nn.Ensemble([function], params=[X, X]), ValueError, "each of the 1 models"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
