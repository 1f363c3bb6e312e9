"""Several models of one architecture, held as one."""

import dataclasses
import functools
import inspect
import operator
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from probjax._checks import as_key, is_traced
from probjax._promotion import standard_promotion_in_methods
from probjax.losses import Losses
from probjax.nn._bayesian.members import HasMembers
from probjax.nn._network.adapters import adapt
from probjax.nn._network.attributes import cache_holders
from probjax.nn._network.blueprint import Leaf, leaves_of, map_arrays
from probjax.nn._network.collect import call_layer
from probjax.nn._network.graph_module import GraphModule
from probjax.nn._network.parents import as_parent
from probjax.nn._network.reports import Reporter, kl_holders, report
from probjax.nn._network.reuse import Pinnable
from probjax.nn._network.signature import signature_of, takes_key, with_key
from probjax.nn._network.state import (
    Fixed,
    call_on_copy,
    modules_of,
    seeded,
    track_updates,
    variables_of,
    write,
)
from probjax.posteriors import Weights, map_over_draws, suits_vmap, take_draw


@standard_promotion_in_methods
class Ensemble(GraphModule, HasMembers, Reporter, Pinnable):
    """A deep ensemble (Lakshminarayanan, Pritzel and Blundell 2017): an equal mixture of models.

    ``elbo`` trains all the members at once, each on its own loss, and ``predict`` pools them all.
    A direct call runs one member, drawn by the key, as a Bayesian model runs one set of weights.

    >>> ensemble = Ensemble(nnx.Linear(3, 2, rngs=nnx.Rngs(seed)) for seed in range(5))
    >>> ensemble.map(lambda member: member(jnp.ones((8, 3)))).shape
    (5, 8, 2)

    Args:
        models: Plain or stochastic modules that differ only in their arrays. They are copied.
            Give them different seeds. ``len``, indexing and iteration give them back.
        vectorize: Whether ``map`` uses ``vmap`` or a compiled loop. By default ``vmap``, except for
            convolutions on a CPU, which it makes slower.
        params: For each member, what ``bayesianize`` takes as ``params``. With these, ``models``
            may be one Linen module or function, which all members share.

    Attributes:
        members: One module, in which every array has a leading axis that runs over the members.
            In an ensemble of MCMC draws, it has size 1 for the arrays that all of them share.
    """

    def __init__(
        self, models: Any, *, vectorize: bool | None = None, params: Iterable[Any] | None = None
    ) -> None:
        models = _as_modules(models, params)
        _check_members(models)
        self.members = _stacked(models)
        self.vectorize = vectorize
        if _are_clones(models):
            warnings.warn(
                f"Ensemble: all {len(models)} models have the same weights and draw nothing, so "
                "they will never disagree. Build each from a seed of its own",
                stacklevel=2,
            )

    @classmethod
    def _of_draws(cls, model: nnx.Module, draws: Weights) -> "Ensemble":
        """``model`` with each row of ``draws`` in place of those arrays. The rest are shared."""

        def stacked(leaf: Leaf) -> Array:
            return jnp.asarray(draws.get(leaf.name, leaf.value), leaf.value.dtype)

        ensemble = cls([model])
        ensemble.members = map_arrays(stacked, ensemble.members)
        return ensemble

    def map(self, f: Callable[..., Any], *args: Any) -> Any:
        """``f(member, *its rows of args)`` for each member, stacked.

        What ``f`` does to a member's statistics, as by a call in training mode, is kept.

        Args:
            f: Is traced once, so it cannot look at values in Python.
            args: Pytrees of arrays with a row for each member. What all members share, ``f`` should
                close over.
        """
        graphdef, state = nnx.split(self.members)

        def one(state: nnx.State, *args: Any) -> Any:
            return call_on_copy(f, nnx.merge(graphdef, state), *args)

        is_dense = suits_vmap(nnx.filter_state(state, (nnx.Param, Fixed)))
        vectorize = is_dense if self.vectorize is None else self.vectorize
        results, updates = map_over_draws(one, state, args, vectorize)
        write(self.members, updates)
        return results

    def __call__(self, *args: Any, key: Array, **kwargs: Any) -> tuple[Any, Losses]:
        """The output and losses of one member, drawn at random."""
        choice_key, stream_key, key = jax.random.split(as_key(key, "an Ensemble"), 3)
        choice_key = choice_key if self._pinned_key is None else self._pinned_key
        index = jax.random.randint(choice_key, (), 0, len(self))
        member, stacked = self._member(index), variables_of(self.members)
        changes = track_updates(member)
        with seeded(member, stream_key) as stand_in, as_parent(self):
            output, losses = call_layer(stand_in, args, key, **kwargs)

        def put(old: Array, new: Array) -> Array:
            return jnp.broadcast_to(old, (len(self), *old.shape[1:])).at[index].set(new)

        updates = {
            path: jax.tree.map(put, stacked[path], variable)
            for path, variable in changes().items()  # What `sow` appends is a log, and not state.
            if len(jax.tree.leaves(stacked.get(path))) == len(jax.tree.leaves(variable))
        }
        write(self.members, updates)
        return output, report(losses, self)

    @property
    def init_cache(self) -> Callable[..., None]:
        """The members' ``init_cache``, or else that of each module in them that has one."""
        if not cache_holders(self.members):
            raise AttributeError(f"no module in {self} has an init_cache")

        def init_cache(*args: Any, **kwargs: Any) -> None:
            members = list(self)
            for module in (module for member in members for module in cache_holders(member)):
                module.init_cache(*args, **kwargs)
            self.members = _stacked(members)

        return init_cache

    def __len__(self) -> int:
        return max(x.shape[0] for x in jax.tree.leaves(nnx.state(self.members)))

    def __getitem__(self, index: int) -> Any:
        """A copy of one member."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Ensemble has {len(self)} members, got index {index}")
        return self._member(index)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    @property
    def _call_signature(self) -> inspect.Signature:
        return with_key(signature_of(self.members))

    @property
    def _has_weight_kl(self) -> bool:
        return bool(kl_holders(self.members))

    def _weight_kl(self, key: Array | None) -> Array:
        """What a call reports on average."""
        return self.map(lambda m: sum(b._weight_kl(key) for b in kl_holders(m).values())).mean()

    @property
    def _needs_pin(self) -> bool:
        return self._pinned_key is None

    def _member(self, index: int | Array) -> Any:
        graphdef, state = nnx.split(self.members)
        return nnx.merge(graphdef, take_draw(state, index))

    def _members(self) -> "Ensemble":
        return self

    def __repr__(self) -> str:
        return f"Ensemble({len(self)} of {type(self.members).__name__})"

    __str__ = __repr__


def separate_members(model: nnx.Module) -> None:
    """Gives each member of any ensemble in ``model`` its own arrays, so that they train apart."""
    for ensemble in modules_of(model, Ensemble):
        count, (graphdef, state) = len(ensemble), nnx.split(ensemble.members)
        if any(len(x) < count for x in jax.tree.leaves(state)):
            own = jax.tree.map(lambda x, n=count: x.repeat(n // len(x), 0), state)
            ensemble.members = nnx.merge(graphdef, own)


def _stacked(models: list[Any]) -> Any:
    columns = zip(*(jax.tree.leaves(nnx.state(model)) for model in models), strict=True)
    graphdef, state = nnx.split(models[0])
    stacked = jax.tree.unflatten(jax.tree.structure(state), map(jnp.stack, columns))
    return nnx.merge(graphdef, stacked)


def _as_modules(models: Any, params: Any) -> list[Any]:
    is_one = callable(models) or not isinstance(models, Iterable)
    if params is None:
        if is_one:
            raise TypeError(
                "Ensemble: models must be a list of NNX modules or Equinox modules, or one Linen "
                f"module or function with a list of params, got a {type(models).__name__}"
            )
        return [adapt(model, None, "Ensemble") if callable(model) else model for model in models]
    if isinstance(params, Mapping) or not isinstance(params, Iterable):
        raise TypeError(
            "Ensemble: params must be a list with those of each member, "
            f"got a {type(params).__name__}"
        )
    params = list(params)
    models = [models] * len(params) if is_one else list(models)
    if len(models) != len(params):
        raise ValueError(
            f"Ensemble: params must have an entry for each of the {len(models)} models, "
            f"got {len(params)}"
        )
    return [adapt(*pair, "Ensemble") for pair in zip(models, params, strict=True)]


def _check_members(models: list[Any]) -> None:
    for i, model in enumerate(models):
        if not isinstance(model, nnx.Module) or isinstance(model, Ensemble):
            raise TypeError(
                f"Ensemble: models[{i}] must be an NNX module other than an Ensemble, "
                f"got {type(model).__name__}"
            )
    if not models or not (first := _layout(models[0])):
        raise ValueError(f"Ensemble: models must hold a module with arrays, got {models}")
    for i, model in enumerate(models[1:], 1):
        own = _layout(model)
        if name := next((n for n in first | own if first.get(n) != own.get(n)), None):
            raise ValueError(
                f"Ensemble: models must have arrays of the same shapes, but {name!r} is "
                f"{first.get(name, 'absent')} in models[0] and {own.get(name, 'absent')} in "
                f"models[{i}]"
            )
        if not _alike(nnx.graphdef(models[0]), nnx.graphdef(model)):
            raise ValueError(
                f"Ensemble: models must differ only in their arrays, but models[{i}] has other "
                "layers, functions or settings than models[0], or is in another mode"
            )


def _are_clones(models: list[Any]) -> bool:
    """Whether training would keep the models equal, as it does those of ``[model] * 5``."""
    first, *others = (nnx.state(model) for model in models)
    if not others or is_traced((first, others)):
        return False
    if takes_key(models[0]) or jax.tree.leaves(nnx.state(models[0], nnx.RngState)):
        return False
    return all(_alike(jax.tree.leaves(first), jax.tree.leaves(other)) for other in others)


def _layout(model: nnx.Module) -> dict[str, str]:
    kinds = {leaf.name: jax.typeof(leaf.value) for leaf in leaves_of(variables_of(model))}
    return {name: f"{kind.dtype}{list(kind.shape)}" for name, kind in kinds.items()}


def _alike(a: Any, b: Any) -> bool:
    """Equality, under which two runs of one ``lambda`` expression give the same function."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    if (parts := _parts(a)) is not None:
        return _alike(parts, _parts(b))
    return bool(np.array_equal(a, b) if hasattr(a, "__array__") else a == b)


def _parts(x: Any) -> list[Any] | None:
    if isinstance(x, types.FunctionType):
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return [x.__code__, x.__defaults__, x.__kwdefaults__, [c for c in cells if c is not x]]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return [getattr(x, field.name) for field in dataclasses.fields(x) if field.compare]
    return list(x.items()) if isinstance(x, Mapping) else None
