"""The spline of Durkan, Bekasov, Murray and Papamakarios (2019), "Neural spline flows"."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import Values
from probjax._pytree import static
from probjax.bijectors._bijector import Bijector, as_reals, static_range
from probjax.bijectors._floats import straight_through
from probjax.constraints import Constraint, independent, positive
from probjax.special import quotient

_FLOOR = 1e-3  # Of a slope, and of a bin's share relative to the largest, from a network.


class _Bin(NamedTuple):
    """Where a bin lies, in shares of the range, and its end slopes over its mean slope."""

    left: Array
    width: Array
    bottom: Array
    height: Array
    first: Array
    last: Array

    def curve(self, t: Array, u: Array) -> tuple[Array, Array]:
        """The share of the height at a share ``t = 1 - u`` of the width, and the log-slope."""
        below, above = t * (t + self.first * u), u * (u + self.last * t)
        total = below + above
        bend = (self.last * t * t + 2 * t * u + self.first * u * u) / total
        return below / total, jnp.log(bend / total * (self.height / self.width))

    def solve(self, share: Array) -> tuple[Array, Array]:
        """The ``t`` and ``1 - t`` at which ``curve`` reaches ``share``."""
        # As a quadratic in t / (1 - t), neither the discriminant nor the root cancels.
        rest = 1 - share
        b = (rest * self.first - share * self.last) / 2
        q = jnp.where(b < 0, -b, b) + jnp.sqrt(b * b + share * rest)
        t, u = jnp.where(b < 0, q, share), jnp.where(b < 0, rest, q)
        return t / (t + u), u / (t + u)


class RationalQuadraticSpline(Bijector):
    """Monotone rational-quadratic spline, as in neural spline flows (Durkan et al., 2019).

    It maps ``[low, high]`` onto itself, and is the identity outside. The last axes of ``widths``
    and ``heights`` hold the relative sizes of K bins, which are scaled to fill the range. That of
    ``slopes`` holds the derivatives at the K - 1 knots between them; at the ends they are 1. The
    other axes broadcast against the input, entry by entry.

    >>> RationalQuadraticSpline([1, 1], [1, 3], [2], low=0, high=4)([2, 9]).tolist()
    [1.0, 9.0]
    """

    widths: Any
    heights: Any
    slopes: Any
    low: float = static(default=-3.0)
    high: float = static(default=3.0)
    sign = 1

    def __post_init__(self) -> None:
        family = type(self).__name__
        self._set(**static_range(self.low, self.high, family))
        if math.isinf(self.high - self.low):
            raise ValueError(
                f"{family}: low and high must be finite, got {self.low} and {self.high}"
            )
        super().__post_init__()
        sizes = [vars(self)[name].shape[-1] for name in self.arg_constraints]
        if not sizes[0] == sizes[1] == sizes[2] + 1:
            raise ValueError(
                f"{family}: widths, heights and slopes must end in sizes K, K and K - 1, "
                f"got {sizes}"
            )

    @classmethod
    def from_unconstrained(cls, raw: Values, low: float = -3.0, high: float = 3.0) -> Self:
        """The spline of K bins for any real ``raw`` of shape ``(..., 3 K - 1)``.

        All zeros give the identity. No bin gets less than a thousandth of the size of the largest,
        and no slope is below a thousandth.
        """
        subject = f"{cls.__name__}.from_unconstrained: raw"
        raw = as_reals(raw, subject)
        if not raw.ndim or raw.shape[-1] % 3 != 2:
            raise ValueError(f"{subject} must end in size 3 K - 1, got shape {raw.shape}")
        bins = (raw.shape[-1] + 1) // 3
        widths, heights, slopes = jnp.split(raw * 1.0, [bins, 2 * bins], axis=-1)
        widths, heights = (
            jnp.exp(a - a.max(-1, keepdims=True)) + _FLOOR for a in (widths, heights)
        )
        slopes = jax.nn.softplus(slopes + math.log(math.expm1(1 - _FLOOR))) + _FLOOR
        return cls(widths, heights, slopes, low, high)

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return dict.fromkeys(("widths", "heights", "slopes"), independent(positive, 1))

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        outside, at = self._place(x)
        b = self._find(at, inverse=False)
        t = _share(at - b.left, b.width)
        share, log_slope = b.curve(t, 1 - t)
        y = self.low + (self.high - self.low) * (b.bottom + b.height * share)
        return jnp.where(outside, x, y), jnp.where(outside, 0, log_slope)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        outside, at = self._place(y)
        b = self._find(at, inverse=True)
        t, u = b.solve(_share(at - b.bottom, b.height))
        x = self.low + (self.high - self.low) * (b.left + b.width * t)
        return jnp.where(outside, y, x), jnp.where(outside, 0, -b.curve(t, u)[1])

    def _place(self, x: Array) -> tuple[Array, Array]:
        """Whether ``x`` is outside the range, and the share of the range below it if not."""
        outside = (x <= self.low) | (x >= self.high)
        return outside, (jnp.where(outside, self.low, x) - self.low) / (self.high - self.low)

    def _find(self, at: Array, *, inverse: bool) -> _Bin:
        """The bin that holds ``at``. Masked sums replace gathers, whose gradients are slow."""
        info, bins = jnp.finfo(at.dtype), np.arange(self.widths.shape[-1])
        largest = float(info.max) / (2 * len(bins))  # So that their sum is finite.
        widths, heights = (jnp.where(a > largest, largest, a) for a in (self.widths, self.heights))
        sizes = jax.lax.stop_gradient(heights if inverse else widths)
        knots = jnp.matmul(sizes, bins[:, None] < bins[1:], precision="highest")
        index = ((at * sizes.sum(-1))[..., None] >= knots).sum(-1, keepdims=True)

        def total(values: Array, mask: ArrayLike) -> Array:
            return jnp.where(mask, values, 0).sum(-1)

        def extent(sizes: Array) -> tuple[Array, Array]:
            whole = jnp.broadcast_to(sizes.sum(-1), index.shape[:-1])
            start, size = (quotient(total(sizes, m), whole) for m in (bins < index, bins == index))
            return start, jnp.maximum(size, info.eps)

        (left, width), (bottom, height) = extent(widths), extent(heights)
        first = total(self.slopes, bins[1:] == index) + (index[..., 0] == 0)
        last = total(self.slopes, bins[:-1] == index) + (index[..., 0] == bins[-1])
        limit = float(info.eps) ** -2  # A sharper bend is lost to rounding anyway.
        first, last = (
            jnp.clip(jnp.minimum(slope, limit) * width / height, 1 / limit, limit)
            for slope in (first, last)
        )
        return _Bin(left, width, bottom, height, first, last)


def _share(part: Array, whole: Array) -> Array:
    share = part / whole
    return straight_through(share, jnp.clip(share, 0, 1))
