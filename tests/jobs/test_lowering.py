"""Everything lowers for TPUs and NVIDIA GPUs, with neither present."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import probjax as pj
from probjax.moments import MuVar, propagate
from tests.bijectors.cases import CASES, TREES, draw
from tests.distributions.examples import EXAMPLES as SINGLE
from tests.jobs.common import OPTIMIZER, X, Y, bayesian
from tests.marks import mostly_slow

KEY = jax.random.key(0)
EXAMPLES = SINGLE | {
    "Joint": pj.Joint({"a": pj.Normal(), "b": pj.Poisson(2.0)}),
    "JointNamed": pj.JointNamed({"a": pj.Normal(), "b": lambda a: pj.Normal(a)}),
}


def check_lowers(f, *args, exact_products=True):
    """No float64, no host callback and, if asked, no product at low precision."""
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(f(*structure.unflatten(leaves))))
    with jax.default_matmul_precision(None):
        text = jax.export.export(flat, platforms=["tpu", "cuda"])(*leaves).mlir_module()
    assert not re.search(r"[<x]f64>", text), "float64"
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|outfeed)", text)
    if exact_products:
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert [line for line in products if "HIGHEST" not in line] == [], "low precision"


def total(tree):
    return sum(x.sum() for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating))


def with_gradient(f):
    def both(*args):
        return f(*args), jax.tree.map(
            lambda g: None if g.dtype == jax.dtypes.float0 else g,
            jax.grad(lambda args: 0.0 + total(f(*args)), allow_int=True)(args),
        )

    return both


def test_the_check_sees_each_fault():
    x = np.ones((2, 2), np.float32)
    with jax.enable_x64(), pytest.raises(AssertionError, match="float64"):
        check_lowers(lambda x: x.astype(np.float64), x)
    with pytest.raises(AssertionError, match="low precision"):
        check_lowers(lambda x: x @ x, x)
    with pytest.raises((NotImplementedError, ValueError), match=r"callback|Callback"):
        check_lowers(lambda x: jax.pure_callback(np.sin, x, x), x)


def test_the_tables_are_whole():
    def concrete(package, base):
        kinds = {getattr(package, name) for name in package.__all__}
        return {k for k in kinds if isinstance(k, type) and issubclass(k, base) and k is not base}

    families = concrete(pj.distributions, pj.Distribution) - {pj.ExponentialFamily}
    assert families <= {type(d) for d in EXAMPLES.values()}
    maps = concrete(pj.bijectors, pj.bijectors.Bijector)
    assert maps <= {type(b) for b, _ in (CASES | TREES).values()}


@pytest.mark.parametrize("name", mostly_slow(EXAMPLES, ["Gamma", "Poisson", "Categorical"]))
def test_distribution(name):
    def draw_and_score(d, key):
        x = d.sample(key, (3,))
        return x, d.log_prob(x)

    check_lowers(with_gradient(draw_and_score), EXAMPLES[name], KEY)


@pytest.mark.parametrize(
    "name", mostly_slow(CASES | TREES, ["LULinear", "RationalQuadraticSpline"])
)
def test_bijector(name):
    b, x = TREES.get(name) or (CASES[name][0], draw(*CASES[name]))

    def there_and_back(b, x):
        if not b.bijective:
            return b.forward(x)
        y, log_det = b.forward_and_log_det(x)
        return y, log_det, b.inverse_and_log_det(y)

    check_lowers(with_gradient(there_and_back), b, x)


@pytest.mark.parametrize("pool", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("window", [3, 12])
def test_pooling(pool, window):
    pooled = functools.partial(getattr(pj.nn, pool), window=window, stride=2, pad=1)
    check_lowers(with_gradient(pooled), np.ones((2, 13, 13, 3), np.float32))


@pytest.mark.parametrize("correlated", [False, True])
def test_propagate(correlated):
    def f(x, w):
        hidden = jax.nn.standardize(jax.nn.gelu(jnp.matmul(x, w, precision="highest")))
        return jax.nn.softmax(hidden), jax.nn.relu(hidden).max()

    x, w = (MuVar(np.ones(s, np.float32), np.ones(s, np.float32)) for s in [(3,), (3, 4)])
    check_lowers(propagate(f, correlated=correlated), x, w)


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("estimator", "method"), [("weights", "sample"), ("local", "sample"), ("weights", "moments")]
)
def test_training_step(estimator, method):
    objective = pj.elbo(pj.likelihoods.categorical, method=method)
    step = functools.partial(pj.train_step, objective=objective, dataset_size=75)
    state = pj.TrainState.create(bayesian(estimator=estimator), OPTIMIZER)
    # The model's own products keep the precision that its layers ask for.
    check_lowers(lambda s, b, key: step(s, b, key=key), state, (X, Y), KEY, exact_products=False)


def test_flow():
    flow = pj.nn.MaskedAutoregressiveFlow(4, num_layers=1, hidden=(4,), rngs=nnx.Rngs(0))
    sample = with_gradient(lambda flow, key: flow.distribution().sample_and_log_prob(key, (3,)))
    check_lowers(sample, flow, KEY, exact_products=False)
