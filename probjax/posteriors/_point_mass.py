from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from probjax.moments import MuVar
from probjax.posteriors._posterior import WeightPosterior, Weights, as_weights


class PointMass(WeightPosterior):
    """A point estimate, such as the maximum a posteriori (MAP) weights: every draw is ``loc``."""

    loc: Weights

    def __post_init__(self) -> None:
        self._set(loc=as_weights(self.loc, "PointMass: loc"))

    def mean(self) -> Weights:
        return self.loc

    def stddev(self) -> Weights:
        return jax.tree.map(jnp.zeros_like, self.loc)

    def sample(self, key: Array) -> Weights:
        return self.loc

    def _factors(self) -> tuple[dict[str, MuVar], Callable[[Weights], Weights]]:
        return {name: MuVar._of(w, None) for name, w in self.loc.items()}, dict
