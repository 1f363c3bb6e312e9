"""What a large frozen network costs in `laplace_posterior` and `predict`."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import probjax as pj
from probjax.inference import _accumulate
from probjax.nn._bayesian import linear_moments
from probjax.prediction import _outputs, _progress
from tests.nn.models import normal

WIDTH = 301
X, Y = normal(24, 3), normal(24, 2)


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = nnx.Linear(3, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 4, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.second(nnx.tanh(self.first(x))))


def last_layer(**options):
    return pj.laplace_posterior(Network(), (X, Y), pj.Normal, select="head", **options)


def test_exact_moments_run_the_backbone_once(monkeypatch):
    monkeypatch.setattr(linear_moments, "_MAX_ROWS", 8)
    f = jax.jit(lambda model, x: pj.predict(model, x, pj.Normal))
    program = f.lower(last_layer(), X).compile().as_text()
    assert len(re.findall(r" tanh\(", program)) == 1
    assert f"[24,{WIDTH}]" not in program


class Counted(nnx.Sequential):
    """A `Network` that adds to `batches` the number of rows in each of its passes."""

    def __init__(self, batches):
        def count(x):
            batches.append(x.size // 3)
            return x

        super().__init__(
            lambda x: jax.pure_callback(count, jax.typeof(x), x, vmap_method="expand_dims"),
            Network(),
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("curvature", "likelihood"),
    [("kronecker", pj.likelihoods.categorical), ("low_rank", pj.Normal)],
)
def test_trial_priors_share_a_pass_over_the_validation_data(curvature, likelihood):
    network, batches = Network(), []
    features = jax.jit(lambda x: network.second(nnx.tanh(network.first(x))))(X)
    outputs = np.asarray(network.head(features)) + 1.5 * np.asarray(Y)
    y = outputs if likelihood is pj.Normal else outputs.argmax(1)

    def prior_scale(model, x, **options):
        options |= {"curvature": curvature, "validation_data": (x[8:], y[8:])}
        posterior = pj.laplace_posterior(model, (x[:8], y[:8]), likelihood, **options)
        return next(iter(posterior.prior().values())).scale

    found = prior_scale(Counted(batches), X, select="head")
    assert_allclose(found, prior_scale(network.head, features), rtol=1e-3)
    assert 1 <= batches.count(16) <= 2


@pytest.mark.slow
def test_large_kronecker_factors_do_not_stop_trial_priors_from_sharing_a_pass():
    options = {"select": "first/bias", "curvature": "kronecker", "validation_data": (X[8:], Y[8:])}
    model = Counted(batches := [])
    model.layers[1].first.unused = nnx.Param(np.zeros(9 * WIDTH, np.float32))  # A larger backbone.
    pj.laplace_posterior(model, (X[:8], Y[:8]), pj.Normal, **options)  # A factor of WIDTH².
    assert 1 <= batches.count(16) <= 2


def test_large_activations_make_smaller_chunks_and_long_passes_show(monkeypatch, capsys):
    monkeypatch.setattr(_accumulate, "_MAX_ACTIVATIONS", 8 * WIDTH)
    monkeypatch.setattr(_progress, "SECONDS_PER_LINE", 0)
    monkeypatch.setattr(_progress, "is_watched", lambda: False)
    last_layer(progress=False)
    last_layer()
    assert re.findall(r"laplace_posterior: .* (\d+)/24", capsys.readouterr().err) == ["8", "16"]


@pytest.mark.parametrize(("mixes_rows", "batches"), [(False, 3), (True, 1)])
def test_large_activations_make_smaller_batches_of_independent_rows(
    mixes_rows, batches, monkeypatch
):
    monkeypatch.setattr(_outputs, "_MAX_ELEMENTS", 8 * WIDTH)
    model = nnx.Sequential(lambda x: x - x.mean(0) if mixes_rows else x, Network())
    sampler = _outputs.OutputSampler(model, None, "auto", None, True, "predict", pj.Normal)
    means = [p.distribution.mean() for p in sampler.by_batch(X, 1024)]
    assert len(means) == batches
    assert_allclose(np.concatenate(means), jax.jit(lambda x: model(x))(X), atol=1e-5)


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_long_prediction_shows_its_progress(is_watched, monkeypatch, capsys):
    def shown(**options):
        pj.predict(Network(), X, pj.Normal, batch_size=8, **options)
        return capsys.readouterr().err

    monkeypatch.setattr(_progress, "is_watched", lambda: is_watched)
    monkeypatch.setattr(_progress, "_SECONDS_PER_BAR", 0 if is_watched else np.inf)
    monkeypatch.setattr(_progress, "SECONDS_PER_LINE", np.inf if is_watched else 0)
    *lines, last = shown().split("\r" if is_watched else "\n")
    assert re.findall(r"predict: .*? (\d+)/24", "".join(lines)) == ["8", "16"]
    assert (lines[-1].isspace(), last) == (is_watched, "")
    assert shown(progress=False) == ""
    monkeypatch.setattr(_progress, "is_watched", lambda: not is_watched)
    assert shown() == ""
