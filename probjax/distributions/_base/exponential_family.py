from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax.distributions._base.arithmetic import gauss_legendre
from probjax.distributions._base.distribution import Distribution


class ExponentialFamily(Distribution):
    """Base class of exponential families, with density ``exp(η · T(x) - A(η) + k(x))``.

    A family gives ``_natural_params`` (η, a tuple of arrays), ``_log_normalizer`` (A) and, unless
    it is 0, ``_mean_carrier_measure`` (the mean of k). Its entropy and the KL between two of its
    members then follow by differentiating A.
    """

    def _natural_params(self) -> tuple[Array, ...]:
        raise self._no_formula("natural parameters")

    def _log_normalizer(self, *natural: Array) -> Array:
        raise self._no_formula("the log-normaliser")

    def _mean_carrier_measure(self) -> Array | float:
        return 0.0

    def _entropy(self) -> Array:
        natural = self._natural_params()
        value, slope = jax.jvp(self._log_normalizer, natural, natural)
        return value - slope - self._mean_carrier_measure()


def bregman(
    log_normalizer: Callable[..., Array], start: tuple[Array, ...], end: tuple[Array, ...]
) -> Array:
    """``A(end) - A(start) - (end - start) · ∇A(start)``: the KL from ``start`` to ``end``."""
    step = tuple(b - a for a, b in zip(start, end, strict=True))

    def along(s: Any) -> Array:
        return log_normalizer(*(a + s * d for a, d in zip(start, step, strict=True)))

    def slope(s: Array) -> Array:
        return jax.jvp(along, (s,), (jnp.ones_like(s),))[1]

    zero = jnp.zeros((), jnp.result_type(*start, *end))
    direct = log_normalizer(*end) - along(zero) - slope(zero)
    # That cancels between close members. There, Taylor's remainder is a short integral.
    nodes, weights = gauss_legendre(6, zero.dtype)
    curvature = jax.vmap(lambda s: jax.jvp(slope, (s,), (jnp.ones_like(s),))[1])(nodes)
    near = jnp.tensordot(weights * (1 - nodes), curvature, 1, precision="highest")
    rounding = 16 * jnp.finfo(zero.dtype).eps * (1 + jnp.abs(along(zero)))
    return jnp.where(jnp.abs(near - direct) < rounding, near, direct)
