"""Weights in a batch, against the same rows repeated and deleted."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special

import probjax as pj
from tests.compilations import compilations

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
COPIES = np.array([2, 0, 1, 3, 0, 0, 0, 0, 4, 1, 2])
X, Y = RNG.normal(size=(11, 3)), RNG.integers(4, size=11)
WEIGHTED = np.where((np.arange(11) == 4)[:, None], np.nan, X), np.where(COPIES, Y, -100), COPIES
REPEATED = X.repeat(COPIES, 0), Y.repeat(COPIES)
ELBO = pj.elbo(pj.likelihoods.categorical)


class Penalized(nnx.Module):
    """Has both kinds of loss, and no noise."""

    def __init__(self):
        self.linear = nnx.Linear(3, 4, rngs=nnx.Rngs(0))

    def __call__(self, x, *, key):
        z = self.linear(x)
        return z, {"activity": z**2 / 10, "weight_kl": jnp.sum(self.linear.kernel[...] ** 2)}


class Batches:
    """An iterable whose weights ``fit`` cannot see in advance."""

    def __init__(self, data, size):
        self._loader = pj.data.Loader(data, size)

    def __iter__(self):
        return iter(self._loader)


def fit(data, objective=ELBO, rate=0.0, **options):
    settings = {"key": KEY, "epochs": 2, "progress": False} | options
    return pj.fit(Penalized(), objective, data, optimizer=optax.sgd(jnp.asarray(rate)), **settings)


def assert_close(a, b):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-5, atol=2e-6), a, b)


def value_and_grad(objective, model, batch, size):
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def f(params, batch):
        context = pj.training.Context(dataset_size=size)
        model = nnx.merge(graphdef, params, rest, copy=True)
        loss, metrics = objective(model, batch, key=KEY, context=context)
        return loss.mean() * size, metrics

    return jax.jit(jax.value_and_grad(f, has_aux=True))(params, batch)


def test_full_batches_train_and_score_as_the_copies_do():
    held_out = np.array([0, 5, 1, 0, 0, 2, 0, 0, 0, 0, 1])
    weighted = fit(WEIGHTED, rate=0.3, validation_data=(X, Y, held_out))
    repeated = fit(REPEATED, rate=0.3, validation_data=(X.repeat(held_out, 0), Y.repeat(held_out)))
    assert_close(weighted.history, repeated.history)
    assert_close(nnx.state(weighted.model), nnx.state(repeated.model))
    assert weighted.history["loss"][1] < 0.95 * weighted.history["loss"][0]


@pytest.mark.parametrize("kind", ["arrays", "iterable"])
def test_the_history_of_minibatches_has_the_means_of_the_copies(kind):
    """The second batch of four has no weight at all, and the last is short."""
    data = WEIGHTED if kind == "arrays" else Batches(WEIGHTED, 4)
    got = fit(data, validation_data=data, batch_size=4, dataset_size=11).history
    assert_close(got, fit(REPEATED, validation_data=REPEATED).history)


def test_batches_with_and_without_weights_mix():
    data = [(X[:4], Y[:4], np.full(4, 3.0)), (X[4:8], Y[4:8])]
    copies = [3] * 4 + [1] * 4
    repeated = X[:8].repeat(copies, 0), Y[:8].repeat(copies)
    assert_close(
        fit(data, validation_data=repeated).history, fit(repeated, validation_data=data).history
    )


def test_minibatch_gradients_are_unbiased():
    """With small steps, an epoch moves the model by the sum of its batches' gradients."""
    start = Penalized().linear.kernel[...]
    whole = fit(REPEATED, rate=1.0, epochs=1).model.linear.kernel[...] - start
    parts = fit(WEIGHTED, rate=1e-3, epochs=1, batch_size=4).model.linear.kernel[...] - start
    assert_allclose(parts / 1e-3 * 4 / 11, whole, atol=2e-3)


def test_other_weights_and_sizes_compile_nothing():
    fit(WEIGHTED, validation_data=WEIGHTED)
    data = X[:10], Y[:10], np.ones(10, int)
    with compilations() as compiled:
        fit(data, validation_data=data)
    assert compiled == []


def test_padded_tokens_are_left_out():
    x, y = RNG.normal(size=(5, 6, 3)), RNG.integers(4, size=(5, 6))
    mask = np.arange(6) < np.array([6, 2, 0, 1, 4])[:, None]
    model, data = nnx.Linear(3, 4, rngs=nnx.Rngs(0)), (x, np.where(mask, y, -100), mask)
    options = {"key": KEY, "epochs": 1, "batch_size": 3, "progress": False}
    history = pj.fit(model, ELBO, data, optimizer=optax.sgd(0.0), **options).history
    log_probs = special.log_softmax(x @ np.asarray(model.kernel[...]), -1)
    nll = -np.take_along_axis(log_probs, y[..., None], -1)[mask].sum() / 4
    accuracy = (log_probs.argmax(-1) == y)[mask].mean()
    assert_close(history, {"loss": [nll], "nll": [nll], "accuracy": [accuracy]})


class Pooled(nnx.Module):
    """Gives NaN for a row whose mask is all zero."""

    def __init__(self):
        self.linear, self.norm = (
            nnx.Linear(1, 4, rngs=nnx.Rngs(0)),
            nnx.BatchNorm(4, rngs=nnx.Rngs(0)),
        )

    def __call__(self, tokens, mask):
        total = (self.linear(tokens[..., None]) * mask[..., None]).sum(1)
        return self.norm(total / mask.sum(1, keepdims=True))


def test_rows_of_padding_reach_neither_gradients_nor_batch_statistics():
    def padded(real, rows):
        weights = np.arange(rows) < real
        mask = np.ones((rows, 3), int) * weights[:, None]
        return {"tokens": X[:rows], "mask": mask}, np.where(weights, Y[:rows], -100), 1.0 * weights

    @jax.jit
    def step(batch):
        state, options = pj.TrainState.create(Pooled(), optax.sgd(0.1)), {"dataset_size": 8}
        state, _ = pj.train_step(state, batch, objective=ELBO, key=KEY, **options)
        return state.params, state.others

    half, none = step(padded(4, 8)), step(padded(0, 8))
    twice = jax.tree.map(lambda x: np.concatenate([x, x]), padded(4, 4))
    assert_close(half, step((*twice[:2], np.full(8, 0.5))))
    assert_close(none, nnx.state(Pooled(), nnx.Param, ...))


@pytest.mark.parametrize(
    ("kind", "value"), [("arrays", -1.0), ("iterable", np.nan), ("validation", np.inf)]
)
def test_a_bad_weight_is_named(kind, value):
    bad = X, Y, np.where(np.arange(11) == 6, value, 2.0)
    data = {"arrays": bad, "iterable": Batches(bad, 4), "validation": WEIGHTED}[kind]
    place = "row 2 of batch 1 of data" if kind == "iterable" else r"row 6 of \w*data"
    with pytest.raises(ValueError, match=f"finite and not negative, got {value} in {place}"):
        fit(data, batch_size=4, dataset_size=11, validation_data=bad)


def test_data_without_any_weight_is_refused():
    nothing = X, Y, 0 * COPIES
    with pytest.raises(ValueError, match="some target of data must have a weight above 0"):
        fit(nothing)
    with pytest.raises(ValueError, match="some target of validation_data must have a weight"):
        fit(WEIGHTED, validation_data=nothing)


def test_only_a_label_that_counts_is_out_of_range():
    x, y, weights = WEIGHTED
    with pytest.raises(ValueError, match=r"label out of range.* got 7 in row 9 of data"):
        fit((x, np.where(np.arange(11) == 9, 7, y), weights), batch_size=4)


def test_a_third_array_is_a_custom_objective_s_own():
    def objective(model, batch, *, key, context):
        assert context.dataset_size % 12 == 11  # Or 23, in the twin.
        return batch[2] + 0 * model.linear.bias[0], {}

    data = X, Y, np.linspace(-1, 7, 11)
    assert_close(
        fit(data, objective, validation_data=data).history, {"loss": [3, 3], "val_loss": [3, 3]}
    )


class Conditional(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return pj.Categorical(logits=self.linear(x))


@pytest.mark.parametrize(
    ("objective", "make", "has_inputs"),
    [
        (pj.training.importance_weighted(pj.likelihoods.categorical, num_samples=2), None, True),
        (pj.training.vae_elbo(pj.likelihoods.categorical, num_samples=2), None, True),
        (pj.training.maximum_likelihood(), Conditional, True),
        (pj.training.maximum_likelihood(), lambda: pj.nn.trainable(pj.Poisson(2.0)), False),
    ],
)
def test_other_objectives_sum_to_the_loss_of_the_copies(objective, make, has_inputs):
    model = make() if make else Penalized()
    weighted, repeated = (
        (WEIGHTED, REPEATED) if has_inputs else ((None, *WEIGHTED[1:]), REPEATED[1])
    )
    (value, metrics), grads = value_and_grad(objective, model, weighted, 11)
    (expected, means), expected_grads = value_and_grad(objective, model, repeated, 13)
    means.pop("weight_kl", None)
    assert_close((value, grads), (expected, expected_grads))
    assert_close({name: metrics[name] for name in means}, means)


def test_the_log_likelihood_of_a_row_is_times_its_weight():
    model, options = nnx.Linear(3, 4, rngs=nnx.Rngs(0)), {"key": KEY, "num_samples": 2}
    got = pj.training.log_likelihood(model, WEIGHTED, pj.likelihoods.categorical, **options)
    log_probs = special.log_softmax(X @ np.asarray(model.kernel[...]), -1)
    assert_close(got, COPIES * log_probs[np.arange(11), Y])
