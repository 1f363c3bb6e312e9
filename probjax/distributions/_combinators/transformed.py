import functools
import itertools
import math
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from probjax._checks import check_rank, drop_last_axes, is_traced
from probjax._pairing import pair_leaves
from probjax._pytree import alias
from probjax.bijectors import (
    Bijector,
    Compose,
    Exp,
    Power,
    check_bijector_type,
    check_log_det_exists,
    clip_to_set,
    image_under,
    within_domain,
)
from probjax.constraints import Constraint, IntervalSet, JoinedSet, real, unwrap_independent
from probjax.distributions._base import Distribution, IntervalWithAtoms, Shape
from probjax.distributions._base.quadrature import Bound, Integrand, Integrator, is_whole_line
from probjax.distributions._base.rounding import to_support
from probjax.distributions._combinators.composite import check_array_valued
from probjax.distributions._combinators.independent import Independent
from probjax.distributions._continuous.log_normal import LogNormal
from probjax.distributions._continuous.normal import Normal


class TransformedDistribution(Distribution):
    """Transformed distribution, as in a normalizing flow: ``bijector(x)`` for ``x`` from ``base``.

    ``base`` must be continuous. A list of bijectors is applied left to right. Batch axes of
    ``base`` become event axes where the bijector needs more of those. An affine map has the
    base's moments, mode and entropy. A log-normal result has its moments in closed form. Other
    maps of single numbers get moments and entropy by quadrature.

    >>> from probjax import Normal, bijectors
    >>> float(TransformedDistribution(Normal(), bijectors.Exp()).cdf(1.0))
    0.5
    """

    base: Distribution
    bijector: Bijector

    batch_shape = alias("base.batch_shape")
    dtype = alias("_float_dtype")
    has_grad = alias("base.has_grad")

    if TYPE_CHECKING:

        def __init__(
            self,
            base: Distribution,
            bijector: Bijector | Sequence[Bijector],
            *,
            validate_args: bool | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        family, base, b = type(self).__name__, self.base, self.bijector
        check_array_valued(base, f"{family}: base")
        b = Compose(b) if isinstance(b, list | tuple) else b
        check_bijector_type(b, f"{family}: bijector")
        if not b.bijective:
            raise ValueError(f"{family}: bijector must be bijective to give a density, got {b}")
        if base.support.is_discrete or isinstance(
            unwrap_independent(base.support), IntervalWithAtoms
        ):
            raise ValueError(f"{family}: base must be continuous, got {type(base).__name__}")
        if base._paired and not b.event_dim:
            b = pair_leaves(b, b._batch_shape, base.batch_shape + base.event_shape)
        elif b._paired and not base.event_shape:
            base = pair_leaves(base, base.batch_shape, b._batch_shape)
        self._set(_paired=b._paired)
        given, rank = base.batch_shape + base.event_shape, len(base.event_shape)
        check_rank(given, b.event_dim, f"{family}: base")
        try:
            shape = b.inverse_shape(b.forward_shape(given))
        except ValueError as error:
            raise ValueError(f"{family}: {b} must take values of shape {given}") from error
        if shape[len(shape) - rank :] != base.event_shape:
            raise ValueError(f"{family}: {b} must not widen event shape {base.event_shape}")
        base = base._broadcast_batch(drop_last_axes(shape, rank))
        if b.event_dim > rank:
            base = Independent(base, b.event_dim - rank)
        spare = len(base.event_shape) - b.event_dim
        self._set(base=base, bijector=b._broadcast_batch(base.batch_shape + (1,) * spare))
        check_log_det_exists(b._steps, base.support)
        super().__post_init__()
        if self.validate_args is not False:
            for step, inputs, ok in self._domain_checks():
                if not is_traced(ok) and not np.all(ok):
                    raise ValueError(
                        f"{family}: {step} takes values that are {step.domain}, "
                        f"got ones that are {inputs}"
                    )

    @property
    def event_shape(self) -> Shape:
        shape = self.bijector.forward_shape(self.batch_shape + self.base.event_shape)
        return shape[len(self.batch_shape) :]

    @property
    def support(self) -> Constraint:
        return self._supports()[-1]

    @property
    def _float_dtype(self) -> np.dtype:
        return jnp.result_type(self.base._float_dtype, *self.bijector._reals)

    def _validity(self, skip: Container[str] = ()) -> Array | None:
        if self.validate_args is False:
            return None
        checks = [ok.all(range(len(self.batch_shape), ok.ndim)) for ok in self.bijector._checks()]
        for _, inputs, fits in self._domain_checks():
            spare = min(inputs.event_dim, jnp.ndim(fits))
            checks.append(jnp.all(fits, range(-spare, 0)))
        if (ok := super()._validity(skip)) is not None:
            checks.append(ok)
        return functools.reduce(jnp.logical_and, checks) if checks else None

    def _domain_checks(self) -> list[tuple[Bijector, Constraint, Array | bool]]:
        """Each step that does not take every number, its inputs, and whether it takes those."""
        steps = self.bijector._steps
        partial = [i for i, step in enumerate(steps) if unwrap_independent(step.domain) is not real]
        supports = self._supports() if partial else []
        return [(steps[i], supports[i], within_domain(steps[i], supports[i])) for i in partial]

    def _supports(self) -> list[Constraint]:
        """That of the base, then its image after each step."""
        steps, start = self.bijector._steps, self.base.support
        return list(
            itertools.accumulate(steps, lambda s, step: image_under(step, s), initial=start)
        )

    def _pull_back(self, y: Array) -> tuple[Array, Array]:
        """``inverse_and_log_det``, where rounding cannot carry a value out of a step's inputs."""
        supports, total = self._supports(), jnp.zeros((), y.dtype)
        for index, step in reversed(list(enumerate(self.bijector._steps))):
            x, log_det = step.inverse_and_log_det(y)
            extra = supports[index].event_dim - step.event_dim
            total += log_det.sum(range(-extra, 0))
            y = _keep_inside(step, x, supports[index], y, supports[index + 1])
        return y, total

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.bijector(self.base.sample(key, self._sample_shape(shape)))

    def _sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        x, log_prob = self.base.sample_and_log_prob(key, self._sample_shape(shape))
        y, log_det = self.bijector.forward_and_log_det(x)
        return y, log_prob - self._per_event(log_det)

    def _per_event(self, log_det: Array) -> Array:
        return log_det.sum(range(self.bijector.event_dim - len(self.base.event_shape), 0))

    def _log_prob(self, x: Array) -> Array:
        x, log_det = self._pull_back(x)
        log_prob = self.base.log_prob(x)
        return jnp.where(log_prob == -jnp.inf, -jnp.inf, log_prob + log_det)

    def _by_sign(self, increasing: str, decreasing: str, x: Array) -> Array:
        """One method of the base or the other, as the tails swap under a decreasing map."""
        sign = self.bijector.sign
        up, down = getattr(self.base, increasing), getattr(self.base, decreasing)
        if isinstance(sign, int):
            return up(x) if sign > 0 else down(x)
        return jnp.where(sign > 0, up(x), down(x))

    def _cdf(self, x: Array) -> Array:
        return self._by_sign("cdf", "sf", self._pull_back(x)[0])

    def _sf(self, x: Array) -> Array:
        return self._by_sign("sf", "cdf", self._pull_back(x)[0])

    def _log_cdf(self, x: Array) -> Array:
        return self._by_sign("log_cdf", "log_sf", self._pull_back(x)[0])

    def _log_sf(self, x: Array) -> Array:
        return self._by_sign("log_sf", "log_cdf", self._pull_back(x)[0])

    def _icdf(self, p: Array) -> Array:
        return self.bijector(self._by_sign("icdf", "isf", p))

    def _isf(self, p: Array) -> Array:
        return self.bijector(self._by_sign("isf", "icdf", p))

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        if not is_whole_line(low, high):
            support, sign = self._range("expect"), self.bijector.sign
            ends = jnp.stack(jnp.broadcast_arrays(low, high, jnp.zeros(self.batch_shape))[:2])
            is_inside = (support.low < ends) & (ends < support.high)
            stand_in = jax.lax.stop_gradient(support.feasible_like(ends))
            x = self._pull_back(jnp.where(is_inside, ends, stand_in))[0]
            a, b = jnp.where(is_inside, x, sign * jnp.where(ends <= support.low, -jnp.inf, jnp.inf))
            low, high = jnp.where(sign > 0, a, b), jnp.where(sign > 0, b, a)
        return Partial(_through, self.bijector, self.base._integrator(low, high))

    def _entries(self, quantity: str) -> Self:
        """The distribution of each entry, if those of the base are mapped one by one."""
        base = self.base
        while isinstance(base, Independent):
            base = base.base
        if base.event_shape or self.bijector.event_dim:
            raise self._no_formula(f"{quantity} under a map that is neither affine nor scalar")
        return self._replace(base=base)

    def _curved_moment(self, quantity: str) -> Array:
        """Under a map that is not affine. A wide log-normal's lie beyond quadrature's reach."""
        entries = self._entries(quantity)
        base, steps = entries.base, list(self.bijector._steps)
        while steps and (image := _closed_image(base, steps[0])) is not None:
            base, steps = image, steps[1:]
        if all(step._is_affine for step in steps):
            return getattr(entries._replace(base=base, bijector=Compose(steps)), f"_{quantity}")()
        return getattr(Distribution, f"_{quantity}")(entries)

    def _origin(self, quantity: str) -> Array:
        """A point to take the Jacobian at, if it is the same everywhere."""
        if not self.bijector._is_affine:
            raise self._no_formula(f"{quantity} under a map that is not affine")
        return jnp.zeros(self.batch_shape + self.base.event_shape, self.dtype)

    def _push(self, quantity: str, v: Array) -> Array:
        """The linear part of the map, applied to ``v``."""
        origin = self._origin(quantity)
        origin, v = jnp.broadcast_arrays(origin, v.astype(origin.dtype))
        return jax.jvp(self.bijector, (origin,), (v,))[1]

    @property
    def _mixes_entries(self) -> bool:
        return any(step.event_dim and not step._rearranges for step in self.bijector._steps)

    def _mean(self) -> Array:
        if not self.bijector._is_affine:
            return self._curved_moment("mean")
        return self.bijector(self._origin("mean") + self.base.mean())

    def _mode(self) -> Array:
        return self.bijector(self._origin("mode") + self.base.mode())

    def _variance(self) -> Array:
        if not self.bijector._is_affine:
            return self._curved_moment("variance")
        if not self._mixes_entries:
            slope = self._push("variance", jnp.ones(()))
            return slope * self._push("variance", self.base.variance())
        size = math.prod(self.event_shape)
        matrix = self._covariance().reshape(*self.batch_shape, size, size)
        return jnp.linalg.diagonal(matrix).reshape(self.batch_shape + self.event_shape)

    def _stddev(self) -> Array:
        if not self.bijector._is_affine:
            return self._curved_moment("stddev")
        if self._mixes_entries:
            return super()._stddev()
        return jnp.abs(self._push("stddev", self.base.stddev()))

    def _skewness(self) -> Array | float:
        if not self.bijector._is_affine:
            return self._curved_moment("skewness")
        return self.bijector.sign * self.base.skewness()

    def _kurtosis(self) -> Array | float:
        return self.base.kurtosis() if self.bijector._is_affine else self._curved_moment("kurtosis")

    def _covariance(self) -> Array:
        if not self.event_shape:
            return self._variance()
        self._origin("covariance")
        start, inner, outer = map(len, (self.batch_shape, self.base.event_shape, self.event_shape))
        matrix = self.base.covariance()
        for rank in (inner, outer):  # Maps the columns and swaps them with the rows, twice.
            rows = jnp.moveaxis(matrix, range(start, start + rank), range(rank))
            matrix = jnp.moveaxis(self._push("covariance", rows), range(rank), range(-rank, 0))
        return jnp.moveaxis(matrix, range(start, start + outer), range(-outer, 0))

    def _entropy(self) -> Array:
        if self.bijector._is_affine:
            log_det = self.bijector.log_det_jacobian(self._origin("entropy"))
        else:
            integrate = self._entries("entropy").base._expectations("entropy")
            log_det = integrate(self.bijector.log_det_jacobian)
        return self.base.entropy() + self._per_event(log_det)


def _closed_image(d: Distribution, step: Bijector) -> Distribution | None:
    """The distribution of ``step(x)``, if it and that of ``x`` are normal or log-normal."""
    if type(d) is Normal and step._is_affine:
        loc, slope = jax.jvp(step, (d.loc,), (d.scale,))
        return Normal(loc, jnp.abs(slope), validate_args=False)
    if type(d) is Normal and type(step) is Exp:
        return LogNormal(d.loc, d.scale, validate_args=False)
    if type(d) is LogNormal and type(step) is Power:
        power = step.exponent
        return LogNormal(d.loc * power, d.scale * jnp.abs(power), validate_args=False)
    return None


def _through(bijector: Bijector, integrate: Integrator, f: Integrand) -> Array:
    return integrate(lambda x: f(bijector(x)))


def _keep_inside(
    step: Bijector, x: Array, inputs: Constraint, y: Array, outputs: Constraint
) -> Array:
    """The preimage ``x`` of ``y``, moved into ``inputs``, and off its bounds if ``y`` is."""
    inputs, outputs = unwrap_independent(inputs), unwrap_independent(outputs)
    if inputs is real or step._rearranges:
        return x
    if not isinstance(inputs, IntervalSet | JoinedSet):
        return clip_to_set(inputs, x)
    inside = to_support(x, inputs, x.dtype)
    if step.event_dim or not (isinstance(inputs, IntervalSet) and isinstance(outputs, IntervalSet)):
        return inside
    return jnp.where((y > outputs.low) & (y < outputs.high), inside, clip_to_set(inputs, x))
