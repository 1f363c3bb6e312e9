"""float32 against SciPy's float64 at the same inputs, over wide parameters and far tails.

A result is right if its error is at most a tolerance plus the change from moving each real input
by 4 ulp. Each method must be right at 99.9% of the points.
"""

import jax
import numpy as np
import pytest

from tests.distributions.cases import CASES, count

POINTS = 2000
ULPS = 4 * 2.0**-23
TINY, HUGE = 1e-30, float(np.finfo(np.float32).max)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def with_slack(f, inputs, movable):
    """``f(*inputs)``, and how far it moves with the inputs."""
    value, slack = f(*inputs), 0
    for i in np.flatnonzero(movable):
        moved = [f(*inputs[:i], inputs[i] * (1 + h), *inputs[i + 1 :]) for h in (ULPS, -ULPS)]
        slack += np.nan_to_num(np.fmax(*np.abs(moved - value)), posinf=np.inf)
    return value, slack


def log_of(share, rest):
    return np.where(share < 0.5, np.log(share), np.log1p(-rest))


def sweep(case):
    """For each method, the inputs and whether the result is right."""
    rng = np.random.default_rng(0)
    params = [draw(rng, POINTS).astype(np.float32).astype(float) for draw in case.ranges]
    tail = np.where(rng.random(POINTS) < 0.5, 10 ** rng.uniform(-9, 0, POINTS), rng.random(POINTS))
    p = tail.astype(np.float32).astype(float)
    d, twin = case.make(*params), case.reference
    quantiles = jax.device_get(jax.jit(lambda d, p: {"icdf": d.icdf(p), "isf": d.isf(p)})(d, p))
    discrete = d.support.is_discrete
    movable = [draw is not count for draw in case.ranges]

    # A quantile is right if the reference's probabilities, a tolerance to either side, enclose p.
    for name, x in quantiles.items():
        sign, method = (1, "cdf") if name == "icdf" else (-1, "sf")
        ok, x = np.ones(POINTS, bool), x.astype(float)
        for side in (-1, 1):
            near = np.clip(x, -HUGE, HUGE)
            at = near + side * (1e-4 * np.abs(near) + TINY)
            at = np.floor(at) if discrete else at
            got, slack = with_slack(lambda *a: getattr(twin(*a), method)(at), params, movable)  # noqa: B023
            ok &= (side * sign * (got - p) >= -slack - ULPS * p) | (x == side * np.inf)
        yield name, [*params, p, x], ok

    x = np.where(rng.random(POINTS) < 0.5, *quantiles.values()).astype(float)
    x = (
        np.where((x != 0) | discrete, np.clip(x, -1e30, 1e30), TINY)
        .astype(np.float32)
        .astype(float)
    )
    references = {
        "log_prob": lambda t, x: t.logpmf(x) if discrete else t.logpdf(x),
        "cdf": lambda t, x: t.cdf(x),
        "sf": lambda t, x: t.sf(x),
        "log_cdf": lambda t, x: log_of(t.cdf(x), t.sf(x)),
        "log_sf": lambda t, x: log_of(t.sf(x), t.cdf(x)),
    }
    results = jax.jit(lambda d, x: {name: getattr(d, name)(x) for name in references})(d, x)
    for name, got in jax.device_get(results).items():
        f, inputs = references[name], [x, *params]
        value, slack = with_slack(lambda x, *a: f(twin(*a), x), inputs, [not discrete, *movable])  # noqa: B023
        tolerance = 1e-5 * np.maximum(1, abs(value)) if name == "log_prob" else 1e-4 * abs(value)
        ok = (abs(got - value) <= tolerance + slack) | (got == value.astype(np.float32))
        ok |= (abs(value) < TINY) & (abs(got) < TINY)
        ok |= (value == -np.inf) & (got < -700)  # The reference has underflowed.
        yield name, [*params, x, got, value], ok


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_is_right_in_float32(case):
    faults = [
        f"{name}: {ok.mean():.2%} right; wrong at {np.transpose(columns)[~ok][:3].tolist()}"
        for name, columns, ok in sweep(case)
        if ok.mean() < 0.999
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_summaries_match_scipy(case):
    d, twin = case.make(*case.example), case.reference(*case.example)
    got = jax.jit(lambda d: (d.mean(), d.variance()))(d)
    np.testing.assert_allclose(got, [twin.mean(), twin.var()], rtol=1e-5)
    if type(d).__name__ not in ("Binomial", "NegativeBinomial"):  # Their entropy is a long sum.
        np.testing.assert_allclose(d.entropy(), twin.entropy(), rtol=1e-5)
