"""The special functions from their definitions, in enough digits that nothing needs care."""

import functools
import itertools
from decimal import Decimal, localcontext

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 100
STEP = mp.mpf(10) ** -20


def _derivatives_at(function, point, order):
    point = [mp.mpf(float(x)) for x in point]
    steps = [STEP * (abs(x) or 1) for x in point]

    @functools.cache
    def difference(axes, moves=()):
        if not axes:
            return function(*(x + moves.count(i) * steps[i] for i, x in enumerate(point)))
        moved = tuple(sorted((*moves, axes[0])))
        return (difference(axes[1:], moved) - difference(axes[1:], moves)) / steps[axes[0]]

    return [
        [float(difference(tuple(sorted(axes)))) for axes in np.ndindex((len(point),) * rank)]
        for rank in range(order + 1)
    ]


def derivatives(function, args, order):
    """The value, the gradient and so on up to `order`, each with a last axis over the points."""
    rows = [_derivatives_at(function, point, order) for point in zip(*args, strict=True)]
    return [
        np.array(column).T.reshape((len(args),) * rank + (-1,))
        for rank, column in enumerate(zip(*rows, strict=True))
    ]


def _fraction(numerators, *args):
    """1 + d1 / (1 + d2 / (1 + ...)) by Lentz's method, to convergence; `Decimal` is the faster."""
    with localcontext(prec=mp.dps):
        tiny = Decimal("1e-300")
        value, c, d, calm = Decimal(1), Decimal(1), Decimal(0), 0
        for numerator in numerators(*(Decimal(str(arg)) for arg in args)):
            c, d = 1 + numerator / c or tiny, 1 / (1 + numerator * d or tiny)
            value *= c * d
            calm = calm + 1 if abs(c * d - 1) < Decimal("1e-80") else 0
            if calm == 2:
                break
        return mp.mpf(str(value))


def _gamma_lower(a, x):
    for m in itertools.count():
        yield -(a + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        yield (m + 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))


def _gamma_upper(a, x):
    for m in itertools.count(1):
        yield (m - a) / x
        yield m / x


def _beta_lower(a, b, x):
    for m in itertools.count():
        yield -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        yield (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))


def log1mexp(x):
    return mp.log(-mp.expm1(x)) if x > -1 else mp.log1p(-mp.exp(x))


@functools.cache
def gamma_tails(a, x):
    """The logs of the lower and upper tails."""
    kernel = a * mp.log(x) - x - mp.loggamma(a)
    if x < max(a, 10):
        lower = kernel - mp.log(a * _fraction(_gamma_lower, a, x))
        return lower, log1mexp(lower)
    upper = kernel - mp.log(x * _fraction(_gamma_upper, a, x))
    return log1mexp(upper), upper


def sigmoid(logit):
    return 1 / (1 + mp.exp(-logit))


def logit(x):
    return mp.log(x) - mp.log1p(-x)


@functools.cache
def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def log_beta_kernel(a, b, t):
    return -a * mp.log1p(mp.exp(-t)) - b * mp.log1p(mp.exp(t)) - log_beta(a, b)


def log_binomial_logit(s, f, t):
    return log_beta_kernel(s + 1, f + 1, t) - log_beta_kernel(1, 1, t) - mp.log(s + f + 1)


@functools.cache
def beta_tails(a, b, t):
    """The logs of the lower and upper tails at the logit `t`."""
    flip = t > mp.log((a + 1) / (b + 1))
    if flip:
        a, b, t = b, a, -t
    near = log_beta_kernel(a, b, t) - mp.log(a * _fraction(_beta_lower, a, b, sigmoid(t)))
    return (log1mexp(near), near) if flip else (near, log1mexp(near))


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def log_ndtr_difference(low, high):
    if low < 0 < high:
        return mp.log1p(-mp.ncdf(low) - mp.ncdf(-high))
    return mp.log(mp.ncdf(high) - mp.ncdf(low) if low < 0 else mp.ncdf(-low) - mp.ncdf(-high))


@functools.cache
def log_bessel_ive(v, x):
    if x > 100 + v * v:
        return mp.log(mp.besseli(v, x)) - x
    with localcontext(prec=mp.dps):
        order, quarter = Decimal(str(v)), Decimal(str(x)) ** 2 / 4
        total = term = Decimal(1)
        for k in itertools.count(1):
            term *= quarter / (k * (order + k))
            total += term
            if term < total * Decimal("1e-90"):
                break
    return mp.log(mp.mpf(str(total))) + v * mp.log(x / 2) - mp.loggamma(v + 1) - x
