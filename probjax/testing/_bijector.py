"""Checks that a bijector's methods agree with each other, with autodiff and with JAX."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape, Values, drop_last_axes
from probjax._promotion import standard_promotion
from probjax.bijectors import (
    Bijector,
    Identity,
    JointMap,
    as_reals,
    biject_to,
    check_bijector_type,
    transform_to,
)
from probjax.constraints import Constraint
from probjax.testing._differences import UNTRACEABLE, doubles
from probjax.testing._distribution import assert_that

_ULPS = 16  # Of a result, that rounding may cost on top of the tolerance.
_NAMES = {"y": "forward", "log_det": "the log-determinant", "back": "inverse"}

_Results = dict[str, Any]


def check_bijector(b: Bijector, x: Values, *, tolerance: float = 1e-4) -> None:
    """Tests a bijector, and raises an ``AssertionError`` that names any property that fails.

    It checks shapes; that ``x`` lies in the domain and its image in the codomain, and that neither
    set is too large or too small; the round trip; both log-determinants, ``sign`` and ``event_dim``
    against the Jacobian from autodiff; that gradients are not NaN; and that ``jit`` and ``vmap``,
    over values and over ``b``, change nothing.

    Args:
        b: If it is not bijective, ``inverse`` only has to give some input with the same image.
            A ``JointMap`` goes by parts.
        x: Where to test it. It may have batch axes, and is widened to float32. Pass moderate
            values: where a map saturates, autodiff is no reference.
        tolerance: Relative, and absolute below 1.
    """
    check_bijector_type(b, "check_bijector: b", allow_trees=True)
    if not 0 < tolerance < 1:
        raise ValueError(f"check_bijector: tolerance must be between 0 and 1, got {tolerance}")
    if b._maps_trees:
        return _check_tree(b, x, tolerance)
    x = as_reals(x, "check_bijector: x")
    batch, event = b._split(x.shape, b.event_dim)
    dtype = standard_promotion(jnp.result_type)(x, *b._reals, jnp.float32)
    x = jnp.broadcast_to(x.astype(dtype), batch + event)
    if not x.size:
        raise ValueError(f"check_bijector: x must not be empty, got shape {x.shape}")
    try:
        _check_shapes(b, x)
        results = doubles(jax.jit(_evaluate)(b, x))
        _check_sets(results)
        if b.bijective:
            slack = _check_jacobian(x, results, tolerance)
        else:
            slack = np.zeros(())
            _close(results["again"], results["y"], tolerance, "inverse must give a preimage")
        _close(doubles(b(x)), results["y"], tolerance, "without jit, forward must be the same")
        _check_routes(results, tolerance, slack)
    except AssertionError as error:
        raise AssertionError(f"{type(b).__name__}: {error}") from None
    except UNTRACEABLE as error:
        raise AssertionError(f"{type(b).__name__}: it must work under jit and vmap") from error


def _check_tree(b: Bijector, x: Any, tolerance: float) -> None:
    """A ``JointMap`` goes by parts. Then the whole must make the round trip."""
    if isinstance(b, JointMap):
        b._each(lambda part, value: check_bijector(part, value, tolerance=tolerance), x)
    x = jax.tree.map(lambda _, value: as_reals(value, "check_bijector: x"), b.event_dim, x)
    results, subject = doubles(jax.jit(_round_trip)(b, x)), type(b).__name__
    if b.bijective:
        rule = f"{subject}: inverse must undo forward"
        jax.tree.map(
            lambda got, own: _close(got, own, tolerance, rule), results["back"], doubles(x)
        )
        rule = f"{subject}: the log-determinant of inverse must be minus that of forward"
        _close(results["inverse_log_det"], -results["log_det"], tolerance, rule)


def _check_shapes(b: Bijector, x: Array) -> None:
    assert_that(b.inv.inv is b, "inv.inv must be the bijector itself")
    assert_that(b.event_dim == b.domain.event_dim, "event_dim must be that of the domain")
    b.forward_shape(x.shape)  # An `x` that does not fit is the caller's fault.
    try:
        y = jax.eval_shape(b.forward, x)
        back = jax.eval_shape(b.inverse, y)
    except ValueError as error:
        raise AssertionError(
            f"results must have the shapes of their event axes: {error}"
        ) from error
    shapes = {
        "forward": (y.shape, b.forward_shape(x.shape)),
        "inverse": (back.shape, b.inverse_shape(y.shape)),
        "the round trip": (b.inverse_shape(y.shape), x.shape),
        "the batch": (
            drop_last_axes(y.shape, b.codomain.event_dim),
            drop_last_axes(x.shape, b.event_dim),
        ),
    }
    for name, (got, expected) in shapes.items():
        assert_that(got == expected, f"the shape of {name} must be {expected}, got {got}")


def _round_trip(b: Bijector, x: Array) -> _Results:
    if not b.bijective:
        return {"y": b(x), "back": b.inverse(b(x))}
    y, log_det = b.forward_and_log_det(x)
    back, inverse_log_det = b.inverse_and_log_det(y)
    return {"y": y, "log_det": log_det, "back": back, "inverse_log_det": inverse_log_det}


def _evaluate(b: Bijector, x: Array) -> _Results:
    """Everything that is compared, as one computation."""
    results, pull_back = jax.vjp(lambda x: _round_trip(b, x), x)
    y, back = results["y"], results["back"]
    stacked = jax.vmap(lambda: b, axis_size=2)()
    results = results | {
        "gradient": pull_back(jax.tree.map(jnp.ones_like, results))[0],
        "again": b(back),
        "in domain": b.domain.check(x),
        "in codomain": b.codomain.check(y),
        "alone": (b.forward(x), b.inverse(y)),
        "by inv": (b.inv.inverse(x), b.inv.forward(y)),
        "across": _over_whole_sets(b, x, y),
        "under vmap": jax.vmap(_round_trip)(stacked, jnp.stack([x, x])),
    }
    if stacked._batch_shape == (2, *b._batch_shape):  # Else its leaves have no batch axes.
        axis = x.ndim - b.event_dim - len(b._batch_shape)
        batched = _round_trip(stacked, jnp.expand_dims(x, axis))
        results["out of vmap"] = {name: jnp.moveaxis(r, axis, 0) for name, r in batched.items()}
    if b.bijective:
        results |= _derivatives(b, x) | {"log_det_back": b.log_det_jacobian(back)}
    return results


def _over_whole_sets(b: Bijector, x: Array, y: Array) -> _Results:
    """Both directions at points all over their sets, where there is a map onto those."""

    def spread(set_: Constraint, like: Array) -> Array:
        with contextlib.suppress(NotImplementedError):
            onto = transform_to(set_)
            points = np.random.default_rng(0).uniform(-2, 2, (8, *onto.inverse_shape(like.shape)))
            return onto(jnp.asarray(points, like.dtype))
        return like

    images, targets = b.forward(spread(b.domain, x)), spread(b.codomain, y)
    preimages = b.inverse(targets)
    return {
        "forward": images,
        "inverse": preimages,
        "inside": b.codomain.check(images),
        "targets": targets,
        "reached": b.forward(preimages),
    }


def _derivatives(b: Bijector, x: Array) -> _Results:
    """For each member of the batch, how the free entries of ``x`` and of its image move."""
    chart = biject_to(b.domain) if b.domain._is_lower_dimensional else Identity()
    free, batch = chart.inverse(x), drop_last_axes(x.shape, b.event_dim)
    event = free.shape[len(batch) :]
    basis = jnp.eye(math.prod(event), dtype=x.dtype).reshape(-1, *(1,) * len(batch), *event)
    # The last direction moves each member at its own rate, which shows up any that interact.
    rates = np.random.default_rng(0).uniform(1, 2, batch).astype(x.dtype)
    directions = jnp.broadcast_to(basis, (len(basis), *free.shape))
    uneven = directions.sum(0) * rates.reshape(batch + (1,) * len(event))

    def both(free: Array) -> tuple[Array, Array]:
        inputs = _coordinates(b.domain, chart(free), batch)
        return inputs, _coordinates(b.codomain, b(chart(free)), batch)

    inputs, outputs = jax.vmap(lambda v: jax.jvp(both, (free,), (v,))[1], out_axes=-1)(
        jnp.concatenate([directions, uneven[None]])
    )
    results = {
        "inputs": inputs[..., :-1],
        "outputs": outputs[..., :-1],
        "uneven": outputs[..., -1] / rates.reshape(-1, 1),
    }
    if not b.event_dim:
        with contextlib.suppress(NotImplementedError):
            results["sign"] = jnp.broadcast_to(b.sign, batch)
    return results


def _coordinates(set_: Constraint, x: Array, batch: Shape) -> Array:
    return jax.vmap(set_._coordinates)(x.reshape(-1, *x.shape[len(batch) :]))


def _check_sets(results: _Results) -> None:
    across = results["across"]
    assert_that(results["in domain"].all(), "x must lie in the domain")
    assert_that(results["in codomain"].all(), "forward(x) must lie in the codomain")
    for method, name in (("forward", "domain"), ("inverse", "codomain")):
        defined = not np.isnan(across[method]).any()
        assert_that(defined, f"{method} must be defined on all of the {name}, but gives NaN")
    assert_that(across["inside"].all(), "forward must take all of the domain into the codomain")


def _check_jacobian(x: Array, results: _Results, tolerance: float) -> np.ndarray:
    """Returns how far rounding may move each preimage."""
    rounding = _ULPS * float(jnp.finfo(x.dtype).eps)
    inputs, outputs, log_det = results["inputs"], results["outputs"], results["log_det"]
    sizes = inputs.shape[1], outputs.shape[1]
    assert_that(sizes[0] == sizes[1], f"domain and codomain must have one dimension, got {sizes}")
    apart = np.abs(results["uneven"] - outputs.sum(-1)) <= tolerance * np.abs(outputs).sum(-1)
    assert_that(np.isfinite(outputs).all(), "the Jacobian must be finite")
    assert_that(apart.all(), "entries may only interact along the event axes")
    (signs, volume), unit = np.linalg.slogdet(outputs), np.linalg.slogdet(inputs)[1]
    expected = (volume - unit).reshape(log_det.shape)
    rule = "the log-determinant must be that of the autodiff Jacobian"
    summed = rounding * sizes[0]
    _close(log_det, expected, tolerance, rule, slack=summed)
    if "sign" in results:
        assert_that((results["sign"].ravel() == signs).all(), "sign must be that of the slope")

    # Rounding y moves its preimage by as much as the inverse stretches.
    stretch = np.abs(inputs @ np.linalg.inv(outputs)).sum(-1).max(-1)
    size = np.abs(results["y"]).reshape(len(stretch), -1).max(-1)
    slack = (rounding * stretch * size).reshape(log_det.shape + (1,) * (x.ndim - log_det.ndim))
    _close(results["back"], doubles(x), tolerance, "inverse must undo forward", slack=slack)
    rule = "the log-determinant of inverse must be minus that of forward"
    _close(results["inverse_log_det"], -results["log_det_back"], tolerance, rule, slack=summed)
    across = results["across"]  # Coarsely: these points were not chosen to be well conditioned.
    _close(across["reached"], across["targets"], 0.05, "forward must reach all of the codomain")
    return slack


def _check_routes(results: _Results, tolerance: float, slack: np.ndarray) -> None:
    """Every other way to compute a result must give the same."""

    def compare(route: str, name: str, value: np.ndarray) -> None:
        rule = f"{route}, {_NAMES[name]} must be the same"
        _close(value, results[name], tolerance, rule, slack=slack if name == "back" else 0)

    for route in ("alone", "by inv"):
        compare(route, "y", results[route][0])
        compare(route, "back", results[route][1])
    assert_that(not np.isnan(results["gradient"]).any(), "gradients must not be NaN")
    for route in ("under vmap", "out of vmap"):
        for name, value in results.get(route, {}).items():
            if name != "inverse_log_det":  # Rounding moves the point that it is taken at.
                compare(route, name, value)


def _close(got: Any, expected: Any, tolerance: float, rule: str, *, slack: Any = 0) -> None:
    got, expected = np.broadcast_arrays(got, expected)
    with np.errstate(invalid="ignore"):
        ok = np.abs(got - expected) <= tolerance * np.maximum(1, np.abs(expected)) + slack
    ok = ok & np.isfinite(expected)
    worst = np.unravel_index(ok.argmin(), ok.shape)
    assert_that(ok.all(), f"{rule}: expected {expected[worst]:.7g}, got {got[worst]:.7g}")
