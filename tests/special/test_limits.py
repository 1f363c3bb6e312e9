"""The ends of each domain, and what lies outside it."""

import inspect
import itertools
from math import exp, inf, log, nan, pi, sqrt

import numpy as np
import pytest

from probjax import special
from tests.special.sweeps import evaluate

EULER = float(np.euler_gamma)
LOG_HALF = log(0.5)
PEAK = 1 / sqrt(2 * pi)

# Rows of (arguments, value), or of (arguments, value, gradient).
LIMITS = {
    "log1pmx": [((0,), 0, (0,)), ((-1,), -inf), ((inf,), -inf, (-1,))],
    "expm1mx": [((0,), 0, (0,)), ((-inf,), inf, (-1,)), ((inf,), inf)],
    "log1mexp": [((0,), -inf, (-inf,)), ((-inf,), 0, (0,))],
    "log_ratio": [
        ((0, 1), -inf), ((1, 0), inf), ((inf, 1), inf), ((1, inf), -inf),
        ((1e30, 1e-30), log(1e60), (1e-30, -1e30)), ((3e38, 2e38), log(1.5)),
    ],
    "xlogy": [((0, 0), 0, (0, 0)), ((0, 2), 0, (log(2), 0)), ((0, inf), 0), ((1, 0), -inf)],
    "probs_to_logits": [((0,), -inf), ((0.5,), 0, (4,)), ((1,), inf)],
    "logits_to_probs": [((-inf,), 0, (0,)), ((inf,), 1, (0,)), ((60,), 1, (exp(-60),))],
    "stirling_error": [((0,), inf, (-inf,)), ((inf,), 0, (0,))],
    "poisson_deviance": [
        ((0, 0), 0, (0, 1)), ((0, 2), 2, (0, 1)), ((2, 0), inf), ((2, inf), inf), ((inf, 2), inf),
    ],
    "log_poisson": [
        ((0, 0), 0, (EULER, -1)), ((0, 2), -2, (log(2) + EULER, -1)),
        ((2, 0), -inf), ((2, inf), -inf), ((0, inf), -inf), ((inf, 2), -inf),
    ],
    "log_minus_digamma": [((0,), inf), ((inf,), 0, (0,))],
    "lgamma_difference": [
        ((1, 0), 0, (0, -EULER)), ((2, inf), inf), ((inf, -1), -inf), ((inf, 0), 0),
    ],
    "digamma_difference": [((1, 0), 0, (0, pi**2 / 6)), ((2, inf), inf), ((inf, 2), 0)],
    "lgamma_bregman": [((3, 3), 0, (0, 0)), ((3, inf), inf), ((inf, 3), inf)],
    "log_beta": [((0, 2), inf), ((inf, 2), -inf), ((1e-30, 1e-30), log(2e30))],
    "log_binomial": [
        ((0, 0, 0.5), 0, (LOG_HALF, LOG_HALF, 0)), ((0, 3, 0), 0, (0, 0, -3)),
        ((3, 0, 1), 0, (0, 0, 3)), ((1, 2, 0), -inf), ((1, 2, 1), -inf), ((inf, 2, 0.5), -inf),
    ],
    "log_binomial_logit": [
        ((0, 3, -inf), 0, (0, 0, 0)), ((3, 0, inf), 0, (0, 0, 0)), ((1, 2, inf), -inf),
        ((6, 1, 130), log(7) - 130),
    ],
    "log_beta_kernel": [((2, 3, -inf), -inf), ((2, 3, inf), -inf), ((inf, 3, 0), -inf)],
    "log_beta_density": [
        ((1, 4, 0), log(4), (0, 0.25, -3)), ((4, 1, 1), log(4), (0.25, 0, 3)),
        ((0.5, 2, 0), inf), ((2, 0.5, 0), -inf), ((2, 0.5, 1), inf),
    ],
    "ndtr": [((-inf,), 0, (0,)), ((0,), 0.5, (PEAK,)), ((inf,), 1, (0,))],
    "log_ndtr": [((-inf,), -inf), ((inf,), 0, (0,)), ((-1e19,), -5e37, (1e19,))],
    "erfcx": [((inf,), 0, (0,)), ((-inf,), inf), ((1e30,), 1e-30 / sqrt(pi))],
    "ndtri": [((0,), -inf), ((0.5,), 0, (1 / PEAK,)), ((1,), inf)],
    "ndtri_exp": [((-inf,), -inf), ((0,), inf), ((-2e38,), -2e19, (5e-20,))],
    "log_ndtr_difference": [
        ((-inf, inf), 0, (0, 0)), ((0, inf), LOG_HALF, (-2 * PEAK, 0)),
        ((-inf, 0), LOG_HALF, (0, 2 * PEAK)), ((1, 1), -inf), ((0, 0), -inf), ((inf, inf), -inf),
    ],
    "log_bessel_ive": [
        ((0, 0), 0), ((1, 0), -inf), ((50, 0), -inf), ((1, inf), -inf), ((inf, 1), -inf),
    ],
    "bessel_iv_ratio": [
        ((0, 0), 0, (0, 0.5)), ((49, 0), 0, (0, 0.01)), ((3, inf), 1, (0, 0)), ((inf, 3), 0),
    ],
    "gammainc": [
        ((1, 0), 0, (0, 1)), ((2, 0), 0, (0, 0)), ((0.5, 0), 0, (0, inf)), ((2, inf), 1, (0, 0)),
        ((0, 2), 1), ((inf, 2), 0), ((50, 3e38), 1, (0, 0)), ((1e30, 1e30), 0.5),
    ],
    "gammaincc": [((1, 0), 1, (0, -1)), ((2, inf), 0, (0, 0)), ((0, 2), 0), ((inf, 2), 1)],
    "log_gammainc": [((2, 0), -inf, (0, inf)), ((2, inf), 0, (0, 0))],
    "log_gammaincc": [((1, 0), 0, (0, -1)), ((2, inf), -inf, (0, -1)), ((1, 1e30), -1e30)],
    "gammaincinv": [
        ((2, 0), 0, (0, 0)), ((2, 1), inf), ((1e-6, 1e-37), 0, (0, 0)), ((1e30, 0.1), 1e30),
    ],
    "gammainccinv": [((2, 0), inf), ((2, 1), 0, (0, 0)), ((1e-30, 0.5), 0)],
    "betainc": [
        ((1, 3, 0), 0, (0, 0, 3)), ((2, 3, 1), 1, (0, 0, 0)), ((0, 2, 0.5), 1), ((2, 0, 0.5), 0),
        ((inf, 2, 0.5), 0), ((2, inf, 0.5), 1), ((1e30, 1e30, 0.5), 0.5),
        ((1e-30, 3e-30, 0.5), 0.75),
    ],
    "betaincc": [((1, 3, 0), 1, (0, 0, -3)), ((3, 1, 1), 0, (0, 0, -3))],
    "log_betainc": [((2, 3, 0), -inf, (0, 0, inf)), ((3, 1, 1), 0, (0, 0, 3))],
    "log_betaincc": [((1, 3, 0), 0, (0, 0, -3)), ((2, 3, 1), -inf, (0, 0, -inf))],
    "betainc_logit": [((2, 3, -inf), 0, (0, 0, 0)), ((2, 3, inf), 1, (0, 0, 0))],
    "log_betainc_logit": [((2, 3, -inf), -inf, (0, 0, 2)), ((2, 3, inf), 0, (0, 0, 0))],
    "betaincinv": [((2, 3, 0), 0, (0, 0, 0)), ((2, 3, 1), 1, (0, 0, 0)), ((1e20, 3e20, 0.1), 0.25)],
    "betainccinv": [((2, 3, 0), 1, (0, 0, 0)), ((2, 3, 1), 0, (0, 0, 0))],
    "betaincinv_logit": [((2, 3, 0), -inf), ((2, 3, 1), inf), ((0.005, 1, 0.1), 200 * log(0.1))],
}  # fmt: skip

# Each argument is valid at 0.5 and invalid at -1, except for these.
NEGATIVE = {"log1mexp", "ndtri_exp"}
UNBOUNDED = {"logit", "logits", "low", "high"}
UNBOUNDED_X = {"log1pmx", "expm1mx", "xlogy", "ndtr", "log_ndtr", "erfcx"}


def test_every_public_function_has_limits():
    assert sorted(LIMITS) == special.__all__


@pytest.mark.parametrize("name", LIMITS)
def test_limits(name):
    rows = LIMITS[name]
    values, partials = evaluate(name, np.array([row[0] for row in rows], float).T)
    for row, (args, value, *gradient) in enumerate(rows):
        np.testing.assert_allclose(values[row], value, rtol=2e-6, err_msg=f"at {args}")
        for expected, i in itertools.product(gradient, partials):
            message = f"slope {i} at {args}"
            np.testing.assert_allclose(partials[i][row], expected[i], rtol=1e-5, err_msg=message)


def invalid_points(name):
    parameters = list(inspect.signature(getattr(special, name)).parameters)
    valid = [-0.5 if name in NEGATIVE else 0.5] * len(parameters)
    for i, parameter in enumerate(parameters):
        outside = [nan]
        if name in NEGATIVE:
            outside.append(1)
        elif parameter not in UNBOUNDED and not (parameter == "x" and name in UNBOUNDED_X):
            outside.append(-1)
        if parameter in {"p", "q", "probs"} or (parameter == "x" and "beta" in name):
            outside.append(1.5)
        yield from ([*valid[:i], bad, *valid[i + 1 :]] for bad in outside)
    yield from {"log1pmx": [[-2]], "log_ndtr_difference": [[1, 0]]}.get(name, [])


@pytest.mark.parametrize("name", LIMITS)
def test_invalid_arguments_give_nan(name):
    points = np.array(list(invalid_points(name)), float)
    values, partials = evaluate(name, points.T)
    assert np.isnan(values).all(), points[~np.isnan(values)]
    silent = ~np.isnan(list(partials.values())).any(0)
    assert not silent.any(), f"no NaN in the gradient at {points[silent]}"
