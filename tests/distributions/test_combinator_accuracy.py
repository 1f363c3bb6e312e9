"""The combinators against mpmath: far out in tails, and on short intervals."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose

import probjax as pj
from tests.marks import mostly_slow


def poisson_sf(k, rate):
    return mp.gammainc(mp.floor(k) + 1, 0, rate, regularized=True)


# A base with one parameter, its survival function, and rows of that parameter, low, high and x.
FAR = {
    "Normal": (
        pj.Normal,
        lambda x, loc: mp.ncdf(loc - x),
        [(0, 300, inf, 300.004), (-1e4, 0, 1, 3e-4), (0, 7, 8, 7.5)],
    ),
    "Gamma": (
        pj.Gamma,
        lambda x, a: mp.gammainc(a, x, mp.inf, regularized=True),
        [(2.5, 5e4, inf, 50001), (300, 0, 40, 39.75), (0.5, 900, 900.5, 900.25), (3, 1, 4, 2)],
    ),
    "Weibull": (
        lambda k: pj.Weibull(1.0, k),
        lambda x, k: mp.exp(-(x**k)),
        [(3, 40, inf, 40.0002), (0.5, 1e7, 2e7, 1.001e7), (1, 25, inf, 60)],
    ),
    "StudentT": (
        pj.StudentT,
        lambda x, df: mp.betainc(df / 2, 0.5, 0, df / (df + x**2), regularized=True) / 2,
        [(3, 1e6, inf, 3e6), (400, 300, inf, 301), (20, 1e3, inf, 1.1e3)],
    ),
    "Poisson": (
        pj.Poisson,
        poisson_sf,
        [(2, 1000, inf, 1001), (500, 0, 20, 19), (1e4, 11000, 11100, 11010)],
    ),
}


@pytest.mark.parametrize("name", mostly_slow(FAR, ["Normal"]))
@mp.workdps(250)
def test_truncated_far_out(name):
    make, sf, rows = FAR[name]
    rows = np.float32(rows)
    d, x = pj.Truncated(make(rows[:, 0]), rows[:, 1], rows[:, 2]), rows[:, 3]
    step = 1 if d.support.is_discrete else mp.mpf(10) ** -30

    def exact(parameter, low, high, x):
        def mass(a, b):
            return (sf(a, parameter) if a > 0 or name == "Normal" else 1) - (
                sf(b, parameter) if b < inf else 0
            )

        total = mass(low - step, high)
        shares = mass(x - step, x) / step, mass(low - step, x), mass(x, high)
        return [float(mp.log(share / total)) for share in shares]

    expected = np.transpose([exact(*map(mp.mpf, row)) for row in rows.tolist()])
    log_prob, *tails = jax.jit(lambda d: (d.log_prob(x), d.log_cdf(x), d.log_sf(x)))(d)
    assert_allclose(log_prob, expected[0], rtol=1e-5, atol=1e-5)
    assert_allclose(tails, expected[1:], rtol=1e-4)


def normal_mass(a, b):
    return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)


def right_log_probs(d, x, masses):
    with mp.workdps(60):
        expected = [float(mp.log(mass)) for mass in masses]
    assert_allclose(jax.jit(lambda d: d.log_prob(x))(d), expected, rtol=1e-5, atol=1e-5)


@mp.workdps(60)
def test_intervals_of_any_width_anywhere():
    rng = np.random.default_rng(0)
    a = np.float32(rng.choice([-1, 1], 300) * 10 ** rng.uniform(-3, 2.5, 300))
    b = np.maximum(np.float32(a + 10 ** rng.uniform(-6, 2, 300)), np.nextafter(a, inf))
    a[:20], b[20:40] = -inf, inf
    masses = map(normal_mass, map(mp.mpf, a.tolist()), map(mp.mpf, b.tolist()))
    right_log_probs(pj.IntervalCensored(pj.Normal()), np.stack([a, b], -1), masses)


@mp.workdps(60)
def test_quantized_at_any_scale():
    rng = np.random.default_rng(0)
    scale = np.float32(10 ** rng.uniform(-2, 7, 300))
    k = np.float32(np.round(scale * rng.normal(size=300) * 10 ** rng.uniform(0, 2, 300)))
    pairs = zip(map(mp.mpf, k.tolist()), scale.tolist(), strict=True)
    masses = [normal_mass((k - 1) / s, k / s) for k, s in pairs]
    right_log_probs(pj.Quantized(pj.Normal(0.0, scale)), k, masses)


@mp.workdps(60)
def test_hurdle_where_the_base_is_nearly_always_zero():
    log_rates = [-200, -12, -3, 0, 5]
    masses = [0.75 * mp.exp(2 * t) / 2 / mp.expm1(mp.exp(t)) for t in log_rates]
    right_log_probs(pj.Hurdle(pj.Poisson(log_rate=log_rates), gate=0.25), 2, masses)


@mp.workdps(60)
def test_folded_tails():
    loc, x = np.float32([[0, 1, -30, 2, 0.5], [1e-6, 1e-3, 1, 40, 1]])
    got = jax.jit(lambda d: (d.log_prob(x), d.log_cdf(x), d.log_sf(x)))(pj.Folded(pj.Normal(loc)))

    def exact(m, x):
        beyond = mp.ncdf(m - x) + mp.ncdf(-m - x)
        shares = mp.npdf(x, m) + mp.npdf(-x, m), normal_mass(-x - m, x - m), beyond
        return [float(mp.log(share)) for share in shares]

    expected = [exact(*map(mp.mpf, row)) for row in zip(loc.tolist(), x.tolist(), strict=True)]
    assert_allclose(got, np.transpose(expected), rtol=1e-5, atol=1e-30)
