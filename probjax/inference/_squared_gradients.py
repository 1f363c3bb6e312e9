"""Sums of squared gradients, without forming each one where it is an outer product.

The gradient of a dense layer's weights for one row is ``outer(x, g)``. The sum of its squares over
rows is then the matrix product ``(x²)ᵀ g²`` (Dangel, Kunstner and Hennig 2020, "BackPACK").
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal, primitives

from probjax._checks import wide_dtype, widen
from probjax._jaxpr import Traced, with_fast_convolutions

_MAX_ELEMENTS = 2**22  # In the gradients and factors that are held at one time.


@dataclasses.dataclass(frozen=True)
class _Gradient:
    """The outer product of one or two ``factors``, reshaped, and then transposed to ``axes``."""

    factors: tuple[Any, ...]
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def sum_of_squares(self, values: list[Array]) -> Array:
        """From the factors' values, with two leading axes to sum over."""
        flat = [jnp.square(widen(v)) for v in values]
        flat = [v.reshape(math.prod(v.shape[:2]), -1) for v in flat]
        total = flat[0].sum(0) if len(flat) == 1 else flat[0].T @ flat[1]
        return total.reshape(self.shape).transpose(self.axes)


def sum_of_squares(gradient: Callable[[Any, Array], Any], rows: Any, cotangents: Array) -> Any:
    """The sum of ``gradient(rows[i], cotangents[i, j]) ** 2``, which is linear in the cotangent."""
    count, directions = cotangents.shape[:2]
    example = jax.tree.map(lambda x: x[0], rows), cotangents[0, 0]
    traced = Traced.of(gradient, *example)
    makers = {var: eqn for eqn in traced.eqns for var in eqn.outvars}
    atoms, structure = jax.tree.flatten(traced.outputs)
    gradients = [_factorise(atom, makers) for atom in atoms]
    # The compiler drops the outer products, which nothing reads.
    factors = dataclasses.replace(traced, outputs=[g.factors for g in gradients])

    def add(totals: list[Array], index: Array) -> tuple[list[Array], None]:
        some = jax.tree.map(lambda x: x[index % count], rows)
        seeds = jnp.where(index[:, None, None] < count, cotangents[index % count], 0)
        values = jax.vmap(jax.vmap(factors, (None, 0)))(some, seeds)
        parts = zip(totals, gradients, values, strict=True)
        return [total + g.sum_of_squares(v) for total, g, v in parts], None

    footprint = count * directions * sum(a.aval.size for g in gradients for a in g.factors)
    chunks = min(max(math.ceil(footprint / _MAX_ELEMENTS), 1), count)
    indices = jnp.arange(chunks * math.ceil(count / chunks)).reshape(chunks, -1)
    zeros = [jnp.zeros(x.aval.shape, wide_dtype(x.aval.dtype)) for x in atoms]
    # `lax.map(batch_size=)` would stack a square for each row, where this holds only their sum.
    totals, _ = jax.lax.scan(with_fast_convolutions(add), zeros, indices)
    return jax.tree.unflatten(structure, totals)


def _factorise(atom: Any, makers: dict[Any, Any]) -> _Gradient:
    shape = atom.aval.shape
    whole = _Gradient((atom,), shape, tuple(range(len(shape))))
    if isinstance(atom, Literal) or (eqn := makers.get(atom)) is None:
        return whole
    if eqn.primitive is primitives.convert_element_type_p:
        return _factorise(eqn.invars[0], makers)
    if eqn.primitive is primitives.transpose_p:
        inner = _factorise(eqn.invars[0], makers)
        axes = tuple(inner.axes[i] for i in eqn.params["permutation"])
        return dataclasses.replace(inner, axes=axes)
    if eqn.primitive is primitives.dot_general_p:
        (contracted, _), (batched, _) = eqn.params["dimension_numbers"]
        if not batched and all(eqn.invars[0].aval.shape[axis] == 1 for axis in contracted):
            return dataclasses.replace(whole, factors=tuple(eqn.invars))
    return whole
