"""The package's hand-written derivatives, under its own checks.

Left out are the rules that are no derivative of their own function: straight-through and implicit
gradients of draws, such as `reparameterize_angle`, and `_refuse_gradient`, which only raises.
"""

import jax
import numpy as np
import pytest

import probjax as pj
from probjax import special
from probjax.distributions._base.arithmetic import divide
from probjax.testing import check_backward, check_double_backward
from tests.marks import mostly_slow
from tests.moments.monte_carlo import fixed

A, B, P, X = np.float32([[0.4, 2.5, 30], [1.7, 0.6, 24], [0.2, 0.9, 0.55], [-2.5, 0.3, 1.2]])


def triangular(peak, p):
    d = pj.Triangular(low=-3.0, peak=peak, high=4.0)
    return d.log_cdf(p), d.icdf(p)


def recurrence(w, x):
    def cell(w, h, t):
        h = jax.numpy.tanh(w * h + x * t)
        return h, 1 - h**2

    def cell_grad(w, h, t, slope, dh):
        return dh * slope * h, dh * slope * w, None

    return pj.nn.recurrent(cell, w, P, X, cell_grad=cell_grad)


TWICE = {
    "max_pool": (lambda x: pj.nn.max_pool(x, 2) ** 3, [fixed(2, 5, 5, 2)]),
    "large max_pool": (lambda x: pj.nn.max_pool(x, 9, 2) ** 3, [fixed(1, 12, 12, 1)]),
    "recurrent": (recurrence, [P, X]),
    "positive_qr": (special.positive_qr, [fixed(4, 3)]),
    "cholesky": (special.cholesky, [fixed(3, 3) + 5 * np.eye(3, dtype=np.float32)]),
    "pivoted_lu": (lambda a: special.pivoted_lu(a)[:2], [fixed(3, 3)]),
    "solve_lower": (
        special.solve_lower,
        [fixed(3, 3) + 5 * np.eye(3, dtype=np.float32), fixed(2, 3, 2)],
    ),
    "divide": (divide, [X, A]),
    "softmax": (lambda x: pj.Categorical(logits=x).probs, [np.stack([X, A / 8])]),
    "log1mexp": (special.log1mexp, [-A]),
    "log_ndtr": (special.log_ndtr, [X]),
    "ndtri": (special.ndtri, [P]),
}
ONCE = TWICE | {
    "digamma_difference": (special.digamma_difference, [A, B]),
    "erfcx": (special.erfcx, [X]),
    "gammainc": (special.gammainc, [A, B]),
    "log_bessel_ive": (special.log_bessel_ive, [A, B]),
    "log_poisson": (special.log_poisson, [A, B]),
    "ndtri_exp": (special.ndtri_exp, [-A]),
    "Tanh": (pj.bijectors.Tanh().forward_and_log_det, [X]),
    "expect": (lambda a, low: pj.Logistic(0.0, a).expect(jax.numpy.square, low), [1 + P, X]),
    "Triangular": (triangular, [X, P]),
}


@pytest.mark.parametrize("name", mostly_slow(ONCE, ["max_pool", "log_ndtr"]))
def test_first_derivatives(name):
    f, inputs = ONCE[name]
    check_backward(jax.jit(f), inputs)


@pytest.mark.parametrize("name", mostly_slow(TWICE, ["recurrent"]))
def test_second_derivatives(name):
    f, inputs = TWICE[name]
    check_double_backward(jax.jit(f), inputs)
