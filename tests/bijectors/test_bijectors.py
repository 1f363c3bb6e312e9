import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import probjax as pj
from probjax import bijectors as bj
from probjax import constraints
from probjax.bijectors import Affine, Bijector, Compose, Exp, Sigmoid, Tanh
from tests.bijectors.cases import CASES, LOWER, VARIANTS

X = np.array([0.1, 0.4, 0.9], np.float32)


class Running(Bijector):
    """Twice the running sum of a vector of 4, as a matrix."""

    domain = constraints.independent(constraints.real, 1)
    codomain = constraints.independent(constraints.real, 2)

    def forward_shape(self, shape):
        return (*shape[:-1], 2, 2)

    def inverse_shape(self, shape):
        return (*shape[:-2], 4)

    def _forward_and_log_det(self, x):
        return 2 * x.cumsum(-1).reshape(self.forward_shape(x.shape)), jnp.log(16.0)

    def _inverse_and_log_det(self, y):
        flat = y.reshape(self.inverse_shape(y.shape)) / 2
        return jnp.diff(flat, prepend=0.0), -jnp.log(16.0)


@pytest.mark.parametrize(
    ("b", "formula"),
    [
        (Affine(1, [2, -3, 4]), lambda x: 1 + np.array([2, -3, 4]) * x),
        (Exp(), np.exp),
        (Exp().inv, np.log),
        (Sigmoid(), lambda x: 1 / (1 + np.exp(-x))),
        (Tanh(), np.tanh),
        (Compose([]), lambda x: x),
        (Compose([Exp(), Affine(1.0, -2.0)]), lambda x: 1 - 2 * np.exp(x)),
        (Compose([Affine(0.0, -2.0), Sigmoid()]).inv, lambda x: np.log(1 / x - 1) / 2),
    ],
)
def test_values_round_trip_and_log_det(b, formula):
    @jax.jit
    def run(b):
        y, log_det = b.forward_and_log_det(X)
        slope = jax.jvp(b, (X,), (np.ones_like(X),))[1]
        inside = b.domain.check(X) & b.codomain.check(y)
        return y, log_det, *b.inverse_and_log_det(y), slope, b.sign, inside

    y, log_det, x, back, slope, sign, inside = run(b)
    assert_allclose(y, formula(X), rtol=1e-5)
    assert_allclose(x, X, rtol=1e-5)
    assert_allclose([log_det, -back], [np.log(np.abs(slope))] * 2, atol=1e-5)
    assert np.all(np.sign(slope) == sign)
    assert np.all(inside)


def test_the_inverse_of_the_inverse_is_the_same_object():
    b = Compose([Exp()])
    inverse = b.inv
    assert b.inv.inv is b
    assert inverse.inv.inv is inverse


@pytest.mark.parametrize("name", CASES | VARIANTS)
def test_shapes_and_types(name):
    b, shape = (CASES | VARIANTS)[name]
    empty, narrow = (0, *b.inverse_shape(b.forward_shape(shape))), jnp.bfloat16

    def run(b, x):
        y = b.inverse(b(x))
        return (y, b.log_det_jacobian(x)) if b.bijective else (y, y.sum(range(-b.event_dim, 0)))

    def narrowed(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, narrow)

    for given, dtype, expected in (
        (b, "int32", "float32"),
        (jax.tree.map(narrowed, b), narrow, narrow),
    ):
        y, log_det = jax.eval_shape(run, given, jax.ShapeDtypeStruct(empty, dtype))
        assert (y.shape, log_det.shape) == (empty, empty[: len(empty) - b.event_dim])
        assert y.dtype == log_det.dtype == expected


def test_python_numbers_and_indices_leave_the_precision_to_the_input():
    b = Compose([Affine(1, 2.0), bj.Permute([1, 0]), bj.biject_to(constraints.positive)])
    assert jax.eval_shape(b, jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "make",
    [
        lambda a: Compose([Affine(a), Affine(0, [1, 2, 3])]),
        lambda a: Compose([bj.SinhArcsinh(a), bj.TriangularLinear(a * LOWER), Affine(a).inv]),
        lambda a: bj.Independent(Affine(0, a), 1),
        lambda a: bj.Concatenate([Affine(0, a), Exp()], [2, 1]),
        lambda a: bj.Stack([Affine(a), Exp(), bj.Power(a)]),
    ],
)
def test_stacking_gives_a_batch_of_the_same_maps(make):
    @jax.jit
    def run(a):  # As many maps as entries, where a misplaced axis would go unnoticed.
        scanned = jax.lax.scan(lambda _, a: (None, make(a)), None, a)[1]
        each = jax.vmap(lambda a: make(a).forward_and_log_det(X))(a)
        return each, jax.vmap(make)(a).forward_and_log_det(X), scanned.forward_and_log_det(X)

    each, *stacked = run(jnp.array([0.5, 1.5, 2.0]))
    for results in stacked:
        for got, expected in zip(results, each, strict=True):
            assert_allclose(got, expected, rtol=1e-5, strict=True)


def test_a_factorised_matrix_is_the_same_map():
    matrix = np.array([[0.0, 2, 1], [1, 1, 0], [3, -1, 2]], np.float32)
    y, log_det = jax.jit(lambda m: bj.LULinear.from_matrix(m).forward_and_log_det(X))(matrix)
    assert_allclose(y, matrix @ X, rtol=1e-6)
    assert_allclose(log_det, np.linalg.slogdet(matrix)[1], rtol=1e-6)


def test_maps_that_are_not_bijective_still_map():
    assert Compose([bj.Abs(), bj.Softmax()])([-1, 1]).tolist() == [0.5, 0.5]


@pytest.mark.optimized
def test_log_dets_are_accurate_at_saturation():
    x = np.array([-200.0, 200.0])
    assert_allclose(Tanh().log_det_jacobian(x), np.log(4) - 400, rtol=1e-6)
    assert_allclose(Sigmoid().log_det_jacobian(x), -200, rtol=1e-6)


def test_a_composition_knows_its_domain_and_codomain():
    b = Compose([Affine(1.0, 1.0), Exp().inv, Tanh(), Affine(1.0, -2.0)])
    ends = jax.jit(lambda b: (b.domain.low, b.domain.high, b.codomain.low, b.codomain.high))(b)
    assert_allclose(ends, [-1, np.inf, -1, 3])


def test_mixed_event_ranks_and_a_change_of_shape():
    b = Compose([Tanh(), Running(), Affine(0.0, [1.0, 3.0])])
    d = pj.TransformedDistribution(pj.Normal(np.zeros((5, 4))), b)
    assert (b.event_dim, b.codomain.event_dim) == (1, 2)
    assert (d.batch_shape, d.event_shape, d[1:3].batch_shape) == ((5,), (2, 2), (2,))

    @jax.jit
    def run(x):
        y, log_det = b.forward_and_log_det(x)
        return log_det, b.inverse_and_log_det(y)[1], jax.jacfwd(b)(x), d.log_prob(y)

    x = np.array([0.1, -0.5, 0.3, 0.7], np.float32)
    log_det, back, jacobian, log_prob = run(x)
    expected = np.linalg.slogdet(jacobian.reshape(4, 4))[1]
    assert_allclose([log_det, -back], expected, rtol=1e-5)
    assert_allclose(log_prob, -(x**2).sum() / 2 - 2 * np.log(2 * np.pi) - expected, rtol=1e-5)


def test_a_traced_invalid_parameter_gives_nan():
    assert np.isnan(jax.jit(lambda s: Affine(1.0, s).forward_and_log_det(2.0))(0.0)).all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Affine(0.0, 0.0), ValueError, "Affine: scale must be finite and not zero"),
        (lambda: Affine([1, 2], [1, 2, 3]), ValueError, "must broadcast together"),
        (lambda: Affine("one"), TypeError, "loc must be an array of real numbers"),
        (lambda: Compose([Exp]), TypeError, r"bijectors\[0\] must be a probjax bijector"),
        (lambda: Compose(Exp()), TypeError, "must be a list"),
        (lambda: Running()(1.0), ValueError, "at least 1 axes"),
        (lambda: Running().sign, NotImplementedError, "not monotone"),
        (lambda: Affine([1, 2])(X), ValueError, r"must broadcast with batch shape \(2,\)"),
        (lambda: Compose([Affine([1, 2]), Affine(X)]), ValueError, "must broadcast together"),
        (lambda: bj.Abs().log_det_jacobian(1), ValueError, r"Abs\(\) is not bijective"),
        (lambda: Compose([bj.Softmax()]).inv.log_det_jacobian(X), ValueError, "not bijective"),
        (
            lambda: Compose([bj.StickBreaking(), Exp()]).log_det_jacobian(X),
            ValueError,
            "fewer degrees of freedom",
        ),
        (lambda: bj.CDF(pj.Poisson(1.0)), ValueError, "distribution must be continuous"),
        (lambda: bj.Concatenate([Exp()], [2])(X), ValueError, "must have size 2 on axis -1"),
        (lambda: bj.Concatenate([Exp()], [1, 2]), ValueError, "sizes must be a list of 1"),
        (lambda: bj.Concatenate([Affine(X)], [1])([1]), ValueError, "must not widen"),
        (lambda: bj.Independent(Exp(), -1), ValueError, "ndims must be at least 0"),
        (lambda: bj.LowerCholesky()([1, 2]), ValueError, "size of a triangle"),
        (lambda: bj.LULinear(LOWER, np.eye(2)), ValueError, "must have one size"),
        (lambda: bj.Monotone(lambda x: X * x), ValueError, "must give one number for one"),
        (lambda: bj.Permute([0, 0, 1]), ValueError, "integers from 0 to n - 1"),
        (lambda: bj.Permute([0, 1])(X), ValueError, r"must end in shape \(2,\), got \(3,\)"),
        (lambda: bj.Planar(X, [1, 2]), ValueError, "weight and direction must have one size"),
        (lambda: bj.RecursiveLinear([X]), ValueError, "transition_matrix must be square"),
        (lambda: bj.SoftClip(1, 0), ValueError, "high must be greater than low"),
        (lambda: bj.Power(0), ValueError, "exponent must be finite and not zero"),
        (lambda: bj.RationalQuadraticSpline(X, X, X), ValueError, "sizes K, K and K - 1"),
        (lambda: bj.RationalQuadraticSpline([1], [1], [], 2, 1), ValueError, "less than high"),
        (lambda: bj.RationalQuadraticSpline.from_unconstrained(X), ValueError, "size 3 K - 1"),
        (lambda: bj.Reshape(5, (2, -1)), ValueError, "must have the same size"),
        (lambda: bj.Stack([Exp()], axis=0), ValueError, "axis must be a negative integer"),
        (lambda: bj.Stack([bj.StickBreaking(), Exp()])([X, X]), ValueError, "results must fit"),
        (lambda: bj.TriangularLinear(LOWER.T), ValueError, "matrix must be .* lower triangular"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()
