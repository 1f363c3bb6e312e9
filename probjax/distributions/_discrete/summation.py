"""Sums over any number of counts, at a fixed cost.

A smooth window splits each term in two. What it leaves near the ends of the range is added count by
count. The rest is smooth and fades out, so by Poisson's summation formula its sum is its integral,
which the midpoint rule finds in the logit of the position. That spaces the nodes geometrically from
both ends, so a term may vary on any scale there. A sharp peak has to be made an end.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.distributions._base import Distribution, safe_multiply
from probjax.distributions._base.validation import nan_unless_valid

_END = 24  # Counts added one by one at each end. The window rises half way along them.
_RISE = 1.7  # Its width: 7 of these fit on either side, and the sum's error is exp(-2 π² 1.7²).
_NODES = {32: 256, 64: 512}
_MAX_STEP = 0.38  # Between nodes, in the logit: a range of 1e21 in float32.
_CHUNK = 16  # Terms held at once.

Term = Callable[[Array, Array], Array]


def sum_on_each_side(term: Term, split: Array, total: Array) -> Array:
    """The sums of ``term(k, total - k)`` over ``0 <= k <= split`` and ``split < k <= total``.

    They are stacked on a new first axis. ``term`` must extend smoothly to real counts.
    """
    split, total = jax.lax.stop_gradient(jnp.broadcast_arrays(split, total))
    zero, beyond = jnp.zeros_like(split), total - split
    before, after = jnp.stack([zero, split + 1]), jnp.stack([beyond, zero])
    length, count = jnp.stack([split, beyond - 1]), _NODES[jnp.finfo(split.dtype).bits]

    def add(result: Array, index: Array) -> tuple[Array, None]:
        from_start, to_end, weight = _nodes(index.reshape(-1, *[1] * length.ndim), length, count)
        terms = term(jnp.minimum(before + from_start, total), after + to_end)
        return result + safe_multiply(weight, terms).sum(0), None

    indices = jnp.arange(-2 * _END, count, dtype=split.dtype).reshape(-1, _CHUNK)
    sums = jax.lax.scan(add, jnp.zeros_like(length), indices)[0]
    return nan_unless_valid(sums, total < math.exp(_MAX_STEP * count / 2))


def _nodes(index: Array, length: Array, count: int) -> tuple[Array, Array, Array]:
    """Distances from both ends of ``0, ..., length``, and weights. A negative index is a count."""
    size = jnp.maximum(length, 0)
    reach = jnp.log(jnp.maximum(size - 1, 1))
    t = reach * ((2 * index + 1) / count - 1)
    at_start, inside, step = index < -_END, index >= 0, index % _END
    near = jnp.minimum(step, size)
    from_start = jnp.select([inside, at_start], [size * jax.nn.sigmoid(t), near], size - near)
    to_end = jnp.select([inside, at_start], [size * jax.nn.sigmoid(-t), size - near], near)
    window = special.ndtr((jnp.stack([from_start, to_end]) - _END / 2) / _RISE).prod(0)
    counted = step <= jnp.where(at_start, length, length - _END)  # Once, where the ends overlap.
    spacing = from_start * jax.nn.sigmoid(-t) * (2 * reach / count)
    return from_start, to_end, jnp.where(inside, window * spacing, counted * (1 - window))


class Summed(Distribution):
    """A family of counts with at most one peak inside its range, whose expectations are sums."""

    @property
    def _last_count(self) -> Array:
        """The end of the support, or a count beyond which there is no mass to speak of."""
        raise NotImplementedError

    def _log_mass(self, count: Array, rest: Array) -> Array:
        """For real counts. ``rest`` is ``_last_count - count``, which a subtraction may lose."""
        return self._log_prob(count)

    def _expect(self, f: Callable[[Array, Array, Array], Array]) -> Array:
        """The mean of ``f(count, rest, log_mass)``, which is shaped as the batch."""

        def term(count: Array, rest: Array) -> Array:
            # The mass is summed too: dividing by it removes the error that the terms share.
            log_mass = self._log_mass(count, rest)
            value = jnp.where(is_value, f(count, rest, log_mass), 1)
            return safe_multiply(jnp.exp(log_mass), value)

        is_value = jnp.array([True, False]).reshape(2, *[1] * len(self.batch_shape))
        split = jnp.broadcast_to(jnp.floor(self._mean()), (2, *self.batch_shape))
        value, mass = sum_on_each_side(term, split, self._last_count).sum(0)
        # A peak far from both ends of the range can be narrower than the floats around it.
        eps, width = jnp.finfo(split.dtype).eps, jnp.sqrt(self._variance())
        blurred = (eps * width > 0.2) & (eps * self._mean() > 0.15 * width)
        return nan_unless_valid(value / mass, ~blurred)

    def _entropy(self) -> Array:
        return self._expect(lambda count, rest, log_mass: -log_mass)


def entropy_of_peak(d: Distribution) -> Array:
    """The entropy of counts with one peak and tails no heavier than a Poisson's, wherever it is."""
    middle, stride = special.lattice(d._mean(), d._stddev())
    reach = 3 * special.float_bits(middle) // 4
    steps = jnp.arange(-reach, reach + 1, dtype=middle.dtype).reshape(-1, *[1] * middle.ndim)
    log_mass = d.log_prob(middle + stride * steps)
    mass = jnp.exp(log_mass)
    return -safe_multiply(mass, log_mass).sum(0) / mass.sum(0)
