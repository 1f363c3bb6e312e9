"""Functions from a batch to a batch, for a loader's `transform`."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax._checks import check_callable, check_count

Transform = Callable[[Any], Any]


def compose(*transforms: Transform) -> Transform:
    """Chains transforms into one.

    >>> compose(scale(2), scale(1, offset=1))(np.array([1, 2])).tolist()
    [3.0, 5.0]

    Args:
        transforms: Functions from a batch to a batch.

    Returns:
        A transform that applies them from left to right.
    """
    for index, transform in enumerate(transforms):
        check_callable(f"compose: transforms[{index}]", transform)

    def composed(batch: Any) -> Any:
        for transform in transforms:
            batch = transform(batch)
        return batch

    return composed


def on_first(transform: Transform) -> Transform:
    """Restricts a transform to the inputs of a batch, such as ``x`` in ``(x, y)``.

    >>> on_first(abs)((-1, -2))
    (1, -2)

    Args:
        transform: A function of the first element.

    Returns:
        A transform of a tuple or a list, which leaves the other elements as they are.
    """
    check_callable("on_first: transform", transform)

    def transform_first(batch: Any) -> Any:
        if not isinstance(batch, tuple | list):
            raise TypeError(f"on_first: batch must be a tuple or list, got {type(batch).__name__}")
        rebuild = getattr(batch, "_make", type(batch))  # A named tuple stays one.
        return rebuild([transform(batch[0]), *batch[1:]])

    return transform_first


def scale(factor: float, offset: float = 0.0) -> Transform:
    """Rescales and shifts an array, as in normalising pixels.

    >>> scale(2, offset=-1)(np.array([0.0, 0.5, 1.0])).tolist()
    [-1.0, 0.0, 1.0]

    Args:
        factor, offset: Finite numbers.

    Returns:
        A transform from ``x`` to ``x * factor + offset``. Integers become float32.
    """
    factor, offset = _finite("factor", factor), _finite("offset", offset)

    def scaled(x: Any) -> Any:
        x = _floating("scale", x)
        # Some versions of NumPy widen bfloat16 when it meets a Python float.
        return (x * factor + offset).astype(x.dtype)

    return scaled


def resize(size: int | tuple[int, int], *, method: str = "linear") -> Transform:
    """Resizes a batch of images.

    >>> resize(14)(np.ones((2, 28, 28, 1))).shape
    (2, 14, 14, 1)

    Args:
        size: ``(height, width)``, or one number for both.
        method: The interpolation: one of those of `jax.image.resize`.

    Returns:
        A transform of images shaped ``(B, H, W, C)`` or ``(B, H, W)``. Integers become float32.
    """
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"resize: size must be a number or (height, width), got {size!r}")
    height, width = (check_count(side, "size", "resize") for side in sides)
    kernel = jax.image.ResizeMethod.from_string(method)

    def resized(images: Any) -> jax.Array:
        images = _floating("resize", images)
        if images.ndim not in (3, 4):
            raise ValueError(
                f"resize: images must be shaped (B, H, W, C) or (B, H, W), got {images.shape}"
            )
        return jax.image.resize(images, (len(images), height, width, *images.shape[3:]), kernel)

    return resized


def _finite(name: str, value: Any) -> float:
    is_scalar_array = getattr(value, "shape", None) == ()
    if not (isinstance(value, Real) or is_scalar_array) or not math.isfinite(value):
        raise ValueError(f"scale: {name} must be a finite number, got {value!r}")
    return float(value)  # A Python float leaves the array's precision as it is.


def _floating(name: str, batch: Any) -> Any:
    if not isinstance(batch, np.ndarray | jax.Array):
        # Mapping over the tree instead would silently scale the labels too.
        raise TypeError(
            f"{name}: batch must be one array, got {type(batch).__name__}. "
            f"For (x, y) batches use on_first({name}(...))."
        )
    return batch if jnp.issubdtype(batch.dtype, jnp.inexact) else batch.astype(np.float32)
