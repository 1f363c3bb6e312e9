import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import positive, simplex
from probjax.distributions._base import ClassProbs, Param, Shape, param, variates


class RelaxedOneHotCategorical(ClassProbs):
    """Gumbel-softmax (Concrete) distribution: ``softmax((logits + noise) / temperature)``.

    The noise is Gumbel (Jang, Gu and Poole, 2017; Maddison, Mnih and Teh, 2017). A class of
    probability 0 stays at 0, and the density is that of the other classes.
    """

    temperature: Param = param(positive)
    support = simplex

    def _sample(self, key: Array, shape: Shape) -> Array:
        live = self.logits != -jnp.inf
        noise = -jnp.log(variates.exponential(key, shape, self.dtype))
        scores = jnp.where(live, self.logits, 0) + noise
        # Shifted before the division, so that the winner is at exactly 0 at any temperature.
        top = jnp.where(live, scores, -jnp.inf).max(-1, keepdims=True)
        scores = (scores - jax.lax.stop_gradient(top)) / self.temperature[..., None]
        return jax.nn.softmax(jnp.where(live, scores, -jnp.inf))

    def _log_prob(self, x: Array) -> Array:
        t, live, tiny = self.temperature, self.logits != -jnp.inf, jnp.finfo(x.dtype).tiny
        count, inner = live.sum(-1).astype(x.dtype), jnp.where(x < tiny, tiny, x)
        top = jax.lax.stop_gradient(inner.max(-1, keepdims=True))
        scores = self.logits - t[..., None] * special.log_ratio(inner, top)
        terms = jnp.where(live, jax.nn.log_softmax(scores) - jnp.log(inner), 0)
        value = jax.lax.lgamma(count) + (count - 1) * jnp.log(t) + terms.sum(-1)
        # Towards a face of the simplex, the density goes as this power of the distance.
        zeros = (live & (x == 0)).sum(-1)
        power = jnp.where(zeros > 0, (count - zeros) * t - zeros, 0)
        impossible = (power > 0) | (~live & (x > tiny)).any(-1)  # Samples stop at `tiny`.
        return jnp.select([impossible, power < 0], [-jnp.inf, jnp.inf], value)
