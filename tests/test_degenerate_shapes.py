"""Shapes follow NumPy in every part: `()` is a scalar, and `0` is an empty axis.

Tables of cases are traced, which finds wrong shapes and errors. A few of each kind also run.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import probjax as pj
from probjax import bijectors as bj
from probjax.moments import MuVar, propagate
from tests.bijectors.cases import CASES, VARIANTS
from tests.distributions import structured_cases
from tests.distributions.examples import EXAMPLES
from tests.marks import mostly_slow

KEY = jax.random.key(0)
SHAPES = [(), (0,), (2, 0)]


def ones(*shape):
    return np.ones(shape, np.float32)


def shapes_of(f, *args):
    return jax.tree.map(lambda x: x.shape, jax.eval_shape(f, *args))


RELAXED = {"RelaxedBernoulli", "RelaxedOneHotCategorical"}
MIXTURES = {"Mixture", "MixtureSameFamily", "ZeroInflated", "Hurdle"}
NO_MOMENTS = {"IntervalCensored", "PlackettLuce", "RelaxedOneHotCategorical"}
DERIVED = {"Censored", "Folded", "IntervalCensored", "Quantized", "Truncated"}
NO_MODE = {"TransformedDistribution", *DERIVED, *RELAXED, *MIXTURES}
# The examples that have no formula for a method. Every other one must answer.
WITHOUT = {
    "mean": NO_MOMENTS,
    "variance": NO_MOMENTS | {"ProjectedNormal"},
    "entropy": NO_MOMENTS | {"Mixture", "MixtureSameFamily", "ProjectedNormal"},
    "mode": NO_MODE | {"DirichletMultinomial", "Multinomial", "Tweedie"},
    "kl": {
        *RELAXED,
        *MIXTURES,
        *DERIVED,
        *("Empirical", "PlackettLuce", "ProjectedNormal"),
        *("BetaBinomial", "DirichletMultinomial", "FisherSnedecor"),
        *("GeneralizedExtremeValue", "GeneralizedNormal", "GeneralizedPareto", "HalfStudentT"),
        *("Dagum", "DiscretizedLogisticMixture", "ExponentiallyModifiedGaussian", "Gompertz"),
        *("Horseshoe", "Hypergeometric", "JohnsonSU", "Levy", "LogLogistic", "Rice", "Skellam"),
        *("SkewNormal", "SoftLaplace", "Tweedie", "TwoPieceNormal"),
        *("Kumaraswamy", "Logistic", "MultivariateStudentT", "StudentT", "Triangular"),
    },
}
WITHOUT["entropy"] |= {"HiddenMarkovModel"}
WITHOUT["mode"] |= {"GaussianCopula", "HiddenMarkovModel"}
WITHOUT["kl"] |= set(structured_cases.EXAMPLES)


def methods(d, x):
    """Each method as a call, with the shape that its result should have."""
    leading = x.shape[: x.ndim - len(d.event_shape)]
    whole = d.batch_shape + d.event_shape
    calls = {
        "log_prob": (lambda: d.log_prob(x), leading),
        "mean": (d.mean, whole),
        "variance": (d.variance, whole),
        "mode": (d.mode, whole),
        "entropy": (d.entropy, d.batch_shape),
        "kl": (lambda: pj.kl_divergence(d, d), d.batch_shape),
    }
    if not d.event_shape:
        calls["cdf"] = lambda: d.cdf(x), leading
        calls["icdf"] = lambda: d.icdf(jnp.full(x.shape, 0.5)), leading
    return calls


@pytest.mark.parametrize(
    "name", mostly_slow(list(EXAMPLES), ["Normal", "Categorical", "Independent"])
)
def test_distributions(name):
    def check(d):
        for own, shape in ((d, ()), (d, (0,)), (d.broadcast_to((0, *d.batch_shape)), ())):
            x = own.sample(KEY, shape)
            assert x.shape == shape + own.batch_shape + own.event_shape
            for method, (call, expected) in methods(own, x).items():
                if name in WITHOUT.get(method, ()):
                    with pytest.raises(NotImplementedError):
                        call()
                else:
                    assert call().shape == expected, method

    jax.eval_shape(check, EXAMPLES[name])


@pytest.mark.parametrize(
    "make",
    [
        lambda x: pj.Normal(x, 1.0),
        lambda x: pj.Gamma(x, x),
        lambda x: pj.Bernoulli(logits=x),
        lambda x: pj.Categorical(logits=x[..., None] * ones(3)),
    ],
)
def test_empty_parameters_are_valid_and_give_a_zero_gradient(make):
    def log_density(d, shift):
        return d.log_prob(d.sample(KEY, (2,))).sum() * shift

    d = make(ones(0))
    assert d.batch_shape == (0,)
    assert jax.jit(jax.value_and_grad(log_density, 1))(d, 1.0) == (0, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pj.Independent(pj.Normal(ones(2, 0), 1.0), 1),
        lambda: pj.MultivariateNormalDiag(ones(2, 0), ones(0)),
        lambda: pj.MultivariateNormal(ones(2, 0), scale_tril=ones(0, 0)),
    ],
)
def test_an_empty_event_is_certain(make):
    def run(d):
        x = d.sample(KEY)
        return x, jnp.stack([d.log_prob(x), d.entropy(), pj.kl_divergence(d, d)])

    x, zeros = jax.jit(run)(make())
    assert x.shape == (2, 0)
    np.testing.assert_array_equal(zeros, np.zeros((3, 2)))


ELEMENTWISE = ["Exp", "Identity", "Inverse", "Compose", "Monotone", "Sigmoid", "Softplus", "Tanh"]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_bijectors(name):
    b = (CASES | VARIANTS)[name][0]
    for shape in SHAPES:
        assert shapes_of(lambda x: b.inverse_and_log_det(b(x)), ones(*shape)) == (shape, shape)


@pytest.mark.parametrize(
    ("b", "expected"),
    [
        (bj.Independent(bj.Exp(), 1), ones(2, 0)),
        (bj.Ordered(), ones(2, 0)),
        (bj.StickBreaking(), ones(2, 1)),
        (bj.CorrCholesky(), ones(2, 1, 1)),
        (bj.LowerCholesky(), ones(2, 0, 0)),
        (bj.Reshape((0,), (3, 0)), ones(2, 3, 0)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_bijectors_of_an_empty_vector(b, expected):
    y, log_det = jax.jit(b.forward_and_log_det)(ones(2, 0))
    np.testing.assert_array_equal(y, expected, strict=True)
    np.testing.assert_array_equal(log_det, [0, 0])
    assert shapes_of(b.inverse, y) == (2, 0)


@pytest.mark.parametrize("name", mostly_slow(pj.special.__all__, ["xlogy", "log_ndtr", "gammainc"]))
def test_special_functions(name):
    f = getattr(pj.special, name)
    count = len(inspect.signature(f).parameters)
    for shape in SHAPES[:2]:
        slope = jax.value_and_grad(lambda x: f(*[x] * count).sum())
        assert shapes_of(lambda x: f(*[x] * count), ones(*shape)) == shape
        assert shapes_of(slope, ones(*shape)) == ((), shape)


SAMPLERS = {
    "beta": lambda x: pj.samplers.beta(KEY, x, x),
    "binomial": lambda x: pj.samplers.binomial(KEY, 5, x),
    "categorical": lambda x: pj.samplers.categorical(KEY, x[..., None] * ones(3)),
    "dirichlet": lambda x: pj.samplers.dirichlet(KEY, x[..., None] * ones(3))[..., 0],
    "gamma": lambda x: pj.samplers.gamma(KEY, x),
    "log_gamma": lambda x: pj.samplers.log_gamma(KEY, x),
    "multinomial": lambda x: pj.samplers.multinomial(KEY, 5, x[..., None] * ones(3))[..., 0],
    "normal": lambda x: pj.samplers.normal(KEY, x.shape),
    "open_uniform": lambda x: pj.samplers.open_uniform(KEY, x.shape),
    "poisson": lambda x: pj.samplers.poisson(KEY, x),
    "von_mises": lambda x: pj.samplers.von_mises(KEY, x),
}


@pytest.mark.parametrize("name", pj.samplers.__all__)
def test_samplers(name):
    assert shapes_of(SAMPLERS[name], ones()) == ()
    assert jax.jit(SAMPLERS[name])(ones(2, 0)).shape == (2, 0)


def test_losses():
    losses = {"scalar": 2.0, "no rows": ones(0), "no tokens": ones(2, 0), "weight_kl": 30.0}
    assert pj.total_loss({}, dataset_size=10) == 0
    assert jax.jit(lambda: pj.total_loss(losses, dataset_size=10))() == 5


@pytest.mark.parametrize("name", ["bernoulli", "categorical", "normal", "poisson"])
def test_likelihoods(name):
    def log_prob(output):
        d = getattr(pj.likelihoods, name)(output)
        return d.log_prob(d.sample(KEY))

    assert shapes_of(log_prob, ones(0, 2))[:1] == (0,)
    scalar = name in ("bernoulli", "poisson")
    assert np.prod(shapes_of(log_prob, ones() if scalar else ones(2))) == 1


@pytest.mark.parametrize("correlated", mostly_slow([False, True], [False]))
@pytest.mark.parametrize("shape", SHAPES)
def test_propagate(shape, correlated):
    def f(x):
        y = jnp.exp(x)
        return jax.nn.relu(y), jnp.tanh(y), y.sum(), (x[..., None] @ ones(1, 2)).sum(-1)

    x = MuVar(0 * ones(*shape), ones(*shape))
    positive, bounded, total, product = jax.jit(propagate(f, correlated=correlated))(x)
    assert positive.shape == bounded.shape == product.shape == shape
    np.testing.assert_allclose(total.mu, np.exp(0.5) * x.size, 1e-5)
    np.testing.assert_allclose(total.var, (np.e - 1) * np.e * x.size, 1e-4)


def linear(rows, columns):
    return pj.nn.Projection(rows, columns, use_bias=True, rngs=nnx.Rngs(0))


MODULES = {
    "bayesian": lambda: pj.nn.bayesianize(linear(3, 2)),
    "local": lambda: pj.nn.bayesianize(linear(3, 2), estimator="local"),
    "latent": lambda: pj.nn.StochasticSequential(pj.nn.GaussianLatent(3, 2, rngs=nnx.Rngs(0))),
    "noise": lambda: pj.nn.regularize(pj.nn.weight_noise(linear(3, 2), 0.1), l1=1.0),
    "empty layer": lambda: pj.nn.bayesianize(nnx.Sequential(linear(3, 0), linear(0, 2))),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("leading", [(), (0,), (2, 0)])
@pytest.mark.parametrize("method", mostly_slow(["sample", "moments", "correlated"], ["sample"]))
def test_modules(name, leading, method):
    def run(x):
        model = MODULES[name]()
        if method == "sample":
            return model(x, key=KEY)
        output, losses = model.moments(x, correlated=method == "correlated")
        return output.var, losses

    output, losses = shapes_of(run, ones(*leading, 3))
    assert output == (*leading, 2)
    assert losses == {name: () if pj.losses.is_per_dataset(name) else leading for name in losses}


def test_a_scalar_weight_on_a_scalar_and_an_empty_batch():
    model = pj.nn.bayesianize(lambda w, x: w * x, params=ones(), init_scale=1.0)
    run = jax.jit(lambda x: model(x, key=KEY))
    assert run(ones())[0].shape == ()
    assert pj.total_loss(run(ones(0))[1], dataset_size=1) == 0.5
    output, _ = model.moments(np.array(3, np.float32))
    assert (output.mu, output.var) == (3, 9)


@pytest.mark.parametrize("pool", [pj.nn.max_pool, pj.nn.avg_pool])
def test_pooling_an_empty_batch_or_no_channels(pool):
    assert shapes_of(lambda x: pool(x, 2), ones(0, 4, 4, 3)) == (0, 2, 2, 3)
    assert shapes_of(jax.grad(lambda x: pool(x, 2).sum()), ones(1, 4, 0)) == (1, 4, 0)


def test_a_recurrence_of_no_steps_keeps_its_scalar_state():
    states, last = pj.nn.recurrent(lambda w, h, x: w * h + x, 2.0, jnp.float32(3), ones(0))
    assert (states.shape, last) == ((0,), 3)


def test_a_flow_takes_one_point_or_none():
    def run(x):
        d = pj.nn.CouplingFlow(3, rngs=nnx.Rngs(0)).distribution()
        return d.log_prob(x), d.sample(KEY, x.shape[:-1])

    for leading in SHAPES[:2]:
        assert shapes_of(run, ones(*leading, 3)) == (leading, (*leading, 3))


@pytest.mark.parametrize("shape", SHAPES)
def test_zero_is_a_size_and_not_an_unknown(shape):
    model = pj.nn.build(
        [lambda x: x[..., None], pj.nn.Deferred(pj.nn.Projection, None, 2)], shape, key=KEY
    )
    total = pj.nn.summary(pj.nn.bayesianize(model), shape).total
    assert (total.inputs, total.outputs) == ((shape,), ((*shape, 2),))
    assert total.flops["mean"] == pj.cost.flops(model, ones(*shape), key=KEY) == 4 * np.prod(shape)
    assert None not in total.flops.values()
