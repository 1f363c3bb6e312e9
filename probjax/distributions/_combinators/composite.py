"""What the distributions that are made of others share."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from probjax._checks import as_array, eagerly, wide_dtype
from probjax._pairing import paired_shape
from probjax._pytree import alias
from probjax._sharing import broadcast_shared
from probjax.constraints import IntervalSet
from probjax.distributions._base import Distribution, IntervalWithAtoms, Shape
from probjax.distributions._base.batched import Batched, common_batch_shape
from probjax.distributions._base.distribution import check_distribution_type, pair_batches


def is_distribution(value: Any) -> bool:
    return isinstance(value, Distribution)


def check_array_valued(d: Distribution, subject: str) -> None:
    check_distribution_type(d, subject)
    if not isinstance(d.dtype, np.dtype):
        raise TypeError(f"{subject} must have arrays as values, got a {type(d).__name__}")


def check_univariate(d: Distribution, subject: str) -> None:
    check_array_valued(d, subject)
    if d.event_shape or not isinstance(d.support, IntervalSet):
        raise ValueError(
            f"{subject} must be univariate, on an interval, got event shape {d.event_shape}"
        )


def check_no_atoms(d: Distribution, subject: str) -> None:
    if isinstance(d.support, IntervalWithAtoms):
        raise ValueError(
            f"{subject} must be either discrete or continuous, "
            f"got {type(d).__name__}, which has point masses"
        )


class Wrapper(Distribution):
    """A ``base`` and parameters of its own, broadcast to one batch shape."""

    base: Distribution
    event_shape = alias("base.event_shape")

    def __post_init__(self) -> None:
        check_array_valued(self.base, f"{type(self).__name__}: base")
        if self.base._paired:
            for name in self.arg_constraints:
                self._pair_with_base(name)
        super().__post_init__()
        shape = common_batch_shape([self.base.batch_shape, self.batch_shape], type(self).__name__)
        params = {name: broadcast_shared(vars(self)[name], shape) for name in self.arg_constraints}
        self._set(base=self.base._broadcast_batch(shape), **params)

    def _pair_with_base(self, name: str) -> None:
        value = as_array(vars(self)[name], f"{type(self).__name__}: {name}", may_overflow=True)
        with eagerly():  # A concrete parameter stays so, and can be checked.
            self._set(**{name: value.reshape(paired_shape(value.shape, self.base.batch_shape))})


class Collection(Distribution):
    """A distribution with no parameters of its own, whose parts may lie inside containers."""

    @property
    def _parts(self) -> dict[str, Batched]:
        found = jax.tree.leaves_with_path(self._children, is_leaf=is_distribution)
        return {jax.tree_util.keystr(path): part for path, part in found}

    @property
    def batch_shape(self) -> Shape:
        return common_batch_shape(
            [d.batch_shape for d in self._parts.values()], type(self).__name__
        )

    def _common_batch_shape(self, parts: list[Distribution]) -> Shape:
        """The batch shape that the parts are given on construction."""
        return common_batch_shape([d.batch_shape for d in parts], type(self).__name__)

    def _broadcast_params(self) -> None:
        parts, structure = jax.tree.flatten(self._children, is_leaf=is_distribution)
        parts = pair_batches(*parts)
        shape = self._common_batch_shape(parts)
        self._set(**jax.tree.unflatten(structure, [d._broadcast_batch(shape) for d in parts]))

    def _prepare(self, *dtypes: DTypeLike) -> tuple[Self, Array | None]:
        dtype = wide_dtype(jnp.result_type(self._float_dtype, *dtypes))
        ready = jax.tree.map(
            lambda d: d._prepare(dtype)[0], self._children, is_leaf=is_distribution
        )
        return self._replace(**ready, validate_args=False, _paired=False), self._validity()


class Forwarding(Distribution):
    """Has the draws of its ``base``, and log-probabilities that it combines in its own way."""

    base: Distribution

    dtype = alias("base.dtype")
    has_grad = alias("base.has_grad")
    _fill_ignored = alias("base._fill_ignored")
    _log_cdf = alias("base.log_cdf")
    _log_sf = alias("base.log_sf")
    _icdf = alias("base.icdf")
    _isf = alias("base.isf")
    _mean = alias("base.mean")
    _variance = alias("base.variance")
    _stddev = alias("base.stddev")
    _covariance = alias("base.covariance")
    _skewness = alias("base.skewness")
    _kurtosis = alias("base.kurtosis")
    _mode = alias("base.mode")
    _integrator = alias("base._integrator")

    def _combine(self, log_probs: Array) -> Array:
        raise NotImplementedError

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.base.sample(key, self._sample_shape(shape))

    def _sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        x, log_prob = self.base.sample_and_log_prob(key, self._sample_shape(shape))
        return x, self._combine(log_prob)

    def _log_prob(self, x: Array) -> Array:
        return self._combine(self.base.log_prob(x))

    def _entropy(self) -> Array:
        return self._combine(self.base.entropy())

    def _range(self, method: str) -> IntervalSet:
        return super()._range(method) if self.event_shape else self.base._range(method)
