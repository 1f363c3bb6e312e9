"""Power transforms, which make skewed data more nearly normal. Both are smooth in the power."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax.bijectors._bijector import Bijector
from probjax.bijectors._floats import strictly_between
from probjax.constraints import Constraint, IntervalSet, positive, real
from probjax.special import expm1_over, log1p_over


class _PowerTransform(Bijector):
    power: Any
    sign = 1

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"power": real}

    @property
    def _rate_below(self) -> Array:
        """The rate at which ``_grow`` makes the negative outputs."""
        raise NotImplementedError

    @property
    def codomain(self) -> IntervalSet:
        return IntervalSet(-_reach(self._rate_below), _reach(self.power), True, True)

    def _into_codomain(self, y: Array) -> Array:
        return strictly_between(y, self.codomain.low, self.codomain.high)


class BoxCox(_PowerTransform):
    """Box-Cox transform ``(x ** power - 1) / power`` of a positive ``x``; ``log x`` at power 0.

    >>> round(float(BoxCox(0.5)(9.0)), 4)
    4.0
    """

    domain = positive

    @property
    def _rate_below(self) -> Array:
        return -self.power

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        t = jnp.log(x)
        return _grow(t, self.power), (self.power - 1) * t

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        t = _shrink(y, self.power)
        return jnp.exp(t), (1 - self.power) * t


class YeoJohnson(_PowerTransform):
    """Yeo-Johnson transform (2000): ``BoxCox(power)(1 + x)``, or ``-BoxCox(2 - power)(1 - x)``.

    The second is for negative ``x``. It maps onto all real numbers if ``0 <= power <= 2``.

    >>> YeoJohnson(0.5)([8.0, 0.0]).round(4).tolist()
    [4.0, 0.0]
    """

    @property
    def _rate_below(self) -> Array:
        return 2 - self.power

    def _side_and_rate(self, x: Array) -> tuple[Array, Array]:
        return jnp.where(x < 0, -1, 1), jnp.where(x < 0, self._rate_below, self.power)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        side, rate = self._side_and_rate(x)
        t = jnp.log1p(side * x)
        return side * _grow(t, rate), (rate - 1) * t

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        side, rate = self._side_and_rate(y)
        t = _shrink(side * y, rate)
        return side * jnp.expm1(t), (1 - rate) * t


def _grow(t: Array, rate: Array) -> Array:
    """``(exp(rate t) - 1) / rate``, for infinite ``t`` too."""
    return jnp.where(jnp.isinf(t) & (rate == 0), t, expm1_over(t, rate))


def _shrink(y: Array, rate: Array) -> Array:
    """The inverse of ``_grow``; NaN beyond its range."""
    t = jnp.where(jnp.isinf(y) & (rate == 0), y, log1p_over(y, rate))
    return jnp.where(rate * y < -1, jnp.nan, t)


def _reach(rate: Array) -> Array:
    """The limit of ``_grow`` as ``t`` grows."""
    return jnp.where(rate < 0, -1 / jnp.where(rate < 0, rate, -1), jnp.inf)
