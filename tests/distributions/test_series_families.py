"""Families that rest on series, quadrature or searches, beyond the reach of the sweep."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import probjax as pj
from tests.distributions import twins
from tests.distributions.cases import CASES
from tests.distributions.derived_cases import DERIVED

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

KEY = jax.random.key(0)
SUMMARIES = ("mean", "variance", "skewness", "kurtosis", "entropy")


def around(centre, width):
    """Points that are even near ``centre`` and geometric beyond, and the lengths they stand for."""
    t = np.linspace(-25, 25, 20_001)
    return centre + width * np.sinh(t), width * np.cosh(t) / 400


def counts(low, high):
    return np.arange(low, high + 1.0), 1


# Members at the ends of each family's range, and where to sum their reference densities.
MEMBERS = {
    "SkewNormal": [((1, 2, a), around(1, 0.01)) for a in (-300, 0.5, 4)],
    "Rice": [((b, 2), around(b, 0.01)) for b in (0, 3, 30, 1e5)],
    "ExponentiallyModifiedGaussian": [((1, 2, r), around(1, 1)) for r in (1e-4, 0.4, 100)],
    "JohnsonSU": [((a, b, 1, 2), around(1, 0.1)) for a, b in [(-2, 1), (0.5, 2), (3, 100)]],
    "LogitNormal": [((m, s), around(0, 1e-10)) for m, s in [(-9, 0.5), (-12, 1.5), (-1, 0.5)]],
    "TwoPieceNormal": [((1, 2, g), around(1, 0.01)) for g in (0.01, 1.5)],
    "Skellam": [(r, counts(-200, 2000)) for r in [(1e-3, 1e-3), (4, 2.5), (3, 40), (900, 70)]],
    "Hypergeometric": [(c, counts(0, 3000)) for c in [(2, 1, 1), (12, 8, 15), (4e3, 9e3, 7e3)]],
    "Zipf": [((s,), counts(1, 1e5)) for s in (6.5, 25)],
    "DiscretizedLogisticMixture": [((0.5, 3, 200, s), counts(0, 255)) for s in (0.1, 30)],
}


def summed_summaries(case, parameters, x, lengths):
    twin = case.reference(*np.float32(parameters).astype(float))
    is_discrete = isinstance(twin.dist, stats.rv_discrete)
    log_density = (twin.logpmf if is_discrete else twin.logpdf)(x)
    inside = np.isfinite(log_density)
    x, log_density, mass = (a[inside] for a in (x, log_density, np.exp(log_density) * lengths))
    mean = mass @ x / mass.sum()
    second, third, fourth = (mass @ (x - mean) ** k / mass.sum() for k in (2, 3, 4))
    shape = third / second**1.5, fourth / second**2 - 3
    return [mean, second, *shape, -mass @ log_density], log_density.max()


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMBERS)
def test_summaries_match_sums_of_the_density(name):
    @jax.jit
    def run(d):
        return [getattr(d, summary)() for summary in SUMMARIES], d.log_prob(d.mode())

    case, members = (CASES | DERIVED)[name], MEMBERS[name]
    got, at_mode = run(case.make(*np.transpose([parameters for parameters, _ in members])))
    references = [summed_summaries(case, parameters, *grid) for parameters, grid in members]
    expected, highest = map(np.transpose, zip(*references, strict=True))
    assert_allclose(got[:2], expected[:2], rtol=3e-5, atol=1e-12)
    assert_allclose(got[2:], expected[2:], rtol=2e-4, atol=1e-5)
    assert (at_mode > highest - 1e-5).all()


def tweedie_log_density(x, mean, dispersion, power):
    """The series of the definition, one term at a time outwards from its largest."""
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    shape = (2 - power) / (power - 1)
    y, peak = x * rate * shape / mean, x ** (2 - power) / (dispersion * (2 - power))
    reach = 9 * mp.sqrt(peak / (1 + shape)) + 12

    def log_term(j):
        powers = j * mp.log(rate) + j * shape * mp.log(y) - rate - y
        return powers - mp.loggamma(j + 1) - mp.loggamma(j * shape)

    terms = range(max(int(peak - reach), 1), int(peak + reach))
    return mp.log(mp.fsum(mp.exp(log_term(j)) for j in terms) / x)


@pytest.mark.optimized
def test_tweedie_density_and_score_near_both_limits_and_far_out():
    points = [
        (3.01, 2, 1, 1.001),
        (2.5, 2, 1, 1.01),
        (300, 310, 0.5, 1.002),
        (0.7, 2, 3, 1.999),
        (1e-30, 5, 0.2, 1.6),
        (1e4, 1, 1, 1.5),
        (1.1, 1, 0.01, 1.3),
    ]
    points = np.float32(points)

    def log_prob(point):
        return pj.Tweedie(*point[1:]).log_prob(point[0])

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_prob)))(points)
    with mp.workdps(30):
        for point, value, slope in zip(points.astype(float), values, slopes, strict=True):
            at = list(map(mp.mpf, point))
            exact = tweedie_log_density(*at)
            moved = ([*at[:i], at[i] * (1 + mp.mpf(1e-14)), *at[i + 1 :]] for i in range(4))
            elasticities = [float((tweedie_log_density(*m) - exact) * 1e14) for m in moved]
            assert_allclose(value, float(exact), rtol=1e-5, atol=1e-5)
            assert_allclose(slope * point, elasticities, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_tweedie_tails_at_the_atom_and_near_both_limits():
    mean, dispersion, power = np.float32(
        [[2, 2, 400, 2], [1.5, 1, 1, 3], [1.4, 1.001, 1.004, 1.99]]
    )
    x = np.float32([[0, 0, 0, 0], [1e-3, 3.01, 330, 1e-20], [40, 9.5, 420.5, 60]])
    d = pj.Tweedie(mean, dispersion, power)
    cdf, sf, at_zero, median = jax.jit(lambda d: (d.cdf(x), d.sf(x), d.prob(0), d.icdf(0.1)))(d)
    _, below, above = twins.tweedie(*np.float64([mean, dispersion, power]))
    assert_allclose(cdf, [below(row) for row in x.astype(float)], rtol=1e-4, atol=1e-30)
    assert_allclose(sf, [above(row) for row in x.astype(float)], rtol=1e-4)
    assert_allclose(at_zero, cdf[0], rtol=1e-6)
    assert_array_equal(median == 0, at_zero >= 0.1)


@pytest.mark.optimized
def test_negative_binomial_by_its_mean_reaches_the_poisson():
    k, mean = np.float32([[0], [3], [40]]), np.float32([2.5, 2.5, 2.5, 2.5, 0])
    concentration = np.float32([1e-4, 1e3, 1e9, np.inf, 2])

    def log_prob(k, mean, concentration):
        return pj.NegativeBinomial2(mean, concentration).log_prob(k)

    def exact(k, m, r):
        ways = mp.loggamma(r + k) - mp.loggamma(r) - mp.loggamma(k + 1)
        return ways + r * mp.log(r / (r + m)) + k * mp.log(m / (r + m))

    run = jax.jit(jax.numpy.vectorize(jax.value_and_grad(log_prob, (1, 2))))
    value, (in_mean, in_concentration) = jax.device_get(run(k, mean, concentration))
    with mp.workdps(50):
        for i, j in np.ndindex(3, 3):
            at = [mp.mpf(float(a)) for a in (k[i, 0], mean[j], concentration[j])]
            expected = [float(mp.diff(exact, at, n)) for n in [(0, 0, 0), (0, 1, 0), (0, 0, 1)]]
            assert_allclose([value[i, j], in_mean[i, j], in_concentration[i, j]], expected, 2e-5)
    assert_allclose(value[:, 3:], stats.poisson.logpmf(k, mean[3:]), rtol=1e-6)
    assert_allclose(in_mean[:, 3:], np.hstack([k / 2.5 - 1, [[-1], [0], [0]]]), rtol=1e-6)
    assert_array_equal(in_concentration[:, 3:], 0)


@pytest.mark.slow
def test_skellam_with_a_rate_of_zero_is_a_poisson():
    k = np.float32([-1, 0, 2, 30])

    def methods(rate):
        d = pj.Skellam(4.0, rate)
        return d.log_prob(k), d.log_sf(k)

    (log_prob, log_sf), (slope, _) = jax.jit(lambda: jax.jvp(methods, (0.0,), (1.0,)))()
    assert_allclose(
        [log_prob, log_sf], [stats.poisson.logpmf(k, 4), stats.poisson.logsf(k, 4)], 1e-5
    )
    assert_allclose(slope[1:], 4 / (k[1:] + 1) - 1, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("family", "reference", "members"),
    [
        (pj.Zipf, stats.zipf, [[1.8], [2.5], [9]]),
        (
            pj.Hypergeometric,
            stats.hypergeom,
            [(40, 20, 20), (40, 33, 35), (100, 70, 60), (1000, 12, 400), (10**6, 500, 10**5)],
        ),
    ],
)
def test_rejection_samplers_follow_the_law(family, reference, members):
    n, parameters, k = 100_000, np.transpose(members), np.arange(100)[:, None]
    x, twin = np.asarray(family(*parameters).sample(KEY, n)), reference(*parameters)
    observed = np.transpose([np.bincount(np.minimum(column, 100), minlength=101) for column in x.T])
    expected = n * twin.pmf(k)
    assert (np.abs(observed[:100] - expected) <= 5 * np.sqrt(expected) + 2 * (expected > 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SkewNormal", "Rice", "Horseshoe", "Zipf", "Tweedie"])
def test_float64_has_enough_terms(name):
    case, x = (CASES | DERIVED)[name], np.array([1.0, 3, 4, 12])
    twin = case.reference(*case.example)
    with jax.enable_x64():
        got = jax.jit(lambda d: (d.log_prob(x), d.sf(x)))(case.make(*case.example))
    density = twin.logpmf if name == "Zipf" else twin.logpdf
    assert_allclose(got, [density(x), twin.sf(x)], rtol=1e-9)


def test_the_edge_bins_of_pixels_take_the_tails():
    d = pj.DiscretizedLogisticMixture([0.0, 0.0], [-900.0, 7.0], [1.0, 1e-3], low=-3, high=6)
    assert_allclose(
        jax.jit(d.log_prob)(np.array([-3, 0, 6, 7])),
        [np.log(0.5), np.log((1 - 1 / np.e) / 2) - 899.5, np.log(0.5), -np.inf],
        1e-6,
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pj.Tweedie(1, 1, 2), r"Tweedie: power must be in \(1, 2\), got 2"),
        (lambda: pj.Tweedie(mean=0, dispersion=1, power=1.5), "mean must be positive.*got 0"),
        (lambda: pj.Hypergeometric(5, 2, 6), "num_draws must be at most population, got 6"),
        (lambda: pj.DiscretizedLogisticMixture([0], [1, 2], [1, 2]), "components .* 1, 2 and 2"),
        (lambda: pj.DiscretizedLogisticMixture([0], [1], [1], 0, 1.5), "integers .* got 0 and 1.5"),
    ],
)
def test_invalid_parameters_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
