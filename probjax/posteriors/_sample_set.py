from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import as_key, is_traced
from probjax.posteriors._posterior import WeightPosterior, Weights, as_weights


class SampleSet(WeightPosterior):
    """An empirical posterior: equally likely draws of the weights, such as those of MCMC.

    >>> float(SampleSet({"w": jnp.array([1.0, 2.0, 6.0])}).mean()["w"])
    3.0

    Args:
        draws: Arrays by name, with a row for each draw. One with a single row is shared by all.
    """

    draws: Weights

    def __post_init__(self) -> None:
        self._set(draws=as_weights(self.draws, "SampleSet: draws"))
        shapes = {name: x.shape for name, x in self.draws.items()}
        rows = {shape[0] if shape else 0 for shape in shapes.values()}
        if 0 in rows or len(rows - {1}) > 1:
            raise ValueError(
                f"SampleSet: draws must have one row, or a row for each draw, got shapes {shapes}"
            )

    def __len__(self) -> int:
        return max(map(len, self.draws.values()))

    def mean(self) -> Weights:
        return {name: x.mean(0) for name, x in self.draws.items()}

    def stddev(self) -> Weights:
        return {name: x.std(0) for name, x in self.draws.items()}

    def sample(self, key: Array) -> Weights:
        index = jax.random.randint(as_key(key, "SampleSet.sample"), (), 0, len(self))
        return take_draw(self.draws, index)

    def at(self, index: int | Array) -> Weights:
        """The draw in row ``index``, which may be traced."""
        if not is_traced(index) and not -len(self) <= index < len(self):
            raise IndexError(f"SampleSet has {len(self)} draws, got index {index}")
        return take_draw(self.draws, index)

    def map(self, f: Callable[..., Any], *args: Any) -> Any:
        """``f(draw, *its rows of args)`` for each draw, stacked, as ``Ensemble.map``."""
        return map_over_draws(f, self.draws, args, suits_vmap(self.draws))


def take_draw(draws: Any, index: int | Array) -> Any:
    """One row of a tree of arrays, each with a row for each draw or one for all."""
    return jax.tree.map(lambda x: jnp.asarray(x)[index if len(x) > 1 else 0], draws)


def map_over_draws(f: Callable[..., Any], draws: Any, args: Any, vectorize: bool) -> Any:
    """``f(draw, *its rows of args)`` for each row of such a tree, by ``vmap`` or by a loop."""
    leaves, structure = jax.tree.flatten(draws)
    count = max(map(len, leaves))
    own = {i: x for i, x in enumerate(leaves) if len(x) == count}

    def one(rows: tuple[dict[int, Array], Any]) -> Any:
        draw = (rows[0][i] if i in own else x[0] for i, x in enumerate(leaves))
        return f(jax.tree.unflatten(structure, draw), *rows[1])

    return jax.vmap(one)((own, args)) if vectorize else jax.lax.map(one, (own, args))


def suits_vmap(draws: Any) -> bool:
    """False for convolutions on a CPU, which become slow grouped ones if their kernel is mapped."""
    is_dense = all(x.ndim <= 3 or len(x) == 1 for x in jax.tree.leaves(draws))
    return is_dense or jax.default_backend() != "cpu"
