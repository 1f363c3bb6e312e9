"""The rows of one example's Jacobian, block by block."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from probjax._checks import widen
from probjax._jacobians.gradients import Dense, Gradient, Lookup, Outer
from probjax._jacobians.layout import Layout, by_position, size_of
from probjax._jacobians.products import Products, is_transposed
from probjax._jacobians.taps import pruned, run_tapped, uses_in, zero_taps
from probjax._jacobians.uses import Use
from probjax._jaxpr import Traced, read, variables

_Weights = dict[str, Array]
_Term = tuple[Use, Array, Array]  # With its input and its cotangents, by position.


def flat_output(output: Any) -> tuple[Array, Callable[[Array], Any]]:
    """All the entries of a model's output in float32 or wider, and the way back."""
    leaves = jax.tree.map(jnp.asarray, output)
    return ravel_pytree(jax.tree.map(lambda x: x if x.dtype.kind in "biu" else widen(x), leaves))


def depends_on(traced: Traced, argument: int) -> bool:
    """Whether a pruned function reads its input number ``argument``."""
    atoms = [
        *(atom for eqn in traced.eqns for atom in eqn.invars),
        *jax.tree.leaves(traced.outputs),
    ]
    return any(atom is traced.invars[argument] for atom in atoms)


class Jacobian:
    """That of ``f(weights, others, example)``, a vector, in the dictionary ``weights``.

    Where products account for all of a block's gradient, it stays in the form of their inputs and
    cotangents. Any other block gets its gradient from autodiff, so none is left out.
    """

    def __init__(
        self, f: Callable[[_Weights, Any, Any], Array], weights: _Weights, others: Any, example: Any
    ) -> None:
        # JAX caches the structure of the arguments, which may hold all that a model closes over.
        leaves, structure = jax.tree.flatten((weights, others, example))
        traced = Traced.of(lambda leaves: f(*jax.tree.unflatten(structure, leaves)), leaves)
        self.function = traced.only(traced.outputs)
        self.size: int = traced.outputs.aval.size
        shapes = {name: w.shape for name, w in weights.items()}
        example_leaves = len(jax.tree.leaves(example))
        self._products = Products(self.function, shapes, example_leaves)
        self._example = self.function.invars[-example_leaves:]

    @functools.cached_property
    def activations(self) -> int:
        """The size of the largest array that depends on the example, outside any call or loop."""
        reached = set(self._example)
        for eqn in self.function.eqns:
            if reached.intersection(variables(eqn.invars)):
                reached.update(eqn.outvars)
        return max(1, *(getattr(var.aval, "size", 0) for var in reached))

    def layouts(self) -> tuple[Layout, ...]:
        """The blocks that suit the function."""
        return self._products.layouts()

    def is_table(self, layout: Layout) -> bool:
        """Whether a block is only ever indexed, as an embedding is."""
        uses = self._products.uses[layout.name]
        return bool(uses) and all(use.is_lookup for use in uses)

    def footprint(self, layouts: Sequence[Layout], matrices: bool = False) -> int:
        """About how many numbers ``vjp`` holds for each direction.

        ``matrices`` adds those that ``Gradient.covariance`` forms.
        """

        def of_block(layout: Layout) -> int:
            uses, (stack, rows, columns) = self._products.uses[layout.name], layout.sizes
            held = sum(size_of(use.inputs) + size_of(use.outputs) for use in uses)
            is_repeated = sum(size_of(use.outputs) for use in uses) > stack * columns
            is_formed = (
                matrices and is_repeated and not self.is_table(layout)
            ) or not self._products.covers(layout)
            return held + is_formed * stack * rows * columns

        return max(sum(map(of_block, layouts)), self.size, 1)

    def vjp(
        self, args: tuple[_Weights, Any, Any], layouts: Sequence[Layout], full_rows: Collection[str]
    ) -> tuple[Array, Callable[[Array], list[Gradient]]]:
        """The output, and a function from cotangents, ``(directions, size)``, to gradients.

        ``full_rows`` names the blocks whose factor for the rows is not diagonal.
        """
        function, (weights, *rest) = self.function, args
        covered = [layout for layout in layouts if self._products.covers(layout)]
        plan = pruned(self._products.plan, {layout.name for layout in covered})
        tapped = {name for layout in covered for name in (layout.name, layout.bias)}

        def run(taps: Any, untapped: _Weights) -> tuple[Array, Any]:
            leaves = jax.tree.leaves((weights | untapped, *rest))
            env = function.captured | dict(zip(function.invars, leaves, strict=True))
            inputs = run_tapped(function.eqns, env, plan, taps)
            return read(env, function.outputs), inputs

        untapped = {name: w for name, w in weights.items() if name not in tapped}
        output, pullback, inputs = jax.vjp(
            run, zero_taps(function.eqns, plan), untapped, has_aux=True
        )

        def gradients(cotangents: Array) -> list[Gradient]:
            taps, dense = jax.vmap(pullback)(cotangents)
            found = zip(uses_in(plan), *map(jax.tree.leaves, (inputs, taps)), strict=True)
            terms = [_by_position(*term) for term in found]
            return [
                _from_terms(layout, terms, layout.name in full_rows)
                if layout.name in tapped
                else Dense(widen(jax.vmap(layout.to_matrices)(dense)), norm=_unknown_norm())
                for layout in layouts
            ]

        return output, gradients

    def rows(self, args: tuple[_Weights, Any, Any]) -> tuple[Array, Callable[[Array], _Weights]]:
        """As ``vjp``, with the gradients in the shapes of the weights."""
        layouts = self.layouts()
        output, pullback = self.vjp(args, layouts, ())

        def gradients(cotangents: Array) -> _Weights:
            blocks = zip(layouts, pullback(cotangents), strict=True)
            parts = (jax.vmap(layout.from_matrices)(g.dense()) for layout, g in blocks)
            return {name: x for part in parts for name, x in part.items()}

        return output, gradients


def _by_position(use: Use, x: Array, cotangents: Array) -> _Term:
    stack, rows, columns = use.layout.stack, use.layout.rows, use.layout.columns
    x = by_position(x, use.inputs, stack, () if use.is_lookup else rows)[None]
    arranged = functools.partial(by_position, labels=use.outputs, stack=stack, side=columns)
    return use, x[..., 0] if use.is_lookup else widen(x), widen(jax.vmap(arranged)(cotangents))


def _from_terms(layout: Layout, terms: list[_Term], full_rows: bool) -> Gradient:
    """The uses of a tied weight are just more positions."""
    terms = [term for term in terms if term[0].layout.name == layout.name]
    is_table = all(use.is_lookup and not is_transposed(use, layout) for use, _, _ in terms)
    if is_table and not full_rows and layout.bias is None:
        _, indices, parts = zip(*terms, strict=True)
        return Lookup(_joined(indices), _joined(parts), layout.sizes[1], norm=_unknown_norm())
    pairs, norm = [], jnp.zeros((), terms[0][2].dtype)
    for use, x, cotangents in terms:
        if use.is_lookup:
            x = jax.nn.one_hot(x, size_of(use.layout.rows), dtype=cotangents.dtype)
        norm += jnp.square(x).sum((2, 3), keepdims=True)
        pairs.append((cotangents, x) if is_transposed(use, layout) else (x, cotangents))
    rows, columns = map(_joined, zip(*pairs, strict=True))
    has_bias = layout.bias is not None  # Whose input is 1 at each position.
    norm = norm + has_bias * rows.shape[2]
    return Outer(rows, columns, norm=jnp.where(norm > 0, norm, 1)).cheapest(has_bias)


def _joined(parts: Sequence[Array]) -> Array:
    directions = max(map(len, parts))
    return jnp.concatenate([jnp.broadcast_to(x, (directions, *x.shape[1:])) for x in parts], 2)


def _unknown_norm() -> Array:
    return jnp.ones((1, 1, 1, 1), jnp.float32)
