from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.bijectors._bijector import Bijector
from probjax.constraints import Constraint, nonzero, positive


class Power(Bijector):
    """Power map ``x ** exponent`` on the positive numbers; decreasing if ``exponent`` is negative.

    >>> float(Power(-2).inverse(0.25))
    2.0
    """

    exponent: Any
    domain = codomain = positive

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"exponent": nonzero}

    @property
    def sign(self) -> Array:
        return jnp.sign(self.exponent)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return _power(x, self.exponent, self.exponent - 1)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return _power(y, 1 / self.exponent, (1 - self.exponent) / self.exponent)


def _power(x: Array, exponent: Array, less_one: Array) -> tuple[Array, Array]:
    y = jnp.where(x < 0, jnp.nan, x**exponent)  # A whole exponent would give a number.
    return y, jnp.log(jnp.abs(exponent)) + special.xlogy(less_one, x)
