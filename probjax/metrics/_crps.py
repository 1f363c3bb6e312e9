"""The CRPS, in closed form or by quadrature."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from probjax._promotion import standard_promotion
from probjax._weighting import weighted_mean
from probjax.distributions import Distribution, MixtureSameFamily, Normal
from probjax.metrics._scores import with_real_targets

# The probabilities below the points at which the integral is cut: geometric in a tail, then even.
_CUTS = np.concatenate([3.0 ** np.arange(-12, 0) / 32, np.arange(1, 17) / 32])
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_RUNS = 16  # Of integers, between two cuts of a discrete distribution.


@standard_promotion
def crps(distribution: Distribution, y: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The continuous ranked probability score (CRPS; Gneiting and Raftery 2007).

    It is the absolute error, generalised to a distribution. Normals and their mixtures have a
    closed form; any other univariate family is integrated numerically.

    >>> round(float(crps(Normal(0.0, 1.0), 0.0)), 4)
    0.2337

    Args:
        distribution: A batch of univariate ones, an ``Independent`` of them, or a mixture of those.
        y: The targets. Each number counts once, and may lie outside the support.
        weights: For each row or each target.

    Returns:
        The mean over targets of ``∫ (cdf(x) - [x >= y])² dx``, in the targets' units.
    """
    d, y, weights = with_real_targets(distribution, y, weights, "crps")
    return weighted_mean(_crps(d, y), weights)


@jax.jit
def _crps(d: Distribution, y: Array) -> Array:
    y = y.astype(d._float_dtype)
    if type(d) is Normal:
        return _mean_distance(d.loc - y, d.scale) - d.scale / math.sqrt(math.pi)
    if isinstance(d, MixtureSameFamily) and type(d.components) is Normal:
        return _normal_mixture_crps(d.mixing.probs, d.components.loc, d.components.scale, y)
    if d.support.is_discrete:  # The score is linear in `y` between two integers.
        whole = jnp.floor(y)
        return _crps_by_quadrature(d, whole) + (y - whole) * (2 * d.cdf(whole) - 1)
    return _crps_by_quadrature(d, y)


def _mean_distance(loc: Array, scale: Array) -> Array:
    """``E|X|`` for a normal ``X``."""
    z = loc / scale
    linear = loc * jax.lax.erf(z / math.sqrt(2))
    return linear + scale * math.sqrt(2 / math.pi) * jnp.exp(-z * z / 2)


def _normal_mixture_crps(weight: Array, loc: Array, scale: Array, y: Array) -> Array:
    """``E|X - y| - E|X - X'| / 2`` (Grimit and others 2006), one component of ``X'`` at a time."""

    def distance_to(other_loc: Array, other_scale: ArrayLike) -> Array:
        spread = jnp.hypot(scale, jnp.expand_dims(other_scale, -1))
        return (weight * _mean_distance(loc - other_loc[..., None], spread)).sum(-1)

    others = [jnp.moveaxis(x, -1, 0) for x in (weight, loc, scale)]
    between = jax.lax.map(lambda other: other[0] * distance_to(*other[1:]), others)
    return distance_to(y, 0.0) - between.sum(0) / 2


def _crps_by_quadrature(d: Distribution, y: Array) -> Array:
    """Cuts the line at ``y`` and at quantiles, between which the integrand is smooth."""
    fixed = jax.lax.stop_gradient(d)
    quantiles = jax.lax.map(lambda p: jnp.stack([fixed.icdf(p), fixed.isf(p)]), y.dtype.type(_CUTS))
    quantiles = jnp.where(jnp.isinf(quantiles), y, quantiles).reshape(2 * len(_CUTS), *y.shape)
    cuts = jnp.sort(jnp.concatenate([quantiles, y[None]]), 0)

    def column(values: np.ndarray) -> Array:
        return jnp.asarray(values, y.dtype).reshape(-1, *(1,) * y.ndim)

    def between(ends: tuple[Array, Array]) -> Array:
        low, high = ends

        def integrand(x: Array) -> Array:
            return (d.cdf(x) - (low >= y)) ** 2

        if d.support.is_discrete:  # The CDF is a staircase. Runs of one or two steps are exact.
            edges = low + jnp.floor((high - low) * column(np.linspace(0, 1, _RUNS + 1)))
            heights = integrand(edges[:-1]) + integrand(edges[1:] - 1)
            return (jnp.diff(edges, axis=0) * heights).sum(0) / 2
        half = (high - low) / 2
        return half * (column(_WEIGHTS) * integrand(low + half * column(_NODES + 1))).sum(0)

    return jax.lax.map(between, (cuts[:-1], cuts[1:])).sum(0)
