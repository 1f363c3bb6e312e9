"""What "right in float32" means, and the points at which it is measured.

Against SciPy's float64 at the same inputs, the error is at most a tolerance plus the change from
moving each real input by 4 ulp. Parameters span 1e-3 to 1e6, and tails go down to 1e-9.
"""

import jax
import numpy as np
from scipy import stats

from tests.distributions.cases import count

ULPS = 4 * 2.0**-23
TINY, HUGE = 1e-30, float(np.finfo(np.float32).max)
QUANTILES = ("icdf", "isf")


def _log_of(share, rest):
    return np.where(share < 0.5, np.log(share), np.log1p(-rest))


def _is_discrete(twin):
    return isinstance(twin.dist, stats.rv_discrete)


REFERENCES = {
    "log_prob": lambda t, x: t.logpmf(x) if _is_discrete(t) else t.logpdf(x),
    "cdf": lambda t, x: t.cdf(x),
    "sf": lambda t, x: t.sf(x),
    "log_cdf": lambda t, x: _log_of(t.cdf(x), t.sf(x)),
    "log_sf": lambda t, x: _log_of(t.sf(x), t.cdf(x)),
}


def run_probjax(case):
    """Parameters, probabilities, values at those probabilities, and each method's results."""

    def rounded(x):
        return np.float32(x).astype(float)

    def call(names, at):
        return jax.device_get(jax.jit(lambda d, at: {n: getattr(d, n)(at) for n in names})(d, at))

    rng = np.random.default_rng(0)
    params = [rounded(draw(rng, case.points)) for draw in case.ranges]
    far = rng.random(case.points) < 0.5
    p, d = (
        rounded(np.where(far, 10 ** rng.uniform(-9, 0, case.points), rng.random(case.points))),
        case.make(*params),
    )
    quantiles = call(QUANTILES, p)
    x = np.where(rng.random(case.points) < 0.5, *quantiles.values()).astype(float)
    x = rounded(np.where((x != 0) | d.support.is_discrete, np.clip(x, -1e30, 1e30), TINY))
    return params, p, x, quantiles | call(REFERENCES, x)


def with_slack(f, inputs, movable):
    """``f(*inputs)``, and how far it moves with the inputs."""
    value, slack = f(*inputs), 0
    for i in np.flatnonzero(movable):
        moved = [f(*inputs[:i], inputs[i] * (1 + h), *inputs[i + 1 :]) for h in (ULPS, -ULPS)]
        slack += np.nan_to_num(np.fmax(*np.abs(moved - value)), posinf=np.inf)
    return value, slack


def is_right(case, method, params, at, got):
    """Whether each of a method's results is right."""
    discrete = _is_discrete(case.reference(*case.example))
    movable = [draw is not count for draw in case.ranges]
    if method in QUANTILES:
        return _encloses(case, method, params, at, got.astype(float), movable, discrete)

    def reference(x, *params):
        return REFERENCES[method](case.reference(*params), x)

    value, slack = with_slack(reference, [at, *params], [not discrete, *movable])
    tolerance = 1e-5 * np.maximum(1, abs(value)) if method == "log_prob" else 1e-4 * abs(value)
    ok = (abs(got - value) <= tolerance + slack) & np.isfinite(value)
    ok |= (got == value.astype(np.float32)) | ((abs(value) < TINY) & (abs(got) < TINY))
    return ok | ((value == -np.inf) & (got < -700))  # There the reference has underflowed.


def _encloses(case, method, params, p, x, movable, discrete):
    """A quantile is right if the probabilities a tolerance to either side of it enclose ``p``."""
    sign, tail = (1, "cdf") if method == "icdf" else (-1, "sf")

    def holds(side):
        near = np.clip(x, -HUGE, HUGE)
        at = near + side * (1e-4 * np.abs(near) + TINY)
        if discrete:  # Any count within the tolerance will do; the bound below is the one before.
            at = np.floor(at) if side > 0 else np.minimum(np.ceil(at), near) - 1
        got, slack = with_slack(
            lambda *a: REFERENCES[tail](case.reference(*a), at), params, movable
        )
        return (side * sign * (got - p) >= -slack - ULPS * p) | (x == side * np.inf)

    return holds(-1) & holds(1)
