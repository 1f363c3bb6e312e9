import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

from probjax import constraints as c

CASES = [
    (c.real, [0.0, -3e38], [inf, -inf, nan]),
    (c.extended_real, [0.0, inf, -inf], [nan]),
    (c.positive, [1e-30, 2], [0.0, -1.0, inf, nan]),
    (c.nonnegative, [0.0, 2], [-1e-30, inf, nan]),
    (c.unit_interval, [0.0, 1.0], [-0.1, 1.1, nan]),
    (c.boolean, [0, 1.0, True], [0.5, 2, -1, nan]),
    (c.nonnegative_integer, [0, 7.0], [-1, 0.5, inf, nan]),
    (c.interval(-inf, 2.0), [2.0, -1e30], [2.1]),
    (c.integer_interval(-2, 3), [-2, 3.0], [4, 0.5]),
    (c.greater_than(1e20), [2e20], [1e20]),
    (c.greater_than_eq(-1.0), [-1.0], [-1.1]),
    (c.simplex, [[0.1] * 10, [0, 1]], [[0.5, 0.501], [1.5, -0.5], [nan, 1]]),
    (c.weights, [[0.0, 3.0]], [[0.0, 0.0], [-1.0, 2.0], [inf, 1.0]]),
    (c.log_weights, [[-inf, 3.0]], [[-inf, -inf], [inf, 0.0], [nan, 0.0]]),
    (c.independent(c.positive, 2), [[[1.0, 2.0]]], [[[1.0, -2.0]]]),
    (c.open_interval(0, 1), [0.5], [0.0, 1.0]),
    (c.half_open_interval(0, 1), [0.0], [1.0]),
    (c.half_open_interval(0, 1, closed="high"), [1.0], [0.0]),
    (c.less_than(2), [1.9, -3e38], [2.0, -inf]),
    (c.less_than_eq(2), [2.0], [2.1, -inf]),
    (c.nonzero, [-1, 1e-30], [0.0, inf, nan]),
    (c.integer, [-3, 0.0], [0.5, inf, nan]),
    (c.positive_integer, [1], [0, 1.5]),
    (c.integer_open_interval(0, 2), [1], [0, 2]),
    (c.integer_half_open_interval(0, 1), [0], [1, 0.5]),
    (c.integer_half_open_interval(0, 1, closed="high"), [1], [0]),
    (c.integer_greater_than(2), [3], [2, 3.5]),
    (c.integer_greater_than_eq(2), [2], [1]),
    (c.integer_less_than(2), [1], [2, -inf]),
    (c.integer_less_than_eq(2), [2], [3]),
    (c.ordered, [[-1, 0, 2]], [[0, 0, 1], [0, 1, inf]]),
    (c.sphere, [[0.6, -0.8]], [[0.6, 0.7]]),
    (c.permutation, [[2, 0, 1]], [[0, 0, 2], [1, 2, 3]]),
    (c.lower_triangular, [[[0, 0], [1, -1]]], [[[1, 1], [0, 1]], [[nan, 0], [0, 1]]]),
    (c.lower_cholesky, [[[2, 0], [-1, 1]]], [[[1, 0], [1, 0]]]),
    (c.corr_cholesky, [[[1, 0], [-0.6, 0.8]]], [[[1, 0], [1, 1]]]),
    (c.positive_definite, [[[2, 1], [1, 2]]], [[[1, 2], [2, 1]], [[2, 1], [0, 2]]]),
    (c.corr_matrix, [[[1, -0.5], [-0.5, 1]]], [[[2, 1], [1, 2]], [[1, 2], [2, 1]]]),
    (c.zero_sum(), [[0.1, 0.2, -0.3], [0, 0, 0]], [[1e-9, 1e-9, 0], [inf, -inf, 0], [inf, 0, 0]]),
    (c.zero_sum(2), [[[1, -1], [-1, 1]]], [[[1, -1], [1, -1]], [[1, 1], [-1, -1]]]),
    (c.cat([c.simplex, c.less_than(0)], [2, 1]), [[0.5, 0.5, -1]], [[0.5, 0.5, 1], [1, 1, -1]]),
    (c.stack([c.simplex, c.ordered]), [[[1, 0], [2, 3]]], [[[2, 3], [1, 0]]]),
    (c.stack([c.boolean, c.positive], -1), [[0, 0.5]], [[0.5, 0.5]]),
]


@pytest.mark.parametrize(("constraint", "inside", "outside"), CASES, ids=[str(c[0]) for c in CASES])
def test_membership(constraint, inside, outside):
    @jax.jit
    def run(constraint, inside, outside):
        stand_ins = [constraint.feasible_like(x) for x in outside]
        return [[constraint.check(x) for x in xs] for xs in (inside, outside, stand_ins)]

    inside, outside, stand_ins = run(
        constraint, [np.array(x) for x in inside], [np.array(x, np.float32) for x in outside]
    )
    assert all(inside + stand_ins)
    assert not any(outside)


def test_check_keeps_the_batch_axes_and_broadcasts_bounds():
    assert c.simplex.check(jnp.ones((4, 0, 3)) / 3).shape == (4, 0)
    assert c.interval(0.0, jnp.array([1.0, 3.0])).check(2.0).tolist() == [False, True]
    pair = c.stack([c.real, c.greater_than([0, 2])])
    assert pair.check([0, 1]).tolist() == [True, False]
    assert pair.check(pair.feasible_like(jnp.zeros(2))).tolist() == [True, True]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: c.interval(2, 1), ValueError, "interval: low must be at most high"),
        (lambda: c.less_than("one"), TypeError, "high must be an array of real numbers"),
        (lambda: c.half_open_interval(0, 1, closed="left"), ValueError, "closed must be"),
        (lambda: c.independent(c.real, -1), ValueError, "ndims must be at least 0"),
        (lambda: c.simplex.check(1.0), ValueError, "must have at least 1 axes"),
        (lambda: c.cat([c.real], [2]).check([1.0]), ValueError, "cat: value must have size 2"),
        (lambda: c.stack([]), ValueError, "at least one entry"),
        (lambda: c.stack([float]), TypeError, "must be a probjax constraint"),
        (lambda: c.dependent.check(1.0), ValueError, "cannot be checked"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16])
def test_bounds_may_lie_beyond_the_type_of_a_value(dtype):
    assert c.integer_interval(-1, 65_540).check(np.array([0, 127], dtype)).all()
