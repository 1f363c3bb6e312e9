"""Operations that only move values: means and variances move alike, and padding is certain."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax._jaxpr import bind
from probjax.moments._core import ops
from probjax.moments._core.random import Link, Random, derive, mean_of, total

_COPYING = {"tile", "gather"}


def movement(primitive: Any, args: Sequence[Any], params: Any) -> Random:
    places = range(len(args))[ops.MOVEMENTS[primitive.name]]

    def move(*values: Array, fill: Any = 0) -> Array:
        given = dict(zip(places, values, strict=True))
        changes = {"fill_value": fill} if "fill_value" in params else {}
        arrays = [given.get(i, arg) for i, arg in enumerate(args)]
        return bind(primitive, arrays, {**params, **changes})[0]

    copies = primitive.name in _COPYING
    if primitive.name == "broadcast_in_dim":
        copies = math.prod(params["shape"]) != args[0].mu.size
    for_means = functools.partial(move, fill=params.get("fill_value"))
    return moved(move, [args[i] for i in places], for_means=for_means, copies=copies)


def labels(x: Random) -> Array | None:
    """For each element, which one it is a copy of, or 0. ``None`` if no two can be the same."""
    found: dict[Random, Array] = {}
    count, repeats = 1, False

    def of(value: Random) -> Array:
        nonlocal count, repeats
        if value in found:
            repeats = True
        elif value.is_selection and all(link.move is link.push for link in value.links):
            repeats |= not all(link.disjoint for link in value.links)
            found[value] = total(link.push(of(link.parent)) for link in value.links)
        else:
            found[value] = count + jnp.arange(value.mu.size).reshape(value.shape)
            count += value.mu.size
        return found[value]

    result = of(x)
    return result if repeats else None


def moved(
    move: Callable[..., Array],
    args: Sequence[Any],
    *,
    for_means: Callable[..., Array] | None = None,
    copies: bool = True,
) -> Random:
    """The result of ``move``, which fills gaps with 0 and, if it ``copies``, may repeat values."""
    dtype = jnp.result_type(*map(mean_of, args))
    mu = (for_means or move)(*(jnp.asarray(mean_of(arg), dtype) for arg in args))

    def alone(i: int, x: Array) -> Array:
        blanks = (jnp.zeros(jnp.shape(mean_of(arg)), x.dtype) for arg in args)
        return move(*(x if j == i else blank for j, blank in enumerate(blanks)))

    links = []
    for i, arg in enumerate(args):
        if isinstance(arg, Random):
            f = functools.partial(alone, i)
            links.append(Link(arg, f, f, not copies, f))
    variances = (a.var if isinstance(a, Random) else jnp.zeros(jnp.shape(a)) for a in args)
    return derive(mu, links, var=move(*(var.astype(dtype) for var in variances)))
