import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probjax as pj
from tests.nn.models import normal

KEY = jax.random.key(0)
X, Y = normal(2, 5)
CONTEXT = pj.Context(dataset_size=100, step=3)


def run(model, batch=(X, Y), **options):
    return pj.elbo(pj.Normal, **options)(model, batch, key=KEY, context=CONTEXT)


@pytest.mark.parametrize("kl_weight", [0.3, lambda step: step / 10])
def test_adds_up_the_terms_per_example(kl_weight):
    def model(x, *, key):
        return x, {"a/kl": x**2, "weight_kl": 50.0, "weight_l2": 10.0, "sparkle": 2.0}

    loss, metrics = run(model, kl_weight=kl_weight)
    nll = -stats.norm.logpdf(Y, X)
    assert_allclose(loss, nll + 0.3 * (X**2 + 0.5) + 0.1 + 2, rtol=1e-5)
    assert_allclose([metrics["nll"], metrics["weight_kl"]], [nll.mean(), 0.5], rtol=1e-5)


def test_a_row_sums_over_its_tokens():
    x = normal(5, 7)
    loss, _ = run(lambda x, *, key: (x, {"kl": jnp.ones((5, 7))}), (x, x))
    assert_allclose(loss, 7 * (np.log(2 * np.pi) / 2 + 1), rtol=1e-5)


@pytest.mark.parametrize("batch", [(X[:, None], Y), (X, Y[:, None]), (X[:, None], Y[:, None])])
def test_a_trailing_axis_never_broadcasts(batch):
    assert_allclose(run(lambda x: x, batch)[0], -stats.norm.logpdf(Y, X), rtol=1e-5)


def test_targets_never_broadcast_across_outputs():
    with pytest.raises(ValueError, match=r"shape \(5, 5\) of the predicted Normal, got \(5,\)"):
        run(lambda x: jnp.outer(x, x))


def test_several_inputs_are_spread():
    assert_allclose(
        run(lambda a, b: a - b, ((X + 1, X * 0 + 1), Y))[0], run(lambda x: x)[0], rtol=1e-5
    )


def test_more_samples_approach_the_expectation():
    model = pj.nn.bayesianize(jnp.add, params=0.0, init_scale=0.5)
    loss, _ = run(model, kl_weight=0, num_samples=20_000)
    assert_allclose(loss, -stats.norm.logpdf(Y, X) + 0.125, atol=0.03)  # 5 standard errors.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kl_weight": -1}, "kl_weight must be non-negative"),
        ({"num_samples": 0}, "num_samples"),
        ({"method": "x"}, "method must be"),
    ],
)
def test_bad_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        pj.elbo(pj.Normal, **options)
