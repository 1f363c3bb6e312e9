import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import probjax as pj
from tests.nn.models import mlp, normal, normalised

KEY, X, RATE, DRAWS = jax.random.key(0), normal(8, 3) + 2, 0.25, 2048
CLASSES = pj.likelihoods.categorical


class Nnx(nnx.Module):
    def __init__(self):
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Dropout(RATE)

    def __call__(self, x, train=False):
        return self.dropout(self.norm(x), deterministic=not train)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.BatchNorm(not train)(x)
        return linen.Dropout(0.0, deterministic=not train)(linen.Dropout(RATE)(x, not train))


class Equinox(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __call__(self, x, state, *, key, inference=False):
        x, state = self.norm(x, state, inference=inference)
        return self.dropout(x, key=key, inference=inference), state


def function(scale, x, key, train):
    return scale * x * jax.random.bernoulli(key, 1 - RATE, x.shape) / (1 - RATE) if train else x


MODELS = {  # Each is the identity but for its dropout, as long as it uses its running statistics.
    "NNX": lambda: (Nnx(), None),
    "Bayesian": lambda: (pj.nn.bayesianize(Nnx(), init_scale=1e-7), None),
    "Linen": lambda: (Linen(), Linen().init(KEY, X)),
    "Equinox": lambda: (Equinox(eqx.nn.BatchNorm(3, 0, mode="batch"), eqx.nn.Dropout(RATE)), None),
    "function": lambda: (function, 1.0),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("name", MODELS)
def test_dropout_alone_stays_on_and_all_rows_meet_the_same_masks(name):
    model, params = MODELS[name]()
    draws = pj.sample_outputs(pj.nn.mc_dropout(model, params=params), X, key=KEY, num_samples=DRAWS)
    kept = np.asarray(draws) != 0
    np.testing.assert_allclose(draws, kept * X / (1 - RATE), 1e-4)
    assert (kept == kept[:, :1]).all()
    # 4 standard errors, of 0.01 for each unit and 0.011 for a pair.
    np.testing.assert_allclose(kept.mean(0), 1 - RATE, atol=0.04)
    np.testing.assert_allclose((kept[..., 0] & kept[..., 1]).mean(), (1 - RATE) ** 2, atol=0.045)


@pytest.mark.slow
def test_the_prediction_is_that_of_a_plain_loop():
    plain = normalised(nnx.Rngs(0))
    model, (*_, dense) = pj.nn.mc_dropout(plain), plain.layers
    p = pj.predict(model, X, CLASSES, key=KEY, num_samples=DRAWS)
    rng, kernel = np.random.default_rng(0), np.asarray(dense.kernel)
    logits = np.array([X * (rng.random(X.shape) > RATE) / (1 - RATE) @ kernel for _ in range(8000)])
    each = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    information = (each * np.log(each / each.mean(0))).sum(-1).mean(0)
    assert information.min() > 0.01
    np.testing.assert_allclose(p.distribution.probs, each.mean(0), atol=0.035)  # 4 standard errors.
    np.testing.assert_allclose(p.epistemic, information, rtol=0.15)

    in_parts = pj.predict(model, X, CLASSES, key=KEY, num_samples=DRAWS, batch_size=4)
    np.testing.assert_allclose(in_parts.epistemic, p.epistemic, rtol=1e-3)
    other = pj.predict(model, X, CLASSES, key=jax.random.key(1), num_samples=DRAWS)
    assert (other.epistemic != p.epistemic).all()
    # The original still predicts without dropout, as the mean of the copy does.
    assert not plain.layers[1].deterministic
    assert type(plain.layers[1]) is nnx.Dropout
    for q in pj.predict(plain, X, CLASSES), pj.predict(model, X, CLASSES, method="mean"):
        np.testing.assert_allclose(q.distribution.probs, jax.nn.softmax(X @ kernel), 1e-3)


def attention(library):
    if library == "NNX":
        return nnx.MultiHeadAttention(1, 3, dropout_rate=RATE, decode=False, rngs=nnx.Rngs(0)), None
    if library == "Linen":
        layer = linen.MultiHeadAttention(1, dropout_rate=RATE, deterministic=True)
        return layer, jax.jit(layer.init)(KEY, X[None])
    layer = eqx.nn.MultiheadAttention(1, 3, dropout_p=RATE, key=KEY)
    return lambda layer, x, key: jax.vmap(lambda x: layer(x, x, x, key=key))(x), layer


@pytest.mark.slow
@pytest.mark.parametrize("library", ["NNX", "Linen", "Equinox"])
def test_attention_dropout(library):
    (plain, params), x = attention(library), X.reshape(2, 4, 3)
    model = pj.nn.mc_dropout(plain, params=params)
    draws = np.asarray(pj.sample_outputs(model, x, key=KEY, num_samples=DRAWS))
    mean = pj.sample_outputs(plain, x, key=KEY, num_samples=1, params=params)[0]
    assert draws.std(0).min() > 0.01
    assert (abs(draws.mean(0) - mean) < 5 * draws.std(0) / DRAWS**0.5).all()


@pytest.mark.every_jax
def test_a_jitted_linen_module_is_traced_with_and_without_dropout():
    plain, variables = linen.jit(Linen, static_argnames="train")(), Linen().init(KEY, X)

    def draws(model):
        return np.asarray(pj.sample_outputs(model, X, key=KEY, num_samples=2))

    model = pj.nn.as_nnx(plain, variables)
    assert [draws(m).all() for m in (model, pj.nn.mc_dropout(model), model)] == [True, False, True]


def test_rows_that_depend_on_each_other_stay_together():
    model = pj.nn.mc_dropout(nnx.Sequential(lambda x: x - x.mean(0), nnx.Dropout(RATE)))
    y, _ = jax.jit(lambda: model(X, key=KEY))()
    assert y.any()
    np.testing.assert_allclose(y, (y != 0) * (X - X.mean(0)) / (1 - RATE), 1e-4)


def test_training_gives_each_row_its_own_mask_and_updates_the_statistics():
    model = pj.nn.mc_dropout(Nnx())
    model.module.dropout.rngs = nnx.RngStream(0, tag="dropout")
    model.train()
    y, _ = model(X, key=KEY)
    assert len(np.unique(y != 0, axis=0)) > 1
    np.testing.assert_allclose(model.module.norm.mean[...], 0.01 * X.mean(0), 1e-4)


@pytest.mark.slow
def test_an_ensemble_is_fitted_saved_and_exported(tmp_path):
    def build():
        return pj.nn.mc_dropout(pj.nn.Ensemble(normalised(nnx.Rngs(i)) for i in range(2)))

    options = {"key": KEY, "epochs": 30, "optimizer": optax.adam(0.1), "progress": False}
    result = pj.fit(build(), pj.elbo(CLASSES), (X, X[:, 0] > 2), **options)
    assert result.history["nll"][-1] < result.history["nll"][0]
    pj.save(tmp_path, result.model)
    p = pj.predict(pj.load(tmp_path, build()), X, CLASSES, key=KEY)
    exported = pj.export_predictor(result.model, X, CLASSES, key=KEY).call(X[:5])
    assert p.epistemic.min() > 1e-3
    np.testing.assert_allclose(exported["epistemic"], p.epistemic[:5], 1e-3)


def test_a_model_without_dropout_is_refused():
    for model in mlp(nnx.Rngs(0)), nnx.Dropout(0.0), eqx.nn.Dropout(0):
        with pytest.raises(ValueError, match="must have a dropout or attention layer"):
            pj.nn.mc_dropout(model)
    model = pj.nn.mc_dropout(linen.Dense(2, use_bias=False), params={"kernel": jnp.ones((3, 2))})
    with pytest.raises(ValueError, match="must call a dropout or attention layer"):
        pj.predict(model, X, CLASSES, key=KEY)


@pytest.mark.every_jax
def test_a_key_that_goes_into_a_transformation_is_not_taken_for_dropout():
    class OnlyInTraining(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            return linen.Dropout(RATE, deterministic=False)(x) if train else 2 * x

    model = pj.nn.as_nnx(linen.jit(OnlyInTraining, static_argnames="train")(), {})
    assert not pj.predict(model, X, CLASSES).epistemic.any()  # It needs no key.
    with pytest.raises(ValueError, match="In place of `if train:`"):
        pj.predict(pj.nn.mc_dropout(model), X, CLASSES, key=KEY)
