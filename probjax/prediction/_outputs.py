"""Draws of a model's output, shaped ``(draws, rows, ...)``, by every method of prediction."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from probjax._checks import as_key, check_choice, check_count
from probjax._devices import Placement, map_draws, map_rows
from probjax.data import count_rows
from probjax.nn import holds_members, members_of, output_points, place, takes_key, variables_of
from probjax.prediction._forward import check_model, run_model

# At which the likelihood is averaged over the moments of the output of a model, and of a member.
_POINTS, _MEMBER_POINTS = 256, 64


class OutputSampler:
    """A model in evaluation mode, as a function from a batch to draws of its output.

    Attributes:
        members: How many models the draws come from: one after another, and as many from each.
    """

    def __init__(
        self,
        model: nnx.Module,
        key: Array | None,
        method: str,
        num_samples: int,
        correlated: bool,
        caller: str,
    ) -> None:
        check_model(model, caller)
        check_choice(method, ("sample", "moments", "mean"), "method", caller)
        check_count(num_samples, "num_samples", caller)
        self.model = nnx.clone(model)
        self.model.eval()
        if method == "mean":
            self.model.set_attributes(use_mean=True, raise_if_not_found=False)
        members = members_of(model)
        one, self.members = (model, 1) if members is None else (members.members, len(members))
        if method != "sample" and holds_members(one):
            raise ValueError(
                f"{caller}: for method={method!r} a sample set or an Ensemble must be the "
                f"outermost module, got one inside a {type(model).__name__}. Use "
                "method='sample', or make an ensemble of whole models"
            )
        if method != "sample" or not _draws_anything(one):
            key, num_samples = jax.random.key(0) if key is None else key, 1
        self._keys = jax.random.split(as_key(key, caller), -(-num_samples // self.members))
        self.method, self._correlated, self.placement = method, bool(correlated), Placement()

    def spread_over(self, mesh: Mesh | None) -> None:
        self.model, self.placement = place(self.model, mesh, None, "predict")
        self._keys = self.placement.replicate(self._keys)

    def batches(self, x: Any, size: int) -> Iterator[Any]:
        """The rows of ``x`` in order, ``size`` at a time."""
        x = self.placement.adopt(x)
        for start in range(0, count_rows(x), size):
            yield jax.tree.map(operator.itemgetter(slice(start, start + size)), x)

    def __call__(self, x: Any) -> Any:
        placement = self.placement
        with placement.active():
            x = placement.put_rows(x)
            if self.method == "moments":
                outputs = _points(*nnx.split(self.model), x, self._correlated, placement)
            else:
                outputs = _draws(*nnx.split(self.model), x, self._keys, placement)
        return placement.fetch(outputs)


def _draws_anything(model: nnx.Module) -> bool:
    has_streams = any(isinstance(v, nnx.RngState) for v in variables_of(model).values())
    return has_streams or takes_key(model)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=4)
def _draws(graphdef: Any, state: nnx.State, x: Any, keys: Array, placement: Placement) -> Any:
    """The output for each member and key."""

    def of_one(model: nnx.Module, keys: Array) -> Any:
        return map_draws(lambda x, key: run_model(nnx.clone(model), x, key)[0], x, keys, placement)

    def of_member(member: nnx.Module, index: Array) -> Any:
        return of_one(member, jax.vmap(jax.random.fold_in, (0, None))(keys, index))

    model = nnx.merge(graphdef, state, copy=True)
    if (members := members_of(model)) is None:
        return of_one(model, keys)
    return _joined(members.map(of_member, jnp.arange(len(members))))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _points(graphdef: Any, state: nnx.State, x: Any, correlated: bool, placement: Placement) -> Any:
    """Stand-ins for draws of the output, from its moments."""

    def points(state: nnx.State, x: Any) -> Any:
        model = nnx.merge(graphdef, state, copy=True)
        if (members := members_of(model)) is None:
            return output_points(model, x, correlated, _POINTS)[0]
        return _joined(members.map(lambda m: output_points(m, x, correlated, _MEMBER_POINTS)[0]))

    return map_rows(points, state, x, placement)


def _joined(outputs: Any) -> Any:
    """One axis of draws, from one of members and one of each member's draws."""
    return jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), outputs)
