"""MCMC draws of a few weights, as a sample set and as an ensemble, share one copy of the rest."""

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import probjax as pj
from probjax.posteriors import MeanField, PointMass, SampleSet, WeightPosterior
from tests.jobs.common import bayesian, fit, values
from tests.posteriors.cases import CASES, DRAWS, X, flat, named, network

KEY, CASE = jax.random.key(0), CASES["SampleSet"]


def ensemble_of(draws, nested=False, seed=0):
    model = pj.nn.bayesianize(network(seed), select="layers/2")
    model = pj.nn.StochasticSequential(model) if nested else model
    f = pj.log_posterior(model, (X, X[:, :2]), pj.Normal)
    return f.ensemble({"layers/0/" * nested + name: x for name, x in named(draws).items()})


def test_a_sample_set_holds_the_other_weights_once():
    rest, priors = 4 * 3 + 3, 2 * 2
    assert values(CASE.model).size == DRAWS.size + rest + priors


@pytest.mark.parametrize("nested", [False, True])
def test_an_ensemble_of_draws_holds_the_other_weights_once(nested):
    ensemble = ensemble_of(DRAWS, nested)
    assert values(ensemble).size - values(ensemble_of(DRAWS[:1], nested)).size == DRAWS[1:].size
    assert len(ensemble) == len(list(ensemble)) == 5
    for method in ("sample", "moments", "mean"):
        p = pj.predict(ensemble, X, pj.Normal, key=KEY, method=method)
        assert_allclose((p.distribution.mean(), p.epistemic), CASE.output_moments(), atol=1e-5)


def test_a_member_is_a_whole_model():
    ensemble = ensemble_of(DRAWS)
    outputs = ensemble.map(lambda member: member(X))
    assert_allclose(outputs[3], ensemble[3](X), atol=1e-6)
    assert_allclose(ensemble[-2].layers[2].bias[...], DRAWS[3, :2], rtol=1e-6)
    assert any(np.allclose(ensemble(X, key=KEY)[0], y, atol=1e-6) for y in outputs)


def test_draws_that_are_trained_on_train_apart():
    ensemble, data, objective = ensemble_of(DRAWS), (X, X[:, :2]), pj.elbo(pj.Normal)
    shared, apart = (fit(e, data, objective).model for e in (ensemble, pj.nn.Ensemble([*ensemble])))
    assert_array_equal(values(shared), values(apart))


def test_a_call_in_training_mode_updates_one_member_of_shared_statistics():
    f = pj.log_posterior(bayesian(select="layers/4"), (X, X[:, :2]), pj.Normal)
    ensemble = f.ensemble({name: np.stack([w] * 3) for name, w in f.position.items()})
    ensemble.train()
    ensemble(X, key=KEY)
    assert sum(member.layers[1].mean[...].any() for member in ensemble) == 1


def test_a_save_keeps_the_sharing_whatever_like_has(tmp_path):
    shared = ensemble_of(DRAWS)
    apart = pj.nn.Ensemble([*shared])
    for saved, like in ((shared, apart), (apart, shared)):
        pj.save(tmp_path, saved)
        assert_array_equal(values(pj.load(tmp_path, like)), values(saved))
    with pytest.raises(ValueError, match=r"float32\[5, 3\] there and float32\[4, 3\] here"):
        pj.load(tmp_path, ensemble_of(DRAWS[:4]))


def test_an_array_with_one_row_is_in_every_draw():
    samples = SampleSet({"own": np.float32([1, 2, 3]), "shared": np.float32([10])})
    assert_array_equal(samples.map(lambda w, c: flat(w).sum() * c, np.arange(3)), [0, 12, 26])
    assert samples.at(2) == {"own": 3, "shared": 10}


def test_evaluating_at_other_weights_leaves_the_variables_alone():
    class Reads(nnx.Module):
        def __init__(self):
            self.block = pj.nn.bayesianize(jax.numpy.multiply, params=2.0)

        def __call__(self, x, *, key):
            return self.block(x, key=key)[0] + self.block.loc["params"][...]

    f = pj.log_posterior(Reads(), (np.ones(1), np.full(1, 7.0)), pj.Normal)
    assert_allclose(jax.grad(f)({"block/params": 5.0})["block/params"], -5)  # The prior's alone.


def test_gradients_reach_the_weights_of_a_point_mass():
    def total(weights):
        return CASE.model.with_posterior(PointMass(weights))(X, key=KEY)[0].sum()

    assert_allclose(jax.grad(total)(named(DRAWS[0]))["layers/2/bias"], len(X))


def test_a_mean_field_is_kept_in_float32():
    narrow = {"w": jax.numpy.ones(2, jax.numpy.bfloat16)}
    assert {x.dtype for x in jax.tree.leaves(MeanField(narrow, narrow))} == {np.dtype("float32")}


def test_a_user_s_module_may_use_the_same_names():
    class Own(nnx.Linear):
        weight_posterior = property(lambda self: self.kernel)

        def _members(self):
            return []

    model = Own(4, 2, rngs=nnx.Rngs(0))
    p = pj.predict(model, X, pj.Normal, method="moments")
    assert_allclose(p.distribution.mean(), model(X), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SampleSet(DRAWS), TypeError, "draws must be a dictionary of arrays"),
        (lambda: PointMass({}), TypeError, "loc must be a dictionary of arrays"),
        (lambda: SampleSet({"a": DRAWS, "b": DRAWS[:2]}), ValueError, r"'b': \(2, 8\)"),
        (lambda: SampleSet({"a": DRAWS[:0]}), ValueError, "a row for each draw"),
        (lambda: SampleSet({"a": 1.0}), ValueError, "a row for each draw"),
        (lambda: SampleSet({"a": {"b": DRAWS}}), TypeError, r"draws\['a'\] must be"),
        (lambda: CASE.posterior.at(5), IndexError, "has 5 draws, got index 5"),
        (lambda: CASES["MeanField"].posterior.kl(pj.Normal()), TypeError, "prior must be a dict"),
        (lambda: WeightPosterior().mean(), NotImplementedError, "must define mean"),
        (lambda: MeanField({"a": DRAWS}, {"a": 0.0}), ValueError, "log_scale must have loc's"),
        (lambda: CASE.model.with_posterior(named(DRAWS)), TypeError, "got a dict"),
        (lambda: CASE.model.with_posterior(PointMass(named(DRAWS))), ValueError, "must be shaped"),
        (lambda: CASE.model.moments(X), ValueError, "must be Gaussian, got a SampleSet"),
        (
            lambda: pj.predict(pj.nn.StochasticSequential(CASE.model), X, pj.Normal, method="mean"),
            ValueError,
            "a sample set or an Ensemble must be the outermost",
        ),
    ],
)
def test_bad_input_raises(make, error, message):
    with pytest.raises(error, match=message):
        make()
