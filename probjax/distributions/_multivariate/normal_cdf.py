"""The log of the multivariate normal CDF, relatively accurate in the lower tail."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import special
from probjax.distributions._base.arithmetic import divide, gauss_legendre, log_add_exp
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._continuous.normal import HALF_LOG_2PI
from probjax.distributions._multivariate.matrices import gram, matvec
from probjax.special import log_ndtr, ndtr, row_sum, solve_lower, solve_upper

_FAR = 1e8  # Standard deviations that stand in for infinity, and whose square is far from it.
_POINTS, _PRIMITIVE_ROOT = 8191, 17  # Of the lattice: a prime, and a generator of its residues.


def log_normal_cdf(x: Array, tril: Array) -> Array:
    """``log P(tril @ z <= x)`` in every entry, for standard normal ``z``."""
    n, scales = x.shape[-1], jnp.sqrt(row_sum(tril**2))
    h = divide(jnp.where(jnp.isinf(x), 0, x), scales)
    h = jnp.where(jnp.isinf(x), _FAR, jnp.where(jnp.abs(h) > _FAR, jnp.sign(h) * _FAR, h))
    if n < 2:
        log_cdf = row_sum(log_ndtr(h))
    elif n == 2:
        log_cdf = _bivariate(
            h[..., 0], h[..., 1], jnp.arcsinh(divide(tril[..., 1, 0], tril[..., 1, 1]))
        )
    else:
        log_cdf = _for_each(h, tril / scales[..., None])
    log_cdf = jnp.where(special.all_last(x != -jnp.inf), log_cdf, -jnp.inf)
    return nan_unless_valid(log_cdf, ~jnp.isnan(row_sum(jnp.abs(h))))


def _log_slope(h: Array, k: Array, u: Array) -> Array:
    """The log of the bivariate CDF's slope in ``u``, where the correlation is ``tanh(u)``."""
    a, b, growth = jnp.abs(h + k) / 2, jnp.abs(h - k) / 2, jnp.exp(u)
    squares = (a + b) ** 2 + (a / growth - b * growth) ** 2
    return -squares / 2 - jnp.log(math.pi * (growth + 1 / growth))


def _slope_in_bound(log_cdf: Array, h: Array, k: Array, u: Array) -> Array:
    given = k * jnp.cosh(u) - h * jnp.sinh(u)
    return jnp.exp(log_ndtr(given) - (h * h / 2 + log_cdf) - HALF_LOG_2PI)


@special.elementwise
@special.with_partials(
    _slope_in_bound,
    lambda log_cdf, h, k, u: _slope_in_bound(log_cdf, k, h, u),
    lambda log_cdf, h, k, u: jnp.exp(_log_slope(h, k, u) - log_cdf),
)
def _bivariate(h: Array, k: Array, u: Array) -> Array:
    """The CDF at correlation -1, plus the integral of its slope from there (Plackett 1954).

    No term is negative. The slope is log-concave in ``u``, and the range where it matters has a
    closed form, so Gauss-Legendre quadrature reaches full precision for any correlation.
    """
    info = jnp.finfo(u.dtype)
    depth = 2 - math.log(info.eps)  # How far the log of the slope falls before it is negligible.
    a, b = jnp.abs(h + k) / 2, jnp.abs(h - k) / 2
    reach = jnp.sqrt(jnp.maximum(a * jnp.exp(-u) - b * jnp.exp(u), 0) ** 2 + 2 * depth)
    root = (reach + jnp.sqrt(reach**2 + 4 * a * b)) / 2
    high = jnp.minimum(u, jnp.log(root / b))
    low = jnp.maximum(jnp.log(a / root), jnp.minimum(high, 0) - depth)
    low = jnp.minimum(low, high - info.eps * (1 + jnp.abs(high)))
    middle = jnp.clip(0, low, high)
    nodes, weights = gauss_legendre({32: 48, 64: 192}[info.bits], u.dtype, u.ndim + 1)
    starts, widths = jnp.stack([low, middle]), jnp.stack([middle - low, high - middle])
    log_integral = jax.nn.logsumexp(
        _log_slope(h, k, starts + widths * nodes), (0, 1), widths * weights
    )
    opposed = jnp.where(h > -k, special.log_ndtr_difference(-k, h), -jnp.inf)
    outside = ndtr(-h) + ndtr(-k) - jnp.exp(log_integral)
    is_likely = (h > -k) & (outside < 0.5)
    return jnp.where(is_likely, jnp.log1p(-outside), log_add_exp(opposed, log_integral))


def _for_each(h: Array, tril: Array) -> Array:
    """One value at a time, since each takes thousands of points."""
    if any((sharding := jax.typeof(h).sharding).spec):  # A loop cannot run along a split axis.
        by_value = sharding.update(spec=jax.P(*sharding.spec[:-1]))
        return jax.sharding.auto_axes(_for_each, out_sharding=by_value)(h, tril)
    batch, n = jnp.broadcast_shapes(h.shape[:-1], tril.shape[:-2]), h.shape[-1]
    count, members = math.prod(batch), tril.shape[:-2]
    index = jnp.broadcast_to(jnp.arange(math.prod(members)).reshape(members), batch).reshape(count)
    h, trils = jnp.broadcast_to(h, (*batch, n)).reshape(count, n), tril.reshape(-1, n, n)
    one = jax.checkpoint(lambda pair: _by_lattice(pair[0], trils[pair[1]]))
    return jax.lax.map(one, (h, index)).reshape(batch) if count else h.sum(-1).reshape(batch)


def _by_lattice(h: Array, tril: Array) -> Array:
    """Quasi-Monte Carlo over each variable given those before it (Genz 1992), tightest first."""
    order = jnp.argsort(h)
    tril = special.positive_qr(tril[order].T)[1].T
    pivots = special.diagonal(tril)
    bounds, tril = h[order] / pivots, tril / pivots[:, None]
    tilts = _minimax_tilts(*jax.lax.stop_gradient((bounds, tril)))
    index = jnp.arange(_POINTS, dtype=jnp.int32)

    def draw(state: tuple[Array, Array], now: Any) -> tuple[tuple[Array, Array], None]:
        (z, log_weights), (i, bound, row, tilt, multiplier) = state, now
        # The tent map makes the integrand periodic, and the offset keeps points off its ends.
        u = jnp.abs(2 * (index * multiplier % _POINTS).astype(h.dtype) + 0.5 - _POINTS) / _POINTS
        log_mass = log_ndtr(bound - tilt - matvec(z.T, row))
        new = tilt + special.ndtri_exp(jnp.log(u) + log_mass)
        return (z.at[i].set(new), log_weights + log_mass + tilt * (tilt / 2 - new)), None

    z = jnp.zeros_like(bounds, shape=(len(h), _POINTS))
    steps = jnp.arange(len(h)), bounds, tril, tilts, _lattice(len(h))
    log_weights = jax.lax.scan(draw, (z, z[0]), steps)[0][1]
    top = jax.lax.stop_gradient(log_weights.max())
    log_cdf = top + jnp.log(jnp.exp(log_weights - top).mean())
    return jnp.where(log_cdf > 0, 0, log_cdf)


def _minimax_tilts(bounds: Array, tril: Array) -> Array:
    """Means for the proposals that keep the weights even in the tails (Botev 2017).

    Newton's method finds the saddle point. Any other means would leave the estimate consistent.
    """
    unit = jnp.eye(len(bounds), dtype=bounds.dtype)
    coupling = gram(tril) - unit

    def newton(_: int, t: Array) -> Array:
        hazard, slope = jax.jvp(special.derivative(log_ndtr), (t,), (jnp.ones_like(t),))
        scale, miss = jnp.sqrt(jnp.maximum(-slope, 0)), bounds + matvec(coupling, hazard) - t
        factor = special.cholesky(unit + scale[:, None] * coupling * scale)
        weights = solve_upper(factor.T, solve_lower(factor, (scale * miss)[:, None]))[:, 0]
        return t + miss - matvec(coupling, scale * weights)

    hazard = special.derivative(log_ndtr)(jax.lax.fori_loop(0, 20, newton, bounds))
    tilts = matvec((unit - tril).T, hazard)
    return jnp.where(special.all_last(jnp.isfinite(tilts)), tilts, 0)


@functools.cache
def _lattice(size: int) -> np.ndarray:
    """A rank-1 lattice's generating vector, by the fast search of Nuyens and Cools (2006)."""
    powers = itertools.accumulate(
        [_PRIMITIVE_ROOT] * (_POINTS - 2), lambda a, b: a * b % _POINTS, initial=1
    )
    residues = np.fromiter(powers, np.int32)
    u = residues / _POINTS
    error = 2 * np.pi**2 * (u * u - u + 1 / 6)
    products, chosen = np.ones_like(u), []
    for i in range(size):
        # Multiplying residues adds their logarithms, so one correlation scores every candidate.
        scores = np.fft.irfft(np.fft.rfft(error) * np.fft.rfft(products).conj(), len(u))
        best = int(scores.round(6).argmin())  # Rounding breaks ties alike on every machine.
        products *= 1 + np.roll(error, -best) / (2 * (1 + i))
        chosen.append(residues[best])
    return np.array(chosen, np.int32)
