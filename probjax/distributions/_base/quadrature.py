"""Expectations under a univariate distribution, by quadrature over its quantiles.

``E[f(X)]`` is the integral of ``f(icdf(p))`` over ``p``, which no location, scale or pole can hide
from the nodes. Each half is integrated in its depth ``s``, where a share ``exp(-s)`` of the half
lies further out, by Gauss-Legendre panels. A power-law tail is an exponential in ``s``: its rate
over the last panels gives what lies beyond, or shows that the integral diverges.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial

from probjax._promotion import standard_promotion
from probjax.constraints import IntervalSet
from probjax.distributions._base.arithmetic import safe_divide, safe_multiply, where_needed
from probjax.distributions._base.atoms import IntervalWithAtoms
from probjax.distributions._base.rounding import to_support
from probjax.distributions._base.validation import nan_unless_valid

Integrand = Callable[[Array], Array]  # Of one value for each member. It may add axes in front.
Integrator = Callable[[Integrand], Array]  # A pytree, so that its nodes can come out of `jit`.
Bound = Array | float  # A Python float is an infinity, and costs nothing.

_EDGES = (0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# By the bits of a float: the depths between panels, and the nodes in each.
_PANELS = {32: (_EDGES, 8), 64: ((*_EDGES, 96, 128, 192, 256), 12)}
_LEAST_DECAY = 1e-3  # In depth, of an integrand that converges. Rounding can feign a tenth of it.
_NO_MASS = 1e-30  # Floats leave too few panels below a smaller probability.
_COUNTS = 1024  # Added one by one, around the median.
_PROBES, _PROBE_RATIO = 64, 2**0.25


def is_whole_line(low: Bound, high: Bound) -> bool:
    return isinstance(low, float) and isinstance(high, float)


def overlap(low: Bound, high: Bound, start: Array, stop: Array) -> tuple[Array, Array]:
    """What two intervals share. At a tie, ``maximum`` would halve the slopes."""
    return jnp.where(low > start, low, start), jnp.where(high < stop, high, stop)


def at_points(nodes: Array, weights: Array) -> Integrator:
    """The sum of ``weights * f(nodes)`` over their first axis."""
    return Partial(_weighted_sum, nodes, weights)


def combine(parts: Sequence[Integrator], weights: Sequence[Bound] | None = None) -> Integrator:
    """A weighted sum of integrals."""
    return Partial(_combination, list(parts), [1.0] * len(parts) if weights is None else weights)


def _weighted_sum(nodes: Array, weights: Array, f: Integrand) -> Array:
    return jax.vmap(lambda x, weight: safe_multiply(weight, f(x)))(nodes, weights).sum(0)


def _combination(parts: Sequence[Integrator], weights: Sequence[Array], f: Integrand) -> Array:
    return sum(map(safe_multiply, weights, (part(f) for part in parts)), jnp.zeros(()))


def over_interval(d: Any, low: Bound, high: Bound) -> Integrator:
    """``E[f(X); low < X <= high]`` for counts, or a density with at most an atom at its start."""
    support = d._range("expect")
    if support.is_discrete:
        return _over_counts(d, low, high)
    atoms = []
    if isinstance(support, IntervalWithAtoms):
        first = _for_each_member(d, support.low)
        is_included = (low < first) & (first <= high)
        atoms = [at_points(first[None], jnp.where(is_included, d.cdf(first), 0)[None])]
        low, high = jnp.where(low < first, first, low), _for_each_member(d, high)
    before, mass, after = split_mass(d, low, high)
    halves = jnp.stack([mass / 2, mass / 2])
    return combine([*atoms, _outwards(d, (low, high), (before, mass, after), halves)])


def _for_each_member(d: Any, x: Bound) -> Array:
    return jnp.broadcast_to(jnp.asarray(x, d._float_dtype), d.batch_shape)


def split_mass(d: Any, low: Bound, high: Bound) -> tuple[Array, Array, Array]:
    """The probabilities up to ``low``, from there up to ``high``, and above."""
    if is_whole_line(low, high):  # Then the batch shares its levels, and work on them.
        zero = jnp.zeros((1,) * len(d.batch_shape), d._float_dtype)
        return zero, zero + 1, zero
    ends = jnp.stack([_for_each_member(d, low), _for_each_member(d, high)])
    (before, up_to), (onwards, after) = d.cdf(ends), d.sf(ends)
    mass = jnp.where(before < after, up_to - before, onwards - after)
    return before, jnp.where(mass < 0, 0, mass), after


def _over_counts(d: Any, low: Bound, high: Bound) -> Integrator:
    """Term by term where the mass is, since ``f`` need not be smooth, and by quantiles beyond."""
    support = d._range("expect")
    first = stop_gradient(_for_each_member(d, jnp.maximum(jnp.floor(low) + 1, support.low)))
    last = stop_gradient(_for_each_member(d, jnp.minimum(jnp.floor(high), support.high)))
    centre = jnp.clip(stop_gradient(d).median(), first, last)
    centre = jnp.where(jnp.isinf(centre), 0, centre)  # Of an empty interval at infinity.
    start = jnp.maximum(jnp.minimum(centre - _COUNTS // 2, last - _COUNTS + 1), first)
    counts = start + jnp.arange(_COUNTS, dtype=start.dtype).reshape(-1, *[1] * start.ndim)
    weights = jnp.where(counts <= last, d.prob(counts), 0)

    cuts = jnp.stack([first - 1, start - 1, jnp.minimum(counts[-1], last), last])
    below, above = d.cdf(cuts), d.sf(cuts)
    masses = jnp.where(below[:-1] < above[1:], below[1:] - below[:-1], above[:-1] - above[1:])
    masses = jnp.where(masses < 0, 0, masses)
    # The window gets the mass that the CDF gives it, which cancels the error that terms share.
    weights *= safe_divide(masses[1], weights.sum(0))
    window = at_points(jnp.where(weights > 0, counts, centre), weights)
    split = (below[0], masses.sum(0), above[-1])
    return combine([window, _outwards(d, (first - 1, last), split, masses[::2])])


def _outwards(
    d: Any, bounds: tuple[Bound, Bound], split: tuple[Array, Array, Array], sides: Array
) -> Integrator:
    """Over the lowest and the highest part of an interval, whose masses are ``sides``.

    Nodes have the axes (place in the panel, panel, side, *batch). The last place is the outer edge.
    """
    (before, mass, after), dtype, rank = split, sides.dtype, len(d.batch_shape)
    depths, shares = (
        jnp.asarray(table.reshape(*table.shape, 1, *[1] * rank), dtype)
        for table in _panels(*_PANELS[jnp.finfo(dtype).bits])
    )
    is_low = np.array([True, False]).reshape(2, *[1] * rank)
    further = sides * jnp.exp(-depths)
    below = before + jnp.where(is_low, further, mass - further)
    above = after + jnp.where(is_low, mass - further, further)
    x, is_usable = _nodes(*stop_gradient((d, bounds, below, above, sides > _NO_MASS)))

    weights = jnp.where(is_usable, sides * shares, 0)
    last = jnp.maximum(is_usable.sum(0, keepdims=True) - 1, 1)

    def at_last_edges(table: Array) -> Array:
        edges = jnp.broadcast_to(table[-1], is_usable.shape)
        return jnp.take_along_axis(
            edges, jnp.maximum(jnp.concatenate([last - 2, last - 1, last]), 0), 0, mode="clip"
        )

    end_depths = at_last_edges(depths)
    rest = jnp.where(is_usable[1], sides * jnp.exp(-end_depths[-1]), 0)
    rest = nan_unless_valid(rest, is_usable[1] | (sides <= _NO_MASS))
    if d.support.is_discrete:  # Counts stay, and their probabilities move.
        log_prob = d.log_prob(x)
        log_prob = jnp.where(jnp.isfinite(log_prob), log_prob, 0)
        moving = jnp.exp(log_prob - stop_gradient(log_prob))
        weights = stop_gradient(weights) * moving
        weights *= safe_divide(jnp.where(is_usable[1], sides - rest, 0), weights.sum((0, 1)))
    else:
        level = jnp.where(is_usable, jnp.minimum(below, above), 1)
        x = _at_level(d, x, jnp.log(level), below < above)
    ends, flat = at_last_edges(x), (math.prod(x.shape[:3]), *d.batch_shape)
    return combine(
        [
            at_points(x.reshape(flat), jnp.broadcast_to(weights, x.shape).reshape(flat)),
            Partial(_remainder, ends, end_depths, rest),
            Partial(_blow_up, *_probes(*stop_gradient((d, bounds, x[0, 0], ends[-1], rest > 0)))),
        ]
    )


def _panels(edges: Sequence[float], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The depth of each node, and the share of its side's mass that it stands for."""
    points, weights = np.polynomial.legendre.leggauss(count)
    depths = edges[:-1] + np.outer([*(points + 1) / 2, 1], np.diff(edges))
    return depths, np.outer([*weights / 2, 0], np.diff(edges)) * np.exp(-depths)


def _nodes(
    d: Any, bounds: tuple[Bound, Bound], below: Array, above: Array, has_mass: Array
) -> tuple[Array, Array]:
    """The quantiles, and which panels floats can hold. The others get a harmless value."""
    support, info = d._range("expect"), jnp.finfo(below.dtype)
    stand_in = support.feasible_like(_for_each_member(d, 0.0))
    if support.is_discrete:  # A search, which the window usually makes needless.
        usual = jnp.broadcast_to(stand_in, below.shape)
        x = where_needed(has_mass, lambda: d._at_shares(below, above), usual)
    else:
        x = d._at_shares(below, above)
    x = jnp.broadcast_to(x, below.shape[:3] + d.batch_shape)
    fits = (jnp.abs(x) < info.max / 4) & (jnp.minimum(below, above) > info.tiny) & has_mass
    is_usable = jnp.cumsum(~fits[-1], 0) == 0
    low, high = jnp.maximum(bounds[0], support.low), jnp.minimum(bounds[1], support.high)
    x = to_support(x, IntervalSet(low, high, integer=support.is_discrete), x.dtype)
    return jnp.where(is_usable, x, jnp.where(is_usable[0], x[0, 0], stand_in)), is_usable


@jax.custom_jvp
def _at_level(d: Any, x: Array, log_level: Array, is_lower: Array) -> Array:
    """``x``, which moves so that the log of its lower or upper tail stays ``log_level``."""
    return x


@_at_level.defjvp
@standard_promotion
def _at_level_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    d, x, is_lower = primals[0], _at_level(*primals), primals[3]
    log_tail, rise = jax.jvp(
        lambda d: jnp.where(is_lower, d.log_cdf(x), d.log_sf(x)), (d,), tangents[:1]
    )
    log_reach = log_tail - d.log_prob(x)  # In logs, since a far density underflows.
    reach = jnp.exp(jnp.where(jnp.isfinite(log_reach), log_reach, -jnp.inf))
    return x, jnp.where(is_lower, reach, -reach) * (tangents[2] - rise)


def _remainder(edges: Array, depths: Array, mass: Array, f: Integrand) -> Array:
    """The integral over the ``mass`` past three ``edges``, if ``f`` grows on as it did there."""

    def on_side(edges: Array, depths: Array, mass: Array) -> Array:
        (a, b, c), (near, far) = jax.vmap(f)(edges), jnp.diff(depths, axis=0)
        earlier, later = _growth(a, b) / jnp.maximum(near, _EDGES[1]), _growth(b, c) / far
        converges = (1 - later > _LEAST_DECAY) & ~jnp.isinf(c)
        # Growth that slows, as a log-normal's does, leaves a Gaussian tail: Mills' ratio, roughly.
        slowing = jnp.where(converges & (earlier > later), 2 * (earlier - later) / (near + far), 0)
        decay = jnp.where(converges, 1 - later + slowing * far / 2, 1)
        finite = safe_multiply(mass, c) * 4 / (3 * decay + jnp.sqrt(decay**2 + 8 * slowing))
        return jnp.where(converges | (mass == 0), finite, jnp.where(c > 0, jnp.inf, -jnp.inf))

    return jax.vmap(on_side, (1, 1, 0))(edges, depths, mass).sum(0)


def _growth(a: Array, b: Array) -> Array:
    """``log(b / a)`` where that is positive, and else 0."""
    grows = (jnp.sign(a) == jnp.sign(b)) & (jnp.abs(b) > jnp.abs(a))
    start, stop = (jnp.log(jnp.where(grows, jnp.abs(value), 1)) for value in (a, b))
    return stop - start


def _probes(
    d: Any, bounds: tuple[Bound, Bound], centre: Array, edge: Array, has_mass: Array
) -> tuple[Array, Array]:
    """Points beyond ``edge``, spaced geometrically, and the logs of the masses around them."""
    factors = _PROBE_RATIO ** np.arange(-2, _PROBES - 2).reshape(-1, *[1] * edge.ndim)
    distance = (edge - centre) * jnp.asarray(factors, edge.dtype)
    x = jnp.round(centre + distance) if d.support.is_discrete else centre + distance
    log_mass = d.log_prob(x) + jnp.log(jnp.abs(distance))
    is_inside = has_mass & (bounds[0] < x) & (x <= bounds[1]) & jnp.isfinite(log_mass)
    return jnp.where(is_inside, x, centre), jnp.where(is_inside, log_mass, jnp.nan)


def _blow_up(probes: Array, log_masses: Array, f: Integrand) -> Array:
    """An infinity if the integrand is rising ever faster where ``f`` overflows, and else 0.

    So ``exp`` of a narrow Student's t has no mean, which no probability that floats hold reveals.
    """

    def at(x: Array, log_mass: Array) -> tuple[Array, Array]:
        value = stop_gradient(f(x))
        return value, jnp.log(jnp.abs(value)) + log_mass

    values, terms = jax.vmap(jax.vmap(at))(probes, log_masses)
    earlier, later = terms[1:-2] - terms[:-3], terms[2:-1] - terms[1:-2]
    quickens = (later > 0.01) & (later > _PROBE_RATIO * earlier) & (later < jnp.inf)
    return jnp.where(quickens & (terms[3:] == jnp.inf), values[3:], 0).sum((0, 1))


def _spread(integrate: Integrator) -> tuple[Callable[[Array], Array], Array, Array]:
    """The map to standard scores, the standard deviation and the mean."""
    rough = stop_gradient(integrate(lambda x: x))
    centre = jnp.where(jnp.isfinite(rough), rough, 0)
    # What rounding left out of the mean, and a unit in which squares stay within range.
    shift, size = integrate(lambda x: jnp.stack([x - centre, jnp.abs(x - centre)]))
    shift = jnp.where(jnp.isfinite(rough), shift, 0)
    unit = stop_gradient(jnp.where((size > 1) & (size < jnp.inf), size, 1))
    square = integrate(lambda x: ((x - centre - shift) / unit) ** 2)
    stddev = unit * jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
    return lambda x: (x - centre - shift) / stddev, stddev, rough


def variance(integrate: Integrator) -> Array:
    """NaN where the mean is, as for a Cauchy distribution."""
    _, stddev, mean = _spread(integrate)
    return nan_unless_valid(stddev**2, ~jnp.isnan(mean))


def standardized_moment(integrate: Integrator, order: int) -> Array:
    """NaN unless the variance is finite and positive."""
    standardize, stddev, _ = _spread(integrate)
    moment = integrate(lambda x: standardize(x) ** order)
    return nan_unless_valid(moment, (stddev > 0) & (stddev < jnp.inf))
