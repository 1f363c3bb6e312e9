"""Evaluation of polynomials and of the fits in `_coefficients`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from probjax.special._elementwise import bits


def polynomial(coefficients: Sequence[float | Array], x: Array) -> Array:
    """Horner's rule, lowest power first, unrolled so that it fuses with its neighbours."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@dataclass(frozen=True)
class DecayingFit:
    """A function like ``1 / x``, fitted as ``t P(scale t - 1)`` with ``t = 1 / (x + shift)``."""

    coefficients: Mapping[int, Sequence[float]]
    shift: float
    scale: float

    def __call__(self, x: Array) -> Array:
        t = 1 / (x + self.shift)
        return t * polynomial(self.coefficients[bits(x)], self.scale * t - 1)

    def secant(self, x: Array, y: Array) -> Array:
        """``(f(y) - f(x)) / (y - x)``, formed without either subtraction."""
        s, t = 1 / (x + self.shift), 1 / (y + self.shift)
        u, v = self.scale * s - 1, self.scale * t - 1
        # Horner's partial sums at v are the coefficients of (P(u) - P(v)) / (u - v).
        value, quotient = jnp.zeros_like(v), jnp.zeros_like(u)
        for coefficient in self.coefficients[bits(x)][::-1]:
            value, quotient = value * v + coefficient, quotient * u + value
        return -s * t * (value + self.scale * s * quotient)
