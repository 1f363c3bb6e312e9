import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._jaxpr import fused, opaque
from probjax.constraints import real_vector, sphere
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._base.arithmetic import gauss_legendre
from probjax.distributions._continuous.normal import HALF_LOG_2PI

# By the bits of a float: the nodes, and the fall of the log-integrand that they span.
_RULES = {32: (24, 18), 64: (48, 36)}


class ProjectedNormal(Distribution):
    """Projected normal (angular Gaussian): the direction of ``Normal(concentration, 1)`` entries.

    Its values are unit vectors, of any size from 2. The density is over the sphere's area. The
    mean is that of the vectors, and shorter than 1; NumPyro's ``mean`` is the mode.

    >>> print(ProjectedNormal([0.0, 5.0]).mode())
    [0. 1.]
    """

    concentration: Param = param(real_vector)
    support = sphere

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.event_shape[0] < 2:
            raise ValueError(
                "ProjectedNormal: concentration must have at least 2 entries, "
                f"got shape {self.concentration.shape}"
            )

    @property
    def event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    def _sample(self, key: Array, shape: Shape) -> Array:
        return _direction(self.concentration + samplers.normal(key, shape, self.dtype))

    def _log_prob(self, x: Array) -> Array:
        # The normal density across the ray through x, and its integral along the ray.
        power = self.event_shape[0] - 1
        along = opaque(special.row_sum(self.concentration * x))
        rest = self.concentration - along[..., None] * x
        across = special.row_sum(rest**2) - special.row_sum(rest * x) ** 2  # |x| is not quite 1.
        return opaque(_log_moment(power)(along)) - across / 2 - power * HALF_LOG_2PI

    def _mean(self) -> Array:
        # From 1 / |x| = the integral of exp(-(s |x|)² / 2) over s, with s = tan(angle).
        n, square = self.event_shape[0], (self.concentration**2).sum(-1)
        count, fall = _RULES[special.float_bits(square)]
        reach = jnp.minimum(jnp.sqrt(3 * fall / (jax.lax.stop_gradient(square) + n)), math.pi / 2)
        nodes, weights = gauss_legendre(count, square.dtype, square.ndim)
        sines = jnp.sin(reach * nodes) ** 2
        integral = reach * (weights * jnp.exp((n * jnp.log1p(-sines) - square * sines) / 2)).sum(0)
        return self.concentration * (math.sqrt(2 / math.pi) * integral)[..., None]

    def _mode(self) -> Array:
        return _direction(self.concentration)


def _direction(x: Array) -> Array:
    """``x`` at length 1, though its squares may overflow. For zeros, along the diagonal."""
    size = jax.lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))
    x = jnp.where(size == 0, 1, x / jnp.where(size == 0, 1, size))
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


@functools.cache
def _log_moment(power: int) -> Callable[[Array], Array]:
    """The map from ``t`` to ``log E[max(t + Z, 0)^power]``, for a standard normal ``Z``."""
    if power <= 2:
        return fused(special.forward_mode(lambda t: _in_closed_form(power, t)))
    return special.forward_mode(lambda t: _by_quadrature(power, t))


def _in_closed_form(power: int, t: Array) -> Array:
    size = jnp.where(t < 0, -t, t)
    # Moments at -size, over the tail's mass. This form of the second does not cancel.
    first, slope = jax.jvp(special.normal_hazard_excess, (size,), (jnp.ones_like(size),))
    tail = (first if power == 1 else first**2 - slope) / (size + first) / math.sqrt(2 * math.pi)
    mirrored = tail * jnp.exp(-t * t / 2)
    above = t + mirrored if power == 1 else 1 + t * t - mirrored
    return jnp.log(jnp.where(t < 0, tail, above)) - jnp.where(t < 0, t * t / 2, 0)


def _by_quadrature(power: int, t: Array) -> Array:
    """In the relative distance from the integrand's peak."""
    count, fall = _RULES[special.float_bits(t)]
    larger = (jnp.where(t < 0, -t, t) + jnp.hypot(t, 2 * math.sqrt(power))) / 2
    peak = jnp.where(t < 0, power / larger, larger)
    curvature = power + peak**2
    reach = jnp.sqrt(2 * fall / curvature)
    left, right = jnp.minimum(reach, 1), reach + fall / curvature
    nodes, weights = gauss_legendre(count, t.dtype, t.ndim)
    v = (left + right) * nodes - left
    total = (weights * jnp.exp(power * special.log1pmx(v) - (peak * v) ** 2 / 2)).sum(0)
    at_peak = power * jnp.log(peak) - (power / peak) ** 2 / 2 - HALF_LOG_2PI
    return at_peak + jnp.log(peak * (left + right) * total)
