"""Sums over counts of terms with one smooth peak, at a cost that its width does not raise.

By Poisson's summation formula, every ``h``-th term of a peak with standard deviation ``s`` gives
the sum to a relative error of about ``exp(-2 (pi s / h)**2)``. Dunn and Smyth (2005), "Series
evaluation of Tweedie exponential dispersion model densities", locate the peak of their series.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._jaxpr import fused
from probjax.special._densities import log_poisson
from probjax.special._derivatives import forward_mode
from probjax.special._elementary import deviance
from probjax.special._elementwise import elementwise, float_bits
from probjax.special._incomplete_gamma import tail_with_logarithm
from probjax.special._log_gamma import stirling, stirling_error
from probjax.special._polynomials import nested

_STRIDES_PER_WIDTH = {32: 1.5, 64: 2.2}  # At least. Small means need more than a normal peak would.
_TWEEDIE_TERMS = {32: 32, 64: 72}


def lattice(peak: Array, width: Array) -> tuple[Array, Array]:
    """A count near ``peak``, and a stride. That is a power of 2, so that no count is rounded."""
    peak, width = lax.stop_gradient((peak, width))
    longest = jnp.maximum(width / _STRIDES_PER_WIDTH[float_bits(peak)], 1)
    longest = jnp.maximum(longest, 2 * jnp.finfo(peak.dtype).eps * jnp.abs(peak))
    stride = longest / (2 * jnp.frexp(longest)[0])
    return stride * jnp.round(peak / stride), stride


@fused
def _log_tweedie_term(
    first: Array, step: Array, log_peak: Array, peak: Array, shape: Array
) -> Array:
    j = first + step
    fall = (1 + shape) * deviance(j, peak, (first - peak) + step, jnp.log(j) - log_peak)
    return -fall - stirling(j) - stirling_error(j * shape)


@elementwise
@forward_mode
@jax.jit
def log_tweedie_series(log_peak: Array, peak: Array, shape: Array) -> Array:
    """The log of the sum over ``j >= 1`` of ``Poisson(j; peak) Gamma(1; j shape, peak shape)``.

    That is the density of the log of a compound Poisson-gamma variable, at its mean.
    """
    count = _TWEEDIE_TERMS[float_bits(peak)]
    middle, stride = lattice(peak, jnp.sqrt(peak / (1 + shape)))
    first = jnp.maximum(middle - (count // 2 - 2) * stride, stride)  # It leans to the right.

    def term(step: Array) -> Array:
        return _log_tweedie_term(first, step, log_peak, peak, shape)

    # A sharp peak is on one of the two counts around it. The loop keeps a batch in the cache.
    before = stride * jnp.maximum(jnp.floor((peak - first) / stride), 0)
    top = lax.stop_gradient(term(jnp.stack([before, before + stride])).max(0))
    total = nested(lambda n, rest: rest + jnp.exp(term((n - 1) * stride) - top), count, top)
    return top + jnp.log(stride * jnp.sqrt(shape) / (2 * math.pi) * total)


def log_poisson_gamma_tail(
    rate: Array, shapes: tuple[Array, Array], y: tuple[Array, Array], peak: Array, upper: Array
) -> Array:
    """The log of a tail of a gamma variable whose shape grows with a Poisson count.

    The terms may fall sharply on one side and slowly on the other, so they are added outwards until
    they no longer count. Only forward mode can differentiate that.

    Args:
        rate: That of the count.
        shapes: The shape at a count of 0, and its rise with each count.
        y: The point, and its logarithm.
        peak: About the count with the largest term.
        upper: Whether the tail is that above the point.
    """
    (start, rise), eps = shapes, jnp.finfo(rate.dtype).eps
    peak = jnp.minimum(peak, 1e30)
    middle, stride = lattice(peak, jnp.sqrt(peak / (1 + rise)))

    def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, total, _ = state
        j = jnp.stack([middle - step * stride, middle + (step + 1) * stride])
        terms = log_poisson(j, rate) + tail_with_logarithm(start + rise * j, *y).log_side(upper)
        down, up = jnp.where((j < 0) | (terms == -jnp.inf), -jnp.inf, terms)
        latest = jnp.logaddexp(down, up)
        total = jnp.logaddexp(total, latest)
        return step + 1, total, latest - total > math.log(eps) + 64 * eps * jnp.abs(total)

    state = jnp.zeros((), rate.dtype), jnp.full_like(middle, -jnp.inf), jnp.ones_like(middle, bool)
    total = lax.while_loop(lambda state: state[2].any(), add, state)[1]
    return jnp.where(y[0] == jnp.inf, jnp.where(upper, -jnp.inf, 0), total + jnp.log(stride))
