"""Hierarchical models against SciPy, autodiff Jacobians and exact posteriors."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import stats

import probjax as pj
from probjax import constraints as c

KEY = jax.random.key(0)
Y = np.array([0.5, -1.0, 2.0])


def nested(rate=2.0):
    """Given out of order, with a support that depends on another part."""
    return pj.JointNamed(
        {
            "y": lambda centers, top: pj.Normal(centers, top),
            "centers": lambda u: pj.Deterministic(2 * u),
            "u": lambda top, count=3: pj.Uniform(jnp.zeros(count), top),
            "top": pj.Exponential(rate),
        }
    )


def by_scipy(top, u, y, rate=2.0):
    top = np.asarray(top)[..., None]
    terms = stats.uniform.logpdf(u, 0, top) + stats.norm.logpdf(y, 2 * u, top)
    return terms.sum(-1) + stats.expon.logpdf(top[..., 0], scale=1 / rate)


@pytest.mark.usefixtures("strict_promotion")
def test_draws_follow_the_graph_and_score_as_in_scipy():
    @jax.jit
    def run(model):
        x, score = model.sample_and_log_prob(KEY, (2, 5000))
        return x, score, model.log_prob(x)

    x, *scores = jax.device_get(run(nested()))
    assert_allclose(scores, [by_scipy(x["top"], x["u"], x["y"])] * 2, rtol=1e-4, atol=1e-4)
    top = x["top"][..., None]
    noise = np.dstack(
        [stats.expon.cdf(2 * top), x["u"] / top, stats.norm.cdf(x["y"], x["centers"], top)]
    )
    noise = noise.reshape(-1, 7)
    assert stats.kstest(noise.ravel(), "uniform").pvalue > 1e-4
    assert_allclose(np.corrcoef(noise.T), np.eye(7), atol=0.05)  # 5 standard errors.


def test_describes_its_parts():
    model = nested()
    assert model.event_shape == {"centers": (3,), "top": (), "u": (3,), "y": (3,)}
    assert (model.batch_shape, model.has_grad) == ((), True)
    assert [n for n, set_ in model.support.items() if set_ is c.dependent] == ["centers", "u"]
    assert model.support["y"].event_dim == 1
    fixed = pj.JointNamed({"a": pj.Normal(), "b": lambda a: pj.TruncatedNormal(a, 1.0, 2.0, 4.0)})
    assert jax.jit(lambda: pj.biject_to(fixed.support)({"a": 1.0, "b": 0.0}))() == {"a": 1, "b": 3}
    assert repr(fixed) == "JointNamed(a, b | a)"


def test_a_parent_outside_its_support_gives_no_density_and_nan_gives_nan():
    x = {"top": np.array([-1.0, np.nan]), "u": np.full(3, 0.1), "y": Y}
    assert_allclose(jax.jit(nested().log_prob)(x), [-np.inf, np.nan])


def test_is_a_batch_out_of_vmap_and_has_gradients_in_its_leaves():
    rates, x = np.float32([1, 2, 3]), {"top": np.full((2, 1), 0.7), "u": Y**2 / 8, "y": Y}
    bound = pj.JointNamed(
        {"k": pj.Bernoulli(probs=0.5), "y": Partial(lambda m, k: pj.Normal(m[k]), jnp.array(rates))}
    )

    @jax.jit
    def run(rates, bound):
        batch = jax.vmap(nested)(rates)
        assert jax.eval_shape(batch.sample, KEY)["u"].shape == (*batch.batch_shape, 3) == (3, 3)
        slopes = jax.grad(lambda model: model.log_prob({"k": 1.0, "y": 0.0}))(bound)
        return batch.log_prob(x), batch[1].log_prob(x), slopes.parts["y"].args[0]

    together, second, slopes = run(rates, bound)
    assert_allclose(together, by_scipy(**x, rate=rates), rtol=1e-5)
    assert_allclose(second[:, 0], together[:, 1], rtol=1e-5)
    assert_allclose(slopes, [0, -2, 0])


def test_given_values_make_predictive_draws():
    given = {"top": np.full(4, 1e-4), "u": np.arange(12).reshape(4, 3)}
    y = jax.jit(lambda: nested().sample(KEY, 2, given=given))()["y"]
    assert_allclose(y, [2 * given["u"]] * 2, atol=1e-3)
    assert (y[0] != y[1]).any()


@pytest.mark.usefixtures("strict_promotion")
def test_the_conditioned_density_has_the_jacobian_of_the_way_back():
    model = pj.JointNamed(nested().parts | {"w": lambda top: pj.Dirichlet(top * jnp.ones(3))})
    posterior, free = model.condition(y=Y), np.random.default_rng(0).normal(size=(2, 6))

    def coordinates(free):
        x = posterior.constrain(free)
        return jnp.hstack([x["top"], x["u"], x["w"][:2]])

    @jax.jit
    def run(posterior, free):
        x = posterior.constrain(free)
        back = posterior.split.inverse(posterior.unconstrain(x))
        return posterior(free), x, back, jax.vmap(jax.jacfwd(coordinates))(free)

    got, x, back, jacobians = jax.device_get(run(posterior, free))
    shares = [stats.dirichlet.logpdf(w[:2], [a] * 3) for w, a in zip(x["w"], x["top"], strict=True)]
    expected = by_scipy(x["top"], x["u"], Y) + shares + np.linalg.slogdet(jacobians)[1]
    assert_allclose(got, expected, rtol=1e-5)
    assert_allclose(back, free, atol=1e-5)
    assert set(x) == {"centers", "top", "u", "w"}


def test_data_may_be_columns_tables_or_repeated_observations():
    model = pj.JointNamed({"m": pj.Normal(), "y": lambda m: pj.Normal(m + jnp.arange(3))})
    forms = [{"y": Y}, {"y": Y[:, None]}, pd.DataFrame({"y": Y}), {"y": [Y, Y]}]
    got = jax.jit(lambda fs: [f({"m": 0}) for f in fs])([model.condition(form) for form in forms])
    prior, likelihood = stats.norm.logpdf(0), stats.norm.logpdf(Y, range(3)).sum()
    assert_allclose(got, prior + np.array([1, 1, 1, 2]) * likelihood, rtol=1e-6)


def test_an_angle_is_integrated_over_one_turn():
    density = pj.JointNamed({"angle": pj.VonMises(3.0, 2.0)}).condition()
    assert_allclose(np.exp(jax.jit(density)(np.arange(-15, 15, 0.1)[:, None])).sum(), 10, 1e-4)


@pytest.mark.slow
def test_the_start_is_near_the_prior_and_leaves_room_for_the_data():
    far = {"level": pj.Normal(1e4, 1.0), "top": pj.Exponential(1.0)}
    model = pj.JointNamed(far | {"y": lambda top: pj.Uniform(0.0, top)})
    posterior = model.condition(y=[1.0, 500.0])
    start = jax.jit(posterior.constrain)(posterior.position)
    assert start["top"] > 500
    assert abs(start["level"] - 1e4) < 100
    with pytest.raises(ValueError, match=r"no such position was found.*\['y'\]"):
        _ = model.condition(y=[1.0, -1.0]).position


@pytest.mark.slow
def test_variational_inference_finds_a_conjugate_posterior():
    model = pj.JointNamed({"rate": pj.LogNormal(), "y": lambda rate: pj.Normal(jnp.log(rate))})
    objective = pj.variational(model.condition(y=Y), estimator="path")
    guide = pj.nn.trainable(pj.Normal(np.zeros(1), 1.0))
    fitted = pj.fit(
        guide, objective, key=KEY, optimizer=optax.adam(0.03), steps_per_epoch=400, epochs=1
    )
    q = fitted.model()
    assert_allclose([q.loc, q.scale], [[Y.sum() / 4], [0.5]], atol=0.02)


@pytest.mark.slow
def test_maximum_likelihood_trains_the_parts_that_are_distributions():
    model = pj.nn.trainable(pj.JointNamed({"a": pj.Exponential(), "b": lambda a: pj.Normal(a)}))
    data, options = {"a": Y**2, "b": Y}, {"optimizer": optax.adam(0.05), "epochs": 200}
    fitted = pj.fit(model, pj.maximum_likelihood(), data, key=KEY, **options).model()
    assert_allclose(fitted.parts["a"].mean(), np.mean(Y**2), rtol=1e-3)


@pytest.mark.slow
def test_eight_schools_matches_quadrature():
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples/eight_schools.py"))
    y, error = np.array(found["effect"]), np.array(found["error"])
    mu, log_tau = np.mgrid[-20:30:0.25, -12:6:0.1].reshape(2, -1, 1)
    tau = np.exp(log_tau)
    weights = stats.norm.pdf(y, mu, np.hypot(tau, error)).prod(-1, keepdims=True)
    weights *= stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5) * tau
    exact = {"mu": mu, "tau": tau, "theta": mu + (y - mu) * tau**2 / (tau**2 + error**2)}
    for name, values in exact.items():  # 4 standard errors, with half of the draws effective.
        draws, mean = found["draws"][name], (weights * values).sum(0) / weights.sum()
        assert (abs(draws.mean(0) - mean) < 4 * draws.std(0) / 5000**0.5).all(), name


def normal(**parents):
    return pj.Normal()


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ({"a": lambda b: b, "b": lambda a: a}, ValueError, "in a circle, .* a -> b -> a"),
        ({"a": lambda a: a}, ValueError, "a -> a"),
        ({"tau": pj.Normal(), "z": lambda tua: tua}, ValueError, "'z' .* unknown name 'tua'"),
        ({"a": normal}, TypeError, "must take parts by name"),
        ({"a": pj.Normal(), "b": lambda a: 2 * a}, TypeError, r"return Deterministic\(value\)"),
        ({"a": 1.0}, TypeError, "'a' must be a probjax distribution or a function"),
        ({"a": lambda: pj.Normal(0, -1)}, ValueError, "in the part 'a'"),
        ([pj.Normal()], TypeError, "parts must be a dictionary"),
    ],
)
def test_bad_graphs(parts, error, message):
    with pytest.raises(error, match=message):
        pj.JointNamed(parts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.condition(x=Y), r"got unknown \['x'\]"),
        (lambda m: m.condition(y=Y[:2]), r"y must end in the shape \(3,\)"),
        (lambda m: m.condition(y=1.0), r"y must end in the shape \(3,\)"),
        (lambda m: m.condition(y=[0, np.nan, 0]), r"y must be finite, got nan at index \(1,\)"),
        (lambda m: m.condition(centers=Y), "must not be Deterministic"),
        (lambda m: m.condition(y=Y, u=Y, top=1), "must be left unobserved"),
        (lambda m: m.condition(y=Y)({"top": 0.0}), r"got none for \['u'\]"),
        (lambda m: m.log_prob({"top": 1, "u": Y, "y": Y[:, None]}), r"must end in shape \(3,\)"),
        (lambda m: pj.JointNamed({"k": pj.Poisson(1.0)}).condition(), "observed or continuous"),
        (
            lambda m: pj.JointNamed({"k": pj.Poisson(1.0)}).sample(KEY, given={"k": [1, 2.5]}),
            r"given\['k'\] must be .*integer.*got 2.5",
        ),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call(nested())
