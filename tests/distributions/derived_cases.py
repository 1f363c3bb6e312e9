"""Rows for the accuracy sweep of the univariate families that SciPy has no twin of."""

from types import SimpleNamespace

import numpy as np
from scipy import special, stats

import probjax as pj
from probjax.bijectors import Affine, Exp
from tests.distributions import twins
from tests.distributions.cases import Case, between, chance, logit, place, size


def twin(log_prob, cdf, sf, like=stats.norm):
    return SimpleNamespace(dist=like, logpdf=log_prob, logpmf=log_prob, cdf=cdf, sf=sf)


def log_mass(base, a, b):
    lower = base.cdf(b) < base.sf(a)
    whole = np.where(lower, base.logcdf(b), base.logsf(a))
    gap = np.where(lower, base.logcdf(a), base.logsf(b)) - whole
    direct = np.where(a < b, whole + np.log(-np.expm1(gap)), -np.inf)
    if isinstance(base.dist, stats.rv_discrete):
        return direct
    return np.where((gap > -1e-6) & (a < b), base.logpdf((a + b) / 2) + np.log(b - a), direct)


def truncated(base, low, high):
    discrete = isinstance(base.dist, stats.rv_discrete)
    start = np.ceil(low) - 1 if discrete else low

    total, density = log_mass(base, start, high), base.logpmf if discrete else base.logpdf
    return twin(
        lambda x: np.where((x >= low) & (x <= high), density(x) - total, -np.inf),
        lambda x: np.exp(log_mass(base, start, np.clip(x, start, high)) - total),
        lambda x: np.exp(log_mass(base, np.clip(x, start, high), high) - total),
        base.dist,
    )


def mixture(weight, rest, a, b):
    name = "logpmf" if isinstance(a.dist, stats.rv_discrete) else "logpdf"
    return twin(
        lambda x: np.logaddexp(
            np.log(weight) + getattr(a, name)(x), np.log(rest) + getattr(b, name)(x)
        ),
        lambda x: weight * a.cdf(x) + rest * b.cdf(x),
        lambda x: weight * a.sf(x) + rest * b.sf(x),
        a.dist,
    )


def folded(d):
    return twin(
        lambda x: np.logaddexp(d.logpdf(x), d.logpdf(-x)),
        lambda x: np.exp(log_mass(d, -x, x)),
        lambda x: d.sf(x) + d.cdf(-x),
    )


def quantized(d):
    return twin(lambda k: log_mass(d, k - 1, k), d.cdf, d.sf, stats.binom)


def censored(d, low):
    return twin(
        lambda x: np.where(x > low, d.logpdf(x), d.logcdf(low)),
        lambda x: np.where(x < low, 0, d.cdf(x)),
        lambda x: np.where(x < low, 1, d.sf(x)),
    )


def two_classes(t):
    return pj.Categorical(logits=np.stack([t, 0 * t], -1))


def relaxed_bernoulli(temperature, t):
    noise = stats.logistic(t / temperature, 1 / temperature)
    at_ends = np.where(temperature < 1, np.inf, -np.inf)
    return twin(
        lambda x: np.where(x < 1, noise.logpdf(special.logit(x)) - np.log(x * (1 - x)), at_ends),
        lambda x: noise.cdf(special.logit(np.clip(x, 0, 1))),
        lambda x: noise.sf(special.logit(np.clip(x, 0, 1))),
    )


def ordered_logistic(predictor, first, last):
    def cut(k):
        return np.select([k < 0, k < 1, k < 2], [-np.inf, first, last], np.inf) - predictor

    def log_prob(k):
        a, b = cut(k - 1), cut(k)
        return special.log_expit(b) + special.log_expit(-a) + np.log(-np.expm1(a - b))

    tails = (lambda k: special.expit(cut(k))), (lambda k: special.expit(-cut(k)))
    return twin(log_prob, *tails, stats.binom)


def von_mises(loc, kappa):
    def tail(angle):
        top = np.minimum(abs(angle), np.pi)
        # The midpoint rule, in the logit of the place between there and the opposite point.
        t = np.arange(-35, 25, 0.25)[:, None]
        step, weight = special.expit(t) * (np.pi - top), special.expit(-t) / 4
        mass = (np.exp(log_density(top + step)) * step * weight).sum(0)
        return np.where(angle < 0, mass, 1 - mass)

    def log_density(angle):
        return -2 * kappa * np.sin(angle / 2) ** 2 - np.log(2 * np.pi * special.i0e(kappa))

    return twin(lambda x: log_density(x - loc), lambda x: tail(x - loc), lambda x: tail(loc - x))


def tanh_normal(loc, scale):
    """In float32, the last draw before 1 stands for all that is within 1.5 floats of 1."""
    normal, width = stats.norm(loc, scale), 1.5 * 2.0**-24

    def log_prob(x):
        at_end = stats.norm.logsf(np.arctanh(1 - width), np.sign(x) * loc, scale) - np.log(width)
        inside = normal.logpdf(np.arctanh(x)) - np.log1p(-(x**2))
        return np.where(abs(x) > 1 - width, at_end, inside)

    tails = (lambda x, f=f: f(np.arctanh(np.clip(x, -1, 1))) for f in (normal.cdf, normal.sf))
    return twin(log_prob, *tails)


def negated(d):
    return twin(lambda x: d.logpdf(-x), lambda x: d.sf(-x), lambda x: d.cdf(-x))


def minus(draw):
    return lambda *a: -draw(*a)


def below_one(*a):
    return 1 / (1 + size(*a))


def above_one(*a):
    return 1 + size(*a)


def two_piece_normal(loc, scale, skewness):
    left, right = stats.halfnorm(-loc, scale / skewness), stats.halfnorm(loc, scale * skewness)
    mirrored = twin(lambda x: left.logpdf(-x), lambda x: left.sf(-x), lambda x: left.cdf(-x))
    halves = twin(lambda x: np.where(x > loc, right.logpdf(x), -np.inf), right.cdf, right.sf)
    return mixture(1 / (1 + skewness**2), 1 / (1 + skewness**-2), mirrored, halves)


def pixels(t, first, second, scale):
    locs, scales = np.stack([first, second], -1), np.stack([scale, 2 * scale], -1)
    return pj.DiscretizedLogisticMixture(np.stack([t, 0 * t], -1), locs, scales)


def binned_logistic(loc, scale):
    def cut(k):
        return np.select([k < 0, k < 255], [-np.inf, (k + 0.5 - loc) / scale], np.inf)

    def log_prob(k):
        a, b = cut(k - 1), cut(k)
        return special.log_expit(b) + special.log_expit(-a) + np.log(-np.expm1(a - b))

    tails = (lambda k: special.expit(cut(k))), (lambda k: special.expit(-cut(k)))
    return twin(log_prob, *tails, stats.poisson)


DERIVED = {
    "Tweedie": Case(
        pj.Tweedie,
        lambda *parameters: twin(*twins.tweedie(*parameters)),
        (2, 1.5, 1.4),
        (lambda *a: size(*a) / 10, lambda *a: size(*a) ** 0.5, between(1.05, 1.95)),
        60,
    ),
    "Horseshoe": Case(pj.Horseshoe, lambda s: twin(*twins.horseshoe(s)), (2,), (size,), 200),
    "TwoPieceNormal": Case(
        pj.TwoPieceNormal, two_piece_normal, (1, 2, 0.7), (place, size, lambda *a: size(*a) ** 0.5)
    ),
    "DiscretizedLogisticMixture": Case(
        pixels,
        lambda t, a, b, s: mixture(
            special.expit(t), special.expit(-t), binned_logistic(a, s), binned_logistic(b, 2 * s)
        ),
        (0.5, 3, 200, 9),
        (logit, between(-50, 300), between(-50, 300), size),
    ),
    "TruncatedNormal": Case(
        pj.TruncatedNormal,
        lambda m, s, *ends: truncated(stats.norm(m, s), *ends),
        (0, 1, -1, 1),
        (lambda *a: place(*a) / 1e3, lambda *a: 10 * size(*a), minus(size), size),
    ),
    "Truncated Cauchy": Case(
        lambda m, s, *ends: pj.Truncated(pj.Cauchy(m, s), *ends),
        lambda m, s, *ends: truncated(stats.cauchy(m, s), *ends),
        (0, 1, -1, 1),
        (place, size, minus(size), size),
    ),
    "Truncated Gamma": Case(
        lambda a, *ends: pj.Truncated(pj.Gamma(a), *ends),
        lambda a, *ends: truncated(stats.gamma(a), *ends),
        (1, 0.5, 2),
        (lambda *a: size(*a) ** (1 / 3), below_one, above_one),
    ),
    "Poisson by its log-rate": Case(
        lambda t: pj.Poisson(log_rate=t),
        lambda t: stats.poisson(np.exp(t)),
        (1,),
        (between(-20, 14),),
    ),
    "Truncated Poisson": Case(
        lambda rate: pj.Truncated(pj.Poisson(rate), 1),
        lambda rate: truncated(stats.poisson(rate), 1, np.inf),
        (1,),
        (size,),
    ),
    "ZeroInflated": Case(
        lambda rate, gate: pj.ZeroInflated(pj.Poisson(rate), gate=gate),
        lambda rate, gate: mixture(gate, 1 - gate, stats.poisson(0), stats.poisson(rate)),
        (1, 0.5),
        (size, chance),
    ),
    "Hurdle": Case(
        lambda rate, gate: pj.Hurdle(pj.Poisson(rate), gate=gate),
        lambda rate, gate: mixture(
            gate, 1 - gate, stats.poisson(0), truncated(stats.poisson(rate), 1, np.inf)
        ),
        (1, 0.5),
        (size, chance),
    ),
    "Censored": Case(
        lambda m, s, low: pj.Censored(pj.Normal(m, s), low),
        lambda m, s, low: censored(stats.norm(m, s), low),
        (0, 1, 0),
        (place, size, place),
    ),
    "Folded": Case(
        lambda m, s: pj.Folded(pj.Normal(m, s)),
        lambda m, s: folded(stats.norm(m, s)),
        (0, 1),
        (place, size),
    ),
    "Quantized": Case(
        lambda m, s: pj.Quantized(pj.Logistic(m, s)),
        lambda m, s: quantized(stats.logistic(m, s)),
        (0, 1),
        (place, lambda *a: size(*a) / 10),
    ),
    "Mixture": Case(
        lambda t, m, s, r: pj.Mixture(two_classes(t), [pj.Normal(m, s), pj.Laplace(0, r)]),
        lambda t, m, s, r: mixture(
            *special.expit([t, -t]), stats.norm(m, s), stats.laplace_asymmetric(1, 0, r)
        ),
        (0, 0, 1, 1),
        (logit, place, size, size),
    ),
    "MixtureSameFamily": Case(
        lambda t, *s: pj.MixtureSameFamily(two_classes(t), pj.HalfNormal(np.stack(s, -1))),
        lambda t, a, b: mixture(
            *special.expit([t, -t]), stats.halfnorm(0, a), stats.halfnorm(0, b)
        ),
        (0, 1, 1),
        (logit, size, size),
    ),
    "TransformedDistribution": Case(
        lambda m, s, c: pj.TransformedDistribution(pj.Normal(m, s), [Exp(), Affine(0.0, -c)]),
        lambda m, s, c: negated(stats.lognorm(s, 0, c * np.exp(m))),
        (0, 1, 1),
        (between(-10, 10), lambda *a: size(*a) ** (1 / 9), size),
    ),
    "TanhNormal": Case(
        pj.TanhNormal, tanh_normal, (0, 1), (between(-10, 10), lambda *a: size(*a) ** 0.5 / 30)
    ),
    "VonMises": Case(pj.VonMises, von_mises, (0, 1), (between(-4, 4), size)),
    "RelaxedBernoulli": Case(
        lambda temperature, t: pj.RelaxedBernoulli(temperature, logits=t),
        relaxed_bernoulli,
        (1, 0),
        (size, logit),
    ),
    "OrderedLogistic": Case(
        lambda m, *cuts: pj.OrderedLogistic(m, np.stack(cuts, -1)),
        ordered_logistic,
        (0, -1, 1),
        (logit, minus(size), size),
    ),
}
