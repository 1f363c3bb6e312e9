"""Checks that a distribution's methods agree with each other, with its samples and with JAX."""

import contextlib
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import as_key, check_count
from probjax.distributions._atoms import IntervalWithAtoms, is_atom
from probjax.distributions._distribution import Distribution, check_distribution_type

_SIGMAS = 6  # Standard errors that a statistic may be off by.
_POINTS = 64  # Draws at which methods and derivatives are compared.
_STEP = 2e-3  # Of a central difference, relative to each parameter.

_Results = dict[str, Any]


def check_distribution(
    d: Distribution,
    *,
    key: Array | None = None,
    num_samples: int = 10_000,
    skip: Collection[str] = (),
) -> None:
    """Raises ``AssertionError``, naming the property, unless ``d`` behaves as it should.

    It checks shapes under ``vmap``, ``scan``, broadcasting and empty batches; that the density is
    the slope of the CDF, or sums to 1 over a finite support; samples against the CDF, quantiles,
    moments, entropy and mode; derivatives in the parameters against differences; and that invalid
    parameters give NaN. What ``d`` has no formula for is left out.

    Pass moderate parameters, inside their sets: derivatives move them by 0.2%, and a variance is
    checked by the fourth moment of the samples. ``skip`` names summaries to leave out, such as a
    ``"variance"`` that is circular.
    """
    check_distribution_type(d, "check_distribution: d")
    check_count(num_samples, "num_samples", "check_distribution", minimum=1000)
    key = jax.random.key(0) if key is None else as_key(key, "check_distribution")
    try:
        _check_shapes(d, key)
        x = jax.jit(lambda d: d.sample(key, num_samples))(d)
        _require(np.all(d.support.check(x)), "samples must lie in the support")
        results = jax.tree.map(_as_float, jax.jit(_evaluate)(d, x))
        _check_samples(_as_float(x), {n: r for n, r in results.items() if n not in skip})
        _check_consistency(d, _as_float(x[:_POINTS]), results)
        _check_derivatives(d, x[:_POINTS], key)
    except AssertionError as error:
        raise AssertionError(f"{type(d).__name__}: {error}") from None


def _check_shapes(d: Distribution, key: Array) -> None:
    def run(d: Distribution) -> tuple[Array, Array]:
        return d.sample_and_log_prob(key, (2,))

    def scanned(d: Distribution) -> Distribution:
        return jax.lax.scan(lambda d, _: (d, d), d, length=3)[1]

    variants: dict[str, tuple[Callable[[Distribution], Distribution], tuple[int, ...]]] = {
        "as given": (lambda d: d, ()),
        "out of vmap": (lambda d: jax.vmap(lambda: d, axis_size=3)(), (3,)),
        "out of scan": (scanned, (3,)),
        "with an empty batch": (lambda d: d.broadcast_to((0, *d.batch_shape)), (0,)),
    }
    for name, (make, leading) in variants.items():
        x, log_prob = jax.eval_shape(run, jax.eval_shape(make, d))
        shape = (2, *leading, *d.batch_shape)
        expected = (shape + d.event_shape, d.dtype, shape)
        got = (x.shape, x.dtype, log_prob.shape)
        _require(got == expected, f"{name}, shapes and type must be {expected}, got {got}")
    _, log_prob = jax.eval_shape(lambda d: jax.vmap(run)(scanned(d)), d)
    _require(log_prob.shape == (3, 2, *d.batch_shape), "it must map over a batch axis")


def _evaluate(d: Distribution, x: Array) -> _Results:
    """Every quantity that ``d`` has a formula for."""
    few = x[:_POINTS].astype(d._float_dtype)
    levels = jnp.expand_dims(jnp.linspace(0.02, 0.98, 25), range(1, 1 + len(d.batch_shape)))

    def density_from_cdf() -> Array:
        if d.support.is_discrete:
            return d.cdf(few) - d.cdf(few - 1)
        cdf, slope = jax.jvp(d.cdf, (few,), (jnp.ones_like(few),))
        if not isinstance(d.support, IntervalWithAtoms):
            return slope
        before = jnp.where(few == 0, -jnp.finfo(few.dtype).tiny, jnp.nextafter(few, -jnp.inf))
        return jnp.where(is_atom(d.support, few), cdf - d.cdf(before), slope)

    formulas: dict[str, Callable[[], Any]] = {
        "log_prob": lambda: d.log_prob(x),
        "tails": lambda: (d.cdf(few), d.sf(few), d.log_cdf(few), d.log_sf(few)),
        "density": density_from_cdf,
        "quantiles": lambda: (levels, d.icdf(levels), d.isf(1 - levels)),
        "total": lambda: d.prob(d.enumerate_support()).sum(0),
        "mean": d.mean,
        "variance": d.variance,
        "entropy": d.entropy,
        "peak": lambda: d.log_prob(d.mode()),
        "invalid": lambda: jax.tree.map(lambda leaf: leaf * jnp.nan, d).log_prob(few),
    }
    results = {}
    for name, formula in formulas.items():
        with contextlib.suppress(NotImplementedError):
            results[name] = formula()
    return results


def _check_samples(x: np.ndarray, results: _Results) -> None:
    def agrees(draws: np.ndarray, expected: np.ndarray, name: str) -> None:
        slack = _SIGMAS * draws.std(0) / math.sqrt(len(draws)) + 1e-4 * np.abs(expected)
        ok = (np.abs(draws.mean(0) - expected) <= slack) | ~np.isfinite(expected)
        _require(ok.all(), f"{name} is {expected}, but the samples give {draws.mean(0)}")

    log_prob = results["log_prob"]
    _require(np.isfinite(log_prob).all(), "its own samples must have a finite log_prob")
    if "variance" in results and "mean" in results:
        mean = np.where(np.isfinite(results["variance"]), results["mean"], np.nan)
        agrees(x, mean, "mean")
        agrees((x - results["mean"]) ** 2, results["variance"], "variance")
    if "entropy" in results:
        agrees(-log_prob, results["entropy"], "entropy")
    if "peak" in results:
        _require(not (log_prob > results["peak"] + 1e-4).any(), "no sample may beat the mode")
    if "quantiles" in results:
        slack = _SIGMAS / 2 / math.sqrt(len(x))
        levels, *quantiles = results["quantiles"]
        for name, at in zip(("icdf", "isf"), quantiles, strict=True):
            under, up_to = (x[:, None] < at).mean(0), (x[:, None] <= at).mean(0)
            ok = (under <= levels + slack) & (up_to >= levels - slack)
            _require(ok.all(), f"{name} must give the quantiles of the samples")
    if "tails" in results:
        observed = (x[:, None] <= x[:_POINTS]).mean(0)
        ok = np.abs(observed - results["tails"][0]) <= _SIGMAS / 2 / math.sqrt(len(x))
        _require(ok.all(), "cdf must give the share of samples up to a value")


def _check_consistency(d: Distribution, x: np.ndarray, results: _Results) -> None:
    if "tails" in results:
        cdf, sf, log_cdf, log_sf = results["tails"]
        _close(cdf + sf, 1, "cdf + sf must be 1")
        _close(np.exp([log_cdf, log_sf]), [cdf, sf], "log_cdf and log_sf must be their logs")
        density = np.exp(results["log_prob"][: len(x)])
        _close(results["density"], density, "prob must be the slope, or the step, of cdf")
    if "total" in results:
        _close(results["total"], 1, "probabilities must sum to 1")
    if d.validate_args is not False:
        _require(np.isnan(results["invalid"]).all(), "NaN parameters must give a NaN log_prob")


def _check_derivatives(d: Distribution, x: Array, key: Array) -> None:
    """Along one random direction in the continuous parameters, by forward mode."""
    d = d._prepare()[0]
    rng = np.random.default_rng(0)

    def direction(path: Any, leaf: Array) -> Array:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if (constraint := _owner(d, path).arg_constraints.get(name)) and constraint.is_discrete:
            return jnp.zeros_like(leaf)
        return jnp.asarray(
            np.nan_to_num(leaf, posinf=0, neginf=0) * rng.uniform(0.5, 1, leaf.shape)
        )

    def smooth(d: Distribution) -> _Results:
        results = {"log_prob": d.log_prob(x)}
        with contextlib.suppress(NotImplementedError):
            results["cdf"] = d.cdf(x)
        return results | ({"sample": d.sample(key, len(x))} if d.has_grad else {})

    tangent = jax.tree.map(lambda t, a: t.astype(a.dtype), jax.tree.map_with_path(direction, d), d)
    run = jax.jit(lambda d: jax.jvp(smooth, (d,), (tangent,)))
    values, slopes = run(d)
    ahead, behind = (run(_moved(d, tangent, step))[0] for step in (_STEP, -_STEP))
    for name, slope in slopes.items():
        _require(np.isfinite(slope).all(), f"the derivative of {name} must be finite")
        with np.errstate(invalid="ignore"):
            difference = (_as_float(ahead[name]) - _as_float(behind[name])) / (2 * _STEP)
        ok = np.abs(slope - difference) <= 0.02 * np.abs(slope) + 2e-3 * (1 + np.abs(values[name]))
        # A few points may cross a kink or the end of the support within the step.
        _require(ok.mean() >= 0.9, f"the derivative of {name} must match a central difference")


def _owner(d: Any, path: Any) -> Any:
    for step in path[:-1]:
        d = d[step.idx] if isinstance(step, jax.tree_util.SequenceKey) else getattr(d, step.name)
    return d


def _moved(d: Distribution, tangent: Distribution, step: float) -> Distribution:
    return jax.tree.map(lambda leaf, t: leaf + step * t, d, tangent)


def _as_float(x: Any) -> np.ndarray:
    return np.asarray(x, float)


def _close(got: Any, expected: Any, rule: str) -> None:
    _require(np.allclose(got, expected, rtol=1e-3, atol=1e-5), rule)


def _require(ok: Any, rule: str) -> None:
    if not ok:
        raise AssertionError(rule)
