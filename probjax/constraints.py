"""Sets that parameters and values live in.

>>> import jax.numpy as jnp
>>> positive.check(jnp.array([1.0, 0.0, jnp.nan])).tolist()
[True, False, False]
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import describe
from probjax._pytree import Pytree, static

__all__ = [
    "Constraint",
    "boolean",
    "corr_cholesky",
    "extended_real",
    "greater_than",
    "greater_than_eq",
    "independent",
    "integer_interval",
    "interval",
    "log_weights",
    "lower_cholesky",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "one_hot",
    "ordered",
    "positive",
    "positive_definite",
    "real",
    "real_vector",
    "simplex",
    "sphere",
    "unit_interval",
    "weights",
]


class Constraint(Pytree):
    """A set of arrays. ``str`` of it completes the sentence "the value must be ..."."""

    @property
    def event_dim(self) -> int:
        """How many trailing axes make up one member."""
        return 0

    @property
    def is_discrete(self) -> bool:
        """Whether the members are isolated points."""
        return False

    def check(self, x: ArrayLike) -> Array:
        """Whether ``x`` is a member, as a boolean array without the event axes. NaN never is."""
        raise NotImplementedError(f"{type(self).__name__} does not define check")

    def feasible_like(self, x: Array) -> Array:
        """A member, away from the boundary where possible, that can stand in for ``x``."""
        raise NotImplementedError(f"{type(self).__name__} does not define feasible_like")


class _Interval(Constraint):
    """Real numbers or integers between two bounds."""

    low: Any
    high: Any
    open_low: bool = static(default=False)
    open_high: bool = static(default=False)
    integer: bool = static(default=False)
    text: str | None = static(default=None)

    @property
    def is_discrete(self) -> bool:
        return self.integer

    def check(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        above = x > self.low if self.open_low else x >= self.low
        below = x < self.high if self.open_high else x <= self.high
        if self.integer:
            return above & below & jnp.isfinite(x) & (x == jnp.floor(x))
        return above & below

    def feasible_like(self, x: Array) -> Array:
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0)
        one_sided = jnp.where(has_low, low + jnp.abs(low) + 1, high - jnp.abs(high) - 1)
        point = jnp.where(has_low & has_high, low / 2 + high / 2, one_sided)
        return jnp.zeros_like(x) + (jnp.floor(point) if self.integer else point).astype(x.dtype)

    def __repr__(self) -> str:
        left, right = "[("[self.open_low], "])"[self.open_high]
        bounds = f"in {left}{describe(self.low)}, {describe(self.high)}{right}"
        return self.text or (f"an integer {bounds}" if self.integer else bounds)


class _Independent(Constraint):
    """Arrays whose entries along ``ndims`` more axes are all members of ``base``."""

    base: Constraint
    ndims: int = static()

    @property
    def event_dim(self) -> int:
        return self.base.event_dim + self.ndims

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    def check(self, x: ArrayLike) -> Array:
        return self.base.check(x).all(range(-self.ndims, 0))

    def feasible_like(self, x: Array) -> Array:
        return self.base.feasible_like(x)

    def __repr__(self) -> str:
        return f"{self.base} in every entry"


class _Weights(Constraint):
    """Vectors that can be normalised to probabilities."""

    @property
    def event_dim(self) -> int:
        return 1

    def check(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        return nonnegative.check(x).all(-1) & (x > 0).any(-1)

    def feasible_like(self, x: Array) -> Array:
        return jnp.full_like(x, 1 / x.shape[-1])

    def __repr__(self) -> str:
        return "non-negative and finite, with a positive sum"


class _LogWeights(_Weights):
    def check(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        return (x < math.inf).all(-1) & (x > -math.inf).any(-1)

    def __repr__(self) -> str:
        return "finite or -inf, with at least one entry finite"


class _Simplex(_Weights):
    def check(self, x: ArrayLike) -> Array:
        x, slack = _with_slack(x)
        return (x >= 0).all(-1) & (jnp.abs(x.sum(-1) - 1) <= slack)

    def __repr__(self) -> str:
        return "non-negative and sum to 1"


def _with_slack(x: ArrayLike) -> tuple[Array, float]:
    """``x`` in float32 or wider, and how far rounding may move a sum of 1 over its last axis."""
    x = jax.lax.stop_gradient(jnp.asarray(x))
    dtype = jnp.result_type(x, float)
    # Rounding of the entries, then of their sum; float32's even for float64, which is often
    # promoted from it.
    slack = 2 * float(jnp.finfo(dtype).eps) + 1e-6 * math.sqrt(x.shape[-1])
    return x.astype(jnp.promote_types(dtype, jnp.float32)), slack


class _Sphere(Constraint):
    @property
    def event_dim(self) -> int:
        return 1

    def check(self, x: ArrayLike) -> Array:
        x, slack = _with_slack(x)
        return jnp.abs((x**2).sum(-1) - 1) <= 2 * slack

    def feasible_like(self, x: Array) -> Array:
        return jnp.full_like(x, x.shape[-1] ** -0.5)

    def __repr__(self) -> str:
        return "a vector of length 1"


class _Counts(Constraint):
    """Vectors of counts with a given sum."""

    total: Any

    @property
    def event_dim(self) -> int:
        return 1

    @property
    def is_discrete(self) -> bool:
        return True

    def check(self, x: ArrayLike) -> Array:
        x, _ = _with_slack(x)
        spacing = self.total * jnp.finfo(x.dtype).eps
        slack = jnp.where(spacing < 2, 0, 4 * spacing)  # From there on, floats skip integers.
        return nonnegative_integer.check(x).all(-1) & (jnp.abs(x.sum(-1) - self.total) <= slack)

    def feasible_like(self, x: Array) -> Array:
        first = jnp.where(jnp.arange(x.shape[-1]) == 0, jnp.asarray(self.total)[..., None], 0)
        return jnp.zeros_like(x) + first.astype(x.dtype)

    def __repr__(self) -> str:
        return f"non-negative integers that sum to {describe(self.total)}"


class _Square(Constraint):
    """A set of square matrices that has the identity in it."""

    @property
    def event_dim(self) -> int:
        return 2

    def check(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        if x.shape[-1] != x.shape[-2]:
            return jnp.zeros(x.shape[:-2], bool)
        return jnp.isfinite(x).all((-2, -1)) & self._check_square(x)

    def _check_square(self, x: Array) -> Array:
        raise NotImplementedError

    def feasible_like(self, x: Array) -> Array:
        return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


class _LowerCholesky(_Square):
    def _check_square(self, x: Array) -> Array:
        return (jnp.triu(x, 1) == 0).all((-2, -1)) & (jnp.linalg.diagonal(x) > 0).all(-1)

    def __repr__(self) -> str:
        return "square, finite and lower triangular, with a positive diagonal"


class _CorrCholesky(_LowerCholesky):
    def _check_square(self, x: Array) -> Array:
        return super()._check_square(x) & sphere.check(x).all(-1)

    def __repr__(self) -> str:
        return f"{super().__repr__()} and rows of length 1"


class _PositiveDefinite(_Square):
    def _check_square(self, x: Array) -> Array:
        x, slack = _with_slack(x)
        size = jnp.sqrt(jnp.linalg.diagonal(x))
        # A computed inverse is symmetric only to its condition number times the rounding.
        symmetric = jnp.abs(x - x.mT) <= (slack + 1e-4) * size[..., None] * size[..., None, :]
        return symmetric.all((-2, -1)) & (jnp.linalg.diagonal(jnp.linalg.cholesky(x)) > 0).all(-1)

    def __repr__(self) -> str:
        return "symmetric and positive definite"


class _Ordered(Constraint):
    @property
    def event_dim(self) -> int:
        return 1

    def check(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        return real.check(x).all(-1) & (jnp.diff(x) > 0).all(-1)

    def feasible_like(self, x: Array) -> Array:
        return jnp.zeros_like(x) + jnp.arange(x.shape[-1], dtype=x.dtype)

    def __repr__(self) -> str:
        return "finite and strictly increasing"


def interval(low: ArrayLike, high: ArrayLike) -> Constraint:
    """``low <= x <= high``."""
    return _Interval(low, high)


def integer_interval(low: ArrayLike, high: ArrayLike) -> Constraint:
    """Integers with ``low <= x <= high``."""
    return _Interval(low, high, integer=True)


def greater_than(low: ArrayLike) -> Constraint:
    """Finite ``x > low``."""
    return _Interval(low, math.inf, open_low=True, open_high=True)


def greater_than_eq(low: ArrayLike) -> Constraint:
    """Finite ``x >= low``."""
    return _Interval(low, math.inf, open_high=True)


def multinomial(total_count: ArrayLike) -> Constraint:
    """Vectors of non-negative integers that sum to ``total_count``."""
    return _Counts(total_count)


def independent(base: Constraint, ndims: int) -> Constraint:
    """``base`` with ``ndims`` more axes counted as part of one member."""
    return _Independent(base, ndims) if ndims else base


real: Constraint = _Interval(-math.inf, math.inf, open_low=True, open_high=True, text="finite")
extended_real: Constraint = _Interval(-math.inf, math.inf, text="a number or an infinity")
positive: Constraint = greater_than(0.0)._replace(text="positive and finite")
nonnegative: Constraint = greater_than_eq(0.0)._replace(text="non-negative and finite")
unit_interval: Constraint = interval(0, 1)
boolean: Constraint = integer_interval(0, 1)._replace(text="0 or 1")
nonnegative_integer: Constraint = integer_interval(0, math.inf)._replace(
    text="a non-negative integer"
)
ordered: Constraint = _Ordered()
simplex: Constraint = _Simplex()
weights: Constraint = _Weights()
log_weights: Constraint = _LogWeights()
real_vector: Constraint = independent(real, 1)
one_hot: Constraint = multinomial(1)
sphere: Constraint = _Sphere()
lower_cholesky: Constraint = _LowerCholesky()
corr_cholesky: Constraint = _CorrCholesky()
positive_definite: Constraint = _PositiveDefinite()
