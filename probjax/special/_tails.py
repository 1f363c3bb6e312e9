"""What the incomplete gamma and beta functions share.

Both integrate a log-concave density, the *kernel*, of ``t = log x`` or ``t = logit x``. One tail is
computed directly, as a logarithm with relative accuracy, and the other follows by `log1mexp`. There
are three regimes, each with a fixed number of terms:

- a power series, next to an end whose shape is below 1;
- a uniform expansion, within two standard deviations of the mean when the shapes are large;
- a continued fraction everywhere else, where it converges at a rate that large shapes do not slow.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax.special._coefficients import UNIFORM_EXPANSION
from probjax.special._elementary import atanh_remainder, log1mexp
from probjax.special._elementwise import float_bits, nan_unless
from probjax.special._normal import normal_tail_hazard
from probjax.special._polynomials import nested, polynomial

# Shapes from which the uniform expansion serves, and how many standard deviations it covers.
# Together they keep x within a factor of 2 of the mean, the range of `atanh_remainder`.
LARGE_SHAPE = {32: 16, 64: 40}
CENTRAL_WIDTH = 2

_EXPANSION_TERMS = {32: 9, 64: 16}
_FRACTION_DEPTH = {32: 22, 64: 72}
_SERIES_TERMS = {32: 22, 64: 48}
_MAX_NEWTON_STEPS = 40


class Tail(NamedTuple):
    """The tail that was computed directly. `rate` is the kernel over its mass."""

    upper: Array
    log_mass: Array
    log_kernel: Array
    rate: Array

    def log_side(self, upper: Array | bool) -> Array:
        """The log of the upper or the lower tail's mass."""
        return jnp.where(self.upper == upper, self.log_mass, log1mexp(self.log_mass))

    def side_rate(self, upper: Array | bool) -> Array:
        """The size of the slope of `log_side` in t."""
        complement = jnp.exp(self.log_kernel - log1mexp(self.log_mass))
        return jnp.where(self.upper == upper, self.rate, complement)

    def with_limits(self, *, none_below: Array, none_above: Array, valid: Array) -> Self:
        """Empties a side. Limits that would empty both are undefined."""
        empty, valid = none_below | none_above, valid & ~(none_below & none_above)
        return self._replace(
            upper=jnp.where(empty, none_above, self.upper),
            log_mass=nan_unless(valid, jnp.where(empty, -jnp.inf, self.log_mass)),
            log_kernel=nan_unless(valid, jnp.where(empty, -jnp.inf, self.log_kernel)),
            rate=nan_unless(valid, self.rate),
        )


def is_upper(excess: Array, threshold: Array) -> Array:
    """``excess < threshold``, evaluated once.

    XLA otherwise repeats the test in each fused kernel, with or without fused multiply-adds. At the
    threshold the copies can disagree, and one tail would be reported as the other. Older CPU
    compilers drop the barrier too early, but do not repeat a function as costly as ``tanh``.
    """
    return lax.optimization_barrier(jnp.tanh(lax.stop_gradient(excess - threshold)) < 0)


def power_series(a: Array, ratio: Callable[[Array], Array]) -> Array:
    """``a * sum(c[n] / (a + n) for n >= 1)``, where ``c[0] = 1`` and ``c[n] = ratio(n) c[n-1]``."""
    return a * nested(
        lambda n, inner: ratio(n) * (1 / (a + n) + inner), _SERIES_TERMS[float_bits(a)], a
    )


def continued_fraction(first: Array, terms: Callable[[Array], tuple[Array, Array]]) -> Array:
    """``first + p[1] / (q[1] + p[2] / (q[2] + ...))``, where ``p[m], q[m] = terms(m)``."""

    def level(m: Array, inner: Array) -> Array:
        numerator, denominator = terms(m)
        return numerator / (denominator + inner)

    return first + nested(level, _FRACTION_DEPTH[float_bits(first)], first)


def deviance_curvature(k: Array, excess: Array) -> Array:
    """``2 poisson_deviance(k, k - excess) / excess**2``, smooth through ``excess = 0``."""
    total = 2 * k - excess
    r = excess / total
    return (2 + 2 * r * (1 + r) * atanh_remainder(r)) / total


def uniform_expansion(z: Array, g: Array, h: Array | float) -> Array:
    """A tail's mass over the kernel, times the standard deviation.

    This is the method of Temme (1979), "The asymptotic expansion of the incomplete gamma
    functions". Let ``z**2 / 2`` be the deviance and ``w`` the distance from the mean in standard
    deviations, both counted into the tail. For gamma and beta alike,

        w dw/dz = z (1 + g w - h w**2),

    and the density of ``z`` is Gaussian times ``z / w``, whose Taylor series we integrate by terms.
    """
    # moments[k] is the integral of t**k pdf(t) from z on, over pdf(z).
    moments, total = [1 / normal_tail_hazard(z), jnp.ones_like(z)], jnp.zeros_like(z)
    for k, row in enumerate(UNIFORM_EXPANSION[: _EXPANSION_TERMS[float_bits(z)]]):
        if k >= 2:
            moments.append(z ** (k - 1) + (k - 1) * moments[k - 2])
        coefficient = polynomial([c * h**j for j, c in enumerate(row)][::-1], g * g)
        total += coefficient * g ** (k % 2) * moments[k]
    return total


def solve(
    tail_at: Callable[[Array], Tail],
    bound: Callable[[Array, Array], Array],
    probability: Array,
    upper: bool,
) -> Array:
    """The t at which the upper or lower tail has the given probability.

    ``bound(surprisal, upper)`` must be a point whose tail holds at most ``exp(-surprisal)``. The
    log of a tail is concave in t, so from there Newton's method converges monotonically.
    """
    # The smaller tail is the better conditioned, and 1 - p is exact above one half.
    side = (probability > 0.5) != upper
    target = jnp.log(jnp.minimum(probability, 1 - probability))
    tolerance = jnp.finfo(target.dtype).eps ** 0.5  # One more step squares the residual.

    def step(state: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        count, t, active = state
        tail = tail_at(t)
        residual = tail.log_side(side) - target
        moved = t + jnp.where(side, residual, -residual) / tail.side_rate(side)
        active &= jnp.isfinite(moved)
        return count + 1, jnp.where(active, moved, t), active & (jnp.abs(residual) > tolerance)

    start = jnp.where(target == -jnp.inf, jnp.where(side, -target, target), bound(-target, side))
    return lax.while_loop(
        lambda state: (state[0] < _MAX_NEWTON_STEPS) & state[2].any(),
        step,
        (0, start, jnp.isfinite(start)),
    )[1]


def root_partials(
    tail_at: Callable[..., Tail], shapes: int, upper: bool
) -> list[Callable[..., Array]]:
    """Formulas for `with_partials` of a root ``t(*shapes, probability)``, found implicitly.

    Where the root is infinite they are 0.
    """

    def in_shape(index: int, t: Array, *args: Array) -> Array:
        def log_mass(shape: Array) -> tuple[Array, Tail]:
            tail = tail_at(*args[:index], shape, *args[index + 1 : shapes], t)
            return tail.log_mass, tail

        _, slope, tail = jax.jvp(log_mass, (args[index],), (jnp.ones_like(t),), has_aux=True)
        return jnp.where(jnp.isinf(t), 0, jnp.where(tail.upper, slope, -slope) / tail.rate)

    def in_probability(t: Array, *args: Array) -> Array:
        size = jnp.exp(-tail_at(*args[:shapes], t).log_kernel)
        # Kept finite, since the chain rule may multiply it by an x that has underflowed.
        size = jnp.where(jnp.isinf(t), 0, jnp.minimum(size, jnp.finfo(t.dtype).max))
        return -size if upper else size

    return [*(functools.partial(in_shape, index) for index in range(shapes)), in_probability]


def chernoff_radius(surprisal: Array, shape: Array) -> Array:
    """``u + sqrt(2 u)`` for ``u = surprisal / shape``.

    ``expm1mx(t)`` exceeds ``u`` both at ``t = -radius`` and at ``t = log1p(radius)``.
    """
    u = surprisal / shape
    return u + jnp.sqrt(2 * u)
