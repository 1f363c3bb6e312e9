"""The interface that modules, prediction and storage rely on."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
from jax import Array

from probjax._checks import Shape, as_array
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
        raise NotImplementedError(f"{type(self).__name__} must define mean")

    def stddev(self) -> Weights:
        """The marginal standard deviation of each weight."""
        raise NotImplementedError(f"{type(self).__name__} must define stddev")

    def sample(self, key: Array) -> Weights:
        """One joint draw of all the weights."""
        raise NotImplementedError(f"{type(self).__name__} must define sample")

    def marginals(self) -> dict[str, Normal]:
        """Normals with the mean and standard deviation of each weight."""
        scales = self.stddev()
        # Valid by construction, and too large to check at every step.
        return {n: Normal(w, scales[n], validate_args=False) for n, w in self.mean().items()}

    def _shapes(self) -> dict[str, Shape]:
        return {name: w.shape for name, w in jax.eval_shape(type(self).mean, self).items()}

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
    return {n: as_array(x, f"{subject}[{n!r}]", promote_integers=True) for n, x in arrays.items()}
