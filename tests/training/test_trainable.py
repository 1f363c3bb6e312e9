"""`trainable=`: what it picks, and that all else stays as it is and costs nothing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import probjax as pj
from probjax.training import _runner
from tests.marks import mostly_slow

X = np.random.default_rng(0).normal(2.0, size=(16, 3)).astype(np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int32)
KEY, SGD, OBJECTIVE = jax.random.key(0), optax.sgd(0.1), pj.elbo(pj.likelihoods.categorical)
CONTEXT = pj.Context(dataset_size=len(X))


class Net(nnx.Module):
    def __init__(self, seed=0, dtype=jnp.float32):
        rngs = nnx.Rngs(seed)
        self.body = nnx.Sequential(
            nnx.LoRALinear(3, 3, lora_rank=3, param_dtype=dtype, rngs=rngs),
            nnx.BatchNorm(3, param_dtype=dtype, rngs=rngs),
            nnx.BatchNorm(3, use_scale=False, use_bias=False, rngs=rngs),
        )
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.head = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(self.body(x)))


WRAPPERS = {
    "plain": lambda make: make(0),
    "bayesian": lambda make: pj.nn.bayesianize(make(0)),
    "last layer": lambda make: pj.nn.bayesianize(make(0), select="head"),
    "ensemble": lambda make: pj.nn.Ensemble([make(0), make(1)]),
    "both": lambda make: pj.nn.Ensemble(pj.nn.bayesianize(make(seed)) for seed in (0, 1)),
}
HEAD = {"head/kernel", "head/bias"}
LORA = {"body/layers/0/lora/lora_a", "body/layers/0/lora/lora_b"}
NORM = {"norm/scale", "norm/bias"}


def fit(model, trainable, **options):
    options = {"key": KEY, "epochs": 2, "optimizer": SGD, "progress": False} | options
    return pj.fit(model, OBJECTIVE, (X, Y), trainable=trainable, **options)


def arrays(tree):
    flat = nnx.to_flat_state(nnx.state(tree, (nnx.Param, nnx.BatchStat)))
    return {"/".join(map(str, path)): np.asarray(variable[...]) for path, variable in flat}


def ending_in(suffix, model):
    (found,) = (x for name, x in arrays(model).items() if name.endswith(suffix))
    return found


def own(names):
    """Without the parts that a wrapper adds."""
    added = ("members", "loc", "log_scale", "point", "state")
    return {"/".join(part for part in name.split("/") if part not in added) for name in names}


def trained(model, trainable):
    return set(arrays(pj.TrainState.create(model, SGD, trainable=trainable).params))


def changed(before, after):
    a, b = arrays(before), arrays(after)
    assert {n: x.dtype for n, x in a.items()} == {n: x.dtype for n, x in b.items()}
    return {name for name in a if a[name].tobytes() != b[name].tobytes()}


@pytest.mark.every_jax
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_selectors_use_the_names_of_the_plain_model(wrapper):
    model = WRAPPERS[wrapper](Net)
    for selector, names in [
        ("head", HEAD),
        ("body.layers.*.scale", {"body/layers/1/scale"}),
        ([nnx.LoRAParam, "head"], LORA | HEAD),
        (lambda path, variable: path[0] == "head" and variable.ndim == 1, {"head/bias"}),
        (nnx.Not("body"), HEAD | NORM),
        (nnx.All(nnx.PathContains("head"), "kernel"), {"head/kernel"}),
    ]:
        assert own(trained(model, selector)) == names
    for typo in ("haed", ["head", "loc"], "members", [], nnx.BatchStat):
        with pytest.raises(ValueError, match=r"trainable must choose .*\['body/layers/0/bias', "):
            trained(model, typo)


def test_a_wrapper_does_not_hide_the_first_step_of_a_path():
    model = pj.nn.weight_noise(pj.nn.weight_noise(Net(), 0.1), 0.1)
    names = trained(model, lambda path, _: path[0] != "body")
    assert names == {f"module/module/{name}" for name in HEAD | NORM}


def test_a_random_weight_is_trained_with_its_scale():
    model = WRAPPERS["last layer"](Net)
    expected = {"loc/head/bias", "log_scale/head/bias", "point/norm/bias"}
    assert trained(model, ["head/bias", "norm/bias"]) == expected


def test_submodules_and_variables_select_themselves():
    plain = Net()
    block = pj.nn.bayesianize(plain.head)
    model = pj.nn.StochasticSequential(plain.body, plain.norm, block)
    assert own(trained(model, [block, plain.norm.bias])) == {
        *("layers/1/bias", "layers/2/bias", "layers/2/kernel")
    }
    assert own(trained(pj.nn.bayesianize(plain, select="kernel"), plain.head)) == HEAD
    twice = nnx.Sequential(nnx.clone(plain.head), nnx.clone(plain.head))
    for copied in (pj.nn.Ensemble([plain, Net(1)]), twice):
        with pytest.raises(ValueError, match=r"got a Linear that holds none.* by its name"):
            trained(copied, plain.head)
    with pytest.raises(TypeError, match="fit: trainable must be a name, a submodule"):
        fit(model, 3)


@pytest.mark.parametrize("wrapper", ["plain", "both"])
def test_a_tied_weight_answers_to_each_of_its_names(wrapper):
    def tied(seed):
        model = Net(seed)
        model.norm.scale = model.body.layers[1].scale
        return model

    assert own(trained(WRAPPERS[wrapper](tied), "norm")) == {"body/layers/1/scale", "norm/bias"}


OPTIMIZERS = {
    "plain": optax.contrib.schedule_free_adamw(0.1, weight_decay=0.5),
    "both": optax.adamw(0.1, weight_decay=0.5),
}


@pytest.mark.parametrize("wrapper", mostly_slow(OPTIMIZERS, ["plain"]))
def test_frozen_arrays_keep_their_bits_and_have_no_optimizer_state(wrapper):
    model = WRAPPERS[wrapper](lambda seed: Net(seed, jnp.bfloat16))
    result = fit(model, [nnx.LoRAParam, "norm", "head"], optimizer=OPTIMIZERS[wrapper], epochs=3)
    assert own(changed(model, result.model)) == LORA | NORM | HEAD | {"norm/mean", "norm/var"}
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(result.opt_state)]
    assert {"lora" in path for path in paths if "body" in path} == {True}


def test_a_head_trains_as_it_would_on_the_features_of_the_evaluating_body():
    plain = Net()
    result = fit(plain, "head")
    plain.eval()
    features = nnx.jit(lambda net: net.norm(net.body(X)))(plain)

    options = {"key": KEY, "epochs": 2, "optimizer": SGD, "progress": False}
    expected = pj.fit(plain.head, OBJECTIVE, (features, Y), **options)
    assert_allclose(result.history["loss"], expected.history["loss"], rtol=1e-5)
    for name, x in arrays(expected.model).items():
        assert_allclose(arrays(result.model.head)[name], x, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_later_fit_trains_what_was_frozen():
    first = fit(Net(), "head").model
    assert {"body/layers/1/mean", "body/layers/2/mean"} < changed(first, fit(first, ...).model)


@pytest.mark.slow
def test_scales_can_be_trained_around_frozen_means():
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(3, width, use_bias=False, rngs=rngs) for width in (3, 2)]
    model = pj.nn.bayesianize(nnx.Sequential(*layers))
    result = fit(model, list(model.log_scale.values()))
    assert changed(model, result.model) == {f"log_scale/{name}" for name in model.log_scale}


class Shifted(nnx.BatchNorm):
    def __call__(self, x, train):
        return super().__call__(x, use_running_average=not train) + 1


class Told(nnx.Module):
    """Passes the mode to each layer."""

    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.second = nnx.BatchNorm(3, rngs=rngs), Shifted(3, rngs=rngs)
        self.head = nnx.BatchNorm(3, momentum=0.5, use_bias=False, rngs=rngs)

    def __call__(self, x, train=True):
        return self.head(self.second(self.first(x, not train), train), not train)


@pytest.mark.every_jax
@pytest.mark.parametrize("wrapper", mostly_slow(["plain", "last layer"], ["plain"]))
def test_frozen_layers_use_their_statistics_whatever_a_call_says(wrapper):
    result = fit(WRAPPERS[wrapper](Told), "head", epochs=1)
    assert_allclose(ending_in("head/mean", result.model), (X.mean(0) + 1) / 2, rtol=0.01)


def last_layer(model, params=None):
    return pj.nn.bayesianize(model, params=params, select="head")


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, name="field")(x)
        x = linen.BatchNorm(name="argument")(x, not train)
        return linen.Dense(2, name="head")(linen.BatchNorm(not train, 1, 0.5, name="norm")(x))


@pytest.mark.every_jax
@pytest.mark.parametrize("wrap", [pj.nn.as_nnx, pytest.param(last_layer, marks=pytest.mark.slow)])
def test_frozen_linen_layers_use_their_statistics(wrap):
    variables = jax.jit(lambda: LinenNet().init(KEY, X, False))()
    model = wrap(LinenNet(), params=variables)
    result = fit(model, ["norm", "head"], epochs=1)
    assert {name.split("/")[-2] for name in changed(model, result.model)} == {"norm", "head"}
    # Statistics of the batch would have centred the input of the last normalization.
    assert_allclose(ending_in("norm/mean", result.model), X.mean(0) / 2, rtol=1e-4)


@pytest.mark.parametrize("wrap", [pj.nn.as_nnx, last_layer])
def test_the_paths_of_a_function_may_start_with_params_or_not(wrap):
    params = {"body": {"w": X[:3]}, "head": {"w": X[3:6]}}
    model = wrap(lambda p, x: x @ p["body"]["w"] @ p["head"]["w"], params=params)
    for selector in [
        "head",
        lambda path, _: path[0] == "head",
        lambda path, _: path[0] != "body",
        lambda path, _: path[1] != "body",
    ]:
        assert own(trained(model, selector)) == {"params/head/w"}


def test_an_equinox_model_is_frozen_by_the_names_of_its_fields():
    layers = eqx.nn.BatchNorm(3, "batch", mode="batch"), eqx.nn.Linear(3, 2, key=KEY)
    model = eqx.nn.Sequential(layers)
    result = fit(model, lambda path, _: path[:2] == ("layers", 1), epochs=1)
    moved = changed(pj.nn.as_nnx(model), pj.nn.as_nnx(result.model))
    assert moved == {"layers/1/weight", "layers/1/bias"}
    evaluating = pj.nn.as_nnx(eqx.nn.inference_mode(model))
    nll = jax.jit(lambda: OBJECTIVE(evaluating, (X, Y), key=KEY, context=CONTEXT)[1]["nll"])()
    assert_allclose(result.history["nll"], nll, rtol=1e-5)
    assert trained(model, layers[1]) == moved


@pytest.mark.slow
@pytest.mark.optimized
def test_frozen_arrays_are_arguments_that_are_neither_copied_nor_differentiated(monkeypatch):
    width, programs = 256, []

    def jit(f, twins, **options):
        def call(*args):
            programs.append(jax.jit(f).lower(*args).compile())
            return programs[-1](*args)

        return call

    monkeypatch.setattr(_runner, "cached_jit", jit)
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(n, m, rngs=rngs) for n, m in [(3, width), (width, width), (width, 2)]]
    model = nnx.Sequential(*layers)
    result = fit(model, layers[2], optimizer=optax.adam(0.1), epochs=1)
    memory, size = programs[0].memory_analysis(), 4 * width**2
    assert memory.argument_size_in_bytes > size
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < size / 2
    assert programs[0].cost_analysis()["flops"] < 1.2 * 2 * len(X) * width**2
    assert result.model.layers[1].kernel.get_raw_value() is layers[1].kernel.get_raw_value()


@pytest.mark.slow
@pytest.mark.optimized
def test_a_run_resumes_with_the_same_trainable_only(tmp_path):
    model, optimizer = Net(), optax.sgd(0.1, momentum=0.9)
    options = {"optimizer": optimizer, "checkpoint_dir": tmp_path}
    fit(model, "head", **options)
    resumed = fit(model, model.head, epochs=3, **options)
    assert not changed(resumed.model, fit(model, "head", epochs=3, optimizer=optimizer).model)
    with pytest.raises(ValueError, match="another trainable, which freezes 'norm/bias'"):
        fit(model, ["head", "norm"], epochs=4, **options)
    more = fit(model, ["head", "norm"], epochs=4, allow_changes=True, **options)
    assert changed(resumed.model, more.model) == HEAD | NORM | {"norm/mean", "norm/var"}
    assert_array_equal(more.history["loss"][:3], resumed.history["loss"])
