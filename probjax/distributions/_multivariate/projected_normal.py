import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers, special
from probjax._jaxpr import fused, opaque
from probjax._sharing import original
from probjax.constraints import real_vector, sphere
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._base.arithmetic import gauss_legendre
from probjax.distributions._base.rounding import widen_within
from probjax.distributions._base.validation import nan_unless_valid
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

    def _score_arrays(self, x: Array, dtype: np.dtype) -> Array:
        if self.event_shape[0] > 3:
            return super()._score_arrays(x, dtype)
        concentration = original(self.concentration, 1).astype(dtype)
        x = widen_within(x, sphere, dtype)
        columns = *jnp.unstack(concentration, axis=-1), *jnp.unstack(x, axis=-1)
        return _score_columns(sphere.check(x), *columns)

    def _log_prob(self, x: Array) -> Array:
        # The normal density across the ray through x, and its integral along the ray.
        power = self.event_shape[0] - 1
        along = opaque(special.row_sum(self.concentration * x))
        rest = self.concentration - along[..., None] * x
        across = special.row_sum(rest**2) - special.row_sum(rest * x) ** 2  # |x| is not quite 1.
        log_moment = special.forward_mode(functools.partial(_log_moment, power))(along)
        return opaque(log_moment) - across / 2 - power * HALF_LOG_2PI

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


@fused
def _score_columns(on_sphere: Array, *columns: Array) -> Array:
    """``log_prob`` in one pass, from the 2 or 3 entries of the concentration and those of ``x``."""
    size = len(columns) // 2
    concentration, x = columns[:size], columns[size:]
    is_number = ~jnp.isnan(_dot(x, x) + sum(c - c for c in concentration))
    x = tuple(jnp.where(on_sphere, entry, 0) for entry in x)
    along = _dot(concentration, x)
    rest = [c - along * entry for c, entry in zip(concentration, x, strict=True)]
    across = _dot(rest, rest) - _dot(rest, x) ** 2
    log_prob = _low_log_moment(size - 1, along) - across / 2 - (size - 1) * HALF_LOG_2PI
    return nan_unless_valid(jnp.where(on_sphere, log_prob, -jnp.inf), is_number)


def _dot(a: Sequence[Array], b: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, a, b))


def _low_log_moment(power: int, t: Array) -> Array:
    """``_log_moment`` in closed form, for a power of 1 or 2."""

    def slope(_: Array, t: Array) -> Array:
        moments = _low_moments(t)
        return power * moments[power - 1] / moments[power]

    @special.with_partials(slope)
    def log_moment(t: Array) -> Array:
        return jnp.log(_low_moments(t)[power]) - jnp.where(t < 0, t * t / 2, 0)

    return log_moment(t)


def _low_moments(t: Array) -> list[Array]:
    """Those of powers 0, 1 and 2, times ``exp(t² / 2)`` if ``t`` is negative."""
    size, excess = jnp.where(t < 0, -t, t), special.normal_hazard_excess
    first = excess(size)
    mass = 1 / (math.sqrt(2 * math.pi) * (size + first))
    # At -size. This form of the second moment does not cancel.
    tails = mass, mass * first, mass * (first**2 - excess.derivative()(size))
    fall = jnp.exp(-t * t / 2)
    above = 1 - tails[0] * fall, t + tails[1] * fall, 1 + t * t - tails[2] * fall
    return [jnp.where(t < 0, *pair) for pair in zip(tails, above, strict=True)]


def _log_moment(power: int, t: Array) -> Array:
    """``log E[max(t + Z, 0)^power]`` for a standard normal ``Z``.

    By quadrature, in the relative distance from the integrand's peak.
    """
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
