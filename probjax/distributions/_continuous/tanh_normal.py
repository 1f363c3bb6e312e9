import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from probjax import special
from probjax._pytree import static
from probjax.bijectors import increasing_root, log_cosh, straight_through
from probjax.constraints import interval, positive, real
from probjax.distributions._base import Distribution, Param, Shape, divide, param
from probjax.distributions._continuous.normal import HALF_LOG_2PI, Normal


class TanhNormal(Distribution):
    """Squashed Gaussian policy, as in soft actor-critic (SAC): ``tanh`` of ``Normal(loc, scale)``.

    All draws that would round to ±1, or to the float next to it, become that float. There and at
    ±1, ``log_prob`` is the log of their probability over the width that they span. So a stored
    action has the finite score that it was drawn with, and ratios of scores are those of the
    probabilities. ``mode`` is the density's peak; the usual greedy action, ``tanh(loc)``, is the
    median.

    >>> action, score = TanhNormal(20.0, 1.0).sample_and_log_prob(jax.random.key(0))
    >>> bool(TanhNormal(20.0, 1.0).log_prob(action) == score)
    True
    """

    loc: Param = param(real, default=0.0)
    scale: Param = param(positive, default=1.0)
    # Mantissa bits of the type of draws, which the formulas' widened parameters no longer show.
    _bits: int = static(default=52, init=False)
    support = interval(-1, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(**vars(self._noting_type()))

    def _noting_type(self) -> Self:
        """Also at each use, since a map over the leaves may have narrowed them."""
        return self._replace(_bits=min(self._bits, jnp.finfo(self._float_dtype).nmant))

    def _prepare(self, *dtypes: DTypeLike) -> tuple[Self, Array | None]:
        return Distribution._prepare(self._noting_type(), *dtypes)

    def _score(self, x: Array) -> Array:
        return Distribution._score(self._noting_type(), x)

    @property
    def _gap(self) -> float:
        """Between 1 and the draw next to it."""
        return 2.0 ** -(self._bits + 1)

    @property
    def _normal(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    def _action(self, u: Array) -> Array:
        """``tanh(u)``, rounded as it will be stored."""
        x, last = _tanh(u), 1 - self._gap
        rounded = jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, self._bits)
        return straight_through(x, jnp.clip(rounded, -last, last))

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._action(self._normal._sample(key, shape))

    def _sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        u = self._normal._sample(key, shape)
        x = self._action(u)
        # The slope is that of the density before rounding, which SAC's entropy bonus needs.
        unrounded = 2 * log_cosh(u) - jnp.log(self.scale)
        return x, straight_through(unrounded, jax.lax.stop_gradient(self.log_prob(x)))

    def _log_prob(self, x: Array) -> Array:
        width = 1.5 * self._gap  # Of the values that become the last draw.
        at_end, side = jnp.abs(x) >= 1 - self._gap, jnp.where(x < 0, -1, 1)
        left = jnp.where(at_end, width, 1 - side * x)
        u = jnp.log1p(2 * jnp.where(at_end, 1 - width, side * x) / left) / 2
        z = divide(u - side * self.loc, self.scale)
        stretch = jnp.where(at_end, width, left * (2 - left))
        log_prob = _log_density_or_tail(z, stretch, at_end.astype(z.dtype))
        return log_prob - jnp.where(at_end, 0, jnp.log(self.scale))

    def _log_cdf(self, x: Array) -> Array:
        return self._normal._log_cdf(_arctanh(x))

    def _log_sf(self, x: Array) -> Array:
        return self._normal._log_sf(_arctanh(x))

    def _icdf(self, p: Array) -> Array:
        return _tanh(self._normal._icdf(p))

    def _isf(self, p: Array) -> Array:
        return _tanh(self._normal._isf(p))

    def _mode(self) -> Array:
        # The higher peak is on the side of `loc`. It is the one root of this above 0.
        side, gain = jnp.where(self.loc < 0, -1, 1), 2 * self.scale**2
        u = increasing_root(lambda u: u - side * self.loc - gain * jnp.tanh(u), self.loc, low=0)
        return self._action(side * u)

    # Moments are by the trapezoidal rule, which converges geometrically for smooth integrands. A
    # narrow normal is integrated over. For a wide one, integration by parts leaves a smooth
    # function under the weight sech², the derivative of tanh.

    def _nodes(self) -> tuple[Array, Array, float]:
        """Points on a new first axis, their standard normal weights, and their spacing."""
        digits = -math.log(jnp.finfo(self.dtype).eps)
        step = math.pi**2 / (digits + 8)
        count = round((digits / 2 + 2) / step)
        z = step * np.arange(-count, count + 1).reshape(-1, *[1] * len(self.batch_shape))
        weights = np.exp(-(z**2) / 2)
        return jnp.asarray(z, self.dtype), jnp.asarray(weights / weights.sum(), self.dtype), step

    def _scales(self) -> tuple[Array, Array, Array]:
        """Where the normal is narrow, and a scale that is safe for each of the two rules."""
        is_narrow = self.scale < 1
        return is_narrow, jnp.where(is_narrow, self.scale, 1), jnp.where(is_narrow, 1, self.scale)

    def _mean(self) -> Array:
        (z, weights, step), (is_narrow, narrow, wide) = self._nodes(), self._scales()
        below = jax.lax.erf((self.loc - z) / wide / math.sqrt(2)) * _sech_squared(z) * step / 2
        terms = jnp.where(is_narrow, weights * _tanh(self.loc + narrow * z), below)
        mean = (terms + terms[::-1]).sum(0) / 2  # Exactly 0 by symmetry.
        return straight_through(mean, jnp.clip(mean, -1, 1))

    def _variance(self) -> Array:
        (z, weights, step), (is_narrow, narrow, wide) = self._nodes(), self._scales()
        size = jnp.where(self.loc < 0, -self.loc, self.loc)
        # Neither `tanh(u) - tanh(loc)` in this form nor `1 - tanh(u)` cancels at saturation.
        change = jnp.sinh(narrow * z) * jnp.exp(-log_cosh(size + narrow * z) - log_cosh(size))
        near = (weights * (change - (weights * change).sum(0)) ** 2).sum(0)
        u = z + jax.lax.stop_gradient(jnp.maximum(size - 4 * wide**2, 0))  # Where the mass is.
        below = special.ndtr((u - size) / wide) * _sech_squared(u) * step
        far = (4 * jax.nn.sigmoid(-2 * u) * below).sum(0) - below.sum(0) ** 2
        return jnp.where(is_narrow, near, far)

    def _entropy(self) -> Array:
        (z, weights, step), (is_narrow, narrow, wide) = self._nodes(), self._scales()
        t = (self.loc - z) / wide / math.sqrt(2)
        distance = math.sqrt(2) * wide * (t * jax.lax.erf(t) + jnp.exp(-t * t) / math.sqrt(math.pi))
        far = (distance - math.log(2)) * _sech_squared(z) * step / 2
        log_coshes = jnp.where(is_narrow, weights * log_cosh(self.loc + narrow * z), far)
        return self._normal._entropy() - 2 * log_coshes.sum(0)


def _tail(z: Array) -> tuple[Array, Array]:
    """The normal's hazard at ``|z|``, and its density."""
    hazard = special.normal_tail_hazard(jnp.where(z < 0, -z, z))
    return hazard, jnp.exp(-z * (z / 2) - HALF_LOG_2PI)


def _slope_in_z(_: Array, z: Array, stretch: Array, is_tail: Array) -> Array:
    hazard, density = _tail(z)
    hazard = jnp.where(z < 0, density * hazard / (hazard - density), hazard)
    return -jnp.where(is_tail == 1, hazard, z)


@special.with_partials(_slope_in_z, lambda _, z, stretch, __: -1 / stretch, special.zero_partial)
def _log_density_or_tail(z: Array, stretch: Array, is_tail: Array) -> Array:
    """The log of the normal's density, or mass above ``z``, over ``stretch``, in one logarithm."""
    (hazard, density), is_most = _tail(z), (is_tail == 1) & (z < 0)
    divisor = jnp.where(is_tail == 1, hazard, 1) / jnp.where(is_most, hazard - density, 1)
    return jnp.where(is_most, 0, -z * (z / 2) - HALF_LOG_2PI) - jnp.log(stretch * divisor)


def _sech_squared(u: Array) -> Array:
    return 4 * special.logistic_density(2 * u)


@special.with_partials(lambda _, u: _sech_squared(u))
def _tanh(u: Array) -> Array:
    """Rounded correctly near ±1, where XLA's is off by several floats."""
    far = 1 - 2 / (1 + jnp.exp(2 * jnp.abs(u)))
    return jnp.where(jnp.abs(u) < 1, jnp.tanh(u), jnp.sign(u) * far)


def _arctanh(x: Array) -> Array:
    return (jnp.log1p(x) - jnp.log1p(-x)) / 2
