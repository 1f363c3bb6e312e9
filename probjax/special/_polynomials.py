"""Evaluation of polynomials, of nested series and fractions, and of the fitted functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from probjax.special._elementwise import float_bits


def polynomial(coefficients: Sequence[float | Array], x: Array) -> Array:
    """Horner's rule, lowest power first, unrolled so that it fuses with its neighbours."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def nested(level: Callable[[Array, Array], Array], depth: int, like: Array) -> Array:
    """``level(1, level(2, ... level(depth, 0)))``: a series or a continued fraction.

    Working from the innermost level outwards damps rounding errors.
    """
    levels = jnp.arange(depth, 0, -1, dtype=like.dtype)
    return lax.scan(lambda inner, n: (level(n, inner), None), jnp.zeros_like(like), levels)[0]


@dataclass(frozen=True)
class DecayingFit:
    """A function like ``1 / x``, fitted as ``t P(scale t - 1)`` with ``t = 1 / (x + shift)``."""

    coefficients: Mapping[int, Sequence[float]]
    shift: float
    scale: float

    def __call__(self, x: Array) -> Array:
        t = 1 / (x + self.shift)
        return t * polynomial(self.coefficients[float_bits(x)], self.scale * t - 1)

    def secant(self, x: Array, y: Array) -> Array:
        """``(f(y) - f(x)) / (y - x)``, formed without either subtraction."""
        s, t = 1 / (x + self.shift), 1 / (y + self.shift)
        u, v = self.scale * s - 1, self.scale * t - 1
        # Horner's partial sums at v are the coefficients of (P(u) - P(v)) / (u - v).
        value, quotient = jnp.zeros_like(v), jnp.zeros_like(u)
        for coefficient in self.coefficients[float_bits(x)][::-1]:
            value, quotient = value * v + coefficient, quotient * u + value
        return -s * t * (value + self.scale * s * quotient)
