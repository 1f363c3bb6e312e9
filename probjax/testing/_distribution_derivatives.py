"""Checks a distribution's derivatives in its parameters, along one random direction."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax.distributions import Distribution

_STEP = 2e-3  # Of a central difference, relative to each parameter.
_DRAW_STEP = 1e-2  # Longer, so that a sampler's jumps are many enough to average.
_SLOPE = "the derivative of log_prob"

_Results = dict[str, Any]


def derivative_faults(
    d: Distribution, x: np.ndarray, few: np.ndarray, key: Array, sigmas: float
) -> list[str]:
    """The rules that ``d`` breaks, given draws ``x``, and the ``few`` to compare methods at."""
    d = jax.device_get(jax.jit(lambda d: d._prepare()[0])(d))  # A step need not keep a symmetry.
    tangent = _direction(d, np.random.default_rng(0))
    levels = np.linspace(0.05, 0.95, 20, dtype=np.float32).reshape(-1, *[1] * len(d.batch_shape))
    centre = np.median(x.astype(float), 0).astype(np.float32)
    spread = np.median(np.abs(x - centre), 0).astype(np.float32)

    def methods(d: Distribution) -> _Results:
        results = {"log_prob": d.log_prob(few)}
        with contextlib.suppress(NotImplementedError):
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
        moved = jax.tree.map(lambda a, t: a + step * t if _is_real(t) else a, d, tangent)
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
            slack = sigmas * error.std(0) / math.sqrt(len(x)) + 0.03 * np.abs(slope).mean(0) + 1e-4
            if (np.abs(error.mean(0)) > slack).any():
                faults.append("the derivative of sample must match a central difference on average")
        else:
            slack = 0.02 * np.abs(slope) + 2e-3 * (1 + np.abs(values[name]))
            # A few points may cross a kink or the end of the support within the step.
            if (np.abs(slope - difference) <= slack).mean() < 0.9:
                faults.append(f"the derivative of {name} must match a central difference")
    forward = [slopes[name].mean(0, float).ravel() for name in slopes if name != _SLOPE]
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(tangent), strict=True)
    reverse = [(g * t.astype(float)).ravel() for g, t in pairs if _is_real(t)]
    terms = np.concatenate([*forward, *(-r for r in reverse)])
    if not np.abs(terms.sum()) <= 1e-3 * np.abs(terms).sum() + 1e-5:
        faults.append("gradients must be finite, and agree with forward mode")
    return faults


def _direction(tree: Any, rng: np.random.Generator) -> Any:
    """A tangent that moves each continuous parameter in proportion to its size."""
    rules = getattr(tree, "arg_constraints", {})

    def along(path: Any, child: Any) -> Any:
        if not isinstance(child, np.ndarray):
            return _direction(child, rng)
        if not _is_real(child):
            return np.zeros(child.shape, jax.dtypes.float0)
        rule = rules.get(jax.tree_util.keystr(path, simple=True))
        size = 0 if rule and rule.is_discrete else np.nan_to_num(child, posinf=0, neginf=0)
        return np.asarray(size * rng.uniform(0.5, 1, child.shape), child.dtype)

    return jax.tree.map_with_path(
        along, tree, is_leaf=lambda node: node is not tree and node is not None
    )


def _is_real(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)
