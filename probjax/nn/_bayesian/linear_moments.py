"""The exact moments of a linearized network's output: ``J Σ Jᵀ`` for each example."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._jacobians import Jacobian, depends_on, flat_output, linearize
from probjax._jaxpr import Traced, row_sizes, with_fast_convolutions, with_safe_sums
from probjax.distributions import safe_divide, safe_sqrt
from probjax.losses import Losses
from probjax.moments import MuCov, MuVar, OutputOptions, map_row_chunks, sigma_points
from probjax.posteriors import GaussianPosterior, Weights
from probjax.special import cholesky

_MAX_ELEMENTS, _MAX_ROWS = 2**22, 512  # In one chunk of examples.
_MAX_WIDTH = 128  # Of the covariance that points are made from.
_DRAWS = 16  # For more outputs than that. Each gives two points.

_Apply = Callable[[Weights, Array, Any], tuple[Any, Losses, Any]]


def linear_moments(
    apply: _Apply, posterior: GaussianPosterior, rows: Any, options: OutputOptions
) -> tuple[Any, Losses] | None:
    """The output and losses of ``apply(weights, key, rows)``, linearized at the posterior's mean.

    ``None`` if the network has noise of its own, or if its rows depend on each other.
    """
    loc, key = posterior.loc, jax.random.key(0)
    sizes = row_sizes(lambda rows: apply(loc, key, rows), rows)
    if sizes is None:
        return None
    output, losses, _ = apply(loc, key, rows)
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), rows)
    jacobian = Jacobian(lambda *args: flat_output(apply(*args)[0])[0], loc, key, example)
    if depends_on(jacobian.function, len(loc)):
        return None

    is_full = options.covariance if options.num_points is None else jacobian.size <= _MAX_WIDTH
    means, spread = with_safe_sums(_row_moments)(
        jacobian, posterior, rows, is_full, sizes.activations
    )
    leaves, structure = jax.tree.flatten(output)
    ends = np.cumsum([math.prod(shape) for shape in sizes.shapes])
    parts = list(map(slice, [0, *ends], ends))
    # With these in its place, the compiler drops the pass over the whole batch.
    leaves = [
        y if y.dtype.kind in "biu" else means[:, part].reshape(y.shape).astype(y.dtype)
        for y, part in zip(leaves, parts, strict=True)
    ]
    results: list[Any]
    if options.num_points is not None:
        if is_full:
            offsets = _offsets(spread, options.num_points)
        else:
            draws = _draws(lambda weights: apply(weights, key, rows)[:2], posterior)
            offsets = _rescaled(draws, spread)
        results = [_points(y, offsets[:, part]) for y, part in zip(leaves, parts, strict=True)]
    else:
        report = _mucov if is_full else _muvar
        results = [report(y, spread, part) for y, part in zip(leaves, parts, strict=True)]
        results = [y if y.dtype.kind in "biu" else r for y, r in zip(leaves, results, strict=True)]
    return jax.tree.unflatten(structure, results), losses


def _row_moments(
    jacobian: Jacobian, posterior: GaussianPosterior, rows: Any, full: bool, activations: int
) -> tuple[Array, Array]:
    """Each example's output and covariance, at a backward pass for each entry of the output.

    Unless it is ``full``, the variances stand for it, and need only a few passes at a time.
    """
    size, footprint = jacobian.size, posterior._footprint(jacobian)
    groups = 1 if full else min(math.ceil(size * footprint / _MAX_ELEMENTS), size)
    at_a_time = math.ceil(size / groups)
    dtype = jacobian.function.outputs.aval.dtype

    def of_group(row: Any, start: Any) -> tuple[Array, Array]:
        directions = jax.nn.one_hot(start + jnp.arange(at_a_time), size, dtype=dtype)
        args = posterior.loc, jax.random.key(0), row
        return posterior._output_covariance(jacobian, args, directions, full)

    def of_row(row: Any) -> tuple[Array, Array]:
        if groups == 1:
            return with_fast_convolutions(lambda: of_group(row, 0))()
        one = with_fast_convolutions(lambda start: of_group(row, start))
        starts = jnp.arange(0, size, at_a_time)
        outputs, variances = jax.lax.map(Traced.of(one, starts[0]).hoisted(), starts)
        return outputs[0], variances.ravel()[:size]

    count = _MAX_ELEMENTS // max(at_a_time * footprint, activations)
    return map_row_chunks(of_row, rows, min(max(count, 1), _MAX_ROWS))


def _muvar(mean: Array, variances: Array, part: slice) -> MuVar:
    return MuVar._of(mean.astype(variances.dtype), variances[:, part].reshape(mean.shape))


def _mucov(mean: Array, covariances: Array, part: slice) -> MuCov:
    block = covariances[:, part, part].reshape(mean.shape + mean.shape[1:])
    return MuCov(mean.astype(block.dtype), block)


def _points(mean: Array, offsets: Array) -> Array:
    offsets = offsets.reshape(*mean.shape, offsets.shape[-1])
    return mean[..., None] + (offsets.astype(mean.dtype) if mean.dtype.kind in "biu" else offsets)


def _offsets(covariances: Array, count: int) -> Array:
    """Points with these covariances, shaped ``(rows, outputs, points)``."""
    width, variances = covariances.shape[-1], jnp.diagonal(covariances, 0, 1, 2)
    scale = safe_sqrt(variances)
    correlation = safe_divide(safe_divide(covariances, scale[:, :, None]), scale[:, None, :])
    # Fewer weights than outputs make it singular.
    factor = cholesky(jnp.where(np.eye(width, dtype=bool), 1, correlation * (1 - 1e-4)))
    # Twice as many points as values can have their covariance exactly.
    z = sigma_points(max(count, 2 ** math.ceil(math.log2(2 * width))), (width,), scale.dtype)
    return scale[..., None] * jnp.matmul(factor, z.T, precision="highest")


def _draws(f: Callable[[Weights], Any], posterior: GaussianPosterior) -> Array:
    """Fixed draws of the output less its mean, shaped ``(rows, outputs, draws)``."""
    tangent = linearize(f, posterior.loc)[1]

    def one(key: Array) -> Array:
        change = tangent(jax.tree.map(jnp.subtract, posterior.sample(key), posterior.loc))
        return jax.vmap(lambda row: flat_output(row)[0])(change)

    keys = jax.random.split(jax.random.key(0), _DRAWS)
    return jnp.moveaxis(jax.lax.map(with_fast_convolutions(one), keys), 0, -1)


def _rescaled(draws: Array, variances: Array) -> Array:
    """Points with the exact means and variances, and the correlations of the draws."""
    draws *= safe_sqrt(safe_divide(variances, jnp.square(draws).mean(-1)))[..., None]
    return jnp.concatenate([draws, -draws], -1)
