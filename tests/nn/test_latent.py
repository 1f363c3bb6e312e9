"""Latent layers report one KL for each example, whatever the posterior and the prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import probjax as pj
from probjax.nn import Latent

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float32)


def call(layer, x):
    z, losses = jax.jit(lambda layer, x: layer(x, key=KEY))(layer, x)
    return z, *losses.values()


def assert_mean(samples, expected):
    samples = np.float64(samples)
    assert abs(samples.mean() - expected) < 4 * stats.sem(samples)


@pytest.mark.parametrize(
    ("ndims", "prior"),
    [
        (0, pj.Normal()),
        (2, pj.Normal(np.zeros(3))),
        (0, pj.Independent(pj.Normal(np.zeros((2, 3))), 2)),
        (1, pj.MultivariateNormal(np.zeros(3), np.eye(3))),
    ],
)
def test_the_kl_is_counted_once_wherever_the_event_axes_are(ndims, prior):
    z, kl = call(Latent(lambda x: pj.Independent(pj.Normal(x), ndims), prior), X)
    assert z.shape == X.shape
    assert_allclose(kl, (X**2).sum((1, 2)) / 2, rtol=1e-5)


@pytest.mark.parametrize("batch_ndims", [0, 2])
def test_batch_ndims_says_which_axes_are_kept(batch_ndims):
    _, kl = call(Latent(lambda x: pj.Normal(x), pj.Normal(), batch_ndims=batch_ndims), X)
    assert_allclose(kl, (X**2).sum(tuple(range(batch_ndims, 3))) / 2, rtol=1e-5)


def test_without_a_closed_form_the_kl_is_that_of_the_draw():
    z, kl = call(Latent(lambda x: pj.Logistic(x), pj.StudentT(3.0)), X)
    assert_allclose(kl, (stats.logistic.logpdf(z, X) - stats.t.logpdf(z, 3)).sum((1, 2)), atol=1e-4)


def test_flows_of_one_structure_serve_as_posterior_and_prior():
    q, p = (pj.nn.CouplingFlow(3, num_layers=2, hidden=(4,), rngs=nnx.Rngs(i)) for i in range(2))
    p.shift[...] = jnp.ones(3)
    z, kl = call(Latent(lambda x: q().broadcast_to(len(x)), p), X)
    assert_allclose(kl, (stats.norm.logpdf(z) - stats.norm.logpdf(z, 1)).sum(1), atol=1e-4)


def test_a_prior_trains_only_if_it_is_a_module():
    assert not nnx.state(Latent(lambda x: pj.Normal(x), pj.Normal()), nnx.Param)
    layer = Latent(lambda x: pj.Normal(x), pj.nn.trainable(pj.Normal()))
    grads = jax.jit(nnx.grad(lambda m: m(X, key=KEY)[1]["kl"].sum()))(layer)
    assert_allclose(grads["prior_source"]["raw"]["loc"][...], -X.sum(), rtol=1e-4)


def test_a_relaxed_posterior_is_discrete_in_evaluation_under_a_discrete_prior():
    prior = pj.OneHotCategorical(probs=[0.2, 0.3, 0.5])
    layer = Latent(lambda x: pj.RelaxedOneHotCategorical(2.0, logits=x), prior)
    expected = special.rel_entr(special.softmax(X, -1), [0.2, 0.3, 0.5]).sum((1, 2))
    soft, kl = call(layer, X)
    assert_allclose(kl, expected, rtol=1e-5)
    assert ((soft > 0) & (soft < 1)).all()
    layer.eval()
    hard, kl = call(layer, X)
    assert_allclose(kl, expected, rtol=1e-5)
    assert set(np.unique(hard)) == {0, 1}


@pytest.mark.optimized
@pytest.mark.parametrize("one_hot", [False, True])
def test_the_kl_of_relaxed_families_survives_samples_that_round_to_corners(one_hot):
    def relaxed(temperature, logit):
        if one_hot:
            return pj.RelaxedOneHotCategorical(temperature, logits=logit[..., None] * np.arange(2))
        return pj.RelaxedBernoulli(temperature, logits=logit)

    layer = Latent(lambda x: relaxed(0.02, x), relaxed(0.03, np.array(-1.0)))
    z, kl = call(layer, np.full(20_000, 1.5, np.float32))
    q, p = stats.logistic(1.5 / 0.02, 1 / 0.02), stats.logistic(-1 / 0.03, 1 / 0.03)
    expected = integrate.quad(lambda y: q.pdf(y) * (q.logpdf(y) - p.logpdf(y)), -2e3, 2e3)[0]
    assert_mean(kl, expected)
    assert_mean(z.reshape(len(z), -1)[:, -1] > 0.5, special.expit(1.5))


def test_a_posterior_without_a_gradient_runs_but_refuses_to_train_on_its_kl_alone():
    layer = Latent(lambda x: pj.Bernoulli(logits=x), pj.Bernoulli(probs=0.5))
    expected = (np.log(2) - stats.bernoulli.entropy(special.expit(X))).sum((1, 2))
    assert_allclose(call(layer, X)[1], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="a Bernoulli, carry no gradient"):
        jax.eval_shape(jax.grad(lambda x: layer(x, key=KEY)[1]["kl"].sum()), X)


@pytest.mark.parametrize(
    ("posterior", "prior", "error", "message"),
    [
        (pj.Normal(), pj.Normal(), TypeError, "posterior must be a module or a function"),
        (jnp.exp, pj.Normal(), TypeError, "what posterior returns must be a probjax distribution"),
        (lambda x: pj.Normal(x), None, TypeError, "prior must be a distribution or a module"),
        (lambda x: pj.Normal(x), pj.Normal(np.ones(5)), ValueError, "prior must broadcast"),
        (lambda x: pj.Normal(x), pj.Poisson(1.0), ValueError, "values of one kind"),
        (lambda x: pj.Dirichlet(x**2), pj.Normal(), ValueError, "values of one kind"),
        (
            lambda x: pj.OneHotCategorical(logits=x),
            pj.Categorical(logits=np.zeros(3)),
            ValueError,
            "values of one kind",
        ),
        (lambda x: pj.Normal(x.sum()), pj.Normal(), ValueError, "use batch_ndims=0"),
    ],
)
def test_bad_arguments(posterior, prior, error, message):
    with pytest.raises(error, match=message):
        call(Latent(posterior, prior), X)


def test_a_method_of_a_module_is_refused_since_it_would_not_train():
    with pytest.raises(TypeError, match="would never train"):
        Latent(lambda x: pj.Normal(x), pj.nn.trainable(pj.Normal()).distribution)


def test_the_kl_of_a_joint_is_that_of_its_parts():
    def posterior(x):
        return pj.Joint({"z": pj.Normal(x), "on": pj.RelaxedBernoulli(0.5, logits=0 * x)})

    layer = pj.nn.Latent(posterior, pj.Joint({"z": pj.Normal(), "on": pj.Bernoulli(probs=0.2)}))
    z, losses = layer(np.array([0.0, 2.0]), key=jax.random.key(0))
    assert set(z) == {"z", "on"}
    np.testing.assert_allclose(losses["kl"], np.log(1.25) + np.array([0, 2]), rtol=1e-5)


def test_masked_latents_cost_nothing():
    layer = pj.nn.Latent(lambda x: pj.Masked(pj.Normal(x), [True, False]), pj.Normal())
    _, losses = layer(np.array([[2.0, 5.0]]), key=jax.random.key(0))
    np.testing.assert_allclose(losses["kl"], [2])


def test_a_posterior_on_part_of_the_plane_takes_a_normal_prior():
    maps = [pj.bijectors.Ordered(), pj.bijectors.Affine(0.0, 2.0)]
    layer = pj.nn.Latent(lambda x: pj.TransformedDistribution(pj.Normal(x), maps), pj.Normal())
    assert np.isfinite(layer(np.zeros((3, 2)), key=jax.random.key(0))[1]["kl"]).all()
