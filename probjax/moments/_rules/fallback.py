"""Smooth operations with no rule: their tangent, and what it leaves out at sigma points."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from probjax._jaxpr import partition
from probjax.distributions import safe_sqrt
from probjax.moments._core.random import Link, Random, UnsupportedError, derive, mean_of
from probjax.moments._rules.sigma_points import average, sigma_points

_MAX_ELEMENTS = 2**22  # Of a Jacobian, at a time.
_POINTS = 512


def linearised(f: Callable[..., Sequence[Array]], args: Sequence[Any]) -> list[Any]:
    """The results of ``f``, with an error in place of each one that has no slope."""
    results: list[Any] = []
    for i, mu in enumerate(f(*map(mean_of, args))):
        if not jnp.issubdtype(mu.dtype, jnp.floating):
            results.append(UnsupportedError(f"its result would be an uncertain {mu.dtype}"))
            continue
        links = slopes(one := lambda *xs, i=i: f(*xs)[i], args)
        shift, noise = _curvature(one, args)
        results.append(derive(mu + shift, links, noise))
    return results


def _curvature(f: Callable[..., Array], args: Sequence[Any]) -> tuple[Array, Array]:
    """What the mean and the variance gain over the tangent's: all of it, where the slope is 0."""
    uncertain, merge = partition(args, lambda x: isinstance(x, Random))
    mu, unflatten = ravel_pytree([x.mu for x in uncertain])
    scale = safe_sqrt(ravel_pytree([x.var for x in uncertain])[0])

    def of_flat(x: Array) -> Array:
        return f(*map(mean_of, merge(unflatten(x))))

    centre, tangent = jax.linearize(of_flat, mu)

    def sums(z: Array) -> list[Array]:
        # Taken as independent, values can leave a domain that they keep to, as `x @ x.T` does.
        is_inside = jnp.isfinite(of_flat(lax.stop_gradient(mu + scale * z))).all()
        step = jnp.where(is_inside, scale * z, 0)
        line = tangent(step)
        rest = of_flat(mu + step) - centre - line
        rest = jnp.where(jnp.abs(rest) > 16 * jnp.finfo(mu.dtype).eps * jnp.abs(centre), rest, 0)
        return [rest, rest * (rest + 2 * line)]

    shift, square = average(sums, sigma_points(_POINTS, mu.shape, mu.dtype), at_a_time=1)
    return shift, jnp.maximum(square - shift**2, 0)


def slopes(f: Callable[..., Array], args: Sequence[Any]) -> list[Link]:
    """The derivative of ``f`` at the means, in each uncertain argument."""
    means = [mean_of(arg) for arg in args]

    def link(i: int) -> Link:
        def push(d: Array) -> Array:
            return jax.jvp(lambda x: f(*means[:i], x, *means[i + 1 :]), (means[i],), (d,))[1]

        try:
            shape = jax.eval_shape(push, means[i]).shape
        except (NotImplementedError, ValueError) as error:
            raise UnsupportedError("it has no rule, and no derivative to fall back on") from error
        return Link(args[i], push, lambda var: _spread(push, var, math.prod(shape)))

    return [link(i) for i, arg in enumerate(args) if isinstance(arg, Random)]


def _spread(push: Callable[[Array], Array], var: Array, results: int) -> Array:
    """Element by element: one tangent for all would let opposite effects cancel."""
    width = max(1, min(var.size, _MAX_ELEMENTS // max(var.size, results, 1)))

    def some(start: Array | int) -> Array:
        basis = jax.nn.one_hot(start + jnp.arange(width), var.size, dtype=var.dtype)
        columns = jax.vmap(push)(basis.reshape(width, *var.shape))
        return jnp.tensordot((basis * var.ravel()).sum(1), columns**2, 1, precision="highest")

    if width >= var.size:
        return some(0)
    starts = jnp.arange(width, var.size, width)
    return lax.scan(lambda sum_, start: (sum_ + some(start), None), some(0), starts)[0]
