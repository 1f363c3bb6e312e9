"""The log-posterior as the samplers want it: a function of one flat vector."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._jaxpr import Traced
from probjax.inference._log_posterior import LogPosterior
from probjax.posteriors import Weights

# MCLMC is undefined in one dimension and mixes badly in two. Standard normals make up the rest.
_MIN_SIZE = 8
_JITTER = 0.5  # Of the starting points, in standard deviations of each array.


@dataclasses.dataclass(frozen=True)
class Target:
    """The density to sample from, on all rows or on a minibatch.

    Attributes:
        order: The rows in the order in which minibatches take them, or ``None`` for a full batch.
    """

    posterior: LogPosterior
    order: np.ndarray | None
    batch_size: int

    @classmethod
    def of(cls, posterior: LogPosterior, batch_size: int | None, key: Array) -> Self:
        if batch_size is None or batch_size >= posterior._num_rows:
            return cls(posterior, None, posterior._num_rows)
        order = _generator(key).permutation(posterior._num_rows).astype(np.int32)
        return cls(posterior, order, batch_size)

    @property
    def size(self) -> int:
        """The number of random weights, which come first in a position."""
        return sum(w.size for w in self.posterior.position.values())

    def starting_points(self, count: int, key: Array) -> np.ndarray:
        """The model's weights for the first chain, and with noise for the others."""
        weights = self.posterior.position
        spreads = {name: np.full(w.shape, np.std(np.asarray(w))) for name, w in weights.items()}
        center, spread = self._flatten(weights), self._flatten(spreads)
        noise = _generator(key).standard_normal((count, center.size), center.dtype)
        noise[0] = 0
        return center + _JITTER * spread.astype(center.dtype) * noise

    def weights(self, positions: Any) -> Weights:
        """The arrays by name, with any leading axes that ``positions`` has."""
        arrays, start = {}, 0
        for name, like in self.posterior.position.items():
            part, start = positions[..., start : start + like.size], start + like.size
            arrays[name] = part.reshape(*positions.shape[:-1], *like.shape).astype(like.dtype)
        return arrays

    def after(self, cursor: Array) -> Array:
        """Where the next minibatch starts.

        Batches go round one fixed order, so the errors of their gradients cancel over each epoch.
        """
        return (cursor + self.batch_size) % self.posterior._num_rows

    def traced(self) -> Callable[[Array, Array], Array]:
        """The log-density of a position and a cursor. Call this outside the loop that uses it.

        What depends on neither, such as a frozen backbone on a full batch, is then done only once.
        """
        example = self._flatten(self.posterior.position), np.int32(0)
        return Traced.of(self._log_density, *example).hoisted()

    def _flatten(self, weights: Mapping[str, Any]) -> np.ndarray:
        flat = np.concatenate([np.asarray(w).ravel() for w in weights.values()])
        return np.pad(flat, (0, max(0, _MIN_SIZE - flat.size)))

    def _log_density(self, position: Array, cursor: Array) -> Array:
        posterior = self.posterior
        if self.order is not None:
            places = (cursor + jnp.arange(self.batch_size)) % len(self.order)
            posterior = posterior._on_rows(jnp.asarray(self.order)[places])
        total = posterior(self.weights(position)) - jnp.square(position[self.size :]).sum() / 2
        return total.astype(position.dtype)


def _generator(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
