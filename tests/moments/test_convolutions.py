import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import probjax as pj
from probjax._jaxpr.convolutions import with_fast_convolutions
from probjax._jaxpr.equations import walk

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU needs this")


def orders(f, *args):
    eqns = walk(jax.make_jaxpr(f)(*args))
    return {e.params["dimension_numbers"] for e in eqns if e.primitive.name.startswith("conv_")}


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 3, 9), (4, 3, 2), {"lhs_dilation": (2,)}),
        ((2, 4, 7, 6), (6, 2, 3, 2), {"feature_group_count": 2, "rhs_dilation": (1, 2)}),
        ((7, 3, 6, 2), (2, 4, 3, 3), {"dimension_numbers": ("WCHN", "HOWI", "CHNW")}),
        ((2, 3, 5, 4, 6), (2, 3, 2, 3, 1), {}),
        ((2, 4, 2, 2), (6, 2, 3, 3), {"feature_group_count": 2, "lhs_dilation": (1, 2)}),
    ],
)
def test_results_are_unchanged_inside_loops_and_branches(x_shape, w_shape, options):
    rng, rank = np.random.default_rng(0), len(x_shape) - 2
    xs, w = rng.normal(size=(3, *x_shape)), rng.normal(size=w_shape)

    @jax.checkpoint
    def loss(x, w):
        y = lax.conv_general_dilated(x, w, (2, 1, 1)[:rank], [(1, 2)] * rank, **options)
        return jnp.sin(y).sum()

    def f(xs, w):
        step = jax.value_and_grad(loss, (0, 1))
        return lax.map(lambda x: lax.cond(x.sum() > 0, step, lambda x, w: step(-x, w), x, w), xs)

    fast = with_fast_convolutions(f)
    assert len(orders(f, xs, w)) > 1
    assert len(orders(fast, xs, w)) == 1
    results = (jax.tree.leaves(jax.jit(g)(xs, w)) for g in (fast, f))
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_training_and_moments_convolve_in_the_fast_order():
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(1, 2, (3, 3), rngs=rngs), nnx.tanh, nnx.Conv(2, 2, (3, 3), rngs=rngs)
    model = pj.nn.bayesianize(nnx.Sequential(*layers, lambda y: y.mean((1, 2))))
    x, y = jnp.ones((5000, 6, 6, 1)), jnp.zeros(5000, int)
    options = {"objective": pj.elbo(pj.likelihoods.categorical), "key": jax.random.key(0)}
    fast = {lax.conv_dimension_numbers(x.shape, (3, 3, 1, 2), ("NHWC", "HWIO", "NHWC"))}

    state = pj.TrainState.create(model, optax.sgd(0.1))
    assert orders(lambda s: pj.train_step(s, (x, y), dataset_size=9, **options), state) == fast
    assert orders(model.moments, x) == fast


@pytest.mark.optimized
@pytest.mark.parametrize("method", ["auto", "sample"])
def test_predict_keeps_the_fast_order_for_images_smaller_than_the_kernel(method):
    rngs, x = nnx.Rngs(0), np.ones((8, 2, 2, 3), np.float32)
    layers = nnx.Conv(3, 5, (3, 3), rngs=rngs), nnx.tanh, lambda y: y.mean((1, 2))
    model = nnx.Sequential(*layers, nnx.Linear(5, 2, rngs=rngs))
    posterior = pj.laplace_posterior(model, (x, model(x)), pj.Normal, select="layers/3")

    def f(posterior, x):
        return pj.predict(posterior, x, pj.Normal, method=method, key=jax.random.key(0))

    program = jax.jit(f).lower(posterior, x).compile().as_text()
    assert re.findall(r"dim_labels=([\w>-]+)", program) == ["b01f_01io->b01f"]


def test_the_rewrite_needs_no_jit():
    x, w = jnp.arange(8.0).reshape(1, 2, 4), jnp.ones((1, 2, 3))
    with jax.disable_jit():
        y = with_fast_convolutions(lambda x, w: lax.conv(x, w, (1,), "VALID"))(x, w)
    assert y.tolist() == [[[18, 24]]]
