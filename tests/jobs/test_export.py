import json

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import probjax as pj
from tests.jobs.common import X, bayesian, finish, start

KEY = jax.random.key(0)


@pytest.mark.slow
@pytest.mark.every_jax
def test_a_predictor_runs_at_any_batch_size_in_a_process_without_probjax(tmp_path):
    model, likelihood = bayesian(), pj.likelihoods.categorical
    exported = pj.export_predictor(model, X, likelihood, key=KEY, platforms=["cpu", "cuda", "tpu"])
    (tmp_path / "predictor").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", X)
    code = f"""
import json, sys
sys.modules["probjax"] = sys.modules["flax"] = None  # Importing either now fails.
import jax, numpy as np
predictor = jax.export.deserialize(open("{tmp_path}/predictor", "rb").read())
x = np.load("{tmp_path}/x.npy")
print(json.dumps([jax.tree.map(lambda a: a.tolist(), predictor.call(x[:n])) for n in (1, 7)]))
"""
    p = pj.predict(model, X[:7], likelihood, key=KEY)
    expected = {"probs": p.distribution.probs, "aleatoric": p.aleatoric, "epistemic": p.epistemic}
    for rows, found in zip((1, 7), json.loads(finish(start("-c", code))[0][0]), strict=True):
        assert found.keys() == expected.keys()
        for name in found:
            assert_allclose(found[name], expected[name][:rows], atol=1e-6)


@pytest.mark.parametrize("method", ["sample", "moments", "mean"])
def test_each_method_exports_a_regression_with_several_inputs(method):
    def network(w, x):
        return jax.nn.relu(x["a"] @ w[0]) @ w[1] + x["b"][:, None]

    model = pj.nn.bayesianize(network, params=[X[:4], X[4:8, :2]], init_scale=0.2)
    x, options = {"a": X[:5], "b": np.arange(5.0)}, {"key": KEY, "method": method}
    found = pj.export_predictor(model, x, pj.likelihoods.normal, **options).call(x)
    p = pj.predict(model, x, pj.likelihoods.normal, **options)
    assert_allclose(found["mean"], p.distribution.mean(), rtol=1e-4)
    assert_allclose(found["variance"], p.aleatoric + p.epistemic, rtol=1e-4)
    assert_allclose(found["epistemic"], p.epistemic, rtol=1e-4)


def test_layers_with_noise_for_each_row_export():
    latent = pj.nn.GaussianLatent(4, 3, rngs=nnx.Rngs(0))
    model = pj.nn.StochasticSequential(
        latent, pj.nn.bayesianize(nnx.Linear(3, 2, rngs=nnx.Rngs(1)))
    )
    found = pj.export_predictor(model, X, pj.likelihoods.bernoulli, key=KEY).call(X[:5])
    p = pj.predict(model, X[:5], pj.likelihoods.bernoulli, key=KEY)
    assert_allclose(found["probs"], p.distribution.probs, atol=1e-6)


def test_a_model_that_counts_its_rows_exports_unless_it_mixes_them():
    model = pj.nn.StochasticSequential(lambda x: x.reshape(len(x), -1), bayesian())
    found = pj.export_predictor(model, X, pj.likelihoods.categorical, key=KEY).call(X[:5])
    p = pj.predict(model, X[:5], pj.likelihoods.categorical, key=KEY)
    assert_allclose(found["probs"], p.distribution.probs, atol=1e-6)
    mixing = pj.nn.StochasticSequential(lambda x: x - x.sum(0) / len(x), bayesian())
    with pytest.raises(TypeError, match="needs a fixed number of rows, and mixes them"):
        pj.export_predictor(mixing, X[:1], pj.likelihoods.categorical, key=KEY)
