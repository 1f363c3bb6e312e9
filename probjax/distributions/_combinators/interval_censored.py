import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Values, as_array
from probjax._pairing import paired_shape
from probjax._pytree import alias
from probjax.constraints import boolean, extended_real, independent
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._base.arithmetic import log_add_exp, where_needed
from probjax.distributions._base.members import per_member
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._combinators.composite import Wrapper, check_univariate
from probjax.distributions._combinators.interval_mass import fill_in, log_mass, plain_log_mass


class IntervalCensored(Wrapper):
    """Interval-censored likelihood of survival analysis: values are pairs ``(lower, upper)``.

    ``log_prob`` is the log-probability that ``base`` lies in ``(lower, upper]``, or its
    ``log_prob`` where the two are equal. An ``upper`` of ``inf`` is right censoring, and a
    ``lower`` of ``-inf`` left censoring. The flags say the same, and then that entry is ignored,
    even if it is NaN. Both together mean a value outside the interval, as in NumPyro. A draw is an
    exact observation, ``(x, x)``.

    >>> from probjax import Exponential
    >>> print(IntervalCensored(Exponential(1.0)).log_prob([[2, 2], [300, jnp.inf]]).round(2))
    [  -2. -300.]
    """

    left_censored: Param = param(boolean, default=False)
    right_censored: Param = param(boolean, default=False)
    support = independent(extended_real, 1)
    event_shape = (2,)
    has_grad = alias("base.has_grad")

    def __post_init__(self) -> None:
        check_univariate(self.base, "IntervalCensored: base")
        super().__post_init__()

    def _value(self, value: Values, *args: Any, **kwargs: Any) -> Array:
        x = as_array(value, "IntervalCensored: value")
        if x.shape[-1:] != (2,):
            raise ValueError(
                f"IntervalCensored: value must end in an axis of (lower, upper), got {x.shape}"
            )
        if self._paired:
            x = x.reshape(*paired_shape(x.shape[:-1], self.batch_shape), 2)
        return super()._value(x, *args, **kwargs)

    def _fill_ignored(self, x: Array) -> Array:
        lower = jnp.where(self.left_censored > self.right_censored, -jnp.inf, x[..., 0])
        upper = jnp.where(self.right_censored > self.left_censored, jnp.inf, x[..., 1])
        return jnp.stack([lower, upper], -1).astype(self._result_dtype(x))

    def _sample(self, key: Array, shape: Shape) -> Array:
        x = self.base.sample(key, self._sample_shape(shape))
        return jnp.stack([x, x], -1)

    def _score_arrays(self, x: Array, dtype: np.dtype) -> Array:
        flags, ends = (self.left_censored, self.right_censored), jnp.unstack(x, axis=-1)
        plain = per_member(_plain_log_prob, dtype, self.base, *flags, *ends)
        shape = jnp.broadcast_shapes(x.shape[:-1], self.batch_shape)
        return fill_in(plain, functools.partial(super()._score_arrays, x, dtype), shape)

    def _log_prob(self, x: Array) -> Array:
        base, (lower, upper) = self.base, jnp.unstack(x, axis=-1)
        is_outside = self.left_censored * self.right_censored == 1
        is_exact, stand_in = (
            lower == upper,
            jax.lax.stop_gradient(base.support.feasible_like(lower)),
        )
        exact = base.log_prob(jnp.where(is_exact, lower, stand_in))
        a, b = jnp.where(is_exact, -jnp.inf, lower), jnp.where(is_exact, jnp.inf, upper)
        inside = jnp.where(is_exact, exact, log_mass(base, a, b))

        def outside() -> Array:
            return log_add_exp(base.log_cdf(lower), base.log_sf(upper))

        return jnp.where(lower > upper, -jnp.inf, where_needed(is_outside, outside, inside))


def _plain_log_prob(
    base: Distribution, left: Array, right: Array, lower: Array, upper: Array
) -> Array:
    """For one member, and NaN for any value that takes more care."""
    d = base._unchecked()
    log_prob = jnp.where(lower == upper, d.log_prob(lower), plain_log_mass(d, lower, upper))
    is_plain = (left * right == 0) & boolean.check(left + right)
    return nan_unless_valid(jnp.where(is_plain, log_prob, jnp.nan), base._validity())
