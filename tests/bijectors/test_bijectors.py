import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import probjax as pj
from probjax import constraints
from probjax.bijectors import Affine, Bijector, Compose, Exp, Sigmoid, Tanh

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
    assert b.inv.inv is b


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
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()
