"""Each inverse is checked by one Newton step on the reference, taken from its own answer."""

import numpy as np
import pytest

from tests.special import reference as ref
from tests.special.reference import mp
from tests.special.sweeps import Draws, as_float32, assert_close, evaluate, precisions, slack


def ndtr_point(d):
    return [d.probability()]


def gamma_point(d):
    return d.shape(), d.probability()


def beta_point(d):
    return d.shape(), d.shape(), d.probability()


def on_tails(tails, upper):
    """The logit of the probability, which keeps the digits of both tails."""

    def forward(*args):
        lower_log, upper_log = tails(*args)
        return upper_log - lower_log if upper else lower_log - upper_log

    return forward


def beta_tails(a, b, x):
    return ref.beta_tails(a, b, ref.logit(x))


def normal_tails(x):
    return ref.log_ndtr(x), ref.log_ndtr(-x)


# The domain, the function to invert, the open range of the answer, and the floor under its size.
CASES = {
    "ndtri": (ndtr_point, on_tails(normal_tails, False), (-np.inf, np.inf), 0),
    "gammaincinv": (gamma_point, on_tails(ref.gamma_tails, False), (1e-30, np.inf), 0),
    "gammainccinv": (gamma_point, on_tails(ref.gamma_tails, True), (1e-30, np.inf), 0),
    "betaincinv": (beta_point, on_tails(beta_tails, False), (1e-30, 0.999), 0),
    "betainccinv": (beta_point, on_tails(beta_tails, True), (1e-30, 0.999), 0),
    "betaincinv_logit": (beta_point, on_tails(ref.beta_tails, False), (-np.inf, np.inf), 1),
}


@pytest.mark.parametrize(("name", "dtype"), precisions(CASES, ["gammainccinv"], ["gammaincinv"]))
def test_root_and_gradient(name, dtype):
    domain, forward, (low, high), floor = CASES[name]
    args = as_float32(domain(Draws()))
    root, partials = evaluate(name, args, dtype)
    assert np.isfinite(root).all()

    # An answer at the edge of the range must have its true root at or beyond that edge.
    inside = (low < root) & (root < high)
    *shapes, p = (arg.astype(float) for arg in args)
    value, gradient, hessian = ref.derivatives(forward, [*shapes, np.clip(root, low, high)], 2)
    logit_p = np.array([float(ref.logit(mp.mpf(x))) for x in p])
    with np.errstate(all="ignore"):
        step = (logit_p - value) / gradient[-1]
        slopes = np.array([*-gradient[:-1], 1 / (p * (1 - p))]) / gradient[-1]
    assert (step[root <= low] < 1e-3 * low).all()
    assert (step[root >= high] > -1e-4).all()

    args, root, step = [arg[inside] for arg in args], root[inside], step[inside]
    slopes, gradient, hessian = slopes[:, inside], gradient[:, inside], hessian[..., inside]
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    allowed = tolerance * np.maximum(floor, np.abs(root)) + slack(slopes, args, dtype)
    assert_close(name, root, root + step, allowed, args)

    # The reference slopes belong to the answer, which may lie a step and a rounding from the root.
    shift = np.abs(step) + slack(slopes, args, dtype) + 2 * np.spacing(np.abs(root))
    for i, partial in partials.items():
        mixed = hessian[i, -1] if i < len(shapes) else 0
        curvature = (mixed + slopes[i] * hessian[-1, -1]) / gradient[-1]
        allowed = 10 * tolerance * np.abs(slopes[i]) + np.abs(curvature) * shift
        assert_close(f"{name}, slope {i}", partial[inside], slopes[i], allowed, args)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-13)])
def test_ndtri_exp(dtype, tolerance):
    d = Draws()
    args = as_float32([-d.mix(d.scale(1e-30, 1), d.scale(0.1, 1e12), d.near(80, np.log(2)))])
    root, partials = evaluate("ndtri_exp", args, dtype)
    value, (slope,) = ref.derivatives(ref.log_ndtr, [root], 1)

    allowed = tolerance * np.abs(root) + slack([1 / slope], args, dtype)
    assert_close("ndtri_exp", root, root + (args[0] - value) / slope, allowed, args)
    for partial in partials.values():
        assert_close("ndtri_exp, slope", partial, 1 / slope, 20 * tolerance / slope, args)
