"""The flows of Rezende and Mohamed (2015), "Variational inference with normalizing flows"."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape
from probjax.bijectors._bijector import Bijector, check_event_shape
from probjax.bijectors._hyperbolic import log_cosh, tanh
from probjax.bijectors._monotone import increasing_root
from probjax.constraints import Constraint, positive, real, real_vector
from probjax.special import expm1mx, quotient


class Planar(Bijector):
    """Planar flow ``x + direction * tanh(weight @ x + bias)``. The inverse is found by bisection.

    Where ``a = weight @ direction`` is negative, ``direction`` is moved along ``weight`` until
    that product is ``exp(a) - 1``. So it exceeds -1, and any parameters give a bijection.
    """

    weight: Any
    direction: Any
    bias: Any = 0.0
    domain = codomain = real_vector

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(sizes := (self.weight.shape[-1], self.direction.shape[-1]))) > 1:
            raise ValueError(f"Planar: weight and direction must have one size, got {sizes}")

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"weight": real_vector, "direction": real_vector, "bias": real}

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, self.weight.shape[-1:])
        return shape

    def _moved(self) -> tuple[Array, Array]:
        """The direction that is used, and 1 plus its product with ``weight``."""
        a = (self.weight * self.direction).sum(-1)
        negative, square = jnp.where(a < 0, a, 0), jnp.where(a < 0, (self.weight**2).sum(-1), 1)
        direction = self.direction + quotient(expm1mx(negative), square)[..., None] * self.weight
        return direction, jnp.where(a < 0, jnp.exp(negative), 1 + a)

    def _project(self, x: Array) -> Array:
        return (self.weight * x).sum(-1) + self.bias

    def _step(self, z: Array) -> tuple[Array, Array]:
        """``y - x`` and the log-determinant, where ``x`` projects to ``z``."""
        direction, gain = self._moved()
        log_det = jnp.log(tanh(z) ** 2 + gain * jnp.exp(-2 * log_cosh(z)))
        return direction * tanh(z)[..., None], log_det

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        step, log_det = self._step(self._project(x))
        return x + step, log_det

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        target, gain = self._project(y), self._moved()[1]
        z = increasing_root(lambda z: z + (gain - 1) * jnp.tanh(z) - target, target)
        step, log_det = self._step(z)
        return y - step, -log_det


class Radial(Bijector):
    """Radial flow: stretches space by ``scale`` at ``center``, and not at all far from it.

    At distance ``r`` from ``center``, the stretch is ``(scale * width + r) / (width + r)``.

    >>> Radial([0.0, 0.0], 5.0, 3.0)([3.0, 4.0]).tolist()
    [6.0, 8.0]
    """

    center: Any
    width: Any = 1.0
    scale: Any = 1.0
    domain = codomain = real_vector

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        return {"center": real_vector, "width": positive, "scale": positive}

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, self.center.shape[-1:])
        return shape

    def _distance(self, x: Array) -> Array:
        """From ``center``, in units of ``width``, and with a finite slope at 0."""
        square = (((x - self.center) / self.width[..., None]) ** 2).sum(-1)
        return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))

    def _stretch(self, r: Array) -> tuple[Array, Array]:
        """The factor at distance ``r``, and the log-determinant. All terms are positive."""
        near = 1 / (1 + r)
        far = jnp.where(r < 1, r * near, 1 - near)
        across, along = self.scale * near + far, self.scale * near**2 + far * (1 + near)
        return across[..., None], (self.center.shape[-1] - 1) * jnp.log(across) + jnp.log(along)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        factor, log_det = self._stretch(self._distance(x))
        return self.center + (x - self.center) * factor, log_det

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        # The root of r² + (scale - s) r = s, in whichever form does not cancel.
        s = self._distance(y)
        half = (self.scale - s) / 2
        total = jnp.sqrt(half**2 + s) + jnp.where(half >= 0, half, -half)
        factor, log_det = self._stretch(jnp.where(half >= 0, s / total, total))
        return self.center + (y - self.center) / factor, -log_det
