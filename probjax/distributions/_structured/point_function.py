"""A user's kernel or mean function as a pytree, whose leaves are all the arrays that it uses."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from probjax._checks import Shape, check_callable, drop_last_axes
from probjax._jaxpr import NoKeyError, call_rewritten, exact_key, opened, partition
from probjax._pytree import Pytree, static
from probjax._sharing import broadcast_shared, original
from probjax.distributions._structured.batching import over_batch


@dataclasses.dataclass(frozen=True)
class _Program:
    """Equal for all functions that do the same, so that a new closure needs no new compilation."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    key: Hashable = dataclasses.field(repr=False)
    names: tuple[str, ...]  # Of its arrays, which come before the points.

    @property
    def avals(self) -> list[Any]:
        return [var.aval for var in (*self.jaxpr.constvars, *self.jaxpr.invars)]

    def __call__(self, *args: Array) -> Array:
        values = [x.astype(aval.dtype) for x, aval in zip(args, self.avals, strict=True)]
        count = len(self.jaxpr.constvars)
        return core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, values[:count]))(*values[count:])[0]


class PointFunction(Pytree):
    """A number for one or two points. Its arrays and the points may have batch axes.

    The arrays are those of the function as a pytree, by their paths, and those that it closed over.
    """

    arrays: dict[str, Array]
    program: _Program = static()

    @classmethod
    def of(cls, f: Callable[..., Any], subject: str, *points: Array) -> "PointFunction":
        """Traces ``f`` at points of the given shape and type."""
        if isinstance(f, PointFunction):
            return f
        check_callable(subject, f)
        own, rebuild = partition(f, _is_array)
        paths = (path for path, x in jax.tree.leaves_with_path(f) if _is_array(x))

        def evaluate(own: list[Array], *points: Array) -> Array:
            value = jnp.asarray(call_rewritten(rebuild(own), points, _substitute, _replace))
            if value.size != 1:
                raise ValueError(
                    f"{subject} must give one number for single points of shape {points[0].shape}, "
                    f"got shape {value.shape}. For a batch of hyperparameters, use vmap"
                )
            return value.reshape(()).astype(points[0].dtype)

        jaxpr, captured = opened(jax.make_jaxpr(evaluate)(own, *points))
        names = [f"captured_{i}" for i in range(len(captured))]
        names += [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
        try:
            key = exact_key(jaxpr)
        except NoKeyError:
            key = jaxpr
        arrays = dict(zip(names, map(jnp.asarray, [*captured, *own]), strict=True))
        return cls(arrays, _Program(jaxpr, key, tuple(names)))

    def __call__(self, *points: Array) -> Array:
        args = (*(original(self.arrays[name]) for name in self.program.names), *points)
        return over_batch(self.program, args, tuple(aval.ndim for aval in self.program.avals))

    @property
    def dtype(self) -> np.dtype:
        """The type that it computes in."""
        return self.program.avals[-1].dtype

    @property
    def _own_shapes(self) -> dict[str, Shape]:
        return {
            n: aval.shape for n, aval in zip(self.program.names, self.program.avals, strict=False)
        }

    @property
    def batch_shape(self) -> Shape:
        shapes = (drop_last_axes(self.arrays[n].shape, len(s)) for n, s in self._own_shapes.items())
        return jnp.broadcast_shapes(*shapes)

    def broadcast_to(self, shape: Shape) -> Self:
        own = self._own_shapes
        arrays = {name: broadcast_shared(x, shape + own[name]) for name, x in self.arrays.items()}
        return self._replace(arrays=arrays)


def _is_array(x: Any) -> bool:
    return isinstance(x, Array | np.ndarray)


def _flat_root(eqn: core.JaxprEqn, x: Array, *power: Array) -> Array:
    """A root with slope 0 at 0, or a point's distance to itself would make gradients NaN."""
    is_steep = (x == 0) & ((power[0] > 0) & (power[0] < 1) if power else True)
    root = eqn.primitive.bind(jnp.where(is_steep, 1, x), *power, **eqn.params)
    return jnp.where(is_steep, 0, root)


def _written_out_sum(eqn: core.JaxprEqn, x: Array) -> Array:
    """Fuses over all pairs of points, where a CPU would reduce their features row by row."""
    return functools.reduce(jnp.add, x)


def _substitute(eqn: core.JaxprEqn) -> Any:
    if eqn.primitive in (jax.lax.sqrt_p, jax.lax.pow_p):
        return _flat_root
    if eqn.primitive is jax.lax.reduce_sum_p and eqn.params["axes"] == (0,):
        summed: Any = eqn.invars[0].aval
        return _written_out_sum if summed.shape[0] in range(1, 17) else None
    return None


def _replace(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    f = jax.jit(functools.partial(_substitute(eqn), eqn))
    (call,) = jax.make_jaxpr(f)(*(var.aval for var in eqn.invars)).eqns
    return [call.replace(invars=eqn.invars, outvars=eqn.outvars)]
