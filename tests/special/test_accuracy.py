"""Values and derivatives against high-precision references, in float32 and float64."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy.special import expit

from probjax import special
from tests.marks import mostly_slow
from tests.special import reference as ref
from tests.special.reference import mp
from tests.special.sweeps import LONG, Draws, as_float32, assert_close, evaluate, precisions, slack


class Case(NamedTuple):
    reference: Callable
    domain: Callable
    floor: float = 0  # Errors are relative to max(floor, |value|): 1 for logs that cross zero.
    tolerance: float = 2e-6
    slope_floors: tuple = (0, 0, 0)


def count_and_rate(d):
    k = d.shape()
    close = k * np.exp(np.clip(d.deviations() / np.sqrt(1 + k), -9, 9))
    return k, d.mix(close, close, k * d.near(0.5, 2), d.scale(1e-30, 1e12))


def gamma_point(d):
    a, x = count_and_rate(d)
    return a, d.mix(x, x, x, d.scale(0.1, 30), d.near(a + 1), a + d.near(2) * np.sqrt(a))


def beta_logit_point(d):
    a, b = d.shape(), d.shape()
    centre = np.log((a + 1) / (b + 1))
    close = centre + d.deviations() * np.sqrt(1 / (a + 1) + 1 / (b + 1))
    return a, b, d.mix(close, close, close, d.near(centre), d.signed(1e-3, 300), d.signed(1, 1e9))


def beta_point(d):
    a, b, logit = beta_logit_point(d)
    return a, b, np.clip(expit(logit), 1e-30, 1 - 1e-7)


def shape_and_step(d):
    x = d.shape()
    return x, d.mix(d.shape(), x * d.signed(1e-8, 0.99), x * d.near(-0.5, 1))


def two_shapes(d):
    a = d.shape()
    return a, d.mix(d.shape(), a * (1 + d.signed(1e-6, 0.9)), a * d.near(0.5, 2))


def interval(d):
    low = d.mix(d.uniform(-6, 6), d.signed(1e-6, 1e4))
    return low, low + d.mix(np.abs(low) * d.scale(1e-6, 10), d.scale(1e-2, 20))


def order_and_argument(d):
    angle, radius = d.uniform(0, np.pi / 2), d.near(12, 30)
    seam = d.mix(False, False, True)
    order = d.mix(0, d.scale(1e-2, 30), d.scale(1, 5000))
    x = d.mix(d.scale(1e-20, 1), d.scale(0.1, 3000), (101 + order**2) * d.scale(1, 1e4))
    return np.where(seam, radius * np.cos(angle), order), np.where(seam, radius * np.sin(angle), x)


def at_probs(function):
    return lambda a, b, x: function(a, b, ref.logit(x))


CASES = {
    "log1pmx": Case(
        lambda x: mp.log1p(x) - x,
        lambda d: [d.mix(d.signed(1e-9, 1), d.scale(1, 1e9), d.near(-0.5, 1))],
    ),
    "expm1mx": Case(
        lambda x: mp.expm1(x) - x, lambda d: [d.mix(d.signed(1e-9, 60), d.near(-1, 1))]
    ),
    "log1mexp": Case(ref.log1mexp, lambda d: [-d.mix(d.scale(1e-12, 60), d.near(np.log(2)))]),
    "log_ratio": Case(lambda a, b: mp.log(a / b), two_shapes),
    "xlogy": Case(lambda x, y: x * mp.log(y), lambda d: [d.signed(1e-6, 1e6), d.shape()]),
    "probs_to_logits": Case(ref.logit, lambda d: [d.mix(d.probability(), d.near(1 / 3, 0.5))]),
    "logits_to_probs": Case(ref.sigmoid, lambda d: [d.signed(1e-3, 50)]),
    "stirling_error": Case(
        lambda n: mp.loggamma(n + 1) - n * mp.log(n) + n - mp.log(2 * mp.pi * n) / 2,
        lambda d: [d.shape()],
    ),
    "poisson_deviance": Case(lambda k, rate: k * mp.log(k / rate) + rate - k, count_and_rate),
    "log_poisson": Case(
        lambda k, rate: k * mp.log(rate) - rate - mp.loggamma(k + 1), count_and_rate, floor=1
    ),
    "log_minus_digamma": Case(lambda x: mp.log(x) - mp.digamma(x), lambda d: [d.shape()]),
    "lgamma_difference": Case(lambda x, d: mp.loggamma(x + d) - mp.loggamma(x), shape_and_step),
    "digamma_difference": Case(lambda x, d: mp.digamma(x + d) - mp.digamma(x), shape_and_step),
    "lgamma_bregman": Case(
        lambda a, b: mp.loggamma(b) - mp.loggamma(a) - (b - a) * mp.digamma(a), two_shapes
    ),
    "log_beta": Case(ref.log_beta, two_shapes, floor=1),
    "log_binomial": Case(at_probs(ref.log_binomial_logit), beta_point, floor=1),
    "log_binomial_logit": Case(ref.log_binomial_logit, beta_logit_point, floor=1),
    "log_beta_kernel": Case(ref.log_beta_kernel, beta_logit_point, floor=1),
    "log_beta_density": Case(
        lambda a, b, x: ref.log_beta_kernel(a, b, ref.logit(x)) - mp.log(x * (1 - x)),
        beta_point,
        floor=1,
    ),
    "ndtr": Case(mp.ncdf, lambda d: [d.uniform(-12, 6)]),
    "log_ndtr": Case(ref.log_ndtr, lambda d: [d.mix(d.uniform(-6, 11), -d.scale(1e-3, 1e9), 0)]),
    "erfcx": Case(
        lambda x: mp.exp(x * x) * mp.erfc(x),
        lambda d: [d.mix(d.uniform(-8, 8), d.scale(1e-3, 1e8), 0)],
    ),
    "log_ndtr_difference": Case(ref.log_ndtr_difference, interval),
    "log_bessel_ive": Case(
        # At order 0 the slope in the order vanishes like exp(-2x); it is right to 1e-6 absolutely.
        ref.log_bessel_ive,
        order_and_argument,
        floor=1,
        slope_floors=(0.03, 0),
    ),
    "bessel_iv_ratio": Case(
        lambda v, x: mp.exp(ref.log_bessel_ive(v + 1, x) - ref.log_bessel_ive(v, x)),
        order_and_argument,
    ),
}

# Tails are exponentials of their logarithms, which at 1e-30 costs a factor of 70 in accuracy.
Tail = functools.partial(Case, tolerance=2e-5)
TAILS = {
    "gammainc": Tail(lambda *args: mp.exp(ref.gamma_tails(*args)[0]), gamma_point),
    "gammaincc": Tail(lambda *args: mp.exp(ref.gamma_tails(*args)[1]), gamma_point),
    "log_gammainc": Tail(lambda *args: ref.gamma_tails(*args)[0], gamma_point),
    "log_gammaincc": Tail(lambda *args: ref.gamma_tails(*args)[1], gamma_point),
    "betainc": Tail(at_probs(lambda *args: mp.exp(ref.beta_tails(*args)[0])), beta_point),
    "betaincc": Tail(at_probs(lambda *args: mp.exp(ref.beta_tails(*args)[1])), beta_point),
    "log_betainc": Tail(at_probs(lambda *args: ref.beta_tails(*args)[0]), beta_point),
    "log_betaincc": Tail(at_probs(lambda *args: ref.beta_tails(*args)[1]), beta_point),
    "betainc_logit": Tail(lambda *args: mp.exp(ref.beta_tails(*args)[0]), beta_logit_point),
    "log_betainc_logit": Tail(lambda *args: ref.beta_tails(*args)[0], beta_logit_point),
}
ALL = CASES | TAILS


IN_FLOAT64 = [
    "expm1mx", "log_poisson", "lgamma_bregman", "log_ndtr", "log_bessel_ive", "log_gammaincc",
    "log_betainc_logit",
]  # fmt: skip

# What log-densities and KL rules are made of.
TWICE_DIFFERENTIATED = [
    "logits_to_probs",
    "log_poisson",
    "lgamma_difference",
    "log_binomial",
    "log_ndtr",
]
if LONG:
    TWICE_DIFFERENTIATED += [
        "log1pmx", "expm1mx", "log1mexp", "stirling_error", "log_minus_digamma", "lgamma_bregman",
        "log_beta", "log_beta_kernel", "log_beta_density",
    ]  # fmt: skip


@functools.cache
def sweep(name):
    args = as_float32(ALL[name].domain(Draws()))
    return args, *ref.derivatives(ALL[name].reference, args, 2 + (name in TWICE_DIFFERENTIATED))


QUICK = ["expm1mx", "log_poisson", "log_ndtr", "gammainc", "betainc"]


@pytest.mark.every_jax
@pytest.mark.parametrize(("name", "dtype"), precisions(ALL, IN_FLOAT64, QUICK))
def test_value_and_gradient(name, dtype):
    case, (args, value, gradient, hessian, *_) = ALL[name], sweep(name)
    tolerance, slope_tolerance = (case.tolerance, 3e-5) if dtype == np.float32 else (1e-12, 1e-10)
    got, partials = evaluate(name, args, dtype)

    assert got.dtype == dtype
    allowed = tolerance * np.maximum(case.floor, np.abs(value)) + slack(gradient, args, dtype)
    assert_close(name, got, value, allowed, args)
    for i, partial in partials.items():
        size = np.maximum(case.slope_floors[i], np.abs(gradient[i]))
        allowed = slope_tolerance * size + slack(hessian[i], args, dtype)
        assert_close(f"{name}, slope {i}", partial, gradient[i], allowed, args)


@pytest.mark.parametrize("name", mostly_slow(TWICE_DIFFERENTIATED, ["log_ndtr"]))
def test_second_derivatives(name):
    args, _, _, hessian, third = sweep(name)
    axes = tuple(range(len(args)))
    got = jax.jit(jax.vmap(jax.jacrev(jax.grad(getattr(special, name), axes), axes)))(*args)

    # One entry that overflows spoils the others, as it does for any function in JAX.
    keep = np.abs(hessian).max((0, 1)) < 1e37
    args = [arg[keep] for arg in args]
    for i, j in np.ndindex(len(args), len(args)):
        expected = hessian[i, j, keep]
        allowed = 1e-4 * np.abs(expected) + slack(third[i, j][:, keep], args, np.float32)
        assert_close(f"{name}, curvature {i}{j}", got[i][j][keep], expected, allowed, args)
