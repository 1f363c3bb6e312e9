"""Seeded sweeps of each function's domain, and the comparison with a reference.

Set ``PROBJAX_SWEEP_POINTS`` for a long sweep of every function, slope and precision, and
pass ``-s`` to see the errors.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import special

LONG = "PROBJAX_SWEEP_POINTS" in os.environ
POINTS = int(os.environ.get("PROBJAX_SWEEP_POINTS", "50"))

ULPS = 2


class Draws:
    """Columns of `POINTS` random numbers."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def uniform(self, low, high):
        return self.rng.uniform(low, high, POINTS)

    def scale(self, low, high):
        return np.exp(self.uniform(np.log(low), np.log(high)))

    def signed(self, low, high):
        return self.mix(-1, 1) * self.scale(low, high)

    def mix(self, *columns):
        choice = self.rng.integers(len(columns), size=POINTS)
        return np.choose(choice, np.broadcast_arrays(*columns, choice)[:-1])

    def near(self, *seams):
        """On, or just to either side of, the values where a method changes."""
        return self.mix(*seams) * (1 + self.mix(0, self.signed(1e-7, 1e-2)))

    def shape(self):
        typical = self.scale(0.1, 100)
        return self.mix(self.scale(1e-6, 1e9), self.scale(1e-3, 1e6), typical, self.near(1, 16, 40))

    def probability(self):
        return self.mix(self.scale(1e-30, 0.5), self.uniform(0, 1), 1 - self.scale(1e-7, 0.5))

    def deviations(self):
        """A distance from the mean, in standard deviations."""
        return self.mix(self.uniform(-3, 3), self.signed(1e-3, 30), self.near(-2, 2))


def as_float32(columns):
    return [np.asarray(column, np.float32) for column in columns]


# Compiling the slopes in a shape takes seconds. These functions share that code with a relative,
# so a short sweep differentiates them in their last argument only.
SHARED_SHAPE_SLOPES = {
    "gammainc", "log_gammainc", "gammaincinv", "betainc", "betaincc", "log_betaincc",
    "betainc_logit", "log_betainc_logit", "betainccinv", "betaincinv_logit",
    "log_binomial_logit",
}  # fmt: skip


@functools.cache
def compiled(name, axes):
    def run(*args):
        def along(moving):
            return getattr(special, name)(*(moving.get(i, arg) for i, arg in enumerate(args)))

        value, pull_back = jax.vjp(along, {i: args[i] for i in axes})
        return value, pull_back(jnp.ones_like(value))[0]

    return jax.jit(run)


def evaluate(name, args, dtype=np.float32):
    """The value, and reverse-mode slopes by argument index, at `POINTS` points or fewer."""
    axes = tuple(range(len(args)))
    if not LONG and dtype == np.float64:
        axes = ()
    elif not LONG and name in SHARED_SHAPE_SLOPES:
        axes = axes[-1:]
    with jax.enable_x64(dtype == np.float64):
        result = compiled(name, axes)(*(np.resize(np.asarray(arg, dtype), POINTS) for arg in args))
    return jax.tree.map(lambda column: np.asarray(column)[: len(args[0])], result)


def precisions(names, short_float64, quick):
    """Pairs of a name and a type. A short sweep tries float64 once for each table of terms.

    Those with a name outside `quick` are marked slow.
    """
    wide = names if LONG else short_float64
    pairs = [(name, np.float32) for name in names] + [(name, np.float64) for name in wide]
    assert set(quick) <= set(names)
    return [pytest.param(n, t, marks=() if n in quick else pytest.mark.slow) for n, t in pairs]


def slack(partials, args, dtype):
    """How far the result moves when every argument moves by `ULPS` units in the last place."""
    moves = [ULPS * np.spacing(np.abs(arg).astype(dtype)).astype(float) for arg in args]
    return sum(np.abs(partial) * move for partial, move in zip(partials, moves, strict=True))


def assert_close(label, got, expected, allowed, args):
    """A true value that is out of range only has to come out that small, or that large."""
    got = np.asarray(got, float)
    with np.errstate(invalid="ignore", divide="ignore"):
        share = np.nan_to_num(np.abs(got - expected) / allowed, nan=np.inf)
        share[(np.abs(expected) < 1e-30) & (np.abs(got) < 2e-30)] = 0
        share[(np.abs(expected) > 1e30) & (got * np.sign(expected) > 0.5e30)] = 0
    worst = share.argmax()
    message = (
        f"{label}: {share[worst]:.2g} of the allowed error at {[float(a[worst]) for a in args]}, "
        f"got {got[worst]:.9g} for {expected[worst]:.9g}; {(share > 1).sum()} points fail"
    )
    print(message)
    assert share[worst] <= 1, message
