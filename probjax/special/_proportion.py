"""A number between 0 and 1, held so that neither it nor its complement loses digits."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from probjax.special._derivatives import with_partials, zero_partial
from probjax.special._elementary import expm1mx_series, logistic_density, logits_to_probs
from probjax.special._log_series import Scaled


class Proportion(NamedTuple):
    """``x`` and ``y = 1 - x``, seen from two weights ``a`` and ``b``.

    The logarithms stay finite after `x` or `y` underflows. ``excess = a - (a + b) x`` is how far
    `x` lies below the weights' own proportion: the one difference that the large terms of binomial
    and beta densities depend on.
    """

    a: Array
    b: Array
    x: Array
    y: Array
    log_x: Array
    log_y: Array
    excess: Array

    @classmethod
    def from_probs(cls, a: Array, b: Array, x: Array) -> Self:
        return cls(a, b, x, 1 - x, jnp.log(x), jnp.log1p(-x), _excess(a, b, x, 1 - x, x - 0.5))

    @classmethod
    def from_logits(cls, a: Array, b: Array, logits: Array) -> Self:
        odds = jnp.exp(-jnp.abs(logits))
        x, y = _sigmoid(logits, odds), _sigmoid(-logits, odds)
        # Rounding x to one half would lose the digits of a small logit.
        near = y * (logits + expm1mx_series(logits)) / 2
        offset = jnp.where(jnp.abs(logits) <= 1, near, x - 0.5)
        logs = _log_sigmoid(logits, odds), _log_sigmoid(-logits, odds)
        return cls(a, b, x, y, *logs, _excess(a, b, x, y, offset))

    @classmethod
    def from_odds(cls, a: Array, b: Array, odds: Array) -> Self:
        y = 1 / (1 + odds)
        x, logs = odds * y, (-jnp.log1p(1 / odds), -jnp.log1p(odds))
        return cls(a, b, x, y, *logs, _excess(a, b, x, y, (odds - 1) * y / 2))

    @property
    def scaled_x(self) -> Scaled:
        return Scaled.unless_small(self.x, 1, self.log_x)

    @property
    def scaled_y(self) -> Scaled:
        return Scaled.unless_small(self.y, 1, self.log_y)

    @property
    def is_valid(self) -> Array:
        return (self.a >= 0) & (self.b >= 0) & (self.x >= 0) & (self.y >= 0)

    def mirrored(self, where: Array | bool = True) -> Self:
        """The same point with the roles of ``x`` and ``y`` exchanged."""
        mirror = (self.b, self.a, self.y, self.x, self.log_y, self.log_x, -self.excess)
        return type(self)(*(jnp.where(where, *pair) for pair in zip(mirror, self, strict=True)))


def _excess(a: Array, b: Array, x: Array, y: Array, offset: Array) -> Array:
    """``a y - b x``, measured from one half when ``offset = x - 1/2`` is the smaller number."""
    central = jnp.abs(offset) < 0.25
    # Selecting before subtracting leaves no multiply-add for XLA to fuse in one copy of this
    # expression and not in another, so every branch on its sign agrees.
    return jnp.where(central, (a - b) / 2, a * y) - jnp.where(central, (a + b) * offset, b * x)


# These two take ``odds = exp(-|logits|)``, which is the same for either sign.


@with_partials(lambda _, logits, odds: logistic_density(logits), zero_partial)
def _sigmoid(logits: Array, odds: Array) -> Array:
    return jnp.where(logits < 0, odds, 1) / (1 + odds)


@with_partials(lambda _, logits, odds: logits_to_probs(-logits), zero_partial)
def _log_sigmoid(logits: Array, odds: Array) -> Array:
    return jnp.minimum(logits, 0) - jnp.log1p(odds)


@with_partials(
    lambda _, n, x, log_x, k: 1 / n,
    zero_partial,
    lambda _, n, x, log_x, k: jnp.ones_like(x),
    lambda _, n, x, log_x, k: -1 / k,
)
def log_scaled(n: Array, x: Array, log_x: Array, k: Array) -> Array:
    """``log(n x / k)`` for ``n >= k``. A sum of logs would cancel, unless ``x`` underflows."""
    in_range = x >= jnp.finfo(x.dtype).tiny
    return jnp.log(n / k * jnp.where(in_range, x, 1)) + jnp.where(in_range, 0, log_x)
