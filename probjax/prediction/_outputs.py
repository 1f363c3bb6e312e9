"""Runs a model over batches of rows, by every method of prediction."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from probjax._checks import as_key, check_choice, check_count
from probjax._devices import Placement, is_same_everywhere
from probjax._jaxpr import RowSizes, dependencies, formula, internals, row_sizes
from probjax.data import count_rows
from probjax.distributions import Distribution
from probjax.nn import (
    Bayesian,
    Fingerprint,
    FlatModel,
    has_cheap_moments,
    holds,
    holds_members,
    members_of,
    place,
)
from probjax.prediction._classes import is_over_classes
from probjax.prediction._draws import POINTS, Draws, Plan, draws_anything, like_rows, noise_shapes
from probjax.prediction._forward import Likelihood, apply_likelihood, run_model
from probjax.prediction._padding import padded_size, take_rows
from probjax.prediction._pooling import pool_draws

_DRAWS = 32
# In the draws that are held for one batch, and in any activation. A call takes a few times more.
_MAX_ELEMENTS = 2**25

Method = Literal["auto", "sample", "moments", "mean"]


class OutputSampler:
    """A model in evaluation mode, as a function from a batch to draws of its output.

    Args:
        likelihood: If given, the draws are pooled through it into a ``Prediction``.
        all_members: Whether to run every member, even if that makes more than ``num_samples``.

    Attributes:
        members: How many models the draws come from: one after another, and as many from each.
    """

    def __init__(
        self,
        model: nnx.Module,
        key: Array | None,
        method: str,
        num_samples: int | None,
        correlated: bool,
        caller: str,
        likelihood: Likelihood | None = None,
        all_members: bool = True,
    ) -> None:
        check_choice(method, ("sample", "moments", "mean", "auto"), "method", caller)
        if num_samples is not None and method == "auto":
            method = "sample"
        count = check_count(_DRAWS if num_samples is None else num_samples, "num_samples", caller)
        members = members_of(model)
        if members is not None and not all_members and count < len(members):
            members = None  # A call picks one.
        self._one: Any
        self._one, self.members = (model, 1) if members is None else (members.members, len(members))
        if method in ("moments", "mean") and holds_members(self._one):
            raise ValueError(
                f"{caller}: for method={method!r} a sample set or an Ensemble must be the "
                f"outermost module, got one inside a {type(model).__name__}. Use "
                "method='sample', or make an ensemble of whole models"
            )
        self._key, self._count = key, -(-count // self.members)
        self._method, self._correlated, self._placement = method, bool(correlated), Placement()
        self._model, self._likelihood = model, likelihood
        self._by_member, self._caller = members is not None, caller

    def spread_over(self, mesh: Mesh | None, x: Any = None) -> None:
        self._model, self._placement = place(self._model, mesh, None, self._caller)
        if x is not None and self._placement.is_distributed and not is_same_everywhere(x):
            raise ValueError(
                f"{self._caller}: on a mesh of several processes x must be the same in each, got "
                "different rows. For this process's own rows, pass a mesh of jax.local_devices()"
            )

    def by_batch(self, x: Any, most: int, first_row: int = 0) -> Iterator[Any]:
        """The result for each batch. Large rows make smaller batches. The last may be padded."""
        x, rows = self._placement.adopt(x), count_rows(x)
        traced = functools.cache(functools.partial(self._fingerprint, x))
        size = _size_for(min(rows, most), most, traced, x)
        plan = self._plan(traced(size), like_rows(x, size))
        most = min(most, max(_MAX_ELEMENTS * size // self._footprint(plan, traced(size)), 1))
        most = min(most, _rows_that_fit(traced(size), x, size) * self._placement.shards)
        for start in range(0, rows, most):
            count = min(rows - start, most)
            size = _size_for(count, most, traced, x, least=most // 4 if start else 0)
            batch = self._placement.put_rows(take_rows(x, start, count, size))
            yield self._run(plan, traced(size), batch, first_row + start)

    def __call__(self, x: Any) -> Any:
        fingerprint = self._fingerprint(x, count_rows(x))
        return self._run(self._plan(fingerprint, like_rows(x, count_rows(x))), fingerprint, x, 0)

    @functools.cached_property
    def _flat(self) -> FlatModel:
        return FlatModel(self._model, _at_the_mean if self._method == "mean" else _evaluate)

    def _fingerprint(self, x: Any, rows: int) -> Fingerprint:
        """Of the output, and of the distribution that any likelihood makes of it."""
        likelihood = self._likelihood

        def call(model: nnx.Module, x: Any) -> tuple[Any, Any]:
            output = run_model(model, x, jax.random.key(0))[0]
            if likelihood is None:
                return output, None
            d = apply_likelihood(likelihood, output)
            if d.batch_shape[:1] != (count_rows(x),):
                raise ValueError(
                    f"{self._caller}: the batch shape of what likelihood returns must start with "
                    f"the {count_rows(x)} rows of its input, got {d.batch_shape}"
                )
            if _runs_own_code(d):  # What pooling asks of it must show in the trace.
                _ = d.entropy() if is_over_classes(d) else (d.mean(), d.variance())
            return output, d.broadcast_to(d.batch_shape)

        with self._placement.active():
            return Fingerprint(call, self._flat, like_rows(x, rows))

    def _plan(self, fingerprint: Fingerprint, x: Any) -> Plan:
        by_moments = self._method == "moments"
        if self._method == "auto":
            width = sum(math.prod(y.shape[1:]) for y in jax.tree.leaves(fingerprint.output[0]))
            by_moments = has_cheap_moments(self._one, width)
        is_random = not by_moments and self._method != "mean" and self._uses_key(fingerprint, x)
        if is_random or self._key is not None:
            self._key = as_key(self._key, self._caller)
        members, count = self.members if self._by_member else None, self._count if is_random else 1
        return Plan(by_moments, self._correlated, members, count, self._placement)

    def _uses_key(self, fingerprint: Fingerprint, x: Any) -> bool:
        """A model may take a key or hold a stream for training alone, as for its dropout."""
        if holds(self._one, Bayesian) or not draws_anything(self._one):
            return draws_anything(self._one)

        def output(key: Array, x: Any) -> Any:
            model = self._flat.build(self._flat.arrays)
            return run_model(model[0] if self._by_member else model, x, key)[0]

        def is_used() -> bool:
            with self._placement.active():
                jaxpr = jax.make_jaxpr(output)(jax.random.key(0), x)
            return 0 in dependencies(jaxpr, range(len(jaxpr.out_avals)))[0]

        return fingerprint.remembered(("uses key", self._by_member), is_used)

    def _footprint(self, plan: Plan, fingerprint: Fingerprint) -> int:
        """How many numbers of output the program holds at a time."""
        output, distribution = fingerprint.output
        draws = POINTS if plan.by_moments else 1
        if not is_over_classes(distribution):
            draws *= plan.total
        return max(draws * sum(y.size for y in jax.tree.leaves(output)), 1)

    def _run(self, plan: Plan, fingerprint: Fingerprint, x: Any, first_row: int) -> Any:
        model, likelihood, placement = self._flat, self._likelihood, self._placement

        def program(*args: Any) -> Any:
            draws = Draws(plan, model, *args)
            if likelihood is None:
                return draws.stacked()
            return pool_draws(draws, likelihood, fingerprint.output[1])

        given = jax.random.key(0) if self._key is None else self._key
        key = None if plan.by_moments else placement.replicate(given)
        with placement.active():
            result = fingerprint.call(plan, program, model.arrays, x, key, np.uint32(first_row))
        return placement.fetch(result)


def _evaluate(model: nnx.Module) -> None:
    model.eval()
    model.set_attributes(share_masks=True, raise_if_not_found=False)


def _at_the_mean(model: nnx.Module) -> None:
    model.eval()
    model.set_attributes(use_mean=True, raise_if_not_found=False)


def _runs_own_code(d: Distribution) -> bool:
    """Whether it is, or holds, a distribution of the user's own class."""

    def is_own(x: Any) -> bool:
        return isinstance(x, Distribution) and not type(x).__module__.startswith("probjax.")

    return any(map(is_own, jax.tree.leaves(d, is_own)))


def _rows_that_fit(fingerprint: Fingerprint, x: Any, size: int) -> int:
    """How many have activations that are small enough, if the rows are independent."""
    if fingerprint.largest_array <= _MAX_ELEMENTS:
        return sys.maxsize
    sizes = fingerprint.remembered("sizes", lambda: _row_sizes(fingerprint, x, size))
    return sys.maxsize if sizes is None else max(_MAX_ELEMENTS // sizes.activations, 1)


def _row_sizes(fingerprint: Fingerprint, x: Any, size: int) -> RowSizes | None:
    return row_sizes(lambda x: (fingerprint.at_mean(x), {}, {}), like_rows(x, size))


def _size_for(
    rows: int, most: int, traced: Callable[[int], Fingerprint], x: Any, least: int = 0
) -> int:
    """The size to pad that many rows to: their own, unless padding is sure to change nothing."""
    size = min(padded_size(max(rows, least)), most)
    if size > rows and not internals.is_transforming():
        with contextlib.suppress(Exception):  # Whatever a model raises for another size.
            fingerprint = traced(size)
            padded = fingerprint.remembered("padding", lambda: _row_formula(fingerprint, x, size))
            # A trace at one size does not show what Python code does with another.
            if padded is not None and padded == formula(fingerprint.at_mean, like_rows(x, rows)):
                return size
    return rows


def _row_formula(fingerprint: Fingerprint, x: Any, size: int) -> list[Any] | None:
    is_rowwise = _ignores_padding(fingerprint, x, size)
    return formula(fingerprint.at_mean, like_rows(x, size)) if is_rowwise else None


def _ignores_padding(fingerprint: Fingerprint, x: Any, size: int) -> bool:
    """Whether each row's result depends on no other row, nor on how many there are."""
    f = fingerprint.at_mean
    if not (fingerprint.is_transparent and _row_sizes(fingerprint, x, size)):
        return False
    # Noise is numbered from its first entry on, so rows keep theirs only along the first axis.
    shapes = zip(noise_shapes(f, x, 2), noise_shapes(f, x, 3), strict=True)
    is_numbered = jax.threefry_partitionable.value
    return all(a == b or (a[1:] == b[1:] and is_numbered) for a, b in shapes)
