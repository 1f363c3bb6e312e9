import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from probjax import special
from probjax._jaxpr import fused
from probjax._pytree import alias
from probjax._sharing import broadcast_shared, original
from probjax.constraints import Constraint, integer_interval, ordered, real
from probjax.distributions._base import Param, Shape, param
from probjax.distributions._base.labels import LabelDistribution, is_reused, pick
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._continuous.logistic import Logistic
from probjax.distributions._discrete.categorical import Categorical


class OrderedLogistic(LabelDistribution):
    """Ordered logit (ordinal): the number of ``cutpoints`` below ``Logistic(predictor, 1)``."""

    predictor: Param = param(real)
    cutpoints: Param = param(ordered)

    _log_cdf = alias("_classes._log_cdf")
    _log_sf = alias("_classes._log_sf")
    _integrator = alias("_classes._integrator")
    _mean = alias("_classes._mean")
    _variance = alias("_classes._variance")
    _mode = alias("_classes._mode")
    _entropy = alias("_classes._entropy")

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self.cutpoints.shape[-1])

    @property
    def _classes(self) -> Categorical:
        cutpoints = original(self.cutpoints, 1)
        widths = [(0, 0)] * (cutpoints.ndim - 1) + [(1, 1)]
        edges = jnp.pad(cutpoints, widths, constant_values=(-jnp.inf, jnp.inf))
        logits = _log_mass(original(self.predictor)[..., None], edges[..., :-1], edges[..., 1:])
        logits = broadcast_shared(logits, self.batch_shape + logits.shape[-1:])
        return Categorical(logits=logits, validate_args=False)

    def _log_prob(self, x: Array) -> Array:
        predictor, cutpoints = original(self.predictor), original(self.cutpoints, 1)
        rows = jnp.broadcast_shapes(predictor.shape, cutpoints.shape[:-1])
        last = cutpoints.shape[-1]
        if is_reused(rows, x) or last == 0:
            return self._classes._log_prob(x)
        if cutpoints.shape[:-1] == rows:  # An invalid predictor spoils the slopes in all of them.
            cutpoints = nan_unless_valid(cutpoints, ~jnp.isnan(predictor), 1)
        low = jnp.where(x < 1, -jnp.inf, pick(cutpoints, x - 1))
        high = jnp.where(x < last, pick(cutpoints, x), jnp.inf)
        return _log_mass(predictor, low, high)

    def _sample(self, key: Array, shape: Shape) -> Array:
        noise = Logistic(jnp.zeros((), self._float_dtype), validate_args=False)._sample(key, shape)
        cuts = self.cutpoints - self.predictor[..., None]
        if cuts.shape[-1] > 16:
            return (cuts < noise[..., None]).sum(-1)
        # Unlike a reduction over a short axis, separate sums fuse with the noise.
        return sum((cut < noise for cut in jnp.unstack(cuts, axis=-1)), jnp.zeros(shape, jnp.int32))

    def _enumerate_support(self) -> Array:
        return jnp.arange(self.cutpoints.shape[-1] + 1)


def _slope_in_width(low: Array, high: Array) -> Array:
    return special.quotient(jnp.exp(low - high), -jnp.expm1(low - high))


@fused
@special.with_partials(
    lambda _, loc, low, high: sigmoid(low - loc) - sigmoid(loc - high),
    lambda _, loc, low, high: -sigmoid(low - loc) - _slope_in_width(low, high),
    lambda _, loc, low, high: sigmoid(loc - high) + _slope_in_width(low, high),
)
def _log_mass(loc: Array, low: Array, high: Array) -> Array:
    """The log-probability that ``Logistic(loc, 1)`` lies between two bounds."""
    # It is (1 - exp(low - high)) / (1 + exp(low - loc)) / (1 + exp(loc - high)): nothing cancels.
    below, above = low - loc, loc - high
    a, b = jnp.exp(-jnp.abs(below)), jnp.exp(-jnp.abs(above))
    odds = (a + b + a * b + jnp.exp(low - high)) / -jnp.expm1(low - high)
    return -jnp.maximum(jnp.maximum(below, above), 0) - jnp.log1p(odds)
