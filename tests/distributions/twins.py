"""Float64 references for the densities and tails that SciPy loses, lacks or is slow to find."""

import numpy as np
from scipy import special, stats


def integrated(log_density, middle, width, low=-np.inf):
    """``cdf`` and ``sf``, by the trapezoid rule in the log of the distance outwards."""
    step = 0.2
    reach = width * np.exp(np.arange(-32, 24, step))[:, None]

    def tail(x, sign):
        side = np.where(x < middle, -1, 1)
        room = np.where(side < 0, np.clip(x - low, 1e-300, 1e100), 1e100)
        distance = -room * np.expm1(-reach / room)
        density = np.exp(log_density(x + side * distance) - reach / room)
        mass = np.where(x > low, step * np.nansum(density * reach, 0), 0)
        return np.where(side == sign, mass, 1 - mass)

    return {"logpdf": log_density, "cdf": lambda x: tail(x, -1), "sf": lambda x: tail(x, 1)}


def replaced(twin, **methods):
    vars(twin).update(methods)
    return twin


def skew_normal(loc, scale, a):
    def log_density(x):
        z = (x - loc) / scale
        return special.log_ndtr(a * z) - z**2 / 2 - np.log(scale * np.sqrt(np.pi / 2))

    methods = integrated(log_density, loc + scale * a / (1 + a**2), scale)
    return replaced(stats.skewnorm(a, loc, scale), **methods)


def rice(distance, scale):
    def log_density(x):
        factor = x / scale**2 * special.i0e(x * distance / scale**2)
        return np.log(factor) - ((x - distance) / scale) ** 2 / 2

    methods = integrated(log_density, np.hypot(distance, scale), scale, low=0)
    return replaced(stats.rice(distance / scale, 0, scale), **methods)


def ex_gaussian(loc, scale, rate):
    def log_density(x):
        z, u = (x - loc) / scale, rate * scale
        early = np.log(special.erfcx((u - z) / np.sqrt(2)) / 2) - z**2 / 2
        return np.log(rate) + np.where(z < u, early, u * (u / 2 - z) + special.log_ndtr(z - u))

    methods = integrated(log_density, loc + scale / (1 + rate * scale), scale + 1 / rate)
    return replaced(stats.exponnorm(1 / (rate * scale), loc, scale), **methods)


def dagum(p, a, scale):
    def log_cdf(x):
        return p * special.log_expit(a * np.log(np.maximum(x, 0) / scale))

    return replaced(
        stats.burr(a, p, 0, scale),
        logpdf=lambda x: np.log(a * p / x) + log_cdf(x) + special.log_expit(a * np.log(scale / x)),
        cdf=lambda x: np.exp(log_cdf(x)),
        sf=lambda x: -np.expm1(log_cdf(x)),
    )


def horseshoe(scale):
    def log_density(x):
        u = (x / scale) ** 2 / 2
        near = np.exp(u) * special.exp1(np.minimum(u, 600))
        scaled = np.where(u < 600, near, 1 / (u + 1 - 1 / (u + 3 - 4 / (u + 5))))
        return np.log(scaled / (scale * np.sqrt(2 * np.pi**3)))

    def below(x):
        return integrated(log_density, 0, scale + np.abs(x))["cdf"](x)

    return log_density, below, lambda x: below(-x)


def tweedie(mean, dispersion, power):
    """The series of its definition, over all counts within 9 standard deviations of their mean."""
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    shape = (2 - power) / (power - 1)
    unit, reach = mean / (rate * shape), 9 * np.sqrt(rate) + 25
    stride = np.ceil(np.sqrt(rate / (1 + shape)) / 3)  # A smooth peak needs only some of its terms.
    steps = np.arange(np.max(2 * reach / stride))[:, None]
    j = np.maximum(np.floor(rate - reach), 1) + stride * steps
    log_weights = j * np.log(rate) - rate - special.gammaln(j + 1) + np.log(stride)

    def log_density(x):
        a, y = j * shape, x / unit
        return special.logsumexp(log_weights + a * np.log(y) - y - special.gammaln(a), 0) - np.log(
            x
        )

    def summed(tail, x):
        return (np.exp(log_weights) * tail(j * shape, np.maximum(x, 0) / unit)).sum(0)

    return (
        log_density,
        lambda x: np.where(x < 0, 0, np.exp(-rate) + summed(special.gammainc, x)),
        lambda x: np.where(x < 0, 1, summed(special.gammaincc, x)),
    )


def skellam(a, b):
    def above(k, a, b):
        direct = stats.ncx2.cdf(2 * a, 2 * (k + 1), 2 * b)
        return np.where(k >= 0, direct, stats.ncx2.sf(2 * b, -2 * k, 2 * a))

    tails = {"cdf": lambda k: above(-1 - k, b, a), "sf": lambda k: above(k, a, b)}
    return replaced(stats.skellam(a, b), **tails)


def zipf(power):
    def sf(k):
        return special.zeta(power, np.maximum(k, 0) + 1) / special.zeta(power)

    return replaced(stats.zipf(power), cdf=lambda k: 1 - sf(k), sf=sf)
