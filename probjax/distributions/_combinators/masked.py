import jax
import jax.numpy as jnp
from jax import Array

from probjax._pytree import alias
from probjax.constraints import boolean
from probjax.distributions._base import Param, param
from probjax.distributions._combinators.composite import Forwarding, Wrapper


class Masked(Wrapper, Forwarding):
    """Masked distribution: ``base`` with a ``log_prob`` and entropy of 0 where ``mask`` is false.

    Values there are ignored, even NaN, so it suits missing data and padding. Draws, tails,
    quantiles, moments and the mode are those of ``base``, whatever the mask. To mask entries of one
    value, wrap it in ``Independent``.

    >>> from probjax import Exponential
    >>> Masked(Exponential(1.0), [True, False]).log_prob([2.0, jnp.nan]).tolist()
    [-2.0, 0.0]
    """

    mask: Param = param(boolean)
    support = alias("base.support")

    def _combine(self, log_probs: Array) -> Array:
        return jnp.where(self.mask == 0, 0, log_probs)

    def _fill_ignored(self, x: Array) -> Array:
        ignored = jnp.expand_dims(self.mask == 0, range(-len(self.event_shape), 0))
        x = super()._fill_ignored(x).astype(jnp.result_type(self._float_dtype, x))
        return jnp.where(ignored, jax.lax.stop_gradient(self.support.feasible_like(x)), x)
