"""Expectations of a function of a normal value: in closed form, or else by quadrature."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax.distributions import safe_divide, safe_sqrt
from probjax.moments._core.random import Map
from probjax.special import normal_hazard_excess

_MAX_OUTSIDE = 1e-3  # The share of a normal that may lie outside a function's domain.


class Fit(NamedTuple):
    """The best straight line through a function of a random value.

    Attributes:
        noise: The variance that the line leaves unexplained.
    """

    mean: Array
    slope: Array
    noise: Array


def power(mu: Array, var: Array, n: int) -> Fit:
    """``x**n``, from its expansion in Hermite polynomials, whose terms do not cancel."""
    raw = [jnp.ones_like(mu), mu]
    for k in range(2, n + 1):
        raw.append(mu * raw[-1] + (k - 1) * var * raw[-2])
    noise = jnp.zeros_like(mu)
    for k in range(2, n + 1):
        noise += float(math.factorial(k) * math.comb(n, k) ** 2) * var**k * raw[n - k] ** 2
    return Fit(raw[n], n * raw[n - 1], noise)


def exp(mu: Array, var: Array) -> Fit:
    mean = jnp.exp(mu + var / 2)
    return Fit(mean, mean, mean**2 * jnp.maximum(jnp.expm1(var) - var, 0))


def wave(value: Array, slope: Array, var: Array) -> Fit:
    """A sine or a cosine, from its value and slope at the mean."""
    damping = jnp.exp(-var / 2)
    odd = jnp.maximum(-jnp.expm1(-2 * var) / 2 - var * damping**2, 0)
    return Fit(
        value * damping, slope * damping, (value * jnp.expm1(-var)) ** 2 / 2 + slope**2 * odd
    )


def hinge(gap: Array, var: Array, above: Array, bend: Array, jump: Array | None = None) -> Fit:
    """What a function gains by switching to its other straight branch when ``g`` crosses 0.

    Counting from the likelier branch keeps the relative accuracy of the tails.

    Args:
        gap, var: The mean and variance of ``g``. The fit's slope is per unit of ``g``.
        above: Whether the mean is on the upper side.
        bend, jump: The upper branch less the lower: its slope in ``g``, and its value at 0.
    """
    sign = jnp.where(above, 1, -1)
    gap = jnp.clip(gap, -1e30, 1e30)  # An infinite one, as from a mask, would give `0 * inf`.
    spread = var > jnp.finfo(var.dtype).tiny ** 0.6  # Below, the slope of `inverse` overflows.
    inverse = lax.rsqrt(jnp.where(spread, var, 1))
    distance = jnp.where(spread, jnp.minimum(sign * gap * inverse, 15), 15)
    excess = normal_hazard_excess(distance)
    density = jnp.exp(-(distance**2) / 2) / math.sqrt(2 * math.pi)
    # The chance of the other side, and the first two moments of the overshoot into it.
    chance = density / (distance + excess)
    first, second = chance * excess, chance * (1 - distance * excess)
    rise = bend * var * inverse
    if jump is None:
        noise = rise**2 * jnp.maximum(second - first**2 - chance**2, 0)
        return Fit(rise * first, -sign * bend * chance, noise)
    step = jnp.where(chance > 0, -sign * jump, 0)
    mean, along = step * chance + rise * first, step * density + rise * chance
    square = step**2 * chance + 2 * step * rise * first + rise**2 * second
    slope = -sign * (bend * chance + step * density * inverse)
    return Fit(mean, slope, jnp.maximum(square - mean**2 - along**2, 0))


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


def expectation_by_quadrature(f: Map, mu: Array, var: Array, breakpoints: Sequence[Array]) -> Array:
    """The mean of an elementwise ``f``, which is smooth between these offsets from ``mu``."""
    return regress(f, mu, var, breakpoints, GENTLE).mean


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
