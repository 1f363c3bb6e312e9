"""Freezing: finds the arrays that ``trainable=`` leaves out, by the user's own names for them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
from flax import nnx

from probjax.nn._bayesian.ensemble import Ensemble
from probjax.nn._bayesian.module import Bayesian
from probjax.nn._network.adapters import LinenModel
from probjax.nn._network.attributes import set_modes
from probjax.nn._network.blueprint import leaves_of
from probjax.nn._network.modes import with_running_averages
from probjax.nn._network.select import aliases, as_predicate, items_of
from probjax.nn._network.state import is_trainable, outermost, variables_of

_Path: TypeAlias = tuple[Any, ...]
_Flag: TypeAlias = tuple[_Path, str, Any]


@dataclasses.dataclass(frozen=True)
class Freezing:
    """The part of a model that training leaves as it is.

    Attributes:
        paths: Those of the frozen parameters and batch statistics.
        flags: The path, name and value of each attribute that has a layer use those statistics.
    """

    paths: frozenset[_Path] = frozenset()
    flags: tuple[_Flag, ...] = ()

    @classmethod
    def of(cls, model: nnx.Module, trainable: Any, caller: str) -> "Freezing":
        """All of ``model`` that the selector ``trainable`` does not pick. ``None`` picks all."""
        if trainable is None:
            return cls()
        stored = variables_of(model)
        variables, modules = _unwrapped(model)
        parameters = [
            own._replace(holders=holders)
            for own in variables
            if (holders := [path for path in own.holders if is_trainable(stored[path])])
        ]
        trained = {
            path
            for item in items_of(trainable)
            for path in _picked(item, parameters, stored, f"{caller}: trainable")
        }
        is_trained = {own.path: trained.issuperset(own.holders) for own in parameters}
        statistics = [own for own in variables if isinstance(own.variable, nnx.BatchStat)]
        kept, flags = _kept_statistics([own.path for own in statistics], is_trained, modules)
        frozen = {path for path, v in stored.items() if isinstance(v, nnx.Param)} - trained
        frozen |= {path for own in statistics if own.path in kept for path in own.holders}
        return cls(frozenset(frozen), tuple(flags))

    def set_on(self, model: nnx.Module) -> None:
        """Has the frozen layers of ``model`` normalize by their running averages."""
        if not (flags := self.flags):
            return
        for prefix, block in outermost(model, lambda m: isinstance(m, Bayesian)).items():
            inside = [flag for flag in flags if _is_under(flag[0], prefix)]
            block._exceptions += tuple((p[len(prefix) :], name, x) for p, name, x in inside)
            flags = tuple(flag for flag in flags if flag not in inside)
        set_modes(model, flags)


class _Own(NamedTuple):
    """A variable as the user wrote it, before ``bayesianize`` or ``Ensemble`` took it in.

    Attributes:
        path: Where it would be if each Bayesian block were its plain model.
        names: Its paths without the wrappers. A tied variable has several.
        holders: The paths of the variables that stand for it, such as a mean and a scale.
    """

    variable: Any
    path: _Path
    names: list[_Path]
    holders: list[_Path]


def _unwrapped(model: nnx.Module) -> tuple[list[_Own], dict[_Path, Any]]:
    """The variables and the modules of ``model``, with those inside blocks and ensembles."""
    shared, modules = nnx.find_duplicates(model), dict(nnx.iter_modules(model))
    wrappers = outermost(model, lambda module: isinstance(module, Bayesian | Ensemble))
    variables = [
        _Own(variable, path, list(aliases(path, shared)), [path])
        for path, variable in variables_of(model).items()
        if not any(_is_under(path, prefix) for prefix in wrappers)
    ]
    for prefix, wrapper in wrappers.items():
        if isinstance(wrapper, Ensemble):
            plain, place = wrapper[0], (*prefix, "members")
            holders = {path: [path] for path in variables_of(plain)}
        else:
            plain, place = wrapper.mean_model(), prefix
            holders = _holders(wrapper, plain)
        inner, its_modules = _unwrapped(plain)
        modules |= {place + path: module for path, module in its_modules.items()}
        for own in inner:
            names = [alias for name in own.names for alias in aliases(prefix + name, shared)]
            held = [place + holder for path in own.holders for holder in holders[path]]
            variables.append(_Own(own.variable, place + own.path, names, held))
    return variables, modules


def _holders(block: Bayesian, plain: nnx.Module) -> dict[_Path, list[_Path]]:
    """For each variable of a block's plain model, the paths of those that stand for it."""
    paths = {leaf.name: leaf.path for leaf in leaves_of(variables_of(plain))}
    holders = collections.defaultdict(list)
    for held in variables_of(block):
        # A field of the posterior that names no array is for all the random weights.
        for name in [step for step in held[1:] if step in paths] or block.priors:
            holders[paths[name]].append(held)
    return holders


def _picked(
    item: Any, parameters: list[_Own], stored: dict[_Path, Any], subject: str
) -> list[_Path]:
    """The paths of the variables that one item of a selector has trained."""
    test, advice = as_predicate(item, subject), ""
    if isinstance(item, nnx.Module | nnx.Variable):
        picked = [path for own in parameters for path in own.holders if test(path, stored[path])]
        picked = picked or [path for own in _copies(item, parameters) for path in own.holders]
        item = f"a {type(item).__name__} that holds none"
        advice = ". Give a part of a model that has been copied, as by Ensemble, by its name"
    else:
        picked = [path for own in _matching(test, parameters) for path in own.holders]
        item = repr(item)
    if not picked:
        names = ["/".join(map(str, own.names[0])) for own in parameters]
        raise ValueError(
            f"{subject} must choose at least one of the model's parameters {names}, "
            f"got {item}{advice}"
        )
    return picked


def _copies(part: Any, parameters: list[_Own]) -> list[_Own]:
    """Those that hold the very arrays of ``part``, as after ``bayesianize``, if that is certain."""
    variables = [part] if isinstance(part, nnx.Variable) else variables_of(part).values()
    arrays = sorted(map(id, jax.tree.leaves(list(filter(is_trainable, variables)))))
    found = [own for own in parameters if set(map(id, jax.tree.leaves(own.variable))) & set(arrays)]
    return found if sorted(map(id, jax.tree.leaves([p.variable for p in found]))) == arrays else []


def _matching(test: Callable[[_Path, Any], bool], parameters: list[_Own]) -> list[_Own]:
    """Those that pass ``test`` under any of their names.

    Some wrappers put a step in front of each, as ``select`` sees too. A test that then tells none
    of them apart was written for the model inside.
    """

    def passing(start: int) -> list[_Own]:
        return [p for p in parameters if any(test(name[start:], p.variable) for name in p.names)]

    start, found = 0, passing(0)
    while len(found) in (0, len(parameters)):
        if {own.names[0][start:-1][:1] for own in parameters} not in ({("params",)}, {("module",)}):
            break
        start += 1
        found = passing(start) or found
    return found


def _kept_statistics(
    statistics: list[_Path], is_trained: dict[_Path, bool], modules: dict[_Path, Any]
) -> tuple[set[_Path], list[_Flag]]:
    """Statistics move only if all the parameters of the smallest part that has any are trained."""
    parts = _ancestors(is_trained)
    frozen_parts = _ancestors(path for path in is_trained if not is_trained[path])
    linen = [prefix for prefix, module in modules.items() if isinstance(module, LinenModel)]

    def is_kept(path: _Path) -> bool:
        for prefix in linen:  # Its statistics are in a tree beside that of its parameters.
            if _is_under(path, prefix):
                path = (*prefix, "params", *path[len(prefix) + 2 :])
        return max(parts & _ancestors([path]), key=len) in frozen_parts

    kept = set(filter(is_kept, statistics))
    still = _ancestors(kept) - _ancestors(set(statistics) - kept)
    flags: list[_Flag] = []
    for path, module in modules.items():
        if path in still and hasattr(module, "use_running_average"):
            flags.append((path, "use_running_average", True))
        if path in still and isinstance(module, nnx.BatchNorm):
            flags.append((path, "__class__", with_running_averages(type(module))))
    for prefix in linen:
        layers = frozenset(path[len(prefix) + 2 : -1] for path in kept if _is_under(path, prefix))
        flags.append((prefix, "_frozen_layers", layers))
    return kept, flags


def _ancestors(paths: Iterable[_Path]) -> set[_Path]:
    return {path[:length] for path in paths for length in range(len(path))}


def _is_under(path: _Path, prefix: _Path) -> bool:
    return path[: len(prefix)] == prefix
