"""The base class: owns casting, broadcasting and validation, so that a map holds its formulas."""

import functools
import weakref
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import (
    Shape,
    Values,
    as_array,
    check_rank,
    describe,
    drop_last_axes,
    eagerly,
    is_traced,
    wide_dtype,
)
from probjax._pairing import paired_shape
from probjax._pytree import Pytree, alias
from probjax._sharing import broadcast_param, unrepeat
from probjax.bijectors._floats import straight_through
from probjax.constraints import Constraint, check_concrete, real

# Lets `b.inv.inv` be `b` when `b` is itself an inverse. By the `id` of the map that each holds.
_inverses: "weakref.WeakValueDictionary[int, Bijector]" = weakref.WeakValueDictionary()


class Bijector(Pytree):
    """An invertible map with its log-determinant, as in normalizing flows: a frozen pytree.

    A subclass defines ``_forward_and_log_det`` and ``_inverse_and_log_det``, which see float32 or
    wider, and lists its parameters in ``arg_constraints``. It overrides ``domain``, ``codomain``
    and ``sign`` where they apply, and ``_forward_event_shape`` and ``_inverse_event_shape`` if it
    changes the shape of an event. Parameters are converted, checked and broadcast together on
    construction.
    """

    _output_dim = alias("codomain.event_dim")

    def __post_init__(self) -> None:
        family, constraints = type(self).__name__, self.arg_constraints
        values = {
            name: as_array(
                vars(self)[name], f"{family}: {name}", promote_integers=True, may_overflow=True
            )
            for name in constraints
        }
        reals = [values[name] for name, c in constraints.items() if not c.is_discrete]
        # Python numbers stay weakly typed, so that precision follows the input.
        weak = all(v.weak_type and jnp.issubdtype(v.dtype, jnp.floating) for v in reals)
        dtype = None if weak else jnp.result_type(*reals, float)
        for name, constraint in constraints.items():
            with eagerly():  # Counts are floats, which `grad` accepts.
                value = jnp.asarray(values[name], jnp.float32 if constraint.is_discrete else dtype)
            check_rank(value.shape, constraint.event_dim, f"{family}: {name}")
            self._set(**{name: value})
        try:
            shape = self._batch_shape
        except ValueError:
            listed = " and ".join(f"{name} {value.shape}" for name, value in values.items())
            raise ValueError(
                f"{family}: batch shapes must broadcast together, got {listed}"
            ) from None
        for name, constraint in self._rules():
            _require(constraint, vars(self)[name], f"{family}: {name}")
        self._set(**vars(self._broadcast_batch(shape)))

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
        return _inverses.get(id(self)) or Inverse(self)

    def __call__(self, x: Values) -> Array:
        """``forward(x)``."""
        return self.forward(x)

    def forward(self, x: Values) -> Array:
        """The image of ``x``."""
        return self._transform(x, inverse=False)[0]

    def inverse(self, y: Values) -> Array:
        """The input whose image is ``y``; one such input if the map is not bijective."""
        return self._transform(y, inverse=True)[0]

    def log_det_jacobian(self, x: Values) -> Array:
        """``log |det J|`` of ``forward`` at ``x``, without the event axes."""
        return self.forward_and_log_det(x)[1]

    def forward_and_log_det(self, x: Values) -> tuple[Array, Array]:
        """``forward(x)`` and ``log_det_jacobian(x)``, sharing work."""
        self._require_log_det()
        return self._transform(x, inverse=False)

    def inverse_and_log_det(self, y: Values) -> tuple[Array, Array]:
        """``inverse(y)``, and ``log |det J|`` of ``inverse`` at ``y``."""
        self._require_log_det()
        return self._transform(y, inverse=True)

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of ``forward(x)`` for an ``x`` of ``shape``."""
        batch, event = self._split(shape, self.event_dim)
        return batch + self._forward_event_shape(event)

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of ``inverse(y)`` for a ``y`` of ``shape``."""
        batch, event = self._split(shape, self._output_dim)
        return batch + self._inverse_event_shape(event)

    # Hooks. A log-determinant only has to broadcast to its shape.

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        raise NotImplementedError(f"{type(self).__name__} must define _forward_and_log_det")

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        raise NotImplementedError(f"{type(self).__name__} must define _inverse_and_log_det")

    def _forward_event_shape(self, shape: Shape) -> Shape:
        """The shape of one output. Raises if the map does not take an input of ``shape``."""
        return shape

    def _inverse_event_shape(self, shape: Shape) -> Shape:
        return self._forward_event_shape(shape)

    def _into_codomain(self, y: Array) -> Array:
        """The image of a finite input, moved back if rounding to its type has carried it out."""
        return y

    def _further_constraints(self) -> dict[str, Constraint]:
        """Rules for parameters beyond ``arg_constraints``, such as one that involves another."""
        return {}

    @property
    def _is_affine(self) -> bool:
        """Whether the Jacobian is constant, so that moments carry over."""
        return False

    @property
    def _rearranges(self) -> bool:
        """Whether the map only moves entries around."""
        return False

    @property
    def _maps_trees(self) -> bool:
        """Whether inputs or outputs are pytrees, which no combinator takes."""
        return False

    @property
    def _steps(self) -> tuple["Bijector", ...]:
        """The maps that this one applies in turn, none of them a composition."""
        return (self,)

    # What stands between the public methods and the hooks.

    @property
    def _batch_shape(self) -> Shape:
        shapes = ((jnp.shape(vars(self)[n]), c.event_dim) for n, c in self.arg_constraints.items())
        return jnp.broadcast_shapes(*(drop_last_axes(shape, rank) for shape, rank in shapes))

    def _broadcast_batch(self, batch_shape: Shape) -> Self:
        """The same map with its parameters broadcast against ``batch_shape``.

        Leaves that start with the same axes stay aligned when ``vmap`` or ``scan`` stacks them. A
        large matrix only gains axes of size 1, so that a shared one is not copied.
        """
        b, batch_shape = self, jnp.broadcast_shapes(batch_shape, self._batch_shape)
        for name, constraint in self.arg_constraints.items():
            b = broadcast_param(b, name, batch_shape, constraint.event_dim)
        return b

    @property
    def _reals(self) -> list[Array]:
        """The leaves that set the precision of results."""
        counts = {name for name, c in self.arg_constraints.items() if c.is_discrete}
        fields = [vars(self)[n] for n, f in self._fields.items() if not (f.static or n in counts)]
        reals = []
        for leaf in jax.tree.leaves(fields, is_leaf=lambda node: isinstance(node, Bijector)):
            if isinstance(leaf, Bijector):
                reals += leaf._reals
            elif jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
                reals.append(leaf)
        return reals

    def _rules(self) -> list[tuple[str, Constraint]]:
        return [*self.arg_constraints.items(), *self._further_constraints().items()]

    def _checks(self) -> list[Array]:
        """For each rule, which members of the batch obey it."""
        return [constraint.check(vars(self)[name]) for name, constraint in self._rules()]

    def _require_log_det(self) -> None:
        if not self.bijective:
            raise ValueError(f"{self} is not bijective, so it has no log-determinant")

    @property
    def _paired(self) -> bool:
        """Whether it is made from a prediction, whose rows its inputs are paired with."""
        return False

    def _transform(self, value: Values, *, inverse: bool) -> tuple[Array, Array]:
        x, shared = as_reals(value, f"{type(self).__name__}: value"), unrepeat(self)
        if self._paired and not self.event_dim:
            x = x.reshape(paired_shape(x.shape, self._batch_shape))
        if shared is not self:  # The copies may have been all that had the batch shape.
            batch, event = self._split(x.shape, self._output_dim if inverse else self.event_dim)
            x = jnp.broadcast_to(x, batch + event)
        return shared._apply(x, inverse=inverse)

    def _split(self, shape: Shape, rank: int) -> tuple[Shape, Shape]:
        """The batch shape of a result, and the event shape of a value of ``shape``."""
        subject, shape = f"{type(self).__name__}: value", tuple(shape)
        check_rank(shape, rank, subject)
        batch, own = drop_last_axes(shape, rank), self._batch_shape
        try:
            return jnp.broadcast_shapes(batch, own), shape[len(batch) :]
        except ValueError:
            raise ValueError(
                f"{subject} must broadcast with batch shape {own}, got shape {shape}"
            ) from None

    @functools.partial(jax.jit, static_argnames="inverse", inline=True)
    def _apply(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        self._split(x.shape, self._output_dim if inverse else self.event_dim)
        (self.inverse_shape if inverse else self.forward_shape)(x.shape)  # Both raise on a misfit.
        dtype = jnp.result_type(x, *self._reals, float)
        wide = wide_dtype(dtype)
        b = self._replace(**{n: jnp.asarray(vars(self)[n], wide) for n in self.arg_constraints})
        y, log_det = (b._inverse_and_log_det if inverse else b._forward_and_log_det)(x.astype(wide))
        y, rank = y.astype(dtype), self.event_dim if inverse else self._output_dim
        if not inverse and (inside := b._into_codomain(y)) is not y:
            finite = jnp.isfinite(x).all(range(-self.event_dim, 0))
            y = straight_through(y, jnp.where(jnp.expand_dims(finite, range(-rank, 0)), inside, y))
        if self.arg_constraints:  # A product, unlike a selection, makes gradients NaN too.
            ok = functools.reduce(jnp.logical_and, self._checks())
            factor = jnp.where(ok, 1, jnp.nan).astype(dtype)
            y, log_det = y * jnp.expand_dims(factor, range(-rank, 0)), log_det * factor
        return y, jnp.broadcast_to(log_det, drop_last_axes(y.shape, rank)).astype(dtype)


class Inverse(Bijector):
    """The inverse of ``bijector``; made by ``bijector.inv``."""

    bijector: Bijector

    domain = alias("bijector.codomain")
    codomain = alias("bijector.domain")
    event_dim = alias("bijector._output_dim")
    bijective = alias("bijector.bijective")
    sign = alias("bijector.sign")
    _is_affine = alias("bijector._is_affine")
    _rearranges = alias("bijector._rearranges")
    _output_dim = alias("bijector.event_dim")
    _batch_shape = alias("bijector._batch_shape")
    _checks = alias("bijector._checks")
    _paired = alias("bijector._paired")
    _maps_trees = alias("bijector._maps_trees")

    def __post_init__(self) -> None:
        check_bijector_type(self.bijector, "Inverse: bijector", allow_trees=True)

    @property
    def inv(self) -> Bijector:
        _inverses[id(self.bijector)] = self
        return self.bijector

    def forward_shape(self, shape: Shape) -> Shape:
        return self.bijector.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.bijector.forward_shape(shape)

    def _transform(self, value: Values, *, inverse: bool) -> tuple[Array, Array]:
        if self._maps_trees:
            return self.bijector._transform(value, inverse=not inverse)
        return super()._transform(value, inverse=inverse)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self.bijector._apply(x, inverse=True)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self.bijector._apply(y, inverse=False)

    @property
    def _steps(self) -> tuple[Bijector, ...]:
        return tuple(step.inv for step in reversed(self.bijector._steps))

    def _broadcast_batch(self, batch_shape: Shape) -> Self:
        return self._replace(bijector=self.bijector._broadcast_batch(batch_shape))

    def _require_log_det(self) -> None:
        self.bijector._require_log_det()


def as_reals(value: Values, subject: str) -> Array:
    """A bijector's parameter or input, in which Python and NumPy integers become floats."""
    return as_array(value, subject, promote_integers=True)


def check_bijector_type(value: Any, subject: str, *, allow_trees: bool = False) -> None:
    if not isinstance(value, Bijector):
        raise TypeError(f"{subject} must be a probjax bijector, got {value!r}")
    if value._maps_trees and not allow_trees:
        raise TypeError(
            f"{subject} must map arrays to arrays, got {value}. Apply it to the values yourself; "
            "Concatenate maps the slices of one array"
        )


def check_event_shape(b: Bijector, shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise ValueError(f"{type(b).__name__}: value must end in shape {expected}, got {shape}")


def static_range(low: Any, high: Any, family: str) -> dict[str, float]:
    """``low`` and ``high`` as Python floats, for a map that has them in its structure."""
    got = f"{describe(low)} and {describe(high)}"
    bounds = [as_reals(bound, f"{family}: low and high") for bound in (low, high)]
    if is_traced(bounds) or any(bound.ndim for bound in bounds):
        raise TypeError(f"{family}: low and high must be single concrete numbers, got {got}")
    if not float(low) < float(high):
        raise ValueError(f"{family}: low must be less than high, got {got}")
    return {"low": float(low), "high": float(high)}


def _require(constraint: Constraint, value: Array, subject: str) -> None:
    if not is_traced((value, constraint)) and not check_concrete(constraint, value).all():
        raise ValueError(f"{subject} must be {constraint}, got {describe(value)}")
