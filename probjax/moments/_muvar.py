"""A mean and a variance that behave like an array."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from probjax._checks import Shape, as_array, is_traced, wide_dtype
from probjax._pytree import Pytree
from probjax.constraints import nonnegative
from probjax.distributions import Distribution, Normal, nan_unless_valid, require, safe_sqrt
from probjax.moments._core.pullback import covariance_blocks, marginal_variance
from probjax.moments._core.random import MeanAndVariance, Random, mean_of
from probjax.moments._engine.expressions import resolve
from probjax.moments._engine.interpreter import Result, interpret, means

_Axes: TypeAlias = int | Sequence[int] | None


def _operator(op: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., "MuVar"]:
    def method(self: "MuVar", other: Any) -> "MuVar":
        if not isinstance(other, MuVar | Array | np.ndarray | np.generic | int | float):
            return NotImplemented
        if op is operator.pow and not reflected and _is_whole(other):
            other = int(other)  # type: ignore[arg-type]
        return _apply(op, other, self) if reflected else _apply(op, self, other)

    return method


class MuVar(MeanAndVariance):
    """A diagonal Gaussian that behaves like an array: independent means and variances.

    Operators treat their two operands as independent, so ``x - x`` has twice the variance of ``x``.
    To follow a value that is used more than once, write a function and ``propagate`` it.

    >>> x = MuVar([1.0, 2.0], [0.5, 0.25])
    >>> 3 - 2 * x
    MuVar(mu=[1.0, -1.0], var=[2.0, 1.0])
    >>> x.mean()
    MuVar(mu=1.5, var=0.1875)

    Args:
        mu: The means; or a pair ``(mu, var)``, a ``MuVar`` or a distribution.
        var: The variances, in the shape of ``mu`` or as one number. ``None`` means certain. A
            concrete negative one raises, and a traced one becomes NaN.
    """

    mu: Array
    var: Array | None

    __array_ufunc__ = None  # NumPy then leaves `array + self` to `__radd__`.

    def __init__(self, mu: Any, var: Any = None) -> None:
        if (parts := _parts(mu)) is not None:
            if var is not None:
                raise TypeError(
                    f"MuVar: var must be left out when mu is a {type(mu).__name__}, which has one"
                )
            mu, var = parts
        mu = as_array(mu, "MuVar: mu")
        var = None if var is None else as_array(var, "MuVar: var")
        if var is not None:
            if var.ndim and mu.ndim and var.shape != mu.shape:
                raise ValueError(
                    f"MuVar: var must be a scalar or have the shape {mu.shape} of mu, "
                    f"got {var.shape}"
                )
            require(nonnegative, var, "MuVar: var")
        dtype = jnp.result_type(mu, 0.0 if var is None else var, 0.0)
        if var is not None:
            var = var.astype(_variance_dtype(dtype))
            mu, var = jnp.broadcast_arrays(
                mu, nan_unless_valid(var, var >= 0) if is_traced(var) else var
            )
        self._set(mu=mu.astype(dtype), var=var)

    @classmethod
    def _of(cls, mu: Any, var: Any) -> Self:
        """From parts that are known to be valid."""
        new = object.__new__(cls)
        new._set(mu=mu, var=var)
        return new

    @property
    def shape(self) -> Shape:
        """That of the means, and of the variances."""
        return self.mu.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.mu.ndim

    @property
    def size(self) -> int:
        """The number of values."""
        return self.mu.size

    @property
    def dtype(self) -> np.dtype:
        """That of the means."""
        return self.mu.dtype

    @property
    def T(self) -> Self:
        """With the axes reversed."""
        return self.transpose()

    def stddev(self) -> Array:
        """The standard deviations, with a finite gradient at 0."""
        return jnp.zeros_like(self.mu) if self.var is None else safe_sqrt(self.var)

    def to_normal(self) -> Normal:
        """The normal distribution with these moments. A certain value gets a scale of 1e-19."""
        scale = self.stddev()
        return Normal(self.mu, jnp.maximum(scale, math.sqrt(jnp.finfo(scale.dtype).tiny)))

    def map(self, f: Callable[[Array], Array]) -> Self:
        """``f`` of both parts. These are the moments of ``f(x)`` if ``f`` only moves values."""
        return jax.tree.map(f, self)

    def astype(self, dtype: DTypeLike) -> Self:
        """In another floating-point type. With float16, variances stay in float32."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"MuVar.astype: dtype must be floating, got {jnp.dtype(dtype)}")
        var = None if self.var is None else self.var.astype(_variance_dtype(dtype))
        return self._of(self.mu.astype(dtype), var)

    def reshape(self, *shape: Any) -> Self:
        """As an array's ``reshape``."""
        return self.map(lambda part: part.reshape(*shape))

    def transpose(self, *axes: Any) -> Self:
        """As an array's ``transpose``."""
        return self.map(lambda part: part.transpose(*axes))

    def sum(self, axis: _Axes = None, *, keepdims: bool = False) -> Self:
        """The sum over axes. The values count as independent, so their variances add."""
        return self.map(lambda part: part.sum(axis, keepdims=keepdims))

    def mean(self, axis: _Axes = None, *, keepdims: bool = False) -> Self:
        """The average over axes: that of ``n`` values has the variance ``sum(var) / n²``."""
        average = self.map(lambda part: part.mean(axis, keepdims=keepdims))
        count = float(self.size // max(average.size, 1))
        return self._of(average.mu, None if average.var is None else average.var / count)

    def fma(self, factor: Any, addend: Any) -> "MuVar":
        """``self * factor + addend``, with the three independent, rounded once."""
        return _apply(lambda x, y, z: x * y + z, self, factor, addend)

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda part: part[index])

    def __len__(self) -> int:
        return len(self.mu)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("a MuVar is not an array: take its mu, or propagate the function")

    def __neg__(self) -> Self:
        return self._of(-self.mu, self.var)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> "MuVar":
        return _apply(abs, self)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __matmul__, __rmatmul__ = _operator(operator.matmul), _operator(operator.matmul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)


class MuCov(Pytree):
    """A mean and a full covariance, as ``propagate`` and ``moments`` give with ``covariance=True``.

    Attributes:
        mu: The means, of shape ``batch + event``.
        cov: The covariances, of shape ``batch + event + event``.
    """

    mu: Array
    cov: Array

    @property
    def var(self) -> Array:
        """The variances, in the shape of ``mu``."""
        event = self.cov.shape[self.mu.ndim :]
        batch, size = self.mu.shape[: self.mu.ndim - len(event)], math.prod(event)
        return self.cov.reshape(*batch, size, size).diagonal(0, -2, -1).reshape(self.mu.shape)


def as_muvar(result: Result) -> Any:
    """The moments of a result. Certain integers and keys stay as they are."""
    x = resolve(result.value)
    if not isinstance(x, Random):
        return MuVar._of(jnp.asarray(x, result.dtype), None) if result.is_float else x
    var = marginal_variance(x)
    return MuVar._of(x.mu, var).astype(result.dtype if result.is_float else x.mu.dtype)


def as_mucov(result: Result, rows: Any = None) -> Any:
    """The same with covariances, in float32 or wider; within rows, if it has that many."""
    x = resolve(result.value)
    if not (isinstance(x, Random) or result.is_float):
        return x
    mu = jnp.asarray(mean_of(x))
    event = mu.shape[1:] if mu.shape[:1] == (rows,) else mu.shape
    if not isinstance(x, Random):
        return MuCov(mu, jnp.zeros(mu.shape + event, mu.dtype))
    return MuCov(mu, covariance_blocks(x, math.prod(event)).reshape(mu.shape + event))


def _parts(value: Any) -> tuple[Any, Any] | None:
    """The mean and the variance, of something that holds both."""
    if isinstance(value, MuVar | MuCov):
        return value.mu, value.var
    if isinstance(value, Distribution):
        return value.mean(), value.variance()
    if isinstance(value, tuple | list) and len(value) == 2:
        is_pair = isinstance(value, tuple) or isinstance(value[0], Array | np.ndarray)
        return (value[0], value[1]) if is_pair else None
    return None


def _variance_dtype(dtype: DTypeLike) -> DTypeLike:
    """In float16 the square of a standard deviation of 1e-4 would be 0."""
    return wide_dtype(dtype) if jnp.dtype(dtype) == jnp.float16 else dtype


def _is_whole(value: Any) -> bool:
    is_number = not isinstance(value, MuVar) and not is_traced(value) and np.ndim(value) == 0
    return is_number and float(value).is_integer()


def _apply(f: Callable[..., Any], *operands: Any) -> MuVar:
    if all(not isinstance(x, MuVar) or x.var is None for x in operands):
        return MuVar._of(f(*means(operands)), None)
    return as_muvar(interpret(lambda _, xs: f(*xs), None, operands, False, False))
