from collections.abc import Callable
from typing import Any, Self

import jax
from jax import Array

from probjax._checks import as_key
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
        return self.at(jax.random.randint(as_key(key, "SampleSet.sample"), (), 0, len(self)))

    def at(self, index: int | Array) -> Weights:
        """The draw in row ``index``, which may be traced."""
        return {name: x[index if len(x) > 1 else 0] for name, x in self.draws.items()}

    def map(self, f: Callable[..., Any], *args: Any, vectorize: bool | None = None) -> Any:
        """``f(draw, *its rows of args)`` for each draw, stacked, as ``Ensemble.map``."""
        own = {name: x for name, x in self.draws.items() if len(x) == len(self)}
        shared = {name: x[0] for name, x in self.draws.items() if name not in own}
        if vectorize is None:  # Mapped over its kernel, a convolution becomes a grouped one.
            vectorize = jax.default_backend() != "cpu" or all(x.ndim <= 3 for x in own.values())

        def one(rows: tuple[Weights, tuple[Any, ...]]) -> Any:
            return f(shared | rows[0], *rows[1])

        return jax.vmap(one)((own, args)) if vectorize else jax.lax.map(one, (own, args))

    def _as_samples(self) -> Self:
        return self
