"""The base class: owns the public methods, so that a family holds only its mathematics."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, ClassVar, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from probjax import samplers
from probjax._checks import (
    Shape,
    Values,
    as_array,
    as_key,
    as_shape,
    drop_last_axes,
    is_traced,
    wide_dtype,
)
from probjax._pairing import pair_leaves, paired_shape
from probjax._pytree import static
from probjax._sharing import jit_shared, unrepeat
from probjax.constraints import Constraint, IntervalSet, unit_interval
from probjax.distributions._base import quadrature
from probjax.distributions._base.atoms import IntervalWithAtoms, just_below
from probjax.distributions._base.batched import Batched
from probjax.distributions._base.bisection import first_nonnegative
from probjax.distributions._base.members import per_member
from probjax.distributions._base.quadrature import Bound, Integrand, Integrator
from probjax.distributions._base.rounding import to_support, widen_within
from probjax.distributions._base.validation import nan_unless_valid, require

_Method = TypeVar("_Method", bound=Callable[..., Any])

# What each cumulative method gives below and above the support.
_LIMITS = {"cdf": (0, 1), "sf": (1, 0), "log_cdf": (-np.inf, 0), "log_sf": (0, -np.inf)}


def _compiled(*static_argnames: str) -> Callable[[_Method], _Method]:
    """Makes an eager call one dispatch instead of dozens, and leaves no trace in a jaxpr."""

    def decorate(method: _Method) -> _Method:
        jitted = jax.jit(method, static_argnames=static_argnames, inline=True)

        @functools.wraps(method)
        def call(self: "Distribution", *args: Any) -> Any:
            return jitted(unrepeat(self), *args)

        return cast(_Method, call)

    return decorate


class Distribution(Batched):
    """A batch of probability distributions, as a frozen pytree of its parameters.

    A family declares its parameters with ``param``, sets ``support``, and defines the hooks it has
    formulas for: ``_sample``, ``_log_prob``, ``_log_cdf``, ``_log_sf``, ``_icdf``, ``_isf``,
    ``_mean``, ``_variance``, ``_skewness``, ``_kurtosis``, ``_mode``, ``_entropy`` and
    ``_covariance``. Hooks see float32 or wider, and only values inside the support.
    """

    # Set on predictions, whose values are one target for each row: there, a stray trailing axis of
    # size 1 is matched up instead of pairing every target with every row. What is made from a
    # prediction is one too.
    _paired: bool = static(default=False, init=False)
    _may_overflow: ClassVar[bool] = True  # If not, a draw need not be waited for and checked.
    # Parameters and parts for which `_log_prob` is itself NaN, gradient too, if they are invalid.
    _checked_by_log_prob: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Our families' shortcuts rest on their own formulas and supports, which a user may change.
        if cls.__module__.partition(".")[0] != "probjax":
            cls._score_arrays = Distribution._score_arrays  # type: ignore[method-assign]
            cls._checked_by_log_prob = ()

    def __post_init__(self) -> None:
        self._set(_paired=self._paired or any(map(is_prediction, self._parts.values())))
        super().__post_init__()

    @property
    def support(self) -> Constraint:
        """The set that values lie in."""
        raise self._no_formula("support")

    @property
    def event_shape(self) -> Shape:
        """The shape of one value."""
        return ()

    @property
    def dtype(self) -> np.dtype:
        """The type of samples."""
        return np.dtype(np.int32) if self.support.is_discrete else self._float_dtype

    @property
    def has_grad(self) -> bool:
        """Whether gradients flow through samples, by the reparameterization trick."""
        return not self.support.is_discrete

    @property
    def has_enumerate_support(self) -> bool:
        """Whether ``enumerate_support`` can list every value."""
        return type(self)._enumerate_support is not Distribution._enumerate_support

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Independent draws, shaped ``shape + batch_shape + event_shape``."""
        return self._check_counts(self._draw(*self._draw_arguments(key, shape, "sample")), "a draw")

    def sample_and_log_prob(
        self, key: Array, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """The draws of ``sample`` and their ``log_prob``, sharing work where a family can."""
        x, log_prob = self._draw_and_score(*self._draw_arguments(key, shape, "sample_and_log_prob"))
        return self._check_counts(x, "a draw"), log_prob

    def log_prob(self, x: Values) -> Array:
        """The log of the density or mass at ``x``; ``-inf`` outside the support."""
        return self._score(self._value(x, self.support, masked=True))

    def prob(self, x: Values) -> Array:
        """The density or mass at ``x``."""
        x = self._value(x, self.support, masked=True)
        wide, ok = unrepeat(self)._prepare()
        return nan_unless_valid(jnp.exp(wide._score(x)), ok).astype(self._result_dtype(x))

    def cdf(self, x: Values) -> Array:
        """The cumulative distribution function (CDF), ``P(X <= x)``."""
        return self._cumulative(self._value(x, self.support), "cdf")

    def log_cdf(self, x: Values) -> Array:
        """``log P(X <= x)``, accurate where ``cdf`` underflows."""
        return self._cumulative(self._value(x, self.support), "log_cdf")

    def sf(self, x: Values) -> Array:
        """The survival function ``P(X > x)``, accurate where ``1 - cdf`` rounds to 0."""
        return self._cumulative(self._value(x, self.support), "sf")

    def log_sf(self, x: Values) -> Array:
        """``log P(X > x)``, accurate where ``sf`` underflows."""
        return self._cumulative(self._value(x, self.support), "log_sf")

    def icdf(self, p: Values) -> Array:
        """Quantile: the least float ``x`` with ``cdf(x) >= p``; the support's ends at 0 and 1."""
        return self._quantile(self._probability(p, "icdf"), "icdf")

    def isf(self, p: Values) -> Array:
        """The smallest ``x`` with ``sf(x) <= p``, as a float; the support's ends at 1 and 0."""
        return self._quantile(self._probability(p, "isf"), "isf")

    def mean(self) -> Array:
        """The mean, shaped ``batch_shape + event_shape``."""
        return self._statistic("mean", self.event_shape)

    def variance(self) -> Array:
        """The variance of each entry, shaped ``batch_shape + event_shape``."""
        return self._statistic("variance", self.event_shape)

    def stddev(self) -> Array:
        """The standard deviation of each entry, shaped ``batch_shape + event_shape``."""
        return self._statistic("stddev", self.event_shape)

    def covariance(self) -> Array:
        """The covariance, shaped ``batch_shape + event_shape + event_shape``."""
        return self._statistic("covariance", self.event_shape * 2)

    def skewness(self) -> Array:
        """The third standardized moment of a univariate distribution, shaped ``batch_shape``."""
        self._range("skewness")
        return self._statistic("skewness", ())

    def kurtosis(self) -> Array:
        """The excess kurtosis of a univariate distribution: 0 for a normal, as in SciPy."""
        self._range("kurtosis")
        return self._statistic("kurtosis", ())

    def median(self) -> Array:
        """The median of a univariate distribution, ``icdf(0.5)``, shaped ``batch_shape``."""
        self._range("median")
        return self._quantile(jnp.asarray(0.5), "icdf")

    def interval(self, level: Values = 0.9) -> tuple[Array, Array]:
        """Equal-tailed (central) interval of a univariate distribution.

        Args:
            level: The probability inside, from 0 to 1. An interval of counts may hold more.

        Returns:
            The quantiles with ``(1 - level) / 2`` below and above.
        """
        self._range("interval")
        given = self._value(level, unit_interval, "level")
        if self.validate_args is not False:
            require(unit_interval, given, f"{type(self).__name__}: level")
        # A Python float knows its distance from 1 better than float32 does.
        tail = jnp.asarray(1 - (level if isinstance(level, float) else given)) / 2
        tail = jnp.where(given < 0, jnp.nan, tail)
        return self._quantile(tail, "icdf"), self._quantile(tail, "isf")

    def expect(self, f: Integrand, low: Values | None = None, high: Values | None = None) -> Array:
        """Expectation ``E[f(X)]`` under a univariate distribution, by quadrature or summation.

        It is differentiable, also in what ``f`` closes over. Under a density ``f`` must be smooth:
        put a jump or a kink at a bound.

        Args:
            f: Takes floats shaped ``batch_shape``. The shape of its result must end in that.
            low, high: If given, values outside ``[low, high]`` add nothing.

        Returns:
            The mean of ``f``: an infinity if it diverges, and NaN if it does so in both directions.
        """
        self._range("expect")
        if not callable(f):
            raise TypeError(f"{type(self).__name__}.expect: f must be a function, got {f!r}")
        shape, dtype = self.batch_shape, wide_dtype(self._float_dtype)

        def integrand(x: Array) -> Array:
            value = as_array(f(x), f"{type(self).__name__}.expect: the result of f")
            if value.ndim and value.shape[max(value.ndim - len(shape), 0) :] != shape:
                raise ValueError(
                    f"{type(self).__name__}.expect: the result of f must end in batch shape "
                    f"{shape}, got {value.shape}"
                )
            return jnp.broadcast_to(value, value.shape or shape).astype(dtype)

        integrate, ok = self._checked_integrator(self._bound(low, "low"), self._bound(high, "high"))
        return nan_unless_valid(integrate(integrand), ok).astype(self._float_dtype)

    def mode(self) -> Array:
        """A most likely value, of the type of samples."""
        return self._check_counts(self._statistic("mode", self.event_shape), "the mode")

    def entropy(self) -> Array:
        """The entropy in nats, shaped ``batch_shape``."""
        return self._statistic("entropy", ())

    def perplexity(self) -> Array:
        """``exp(entropy())``."""
        return self._statistic("perplexity", ())

    def enumerate_support(self) -> Array:
        """All ``n`` values, shaped ``(n,) + batch_shape + event_shape``."""
        values = self._enumerate_support().astype(self.dtype)
        values = jnp.expand_dims(values, range(1, 1 + len(self.batch_shape)))
        return jnp.broadcast_to(values, values.shape[:1] + self.batch_shape + self.event_shape)

    # Hooks. Those with a body derive from the others, and a family may do better.

    def _sample(self, key: Array, shape: Shape) -> Array:
        """``shape`` is that of the result, with batch and event axes. By default, by inversion."""
        if self.event_shape:
            raise self._no_formula("sample")
        return self._icdf(samplers.open_uniform(key, shape, self._float_dtype))

    def _sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        x = to_support(self._sample(key, shape), self.support, self.dtype)
        return x, self.log_prob(x)

    def _log_prob(self, x: Array) -> Array:
        raise self._no_formula("log_prob")

    def _log_cdf(self, x: Array) -> Array:
        raise self._no_formula("cdf")

    def _log_sf(self, x: Array) -> Array:
        raise self._no_formula("sf")

    def _cdf(self, x: Array) -> Array:
        return jnp.exp(self._log_cdf(x))

    def _sf(self, x: Array) -> Array:
        return jnp.exp(self._log_sf(x))

    def _log_tails_around(self, a: Array, b: Array) -> tuple[Array, Array]:
        """The logs of two small tails, one with the interval ``(a, b]`` and one without it."""
        ends = jnp.stack(jnp.broadcast_arrays(a, b))
        (below_a, below_b), (above_a, above_b) = self.log_cdf(ends), self.log_sf(ends)
        lower = below_b < above_a
        return jnp.where(lower, below_b, above_a), jnp.where(lower, below_a, above_b)

    def _icdf(self, p: Array) -> Array:
        return self._invert_tail(p, upper=False)

    def _isf(self, p: Array) -> Array:
        return self._invert_tail(p, upper=True)

    def _invert_tail(self, p: Array, *, upper: bool) -> Array:
        """``isf(p)`` if ``upper``, else ``icdf(p)``: by bisection, with implicit derivatives."""
        p = jnp.broadcast_to(p, jnp.broadcast_shapes(p.shape, self.batch_shape))
        if self.support.is_discrete:
            # Leans by an ulp towards the lower value, so that icdf(cdf(k)) is k despite rounding.
            p = p * (1 + (1 if upper else -1) * jnp.finfo(p.dtype).eps)
        below, above = (1 - p, p) if upper else (p, 1 - p)

        def excess(x: Array) -> Array:
            # The smaller of the two probabilities is the one that is known exactly.
            return jnp.where(below <= above, self.cdf(x) - below, above - self.sf(x))

        if self.support.is_discrete:
            return jax.lax.stop_gradient(first_nonnegative(excess, p))
        return jax.lax.custom_root(
            excess, p, first_nonnegative, lambda slope, y: y / slope(jnp.ones_like(y))
        )

    def _at_shares(self, below: Array, above: Array) -> Array:
        """The quantile between two shares that sum to 1, from the smaller, which is exact."""
        p = jnp.minimum(below, above)
        return jnp.where(below < above, self.icdf(p), self.isf(p))

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        """What maps a function ``f`` to ``E[f(X); low < X <= high]``."""
        return quadrature.over_interval(self, low, high)

    def _expectations(self, quantity: str) -> Integrator:
        """``_integrator`` over all values, for a ``quantity`` that has no closed form."""
        try:
            self._range(quantity)
            return self._integrator(-math.inf, math.inf)
        except NotImplementedError as error:
            raise self._no_formula(quantity) from error

    def _mean(self) -> Array:
        return self._expectations("mean")(lambda x: x)

    def _variance(self) -> Array:
        return quadrature.variance(self._expectations("variance"))

    def _skewness(self) -> Array | float:
        return quadrature.standardized_moment(self._expectations("skewness"), 3)

    def _kurtosis(self) -> Array | float:
        """Less 3."""
        return quadrature.standardized_moment(self._expectations("kurtosis"), 4) - 3

    def _stddev(self) -> Array:
        return jnp.sqrt(self._variance())

    def _covariance(self) -> Array:
        if self.event_shape:
            raise self._no_formula("covariance")
        return self._variance()

    def _mode(self) -> Array:
        raise self._no_formula("mode")

    def _entropy(self) -> Array:
        return -self._expectations("entropy")(self.log_prob)

    def _perplexity(self) -> Array:
        return jnp.exp(self._entropy())

    def _enumerate_support(self) -> Array:
        """Shaped ``(n,) + event_shape``."""
        raise self._no_formula("enumerate_support")

    # What stands between the public methods and the hooks.

    def _prepare(self, *dtypes: DTypeLike) -> tuple[Self, Array | None]:
        d, ok = super()._prepare(*dtypes)
        return d._replace(_paired=False), ok  # Formulas broadcast on purpose.

    def _prepare_shared(self, dtype: DTypeLike, skip: Container[str] = ()) -> Self:
        return super()._prepare_shared(dtype, skip)._replace(_paired=False)

    def _no_formula(self, quantity: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no formula for {quantity}")

    def _result_dtype(self, x: Array) -> np.dtype:
        return jnp.result_type(self._float_dtype, x)

    def _sample_shape(self, shape: Shape) -> Shape:
        """The shape that the caller asked for, from that of the result."""
        return shape[: len(shape) - len(self.batch_shape) - len(self.event_shape)]

    def _draw_arguments(self, key: Array, shape: Any, method: str) -> tuple[Array, Shape]:
        caller = f"{type(self).__name__}.{method}"
        key, shape = as_key(key, caller), as_shape(shape)
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise ValueError(f"{caller}: shape must have no negative size, got {shape}")
        return key, shape + self.batch_shape + self.event_shape

    def _check_counts(self, x: Array, subject: str) -> Array:
        """Raises for the lowest int32, which stands for NaN but would pass for a number."""
        if (
            not self._may_overflow
            or x.dtype != np.int32
            or self.validate_args is False
            or is_traced(x)
        ):
            return x
        with jax.ensure_compile_time_eval():
            overflows = _has_invalid_count(x) and ((ok := self._validity()) is None or ok.all())
        if overflows:
            raise OverflowError(
                f"{type(self).__name__}: {subject} must fit in int32, but {self} has counts of "
                "about 2e9 or more. Count in larger units, or use a continuous family"
            )
        return x

    def _probability(self, p: Values, method: str) -> Array:
        self._range(method)  # A multivariate distribution says so, rather than fault p's shape.
        return self._value(p, unit_interval, "p")

    def _value(
        self, value: Values, constraint: Constraint, name: str = "value", *, masked: bool = False
    ) -> Array:
        """``value`` as an array that broadcasts against the batch and ends in ``event_shape``."""
        subject = f"{type(self).__name__}: {name}"
        x, event_shape = as_array(value, subject), self.event_shape
        shape = self.batch_shape + event_shape
        if self._paired:
            x = x.reshape(paired_shape(x.shape, shape))
        if event_shape and x.ndim == 0:
            x = jnp.broadcast_to(x, event_shape)
        if event_shape and x.shape[-len(event_shape) :] != event_shape:
            raise ValueError(f"{subject} must end in event shape {event_shape}, got {x.shape}")
        try:
            jnp.broadcast_shapes(x.shape, shape)
        except ValueError:
            raise ValueError(
                f"{subject} must broadcast with shape {shape}, got {x.shape}"
            ) from None
        x = self._fill_ignored(x) if masked else x
        if self._strict:
            require(constraint, x, subject, report=True)
        return x

    def _bound(self, value: Values | None, name: str) -> Array | None:
        if value is None:
            return None
        bound = self._replace(validate_args=False)._value(value, unit_interval, name)
        if jnp.broadcast_shapes(bound.shape, self.batch_shape) != self.batch_shape:
            raise ValueError(
                f"{type(self).__name__}: {name} must broadcast to batch shape {self.batch_shape}, "
                f"got {bound.shape}. Call broadcast_to first"
            )
        return bound

    def _fill_ignored(self, x: Array) -> Array:
        """``x`` with a member of the support in place of the entries that a mask leaves out."""
        return x

    @_compiled("shape")
    def _draw(self, key: Array, shape: Shape) -> Array:
        d, ok = self._prepare()
        return nan_unless_valid(
            to_support(d._sample(key, shape), d.support, self.dtype), ok, len(self.event_shape)
        )

    @_compiled("shape")
    def _draw_and_score(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        d, ok = self._prepare()
        x, log_prob = d._sample_and_log_prob(key, shape)
        x = nan_unless_valid(to_support(x, d.support, self.dtype), ok, len(self.event_shape))
        return x, nan_unless_valid(log_prob, ok).astype(self._float_dtype)

    @jit_shared
    def _score(self, x: Array) -> Array:
        dtype = self._result_dtype(x)
        log_prob = per_member(Distribution._score_scalar, wide_dtype(dtype), self, x)
        if log_prob is None:
            log_prob = self._score_arrays(x, wide_dtype(dtype))
        shape = drop_last_axes(x.shape, len(self.event_shape))
        shape = jnp.broadcast_shapes(shape, self.batch_shape)
        return jnp.broadcast_to(log_prob, shape).astype(dtype)

    def _score_scalar(self, x: Array) -> Array:
        """The ``log_prob`` of one member at one number, which only forward mode differentiates."""
        d = self._unchecked()._prepare_shared(self._result_dtype(x))
        inside, ok = d.support.check(x), self._validity()
        x = x.astype(d._float_dtype)
        log_prob = d._log_prob(jnp.where(inside, x, d.support.feasible_like(x)))
        factor = jnp.where(x == x, nan_unless_valid(jnp.ones_like(x), ok), jnp.nan)
        return jnp.where(inside, log_prob, -jnp.inf) * factor

    def _score_arrays(self, x: Array, dtype: np.dtype) -> Array:
        """``log_prob`` in the general case, computed in ``dtype``."""
        skip, axes = self._checked_by_log_prob, range(-len(self.event_shape), 0)
        d, ok = self._prepare_shared(dtype, skip), self._validity(skip)
        x = widen_within(x, d.support, dtype)
        is_number = ~jnp.isnan(jnp.abs(x).sum(axes))  # Quicker than a reduction of booleans.
        outside = is_number & ~d.support.check(x)
        # The formula never sees an outside value, which could make the gradient NaN.
        stand_in = jax.lax.stop_gradient(d.support.feasible_like(x))
        log_prob = d._log_prob(jnp.where(jnp.expand_dims(outside, axes), stand_in, x))
        is_valid = is_number if ok is None else is_number & ok
        is_valid &= ~(outside & jnp.isnan(log_prob)) if skip else True
        return nan_unless_valid(jnp.where(outside & is_valid, -jnp.inf, log_prob), is_valid)

    def _range(self, method: str) -> IntervalSet:
        if self.event_shape or not isinstance(support := self.support, IntervalSet):
            raise NotImplementedError(
                f"{type(self).__name__}: {method} needs a univariate distribution on an interval, "
                f"got event shape {self.event_shape}"
            )
        return support

    @_compiled("method")
    def _cumulative(self, x: Array, method: str) -> Array:
        dtype = self._result_dtype(x)
        d, ok = self._prepare(dtype)
        support, x = d._range(method), x.astype(d._float_dtype)
        if support.is_discrete:
            x = jnp.floor(x)
        has_atoms = support.is_discrete or isinstance(support, IntervalWithAtoms)
        below, above = x < support.low if has_atoms else x <= support.low, x >= support.high
        inside = jnp.where(below | above, jax.lax.stop_gradient(support.feasible_like(x)), x)
        at_low, at_high = _LIMITS[method]
        value = getattr(d, f"_{method}")(inside)
        if support.is_discrete:  # Formulas overflow near the largest float, which stands for inf.
            overflows = (jnp.abs(x) > jnp.finfo(x.dtype).max / 8) & ~(value < jnp.inf)
            below, above = below | (overflows & (x < 0)), above | (overflows & (x > 0))
        value = jnp.where(below, at_low, jnp.where(above, at_high, value))
        return nan_unless_valid(nan_unless_valid(value, ~jnp.isnan(x)), ok).astype(dtype)

    @_compiled("method")
    def _quantile(self, p: Array, method: str) -> Array:
        dtype = self._result_dtype(p)
        d, ok = self._prepare(dtype)
        support, p = d._range(method), p.astype(d._float_dtype)
        ends = (support.low, support.high)
        at_zero, at_one = ends if method == "icdf" else ends[::-1]
        x = getattr(d, f"_{method}")(jnp.where((p <= 0) | (p >= 1), 0.5, p))
        x = jnp.where(p == 0, at_zero, jnp.where(p == 1, at_one, x))
        x = nan_unless_valid(nan_unless_valid(x, unit_interval.check(p)), ok)
        return x if support.is_discrete else x.astype(dtype)  # bfloat16 cannot count past 256.

    @_compiled()
    def _checked_integrator(
        self, low: Array | None, high: Array | None
    ) -> tuple[Integrator, Array | None]:
        """``_integrator`` over ``[low, high]``, and the members for which it is valid."""
        d, ok = self._prepare()
        if low is None and high is None:
            return d._integrator(-math.inf, math.inf), ok
        low, high = (
            jnp.broadcast_to(end if bound is None else bound, d.batch_shape).astype(d._float_dtype)
            for bound, end in ((low, -math.inf), (high, math.inf))
        )
        are_numbers = ~jnp.isnan(low) & ~jnp.isnan(high)
        return d._integrator(just_below(low, d.support), high), are_numbers & (ok is None or ok)

    @_compiled("name", "own_shape")
    def _statistic(self, name: str, own_shape: Shape) -> Array:
        d, ok = self._prepare()
        value = jnp.broadcast_to(getattr(d, f"_{name}")(), self.batch_shape + own_shape)
        dtype = self.dtype if name == "mode" else self._float_dtype
        if jnp.issubdtype(dtype, jnp.integer):  # A count may be too large for its type.
            value = to_support(value, d.support, dtype)
        return nan_unless_valid(value.astype(dtype), ok, len(own_shape))


@jax.jit
def _has_invalid_count(x: Array) -> Array:
    return (x == samplers.INVALID_COUNT).any()


def is_prediction(value: Any) -> bool:
    return isinstance(value, Distribution) and value._paired


def pair_batches(*parts: Distribution) -> list[Distribution]:
    """``parts`` with their batch axes paired with those of the first prediction among them."""
    shape = next((d.batch_shape for d in parts if d._paired), None)
    return [d if shape is None else pair_leaves(d, d.batch_shape, shape) for d in parts]


def check_distribution_type(value: Any, subject: str) -> None:
    if not isinstance(value, Distribution):
        raise TypeError(f"{subject} must be a probjax distribution, got {type(value).__name__}")
