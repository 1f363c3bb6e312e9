"""The argument handling that all samplers share."""

from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from probjax._checks import Shape, as_shape

ShapeLike: TypeAlias = int | Sequence[int]


def as_real(value: ArrayLike, name: str, caller: str) -> Array:
    """A floating-point array, to which integers are promoted."""
    # A Python integer may be too large for int32.
    array = jnp.asarray(float(value) if isinstance(value, int) else value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{caller}: {name} must be real, got {array.dtype}")
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def as_classes(value: ArrayLike, name: str, caller: str) -> Array:
    """A floating-point array with an entry for each class along its last axis."""
    array = as_real(value, name, caller)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(
            f"{caller}: {name} must have at least one class on its last axis, "
            f"got shape {array.shape}"
        )
    return array


def float_dtype(dtype: DTypeLike, caller: str) -> jnp.dtype:
    """``dtype``, which must be floating-point, as JAX will represent it."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{caller}: dtype must be floating-point, got {jnp.dtype(dtype)}")
    return jnp.result_type(dtype)


def result_shape(shape: ShapeLike | None, caller: str, **batch_shapes: Shape) -> Shape:
    """``shape``, to which the parameters must broadcast; by default their common shape."""
    given = None if shape is None else as_shape(shape)
    if given and any(isinstance(size, int) and size < 0 for size in given):
        raise ValueError(f"{caller}: shape must have no negative size, got {given}")
    try:
        common = jnp.broadcast_shapes(given or (), *batch_shapes.values())
    except ValueError:
        common = None
    if common is None or given not in (None, common):
        target = "together" if given is None else f"to shape {given}"
        found = " and ".join(f"{name} of batch shape {s}" for name, s in batch_shapes.items())
        raise ValueError(f"{caller}: parameters must broadcast {target}, got {found}")
    return common
