"""The base class: owns casting, broadcasting and validation, so that a map holds its formulas."""

import functools
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import Shape, describe, is_traced
from probjax._pytree import Pytree
from probjax.constraints import Constraint, real

Values: TypeAlias = ArrayLike | Sequence[Any]


class Bijector(Pytree):
    """An invertible map, as a frozen pytree of its parameters.

    A subclass defines ``_forward_and_log_det`` and ``_inverse_and_log_det``, which see float32 or
    wider, and lists its parameters in ``arg_constraints``. It overrides ``domain``, ``codomain``
    and ``sign`` where they apply, and the two shape methods if it changes the shape of an event.
    """

    def __post_init__(self) -> None:
        subjects = {name: f"{type(self).__name__}: {name}" for name in self.arg_constraints}
        values = {name: _as_reals(vars(self)[name], subjects[name]) for name in subjects}
        dtype = jnp.result_type(*values.values(), float)
        for name, constraint in self.arg_constraints.items():
            with jax.ensure_compile_time_eval():  # A constant is checked even under `jit`.
                value = jnp.asarray(values[name], dtype)
                if not is_traced(value) and not np.all(constraint.check(value)):
                    raise ValueError(
                        f"{subjects[name]} must be {constraint}, got {describe(value)}"
                    )
            self._set(**{name: value})
        try:
            shape = self._batch_shape
        except ValueError:
            listed = " and ".join(f"{name} {value.shape}" for name, value in values.items())
            raise ValueError(
                f"{type(self).__name__}: batch shapes must broadcast together, got {listed}"
            ) from None
        self._set(**self._broadcast_params(shape))

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        """The set that each parameter must lie in, by name."""
        return {}

    @property
    def domain(self) -> Constraint:
        """The set that inputs lie in."""
        return real

    @property
    def codomain(self) -> Constraint:
        """The set that outputs lie in."""
        return real

    @property
    def event_dim(self) -> int:
        """How many trailing axes make up one input."""
        return self.domain.event_dim

    @property
    def bijective(self) -> bool:
        """Whether each output comes from exactly one input."""
        return True

    @property
    def sign(self) -> Array | int:
        """1 where an elementwise map increases and -1 where it decreases."""
        raise NotImplementedError(f"{type(self).__name__} is not monotone, so it has no sign")

    @property
    def inv(self) -> "Bijector":
        """The inverse map; ``b.inv.inv`` is ``b``."""
        return Inverse(self)

    def __call__(self, x: Values) -> Array:
        """``forward(x)``."""
        return self.forward(x)

    def forward(self, x: Values) -> Array:
        """The image of ``x``."""
        return self.forward_and_log_det(x)[0]

    def inverse(self, y: Values) -> Array:
        """The input whose image is ``y``."""
        return self.inverse_and_log_det(y)[0]

    def log_det_jacobian(self, x: Values) -> Array:
        """``log |det J|`` of ``forward`` at ``x``, without the event axes."""
        return self.forward_and_log_det(x)[1]

    def forward_and_log_det(self, x: Values) -> tuple[Array, Array]:
        """``forward(x)`` and ``log_det_jacobian(x)``, sharing work."""
        return self._apply(self._value(x, self.domain), inverse=False)

    def inverse_and_log_det(self, y: Values) -> tuple[Array, Array]:
        """``inverse(y)``, and ``log |det J|`` of ``inverse`` at ``y``."""
        return self._apply(self._value(y, self.codomain), inverse=True)

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of ``forward(x)`` for an ``x`` of ``shape``."""
        return jnp.broadcast_shapes(shape, self._batch_shape + (1,) * self.event_dim)

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of ``inverse(y)`` for a ``y`` of ``shape``."""
        return jnp.broadcast_shapes(shape, self._batch_shape + (1,) * self.codomain.event_dim)

    # Hooks. A log-determinant only has to broadcast to its shape.

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        raise NotImplementedError(f"{type(self).__name__} has no formula for forward")

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        raise NotImplementedError(f"{type(self).__name__} has no formula for inverse")

    @property
    def _is_affine(self) -> bool:
        """Whether the Jacobian is constant, so that moments carry over."""
        return False

    @property
    def _steps(self) -> tuple["Bijector", ...]:
        """The maps that this one applies in turn, none of them a composition."""
        return (self,)

    # What stands between the public methods and the hooks.

    @property
    def _batch_shape(self) -> Shape:
        shapes = ((jnp.shape(vars(self)[n]), c.event_dim) for n, c in self.arg_constraints.items())
        return jnp.broadcast_shapes(*(leading(shape, rank) for shape, rank in shapes))

    def _broadcast_params(self, batch_shape: Shape) -> dict[str, Array]:
        params = {}
        for name, constraint in self.arg_constraints.items():
            value = vars(self)[name]
            own = value.shape[value.ndim - constraint.event_dim :]
            params[name] = jnp.broadcast_to(value, batch_shape + own)
        return params

    def _spread_over(self, shape: Shape) -> Self:
        """The same map, with a copy of its parameters for each event in an input of ``shape``."""
        return self._replace(**self._broadcast_params(leading(shape, self.event_dim)))

    def _checks(self) -> list[Array]:
        """For each parameter, which members of its batch are valid."""
        return [c.check(vars(self)[name]) for name, c in self.arg_constraints.items()]

    def _value(self, value: Values, constraint: Constraint) -> Array:
        subject = f"{type(self).__name__}: value"
        x = _as_reals(value, subject)
        if x.ndim < constraint.event_dim:
            raise ValueError(
                f"{subject} must have at least {constraint.event_dim} axes, got shape {x.shape}"
            )
        return x

    @functools.partial(jax.jit, static_argnames="inverse", inline=True)
    def _apply(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        dtype = jnp.result_type(x, *jax.tree.leaves(self), float)
        wide = jnp.promote_types(dtype, jnp.float32)
        b = self._replace(**{n: jnp.asarray(vars(self)[n], wide) for n in self.arg_constraints})
        y, log_det = (b._inverse_and_log_det if inverse else b._forward_and_log_det)(x.astype(wide))
        rank = (self.domain if inverse else self.codomain).event_dim
        if self.arg_constraints:  # A product, unlike a selection, makes gradients NaN too.
            ok = functools.reduce(jnp.logical_and, self._checks())
            factor = jnp.where(ok, 1, jnp.nan).astype(wide)
            y, log_det = y * jnp.expand_dims(factor, range(-rank, 0)), log_det * factor
        return y.astype(dtype), jnp.broadcast_to(log_det, leading(y.shape, rank)).astype(dtype)


class Inverse(Bijector):
    """``bijector`` run backwards; made by ``bijector.inv``."""

    bijector: Bijector

    def __post_init__(self) -> None:
        check_bijector_type(self.bijector, "Inverse: bijector")

    @property
    def domain(self) -> Constraint:
        return self.bijector.codomain

    @property
    def codomain(self) -> Constraint:
        return self.bijector.domain

    @property
    def bijective(self) -> bool:
        return self.bijector.bijective

    @property
    def sign(self) -> Array | int:
        return self.bijector.sign

    @property
    def inv(self) -> Bijector:
        return self.bijector

    def forward_shape(self, shape: Shape) -> Shape:
        return self.bijector.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.bijector.forward_shape(shape)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self.bijector.inverse_and_log_det(x)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.bijector.forward_and_log_det(y)

    @property
    def _is_affine(self) -> bool:
        return self.bijector._is_affine

    @property
    def _steps(self) -> tuple[Bijector, ...]:
        return tuple(step.inv for step in reversed(self.bijector._steps))

    def _spread_over(self, shape: Shape) -> Self:
        return self._replace(bijector=self.bijector._spread_over(self.forward_shape(shape)))

    def _checks(self) -> list[Array]:
        return self.bijector._checks()


def leading(shape: Shape, rank: int) -> Shape:
    """``shape`` without its last ``rank`` axes."""
    return shape[: len(shape) - rank]


def check_bijector_type(value: Any, subject: str) -> None:
    if not isinstance(value, Bijector):
        raise TypeError(f"{subject} must be a probjax bijector, got {value!r}")


def _as_reals(value: Values, subject: str) -> Array:
    try:
        if not isinstance(value, Array | float) and not is_traced(value):
            host = np.asarray(value)
            if host.dtype.kind in "iu":  # JAX would wrap a large one around.
                value = host.astype(float) if host.ndim else float(host)
        with jax.ensure_compile_time_eval():
            array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{subject} must be an array of real numbers, got {value!r}") from error
    if jnp.iscomplexobj(array) or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"{subject} must be an array of real numbers, got {array.dtype}")
    return array
