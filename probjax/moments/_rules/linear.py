"""Sums, and matrix products and convolutions of which both sides may be uncertain."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._jaxpr import bind
from probjax.moments._core.random import Link, Random, UnsupportedError, derive, mean_of
from probjax.moments._rules.binary import product
from probjax.moments._rules.movement import labels, moved
from probjax.moments._rules.sigma_points import average


def summation(primitive: Any, args: Sequence[Any], params: Any) -> Random:
    """Every coefficient is 0 or 1, so variances add up as the values do."""
    if len(args) > 1 and isinstance(args[1], Random):
        raise UnsupportedError("its indices are uncertain")

    def alone(i: int, x: Array) -> Array:
        others = [a if j == 1 else jnp.zeros_like(mean_of(a), x.dtype) for j, a in enumerate(args)]
        return bind(primitive, [*others[:i], x, *others[i + 1 :]], params)[0]

    links = [
        Link(arg, f := functools.partial(alone, i), f, primitive.name == "reduce_sum")
        for i, arg in enumerate(args)
        if isinstance(arg, Random)
    ]
    return derive(bind(primitive, map(mean_of, args), params)[0], links)


def bilinear(primitive: Any, args: Sequence[Any], params: Any) -> Random:
    a, b = args
    dtype = jnp.result_type(mean_of(a), mean_of(b))
    x, y = jnp.asarray(mean_of(a), dtype), jnp.asarray(mean_of(b), dtype)
    params = {**params, "preferred_element_type": None}
    is_dot = primitive.name == "dot_general"

    def times(x: Array, y: Array) -> Array:
        return bind(primitive, [x.astype(dtype), y.astype(dtype)], params)[0]

    def is_one_row(side: int) -> bool:
        """Whether that operand is a vector, so that an element of the other is used once."""
        return is_dot and math.prod(_free(params, side, (x, y)[side].shape).values()) == 1

    links = []
    if isinstance(a, Random):
        links.append(Link(a, lambda d: times(d, y), lambda v: times(v, y**2), is_one_row(1)))
    if isinstance(b, Random):
        push = functools.partial(times, x) if is_dot else _by_patches(times, x, y.shape, params)
        links.append(Link(b, push, lambda v: times(x**2, v), is_one_row(0)))
    links = [dataclasses.replace(link, slides=not is_dot) for link in links]
    mu = times(x, y)
    cross = _of_copies(times, a, y, params) if isinstance(a, Random) and not is_dot else None
    if len(links) == 1:
        return derive(mu, links, cross=cross)
    if is_dot and a.origins & b.origins:
        return _of_the_same_elements(a, b, params)
    if a.tracked is not None and b.tracked is not None:
        mu += jax.vmap(times)(a.loadings(), b.loadings()).sum(0)
    # One product fewer, unless the pullback needs the two parts anyway.
    is_plain = not a.context.correlated and cross is None
    var = times(x**2 + a.var, b.var) + times(a.var, y**2) if is_plain else None
    return derive(mu, links, times(a.var, b.var), var=var, cross=cross)


def _of_copies(
    convolve: Callable[[Array, Array], Array], x: Random, kernel: Array, params: Any
) -> Array | None:
    """The variance added where a window holds an element twice, as after reflected padding."""
    x_axes, kernel_axes = (axes[2:] for axes in params["dimension_numbers"][:2])
    sizes = [kernel.shape[axis] for axis in kernel_axes]
    lags = [
        lag for lag in itertools.product(*(range(1 - n, n) for n in sizes)) if lag > (0,) * len(lag)
    ]
    if not lags or set(params["lhs_dilation"]) != {1} or (names := labels(x)) is None:
        return None

    def shifted(array: Array, steps: Array, axes: Sequence[int]) -> Array:
        for step, axis in zip(steps, axes, strict=True):
            index = jnp.arange(array.shape[axis]) + step
            index = jnp.where(index < 0, array.shape[axis], index)
            array = jnp.take(array, index, axis, mode="fill", fill_value=0)
        return array

    def at(lag: Array) -> Array:
        is_same = names == shifted(names, lag * np.array(params["rhs_dilation"]), x_axes)
        return convolve(jnp.where(is_same, x.rest, 0), kernel * shifted(kernel, lag, kernel_axes))

    return 2 * len(lags) * average(at, jnp.array(lags), at_a_time=1)


def _free(params: Any, side: int, shape: Sequence[int]) -> dict[int, int]:
    """The axes of an operand of ``dot_general`` that the other lacks, with their sizes."""
    contracted, batched = params["dimension_numbers"]
    return {i: n for i, n in enumerate(shape) if i not in (*contracted[side], *batched[side])}


def _of_the_same_elements(a: Random, b: Random, params: Any) -> Random:
    """A product such as ``x @ x.T`` term by term, since some terms are squares."""
    contracted, batched = params["dimension_numbers"]
    free = [list(_free(params, side, x.shape)) for side, x in enumerate((a, b))]

    def arranged(side: int, x: Array) -> Array:
        x = x.transpose(*batched[side], *free[side], *contracted[side])
        start = len(batched[side]) + (0 if side else len(free[0]))
        return jnp.expand_dims(x, range(start, start + len(free[1 - side])))

    terms = product(*(moved(functools.partial(arranged, i), [x]) for i, x in enumerate((a, b))))
    add = functools.partial(jnp.sum, axis=range(-len(contracted[0]), 0))
    return derive(add(terms.mu), [Link(terms, add, add, disjoint=True)])


def _by_patches(
    convolve: Callable[[Array, Array], Array], x: Array, shape: Sequence[int], params: Any
) -> Callable[[Array], Array]:
    """Convolution of ``x`` as a function of the kernel, written as a matrix product.

    Its transpose is mapped over outputs and examples. That of a convolution would become a grouped
    one, which is many times slower.
    """
    if params["feature_group_count"] * params["batch_group_count"] > 1:
        return functools.partial(convolve, x)
    x_axes, kernel_axes, result_axes = params["dimension_numbers"]

    def push(kernel: Array) -> Array:
        edges = zip(params["padding"], params["lhs_dilation"], strict=True)
        padding = [(0, 0, 0), *((*ends, gap - 1) for ends, gap in edges), (0, 0, 0)]
        patches = x.transpose(x_axes[0], *x_axes[2:], x_axes[1])
        patches = jax.lax.pad(patches, jnp.zeros((), x.dtype), padding)
        sizes = [shape[axis] for axis in kernel_axes[2:]]
        windows = zip(sizes, params["window_strides"], params["rhs_dilation"], strict=True)
        for axis, (size, stride, gap) in reversed(list(enumerate(windows, 1))):
            span = patches.shape[axis] - (size - 1) * gap
            starts = (i * gap for i in range(size))
            parts = [jax.lax.slice_in_dim(patches, i, i + span, stride, axis) for i in starts]
            patches = jnp.concatenate(parts, -1)
        matrix = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
        matrix = matrix.reshape(patches.shape[-1], -1).astype(x.dtype)
        result = jnp.matmul(patches, matrix, precision=params["precision"])
        order = result_axes[0], *result_axes[2:], result_axes[1]
        return jnp.moveaxis(result, range(result.ndim), order)

    return push
