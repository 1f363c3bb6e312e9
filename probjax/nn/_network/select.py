"""Chooses which parameters of a model become random, or are trained, transformed or penalised."""

import fnmatch
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
from flax import nnx

from probjax.nn._equinox.mirror import is_equinox
from probjax.nn._network.blueprint import Leaf
from probjax.nn._network.state import variables_of

_Path: TypeAlias = tuple[Any, ...]


def choose(
    model: nnx.Module, candidates: list[Leaf], select: Any, caller: str = "bayesianize"
) -> list[Leaf]:
    """The candidates that ``select`` picks. An item that picks none is a typo, and raises."""
    shared = nnx.find_duplicates(model)
    names: set[str] = set()
    for item in items_of(select):
        test = as_predicate(item, f"{caller}: select")
        picked = {
            leaf.name
            for leaf in candidates
            if any(test(path, leaf.variable) for path in aliases(leaf.path, shared))
        }
        if not picked:
            raise ValueError(
                f"{caller}: select must choose at least one of the model's parameters "
                f"{[leaf.name for leaf in candidates]}, got {item!r}"
            )
        names |= picked
    return [leaf for leaf in candidates if leaf.name in names]


def items_of(select: Any) -> list[Any]:
    """The selectors in a list of them, at any depth."""
    is_list = isinstance(select, list | tuple) and select
    return [item for part in select for item in items_of(part)] if is_list else [select]


def aliases(path: _Path, shared: list[list[_Path]]) -> Iterator[_Path]:
    """Every path to a variable: it, or a module above it, may be held in several places."""
    yield path
    for group in shared:
        for own, other in itertools.permutations(group, 2):
            if path[: len(own)] == own:
                yield other + path[len(own) :]


def as_predicate(select: Any, subject: str) -> Callable[[_Path, Any], bool]:
    """A test of a variable and its path, from any of the forms that ``bayesianize`` accepts."""
    if isinstance(select, str):
        pattern = f"*/{select.replace('.', '/')}/*"
        return lambda path, _: fnmatch.fnmatchcase(f"/{'/'.join(map(str, path))}/", pattern)
    if isinstance(select, nnx.Module):
        held = set(map(id, variables_of(select).values()))
        return lambda _, variable: id(variable) in held
    if isinstance(select, nnx.Variable):
        return lambda _, variable: variable is select
    if is_equinox(select):
        arrays = set(map(id, jax.tree.leaves(select)))
        return lambda _, variable: id(variable.get_raw_value()) in arrays
    # Flax reads the string in `nnx.Not("encoder")` as a tag, which would leave nothing out.
    if isinstance(select, nnx.WithTag):
        return nnx.Any(select, as_predicate(select.tag, subject))
    if isinstance(select, nnx.Not):
        return nnx.Not(as_predicate(select.predicate, subject))
    if isinstance(select, nnx.All | nnx.Any):
        return type(select)(*(as_predicate(part, subject) for part in select.predicates))
    try:
        return nnx.filterlib.to_predicate(select)
    except (TypeError, ValueError):
        raise TypeError(
            f"{subject} must be a name, a submodule, an NNX filter or a list of those, "
            f"got {select!r}"
        ) from None
