import math

import jax.numpy as jnp
from jax import Array

from probjax.constraints import Constraint, unit_interval
from probjax.distributions._base import BinaryProbs, BothTails, ExponentialFamily
from probjax.special import derivative, elementwise, expm1_over, forward_mode, log1p_over


class ContinuousBernoulli(BinaryProbs, BothTails, ExponentialFamily):
    """Continuous Bernoulli distribution: density ∝ ``exp(logits x)`` on ``[0, 1]``.

    From Loaiza-Ganem and Cunningham (2019).
    """

    support = unit_interval

    def _further_constraints(self) -> dict[str, Constraint]:
        return {name: rule._replace(open_high=True) for name, rule in self._excluding(0).items()}

    def _natural_params(self) -> tuple[Array, ...]:
        return (self.logits,)

    def _log_normalizer(self, *natural: Array) -> Array:
        return _log_normalizer(*natural)

    def _log_prob(self, x: Array) -> Array:
        t = self.logits
        return t * jnp.where(t > 0, x - 1, x) - _log_normalizer(_negative_abs(t))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        t = self.logits
        whole = _log_normalizer(_negative_abs(t))
        below = (
            jnp.log(x) + _log_normalizer(_negative_abs(t) * x) - jnp.where(t > 0, t * (1 - x), 0)
        )
        above = (
            jnp.log1p(-x) + _log_normalizer(_negative_abs(t) * (1 - x)) + jnp.where(t > 0, 0, t * x)
        )
        return below - whole, above - whole

    def _icdf(self, p: Array) -> Array:
        return _quantile(self.logits, p, 1 - p)

    def _isf(self, p: Array) -> Array:
        return _quantile(self.logits, 1 - p, p)

    def _mean(self) -> Array:
        return derivative(_log_normalizer)(self.logits)

    def _variance(self) -> Array:
        return derivative(derivative(_log_normalizer))(self.logits)

    def _mode(self) -> Array:
        return self.logits > 0

    def _entropy(self) -> Array:
        t = _negative_abs(self.logits)  # The mirror image has the same entropy, and smaller terms.
        return _log_normalizer(t) - t * derivative(_log_normalizer)(t)


def _negative_abs(t: Array) -> Array:
    """``-|t|``, with a slope at 0 that goes with the branches on ``t > 0``."""
    return jnp.where(t > 0, -t, t)


@forward_mode
def _log_normalizer(t: Array) -> Array:
    """``log((exp(t) - 1) / t)``; near 0, ``t / 2 + log(sinh(v) / v)`` for ``v = t / 2``."""
    series = jnp.asarray([1 / math.factorial(2 * n + 1) for n in range(9, 0, -1)] + [0], t.dtype)
    near = t / 2 + jnp.log1p(jnp.polyval(series, t**2 / 4))
    far = jnp.maximum(t, 0) + jnp.log1p(-jnp.exp(-jnp.abs(t))) - jnp.log(jnp.abs(t))
    return jnp.where(jnp.abs(t) < 2, near, far)


@elementwise
@forward_mode
def _quantile(t: Array, below: Array, above: Array) -> Array:
    """``log(above + below exp(t)) / t``."""
    return jnp.select(
        [t > 80, (t < -1) & (below > 0.5)],
        [1 + jnp.log(below + above * jnp.exp(-t)) / t, jnp.log(above + below * jnp.exp(t)) / t],
        log1p_over(below * expm1_over(jnp.ones_like(t), t), t),
    )
