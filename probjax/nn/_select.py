"""Chooses which parameters of a model become random."""

import fnmatch
from collections.abc import Callable
from typing import Any

from flax import nnx

from probjax.nn._state import variables_of


def selector(select: Any) -> Callable[[tuple[Any, ...], Any], bool]:
    """A test of a variable and its path, from any of the forms that ``bayesianize`` accepts."""
    if isinstance(select, str):
        pattern = f"*/{select.replace('.', '/')}/*"
        return lambda path, _: fnmatch.fnmatchcase(f"/{'/'.join(map(str, path))}/", pattern)
    if isinstance(select, nnx.Module):
        return selector([v for v in variables_of(select).values() if isinstance(v, nnx.Variable)])
    if isinstance(select, nnx.Variable):
        return lambda _, variable: variable is select
    if isinstance(select, list | tuple):
        tests = [selector(item) for item in select]
        return lambda path, variable: any(test(path, variable) for test in tests)
    try:
        return nnx.filterlib.to_predicate(select)
    except (TypeError, ValueError):
        raise TypeError(
            "bayesianize: select must be a name, a submodule, an NNX filter or a list of those, "
            f"got {select!r}"
        ) from None
