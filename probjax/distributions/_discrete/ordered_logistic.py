import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax._checks import Shape
from probjax.constraints import Constraint, integer_interval, ordered, real
from probjax.distributions._base.batched import Param, param
from probjax.distributions._base.distribution import Distribution
from probjax.distributions._continuous.logistic import Logistic
from probjax.distributions._discrete.categorical import Categorical


class OrderedLogistic(Distribution):
    """The number of ``cutpoints`` below a ``Logistic(predictor, 1)`` variable."""

    predictor: Param = param(real)
    cutpoints: Param = param(ordered)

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

    def _log_prob(self, x: Array) -> Array:
        return self._classes._log_prob(x)

    def _log_cdf(self, x: Array) -> Array:
        return self._classes._log_cdf(x)

    def _log_sf(self, x: Array) -> Array:
        return self._classes._log_sf(x)

    def _mean(self) -> Array:
        return self._classes._mean()

    def _variance(self) -> Array:
        return self._classes._variance()

    def _mode(self) -> Array:
        return self._classes._mode()

    def _entropy(self) -> Array:
        return self._classes._entropy()

    def _enumerate_support(self) -> Array:
        return jnp.arange(self.cutpoints.shape[-1] + 1)
