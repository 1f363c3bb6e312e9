import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from probjax.bijectors import RationalQuadraticSpline as Spline

RNG = np.random.default_rng(0)


def by_the_paper(widths, heights, slopes, x):
    """Equations 4 and 5 of Durkan et al. in float64, on [-3, 3]."""
    xs, ys = (
        np.r_[0, np.cumsum(a, dtype=float)] / a.sum(dtype=float) * 6 - 3 for a in (widths, heights)
    )
    d, k = np.r_[1.0, slopes, 1.0], np.searchsorted(xs, x) - 1
    s, t = (ys[k + 1] - ys[k]) / (xs[k + 1] - xs[k]), (x - xs[k]) / (xs[k + 1] - xs[k])
    below = s + (d[k + 1] + d[k] - 2 * s) * t * (1 - t)
    y = ys[k] + (ys[k + 1] - ys[k]) * (s * t**2 + d[k] * t * (1 - t)) / below
    return y, s**2 * (d[k + 1] * t**2 + 2 * s * t * (1 - t) + d[k] * (1 - t) ** 2) / below**2


@jax.jit
def both_ways(raw, x):
    def run(raw, x):
        b = Spline.from_unconstrained(raw)
        return jnp.stack([*b.forward_and_log_det(x), *b.inverse_and_log_det(x)])

    return run(raw, x), jax.grad(lambda *args: run(*args).sum(), (0, 1))(raw, x)


@pytest.mark.optimized
def test_values_and_slopes_follow_the_paper():
    knots = [RNG.uniform(0.2, 3, size).astype(np.float32) for size in (8, 8, 7)]
    x = RNG.uniform(-3, 3, 500).astype(np.float32)
    y, slope = by_the_paper(*knots, x.astype(float))
    b = Spline(*knots)
    assert_allclose(b(x), y, atol=5e-6)
    assert_allclose(b.log_det_jacobian(x), np.log(slope), atol=1e-4)
    assert (np.abs(b.inverse(y) - x) * np.minimum(slope, 1)).max() < 2e-6


def test_zeros_give_the_identity():
    x = np.linspace(-4, 4, 300, dtype=np.float32)
    assert_allclose(both_ways(np.zeros((300, 14), np.float32), x)[0], [x, 0 * x] * 2, atol=1e-6)


def test_it_is_the_identity_outside_its_range_with_gradients():
    x = np.resize(np.array([-np.inf, -3e38, -3.5, -3, 3, 1e4, 3e38], np.float32), 300)
    values, (by_raw, by_x) = both_ways(RNG.normal(size=(300, 14)).astype(np.float32), x)
    assert np.array_equal(values, [x, np.zeros(300)] * 2)
    assert np.all(by_raw == 0)
    assert np.all(by_x == 2)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("scale", [5, 1e4, 1e37])
def test_any_output_of_a_network_gives_finite_values_and_gradients(scale):
    raw = (scale * RNG.normal(size=(300, 14))).astype(np.float32)
    results = both_ways(raw, np.linspace(-3, 3, 300, dtype=np.float32))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.slow
@pytest.mark.optimized
def test_extreme_knots_give_finite_values_and_gradients():
    knots = [RNG.choice([1e-30, 1e-5, 1, 1e20, 3e38], (300, n)).astype("f") for n in (4, 4, 3)]
    x = np.linspace(-3, 3, 300, dtype=np.float32)

    def total(b):
        return sum(a.sum() for a in (*b.forward_and_log_det(x), *b.inverse_and_log_det(x)))

    value, gradient = jax.jit(jax.value_and_grad(total))(Spline(*knots))
    assert np.isfinite(value)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(gradient))
