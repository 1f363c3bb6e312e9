"""Bijectors whose values are pytrees of arrays."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape, check_count, drop_last_axes
from probjax._pytree import static
from probjax.bijectors._bijector import Bijector, as_reals, check_bijector_type, check_event_shape
from probjax.constraints import independent, real, real_vector


class TreeBijector(Bijector):
    """A map to pytrees, or between them. So are its shapes and sets pytrees."""

    _maps_trees = True

    if TYPE_CHECKING:

        def __call__(self, x: Any) -> Any: ...
        def forward(self, x: Any) -> Any: ...
        def inverse(self, y: Any) -> Any: ...
        def log_det_jacobian(self, x: Any) -> Array: ...
        def forward_and_log_det(self, x: Any) -> tuple[Any, Array]: ...
        def inverse_and_log_det(self, y: Any) -> tuple[Any, Array]: ...

    def _parts_of(self, value: Any, structure: Any) -> list[Any]:
        try:
            return structure.flatten_up_to(value)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{type(self).__name__}: value must have the structure {structure}: {error}"
            ) from None


class JointMap(TreeBijector):
    """Each of a pytree of ``bijectors`` on its own part of a pytree. Indexing gives the parts.

    The log-determinant is the sum of theirs. It keeps the leading axes that all of them have, and
    is summed over any others.

    >>> from probjax.bijectors import Exp, Identity
    >>> b = JointMap({"scale": Exp(), "weights": Identity()})
    >>> float(b.log_det_jacobian({"scale": 2.0, "weights": [0.0, 1.0]}))
    2.0
    """

    bijectors: Any

    def __post_init__(self) -> None:
        found = jax.tree.leaves_with_path(self.bijectors, _is_bijector)
        if not found:
            raise ValueError(f"JointMap: bijectors must hold a bijector, got {self.bijectors!r}")
        for path, b in found:
            check_bijector_type(b, f"JointMap: bijectors{jax.tree_util.keystr(path)}")

    def __getitem__(self, key: Any) -> Any:
        return self.bijectors[key]

    def _each(self, f: Callable[..., Any], *values: Any) -> Any:
        parts, structure = jax.tree.flatten(self.bijectors, _is_bijector)
        results = map(f, parts, *(self._parts_of(value, structure) for value in values))
        return jax.tree.unflatten(structure, results)

    @property
    def domain(self) -> Any:
        return self._each(lambda b: b.domain)

    @property
    def codomain(self) -> Any:
        return self._each(lambda b: b.codomain)

    @property
    def event_dim(self) -> Any:
        return self._each(lambda b: b.event_dim)

    @property
    def _output_dim(self) -> Any:
        return self._each(lambda b: b._output_dim)

    @property
    def _parts(self) -> list[Bijector]:
        return jax.tree.leaves(self.bijectors, _is_bijector)

    @property
    def bijective(self) -> bool:
        return all(b.bijective for b in self._parts)

    def _checks(self) -> list[Array]:
        return [ok for b in self._parts for ok in b._checks()]

    def _require_log_det(self) -> None:
        for b in self._parts:
            b._require_log_det()

    def forward_shape(self, shape: Any) -> Any:
        return self._each(lambda b, own: b.forward_shape(own), shape)

    def inverse_shape(self, shape: Any) -> Any:
        return self._each(lambda b, own: b.inverse_shape(own), shape)

    def _transform(self, value: Any, *, inverse: bool) -> tuple[Any, Array]:
        parts, structure = jax.tree.flatten(self.bijectors, _is_bijector)
        pairs = zip(parts, self._parts_of(value, structure), strict=True)
        ys, log_dets = zip(*(b._transform(x, inverse=inverse) for b, x in pairs), strict=True)
        sizes = zip(*map(jnp.shape, log_dets), strict=False)
        rank = len(list(itertools.takewhile(lambda axis: len(set(axis)) == 1, sizes)))
        sums = (log_det.sum(range(rank, log_det.ndim)) for log_det in log_dets)
        return jax.tree.unflatten(structure, ys), functools.reduce(jnp.add, sums)


class Split(TreeBijector):
    """Splits a vector into a list or dictionary of arrays. The inverse concatenates them.

    Each of ``shapes`` is a size or a tuple. Dictionaries are filled in the order of their sorted
    keys, as by ``jax.flatten_util.ravel_pytree``. Leading axes are a batch.

    >>> [piece.tolist() for piece in Split([2, (), (1, 1)])([1.0, 2.0, 3.0, 4.0])]
    [[1.0, 2.0], 3.0, [[4.0]]]
    """

    _shapes: tuple[Shape, ...] = static(init=False)
    _structure: Any = static(init=False)
    domain = real_vector

    def __init__(self, shapes: Any) -> None:
        def is_shape(node: Any) -> bool:
            is_tuple = node is not shapes and isinstance(node, tuple)
            return is_tuple and all(isinstance(size, numbers.Integral) for size in node)

        leaves, structure = jax.tree.flatten(shapes, is_shape)
        if not leaves or leaves[0] is shapes:
            raise ValueError(f"Split: shapes must be a list or a dictionary, got {shapes!r}")
        pieces = (leaf if isinstance(leaf, tuple) else (leaf,) for leaf in leaves)
        checked = (tuple(check_count(n, "each size", "Split", 0) for n in own) for own in pieces)
        self._set(_shapes=tuple(checked), _structure=structure)

    @property
    def shapes(self) -> Any:
        """The shape of each piece."""
        return self._structure.unflatten(self._shapes)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(map(math.prod, self._shapes))

    @property
    def codomain(self) -> Any:
        return self._structure.unflatten(independent(real, len(own)) for own in self._shapes)

    @property
    def _output_dim(self) -> Any:
        return self._structure.unflatten(map(len, self._shapes))

    def forward_shape(self, shape: Sequence[int]) -> Any:
        check_event_shape(self, tuple(shape[-1:]), (self.size,))
        return self._structure.unflatten((*shape[:-1], *own) for own in self._shapes)

    def inverse_shape(self, shape: Any) -> Shape:
        batches = []
        for given, own in zip(self._parts_of(shape, self._structure), self._shapes, strict=True):
            batches.append(drop_last_axes(tuple(given), len(own)))
            check_event_shape(self, tuple(given[len(batches[-1]) :]), own)
        return (*jnp.broadcast_shapes(*batches), self.size)

    def _transform(self, value: Any, *, inverse: bool) -> tuple[Any, Array]:
        if inverse:
            x = self._join(value)
            return x, jnp.zeros(x.shape[:-1], x.dtype)
        x = as_reals(value, "Split: value")
        x, batch = x.astype(jnp.result_type(x, float)), x.shape[:-1]
        check_event_shape(self, x.shape[-1:], (self.size,))
        rows = jax.lax.split(x, list(map(math.prod, self._shapes)), len(batch))
        pieces = [row.reshape(batch + own) for row, own in zip(rows, self._shapes, strict=True)]
        return self._structure.unflatten(pieces), jnp.zeros(batch, x.dtype)

    def _join(self, value: Any) -> Array:
        pieces = [as_reals(x, "Split: value") for x in self._parts_of(value, self._structure)]
        batch = self.inverse_shape(self._structure.unflatten(map(jnp.shape, pieces)))[:-1]
        rows = [
            jnp.broadcast_to(x, batch + own).reshape(*batch, math.prod(own))
            for x, own in zip(pieces, self._shapes, strict=True)
        ]
        return jnp.concatenate(rows, -1, jnp.result_type(*rows, float))

    def __repr__(self) -> str:
        return f"Split({self.shapes})"


def _is_bijector(node: Any) -> bool:
    return isinstance(node, Bijector)
