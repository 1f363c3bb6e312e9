"""Tests that need 8 devices, which only a new process can simulate. `test_scale.py` starts it."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import probjax as pj
from tests.compilations import compilations
from tests.jobs.common import OBJECTIVE, X, Y, bayesian, fit, steps_in, values
from tests.jobs.test_resume import forget_after, quick
from tests.mcmc import test_mcmc as mcmc
from tests.posteriors import cases as posteriors

KEY, CLASSES = jax.random.key(0), pj.likelihoods.categorical
VALIDATION = {"validation_data": (X[:11], Y[:11])}


def mesh_of(kind, **axes):
    devices = jax.devices()[: np.prod(list(axes.values()))]
    return jax.make_mesh(tuple(axes.values()), tuple(axes), (kind,) * len(axes), devices=devices)


@functools.cache
def on_one_device():
    return fit(**VALIDATION)


def assert_close(a, b):
    assert_allclose(values(a.model), values(b.model), atol=2e-5)
    for name in a.history:
        assert_allclose(a.history[name], b.history[name], rtol=1e-5)


def shard_shape(model):
    kernel = model.loc["layers/0/kernel"][...]
    return kernel.addressable_shards[0].data.shape, len(kernel.addressable_shards)


def test_auto_axes_split_each_batch_and_match_one_device():
    seen = []

    def objective(model, batch, **options):
        rows = len(batch[0])
        jax.debug.inspect_array_sharding(batch[0], callback=lambda s: seen.append((rows, s)))
        return OBJECTIVE(model, batch, **options)

    result = fit(objective=objective, mesh=mesh_of(AxisType.Auto, data=8))
    assert_close(result, on_one_device())
    assert [s.shard_shape((16, 4)) for rows, s in seen if rows == 16] == [(2, 4)]  # Compiled once.
    assert shard_shape(result.model) == ((4, 8), 1)  # An ordinary model again.


def test_a_second_fit_on_more_rows_compiles_nothing():
    def run(rows, **options):
        data = X[:rows], Y[:rows]
        return fit(data=data, validation_data=data, batch_size=16, **options)

    run(26, mesh=mesh_of(AxisType.Auto, rows=8))
    with compilations() as compiled:
        result = run(27, mesh=mesh_of(AxisType.Auto, rows=8))
    assert compiled == []
    assert_close(result, run(27))


def test_data_on_a_mesh_brings_the_mesh():
    rows = NamedSharding(mesh_of(AxisType.Explicit, data=8), P("data"))
    x = np.arange(16.0)
    for data in (jax.device_put(x, rows), pj.data.Loader(x, 8, device=rows)):
        result = quick(data, batch_size=8)
        assert_close(
            result, quick(x if isinstance(data, jax.Array) else pj.data.Loader(x, 8), batch_size=8)
        )


def test_explicit_axes_and_sharded_parameters_match_one_device():
    mesh = mesh_of(AxisType.Explicit, data=2, model=4)
    with jax.set_mesh(mesh):
        data = jax.device_put((X, Y), P())
        result = fit(data=data, shard_params="model", **VALIDATION)
        p = pj.predict(result.model, data[0], pj.likelihoods.categorical, key=KEY)
    assert_close(result, on_one_device())
    assert shard_shape(result.model) == ((4, 2), 8)
    assert result.model.loc["layers/0/kernel"][...].sharding.mesh == mesh
    expected = pj.predict(on_one_device().model, X, pj.likelihoods.categorical, key=KEY)
    assert_allclose(p.epistemic, expected.epistemic, atol=1e-5)


def test_freezing_and_early_stopping_resume_with_sharded_parameters(tmp_path):
    layers = nnx.Linear(4, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 2, rngs=nnx.Rngs(1))
    options = {"trainable": layers[1], "patience": 2, "epochs": 30}
    options |= {"validation_data": (X[:16], 1 - Y[:16])}
    run = functools.partial(fit, nnx.Sequential(*layers), (X[:32], Y[:32]), **options)
    here = {"mesh": mesh_of(AxisType.Explicit, data=8), "shard_params": "data"}
    here |= {"checkpoint_dir": tmp_path, "checkpoint_every": 2}
    whole, alone = run(**here), run()
    assert len(alone.history["loss"]) == alone.best_epoch + 2
    forget_after(tmp_path, steps_in(tmp_path)[-2])
    for result in (whole, run(**here)):
        assert_close(result, alone)
        assert result.best_epoch == alone.best_epoch
        kernel = result.model.layers[0].kernel.get_value()
        assert kernel.addressable_shards[0].data.shape == (4, 1)
        assert_array_equal(kernel, layers[0].kernel[...])


def test_noise_for_each_row_is_not_repeated_across_shards():
    def run(**options):
        rngs = nnx.Rngs(0)
        head = pj.nn.bayesianize(nnx.Linear(2, 2, rngs=rngs), init_scale=0.5, estimator="local")
        model = pj.nn.StochasticSequential(pj.nn.GaussianLatent(4, 2, rngs=rngs), head)
        same = [(X[:1].repeat(rows, 0), Y[:1].repeat(rows)) for rows in (13, 13)]
        return fit(model, same, optimizer=optax.sgd(0.1), **options)

    assert_close(run(mesh=mesh_of(AxisType.Explicit, data=8)), run())


@pytest.mark.optimized
def test_a_checkpoint_moves_between_meshes(tmp_path):
    def rows_of_kernels(name, shape):
        return P("data") if name.endswith("kernel") else P()

    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 4, "keep_checkpoints": 9}
    here = {"mesh": mesh_of(AxisType.Explicit, data=4), "shard_params": rows_of_kernels}
    whole = fit(**here, **options)
    assert shard_shape(whole.model) == ((1, 8), 4)
    forget_after(tmp_path, 8)
    assert_array_equal(values(fit(**here, **options).model), values(whole.model))
    for elsewhere in ({}, {"mesh": mesh_of(AxisType.Auto, data=8)}):
        forget_after(tmp_path, 8)
        assert_close(fit(**elsewhere, **options), on_one_device())
    assert shard_shape(pj.load(tmp_path, whole.model)) == ((1, 8), 4)
    assert shard_shape(pj.load(tmp_path, bayesian())) == ((4, 8), 1)


@pytest.mark.parametrize(
    ("rows", "method", "is_active"),
    [(16, "sample", False), (19, "sample", True), (2, "sample", False), (19, "moments", True)],
)
def test_predictions_match_one_device(rows, method, is_active):
    model, mesh = on_one_device().model, mesh_of(AxisType.Explicit, a=4, b=2)
    predict = functools.partial(
        pj.predict, model, X[:rows], pj.likelihoods.normal, key=KEY, method=method, num_samples=12
    )
    with jax.set_mesh(mesh) if is_active else contextlib.nullcontext():
        spread = predict(mesh=mesh)
    assert_allclose(values(spread), values(predict()), atol=1e-5)


@pytest.mark.parametrize("rows", [16, 2])
def test_a_prediction_is_split_by_rows_or_else_by_draws(rows):
    seen = []

    def look(x):
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return x

    model = pj.nn.StochasticSequential(bayesian(), look)
    mesh = mesh_of(AxisType.Auto, data=8)
    pj.predict(model, X[:rows], pj.likelihoods.categorical, key=KEY, mesh=mesh)
    assert [tuple(s.spec)[:1] for s in seen] == [("data",)]


def test_a_failure_on_a_mesh_keeps_the_model():
    mesh = mesh_of(AxisType.Explicit, data=8)
    with pytest.raises(pj.NonFiniteLossError, match="data holds NaN") as caught:
        fit(data=(np.where(X > 2, np.nan, X), Y), mesh=mesh)
    assert np.isfinite(values(caught.value.model)).all()
    with pytest.raises(ValueError, match="label out of range"):
        fit(data=(X, Y + 1), mesh=mesh)


def test_a_sharded_model_exports_for_one_device():
    mesh, model = mesh_of(AxisType.Auto, data=8), nnx.Linear(4, 8, rngs=nnx.Rngs(0))
    model.kernel.set_value(jax.device_put(jnp.eye(4, 8), NamedSharding(mesh, P(None, "data"))))
    exported = pj.export_predictor(model, X, pj.likelihoods.normal, method="mean")
    assert exported.nr_devices == 1
    assert_allclose(exported.call(X)["mean"], X)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("model", r"one of the mesh's axes \('data',\)"),
        (lambda name, shape: P("data"), r"splits loc/layers/0/kernel, of shape \(4, 8\), evenly"),
    ],
)
def test_a_bad_rule_for_parameters_is_named(rule, message):
    with pytest.raises(ValueError, match=message):
        fit(mesh=mesh_of(AxisType.Auto, data=8), shard_params=rule)


@pytest.mark.parametrize(
    ("curvature", "is_active"), [("kronecker", True), ("low_rank", False), ("diagonal", False)]
)
def test_a_laplace_posterior_matches_one_device(curvature, is_active):
    model, mesh = posteriors.network(), mesh_of(AxisType.Explicit, a=4, b=2)
    options = {"curvature": curvature, "batch_size": 32, "prior": pj.Normal()}
    laplace = functools.partial(pj.laplace_posterior, model, (X, Y % 2), CLASSES, **options)
    with jax.set_mesh(mesh) if is_active else contextlib.nullcontext():
        spread = laplace() if is_active else laplace(mesh=mesh)
        p = pj.predict(spread, X[:5], CLASSES, key=KEY, method="moments")
    single = laplace()
    assert_allclose(spread.log_evidence, single.log_evidence, rtol=1e-5)
    expected = pj.predict(single, X[:5], CLASSES, key=KEY, method="moments")
    assert_allclose(values(p), values(expected), atol=1e-4)


@pytest.mark.parametrize("name", posteriors.CASES)
def test_every_kind_of_posterior_predicts_on_a_mesh(name):
    model, mesh = posteriors.CASES[name].model, mesh_of(AxisType.Explicit, data=4)
    for method, rows in (("sample", 7), ("sample", 1), ("moments", 7)):  # One row splits the draws.
        run = functools.partial(pj.predict, model, X[:rows], pj.Normal, key=KEY, method=method)
        assert_allclose(values(run(mesh=mesh)), values(run()), atol=1e-5)


def test_markov_chains_are_spread_over_an_active_mesh():
    with jax.set_mesh(mesh_of(AxisType.Explicit, a=2, b=2)):
        model = mcmc.sample(num_chains=3, num_steps=6000)
    mcmc.assert_conjugate(model, mcmc.X[:40], mcmc.Y[:40])
