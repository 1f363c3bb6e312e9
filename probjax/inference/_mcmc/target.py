"""The log-posterior as the samplers want it: a function of one flat vector."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._jaxpr import Traced, cached_jit
from probjax.inference._log_posterior import LogPosterior
from probjax.posteriors import Weights

# MCLMC is undefined in one dimension and mixes badly in two. Standard normals make up the rest.
_MIN_SIZE = 8
_JITTER = 0.5  # Of the starting points, in standard deviations of each array.


class Target:
    """The density to sample from, on all rows or on a minibatch.

    Attributes:
        size: The number of random weights, which come first in a position.
        log_density: A function of a position, and of the cursor at which a minibatch starts.
    """

    def __init__(self, posterior: LogPosterior, batch_size: int | None, key: Array) -> None:
        self.posterior, rows = posterior, posterior._num_rows
        self.size = sum(w.size for w in posterior.position.values())
        self.batch_size = min(batch_size or rows, rows)
        self._order = _generator(key).permutation(rows) if self.batch_size < rows else None
        self.log_density = _hoisted(
            self._log_density, self._flatten(posterior.position), np.int32(0)
        )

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

    def _flatten(self, weights: Mapping[str, Any]) -> np.ndarray:
        flat = np.concatenate([np.asarray(w).ravel() for w in weights.values()])
        return np.pad(flat, (0, max(0, _MIN_SIZE - flat.size)))

    def _log_density(self, position: Array, cursor: Array) -> Array:
        posterior = self.posterior
        if self._order is not None:
            places = (cursor + jnp.arange(self.batch_size)) % len(self._order)
            posterior = posterior._on_rows(jnp.asarray(self._order)[places])
        total = posterior(self.weights(position)) - jnp.square(position[self.size :]).sum() / 2
        return total.astype(position.dtype)


def _hoisted(f: Callable[..., Array], *example: Any) -> Callable[..., Array]:
    """``f``, with all that its arguments do not change computed now, such as a frozen backbone."""
    found = []

    def fixed_values() -> list[Array]:
        found.append(Traced.of(f, *example).hoisted())
        return list(found[-1].captured.values())

    @jax.jit  # So it is differentiated once, however many gradients the programs take.
    def rest(values: list[Array], *args: Any) -> Array:
        return found[-1](*args, captured=values)

    return functools.partial(rest, cached_jit(fixed_values)())


def _generator(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
