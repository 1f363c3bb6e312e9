"""The draws of a model's output for one batch, inside a program: all at once, or in groups."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from probjax._devices import Placement, map_draws, map_rows
from probjax._jaxpr import Traced, internals, walk, with_fast_convolutions
from probjax.data import count_rows
from probjax.nn import (
    Ensemble,
    FlatModel,
    members_of,
    output_points,
    pin_draws,
    pinned_draws,
    takes_key,
    variables_of,
)
from probjax.prediction._forward import run_model

# At which the likelihood is averaged over the moments of the output of a model, and of a member.
POINTS, _MEMBER_POINTS = 256, 64

_T = TypeVar("_T")
# From the average of some groups of draws, another group, and that group's share of the whole.
_Merge = Callable[[_T, _T, Array], _T]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to draw.

    Attributes:
        members: How many models the draws come from, one after another. ``None`` for a single one.
        count: How many draws each makes, unless sigma points stand in for them.
    """

    by_moments: bool
    correlated: bool
    members: int | None
    count: int
    placement: Placement

    @property
    def total(self) -> int:
        return self.count * (self.members or 1)


@dataclasses.dataclass(frozen=True)
class Draws:
    """Those of ``model.build(arrays)`` for the batch ``x``, which starts at ``first_row``."""

    plan: Plan
    model: FlatModel
    arrays: list[Any]
    x: Any
    key: Array
    first_row: Array | int

    def stacked(self) -> Any:
        """All of them, shaped ``(draws, rows, ...)``."""
        if self.plan.by_moments:
            return map_rows(self._all_points, self.arrays, self.x, self.plan.placement)
        return self._for_each_member(self.arrays, self._samples)

    def average(self, summarize: Callable[[Any], _T], merge: _Merge[_T], most: int) -> _T:
        """``summarize(self.stacked())``, merged from groups of draws that take turns in memory.

        A group has ``most`` draws or fewer, except that a model's sigma points stay together.
        """
        plan, placement = self.plan, self.plan.placement
        # With too few rows to go round, the devices share out the draws.
        has_few_rows = placement.shards > 1 and count_rows(self.x) < placement.shards

        def in_groups(draws_at: Callable[[Array], Any], xs: Array, most: int) -> _T:
            size = max(n for n in range(1, most + 1) if len(xs) % n == 0)
            f, groups = _loop_body(draws_at, xs[0]), xs.reshape(-1, size)
            return _running_average(lambda g: summarize(_joined(jax.lax.map(f, g))), merge, groups)

        def samples_of(index: Array) -> Any:
            return self._samples(self._member(self.arrays, index), index)

        def of_member(index: Array | None) -> _T:
            if plan.by_moments:
                shared = self.arrays, index
                return summarize(map_rows(self._member_points, shared, self.x, placement))
            model = self._member(self.arrays, index)
            if has_few_rows:
                return summarize(self._samples(model, index))
            draw, keys = self._sampler(model), self._keys(index)
            return in_groups(lambda key: jax.tree.map(lambda y: y[None], draw(key)), keys, most)

        if plan.total <= most and not plan.by_moments:
            return summarize(self.stacked())
        if plan.members is None:
            return of_member(None)
        if plan.count <= most and not plan.by_moments:
            return in_groups(samples_of, jnp.arange(plan.members), most // plan.count)
        return _running_average(of_member, merge, jnp.arange(plan.members))

    def _for_each_member(self, arrays: list[Any], f: Callable[[Any, Array | None], Any]) -> Any:
        """The draws ``f(member, index)`` of all members, on one axis."""
        model = self.model.build(arrays)
        if self.plan.members is None or (members := members_of(model)) is None:
            return f(model, None)
        return _joined(members.map(f, jnp.arange(len(members))))

    def _member(self, arrays: list[Any], index: Array | None) -> Any:
        model = self.model.build(arrays)
        if index is None:
            return model
        if isinstance(model, Ensemble):
            return model._member(index)
        return model._members()._at(model.weight_posterior.at(index))

    def _all_points(self, arrays: list[Any], x: Any) -> Any:
        return self._for_each_member(arrays, lambda model, _: self._points(model, x))

    def _member_points(self, shared: tuple[list[Any], Array | None], x: Any) -> Any:
        return self._points(self._member(*shared), x)

    def _points(self, model: nnx.Module, x: Any) -> Any:
        """Stand-ins for draws of the output, from its moments."""
        count = POINTS if self.plan.members is None else _MEMBER_POINTS
        return output_points(model, x, self.plan.correlated, count)[0]

    def _samples(self, model: nnx.Module, member: Array | None) -> Any:
        draw, keys = _loop_body(self._sampler(model), self.key), self._keys(member)
        return map_draws(lambda _, key: draw(key), self.x, keys, self.plan.placement)

    def _keys(self, member: Array | None) -> Array:
        keys = jax.random.split(self.key, self.plan.count)
        return keys if member is None else jax.vmap(jax.random.fold_in, (0, None))(keys, member)

    def _sampler(self, model: nnx.Module) -> Callable[[Array], Any]:
        """A function from a key to one draw."""
        x, placement = self.x, self.plan.placement
        is_noisy = draws_anything(model) and _has_noise_per_row(model, x)
        if placement.shards > 1 and count_rows(x) >= placement.shards:
            x = placement.split_rows(x)

        def draw(key: Array) -> Any:
            copy = nnx.clone(model)
            if not is_noisy:
                return run_model(copy, x, key)[0]
            # Each batch has the same weights, and noise of its own.
            block_key, transform_key, noise_key = jax.random.split(key, 3)
            pin_draws(copy, transform_key)
            with pinned_draws(copy, block_key):
                return run_model(copy, x, jax.random.fold_in(noise_key, self.first_row))[0]

        return draw


def draws_anything(model: Any) -> bool:
    return takes_key(model) or any(
        isinstance(v, nnx.RngState) for v in variables_of(model).values()
    )


def noise_shapes(f: Callable[[Any], Any], x: Any, rows: int) -> list[tuple[int, ...]]:
    """The shape of each array of random numbers that ``f`` makes for that many rows like ``x``."""
    traced = Traced.of(f, like_rows(x, rows))
    results: Any = ((eqn, y.aval) for eqn in walk(traced.only(traced.outputs)) for y in eqn.outvars)
    return [
        y.shape
        for eqn, y in results
        if getattr(y, "dtype", None) in (np.uint32, np.uint64) or internals.sampler_name(eqn)
    ]


def like_rows(x: Any, rows: int) -> Any:
    """The shapes of that many rows like those of ``x``, in JAX's types."""

    def shaped(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), dtype)

    return jax.tree.map(shaped, x)


def _has_noise_per_row(model: nnx.Module, x: Any) -> bool:
    """Whether the model makes more random numbers for more rows, as a latent layer does."""

    def forward(x: Any) -> Any:
        return run_model(nnx.clone(model), x, jax.random.key(0))[0]

    try:
        return noise_shapes(forward, x, 2) != noise_shapes(forward, x, 3)
    except (TypeError, ValueError, LookupError, AssertionError):  # It takes one size of batch.
        return True


def _joined(outputs: Any) -> Any:
    """One axis of draws, from two."""
    return jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), outputs)


def _loop_body(f: Callable[[Array], _T], example: Array) -> Callable[[Array], _T]:
    """What no draw changes is computed once: a frozen encoder, or the point of linearization."""
    return Traced.of(with_fast_convolutions(f), example).hoisted()


def _running_average(f: Callable[[Array], _T], merge: _Merge[_T], xs: Array) -> _T:
    """Of ``f(x)`` over ``xs``."""
    if len(xs) == 1:
        return f(xs[0])
    f = _loop_body(f, xs[0])

    def step(carry: tuple[_T, Array], x: Array) -> tuple[tuple[_T, Array], None]:
        (so_far, count), new = carry, f(x)
        # Starting the loop from the first result would compile the model twice.
        so_far = jax.tree.map(functools.partial(jnp.where, count == 0), new, so_far)
        return (merge(so_far, new, 1 / jnp.maximum(count + 1, 2)), count + 1), None

    start = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), jax.eval_shape(f, xs[0]))
    return jax.lax.scan(step, (start, jnp.zeros((), int)), xs)[0][0]
