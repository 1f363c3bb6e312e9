"""Laplace posteriors and temperatures from weighted rows, against those from their copies."""

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import probjax as pj

RNG = np.random.default_rng(0)
COPIES = np.array([0, 0, 0, 0, 2, 1, 3, 0, 1, 2, 4, 1, 0, 1])
X, LABELS = RNG.normal(size=(14, 3)).astype(np.float32), RNG.integers(3, size=14)
VALUES = X[:, :2] + RNG.normal(size=(14, 2)) * [0.3, 1.0]


def network(outputs, *last):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 2, rngs=rngs), nnx.tanh, nnx.Linear(2, outputs, rngs=rngs)
    return nnx.Sequential(*layers, *last)


def spoiled(x, y, junk):
    x, y = x.copy(), y.copy()
    x[COPIES == 0], y[COPIES == 0] = np.nan, junk
    return x, y, COPIES


def repeated(*arrays):
    return tuple(a.repeat(COPIES, 0) for a in arrays)


def summary(model):
    prior = {name: d.stddev() for name, d in model.prior().items()}
    scales = {name: d.stddev() for name, d in model.posterior().items()}
    noise = [
        m.log_scale[...]
        for _, m in nnx.iter_modules(model.mean_model())
        if isinstance(m, pj.nn.LearnedNoise)
    ]
    return model.log_evidence, prior, scales, noise


def assert_same(a, b):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=3e-3), summary(a), summary(b))


def test_rows_count_as_their_copies():
    """The first batch has no weight at all."""
    both = pj.data.Loader(spoiled(X, LABELS, -100), 4), repeated(X, LABELS)
    options = {"likelihood": pj.likelihoods.categorical, "curvature": "kronecker"}
    assert_same(*(pj.laplace_posterior(network(3), data, **options) for data in both))


@pytest.mark.slow
def test_the_noise_and_the_prior_are_tuned_as_for_the_copies():
    model, likelihood = network(2, pj.nn.LearnedNoise(2)), pj.likelihoods.normal
    both = spoiled(X, VALUES, np.inf), repeated(X, VALUES)
    assert_same(*(pj.laplace_posterior(model, d, likelihood, validation_data=d) for d in both))


@pytest.mark.parametrize(
    ("curvature", "last", "likelihood"),
    [
        ("full", [pj.nn.LearnedNoise()], pj.likelihoods.normal),
        pytest.param("diagonal", [], pj.Normal, marks=pytest.mark.slow),
    ],
)
def test_tokens_count_as_their_copies(curvature, last, likelihood):
    model, options = network(1, *last), {"likelihood": likelihood, "curvature": curvature}
    x, y, weights = X, *spoiled(X, VALUES[:, 0], np.nan)[1:]
    sequences = x.reshape(7, 2, 3), y.reshape(7, 2), weights.reshape(7, 2)
    both = sequences, repeated(X, VALUES[:, 0])
    assert_same(*(pj.laplace_posterior(model, d, **options) for d in both))


def test_drawn_targets_have_the_information_of_their_weights():
    """That of a Laplace distribution's location is 1, in every draw."""
    weights = np.c_[COPIES, 0 * COPIES + 0.5]
    options = {"params": np.zeros(2), "prior": pj.Normal(), "curvature": "full"}
    model = pj.laplace_posterior(jax.numpy.add, (X[:, :2], VALUES, weights), pj.Laplace, **options)
    assert_allclose(model.posterior()["params"].variance(), 1 / (1 + weights.sum(0)), rtol=0.02)


def test_errors_name_the_row_in_the_data():
    x, y, weights = spoiled(X, LABELS, -100)
    y[9], model = 5, network(3)
    with pytest.raises(ValueError, match="row 9 of data: label out of range"):
        pj.laplace_posterior(
            model, (x, y, weights), pj.likelihoods.categorical, curvature="kronecker"
        )
    batches = iter([(X, LABELS, COPIES), (X, LABELS, 3.0 - COPIES)])
    with pytest.raises(ValueError, match=r"not negative, got -1.0 in row 10 of batch 1 of data"):
        pj.laplace_posterior(model, batches, pj.likelihoods.categorical, curvature="kronecker")


def test_the_temperature_is_that_of_the_copies():
    model = network(3)
    labels = (np.asarray(model(X)).argmax(-1) + (np.arange(14) == 4)) % 3
    batches = list(pj.data.Loader(spoiled(X, labels, -100), 7))
    both = batches, repeated(X, labels)
    assert_allclose(
        *(pj.training.fit_temperature(model, d, pj.likelihoods.categorical) for d in both),
        rtol=1e-4,
    )
