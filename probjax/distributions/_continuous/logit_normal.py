import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.bijectors import increasing_root
from probjax.constraints import open_interval
from probjax.distributions._base import ByCentralMoments, Shape
from probjax.distributions._base.arithmetic import log_logistic_density
from probjax.distributions._continuous.linked import Linked
from probjax.distributions._continuous.normal import Normal
from probjax.distributions._continuous.normal_integrals import split_rule


class LogitNormal(Linked, ByCentralMoments):
    """Logit-normal distribution: ``sigmoid`` of ``Normal(loc, scale)``.

    Its moments and entropy are found by quadrature. Of two equal modes, ``mode`` is the larger.
    """

    support = open_interval(0, 1)

    @property
    def _latent(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    def _link(self, x: Array) -> Array:
        return special.probs_to_logits(x)

    def _inverse_link(self, z: Array) -> Array:
        return special.logits_to_probs(z)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._inverse_link(self._latent._sample(key, shape))

    def _log_prob(self, x: Array) -> Array:
        return self._latent._log_prob(self._link(x)) - jnp.log(x * (1 - x))

    def _rule(self) -> tuple[Array, Array]:
        """Logits less ``loc``, and their weights, along a new first axis."""
        z, weights = split_rule(-self.loc / self.scale)
        return self.scale * z, weights

    def _central_moment(self, order: int) -> Array:
        step, weights = self._rule()
        # The distance from the median, as a product that does not cancel.
        low, high = self.loc + jnp.minimum(step, 0), self.loc + jnp.maximum(step, 0)
        size = -jnp.expm1(-jnp.abs(step)) * jax.nn.sigmoid(high) * jax.nn.sigmoid(-low)
        gap = jnp.sign(step) * size
        return (weights * (gap - (weights * gap).sum(0)) ** order).sum(0)

    def _mean(self) -> Array:
        step, weights = self._rule()
        return (weights * special.logits_to_probs(self.loc + step)).sum(0)

    def _mode(self) -> Array:
        side = jnp.where(self.loc < 0, -1, 1)  # The higher peak is on the side of `loc`.
        size, gain = side * self.loc, self.scale**2
        t = increasing_root(lambda t: t - size - gain * jnp.tanh(t / 2), size, low=0)
        return special.logits_to_probs(side * t)

    def _entropy(self) -> Array:
        step, weights = self._rule()
        return self._latent._entropy() + (weights * log_logistic_density(self.loc + step)).sum(0)
