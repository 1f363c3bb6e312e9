"""Every registered KL between univariate families, against quadrature or summation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import probjax as pj
from probjax.distributions._kl.registry import _find_rule
from tests.distributions.cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Supports that nest wherever the two families allow it, so that most divergences are finite.
P = {name: case.example for name, case in CASES.items()} | {"Uniform": (0.25, 0.75)}
Q = {name: tuple(1.25 * x for x in case.example) for name, case in CASES.items()} | {
    "Pareto": (0.125, 3),
    "LogUniform": (0.25, 4),
    "Binomial": (12, 0.5),
    "DiscreteUniform": (7,),
}


def reference(p, q, discrete):
    if discrete:
        k = np.arange(-5, 150)
        k = k[p.logpmf(k) > -np.inf]
        return np.sum(p.pmf(k) * (p.logpmf(k) - q.logpmf(k)))
    if p.support()[0] < q.support()[0] or p.support()[1] > q.support()[1]:
        return np.inf
    t = np.linspace(-25, 25, 40_001)  # The trapezoid rule in the logit of p's CDF.
    x = np.where(t < 0, p.ppf(special.expit(t)), p.isf(special.expit(-t)))
    return np.trapezoid((p.logpdf(x) - q.logpdf(x)) * special.expit(t) * special.expit(-t), t)


def has_rule(p, q):
    try:
        return bool(_find_rule(type(p), type(q)))
    except NotImplementedError:
        return False


@pytest.mark.slow
def test_every_pair():
    ps, qs = ({name: CASES[name].make(*side[name]) for name in CASES} for side in (P, Q))
    pairs = [(a, b) for a in ps for b in qs if has_rule(ps[a], qs[b])]
    assert len(pairs) >= 90
    got = jax.jit(lambda ps, qs: [pj.kl_divergence(ps[a], qs[b]) for a, b in pairs])(ps, qs)
    wrong = {}
    for (a, b), kl in zip(pairs, jax.device_get(got), strict=True):
        p, q = CASES[a].reference(*P[a]), CASES[b].reference(*Q[b])
        expected = reference(p, q, ps[a].support.is_discrete)
        if not np.isclose(kl, expected, rtol=1e-4, atol=0):
            wrong[a, b] = kl, expected
    assert not wrong


CLOSE = 1 + 2**-12


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("make", "at", "information"),
    [
        (lambda t: pj.Gamma(t, 2.0), 2.0, special.polygamma(1, 2)),
        (lambda t: pj.Gamma(t, t), 2.0**20, 0.5 / 2**40),
        (lambda t: pj.Beta(t, 1.0), 4.0, 1 / 16),
        (lambda t: pj.Gumbel(0.0, t), 1.0, (1 - np.euler_gamma) ** 2 + np.pi**2 / 6),
        (lambda t: pj.AsymmetricLaplace(t, 2.0, 0.5), 1.0, 1 / 4),
        (lambda t: pj.VonMises(t, 2.0), 1.0, 2 * special.i1(2) / special.i0(2)),
        (lambda t: pj.NegativeBinomial(3.0, logits=t), 1.0, 3 * special.expit(1)),
        (lambda t: pj.Cauchy(0.0, t), 2.0, 1 / 8),
        (lambda t: pj.Weibull(t, 2.0), 1.0, 4),
        (lambda t: pj.ContinuousBernoulli(logits=t), 64.0, 1 / 64**2),
    ],
)
def test_close_members_differ_by_their_fisher_information(make, at, information):
    kl = jax.jit(lambda a, b: pj.kl_divergence(make(a), make(b)))(at, at * CLOSE)
    assert_allclose(kl, information * (at * (CLOSE - 1)) ** 2 / 2, rtol=3e-3)


@pytest.mark.slow
@pytest.mark.optimized
def test_close_members_of_different_families():
    step, flat, waiting = CLOSE - 1, pj.Uniform(), pj.Exponential()
    near = [
        (pj.Gamma(CLOSE), waiting, np.pi**2 / 12 * step**2),
        (pj.Beta(CLOSE, 1.0), flat, step**2 / 2),
        (pj.ContinuousBernoulli(logits=step), flat, step**2 / 24),
    ]
    cases = [
        *near,
        *((q, p, kl) for p, q, kl in near),
        (pj.Gamma(2.0**20, 2.0**10), pj.Normal(2.0**10), 2**-20 / 3),
        (pj.LogNormal(0.0, 2**-8), pj.Normal(1.0, 2**-8), 7 / 8 * 2**-16),
        (pj.Bernoulli(probs=step), pj.Poisson(step), step**2 / 2),
    ]
    got = jax.jit(lambda pairs: [pj.kl_divergence(*pair) for pair in pairs])([c[:2] for c in cases])
    assert_allclose(got, [kl for *_, kl in cases], rtol=3e-3)


def test_independent_normals_are_a_multivariate_normal():
    p, q = pj.Independent(pj.Normal([1.0, 2.0], 0.5), 1), pj.MultivariateNormal([0, 0], np.eye(2))
    both = [pj.kl_divergence(p, q), pj.kl_divergence(q, p)]
    assert_allclose(both, [1.75 + np.log(4), 13 - np.log(4)], rtol=1e-6)


class Waiting(pj.ExponentialFamily):
    rate: pj.distributions.Param = pj.distributions.param(pj.constraints.positive)

    def _natural_params(self):
        return (-self.rate,)

    def _log_normalizer(self, eta):
        return -jnp.log(-eta)


def test_an_exponential_family_derives_entropy_and_kl():
    rates = np.array([2 * CLOSE, 3, 500])
    assert_allclose(Waiting(rates).entropy(), 1 - np.log(rates), rtol=1e-5)
    expected = rates / 2 - 1 - np.log(rates / 2)
    assert_allclose(pj.kl_divergence(Waiting(2.0), Waiting(rates)), expected, rtol=1e-4)
    with pytest.raises(NotImplementedError, match="Waiting, ContinuousBernoulli"):
        pj.kl_divergence(Waiting(2.0), pj.ContinuousBernoulli(logits=1.0))
