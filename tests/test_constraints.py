import jax.numpy as jnp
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
]


@pytest.mark.parametrize(("constraint", "inside", "outside"), CASES, ids=[str(c[0]) for c in CASES])
def test_membership(constraint, inside, outside):
    assert all(constraint.check(jnp.asarray(x)).item() for x in inside)
    for x in outside:
        x = jnp.asarray(x, jnp.float32)
        assert not constraint.check(x).item()
        assert constraint.check(constraint.feasible_like(x)).item()


def test_check_keeps_the_batch_axes_and_broadcasts_bounds():
    assert c.simplex.check(jnp.ones((4, 0, 3)) / 3).shape == (4, 0)
    assert c.interval(0.0, jnp.array([1.0, 3.0])).check(2.0).tolist() == [False, True]
