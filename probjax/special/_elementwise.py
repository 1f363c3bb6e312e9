"""What the special functions share: argument handling, derivative rules and polynomials."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

Function = TypeVar("Function", bound=Callable[..., Any])


def elementwise(function: Callable[..., Array]) -> Callable[..., Array]:
    """Hands `function` arrays of one shape and one type, float32 or wider, and compiles it.

    The result has the arguments' promoted type, so half precision is rounded once, at the end.
    """
    signature = inspect.signature(function)

    @jax.jit
    @functools.wraps(function)
    def compiled(*args: ArrayLike) -> Array:
        dtype = jnp.result_type(*args, float)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"{function.__name__}: arguments must be real, got {dtype}")
        working = jnp.promote_types(dtype, jnp.float32)
        arrays = jnp.broadcast_arrays(*(jnp.asarray(arg, working) for arg in args))
        return function(*arrays).astype(dtype)

    @functools.wraps(function)
    def wrapper(*args: ArrayLike, **kwargs: ArrayLike) -> Array:
        bound = signature.bind(*args, **kwargs).args
        # A Python integer may be too large for int32, which `jit` would make of it.
        return compiled(*(float(arg) if isinstance(arg, int) else arg for arg in bound))

    return wrapper


def with_partials(*partials: Callable[..., Array]) -> Callable[[Function], Function]:
    """Differentiates a function by one formula per argument, each called as ``(result, *args)``.

    The function's own branches then need no guards against NaN gradients. A formula is evaluated
    only if its argument is perturbed, and is itself differentiated for higher derivatives.
    """

    def decorate(function: Function) -> Function:
        differentiable = jax.custom_jvp(function)

        def rule(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            result = differentiable(*args)
            terms = [
                partial(result, *args) * tangent
                for partial, tangent in zip(partials, tangents, strict=True)
                if not isinstance(tangent, SymbolicZero)
            ]
            return result, functools.reduce(jnp.add, terms)

        differentiable.defjvp(rule, symbolic_zeros=True)
        return cast(Function, differentiable)

    return decorate


def slope(function: Callable[[Array], Array], x: Array) -> Array:
    """The derivative of an elementwise function, by forward mode."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def nan_unless(valid: Array, x: Array) -> Array:
    """`x` where `valid`, and elsewhere NaN with a NaN gradient."""
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def bits(x: Array) -> int:
    """32 or 64: the key to tables of coefficients and term counts."""
    return jnp.finfo(x.dtype).bits


def polynomial(coefficients: Sequence[float] | Sequence[Array], x: Array) -> Array:
    """Horner's rule, lowest power first, unrolled so that it fuses with its neighbours."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
