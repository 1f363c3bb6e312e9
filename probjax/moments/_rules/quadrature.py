"""Expectations of a function of one normal value, element by element."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax.distributions import safe_divide, safe_sqrt
from probjax.moments._core.random import Map
from probjax.moments._rules.closed_forms import Fit

_MAX_OUTSIDE = 1e-3  # The share of a normal that may lie outside a function's domain.


@dataclasses.dataclass(frozen=True)
class Panels:
    """Gauss-Legendre panels over ``±reach`` standard deviations, which also end at every cut.

    A Gauss-Hermite rule converges slowly at a kink, and steps over a bend narrower than the noise.
    """

    reach: float
    count: int
    nodes: int

    def sum(self, f: Callable[[Array, Array], Any], cuts: Sequence[Array], like: Array) -> Any:
        """The total of ``f(z, weight)``, which sums over the leading axis of a panel's nodes."""
        places, weights = (
            jnp.asarray(part, like.dtype).reshape(-1, *[1] * like.ndim)
            for part in np.polynomial.legendre.leggauss(self.nodes)
        )

        @jax.checkpoint
        def panel(left: Array) -> tuple[Array, Any]:
            right = jnp.minimum(left + 2 * self.reach / self.count, self.reach)
            for cut in cuts:
                right = jnp.where((left < cut) & (cut < right), cut, right)
            half = (right - left) / 2
            z = left + half * (1 + places)
            return right, f(z, half * weights * jnp.exp(-z * z / 2) / math.sqrt(2 * math.pi))

        def step(carry: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], None]:
            right, sums = panel(carry[0])
            return (right, jax.tree.map(jnp.add, carry[1], sums)), None

        left = jnp.full(like.shape, -self.reach, like.dtype)
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(panel, left)[1])
        return lax.scan(step, (left, start), length=self.count + len(cuts))[0][1]


GENTLE = Panels(6.6, 2, 10)  # Activations: one bend between straight tails.
FINE = Panels(9.0, 30, 8)  # Any continuous function.
FINEST = Panels(6.0, 200, 8)  # Jumps at places that are not known.


@functools.cache
def hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a standard normal, exact up to the degree ``2 count - 1``."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


def regress(
    f: Map,
    mu: Array,
    var: Array,
    breakpoints: Sequence[Array],
    panels: Panels,
    *,
    lognormal: bool = False,
    partial: bool = False,
) -> Fit:
    """The line through ``f``, which is elementwise.

    Args:
        breakpoints: Offsets from ``mu`` at which panels should end.
        lognormal: Whether the value is lognormal, where its mean is positive.
        partial: Whether ``f`` can be NaN. A far tail where it is, is left out.
    """
    scale = safe_sqrt(var)
    cuts = [safe_divide(offset, scale) for offset in breakpoints]
    if lognormal:
        log_var = jnp.log1p(safe_divide(scale, mu) ** 2)
        log_scale = safe_sqrt(log_var)
        ratios = (jnp.maximum(1 + safe_divide(offset, mu), 1e-30) for offset in breakpoints)
        cuts = [safe_divide(jnp.log(ratio) + log_var / 2, log_scale) for ratio in ratios]
    centre = f(mu)
    centre = lax.stop_gradient(jnp.where(jnp.isfinite(centre), centre, 0))

    def sums(z: Array, weight: Array) -> list[Array]:
        x = mu + scale * z
        if lognormal:
            exponent = log_scale * z - log_var / 2
            x, z = mu * jnp.exp(exponent), safe_divide(mu * jnp.expm1(exponent), scale)
        if partial:
            outside = jnp.isnan(f(lax.stop_gradient(x)))
            x, weight = jnp.where(outside, mu, x), jnp.where(outside, 0, weight)
        y = jnp.where(weight > 0, f(x) - centre, 0)
        terms = (1, z, z * z, y, y * z, y * y)
        return [(weight * term).sum(0) for term in terms]

    mass, *rest = panels.sum(sums, cuts, mu)
    mass = jnp.where(mass > 1 - 2 * _MAX_OUTSIDE, mass, jnp.nan) if partial else mass
    z, zz, y, yz, yy = (part / mass for part in rest)
    # Regressing on the nodes' own moments makes the rule exact for straight lines.
    along = safe_divide(yz - y * z, zz - z * z)
    noise = jnp.maximum(yy - y * y - along * (yz - y * z), 0)
    return Fit(centre + y - along * z, safe_divide(along, scale), noise)
