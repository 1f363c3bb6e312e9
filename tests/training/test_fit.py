import collections
import itertools
import re
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import probjax as pj
from tests.nn.models import mlp, normal, normalised

KEY = jax.random.key(0)
X = normal(50, 3)
Y = (X[:, 0] > 0).astype(np.int32)
CLASSIFY = pj.elbo(pj.likelihoods.categorical)


def fit(model=None, objective=CLASSIFY, data=(X, Y), **options):
    model = pj.nn.bayesianize(mlp(nnx.Rngs(0))) if model is None else model
    options = {"key": KEY, "epochs": 2, "batch_size": 16, "progress": False} | options
    return pj.fit(model, objective, data, **options)


class Vector(nnx.Module):
    def __init__(self, size=()):
        self.w = nnx.Param(jnp.zeros(size))


def count_visits(model, rows, *, key, context):
    return -model.w[...][rows], {"row": rows, "size": context.dataset_size}


class Batches:
    """Can be iterated again, and has no length."""

    def __init__(self, batches, interrupt_at=None):
        self.batches, self.left = batches, interrupt_at

    def __iter__(self):
        for batch in self.batches:
            if self.left == 0:
                raise KeyboardInterrupt
            self.left = self.left and self.left - 1
            yield batch


@pytest.mark.parametrize(
    ("batch_size", "estimator"),
    [
        (40, "weights"),
        pytest.param(13, "weights", marks=pytest.mark.slow),
        pytest.param(1, "weights", marks=pytest.mark.slow),
        pytest.param(16, "local", marks=pytest.mark.slow),
    ],
)
def test_recovers_the_posterior_of_bayesian_linear_regression(batch_size, estimator):
    # With orthogonal columns the exact posterior is itself a product of independent normals.
    rng = np.random.default_rng(0)
    x = np.linalg.qr(rng.normal(size=(40, 3)))[0] * [1.0, 2.0, 6.0]
    y = x @ [1.0, -1.0, 0.5] + 0.5 * rng.normal(size=40)
    precision = x.T @ x / 0.5**2 + np.eye(3) / 0.7**2
    mean, stddev = np.linalg.solve(precision, x.T @ y / 0.5**2), np.diag(precision) ** -0.5

    plain = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
    model = pj.nn.bayesianize(plain, prior=pj.Normal(0, 0.7), init_scale=0.1, estimator=estimator)
    epochs = 1500
    schedule = optax.exponential_decay(0.03, epochs * -(-40 // batch_size), 0.003)
    objective = pj.elbo(lambda out: pj.Normal(out, 0.5), num_samples=32)
    options = {"epochs": epochs, "batch_size": batch_size, "optimizer": optax.adam(schedule)}
    q = fit(model, objective, (x, y), **options).model.posterior()["kernel"]
    assert_allclose((q.loc[:, 0] - mean) / stddev, 0, atol=0.05)
    assert_allclose(q.scale[:, 0], stddev, rtol=0.03)


ROWS = np.arange(1030)
CHUNKS = [ROWS[i : i + 4] for i in range(0, 1030, 4)]


@pytest.mark.parametrize(
    ("data", "size"),
    [
        (ROWS, None),
        (jnp.asarray(ROWS), None),
        (CHUNKS, 1030),
        (Batches(CHUNKS), 1030),
        (pj.data.Loader(ROWS, 4, key=KEY, num_workers=1, device=jax.devices()[0]), None),
    ],
    ids=["numpy", "jax", "list", "iterable", "loader"],
)
def test_every_row_counts_equally_and_later_epochs_trace_nothing(data, size):
    shapes = []

    def objective(model, rows, **kwargs):
        shapes.append(rows.shape)
        return count_visits(model, rows, **kwargs)

    options = {"optimizer": optax.sgd(4.0), "epochs": 3, "batch_size": 4, "dataset_size": size}
    traces = []
    result = fit(
        Vector(1030), objective, data, callback=lambda _: traces.append(len(shapes)), **options
    )
    assert_array_equal(result.model.w[...], 3)
    assert set(shapes) == {(4,), (2,)}
    assert traces[0] == traces[-1]
    assert_allclose(result.history["row"], [ROWS.mean()] * 3, rtol=1e-5)
    assert_allclose(result.history["size"], [1030] * 3, rtol=1e-5)


def test_is_a_loop_over_the_public_step():
    def objective(model, batch, *, key, context):
        return CLASSIFY(model, batch, key=jax.random.fold_in(KEY, context.step), context=context)

    model, optimizer = pj.nn.bayesianize(normalised(nnx.Rngs(0))), optax.adam(0.01)
    batches = [(X[:25], Y[:25]), (X[25:], Y[25:])]
    state, step = (
        pj.TrainState.create(model, optimizer),
        jax.jit(pj.train_step, static_argnames="objective"),
    )
    for batch in batches * 2:
        state, _ = step(state, batch, objective=objective, key=KEY, dataset_size=50)
    fitted = fit(model, objective, batches, optimizer=optimizer).model
    assert_allclose(
        *(np.concatenate(jax.tree.leaves(m), None) for m in (fitted, state.model)), atol=1e-5
    )


def test_the_key_decides_the_result_and_the_arguments_are_unchanged():
    model = pj.nn.bayesianize(mlp(nnx.Rngs(0)))
    before = jax.tree.map(np.array, jax.tree.leaves(model))
    a, b, c = (
        fit(model, key=jax.random.key(seed)).model.loc["layers/0/kernel"][...] for seed in (0, 0, 1)
    )
    assert_array_equal(a, b)
    assert not np.array_equal(a, c)
    assert all(map(np.array_equal, jax.tree.leaves(model), before))
    assert model.deterministic is None


@pytest.mark.parametrize("wrap", [pj.nn.bayesianize, pj.nn.StochasticSequential, lambda m: m])
def test_carries_batch_statistics_and_returns_an_evaluation_model(wrap):
    model = wrap(normalised(nnx.Rngs(0)))
    model.eval()
    result = fit(model, epochs=5, batch_size=64)
    mean = jax.tree.leaves(nnx.state(result.model, nnx.BatchStat))[0]
    assert_allclose(mean, (1 - 0.9**5) * X.mean(0), rtol=1e-4)
    assert all(getattr(m, "deterministic", True) for _, m in nnx.iter_modules(result.model))


def test_a_short_last_batch_moves_the_statistics_by_its_share():
    result = fit(normalised(nnx.Rngs(0)), data=[(X[:40], Y[:40]), (X[40:41], Y[40:41])], epochs=1)
    expected = (0.9 + 0.1 * X[:40].var(0)) * (1 - 0.1 / 40)
    assert_allclose(result.model.layers[0].var[...], expected, rtol=1e-5)


def test_takes_named_tuples_lists_and_accumulating_optimisers():
    Inputs = collections.namedtuple("Inputs", "a b")
    model = pj.nn.bayesianize(lambda w, x: (x.a - x.b) @ w, params=normal(3, 2))
    optimizer = optax.MultiSteps(optax.sgd(0.1), 2)
    result = fit(
        model, data=[Inputs(X, 0 * X), Y], optimizer=optimizer, dataset_size=50, batch_size=25
    )
    assert result.history["nll"][1] < result.history["nll"][0]


def test_a_log_gets_plain_lines_and_a_callback_the_metrics(capsys):
    seen = []
    history = fit(progress=True, validation_data=(X, Y), callback=seen.append).history
    log = capsys.readouterr().err
    assert re.fullmatch(r"epoch 1/2  step 4 .* left\nepoch 2/2  step 8 .*val_loss [^\r]*\n", log)
    assert seen[1] == {"epoch": 2, "step": 8} | {name: x[1] for name, x in history.items()}


def test_steps_per_epoch_cuts_one_pass_into_epochs():
    batches = (np.array([row]) for row in itertools.count())
    options = {"optimizer": optax.sgd(1.0), "dataset_size": 8, "steps_per_epoch": 3}
    result = fit(Vector(8), count_visits, batches, **options)
    assert result.history["row"] == [1, 4]
    assert_array_equal(result.model.w[...], [1] * 6 + [0] * 2)
    with pytest.raises(ValueError, match="must last for all epochs, but it ended after 5 batches"):
        fit(Vector(8), count_visits, iter(np.arange(5)[:, None]), **options)


def test_bfloat16_layers_keep_a_float32_posterior_and_loss():
    rngs, half = nnx.Rngs(0), {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    layers = nnx.Linear(3, 8, rngs=rngs, **half), nnx.relu, nnx.Linear(8, 2, rngs=rngs, **half)
    model = pj.nn.bayesianize(nnx.Sequential(*layers))
    objective = pj.elbo(pj.likelihoods.categorical, kl_weight=0.01)
    result = fit(model, objective, optimizer=optax.adam(0.05), epochs=15, batch_size=25)
    output, losses = jax.eval_shape(lambda: result.model(X, key=KEY))
    loss = jax.eval_shape(
        lambda: objective(result.model, (X, Y), key=KEY, context=pj.Context(dataset_size=50))[0]
    )
    assert output.dtype == jnp.bfloat16
    wide = [losses, loss, result.model.posterior()]
    assert {x.dtype for x in jax.tree.leaves(wide)} == {np.dtype("float32")}
    assert result.history["accuracy"][-1] > 0.9


@pytest.mark.every_jax
def test_learns_and_reports(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    options = {"optimizer": optax.adam(0.05), "validation_data": (X[:21], Y[:21]), "progress": True}
    result = fit(
        objective=pj.elbo(pj.likelihoods.categorical, kl_weight=0.01), epochs=20, **options
    )
    history = {name: np.array(values) for name, values in result.history.items()}
    assert history["accuracy"][-1] > 0.9 < history["val_accuracy"][-1]
    assert_allclose(history["loss"], history["nll"] + 0.01 * history["weight_kl"], rtol=1e-4)
    assert history["val_weight_kl"][-1] == pytest.approx(
        result.model(X, key=KEY)[1]["weight_kl"] / 50
    )
    assert re.search(r"epoch 20/20.*80/80 \[.*<00:00.*loss=", capsys.readouterr().err)


def test_reads_a_memory_map_a_block_at_a_time(tmp_path):
    data = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(200_000, 256))
    tracemalloc.start()  # Sees NumPy's allocations.
    try:
        fit(Vector(), lambda m, x, **_: (m.w[...] * x.sum(1), {}), data, epochs=1, batch_size=100)
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": (X, Y[1:])}, ValueError, r"data\[0\] has 50 rows, data\[1\] has 49"),
        ({"data": (X[:0], Y[:0])}, ValueError, "data must not be empty"),
        ({"data": Batches([]), "dataset_size": 5}, ValueError, "data must not be empty"),
        ({"data": Batches([(X, Y)])}, ValueError, "needs dataset_size"),
        ({"data": iter([(X, Y)]), "dataset_size": 50}, TypeError, "once for each epoch"),
        ({"data": (X, Y.astype(str))}, TypeError, r"data\[1\] must hold numbers"),
        ({"data": X}, TypeError, r"pair \(x, y\)"),
        ({"data": (X, Y + 1)}, ValueError, r"label out of range.*in \[0, 1\], got 2"),
        ({"data": (X, Y - 1)}, ValueError, "label out of range.*got -1"),
        ({"data": (X, np.eye(2)[Y])}, ValueError, r"shape \(16,\).*got \(16, 2\)"),
        ({"validation_data": (X, Y + 1)}, ValueError, "(?s)label out of range.*validation_data"),
        ({"validation_data": (X, Y[1:])}, ValueError, "validation_data must have the same"),
        ({"steps_per_epoch": 2}, ValueError, "steps_per_epoch is for an iterable"),
        ({"checkpoint_every": 2}, ValueError, "checkpoint_every needs a checkpoint_dir"),
        ({"mesh": jax.devices()}, TypeError, "mesh must be a jax.sharding.Mesh"),
        ({"shard_params": "model"}, ValueError, "shard_params needs a mesh"),
        ({"callback": []}, TypeError, "callback must be a function"),
        ({"key": None}, TypeError, "key must be a PRNG key"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, got 0"),
        ({"epochs": 1.5}, TypeError, "epochs must be an integer"),
        ({"optimizer": optax.adam}, TypeError, "optimizer must be an Optax"),
        ({"model": jnp.sin}, ValueError, "a function needs its parameters"),
        ({"model": nnx.Dropout(0.5)}, ValueError, "nnx.Param to train"),
        ({"objective": lambda *a, **k: jnp.ones(())}, TypeError, "loss, dictionary of metrics"),
        ({"objective": lambda m, b, **k: (b[1] - b[1][:, None], {})}, ValueError, r"\(16, 16\)"),
    ],
)
def test_bad_input_raises(options, error, message):
    with pytest.raises(error, match=message):
        fit(**options)


def test_warns_when_dataset_size_counts_batches():
    with pytest.warns(UserWarning, match="50 rows, but dataset_size is 1"):
        fit(data=Batches([(X, Y)]), dataset_size=1, epochs=1)


@pytest.mark.parametrize(
    ("fault", "step", "last_good", "terms"),
    [
        (lambda w, step: jnp.where(step == 37, jnp.nan, 0), 37, 37, ("penalty",)),
        (lambda w, step: jnp.where(step == 0, jnp.inf, 0), 0, 0, ("penalty",)),
        (lambda w, step: jnp.where(w > 24.5, jnp.inf, 0), 25, 24, ("penalty",)),
        (lambda w, step: 0 * jnp.sqrt(jnp.abs(w - 12)), 12, 12, ("w",)),
    ],
    ids=["bad batch", "first step", "diverged model", "bad gradient"],
)
def test_a_non_finite_loss_stops_with_the_last_good_model(fault, step, last_good, terms):
    def objective(model, batch, *, key, context):
        penalty = fault(model.w[...], context.step)
        return penalty - model.w[...], {"fine": 1.0, "penalty": penalty}

    with pytest.raises(pj.NonFiniteLossError, match=f"step {step}:.*{terms[0]}") as caught:
        fit(Vector(), objective, np.ones(20), optimizer=optax.sgd(1.0), epochs=3, batch_size=1)
    error = caught.value
    assert (error.step, error.terms, error.model.w[...]) == (step, terms, last_good)
    assert len(error.history.get("loss", [])) == step // 20


def test_blames_nan_in_the_data():
    with pytest.raises(pj.NonFiniteLossError, match=r"nll is nan.*data holds NaN"):
        fit(data=(np.where(X > 2, np.nan, X), Y))


def test_ctrl_c_keeps_the_model():
    data = Batches([np.arange(4)] * 3, interrupt_at=6)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(Vector(4), count_visits, data, optimizer=optax.sgd(4.0), epochs=5, dataset_size=12)
    assert_array_equal(caught.value.model.w[...], 6)
    assert len(caught.value.history["loss"]) == 2
