import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import probjax as pj
from probjax.nn import GaussianLatent, StochasticSequential, add_loss, bayesianize, collect_losses
from tests.nn.models import normal, normalised

KEY = jax.random.key(0)
X = normal(4, 3)


def noise(x, *, key):
    draw = jax.random.normal(key, x.shape)
    return x + draw, {"draw": draw}


class Penalised(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.float32(2))

    @collect_losses
    def __call__(self, x):
        add_loss("weight_l2", self.gain[...] ** 2)
        add_loss("size", jnp.abs(x).sum(-1))
        return self.gain[...] * x


class Wrapper(nnx.Module):
    def __init__(self, block):
        self.block = block

    def __call__(self, x, *, key):
        return self.block(x, key=key)


def test_mixes_layers_and_names_their_losses():
    inner = StochasticSequential(jnp.tanh, noise)
    model = StochasticSequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), noise, inner, last=noise)
    y, losses = model(X, key=KEY)
    assert list(losses) == ["1/draw", "2/1/draw", "last/draw"]
    first, second, third = losses.values()
    assert len({float(draw[0, 0]) for draw in losses.values()}) == 3
    assert_allclose(y, jnp.tanh(model[0](X) + first) + second + third, atol=1e-6)
    again, losses_again = jax.jit(lambda m: m(X, key=KEY))(model)
    assert_allclose(again, y, atol=1e-6)
    assert losses_again.keys() == losses.keys()


def test_is_a_sequence():
    model = StochasticSequential(jnp.sin)
    assert model.add(noise, head=jnp.cos) is model
    assert (len(model), list(model)) == (3, [jnp.sin, noise, jnp.cos])
    assert model[-1] is model["head"] is jnp.cos
    assert model[1:].names == ("0", "head")
    assert StochasticSequential()(X, key=KEY) == (X, {})
    nested = StochasticSequential(model[:1], bayesianize(nnx.Linear(3, 2, rngs=nnx.Rngs(0))))
    assert str(nested).splitlines() == [
        "StochasticSequential(",
        "  0: StochasticSequential(",
        "    0: sin",
        "  )",
        "  1: Bayesian(Linear, 8 random weights)",
        ")",
    ]


def test_bad_use_raises_and_changes_nothing():
    model = StochasticSequential(head=jnp.cos)
    with pytest.raises(TypeError, match="module or a function, got 3"):
        model.add(jnp.sin, 3)
    with pytest.raises(ValueError, match="not taken, got 'head'"):
        model.add(head=jnp.sin)
    with pytest.raises(IndexError, match="has 1 layers, got index 1"):
        model[1]
    with pytest.raises(KeyError, match="'tail'"):
        model["tail"]
    with pytest.raises(TypeError, match="key must be a PRNG key"):
        model(X, key=None)


def test_a_module_is_never_hidden_from_training():
    layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    model = StochasticSequential(collect_losses(layer))
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 2
    assert_array_equal(model(X, key=KEY)[0], layer(X))
    for hidden in (layer.__call__, functools.partial(layer), collect_losses(layer.__call__)):
        with pytest.raises(TypeError, match=r"never train, got one of Linear"):
            model.add(hidden)


def test_tuples_are_spread_or_passed_whole():
    model = StochasticSequential(
        lambda a, b: (a + b, a - b),
        lambda a, b, *, key: ((a, b), {"gap": a - b}),
        lambda pair: (pair[0] * pair[1], {"not": "a loss"}),
    )
    assert model(3.0, 1.0, key=KEY) == ((8.0, {"not": "a loss"}), {"1/gap": 2.0})


def test_attention_keys_are_not_prng_keys():
    model = StochasticSequential(lambda query, key=None, value=None: key is None)
    assert model(X, key=KEY) == (True, {})


def test_plain_dropout_follows_the_key_and_statistics_update():
    model = StochasticSequential(StochasticSequential(*normalised(nnx.Rngs(0)).layers))
    y, _ = model(X, key=KEY)
    assert_allclose(model[0][0].mean[...], 0.1 * X.mean(0), rtol=1e-5)
    assert_array_equal(model(X, key=KEY)[0], y)
    assert not np.allclose(model(X, key=jax.random.key(1))[0], y)
    model.eval()
    ys = jax.vmap(lambda key: model(X, key=key)[0])(jax.random.split(KEY))
    assert_array_equal(*ys)


def test_a_block_used_twice_counts_weight_losses_once_and_others_twice():
    block = Penalised()
    model = StochasticSequential(block, StochasticSequential(block))
    for call in (lambda m: m(X, key=KEY), jax.jit(lambda m: m(X, key=KEY))):
        assert set(call(model)[1]) == {"0/weight_l2", "0/size", "1/0/size"}
    grads = jax.grad(lambda m: m(jnp.ones(1), key=KEY)[0].sum())(model)
    assert jax.tree.leaves(grads) == [4]
    assert grads[0] is grads[1][0]


@pytest.mark.parametrize("wrap", [lambda b: b, StochasticSequential, Wrapper])
def test_a_bayesian_block_used_twice_has_one_draw_and_one_kl(wrap):
    block = bayesianize(jnp.multiply, params=jnp.zeros(50), init_scale=1.0, prior=pj.Normal(1.0))
    model = StochasticSequential(wrap(block), nnx.Dropout(0.0, rngs=nnx.Rngs(0)), wrap(block))
    y, losses = jax.jit(lambda m: m(1.0, key=KEY))(model)
    assert (y > 0).all()
    assert pj.total_loss(losses, dataset_size=1) == pytest.approx(25)


def test_maps_over_a_container_with_bare_arrays():
    class Shift(nnx.Module):
        def __init__(self, by):
            self.by = nnx.data(by)

        def __call__(self, x):
            return x + self.by

    models = jax.vmap(lambda by: StochasticSequential(Shift(by)))(jnp.arange(3.0))
    assert jax.vmap(lambda m: m(1.0, key=KEY)[0])(models).tolist() == [1, 2, 3]


def test_gaussian_latent():
    layer = GaussianLatent(3, 2, rngs=nnx.Rngs(0))
    zs, losses = jax.vmap(lambda key: layer(X, key=key))(jax.random.split(KEY, 4000))
    loc, scale = layer.loc(X), np.log1p(np.exp(layer.raw_scale(X)))
    assert_allclose(
        losses["kl"][0], ((loc**2 + scale**2 - 1) / 2 - np.log(scale)).sum(-1), rtol=1e-4
    )
    assert_allclose((zs.mean(0) - loc) / scale, 0, atol=0.08)  # 5 standard errors.
    assert_allclose(zs.std(0), scale, rtol=0.06)
