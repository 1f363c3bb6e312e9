"""Poisson, binomial, multinomial and hypergeometric draws that are exact to the unit in float32.

A mean below 10 is inverted. A larger one goes through transformed rejection, from Hörmann (1993),
"The generation of binomial random variates", whose hat also covers the Poisson limit. A
hypergeometric one goes through the ratio of uniforms, with the bounds of Stadlober (1990).
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from probjax._checks import Shape, widen
from probjax._jaxpr import fused, opaque
from probjax._promotion import standard_promotion
from probjax.samplers._arguments import ShapeLike, as_classes, as_real, result_shape
from probjax.samplers._noise import Noise, as_seed, subseed
from probjax.samplers._rejection import (
    INVALID_COUNT,
    Proposal,
    first_accepted,
    first_proposal,
    if_any,
    rejected,
)
from probjax.special import atanh_remainder, float_bits, log_hypergeometric, stirling

_MAX_RATE = 2e9  # Leaves thousands of standard deviations below the largest int32.
_SMALL_MEAN = 10
# By the width of the float. A small mean gives more with probability below 5e-11 and 1e-18.
_MAX_SMALL_COUNT = {32: 36, 64: 48}


@standard_promotion
def poisson(key: Array, rate: ArrayLike, shape: ShapeLike | None = None) -> Array:
    """Samples a Poisson distribution, by inversion or transformed rejection (Hörmann 1993).

    Args:
        key: A PRNG key.
        rate: From 0 to 2e9.
        shape: That of the result. By default the parameters' own.

    Returns:
        Int32 counts. For a rate out of range, the lowest int32.
    """
    rate = as_real(rate, "rate", "poisson")
    return _poisson(as_seed(key, "poisson"), rate, result_shape(shape, "poisson", rate=rate.shape))


@standard_promotion
def binomial(
    key: Array,
    total_count: ArrayLike,
    probs: ArrayLike,
    shape: ShapeLike | None = None,
    *,
    complement: ArrayLike | None = None,
) -> Array:
    """Samples a binomial distribution, by inversion or transformed rejection (Hörmann 1993).

    Args:
        key, shape: As in `poisson`.
        total_count: Whole, in ``[0, 2**31)``. Above ``2**24`` pass an integer: float32 rounds it.
        probs: The probability of a success.
        complement: ``1 - probs``, if it is known more accurately than by that subtraction.

    Returns:
        Int32 numbers of successes.
    """
    n, p = _as_count(total_count, "binomial"), as_real(probs, "probs", "binomial")
    shapes = {"total_count": n.shape, "probs": p.shape}
    if complement is not None:
        complement = as_real(complement, "complement", "binomial")
        shapes["complement"] = complement.shape
    shape = result_shape(shape, "binomial", **shapes)
    return _binomial(as_seed(key, "binomial"), n, p, complement, shape)


@standard_promotion
def multinomial(
    key: Array, total_count: ArrayLike, probs: ArrayLike, shape: ShapeLike | None = None
) -> Array:
    """Samples a multinomial distribution, by one conditional binomial draw for each class.

    >>> int(multinomial(jax.random.key(0), 1_000_000_001, jnp.array([0.2, 0.3, 0.5])).sum())
    1000000001

    Args:
        key, total_count: As in `binomial`.
        probs: Of shape ``(..., classes)``. It is divided by its sum.
        shape: That of the result, less its last axis.

    Returns:
        Int32 counts of shape ``(*shape, classes)``, which sum to ``total_count``.
    """
    n, p = _as_count(total_count, "multinomial"), as_classes(probs, "probs", "multinomial")
    shape = result_shape(shape, "multinomial", total_count=n.shape, probs=p.shape[:-1])
    return _multinomial(as_seed(key, "multinomial"), n, p, shape)


@jax.jit(static_argnums=4)
def hypergeometric(key: Array, total: Array, successes: Array, draws: Array, shape: Shape) -> Array:
    """Int32 numbers of successes among draws without replacement, from valid counts as floats."""
    total, successes, draws = lax.stop_gradient((total, successes, draws))
    # Counts the rarer kind in the smaller part, which may be the part that is not drawn.
    rare, few = jnp.minimum(successes, total - successes), jnp.minimum(draws, total - draws)
    mean = jnp.where(draws < 2.0**31, few * (rare / jnp.maximum(total, 1)), jnp.nan)
    peak = log_hypergeometric(jnp.floor((few + 1) * ((rare + 1) / (total + 2))), total, rare, few)
    methods, seed = (_invert_hypergeometric, _propose_hypergeometric), as_seed(key, "sample")
    k = _by_mean(*methods, seed, shape, mean, mean, total, rare, few, peak)
    drawn = jnp.where(few < draws, rare.astype(jnp.int32) - k, k)
    count = jnp.where(rare < successes, draws.astype(jnp.int32) - drawn, drawn)
    return jnp.where(k < 0, INVALID_COUNT, count)


def _as_count(total_count: ArrayLike, caller: str) -> Array:
    """``total_count`` as int32, and negative where it is no count or too large."""
    if isinstance(total_count, int):
        return jnp.int32(total_count if 0 <= total_count < 2**31 else -1)
    n = jnp.asarray(total_count)
    if jnp.issubdtype(n.dtype, jnp.integer):
        count = n.astype(jnp.int32)
        return jnp.where(count.astype(n.dtype) == n, count, -1)
    n = widen(as_real(n, "total_count", caller))
    return jnp.where((n == jnp.floor(n)) & (n >= 0) & (n < 2.0**31), n, -1).astype(jnp.int32)


@jax.jit(static_argnums=2)
def _poisson(seed: Array, rate: Array, shape: Shape) -> Array:
    rate = widen(lax.stop_gradient(rate))
    rate = jnp.where((rate >= 0) & (rate <= _MAX_RATE), rate, jnp.nan)
    return _by_mean(_invert_poisson, _propose_poisson, seed, shape, rate, rate)


@jax.jit(static_argnums=4)
def _binomial(seed: Array, n: Array, p: Array, q: Array | None, shape: Shape) -> Array:
    p = widen(p)
    p, q = lax.stop_gradient((p, 1 - p if q is None else widen(q)))
    valid = (n >= 0) & (p >= 0) & (p <= 1) & (q >= 0) & (q <= 1)
    chance = jnp.where(valid, jnp.minimum(p, q), jnp.nan)
    mean = n.astype(chance.dtype) * chance
    rare = _by_mean(_invert_binomial, _propose_binomial, seed, shape, mean, n, chance)
    return jnp.where((p > q) & (rare >= 0), n - rare, rare)


@jax.jit(static_argnums=3)
def _multinomial(seed: Array, n: Array, p: Array, shape: Shape) -> Array:
    p = jnp.moveaxis(widen(lax.stop_gradient(p)), -1, 0)
    onwards = lax.cumsum(p, reverse=True)
    valid = (n >= 0) & (p >= 0).all(0) & (onwards[0] > 0) & (onwards[0] < jnp.inf)

    def take(left: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        number, own, later = inputs
        total = jnp.where(own + later > 0, own + later, 1)
        count = _binomial(subseed(seed, number), left, own / total, later / total, shape)
        return left - count, count

    # A draw has the type, sharding included, that the loop's state must have from the start.
    start = n + jnp.zeros_like(_binomial(seed, n, p[0], p[0], shape))
    last, counts = lax.scan(take, start, (jnp.arange(p.shape[0] - 1), p[:-1], onwards[1:]))
    counts = jnp.moveaxis(jnp.concatenate([counts, last[None]]), 0, -1)
    return jnp.where(valid[..., None], counts, INVALID_COUNT)


def _by_mean(
    invert: Proposal, propose: Proposal, seed: Array, shape: Shape, mean: Array, *parameters: Array
) -> Array:
    """Counts by the method that suits each ``mean``, which is NaN where parameters are invalid.

    A method that no element needs is not run.
    """
    large = mean >= _SMALL_MEAN

    @jax.jit
    def inverted() -> Array:
        return first_proposal(invert, seed, shape, *parameters)

    def merged() -> Array:
        return jnp.where(large, first_accepted(propose, seed, shape, *parameters), few)

    like = inverted()  # Never run: it lends the other branch its place on a mesh.
    few = if_any(~large, inverted, lambda: jnp.zeros_like(like))
    return if_any(large, merged, lambda: few)


def _invert_poisson(noise: Noise, rate: Array) -> Array:
    return _invert(noise, rate, lambda k: rate * (1 / k))


def _invert_binomial(noise: Noise, n: Array, p: Array) -> Array:
    trials, odds = n.astype(p.dtype), opaque(p / (1 - p))
    return _invert(noise, p, lambda k: (trials - (k - 1)) * odds * (1 / k))


def _invert_hypergeometric(
    noise: Noise, mean: Array, total: Array, rare: Array, few: Array, _: Array
) -> Array:
    rest = total - rare - few
    return _invert(noise, mean, lambda k: (rare - (k - 1)) * (few - (k - 1)) / (k * (rest + k)))


def _invert(noise: Noise, parameter: Array, ratio: Callable[[int], Array]) -> Array:
    """Inversion, from ``ratio(k) = P(k) / P(k - 1)``. A ``parameter`` of NaN gives no count.

    The counts are laid out as 1, 2, 3, ... and then 0, because the uniform draw is finest near 0:
    a mean of 1e-9 keeps its rare ones. Masses are in units of ``P(0)``, and the draw is scaled by
    their sum, so rounding neither cuts off the tail nor leaves a gap.
    """
    ratios = map(ratio, range(1, _MAX_SMALL_COUNT[float_bits(parameter)] + 1))
    *ends, last = itertools.accumulate(itertools.accumulate(ratios, operator.mul))
    u = noise.uniform(parameter.dtype) * (last + 1)
    count = sum((u > end for end in ends), jnp.int32(1))
    return jnp.where(jnp.isnan(parameter), INVALID_COUNT, jnp.where(u > last, 0, count))


def _propose_poisson(noise: Noise, rate: Array) -> Array:
    return _transformed_rejection(noise, rate, 0.0, functools.partial(_poisson_mass, rate))


def _propose_binomial(noise: Noise, n: Array, p: Array) -> Array:
    """For ``p <= 1 / 2``."""
    mean = n.astype(p.dtype) * p
    return _transformed_rejection(noise, mean, p, functools.partial(_binomial_mass, n, mean))


def _propose_hypergeometric(
    noise: Noise, mean: Array, total: Array, rare: Array, few: Array, log_peak: Array
) -> Array:
    variance = mean * (1 - rare / total) * ((total - few) / (total - 1))
    width = jnp.sqrt(2 / math.e * (variance + 0.5)) + (1.5 - math.sqrt(3 / math.e))
    v, u = noise.pair(mean.dtype)
    k = jnp.floor(mean + 0.5 + width * opaque(v / u))
    accepted = (k >= 0) & (k <= jnp.minimum(rare, few))
    accepted &= u * u < jnp.exp(log_hypergeometric(k, total, rare, few) - log_peak)
    count = jnp.where(accepted, k.astype(jnp.int32), rejected(jnp.int32))
    return jnp.where(mean >= _SMALL_MEAN, count, 0)


def _poisson_mass(rate: Array, count: Array, excess: Array) -> Array:
    exponent, spread = _saddle_point(count.astype(rate.dtype), rate, excess)
    return jnp.exp(-exponent) / jnp.sqrt(spread)


def _binomial_mass(n: Array, mean: Array, count: Array, excess: Array) -> Array:
    """That of two Poisson counts, given their sum."""
    trials = n.astype(mean.dtype)
    successes = _saddle_point(count.astype(mean.dtype), mean, excess)
    failures = _saddle_point((n - count).astype(mean.dtype), trials - mean, -excess)
    exponent = successes[0] + failures[0] - fused(stirling)(trials)
    spread = successes[1] * failures[1] * (1 / (2 * math.pi) / trials)
    return jnp.where(count <= n, jnp.exp(-exponent) / jnp.sqrt(spread), 0)


def _saddle_point(count: Array, mean: Array, excess: Array) -> tuple[Array, Array]:
    """A Poisson mass as ``exp(-exponent) / sqrt(spread)``, after Loader (2000).

    It takes ``excess = count - mean`` from the caller, because a large count has been rounded.
    """
    r = excess * (1 / (count + mean))
    near = r * (excess + 2 * r * r * count * atanh_remainder(r))
    far = count * jnp.log(count * (1 / mean)) - excess
    exponent = jnp.where(jnp.abs(r) <= 1 / 3, near, far) + fused(stirling)(count)
    return jnp.where(count == 0, mean, exponent), jnp.where(count == 0, 1, 2 * math.pi * count)


def hat(mean: Array, p: Array | float) -> tuple[Array, Array, Array]:
    """Hörmann's ``a`` and ``b``, and the area under the hat.

    The paper scales the hat by the mass at the mode. The normal density's peak does as well, and
    costs nothing: the tests check that this hat covers both laws.
    """
    b = 1.15 + 2.53 * jnp.sqrt(mean * (1 - p))
    return -0.0873 + 0.0248 * b + 0.01 * p, b, (2.83 + 5.1 / b) / math.sqrt(2 * math.pi)


def _transformed_rejection(
    noise: Noise, mean: Array, p: Array | float, mass: Callable[[Array, Array], Array]
) -> Array:
    """One proposal. A mean that is small or NaN has another method, and is never rejected."""
    a, b, area = hat(mean, p)
    centred, v = noise.pair(mean.dtype)
    u = centred / 2
    stretch = opaque(1 / (0.5 - jnp.abs(u)))
    # The whole part is added as an integer: above 2**24, floats skip counts.
    whole = jnp.floor(mean)
    offset = jnp.floor((2 * a * stretch + b) * u + (mean - whole + 0.5))
    offset = jnp.clip(offset, -(2.0**24), 2.0**24)  # Hundreds of standard deviations.
    count = whole.astype(jnp.int32) + offset.astype(jnp.int32)
    accepted = (count >= 0) & (
        v * area < (a * stretch**2 + b) * mass(count, offset - (mean - whole))
    )
    return jnp.where(mean >= _SMALL_MEAN, jnp.where(accepted, count, rejected(jnp.int32)), 0)
