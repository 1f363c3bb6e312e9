import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import probjax as pj
from probjax.bijectors import Affine, Exp, Tanh

KEY = jax.random.key(0)
INF = np.inf
HALVES = pj.Categorical(probs=[0.5, 0.5])


def agree(got, expected, rtol=1e-4):
    for name, value in expected.items():
        atol = 1e-5 if name in ("log_prob", "entropy") else 1e-30
        assert_allclose(got[name], value, 1e-5 if name == "log_prob" else rtol, atol, err_msg=name)


def evaluate(d, **arguments):
    def run(d):
        return {m: getattr(d, m)(*[x] * (x is not None)) for m, x in arguments.items()}

    return jax.jit(run)(d)


def test_transformed_swaps_tails_where_decreasing():
    d = pj.TransformedDistribution(pj.Normal(0.2, 0.5), [Exp(), Affine(0.0, [2.0, -2.0])])
    ref, x, p = stats.lognorm(0.5, scale=2 * np.exp(0.2)), np.array([90.0, -90.0]), 1e-9
    expected = {
        "log_prob": [ref.logpdf(90)] * 2,
        "cdf": [ref.cdf(90), ref.sf(90)],
        "sf": [ref.sf(90), ref.cdf(90)],
        "log_cdf": [ref.logcdf(90), ref.logsf(90)],
        "log_sf": [ref.logsf(90), ref.logcdf(90)],
        "icdf": [ref.ppf(p), -ref.isf(p)],
        "isf": [ref.isf(p), -ref.ppf(p)],
    }
    agree(evaluate(d, **{m: p if m[0] == "i" else x for m in expected}), expected)
    assert np.all(d.log_prob(-x) == -INF)


def test_transformed_survives_vmap_and_indexing_and_has_affine_moments():
    def make(loc):
        return pj.TransformedDistribution(pj.Exponential(2.0), Affine(loc, [1.0, -4.0]))

    d = jax.vmap(make)(jnp.arange(3.0))
    assert d.batch_shape == (3, 2)
    expected = {"mean": [2.5, 0], "variance": [0.25, 4], "entropy": 1 + np.log([0.5, 2])}
    agree(evaluate(d[2], **dict.fromkeys(expected)), expected)
    slope = jax.jit(jax.grad(lambda loc: make(loc).icdf(0.3).sum()))(1.0)
    assert_allclose(slope, 2)


@pytest.mark.optimized
def test_saturated_samples_have_a_finite_log_prob():
    @jax.jit
    def run(scale):
        d = pj.TransformedDistribution(pj.Normal(2.0, 6.0), [Tanh(), Affine(0.0, scale)])
        x, fused = d.sample_and_log_prob(KEY, 2000)
        return x, fused, d.log_prob(x), d.log_prob(scale)

    x, fused, log_prob, at_bound = run(np.array([1.0, 0.7, -3.3], np.float32))
    assert np.isfinite([fused, log_prob]).all()
    assert_allclose(fused[abs(x) < 0.6], log_prob[abs(x) < 0.6], rtol=1e-5)
    assert np.all(at_bound == -INF)


NORMALS = np.array(  # loc, scale, low, high and a value
    [
        (0, 1, 18, 19.5, 18.25),
        (-1, 0.5, -1.25, INF, 2),
        (0, 1, -INF, INF, -12),
        (0, 1, 0, INF, 1e-12),
        (0, 1, -1e-4, 2e-4, 0),
        (-1e4, 1, 0, INF, 3e-4),
        (9, 1, -INF, 0, -1),
        (7, 1, -1, 0, -0.5),
        (0, 1, -5, 6, 5.5),
        (50, 1e-2, -1e-6, 0, -2e-7),
    ],
    np.float32,
)


def exact_truncated_normal(loc, scale, low, high, x):
    def mass(a, b):
        return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)

    a, b, z = ((v - loc) / scale for v in (low, high, x))
    total = mass(a, b)
    first, second = (
        sum(s * v**k * mp.npdf(v) for s, v in ((1, a), (-1, b)) if mp.isfinite(v)) / total
        for k in (0, 1)
    )
    return {
        "log_prob": mp.log(mp.npdf(z) / scale / total),
        "cdf": mass(a, z) / total,
        "sf": mass(z, b) / total,
        "log_cdf": mp.log(mass(a, z) / total),
        "log_sf": mp.log(mass(z, b) / total),
        "mean": loc + scale * first,
        "variance": scale**2 * (1 + second - first**2),
        "entropy": mp.log(mp.sqrt(2 * mp.pi * mp.e) * scale * total) + second / 2,
    }


@mp.workdps(80)
def exact_table(rows):
    found = [exact_truncated_normal(*map(mp.mpf, row)) for row in rows.tolist()]
    return {name: np.array([float(row[name]) for row in found]) for name in found[0]}


@pytest.mark.optimized
def test_truncated_normal_in_far_tails_and_on_short_intervals():
    expected, x = exact_table(NORMALS), NORMALS[:, 4]
    arguments = {m: None if m in ("mean", "variance", "entropy") else x for m in expected}
    agree(evaluate(pj.TruncatedNormal(*NORMALS.T[:4]), **arguments), expected)


@pytest.mark.slow
@pytest.mark.optimized
def test_truncated_normal_quantiles_bracket_the_level():
    levels = np.array([1e-30, 1e-9, 1e-3, 0.02, 0.4, 0.9], np.float32)
    found = np.asarray(pj.TruncatedNormal(*NORMALS.T[:4]).icdf(levels[:, None]))
    for level, x in zip(levels, found, strict=True):
        slack = 1e-5 * np.minimum(abs(x), x - NORMALS[:, 2]) + 4 * np.spacing(abs(x))
        slack += 1e-6 * level * np.minimum(NORMALS[:, 3] - NORMALS[:, 2], 1) * (NORMALS[:, 0] == 0)
        under, over = (
            exact_table(np.c_[NORMALS[:, :4], np.clip(v, *NORMALS.T[2:4])])["cdf"]
            for v in (x - slack, x + slack)
        )
        assert np.all((under <= level) & (level <= over)), (level, under, over)


@pytest.mark.slow
@pytest.mark.optimized
def test_truncated_normal_gradients_with_infinite_and_far_bounds():
    rows = np.array([(0.5, 1.75, -1, INF, 2), (0, 1, 18, 19.5, 18.25), (1, 2, -INF, 0.5, -1)])

    def run(row):
        d = pj.TruncatedNormal(*row[:4])
        return {"log_prob": d.log_prob(row[4]), "mean": d.mean(), "variance": d.variance()}

    for name, got in jax.jit(jax.vmap(jax.jacrev(run)))(rows).items():
        steps = 1e-6 * np.eye(5)
        expected = [
            (exact_table(rows + h)[name] - exact_table(rows - h)[name]) / 2e-6 for h in steps
        ]
        assert_allclose(got, np.transpose(expected), rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.optimized
def test_truncated_in_a_tail_and_on_a_short_interval():
    rows = NORMALS[[0, 1, 3, 4]]
    d, x = pj.Truncated(pj.Normal(*rows.T[:2]), *rows.T[2:4]), rows[:, 4]
    got, expected = evaluate(d, log_prob=x, log_cdf=x, isf=0.25), exact_table(rows)
    assert_allclose(got["log_prob"], expected["log_prob"], rtol=2e-5)
    assert_allclose(got["log_cdf"], expected["log_cdf"], rtol=1e-4)
    assert_allclose(exact_table(np.c_[rows[:, :4], got["isf"]])["sf"], 0.25, rtol=1e-4)


def test_discrete_bounds_are_inclusive():
    base, k = pj.Geometric(probs=0.3), np.arange(7)
    mass = np.where((k >= 2) & (k <= 5), 0.3 * 0.7**k, 0)
    expected = {"prob": mass / mass.sum(), "cdf": mass.cumsum() / mass.sum(), "icdf": 3}
    agree(evaluate(pj.Truncated(base, 1.5, 5), prob=k, cdf=k, icdf=0.5), expected)
    mass[2], mass[5] = 1 - 0.7**3, 0.7**5
    agree(evaluate(pj.Censored(base, 2, 5), prob=k, cdf=k), {"prob": mass, "cdf": mass.cumsum()})


def test_censored_has_the_tails_as_atoms():
    d, x, ref = pj.Censored(pj.Normal(), -1.0, 20.0), np.array([-2, -1, 0.5, 20]), stats.norm
    expected = {
        "log_prob": [-INF, ref.logcdf(-1), ref.logpdf(0.5), ref.logsf(20)],
        "cdf": [0, ref.cdf(-1), ref.cdf(0.5), 1],
        "icdf": -1,
    }
    agree(evaluate(d, log_prob=x, cdf=x, icdf=0.1), expected)
    assert abs((d.sample(KEY, 10_000) == -1).mean() - ref.cdf(-1)) < 0.02


def test_zero_inflated_continuous_has_a_mass_at_zero():
    def run(rate):
        d = pj.ZeroInflated(pj.Exponential(rate), gate_logits=np.log(1 / 3))
        x = np.array([0.0, 1.0])
        return {"prob": d.prob(x), "cdf": d.cdf(x), "icdf": d.icdf([0.1, 0.625])}

    got, slopes = jax.jit(lambda rate: jax.jvp(run, (rate,), (1.0,)))(2.0)
    tail, median = 0.75 * np.exp(-2), np.log(2) / 2
    agree(got, {"prob": [0.25, 2 * tail], "cdf": [0.25, 1 - tail], "icdf": [0, median]})
    agree(slopes, {"icdf": [0, -median / 2]})


def test_zero_inflated_has_a_slope_at_a_gate_of_zero():
    def log_prob(gate):
        return pj.ZeroInflated(pj.Geometric(probs=0.2), gate=gate).log_prob([0, 3])

    assert_allclose(jax.jit(jax.jacrev(log_prob))(0.0), [4, -1], rtol=1e-5)


def test_mixture_of_different_supports():
    d, x = pj.Mixture(HALVES, [pj.Normal([0.0, 1.0]), pj.Exponential(2.0)]), np.array([-30, 0.5])
    a, b = stats.norm([0, 1]), stats.expon(scale=0.5)
    expected = {
        "log_prob": np.logaddexp(a.logpdf(x), b.logpdf(x)) - np.log(2),
        "log_cdf": np.logaddexp(a.logcdf(x), b.logcdf(x)) - np.log(2),
        "mean": [0.25, 0.75],
        "variance": 0.6875,
    }
    agree(evaluate(d, log_prob=x, log_cdf=x, mean=None, variance=None), expected)
    assert d[1].batch_shape == ()


def test_a_mixture_of_one_family_follows_the_supports_of_its_components():
    counts = pj.MixtureSameFamily(HALVES, pj.Multinomial([2, 3], probs=[0.25, 0.75]))
    assert_allclose(counts.prob([[1, 1], [0, 3], [0, 1]]), [3 / 16, 27 / 128, 0], rtol=1e-5)
    clipped = pj.MixtureSameFamily(HALVES, pj.Censored(pj.Normal(), low=[0.0, -1.0]))
    got = evaluate(clipped, prob=np.array([0.0, -1.0]), icdf=0.4)
    agree(got, {"prob": [0.25, stats.norm.cdf(-1) / 2], "icdf": 0})
    heavy = pj.MixtureSameFamily(HALVES, pj.Pareto(1.0, [0.5, 3.0]))
    assert heavy.variance() == INF


def test_a_mask_leaves_the_tails_alone():
    d, x = pj.Masked(pj.Exponential(2.0), [True, False]), 0.75
    agree(evaluate(d, sf=x, isf=np.exp(-1.5)), {"sf": [np.exp(-1.5)] * 2, "isf": [x, x]})


def test_masked_values_reach_neither_result_nor_gradient():
    def log_prob(rate):
        d = pj.Masked(pj.Exponential(rate), [True, False, False])
        return pj.Independent(d, 1).log_prob([2.0, np.nan, -1.0])

    assert_allclose(jax.jit(jax.value_and_grad(log_prob))(1.0), [-2, -1])


def test_joint_over_a_nested_pytree():
    def make(loc):
        vector = pj.Independent(pj.Normal(loc * jnp.ones(2)), 1)
        return pj.Joint({"a": vector, "b": [pj.Joint((pj.Bernoulli(probs=0.25),)), pj.Normal()]})

    @jax.jit
    def run(locs):
        d = jax.vmap(make)(locs)[1:]
        x, fused = d.sample_and_log_prob(KEY, 4)
        kl = pj.kl_divergence(d, make(0.0))
        return x, d.sample(KEY, 4), fused, d.log_prob(x), d.mean(), d.entropy(), kl

    x, again, fused, log_prob, mean, entropy, kl = run(np.arange(3.0))
    assert x["a"].shape == (4, 2, 2)
    jax.tree.map(assert_allclose, x, again)
    expected = stats.norm([[1], [2]]).logpdf(x["a"]).sum(-1) + stats.norm.logpdf(x["b"][1])
    assert_allclose(
        [fused, log_prob], [expected + stats.bernoulli(0.25).logpmf(x["b"][0][0])] * 2, 1e-5
    )
    assert_allclose(mean["b"][0][0], [0.25, 0.25])
    assert_allclose(entropy, 3 * stats.norm.entropy() + stats.bernoulli(0.25).entropy(), 1e-5)
    assert_allclose(kl, [1, 4], 1e-5)


def test_kl_of_truncated_normals_against_quadrature():
    def frozen(loc, scale, low, high):
        return stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)

    def exact(p, q):
        a, b = frozen(*p), frozen(*q)
        f = lambda x: a.pdf(x) * (a.logpdf(x) - b.logpdf(x))  # noqa: E731
        return integrate.fixed_quad(f, p[2], min(p[3], 15), n=80)[0]

    ps = [(0, 1, -1, 2), (0, 1, 10, INF), (0, 1, -1, 2), (0, 1, -1, 2)]
    qs = [(1, 0.3, -2, INF), (1, 2, 9, INF), (2**-7, 1, -1, 2), (0.1, 1, -1.5, 2.5)]
    p, q = (
        pj.TruncatedNormal(*np.transpose([*rows, last]))
        for rows, last in ((ps, qs[0]), (qs, ps[0]))
    )
    assert_allclose(pj.kl_divergence(p, q), [*map(exact, ps, qs), INF], rtol=1e-4)
    p, q = pj.TruncatedNormal(low=0.0), pj.Normal()
    both = jax.jit(lambda p, q: (pj.kl_divergence(p, q), pj.kl_divergence(q, p)))(p, q)
    assert_allclose(both, [np.log(2), INF], rtol=1e-5)


def test_kl_of_wrappers():
    p, q = pj.Normal(1.0), pj.Normal()
    moved = pj.TransformedDistribution(p, [Affine([1.0, 2.0]), Exp()])
    kl = pj.kl_divergence(moved, pj.TransformedDistribution(q, [Affine(1.0), Exp()]))
    assert_allclose(kl, [0.5, 2])
    with pytest.raises(NotImplementedError, match="must share a bijector"):
        pj.kl_divergence(moved, pj.TransformedDistribution(q, pj.bijectors.Softplus()))
    masked = pj.Masked(p, [1, 0, 0]), pj.Masked(q, [1, 0, 1])
    assert_allclose(jax.jit(pj.kl_divergence)(*masked), [0.5, 0, np.nan])
    with pytest.raises(ValueError, match="must have the same mask"):
        pj.kl_divergence(*masked)
    others = [pj.Deterministic(1.0), q, pj.Bernoulli(probs=0.5)]
    kl = jax.jit(lambda p: [pj.kl_divergence(p, q) for q in others])(pj.Deterministic([1.0, 2.0]))
    assert_allclose(kl, [[0, INF], [INF, INF], [np.log(2), INF]], rtol=1e-6)


def test_joint_does_not_repeat_a_variable_for_each_of_another():
    mu, z = pj.Normal(0.0, 5.0), pj.Normal(jnp.zeros(8), 1.0)
    with pytest.raises(ValueError, match=r"\['mu'\] \(\) and parts\['z'\] \(8,\).*Independent"):
        pj.Joint({"mu": mu, "z": z})
    with pytest.raises(ValueError, match="same batch shape"):
        pj.Joint([pj.Joint([mu.reshape(1)]), z])
    log_prob = pj.Joint({"mu": mu, "z": pj.Independent(z, 1)}).log_prob({"mu": 1, "z": np.ones(8)})
    assert_allclose(log_prob, stats.norm(0, 5).logpdf(1) + 8 * stats.norm.logpdf(1), 1e-6)
    assert pj.Joint({"mu": mu.broadcast_to(8), "z": z}).batch_shape == (8,)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pj.TransformedDistribution(pj.Poisson(1.0), Exp()), ValueError, "continuous"),
        (lambda: pj.TransformedDistribution(pj.Normal(), jnp.exp), TypeError, "probjax bijector"),
        (
            lambda: pj.TransformedDistribution(pj.Normal(), Exp()).mode(),
            NotImplementedError,
            "affine",
        ),
        (lambda: pj.TruncatedNormal(0, 1, 2, 2), ValueError, "high must be greater than low"),
        (lambda: pj.Truncated(pj.Exponential(1.0), -2, -1), ValueError, "must overlap"),
        (lambda: pj.Censored(pj.Independent(pj.Normal([0, 0]), 1)), ValueError, "univariate"),
        (lambda: pj.ZeroInflated(pj.Poisson(1.0)), ValueError, "exactly one of gate"),
        (lambda: pj.Masked(pj.Normal(), 2), ValueError, "mask must be 0 or 1"),
        (lambda: pj.Mixture(HALVES, [pj.Normal()]), ValueError, "each of the 2 classes"),
        (lambda: pj.Mixture(HALVES, [pj.Normal(), pj.Poisson(1.0)]), ValueError, "all discrete"),
        (lambda: pj.Joint({"a": 1.0}), TypeError, r"parts\['a'\] must be a probjax distribution"),
        (lambda: pj.Joint({"a": pj.Normal()}).log_prob({"b": 1.0}), ValueError, "the structure"),
        (lambda: pj.Joint([pj.Normal()]).cdf([1.0]), NotImplementedError, "pytrees"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()
