"""Cotangents ``R`` of an example's output whose ``Rᵀ R`` is the Fisher information ``Λ``.

The generalized Gauss-Newton matrix is then the sum of the squares of the gradients ``R J``.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from probjax._jacobians import depends_on
from probjax._jaxpr import Traced
from probjax._weighting import weighted
from probjax.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Independent,
    Normal,
    Poisson,
)
from probjax.inference._fisher import information, root, scores, weights_for

_Coordinates = list[tuple[Array, Array]]


class Directions:
    """For the distribution ``distribution(output)``, where the output is like ``example``.

    Attributes:
        count: How many directions make ``Λ`` whole.
        is_normal: Whether the distribution is normal.
    """

    def __init__(
        self, distribution: Callable[[Array], Distribution], example: jax.ShapeDtypeStruct
    ) -> None:
        self._distribution = distribution
        traced = Traced.of(lambda output: _coordinates(distribution(output)), example)
        self.is_normal = type(unwrapped(jax.eval_shape(distribution, example))) is Normal
        self._varying = [
            i for i, (x, _) in enumerate(traced.outputs) if depends_on(traced.only(x), 0)
        ]
        self.count = sum(traced.outputs[i][0].aval.size for i in self._varying) or example.size

    def mixtures(self, rng: np.random.Generator | None, rows: int, count: int, start: int) -> Any:
        """Weights on the whole directions, ``(rows, count, self.count)``: random, or else one each.

        Unlike a drawn label, random signs leave out no class, however unlikely. They are made on
        the host, since a generator would take as long to compile as a small network.
        """
        if rng is None:
            return np.broadcast_to(
                np.eye(count, self.count, start, np.float32), (rows, count, self.count)
            )
        if not self._varying:  # Drawn targets make the directions, and these only weigh them.
            return np.ones((rows, count, 1), np.float32)
        return np.where(rng.random((rows, count, self.count)) < 0.5, np.float32(-1), np.float32(1))

    def mixed(
        self, output: Array, weights: Array | None, mixtures: Array, key: Array, is_exact: bool
    ) -> Array:
        """An example's cotangents. The mean square of a random one is its weighted ``Λ``."""
        if self._varying:
            return self._pulled_back(output, weights, mixtures)
        if is_exact:
            whole = root(information(self._distribution, output, weights, key))
            return jnp.matmul(mixtures, whole, precision="highest")
        count = len(mixtures)
        return mixtures * math.sqrt(count) * scores(self._distribution, output, weights, key, count)

    def _pulled_back(self, output: Array, weights: Array | None, mixtures: Array) -> Array:
        def flat(output: Array) -> tuple[Array, Array]:
            found = _coordinates(d := self._distribution(output))
            coordinates, roots = zip(*(found[i] for i in self._varying), strict=True)
            factors = jax.tree.map(jnp.sqrt, weights_for(d, weights))
            return ravel_pytree(coordinates)[0], ravel_pytree(
                [weighted(r, factors) for r in roots]
            )[0]

        coordinates, pullback, roots = jax.vjp(flat, output, has_aux=True)
        directions = jax.vmap(pullback)((mixtures * roots).astype(coordinates.dtype))[0]
        # A probability that has rounded to 0 or 1 has no information, but an infinite logit.
        is_rounded = jnp.isnan(directions) & jnp.isinf(coordinates).any()
        return jnp.where(is_rounded, 0, directions)


def unwrapped(d: Distribution) -> Distribution:
    while isinstance(d, Independent):
        d = d.base
    return d


def _coordinates(d: Distribution) -> _Coordinates:
    """Functions of the parameters in which ``Λ`` is diagonal, each with that diagonal's root."""
    d = unwrapped(d)._prepare()[0]
    found: _Coordinates = []
    if type(d) is Categorical:
        found = [(d.logits, jnp.exp(d.logits / 2))]
    elif type(d) is Bernoulli:
        found = [(d.logits, d.stddev())]
    elif type(d) is Poisson:
        found = [(jnp.log(d.rate), d.stddev())]
    elif type(d) is Normal:
        found = [(d.loc, 1 / d.scale), (d.scale, math.sqrt(2) / d.scale)]
    return found
