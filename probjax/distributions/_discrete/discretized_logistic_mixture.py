import numbers

import jax
import jax.numpy as jnp
from jax import Array

from probjax._jaxpr import fused
from probjax._pytree import static
from probjax._sharing import original
from probjax.constraints import (
    Constraint,
    independent,
    integer_interval,
    log_weights,
    positive,
    real_vector,
)
from probjax.distributions._base import (
    BothTails,
    ByCentralMoments,
    Param,
    Shape,
    divide,
    param,
    safe_multiply,
)
from probjax.distributions._base.arithmetic import log_sigmoid
from probjax.distributions._base.labels import pick
from probjax.distributions._continuous.logistic import Logistic
from probjax.distributions._discrete.categorical import Categorical


class DiscretizedLogisticMixture(BothTails, ByCentralMoments):
    """Discretized mixture of logistics, the pixel likelihood of PixelCNN++ (Salimans et al. 2017).

    A draw of the mixture is rounded to the nearest integer from ``low`` to ``high``, so the two
    edge bins take the tails. The components run along the last axis of each parameter. ``loc`` and
    ``scale`` are in units of one bin: for outputs on ``[-1, 1]``, pass ``127.5 (loc + 1)`` and
    ``127.5 scale``.

    >>> print(f"{DiscretizedLogisticMixture([0.0, 0.0], [0.5, 200.0], [2.0, 9.0]).prob(0):.2f}")
    0.25
    """

    logits: Param = param(log_weights)
    loc: Param = param(real_vector)
    scale: Param = param(independent(positive, 1))
    low: int = static(default=0)
    high: int = static(default=255)
    _may_overflow = False

    def __post_init__(self) -> None:
        super().__post_init__()
        family, low, high = type(self).__name__, self.low, self.high
        if not all(isinstance(end, numbers.Integral) for end in (low, high)) or low >= high:
            raise ValueError(
                f"{family}: low and high must be integers with low < high, got {low!r} and {high!r}"
            )
        self._set(low=int(low), high=int(high))
        sizes = [x.shape[-1] for x in (self.logits, self.loc, self.scale)]
        if len(set(sizes)) > 1:
            raise ValueError(
                f"{family}: logits, loc and scale must have one number of components along their "
                f"last axis, got {sizes[0]}, {sizes[1]} and {sizes[2]}"
            )

    @property
    def support(self) -> Constraint:
        return integer_interval(self.low, self.high)

    @property
    def _choice(self) -> Categorical:
        return Categorical(logits=self.logits, validate_args=False)

    def _sample(self, key: Array, shape: Shape) -> Array:
        choice_key, noise_key = jax.random.split(key)
        choice = self._choice._sample(choice_key, shape)
        logistic = Logistic(pick(self.loc, choice), pick(self.scale, choice), validate_args=False)
        return jnp.clip(jnp.round(logistic._sample(noise_key, shape)), self.low, self.high)

    def _log_prob(self, x: Array) -> Array:
        @fused
        def log_bin(x: Array, loc: Array, scale: Array) -> Array:
            return _log_bin(x - loc, scale, x <= self.low, x >= self.high)

        bins = log_bin(x[..., None], original(self.loc, 1), original(self.scale, 1))
        return self._choice._log_expectation(bins)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        z = divide(x[..., None] - self.loc + 0.5, self.scale)
        below, above = (self._choice._log_expectation(log_sigmoid(t)) for t in (z, -z))
        return below, above

    def _table(self) -> tuple[Array, Array]:
        """All values and their log-masses, along a new first axis."""
        values = self._enumerate_support().astype(self._float_dtype)
        # One value at a time, since a batch of images times the components is large already.
        log_mass = jax.lax.map(jax.checkpoint(self._log_prob), values)
        return values.reshape(-1, *[1] * len(self.batch_shape)), log_mass

    def _central_moment(self, order: int) -> Array:
        values, log_mass = self._table()
        mass = jax.nn.softmax(log_mass, 0)
        return (mass * (values - (mass * values).sum(0)) ** order).sum(0)

    def _mean(self) -> Array:
        values, log_mass = self._table()
        return (jax.nn.softmax(log_mass, 0) * values).sum(0)

    def _mode(self) -> Array:
        return self.low + self._table()[1].argmax(0)

    def _entropy(self) -> Array:
        _, log_mass = self._table()
        return -safe_multiply(jnp.exp(log_mass), log_mass).sum(0)

    def _enumerate_support(self) -> Array:
        return jnp.arange(self.low, self.high + 1)


def _log_bin(offset: Array, scale: Array, is_first: Array, is_last: Array) -> Array:
    """The log-probability that ``Logistic(0, scale)`` is within a half of ``offset``.

    It is ``sigmoid(high) sigmoid(-low) (1 - exp(low - high))``, in which nothing cancels, so no
    density has to stand in for a small mass.
    """
    below = jnp.where(is_first, -jnp.inf, divide(offset - 0.5, scale))
    above = jnp.where(is_last, -jnp.inf, divide(-offset - 0.5, scale))
    width = jnp.where(is_first | is_last, 1, -jnp.expm1(-1 / scale))
    a, b = (jnp.exp(jnp.where(t > 0, -t, t)) for t in (below, above))
    far = jnp.where(below > 0, below, jnp.where(above > 0, above, 0))
    return jnp.log(width / ((1 + a) * (1 + b))) - far
