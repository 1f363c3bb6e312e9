"""The interface that modules, prediction and storage rely on."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from probjax._pytree import Pytree
from probjax.distributions import Normal
from probjax.moments import MuVar

Weights: TypeAlias = dict[str, Array]


class WeightPosterior(Pytree):
    """A distribution over a network's weights, which are a dictionary of arrays by name.

    A subclass declares its arrays as annotated fields, and defines ``mean``, ``stddev`` and
    ``sample``. If it also defines ``kl(prior, draw=None)``, variational inference trains them.
    """

    @property
    def is_trainable(self) -> bool:
        """Whether it defines ``kl``, so that optimisers update its arrays."""
        return hasattr(self, "kl")

    def mean(self) -> Weights:
        """The mean of each weight."""
        raise NotImplementedError

    def stddev(self) -> Weights:
        """The marginal standard deviation of each weight."""
        raise NotImplementedError

    def sample(self, key: Array) -> Weights:
        """One joint draw of all the weights."""
        raise NotImplementedError

    def marginals(self) -> dict[str, Normal]:
        """Normals with the mean and standard deviation of each weight."""
        scales = self.stddev()
        # Valid by construction, and too large to check at every step.
        return {n: Normal(w, scales[n], validate_args=False) for n, w in self.mean().items()}

    def _as_samples(self) -> Any:
        """A ``SampleSet``, if the posterior is one: prediction then uses each draw once."""
        return None

    def _factors(self) -> tuple[dict[str, MuVar], Callable[[Weights], Weights]]:
        """For moment propagation: independent normals, and the map from them to the weights."""
        raise ValueError(
            f"moments: the posterior must be Gaussian, got a {type(self).__name__}. For a sample "
            "set, use predict(method='moments'), which takes each draw in turn"
        )


def as_weights(arrays: Any, subject: str) -> Weights:
    """A dictionary of JAX arrays, from any mapping that is not empty."""
    if not isinstance(arrays, Mapping) or not arrays:
        raise TypeError(f"{subject} must be a dictionary of arrays by name, got {arrays!r}")
    return {name: jnp.asarray(array) for name, array in arrays.items()}
