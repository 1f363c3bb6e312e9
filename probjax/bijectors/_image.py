"""The image of a constraint under a bijector, and whether it lies in the domain."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import drop_last_axes
from probjax.bijectors._bijector import Bijector
from probjax.bijectors._floats import straight_through, strictly_increasing
from probjax.constraints import (
    Constraint,
    IntervalSet,
    JoinedSet,
    independent,
    lower_cholesky,
    lower_triangular,
    ordered,
    real,
    unwrap_independent,
)


class ImageSet(Constraint):
    """The values that ``step`` gives for members of ``inputs``, where no simpler form is known."""

    step: Bijector
    inputs: Constraint

    @property
    def event_dim(self) -> int:
        return self.inputs.event_dim - self.step.event_dim + self.step._output_dim

    def check(self, x: ArrayLike) -> Array:
        y = jax.lax.stop_gradient(self._with_event_axes(x))
        x = self.step.inverse(y)
        inside = self.inputs.check(x)
        if (nearest := clip_to_set(self.inputs, x)) is not x:
            # Rounding may carry a preimage over the edge. Then the edge has the same image.
            axes = tuple(range(-self.event_dim, 0))
            gap = jnp.abs(self.step(nearest) - y)
            slack = 8 * jnp.finfo(x.dtype).eps * jnp.abs(y).max(axes, keepdims=True, initial=0)
            inside |= (gap <= slack).all(axes)
        return inside & _codomain(self.step, self.inputs).check(y)

    def feasible_like(self, x: Array) -> Array:
        like = jnp.zeros(self.step.inverse_shape(x.shape), x.dtype)
        return self.step(self.inputs.feasible_like(like)).astype(x.dtype)

    @property
    def _is_lower_dimensional(self) -> bool:
        return (self.inputs if self.step._rearranges else self.step.codomain)._is_lower_dimensional

    def _coordinates(self, x: Array) -> Array:
        if self.step._rearranges and self._is_lower_dimensional:
            return self.inputs._coordinates(self.step.inverse(x))
        return _codomain(self.step, self.inputs)._coordinates(x)

    def __repr__(self) -> str:
        return f"the image under {self.step} of a value that is {self.inputs}"


def image_under(step: Bijector, inputs: Constraint) -> Constraint:
    """Where ``step`` takes ``inputs``. Just its codomain if it is not bijective."""
    members = unwrap_independent(inputs)
    if step._rearranges and not (step.event_dim or step._output_dim):
        return inputs
    if _fills(members, unwrap_independent(step.domain)) or not step.bijective:
        return _codomain(step, inputs)
    general = ImageSet(step, inputs)
    if not isinstance(members, IntervalSet):
        return general
    if step._rearranges:
        bounds = [_shared(bound, step) for bound in (members.low, members.high)]
        if all(bound is not None for bound in bounds):
            return independent(members._replace(low=bounds[0], high=bounds[1]), general.event_dim)
    elif not step.event_dim and _is_monotone(step):
        return independent(interval_image(step, members), inputs.event_dim)
    return general


def interval_image(step: Bijector, interval: Constraint) -> IntervalSet:
    """Where a monotone ``step`` takes the part of ``interval`` that lies in its domain."""
    assert isinstance(interval, IntervalSet)
    dtype, sign = jnp.result_type(interval.low, interval.high, *step._reals, float), step.sign
    low, high = (jnp.asarray(bound, dtype) for bound in (interval.low, interval.high))
    if isinstance(domain := step.domain, IntervalSet) and domain is not real:
        low = jnp.where(low < domain.low, domain.low, low)
        high = jnp.where(high > domain.high, domain.high, high)
    a, b = _limit(step, low, -sign * jnp.inf), _limit(step, high, sign * jnp.inf)
    is_open = [interval.open_low, interval.open_high]
    # With a sign that is an array, which end is which is not known while tracing.
    open_low, open_high = is_open[::sign] if isinstance(sign, int) else [all(is_open)] * 2
    return IntervalSet(jnp.where(sign > 0, a, b), jnp.where(sign > 0, b, a), open_low, open_high)


def clip_to_set(set_: Constraint, x: Array) -> Array:
    """``x``, moved back if it has crossed a bound or is out of order; as it is for other sets."""
    members = unwrap_independent(set_)
    if isinstance(members, IntervalSet):
        return jnp.where(x < members.low, members.low, jnp.where(x > members.high, members.high, x))
    if isinstance(members, JoinedSet):
        return members._by_piece(clip_to_set, x)
    return straight_through(x, strictly_increasing(x)) if type(members) is type(ordered) else x


def within_domain(step: Bijector, inputs: Constraint) -> Array | bool:
    """False where ``inputs`` is known to reach beyond the domain of ``step``."""
    return _within(unwrap_independent(inputs), unwrap_independent(step.domain))


def _within(members: Constraint, domain: Constraint) -> Array | bool:
    if domain is real or members is domain or not isinstance(members, IntervalSet):
        return True
    if isinstance(domain, JoinedSet) and domain.event_dim == 1:
        entries = jnp.zeros(sum(domain.layout.sizes))
        lows, highs = (domain.layout.split(entries + end) for end in (members.low, members.high))
        pieces = zip(domain.parts, lows, highs, strict=True)
        checks = [
            _within(IntervalSet(low, high), unwrap_independent(part)) for part, low, high in pieces
        ]
        return jnp.stack([jnp.all(ok) for ok in checks]).all()
    if type(domain) is type(ordered):
        low, high, _ = jnp.broadcast_arrays(members.low, members.high, jnp.zeros(1))
        return (high[..., :-1] <= low[..., 1:]).all() if low.shape[-1] > 1 else members is not real
    if not isinstance(domain, IntervalSet):
        return members is not real

    def at_most(a: ArrayLike, b: ArrayLike) -> Array:
        return jnp.less_equal(a, b) | jnp.isclose(a, b, rtol=1e-6, atol=1e-6)

    return at_most(domain.low, members.low) & at_most(members.high, domain.high)


def check_log_det_exists(steps: Sequence[Bijector], inputs: Constraint | None = None) -> None:
    """Raises if a determinant would count entries that are not free, as on a simplex."""
    reduced = None if inputs is None else inputs._is_lower_dimensional
    kind = None if inputs is None else unwrap_independent(inputs)
    for step in (step for step in steps if not step._rearranges):
        expected = step.event_dim > 0 and step.domain._is_lower_dimensional
        if reduced is not None and reduced != expected:
            fewer = "have fewer degrees of freedom than entries"
            rule = fewer if reduced else "be free in each entry"
            raise ValueError(
                f"{step} has no log-determinant for inputs that {rule}: "
                f"it is a map of values that are {step.domain}"
            )
        if reduced and _differ(kind, unwrap_independent(step.domain)):
            raise ValueError(
                f"{step} has no log-determinant for inputs that are {kind}: "
                f"it is a map of values that are {step.domain}"
            )
        reduced = step._output_dim > 0 and step.codomain._is_lower_dimensional
        kind = unwrap_independent(step.codomain) if reduced else None


def _differ(a: Constraint | None, b: Constraint) -> bool:
    """Whether two lower-dimensional sets are known to be of different shapes or dimensions."""
    kinds = {type(a), type(b)}
    if kinds & {ImageSet, JoinedSet}:
        return False
    return len(kinds) == 2 and kinds != {type(lower_cholesky), type(lower_triangular)}


def _codomain(step: Bijector, inputs: Constraint) -> Constraint:
    return independent(step.codomain, max(inputs.event_dim - step.event_dim, 0))


def _fills(members: Constraint, domain: Constraint) -> bool:
    """Whether ``members`` is known, even while tracing, to be all of ``domain`` but its edge."""
    if isinstance(members, IntervalSet) and isinstance(domain, IntervalSet):
        bounds = members.low, members.high, domain.low, domain.high
        if all(isinstance(bound, int | float) for bound in bounds):
            return bounds[0] <= bounds[2] and bounds[1] >= bounds[3]
    return members is real or members is domain


def _shared(bound: ArrayLike, step: Bijector) -> ArrayLike | None:
    """A bound for the outputs of a rearrangement, if all entries of an input have the same."""
    shape = jnp.shape(bound)
    batch = drop_last_axes(shape, step.event_dim)
    if any(size != 1 for size in shape[len(batch) :]):
        return None
    return jnp.reshape(bound, batch + (1,) * step._output_dim) if shape else bound


def _is_monotone(step: Bijector) -> bool:
    try:
        return step.sign is not None
    except NotImplementedError:
        return False


def _limit(step: Bijector, x: Array, farthest: ArrayLike) -> Array:
    """``step(x)``, constant where either is infinite, which would make gradients NaN.

    It is ``farthest`` where the formula has no value at the bound, as ``x + sin(x)`` at infinity.
    """
    y = jax.lax.stop_gradient(step(x))
    smooth = jnp.isfinite(x) & jnp.isfinite(y)
    stand_in = jax.lax.stop_gradient(step.domain.feasible_like(x))
    y = jnp.where(jnp.isnan(y) & ~jnp.isnan(x), jax.lax.stop_gradient(farthest), y)
    return jnp.where(smooth, step(jnp.where(smooth, x, stand_in)), y)
