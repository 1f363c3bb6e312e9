import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose

import probjax as pj
from probjax import bijectors as bj
from probjax import constraints as c
from probjax.bijectors import biject_to, transform_to
from tests.bijectors.cases import CASES
from tests.distributions.examples import EXAMPLES

# A set, and the shape of a member.
SETS = {
    "intervals": (
        c.open_interval([0, 1e6, -inf, -inf, -3e38, 0], [1, inf, -5, inf, 3e38, inf]),
        (6,),
    ),
    "simplex": (c.simplex, (5,)),
    "ordered": (c.ordered, (5,)),
    "lower_cholesky": (c.lower_cholesky, (3, 3)),
    "corr_cholesky": (c.corr_cholesky, (4, 4)),
    "positive_definite": (c.positive_definite, (4, 4)),
    "corr_matrix": (c.corr_matrix, (4, 4)),
    "zero_sum": (c.zero_sum(2), (3, 4)),
    "independent": (c.independent(c.less_than(0), 2), (2, 3)),
    "cat": (c.cat([c.simplex, c.positive, c.real], [3, 2, 1]), (6,)),
    "stack": (c.stack([c.lower_triangular, c.lower_cholesky]), (2, 2, 2)),
}
NO_BIJECTION = {
    "simplex, by softmax": (c.simplex, (5,)),
    "sphere": (c.sphere, (2,)),
    "nonzero": (c.nonzero, ()),
    "invertible": (CASES["LULinear"][0].arg_constraints["upper"], (2, 2)),
}
EXTREMES = [0, 1, 20, 100, 1e4, 1e20, 3e38]


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SETS | NO_BIJECTION)
def test_extreme_inputs_land_inside(name, dtype):
    constraint, shape = (SETS | NO_BIJECTION)[name]
    onto, rng = biject_to if name in SETS else transform_to, np.random.default_rng(0)
    shape = (2000, *onto(constraint).inverse_shape(shape))
    x = (rng.choice(EXTREMES, shape) * rng.choice([-1, 1], shape)).astype(jnp.dtype(dtype))

    @jax.jit
    def run(constraint, x):  # The bounds are traced.
        y, pull_back = jax.vjp(onto(constraint), x)
        return constraint.check(y), *pull_back(jnp.ones_like(y))

    inside, gradient = run(constraint, x)
    assert inside.all()
    assert not jnp.isnan(gradient).any()


@pytest.mark.optimized
def test_half_precision_overflow_stays_positive_definite():
    x = np.array([[6e4, -6e4, 6e4], [-6e4, 1, 20], [0, 200, 0]], np.float16)
    assert jax.jit(lambda x: c.positive_definite.check(bj.PositiveDefinite()(x)))(x).all()


def members(name):
    """Each continuous set that an example names, with the shape and type of a member."""
    if name in CASES:
        b = CASES[name][0]
        return [(set_, getattr(b, n).shape) for n, set_ in b.arg_constraints.items()]
    d = EXAMPLES[name]
    pairs = [(set_, vars(d)[n].shape) for n, set_ in d.arg_constraints.items()]
    return pairs + [(d.support, d.batch_shape + d.event_shape)] * (name != "Deterministic")


@pytest.mark.slow
def test_every_support_and_parameter_has_a_map():
    seen = {}
    for name in [*EXAMPLES, *CASES]:
        for constraint, shape in members(name):
            if not constraint.is_discrete:
                seen[str(constraint), len(shape)] = constraint, shape

    def check(constraint, shape):
        b = transform_to(constraint)
        y = b(np.random.default_rng(0).normal(size=b.inverse_shape(shape)))
        return constraint.check(y).all() & jnp.allclose(b(b.inverse(y)), y, atol=1e-5)

    results = jax.jit(lambda: {key: check(*member) for key, member in seen.items()})()
    assert len(results) > 30
    assert [key for key, ok in results.items() if not ok] == []


def test_gradients_reach_finite_bounds_and_skip_infinite_ones():
    def total(low, high):
        return sum(biject_to(c.interval(low, high)).forward_and_log_det(0.0)).sum()

    low, high = jnp.array([0, 0, -inf, -inf]), jnp.array([2, inf, 2, inf])
    by_low, by_high = jax.jit(jax.grad(total, (0, 1)))(low, high)
    assert_allclose([by_low, by_high], [[0, 1, 0, 0], [1, 0, 1, 0]], atol=1e-6)


@pytest.mark.optimized
def test_the_ends_of_a_closed_set_survive_the_round_trip():
    b = transform_to(c.interval(0.0, [1.0, 1.0, inf, inf]))
    assert b(b.inverse([0, 1, 0, inf])).tolist() == [0, 1, 0, inf]


@pytest.mark.parametrize(
    ("d", "dimension"),
    [
        (pj.Dirichlet([2.0, 3.0, 1.5]), 2),
        (pj.LKJCholesky(2, 1.5), 1),
        (pj.Wishart(4.0, [[2.0]]), 1),
    ],
)
def test_a_density_pulled_back_from_a_thin_set_integrates_to_one(d, dimension):
    free = pj.TransformedDistribution(d, biject_to(d.support).inv)
    grid = np.stack(np.meshgrid(*[np.linspace(-12, 12, 97)] * dimension), -1)
    assert_allclose(np.sum(np.exp(free.log_prob(grid))) / 4**dimension, 1, rtol=1e-4)


def test_users_register_their_own():
    class Negative(c.Constraint):
        def check(self, x):
            return x < 0

    with pytest.raises(NotImplementedError, match=r"Add one with biject_to\.register"):
        biject_to(Negative())

    @biject_to.register(Negative)
    def _(constraint):
        return bj.Compose([bj.Exp(), bj.Affine(0, -1)])

    assert transform_to(c.independent(Negative(), 1))([0.0]).tolist() == [-1]

    scale = c.greater_than(0)
    transform_to.register(scale, lambda _: bj.Softplus())
    maps = transform_to(scale), biject_to(scale), transform_to(c.positive)
    assert [type(b) for b in maps] == [bj.Softplus, bj.Interval, bj.Interval]


@pytest.mark.parametrize(
    ("constraint", "error", "message"),
    [
        (c.boolean, ValueError, "constraint must be continuous"),
        (c.independent(c.integer_interval(0, 3), 1), ValueError, "must be continuous"),
        (c.cat([c.real, c.one_hot], [1, 2]), ValueError, "must be continuous"),
        (c.sphere, NotImplementedError, "transform_to gives a map"),
        (c.dependent, ValueError, "depends on other values"),
        (c.interval(1.0, 1.0), ValueError, "high must be greater than low"),
        ("positive", TypeError, "must be a probjax constraint"),
    ],
)
def test_sets_without_a_map(constraint, error, message):
    with pytest.raises(error, match=message):
        biject_to(constraint)
