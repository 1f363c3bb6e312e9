import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from scipy.special import polygamma

import probjax as pj

KEY = jax.random.key(0)


@pytest.mark.parametrize("P", [(pj.Normal, stats.norm), (pj.Laplace, stats.laplace)])
@pytest.mark.parametrize("Q", [(pj.Normal, stats.norm), (pj.Laplace, stats.laplace)])
def test_continuous_rules_match_quadrature(P, Q):
    p, q = P[1](0.5, 0.75), Q[1](-1, 2)
    kl, _ = integrate.quad(
        lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), -30, 30, points=[-1, 0.5]
    )
    assert pj.kl_divergence(P[0](0.5, 0.75), Q[0](-1, 2)) == pytest.approx(kl, rel=1e-5)
    assert pj.cross_entropy(P[0](0.5, 0.75), Q[0](-1, 2)) == pytest.approx(
        kl + p.entropy(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("p", "q", "expected"),
    [
        (
            pj.Bernoulli(probs=0.25),
            pj.Bernoulli(logits=0.0),
            special.rel_entr([0.25, 0.75], 0.5).sum(),
        ),
        (pj.Bernoulli(probs=1.0), pj.Bernoulli(probs=1.0), 0),
        (pj.Bernoulli(logits=-200.0), pj.Bernoulli(probs=0.0), inf),
        (pj.Categorical(probs=[3, 0, 1, 0]), pj.Categorical(probs=[1, 1, 2, 0]), 0.65067242),
        (pj.Categorical(probs=[1, 1]), pj.Categorical(logits=[0, -inf]), inf),
        (pj.Categorical(logits=[0, 0.5]), pj.Categorical(logits=[0, -140]), 86.481459),
        (pj.Poisson(2.0), pj.Poisson(5.0), 2 * np.log(0.4) + 3),
        (
            pj.Poisson(log_rate=1.0),
            pj.Poisson(log_rate=1 + 2**-12),
            np.e * (np.expm1(2**-12) - 2**-12),
        ),
        (pj.Poisson(log_rate=-200.0), pj.Poisson(0.0), inf),
        (pj.Poisson(log_rate=-200.0), pj.Bernoulli(probs=0.5), inf),
        (pj.Poisson(0.0), pj.Poisson(5.0), 5),
        (pj.Poisson(1.0), pj.Poisson(0.0), inf),
        # Nearly equal arguments, where the textbook forms keep no digit.
        (pj.Normal(0, 1), pj.Normal(0, 1 + 2**-14), 2**-28),
        (pj.Laplace(0, 1), pj.Laplace(2**-14, 1), 2**-29),
        (pj.Poisson(2**20), pj.Poisson(2**20 + 1), 2**-21),
    ],
)
def test_discrete_rules_and_limits(p, q, expected):
    assert_allclose(pj.kl_divergence(p, q), expected, rtol=2e-4)
    if np.isfinite(expected):
        grads = jax.grad(pj.kl_divergence, (0, 1))(p, q)
        assert not any(jnp.isnan(g).any() for g in jax.tree.leaves(grads))


@pytest.mark.optimized
def test_gradient_survives_saturation():
    grad = jax.grad(lambda t: pj.kl_divergence(pj.Bernoulli(logits=t), pj.Bernoulli(logits=-1.0)))
    assert grad(22.0) == pytest.approx(23 * special.expit(-22), rel=1e-4)


def test_independent_sums_and_batches_broadcast():
    p, q = pj.Normal(jnp.arange(6.0).reshape(2, 1, 3), 2.0), pj.Normal(jnp.ones((4, 3)))
    kl = pj.kl_divergence(pj.Independent(p, 1), pj.Independent(q, 1))
    assert_allclose(kl, pj.kl_divergence(p, q).sum(-1), rtol=1e-6)
    nested = pj.kl_divergence(pj.Independent(pj.Independent(q, 1), 1), pj.Independent(q[::-1], 2))
    assert (kl.shape, nested) == ((2, 4), 0)


def test_the_most_specific_rule_wins():
    class A(pj.Normal): ...

    class B(pj.Normal): ...

    assert pj.kl_divergence(A(), B()) == 0
    pj.register_kl(A, pj.Normal)(lambda p, q: jnp.float32(1))
    assert pj.kl_divergence(A(), B()) == 1
    pj.register_kl(pj.Normal, B)(lambda p, q: jnp.float32(2))
    with pytest.raises(TypeError, match=r"register_kl\(A, B\)"):
        pj.kl_divergence(A(), B())
    pj.register_kl(A, B)(lambda p, q: jnp.float32(3))
    assert pj.kl_divergence(A(), B()) == 3


def test_bad_pairs_raise():
    mixture = pj.nn.scale_mixture_prior()
    with pytest.raises(NotImplementedError, match=r"Normal, Mixture.*empirical_kl.*register_kl"):
        pj.kl_divergence(pj.Normal(), mixture)
    with pytest.raises(ValueError, match="same event shape"):
        pj.kl_divergence(pj.Independent(pj.Normal([0.0]), 1), pj.Normal())
    with pytest.raises(ValueError, match="same number of classes, got 1 and 2"):
        pj.kl_divergence(pj.Categorical(probs=[1]), pj.Categorical(probs=[1, 1]))
    with pytest.raises(ValueError, match="num_samples must be at least 1, got 0"):
        pj.empirical_kl(pj.Normal(), mixture, key=KEY, num_samples=0)


@pytest.mark.parametrize("make", [pj.Normal, lambda t: pj.Bernoulli(logits=t), pj.Poisson])
def test_empirical_kl_and_its_gradient_are_unbiased(make):
    q = make(jnp.array([0.5, 1.0, 3.0]))

    def estimate(t, key):
        return pj.empirical_kl(make(t), q, key=key, num_samples=1000)

    runs = jax.vmap(lambda k: jax.jvp(lambda t: estimate(t, k), (2.0,), (1.0,)))(
        jax.random.split(KEY, 50)
    )
    exact = jax.jvp(lambda t: pj.kl_divergence(make(t), q), (2.0,), (1.0,))
    for got, expected in zip(runs, exact, strict=True):
        assert (abs(got.mean(0) - expected) <= 5 * got.std(0) / 50**0.5 + 1e-6).all()


@pytest.mark.slow
@pytest.mark.parametrize("make", [pj.Dirichlet, lambda a: pj.Beta(*a)], ids=["Dirichlet", "Beta"])
def test_the_curvature_between_equals_is_the_fisher_information(make):
    a = np.float32([2.0, 3.0])
    hessian = jax.jit(jax.hessian(lambda c: pj.kl_divergence(make(a), make(c))))(a)
    np.testing.assert_allclose(hessian, np.diag(polygamma(1, a)) - polygamma(1, a.sum()), 1e-4)
