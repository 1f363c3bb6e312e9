"""Checks that a distribution's methods agree with each other, with its samples and with JAX."""

import contextlib
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import as_key, check_choice, check_count
from probjax._promotion import standard_promotion
from probjax.distributions import (
    Distribution,
    Empirical,
    IntervalWithAtoms,
    Joint,
    JointNamed,
    check_distribution_type,
    is_atom,
)
from probjax.testing._arguments import is_float
from probjax.testing._differences import doubles

_SIGMAS = 6  # Standard errors that a statistic may be off by.
_POINTS = 64  # Draws at which methods and derivatives are compared.
_OPTIONAL = ("mean", "variance", "entropy", "mode", "density")
_STEP = 2e-3  # Of a central difference, relative to each parameter.
_DRAW_STEP = 1e-2  # Longer, so that a sampler's jumps are many enough to average.
_SLOPE = "the derivative of log_prob"

_Results = dict[str, Any]


def check_distribution(
    d: Distribution,
    *,
    key: Array | None = None,
    num_samples: int = 10_000,
    skip: Collection[str] = (),
) -> None:
    """Tests a distribution, and raises an ``AssertionError`` that names any property that fails.

    It checks shapes under ``vmap``, ``scan``, broadcasting and empty batches, with parameters of
    mixed rank; that new values need no new trace; that the density is the slope of the CDF, or sums
    to 1 over a finite support; samples against the CDF, quantiles, moments, entropy and mode;
    derivatives in the parameters, in both modes, against differences; and that invalid parameters
    raise or give NaN. What ``d`` has no formula for is left out, and a ``Joint`` goes by parts.

    Args:
        d: With moderate parameters, inside their sets: derivatives move them by 1%, and a variance
            is checked by the fourth moment of the samples.
        key, num_samples: Decide the samples, of which there must be at least 1000.
        skip: Comparisons that do not apply, such as a ``"variance"`` that is circular, out of
            ``"mean"``, ``"variance"``, ``"entropy"``, ``"mode"`` and ``"density"``.
    """
    check_distribution_type(d, "check_distribution: d")
    check_count(num_samples, "num_samples", "check_distribution", minimum=1000)
    key = jax.random.key(0) if key is None else as_key(key, "check_distribution")
    for name in skip:
        check_choice(name, _OPTIONAL, "skip", "check_distribution")
    if isinstance(d, Joint | JointNamed):
        for part in _parts(d, key):
            check_distribution(part, key=key, num_samples=num_samples, skip=skip)
        return
    try:
        _check_shapes(d, key)
        _check_construction(d)
        x = np.asarray(d.sample(key, num_samples))
        results = doubles(jax.jit(_evaluate)(d, x))
        results = {name: result for name, result in results.items() if name not in skip}
        _check_samples(doubles(x), results)
        _check_consistency(d, doubles(x[:_POINTS]), results)
        _check_derivatives(d, x, key)
    except AssertionError as error:
        raise AssertionError(f"{type(d).__name__}: {error}") from None


def _parts(d: Joint | JointNamed, key: Array) -> list[Distribution]:
    """Those of a ``JointNamed`` are taken at one draw of its first member."""
    if isinstance(d, Joint):
        return d._flatten()[0]
    first = d[(0,) * len(d.batch_shape)]
    values = first.sample(key)
    return [first._graph.distribution(name, values) for name in first._survey()[1]]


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
        assert_that(got == expected, f"{name}, shapes and type must be {expected}, got {got}")
    _, log_prob = jax.eval_shape(lambda d: jax.vmap(run)(scanned(d)), d)
    assert_that(log_prob.shape == (3, 2, *d.batch_shape), "it must map over a batch axis")


def _check_construction(d: Distribution) -> None:
    """Builds ``d`` again from its fields, if its constructor takes them."""
    fields = {d._argument(name): vars(d)[name] for name, f in d._fields.items() if f.init}
    try:
        inspect.signature(type(d)).bind(**fields)
    except TypeError:
        return

    def signature(d: Distribution) -> tuple[Any, list[Any]]:
        leaves, structure = jax.tree.flatten(d)
        return structure, [(a.shape, a.dtype, a.weak_type) for a in jax.eval_shape(lambda: leaves)]

    assert_that(
        signature(type(d)(**fields)) == signature(d), "an equal copy must need no new trace"
    )
    for name in map(d._argument, d.arg_constraints):

        def build(value: Any, name: str = name) -> Distribution:
            return type(d)(**fields | {name: value})

        value = np.asarray(fields[name])
        stacked = jax.eval_shape(jax.vmap(build), np.broadcast_to(value, (3, 2, *value.shape)))
        got, expected = stacked.batch_shape, (3, 2, *d.batch_shape)
        assert_that(
            got == expected, f"mapped over {name}, batch_shape must be {expected}, got {got}"
        )
        if d.validate_args is not False:
            with contextlib.suppress(ValueError):
                build(value * np.nan)
                raise AssertionError(f"a NaN {name} must raise ValueError")


def _evaluate(d: Distribution, x: Array) -> _Results:
    """Every quantity that ``d`` has a formula for."""
    few = x[:_POINTS].astype(jax.eval_shape(d.log_prob, x).dtype)
    levels = np.linspace(0.02, 0.98, 25).reshape(-1, *[1] * len(d.batch_shape))
    invalid = jax.tree.map(lambda a: a * jnp.nan if is_float(a) else a, d)

    def density_from_cdf() -> Array:
        if d.support.is_discrete:
            return d.cdf(few) - d.cdf(few - 1)
        cdf, slope = jax.jvp(d.cdf, (few,), (jnp.ones_like(few),))
        if not isinstance(d.support, IntervalWithAtoms):
            return slope
        before = jnp.where(few == 0, -jnp.finfo(few.dtype).tiny, jnp.nextafter(few, -jnp.inf))
        return jnp.where(is_atom(d.support, few), cdf - d.cdf(before), slope)

    formulas: dict[str, Callable[[], Any]] = {
        "inside": lambda: d.support.check(x),
        "log_prob": lambda: d.log_prob(x),
        "tails": lambda: (d.cdf(few), d.sf(few), d.log_cdf(few), d.log_sf(few)),
        "density": density_from_cdf,
        "quantiles": lambda: (levels, d.icdf(levels), d.isf(1 - levels)),
        "total": lambda: d.prob(d.enumerate_support()).sum(0),
        "mean": d.mean,
        "variance": d.variance,
        "entropy": d.entropy,
        "mode": lambda: d.log_prob(d.mode()),
        "invalid": lambda: invalid.log_prob(few),
    }
    if d.event_shape:  # A joint CDF is neither the integral of one slope nor 1 less a tail.
        del formulas["tails"], formulas["density"]
    results = {}
    for name, formula in formulas.items():
        with contextlib.suppress(NotImplementedError):
            results[name] = formula()
    return results


def _check_samples(x: np.ndarray, results: _Results) -> None:
    def agrees(draws: np.ndarray, expected: np.ndarray, name: str) -> None:
        with np.errstate(invalid="ignore"):  # A moment may be infinite.
            slack = _SIGMAS * draws.std(0) / math.sqrt(len(draws)) + 1e-4 * np.abs(expected)
            ok = (np.abs(draws.mean(0) - expected) <= slack) | ~np.isfinite(expected)
        assert_that(ok.all(), f"{name} is {expected}, but the samples give {draws.mean(0)}")

    log_prob, share_slack = results["log_prob"], _SIGMAS / 2 / math.sqrt(len(x))
    assert_that(results["inside"].all(), "samples must lie in the support")
    assert_that(np.isfinite(log_prob).all(), "its own samples must have a finite log_prob")
    if "variance" in results and "mean" in results:
        mean = np.where(np.isfinite(results["variance"]), results["mean"], np.nan)
        agrees(x, mean, "mean")
        agrees((x - results["mean"]) ** 2, results["variance"], "variance")
    if "entropy" in results:
        agrees(-log_prob, results["entropy"], "entropy")
    if "mode" in results:
        assert_that(not (log_prob > results["mode"] + 1e-4).any(), "no sample may beat the mode")
    if "quantiles" in results:
        levels, *quantiles = results["quantiles"]
        for name, at in zip(("icdf", "isf"), quantiles, strict=True):
            under, up_to = (x[:, None] < at).mean(0), (x[:, None] <= at).mean(0)
            ok = (under <= levels + share_slack) & (up_to >= levels - share_slack)
            assert_that(ok.all(), f"{name} must give the quantiles of the samples")
    if "tails" in results:
        observed = (x[:, None] <= x[:_POINTS]).mean(0)
        ok = np.abs(observed - results["tails"][0]) <= share_slack
        assert_that(ok.all(), "cdf must give the share of samples up to a value")


def _check_consistency(d: Distribution, x: np.ndarray, results: _Results) -> None:
    if "tails" in results:
        cdf, sf, log_cdf, log_sf = results["tails"]
        _close(cdf + sf, 1, "cdf + sf must be 1")
        _close(np.exp([log_cdf, log_sf]), [cdf, sf], "log_cdf and log_sf must be their logs")
    if "density" in results:
        density = np.exp(results["log_prob"][: len(x)])
        _close(results["density"], density, "prob must be the slope, or the step, of cdf")
    if "total" in results:
        _close(results["total"], 1, "probabilities must sum to 1")
    if d.validate_args is not False:
        assert_that(np.isnan(results["invalid"]).all(), "NaN parameters must give a NaN log_prob")


def _check_derivatives(d: Distribution, x: np.ndarray, key: Array) -> None:
    """Those in the parameters, along one random direction, given the draws ``x``."""
    few = x[:_POINTS]
    d = jax.device_get(jax.jit(_unchecked)(d))  # A step need not keep a symmetry.
    tangent = _direction(d, np.random.default_rng(0))
    levels = np.linspace(0.05, 0.95, 20, dtype=np.float32).reshape(-1, *[1] * len(d.batch_shape))
    centre = np.median(x.astype(float), 0, keepdims=True).astype(np.float32)
    spread = np.median(np.abs(x - centre), 0, keepdims=True).astype(np.float32)

    def methods(d: Distribution) -> _Results:
        results = {"log_prob": d.log_prob(few)}
        with contextlib.suppress(NotImplementedError):
            if not d.event_shape:
                results["cdf"] = d.cdf(few)
            if d.has_grad:
                results["icdf"] = d.icdf(levels)
        if d.has_grad:  # Bounded, so that even a heavy tail has a mean.
            z = jnp.tanh((d.sample(key, len(x)) - centre) / np.where(spread > 0, 2 * spread, 1))
            results["sample"] = jnp.stack([z, z**2], 1)
        return results

    def slope_of_log_prob(d: Distribution) -> Array:
        return jax.jvp(lambda d: d.log_prob(few), (d,), (tangent,))[1]

    @jax.jit
    def run(d: Distribution) -> tuple[_Results, _Results, Distribution]:
        values, push = jax.linearize(methods, d)
        means = {name: jnp.full_like(v, 1 / len(v)) for name, v in values.items()}
        slopes, (gradient,) = push(tangent), jax.linear_transpose(push, d)(means)
        values[_SLOPE], slopes[_SLOPE] = jax.jvp(slope_of_log_prob, (d,), (tangent,))
        return values, slopes, gradient

    def at(step: float) -> Any:
        moved = jax.tree.map(lambda a, t: a + step * t if is_float(t) else a, d, tangent)
        return jax.device_get(run(moved))

    def differences(step: float) -> _Results:
        with np.errstate(invalid="ignore"):
            return jax.tree.map(lambda a, b: (a - b) / (2 * step), at(step)[0], at(-step)[0])

    (values, slopes, gradient), faults = at(0), []
    for name, difference in differences(_STEP).items():
        slope = slopes[name]
        if not np.isfinite(slope).all():
            faults.append(f"the derivative of {name} must be finite")
        elif name == "sample":
            # A sampler may reject, and so jump: only means have to move as its derivative says.
            error = differences(_DRAW_STEP)[name] - slope
            slack = _SIGMAS * error.std(0) / math.sqrt(len(x)) + 0.03 * np.abs(slope).mean(0) + 1e-4
            if (np.abs(error.mean(0)) > slack).any():
                faults.append("the derivative of sample must match a central difference on average")
        else:
            slack = 0.02 * np.abs(slope) + 2e-3 * (1 + np.abs(values[name]))
            # A few points may cross a kink or the end of the support within the step.
            if (np.abs(slope - difference) <= slack).mean() < 0.9:
                faults.append(f"the derivative of {name} must match a central difference")
    forward = [slopes[name].mean(0, float).ravel() for name in slopes if name != _SLOPE]
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(tangent), strict=True)
    reverse = [(g * t.astype(float)).ravel() for g, t in pairs if is_float(t)]
    terms = np.concatenate([*forward, *(-r for r in reverse)])
    if not np.abs(terms.sum()) <= 1e-3 * np.abs(terms).sum() + 1e-5:
        faults.append("gradients must be finite, and agree with forward mode")
    assert_that(not faults, "; ".join(faults))


@standard_promotion
def _unchecked(d: Distribution) -> Distribution:
    return d._prepare()[0]


def _direction(tree: Any, rng: np.random.Generator) -> Any:
    """A tangent that moves each continuous parameter in proportion to its size."""
    rules = getattr(tree, "arg_constraints", {})

    def along(path: Any, child: Any) -> Any:
        if not isinstance(child, np.ndarray):
            return _direction(child, rng)
        if not is_float(child):
            return np.zeros(child.shape, jax.dtypes.float0)
        rule = rules.get(jax.tree_util.keystr(path, simple=True))
        is_atoms = isinstance(tree, Empirical) and child is tree.samples
        size = (
            0
            if is_atoms or (rule and rule.is_discrete)
            else np.nan_to_num(child, posinf=0, neginf=0)
        )
        return np.asarray(size * rng.uniform(0.5, 1, child.shape), child.dtype)

    return jax.tree.map_with_path(
        along, tree, is_leaf=lambda node: node is not tree and node is not None
    )


def _close(got: Any, expected: Any, rule: str) -> None:
    assert_that(np.allclose(got, expected, rtol=1e-3, atol=1e-5), rule)


def assert_that(ok: Any, rule: str) -> None:
    if not ok:
        raise AssertionError(rule)
