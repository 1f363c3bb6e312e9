"""Local reparameterisation gives each example its own noise, and never changes the model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import probjax as pj
from tests.nn.models import normal

KEYS = jax.random.split(jax.random.key(0), 4000)
W = normal(3, 3)
ROWS = np.ones((2, 3), np.float32)  # Equal examples: only local noise tells them apart.
SEQUENCES = np.ones((2, 4, 3), np.float32)


def draws(model, x):
    return np.asarray(jax.jit(jax.vmap(lambda key: model(x, key=key)[0]))(KEYS), float)


def both(f, w=W):
    return (
        pj.nn.bayesianize(f, params=w, init_scale=0.5, estimator=e) for e in ("local", "weights")
    )


@pytest.mark.parametrize(
    ("f", "x", "rewritten"),
    [
        (lambda w, x: jnp.tanh(x @ w), ROWS, True),
        (lambda w, x: x @ w.T, ROWS, True),
        (lambda w, x: (w @ x.T).T, ROWS, True),
        (lambda w, x: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16), ROWS, True),
        (lambda w, x: x @ w + x @ w, ROWS, False),
        (lambda w, x: x @ w * w[0], ROWS, False),
        (lambda w, x: (x @ w).mean(1), SEQUENCES, False),
        (lambda w, x: (x.reshape(8, 3) @ w).reshape(2, 4, 3).mean(1), SEQUENCES, False),
        (lambda w, x: jax.lax.map(lambda t: t @ w, x.swapaxes(0, 1)).mean(0), SEQUENCES, False),
        (lambda w, x: x * (jnp.ones((2, 3)) @ w).mean(0), ROWS, False),
    ],
)
def test_each_example_keeps_its_distribution(f, x, rewritten):
    local, weights = (draws(model, x) for model in both(f))
    assert np.allclose(local[:, 0], local[:, 1], atol=1e-5) != rewritten
    assert_allclose((local.mean(0) - weights.mean(0)) / weights.std(0), 0, atol=0.11)  # 5 s.e.
    assert_allclose(local.std(0), weights.std(0), rtol=0.1)


def test_flax_linear_is_rewritten_in_training_only():
    model = pj.nn.bayesianize(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), estimator="local")
    assert np.ptp(model(ROWS, key=KEYS[0])[0], axis=0).all()
    model.eval()
    assert not np.ptp(model(ROWS, key=KEYS[0])[0], axis=0).any()


def test_a_block_used_twice_is_not_rewritten():
    block, _ = both(lambda w, x: x @ w)
    y, _ = pj.nn.StochasticSequential(block, block)(ROWS, key=KEYS[0])
    assert_allclose(y[0], y[1])


def test_gradients_agree_and_are_less_noisy():
    x = np.concatenate([normal(63, 3) + 1, np.zeros((1, 3), np.float32)])

    def gradients(model):
        grad = jax.grad(lambda m, key: jnp.mean((m(x, key=key)[0] - 1) ** 2))
        return jax.jit(jax.vmap(lambda key: grad(model, key).log_scale["params"][...]))(KEYS)

    local, weights = map(gradients, both(lambda w, x: x @ w))
    assert (abs(local.mean(0) - weights.mean(0)) < 5 * weights.std(0) / len(KEYS) ** 0.5).all()
    assert (local.var(0) < weights.var(0) / 10).all()
