"""Argument checks shared by the whole package. Each names the argument, the rule and the value."""

import contextlib
import importlib
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

Shape: TypeAlias = tuple[int, ...]
Values: TypeAlias = ArrayLike | Sequence[Any]
Place: TypeAlias = Callable[[Shape], str]  # From an index to words for where that is.


def is_traced(tree: Any) -> bool:
    """Whether any leaf is inside a JAX transformation, so that Python cannot look at its value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def describe(value: Any) -> str:
    """A short text for a message or a ``repr``: small arrays in full, others by type and shape."""
    if not isinstance(value, Array | np.ndarray | np.generic):
        return repr(value)
    if (
        is_traced(value)
        or value.size > 8
        or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    ):
        return f"{value.dtype}{list(value.shape)}"
    text = np.array2string(np.asarray(value), separator=", ", formatter={"all": str})
    return " ".join(text.split())


def is_key(x: Any) -> bool:
    """Whether ``x`` is an array of typed PRNG keys."""
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def as_key(key: Any, caller: str) -> Array:
    """One typed PRNG key, from a typed or a legacy one."""
    if isinstance(key, Array | np.ndarray) and key.dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if isinstance(key, Array) and is_key(key):
        if key.ndim:
            raise ValueError(f"{caller}: key must be a single key, got shape {key.shape}; use vmap")
        return key
    raise TypeError(
        f"{caller}: key must be a PRNG key such as jax.random.key(0), got {describe(key)}"
    )


def as_shape(shape: int | Sequence[int]) -> Shape:
    """A tuple of sizes, from a sequence or from one size."""
    return tuple(shape) if isinstance(shape, Sequence) else (operator.index(shape),)


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Keeps concrete values concrete while tracing, except in a ``shard_map``, where JAX cannot."""
    is_mapped = jax.sharding.get_abstract_mesh().manual_axes
    return contextlib.nullcontext() if is_mapped else jax.ensure_compile_time_eval()


def as_array(
    value: Values, subject: str, *, promote_integers: bool = False, may_overflow: bool = False
) -> Array:
    """An array of real numbers, concrete if ``value`` is, even in a function being traced.

    Python and NumPy integers become floats if ``promote_integers``, and in any case beyond 32 bits,
    where JAX would wrap them around in silence. A float that JAX would make infinite is refused,
    unless it ``may_overflow``, as a bound may.
    """
    if not isinstance(value, Array) and not is_traced(value):
        host = as_numpy(value, subject)
        if not may_overflow:
            check_float_range(host, subject)
        if host.dtype.kind in "iu" and promote_integers:
            value = host.astype(float) if host.ndim else float(host)
        elif host.dtype.kind in "iu" and not is_within(host, np.int32):
            value = host.astype(float)
        elif hasattr(value, "__array__") and not getattr(value, "weak_type", False):
            value = host
    try:
        with eagerly(), np.errstate(over="ignore"):
            array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{subject} must be an array of real numbers, got {value!r}") from error
    if jnp.iscomplexobj(array) or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"{subject} must be an array of real numbers, got {array.dtype}")
    return array


def at_index(index: Shape) -> str:
    return f" at index {index}" if index else ""


def as_numpy(value: Any, subject: str, place: Place = at_index) -> np.ndarray:
    """``np.asarray``, but it drops no mask, and unboxes the numbers of a table of mixed types."""
    masked = [x for x in jax.tree.leaves(value) if isinstance(x, np.ma.MaskedArray)]
    if any(map(np.ma.is_masked, masked)):
        mask = jax.tree.map(np.ma.getmaskarray, value)
        raise ValueError(
            f"{subject} must have no masked entries, got one{place(_first(np.asarray(mask)))}. "
            "JAX has no masks: leave those entries out, or give them a value with .filled(value)"
        )
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{subject} must be an array of real numbers, got {value!r}") from error
    if array.dtype == object:
        if all(issubclass(kind, numbers.Real | np.bool_) for kind in set(map(type, array.flat))):
            array = np.array(array.tolist())
            return array.astype(float) if array.dtype == object else array  # Beyond 64 bits.
        if array.ndim:
            index = _first(
                np.vectorize(lambda x: not isinstance(x, numbers.Real | np.bool_))(array)
            )
            raise TypeError(f"{subject} must hold numbers, got {array[index]!r}{place(index)}")
    return array


def is_narrowed(dtype: np.dtype) -> bool:
    """Whether JAX will cut numbers of this type down to 32 bits."""
    is_wide = dtype.kind in "iuf" and dtype.itemsize > 4
    return is_wide and jax.dtypes.canonicalize_dtype(np.float64) == np.float32


def is_within(x: np.ndarray, dtype: Any) -> bool:
    """Whether all of ``x`` is in the finite range of ``dtype``."""
    limits = np.finfo(dtype) if x.dtype.kind == "f" else np.iinfo(dtype)
    return bool(limits.min <= x.min(initial=0) and x.max(initial=0) <= limits.max)


def check_float_range(x: np.ndarray, subject: str, place: Place = at_index) -> None:
    """Raises if JAX would turn a finite number of ``x`` into infinity."""
    if x.dtype.kind != "f" or not is_narrowed(x.dtype) or is_within(x, np.float32):
        return
    with np.errstate(over="ignore"):
        overflows = np.isfinite(x) & np.isinf(x.astype(np.float32))
    if overflows.any():
        index = _first(overflows)
        raise ValueError(
            f"{subject} must be within float32's range of ±3.4e38, got {x[index]}{place(index)}. "
            "Rescale it, or set jax_enable_x64"
        )


def _first(flags: np.ndarray) -> Shape:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The type that results of type ``dtype`` are computed in: float32 or wider."""
    return jnp.promote_types(dtype, jnp.float32)


def widen(array: Array) -> Array:
    """``array`` in float32 or wider."""
    return array.astype(wide_dtype(array.dtype))


def require_extra(module: str, extra: str, caller: str) -> None:
    """Raises with the way to install ``module``, an optional dependency, if it is missing."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        package = {"sklearn": "scikit-learn"}.get(module, module.partition(".")[0])
        raise ImportError(
            f"{caller} needs {package}. Install it with `pip install {package}`, or with "
            f'`pip install ".[{extra}]"` in a clone of this project'
        ) from error


def check_count(value: Any, name: str, caller: str, minimum: int = 1) -> int:
    """``value``, which must be an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{caller}: {name} must be an integer, got {describe(value)}")
    if int(value) < minimum:
        raise ValueError(f"{caller}: {name} must be at least {minimum}, got {value}")
    return int(value)


def check_rank(shape: Shape, rank: int, subject: str) -> None:
    """Raises unless ``shape`` has at least ``rank`` axes."""
    if len(shape) < rank:
        raise ValueError(f"{subject} must have at least {rank} axes, got shape {shape}")


def check_callable(subject: str, value: Any) -> None:
    """Raises unless ``value`` can be called."""
    if not callable(value):
        raise TypeError(f"{subject} must be a function, got {value!r}")


def as_tuple_of(check: Callable[[Any, str], None], values: Any, subject: str) -> tuple[Any, ...]:
    """A list or tuple as a tuple, each item of which passes ``check(item, subject)``."""
    if not isinstance(values, list | tuple):
        raise TypeError(f"{subject} must be a list, got {values!r}")
    for index, value in enumerate(values):
        check(value, f"{subject}[{index}]")
    return tuple(values)


def check_choice(value: Any, choices: Sequence[str], name: str, caller: str) -> None:
    """Raises unless ``value`` is one of ``choices``."""
    if value not in choices:
        options = " or ".join(map(repr, choices))
        raise ValueError(f"{caller}: {name} must be {options}, got {value!r}")


def drop_trailing_ones(shape: Shape) -> Shape:
    """``(8, 1, 1)`` becomes ``(8,)``: shapes that agree here hold one value for each other's."""
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def drop_last_axes(shape: Shape, count: int) -> Shape:
    """``shape`` without its last ``count`` axes: a batch shape, if those are event axes."""
    return shape[: max(len(shape) - count, 0)]
