"""Our distributions inside NumPyro's models, against exact posteriors."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions as dist
from numpyro import infer
from scipy import stats

import probjax as pj
from probjax import to_numpyro
from probjax.distributions._structured.joint_latent import has_point_masses
from tests.distributions.examples import EXAMPLES

KEY = jax.random.key(0)
Y = np.array([0.5, -1.0, 2.0], np.float32)


@pytest.mark.slow
def test_every_family_has_its_shapes_and_a_map_onto_its_support():
    for name, ours in EXAMPLES.items():
        d = to_numpyro(ours).expand((2, *ours.batch_shape))
        assert d.shape() == (2, *ours.batch_shape, *ours.event_shape), name
        assert d.support.event_dim == d.event_dim, name
        assert d.is_discrete == ours.support.is_discrete, name
        if not has_point_masses(ours.support) and d.support is not dist.constraints.sphere:
            onto = dist.biject_to(d.support)
            assert (
                jax.eval_shape(onto.__call__, jnp.zeros(onto.inverse_shape(d.shape()))).shape
                == d.shape()
            )


def test_plates_masks_and_predictive():
    def model(y=None):
        with numpyro.plate("groups", 2, dim=-2):
            rate = numpyro.sample("rate", to_numpyro(pj.Exponential(2.0)))
            with numpyro.plate("rows", 3, dim=-1):
                d = to_numpyro(pj.Laplace(Y, rate)).mask(np.array([True, False, True]))
                numpyro.sample("y", d, obs=y)

    draws = jax.jit(infer.Predictive(model, num_samples=4000, parallel=True))(KEY)
    noise = np.reshape((draws["y"] - Y) / draws["rate"], (-1, 6))
    assert stats.kstest(noise.ravel(), "laplace").pvalue > 1e-4
    assert_allclose(np.corrcoef(noise.T), np.eye(6), atol=0.08)  # 5 standard errors.
    rate, y = np.float32([[0.5], [2]]), np.float32([[1, np.nan, 0]] * 2)
    got = jax.jit(lambda: infer.util.log_density(model, (y,), {}, {"rate": rate})[0])()
    expected = np.nansum(stats.laplace.logpdf(y, Y, rate)) + stats.expon.logpdf(rate, 0, 0.5).sum()
    assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.slow
def test_nuts_follows_bounds_that_move():
    def model():
        top = numpyro.sample("top", to_numpyro(pj.Exponential(1.0)))
        numpyro.sample("u", to_numpyro(pj.Uniform(0.0, top)).expand([2]).to_event(1))

    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=300, num_samples=4000, progress_bar=False)
    mcmc.run(KEY)
    draws = jax.device_get(mcmc.get_samples())
    assert stats.kstest(draws["u"][::5, 0] / draws["top"][::5], "uniform").pvalue > 1e-4
    assert stats.kstest(draws["top"][::10], "expon").pvalue > 1e-4


@pytest.mark.parametrize("family", [lambda *a: to_numpyro(pj.Normal(*a)), dist.Normal])
def test_the_mean_field_elbo_uses_our_kl(family):
    def site(d):
        with numpyro.plate("rows", 3):
            numpyro.sample("x", d)

    def loss(loc):
        model, guide = (lambda: site(to_numpyro(pj.Normal()))), (lambda: site(family(loc, 1.0)))
        return infer.TraceMeanField_ELBO().loss(KEY, {}, model, guide)

    assert_allclose(jax.jit(jax.value_and_grad(loss))(2.0), [6, 6])  # With no noise.


def test_svi_has_reparameterized_gradients_where_no_kl_is_known():
    def model():
        x = numpyro.sample("x", to_numpyro(pj.Logistic(0.0, 1e3)))
        numpyro.sample("y", to_numpyro(pj.Normal(x, 1.0)), obs=Y)

    def guide():
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("x", to_numpyro(pj.Normal(numpyro.param("loc", 0.0), scale)))

    svi = infer.SVI(model, guide, numpyro.optim.Adam(0.01), infer.TraceMeanField_ELBO(64))
    found = svi.run(KEY, 500, progress_bar=False).params
    assert_allclose([found["loc"], found["scale"]], [Y.mean(), 3**-0.5], atol=0.05)


def test_a_finite_support_is_enumerated_as_by_numpyro():
    probs = np.full((2, 3), 1 / 3)
    ours, theirs = to_numpyro(pj.Categorical(probs=probs)), dist.Categorical(probs)
    assert ours.has_enumerate_support
    for expand in True, False:
        assert_allclose(
            ours.enumerate_support(expand), theirs.enumerate_support(expand), strict=True
        )


def test_it_says_what_it_cannot_do(monkeypatch):
    assert not to_numpyro(pj.Poisson(1.0)).has_rsample
    with pytest.raises(ValueError, match="both a density and point masses"):
        dist.biject_to(to_numpyro(EXAMPLES["Censored"]).support)
    with pytest.raises(TypeError, match="must have arrays as values"):
        to_numpyro(pj.Joint([pj.Normal()]))
    monkeypatch.setitem(sys.modules, "numpyro", None)
    with pytest.raises(ImportError, match="pip install numpyro"):
        to_numpyro(pj.Normal())
