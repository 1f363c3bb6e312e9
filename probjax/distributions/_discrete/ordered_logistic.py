import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax._pytree import alias
from probjax.constraints import Constraint, integer_interval, ordered, real
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._continuous.logistic import Logistic
from probjax.distributions._discrete.categorical import Categorical


class OrderedLogistic(Distribution):
    """Ordered logit (ordinal): the number of ``cutpoints`` below ``Logistic(predictor, 1)``."""

    predictor: Param = param(real)
    cutpoints: Param = param(ordered)

    _log_prob = alias("_classes._log_prob")
    _log_cdf = alias("_classes._log_cdf")
    _log_sf = alias("_classes._log_sf")
    _mean = alias("_classes._mean")
    _variance = alias("_classes._variance")
    _mode = alias("_classes._mode")
    _entropy = alias("_classes._entropy")

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self.cutpoints.shape[-1])

    @property
    def _classes(self) -> Categorical:
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which cannot cancel.
        def pad(x: Array, before: int, after: int) -> Array:
            return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])

        z = self.cutpoints - self.predictor[..., None]
        logits = pad(jax.nn.log_sigmoid(z), 0, 1) + pad(jax.nn.log_sigmoid(-z), 1, 0)
        logits += pad(special.log1mexp(-jnp.diff(self.cutpoints)), 1, 1)[..., : logits.shape[-1]]
        return Categorical(logits=logits, validate_args=False)

    def _sample(self, key: Array, shape: Shape) -> Array:
        noise = Logistic(jnp.zeros((), self._float_dtype), validate_args=False)._sample(key, shape)
        cuts = self.cutpoints - self.predictor[..., None]
        if cuts.shape[-1] > 16:
            return (cuts < noise[..., None]).sum(-1)
        # Unlike a reduction over a short axis, separate sums fuse with the noise.
        return sum((cut < noise for cut in jnp.unstack(cuts, axis=-1)), jnp.zeros(shape, jnp.int32))

    def _enumerate_support(self) -> Array:
        return jnp.arange(self.cutpoints.shape[-1] + 1)
