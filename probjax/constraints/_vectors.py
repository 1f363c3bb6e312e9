"""Sets of vectors."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import check_count, describe, wide_dtype
from probjax._pytree import static
from probjax.constraints._combinators import independent
from probjax.constraints._constraint import Constraint
from probjax.constraints._scalars import nonnegative_integer, real
from probjax.special import all_last, row_max, row_sum


class _Vectors(Constraint):
    event_dim = 1

    def check(self, x: ArrayLike) -> Array:
        return self._check(self._with_event_axes(x))

    def _check(self, x: Array) -> Array:
        raise NotImplementedError


class _Weights(_Vectors):
    """Vectors that can be normalised to probabilities."""

    def _check(self, x: Array) -> Array:
        x, _ = with_slack(x)
        return row_sum(jnp.where((x >= 0) & (x < math.inf), x, jnp.nan)) > 0

    def feasible_like(self, x: Array) -> Array:
        return jnp.full_like(x, 1 / x.shape[-1])

    def __repr__(self) -> str:
        return "non-negative and finite, with a positive sum"


class _LogWeights(_Weights):
    def _check(self, x: Array) -> Array:
        x, _ = with_slack(x)
        return jnp.isfinite(row_max(x)) & ~jnp.isnan(row_sum(jnp.abs(x)))

    def __repr__(self) -> str:
        return "finite or -inf, with at least one entry finite"


class _Simplex(_Weights):
    _is_lower_dimensional = True

    def _coordinates(self, x: Array) -> Array:
        return x[:-1]

    def _check(self, x: Array) -> Array:
        x, slack = with_slack(x)
        return jnp.abs(row_sum(jnp.where(x < 0, jnp.inf, x)) - 1) <= slack

    def __repr__(self) -> str:
        return "non-negative and sum to 1"


def with_slack(x: ArrayLike) -> tuple[Array, float]:
    """``x`` in float32 or wider, and how far rounding may move a sum of 1 over its last axis."""
    x = jax.lax.stop_gradient(jnp.asarray(x))
    dtype = jnp.result_type(x, float)
    # Rounding of the entries, then of their sum; float32's even for float64, which is often
    # promoted from it.
    slack = 2 * float(jnp.finfo(dtype).eps) + 1e-6 * math.sqrt(x.shape[-1])
    return x.astype(wide_dtype(dtype)), slack


class _Sphere(_Vectors):
    _is_lower_dimensional = True

    def _check(self, x: Array) -> Array:
        x, slack = with_slack(x)
        return jnp.abs(row_sum(x**2) - 1) <= 2 * slack

    def feasible_like(self, x: Array) -> Array:
        return jnp.full_like(x, x.shape[-1] ** -0.5)

    def __repr__(self) -> str:
        return "a vector of length 1"


class _Counts(_Vectors):
    """Vectors of counts with a given sum."""

    total: Any
    is_discrete = True

    def _check(self, x: Array) -> Array:
        x, _ = with_slack(x)
        spacing = self.total * jnp.finfo(x.dtype).eps
        slack = jnp.where(spacing < 2, 0, 4 * spacing)  # From there on, floats skip integers.
        total = row_sum(jnp.where(nonnegative_integer.check(x), x, jnp.nan))
        return jnp.abs(total - self.total) <= slack

    def feasible_like(self, x: Array) -> Array:
        first = jnp.where(jnp.arange(x.shape[-1]) == 0, jnp.asarray(self.total)[..., None], 0)
        return jnp.zeros_like(x) + first.astype(x.dtype)

    def __repr__(self) -> str:
        return f"non-negative integers that sum to {describe(self.total)}"


class _Ordered(_Vectors):
    def _check(self, x: Array) -> Array:
        return all_last(real.check(x)) & all_last(x[..., 1:] > x[..., :-1])

    def feasible_like(self, x: Array) -> Array:
        return jnp.zeros_like(x) + jnp.arange(x.shape[-1], dtype=x.dtype)

    def __repr__(self) -> str:
        return "finite and strictly increasing"


class _Permutation(_Ordered):
    is_discrete = True

    def _check(self, x: Array) -> Array:
        n = x.shape[-1]
        if not isinstance(n, int) or not 0 < n < 24:
            return all_last(jnp.sort(x) == jnp.arange(n))
        # Quicker than sorting: n powers of 2 sum to n ones in binary only if they all differ.
        index = jnp.clip(x.astype(jnp.int32), 0, n)
        return row_sum(jnp.where(index == x, 1 << index, 0).astype(jnp.float32)) == 2**n - 1

    def __repr__(self) -> str:
        return "the integers from 0 to n - 1 in some order"


class ZeroSumSet(Constraint):
    """Arrays that sum to 0 along each of their last ``ndims`` axes."""

    ndims: int = static()
    _is_lower_dimensional = True

    @property
    def event_dim(self) -> int:
        return self.ndims

    def check(self, x: ArrayLike) -> Array:
        x = self._with_event_axes(x)
        axes = range(-self.ndims, 0)
        inside = all_last(real.check(x), self.ndims)
        for axis in axes:
            rows, slack = with_slack(jnp.moveaxis(x, axis, -1))
            # A small row has the rounding errors of the large ones that it was centered with.
            size = row_sum(jnp.abs(rows)).max(axes[1:], keepdims=True, initial=0)
            inside &= all_last(jnp.abs(row_sum(rows)) <= slack * size, self.ndims - 1)
        return inside

    def feasible_like(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _coordinates(self, x: Array) -> Array:
        """Helmert's orthonormal contrasts: densities refer to volume within the subspace."""
        for _ in range(self.ndims):
            k = jnp.ones_like(x[..., 1:]).cumsum(-1)
            contrasts = (x.cumsum(-1)[..., :-1] - k * x[..., 1:]) / jnp.sqrt(k * (k + 1))
            x = jnp.moveaxis(contrasts, -1, 0)
        return x.ravel()

    def __repr__(self) -> str:
        axes = "the last axis" if self.ndims == 1 else f"each of the last {self.ndims} axes"
        return f"finite and sum to 0 along {axes}"


def zero_sum(ndims: int = 1) -> Constraint:
    """Sum-to-zero constraint, which makes group effects identifiable beside an intercept.

    Args:
        ndims: How many trailing axes each sum to 0.

    Returns:
        A constraint with ``ndims`` event axes.
    """
    return ZeroSumSet(check_count(ndims, "ndims", "zero_sum"))


def multinomial(total_count: ArrayLike) -> Constraint:
    """The support of a multinomial: vectors of non-negative integers with a given sum.

    Args:
        total_count: The sum, broadcast against the batch axes of values.

    Returns:
        A discrete constraint with one event axis.
    """
    return _Counts(total_count)


ordered: Constraint = _Ordered()
simplex: Constraint = _Simplex()
weights: Constraint = _Weights()
log_weights: Constraint = _LogWeights()
real_vector: Constraint = independent(real, 1)
one_hot: Constraint = multinomial(1)
sphere: Constraint = _Sphere()
permutation: Constraint = _Permutation()
