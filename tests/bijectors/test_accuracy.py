"""Float32 values, log-determinants and slopes against mpmath, out to saturation."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import fft, special, stats

from probjax import bijectors as bj

TINY, LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
SIZES = np.array([1e-30, 1e-6, 1e-3, 0.1, 0.7, 1, 3, 9, 20, 40, 80, 200, 1e4, 1e20], np.float32)
LINE = np.concatenate([-SIZES[::-1], SIZES])
UNIT = np.array([1e-30, 1e-6, 0.1, 0.4999, 0.5001, 0.9, 1 - 1e-6], np.float32)


def logistic_slope(x):
    return 1 / (2 * mp.cosh(x / 2)) ** 2


def sinh_arcsinh(skewness, tailweight):
    def inner(x):
        return (mp.asinh(x) + skewness) * tailweight

    return lambda x: mp.sinh(inner(x)), lambda x: tailweight * mp.cosh(inner(x)) / mp.hypot(1, x)


def soft_clip(low, high):
    def value(x):
        return low + mp.log1p(mp.exp(x - low)) - mp.log1p(mp.exp(x - high)) if x < 1e3 else high

    def slope(x):
        return -mp.expm1(low - high) / (1 + mp.exp(low - x)) / (1 + mp.exp(x - high))

    return value, slope


CASES = {
    "BoxCox": (
        bj.BoxCox(2**-9),
        SIZES,
        lambda x: (x**2**-9 - 1) * 2**9,
        lambda x: x ** (2**-9 - 1),
    ),
    "SoftClip": (bj.SoftClip(0, 2**-10), LINE[LINE > -80], *soft_clip(0, 2**-10)),
    "wide SoftClip": (
        bj.SoftClip(-(2**20), 40),
        LINE[2:],
        lambda x: 40 - mp.log1p(mp.exp(40 - x)),
        soft_clip(-(2**20), 40)[1],
    ),
    "Exp": (bj.Exp(), LINE[LINE < 88], mp.exp, mp.exp),
    "Sigmoid": (bj.Sigmoid(), LINE, lambda x: 1 / (1 + mp.exp(-x)), logistic_slope),
    "logit": (bj.Sigmoid().inv, UNIT, lambda p: mp.log(p / (1 - p)), lambda p: 1 / (p * (1 - p))),
    "Tanh": (bj.Tanh(), LINE, mp.tanh, lambda x: mp.sech(x) ** 2),
    "arctanh": (bj.Tanh().inv, -UNIT, mp.atanh, lambda y: 1 / (1 - y * y)),
    "Softplus": (
        bj.Softplus(),
        LINE,
        lambda x: mp.log1p(mp.exp(x)),
        lambda x: 1 / (1 + mp.exp(-x)),
    ),
    "Softplus.inv": (
        bj.Softplus().inv,
        SIZES,
        lambda y: mp.log(mp.expm1(y)),
        lambda y: -1 / mp.expm1(-y),
    ),
    "Power": (bj.Power(0.5), SIZES, mp.sqrt, lambda x: 1 / (2 * mp.sqrt(x))),
    "Power.inv": (bj.Power(-4).inv, SIZES, lambda y: y**-0.25, lambda y: -(y**-1.25) / 4),
    "SinhArcsinh": (bj.SinhArcsinh(0.5, 0.75), LINE, *sinh_arcsinh(0.5, 0.75)),
    "SinhArcsinh.inv": (bj.SinhArcsinh(0.5, 2).inv, LINE, *sinh_arcsinh(-1, 0.5)),
    "Interval": (
        bj.Interval(-3, 0),
        LINE,
        lambda x: -3 / (1 + mp.exp(x)),
        lambda x: 3 * logistic_slope(x),
    ),
    "Interval.inv": (
        bj.Interval(0, 4).inv,
        4 * UNIT,
        lambda y: mp.log(y / (4 - y)),
        lambda y: 4 / (y * (4 - y)),
    ),
    "Monotone.inv": (
        bj.Monotone(lambda x: -(x**3)).inv,
        SIZES,
        lambda y: -mp.cbrt(y),
        lambda y: -1 / (3 * mp.cbrt(y) ** 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_elementwise_maps(name):
    b, x, value, slope = CASES[name]

    @jax.jit
    def run(b, x):
        y, pull_back = jax.vjp(b, x)
        ones = jnp.ones_like(x)
        return y, b.log_det_jacobian(x), jax.jvp(b, (x,), (ones,))[1], *pull_back(ones)

    y, log_det, forward, reverse = run(b, x)
    with mp.workdps(80):
        exact = [(value(a), mp.log(abs(slope(a))), slope(a)) for a in map(mp.mpf, x.tolist())]
    exact = np.array(exact, float).T
    assert_allclose(y, exact[0], rtol=5e-6, atol=2 * TINY)
    assert_allclose(log_det, exact[1], rtol=1e-6, atol=5e-7)
    assert_allclose([forward, reverse], [exact[2]] * 2, rtol=1e-5, atol=2 * TINY)


def test_named_transforms_match_their_definitions():
    x, matrix = np.float32([0.3, -1.5, 2.0, 0.7, -0.2]), np.float32([[0.5, 1], [0, -2]])
    shares, rows, root = np.float32([0.2, 1e-6, 0.8]), x[:4].reshape(2, 2), 0.5**0.5
    haar = [[0.5] * 4 + [0], [0.5, 0.5, -0.5, -0.5, 0], [root, -root, 0, 0, 0]]
    haar += [[0, 0, root, -root, 0], [0, 0, 0, 0, 1]]

    @jax.jit
    def run(x):
        cutpoints = bj.SimplexToOrdered(2.0)(shares)
        return [
            (bj.DiscreteCosine()(x), bj.Haar()(x), bj.YeoJohnson(-0.7)(x)),
            bj.SoftmaxCentered()(x),
            bj.RecursiveLinear(matrix)(rows),
            bj.Planar(x, 2 * x, -1.0)(x / 7),
            bj.Householder([x, 0 * x])(x),
            jax.nn.sigmoid(cutpoints - 2),
        ]

    given = np.float64(x)
    expected = [
        (fft.dct(given, norm="ortho"), haar @ given, stats.yeojohnson(given, -0.7)),
        special.softmax([*given, 0]),
        [rows[0], matrix @ rows[0] + rows[1]],
        given / 7 + 2 * given * np.tanh(given @ given / 7 - 1),
        -given,
        shares.cumsum()[:2],
    ]
    for got, wanted in zip(run(x), expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def test_log_dets_are_finite_at_the_largest_floats():
    x = np.array([-LARGEST, LARGEST], np.float32)
    maps = [bj.Exp(), bj.Sigmoid(), bj.Softplus(), bj.SinhArcsinh(), bj.Interval(-LARGEST, LARGEST)]
    got = jax.jit(lambda maps, x: [b.log_det_jacobian(x) for b in maps])(maps, x)
    assert_allclose(got, [x, -abs(x), [-LARGEST, 0], [0, 0], -abs(x)], rtol=1e-6)


def test_vector_maps_keep_small_entries():
    x = np.array([30.0, -40.0, 20.0], np.float32)
    maps = [bj.StickBreaking(), bj.CorrCholesky(), bj.LowerCholesky()]

    @jax.jit
    def run(x):
        return [
            (b.inverse(b(x)), b.log_det_jacobian(x), b.inv.log_det_jacobian(b(x))) for b in maps
        ]

    # Far out, log sigmoid(-x) is -x, and log cosh x is |x| - log 2.
    stick = 3 * -(30 - np.log(3)) - 40 - np.log(2) - 20
    correlation = -(2 * 30 + 3 * 40 + 2 * 20 - 7 * np.log(2))
    for (back, log_det, inverse), exact in zip(run(x), [stick, correlation, 50], strict=True):
        assert_allclose(back, x, rtol=1e-6)
        assert_allclose([log_det, -inverse], exact, rtol=1e-6)
