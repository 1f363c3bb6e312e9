import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from probjax import constraints, samplers
from probjax._checks import check_count
from probjax._pytree import static
from probjax.constraints import Constraint, independent, real
from probjax.distributions._base import (
    Distribution,
    IntervalWithAtoms,
    Param,
    Shape,
    param,
    safe_log,
    safe_multiply,
)
from probjax.distributions._base.quadrature import Bound, Integrator, at_points
from probjax.special import log_quotient


class Empirical(Distribution):
    """Empirical distribution: a point mass at each of ``samples``, equal or by ``weights``.

    ``samples`` has shape ``batch_shape + (n,) + event_shape``, where the last has ``event_ndims``
    axes, as in TensorFlow Probability. ``weights`` need not sum to 1. Quantiles are samples, as
    with NumPy's ``method="inverted_cdf"``, and the variance divides by ``n``.

    >>> float(Empirical([3.0, 1.0, 1.0, 7.0]).cdf(3.0))
    0.75
    """

    samples: Param = param(independent(real, 1))
    event_ndims: int = static(default=0)
    weights: Param = param(constraints.weights, default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._set(event_ndims=check_count(self.event_ndims, "event_ndims", "Empirical", minimum=0))
        super().__post_init__()
        if self._count == 0 or (self._count == 1 and math.prod(self.batch_shape) > 1):
            raise ValueError(
                f"Empirical: samples must run along axis {self._axis}, got shape "
                f"{self.samples.shape}. Drop the last axis of a column, or use Deterministic"
            )
        if self.weights is not None and self.weights.shape[-1] != self._count:
            raise ValueError(
                f"Empirical: there must be a weight for each of the {self._count} samples, "
                f"got {self.weights.shape[-1]}"
            )

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return super().arg_constraints | {"samples": independent(real, 1 + self.event_ndims)}

    @property
    def event_shape(self) -> Shape:
        return self.samples.shape[self.samples.ndim - self.event_ndims :]

    @property
    def support(self) -> Constraint:
        ends = self.samples.min(self._axis), self.samples.max(self._axis)
        return independent(IntervalWithAtoms(*ends, atoms=ends, only_atoms=True), self.event_ndims)

    @property
    def has_grad(self) -> bool:
        return self.weights is None

    @property
    def _axis(self) -> int:
        return -1 - self.event_ndims

    @property
    def _count(self) -> int:
        return self.samples.shape[self._axis]

    @property
    def _weights(self) -> Array:
        """Not normalized, so that sums of equal ones are exact."""
        ones = jnp.ones((*self.batch_shape, self._count), self.dtype)
        return ones if self.weights is None else self.weights

    @property
    def _rows(self) -> Array:
        """The samples, each as a vector."""
        shape = self.samples.shape[: self._axis]
        return self.samples.reshape(*shape, self._count, math.prod(self.event_shape))

    def _share(self, chosen: Array) -> Array:
        return jnp.where(chosen, self._weights, 0).sum(-1) / self._weights.sum(-1)

    def _log_share(self, chosen: Array) -> Array:
        inside, outside = (jnp.where(c, self._weights, 0).sum(-1) for c in (chosen, ~chosen))
        odds = outside / jnp.where(inside > outside, inside, jnp.inf)
        return jnp.where(inside > outside, -jnp.log1p(odds), safe_log(self._share(chosen)))

    def _pick(self, index: Array) -> Array:
        rows = jax.lax.broadcast_to_rank(self._rows, index.ndim + 2)
        picked = jnp.take_along_axis(rows, index[..., None, None], -2, mode="clip")
        return picked.reshape(picked.shape[:-2] + self.event_shape)

    def _sample(self, key: Array, shape: Shape) -> Array:
        shape = self._sample_shape(shape) + self.batch_shape
        if self.weights is None:
            return self._pick(jax.random.randint(key, shape, 0, self._count))
        return self._pick(samplers.categorical(key, jnp.log(self.weights), shape))

    def _log_prob(self, x: Array) -> Array:
        is_equal = self.samples == jnp.expand_dims(x, self._axis)
        return safe_log(self._share(is_equal.all(range(-self.event_ndims, 0))))

    def _cdf(self, x: Array) -> Array:
        return self._share(self.samples <= x[..., None])

    def _sf(self, x: Array) -> Array:
        return self._share(self.samples > x[..., None])

    def _log_cdf(self, x: Array) -> Array:
        return self._log_share(self.samples <= x[..., None])

    def _log_sf(self, x: Array) -> Array:
        return self._log_share(self.samples > x[..., None])

    def _invert_tail(self, p: Array, *, upper: bool) -> Array:
        samples, weights = jax.lax.sort_key_val(self.samples, self._weights)
        mass, eps = p[..., None] * weights.sum(-1, keepdims=True), jnp.finfo(p.dtype).eps
        # Leans towards the lower value, so that icdf(cdf(x)) is x despite rounding.
        if upper:
            onwards = jax.lax.cumsum(weights, weights.ndim - 1, reverse=True)
            is_short = onwards[..., 1:] > mass * (1 + 2 * eps)
        else:
            is_short = weights.cumsum(-1) < mass * (1 - 2 * eps)
        return self._replace(samples=samples)._pick(is_short.sum(-1))

    @property
    def _probs(self) -> Array:
        return self._weights / self._weights.sum(-1, keepdims=True)

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        x, probs = jnp.moveaxis(self.samples, -1, 0), jnp.moveaxis(self._probs, -1, 0)
        return at_points(x, jnp.where((low < x) & (x <= high), probs, 0))

    def _average(self, rows: Array) -> Array:
        return (self._probs[..., None] * rows).sum(-2, keepdims=True)

    def _centered(self) -> tuple[Array, Array]:
        """The mean row, and the offsets from it. A second pass finds what rounding left out."""
        rough = jax.lax.stop_gradient(self._average(self._rows))
        shift = self._average(self._rows - rough)
        return rough + shift, self._rows - rough - shift

    def _mean(self) -> Array:
        return self._centered()[0].reshape(self.batch_shape + self.event_shape)

    def _variance(self) -> Array:
        return self._average(self._centered()[1] ** 2).reshape(self.batch_shape + self.event_shape)

    def _covariance(self) -> Array:
        offsets = self._centered()[1]
        matrix = jnp.matmul(offsets.mT, self._probs[..., None] * offsets, precision="highest")
        return matrix.reshape(self.batch_shape + self.event_shape * 2)

    def _mode(self) -> Array:
        return self._pick(_weights_of_ties(self._rows, self._weights).argmax(-1))

    def _entropy(self) -> Array:
        total = self._weights.sum(-1, keepdims=True)
        ties = _weights_of_ties(self._rows, self._weights)
        return safe_multiply(self._probs, log_quotient(total, jnp.where(ties > 0, ties, 1))).sum(-1)


@functools.partial(jnp.vectorize, signature="(n,d),(n)->(n)")
def _weights_of_ties(rows: Array, weights: Array) -> Array:
    """For each row, the weight of all that are equal to it."""
    rows = jax.lax.stop_gradient(rows)
    group = jnp.unique(rows, return_inverse=True, axis=0, size=len(rows))[1].ravel()
    return jnp.bincount(group, weights, length=len(rows))[group]
