"""The parameters of a distribution: declaring, validating, broadcasting and indexing them."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from probjax._checks import (
    Shape,
    Values,
    as_array,
    as_shape,
    check_rank,
    eagerly,
    is_traced,
    wide_dtype,
)
from probjax._pytree import REQUIRED, Field, Pytree, field, static
from probjax._sharing import broadcast_param, broadcast_shared, original
from probjax.constraints import Constraint
from probjax.distributions._base.validation import nan_unless_valid, require, resolve_validate_args

if TYPE_CHECKING:

    class Param:
        """To a type checker: passed as anything array-like, read back as an ``Array``."""

        def __get__(self, instance: Any, owner: Any = None) -> Array: ...
        def __set__(self, instance: Any, value: Values | None) -> None: ...

else:
    Param = Array


def param(
    constraint: Constraint,
    *,
    default: Any = REQUIRED,
    kw_only: bool = False,
    read: str | None = None,
    alias: str | None = None,
) -> Any:
    """Declares a parameter of a family, and the set it must lie in.

    Args:
        constraint: The set. Its ``event_dim`` says how many axes are not batch axes.
        default: The value if none is passed. With ``None``, the parameter may be left out.
        kw_only: Whether it must be passed by keyword.
        read: The name of a method that gives the attribute, for a parameter that can be derived
            from another. ``vars(d)`` then has what was passed.
        alias: The name of the constructor's argument, where the attribute cannot have it because
            a method does, such as ``"mean"``.

    Returns:
        A field, to assign to an attribute annotated with ``Param``.
    """
    return Field(default, kw_only, read=read, alias=alias, constraint=constraint)


def common_batch_shape(shapes: list[Shape] | dict[str, Shape], family: str) -> Shape:
    """The broadcast of ``shapes``. An error lists them, by name if they have names."""
    try:
        return jnp.broadcast_shapes(*(shapes.values() if isinstance(shapes, dict) else shapes))
    except ValueError:
        items = [f"{n} {s}" for n, s in shapes.items()] if isinstance(shapes, dict) else shapes
        listed = " and ".join(map(str, items))
        raise ValueError(f"{family}: batch shapes must broadcast together, got {listed}") from None


@dataclass_transform(eq_default=False, field_specifiers=(field, static, param))
class Batched(Pytree):
    """A pytree in which every leaf starts with the same batch axes.

    That one invariant lets ``vmap`` and ``scan`` add a batch axis by stacking leaves, and lets
    reshaping and indexing be maps over them. Only a large matrix may keep axes of size 1 in place
    of batch axes, so that a shared one is not copied.
    """

    validate_args: bool | None = static(default=None, kw_only=True)
    _forms: ClassVar[tuple[str, ...]] = ()  # Parameters of which exactly one must be given.

    def __post_init__(self) -> None:
        self._check_one_of(self._forms)
        family = type(self).__name__
        self._set(validate_args=resolve_validate_args(self.validate_args, family))
        subjects = {name: f"{family}: {self._argument(name)}" for name in self.arg_constraints}
        values = {n: as_array(vars(self)[n], subjects[n], may_overflow=True) for n in subjects}
        reals = (values[name] for name, c in self.arg_constraints.items() if not c.is_discrete)
        dtype = jnp.result_type(*reals, float)
        for name, constraint in self.arg_constraints.items():
            # bfloat16 cannot count past 256.
            own_dtype = wide_dtype(dtype) if constraint.is_discrete else dtype
            with eagerly():
                value = jnp.asarray(values[name], own_dtype)
            check_rank(value.shape, constraint.event_dim, subjects[name])
            if self.validate_args is not False:
                require(constraint, value, subjects[name], report=bool(self.validate_args))
            self._set(**{name: value})
        self._broadcast_params()

    def _check_one_of(self, names: tuple[str, ...]) -> None:
        given = [name for name in names if vars(self)[name] is not None]
        if len(given) == 1 or not names:
            return
        many, none = ("both", "neither") if len(names) == 2 else (" and ".join(given), "none")
        raise ValueError(
            f"{type(self).__name__}: give exactly one of {', '.join(names[:-1])} and {names[-1]}, "
            f"got {many if given else none}"
        )

    def _further_constraints(self) -> dict[str, Constraint]:
        """Rules for parameters beyond those declared, such as one that involves another."""
        return {}

    def _broadcast_params(self) -> None:
        shapes = {self._argument(name): shape for name, shape in self._param_batch_shapes().items()}
        batch_shape = common_batch_shape(shapes, type(self).__name__)
        if self.validate_args is not False:  # Before broadcasting, which `jit` would trace.
            for name, constraint in self._further_constraints().items():
                subject = f"{type(self).__name__}: {self._argument(name)}"
                require(constraint, vars(self)[name], subject, report=bool(self.validate_args))
        for name, constraint in self.arg_constraints.items():
            self._set(**vars(broadcast_param(self, name, batch_shape, constraint.event_dim)))

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        """The set that each given parameter must lie in, by name."""
        return {
            name: f.constraint
            for name, f in self._fields.items()
            if f.constraint is not None and (vars(self)[name] is not None or f.default is not None)
        }

    @property
    def _parts(self) -> dict[str, "Batched"]:
        """The distributions that this one is made of, by attribute."""
        return {name: part for name, part in vars(self).items() if isinstance(part, Batched)}

    def _param_batch_shapes(self) -> dict[str, Shape]:
        shapes = {name: jnp.shape(vars(self)[name]) for name in self.arg_constraints}
        return {
            n: shapes[n][: len(shapes[n]) - c.event_dim] for n, c in self.arg_constraints.items()
        }

    @property
    def batch_shape(self) -> Shape:
        """The shape of the array of separate distributions that this object holds."""
        return jnp.broadcast_shapes(*self._param_batch_shapes().values())

    @property
    def _float_dtype(self) -> np.dtype:
        reals = (vars(self)[name] for name, c in self.arg_constraints.items() if not c.is_discrete)
        return jnp.result_type(*reals, *(p._float_dtype for p in self._parts.values()), float)

    @property
    def _strict(self) -> bool:
        """Whether values are checked too. A composite left at ``None`` follows its parts."""
        if self.validate_args is None:
            return any(part._strict for part in self._parts.values())
        return self.validate_args

    def _validity(self, skip: Container[str] = ()) -> Array | None:
        """Which members of the batch have valid parameters; ``None`` if nothing is checked."""
        if self.validate_args is False:
            return None
        rules = [*self.arg_constraints.items(), *self._further_constraints().items()]
        checks = [c.check(original(vars(self)[n], c.event_dim)) for n, c in rules if n not in skip]
        for name, part in self._parts.items():
            if name not in skip and (ok := part._validity()) is not None:
                checks.append(ok.all(range(len(self.batch_shape), ok.ndim)))
        if not checks:
            return None
        return jnp.broadcast_to(functools.reduce(jnp.logical_and, checks), self.batch_shape)

    def _prepare(self, *dtypes: DTypeLike) -> tuple[Self, Array | None]:
        """What a family's formulas work on, and which members of its batch are valid.

        Parameters are widened to float32 or ``dtypes``, and all those of an invalid member are NaN.
        This happens at each use rather than once, since a leaf can change without ``__init__``,
        as in an optimiser's step.
        """
        ok = self._validity()
        dtype = wide_dtype(jnp.result_type(self._float_dtype, *dtypes))
        fields: dict[str, Any] = {name: p._prepare(dtype)[0] for name, p in self._parts.items()}
        for name, constraint in self.arg_constraints.items():
            value = jnp.asarray(vars(self)[name], dtype)
            if ok is not None and constraint.event_dim >= 2:  # Keeps a shared matrix shared.
                fields[name] = nan_unless_valid(
                    value, constraint.check(value), constraint.event_dim
                )
            else:
                fields[name] = nan_unless_valid(value, ok, constraint.event_dim)
        return self._replace(**fields, validate_args=False), ok

    def _prepare_shared(self, dtype: DTypeLike, skip: Container[str] = ()) -> Self:
        """As ``_prepare``, but a parameter is NaN only for its own fault, and so stays shared.

        The parameters and parts in ``skip`` are left unchecked, and the parts can check themselves.
        """
        fields = {
            name: _map_parts(lambda part: part._prepare_shared(dtype), child)
            for name, child in self._children.items()
            if name not in skip
        }
        for name, constraint in self.arg_constraints.items():
            given = original(vars(self)[name], constraint.event_dim)
            is_checked = self.validate_args is not False and name not in skip
            ok = constraint.check(given) if is_checked else None
            value = nan_unless_valid(jnp.asarray(given, dtype), ok, constraint.event_dim)
            fields[name] = broadcast_shared(value, jnp.shape(vars(self)[name]))
        return self._replace(**fields, validate_args=False)

    def _unchecked(self) -> Self:
        """With ``validate_args=False``, in its parts too."""
        return self._replace(**_map_parts(Batched._unchecked, self._children), validate_args=False)

    def _map_batch(self, f: Callable[[Array, Shape], Array]) -> Self:
        """Applies ``f(leaf, shape of the leaf after the batch axes)`` to every leaf."""
        rank = len(self.batch_shape)
        return jax.tree.map(lambda leaf: f(leaf, jnp.shape(leaf)[rank:]), self)

    def broadcast_to(self, batch_shape: int | Sequence[int]) -> Self:
        """The same distributions, repeated to fill ``batch_shape``."""
        old, new = self.batch_shape, as_shape(batch_shape)
        if len(old) > len(new) or any(
            size not in (1, target) for size, target in zip(old[::-1], new[::-1], strict=False)
        ):
            raise ValueError(f"{type(self).__name__}: cannot broadcast batch shape {old} to {new}")
        return self._map_batch(lambda leaf, own: broadcast_shared(leaf, new + own))

    def _broadcast_batch(self, batch_shape: Shape) -> Self:
        """``broadcast_to`` for a composite's parts: copies nothing that has the shape already."""
        return self if self.batch_shape == batch_shape else self.broadcast_to(batch_shape)

    def reshape(self, batch_shape: int | Sequence[int]) -> Self:
        """The same distributions, arranged as ``batch_shape``. One size may be -1."""
        old, new = self.batch_shape, as_shape(batch_shape)
        try:
            new = jax.eval_shape(lambda: jnp.empty(old).reshape(new)).shape
        except (TypeError, ZeroDivisionError):
            raise ValueError(
                f"{type(self).__name__}: cannot reshape batch shape {old} to {new}"
            ) from None
        return self.broadcast_to(old)._map_batch(lambda leaf, own: leaf.reshape(new + own))

    def __getitem__(self, index: Any) -> Self:
        """Indexes the batch axes as NumPy would index an array of ``batch_shape``."""
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(
            np.asarray(i or np.empty(0, int)) if isinstance(i, list) else i for i in parts
        )
        # JAX clamps an index that is out of range, and a surplus one would reach the event axes.
        concrete = tuple(slice(None) if is_traced(i) else i for i in parts)
        try:
            if not any(map(jax.export.is_symbolic_dim, self.batch_shape)):
                np.broadcast_to(False, self.batch_shape)[concrete]
        except IndexError as error:
            raise IndexError(
                f"{type(self).__name__} of batch shape {self.batch_shape}: {error}"
            ) from None
        whole = self.broadcast_to(self.batch_shape)
        return whole._map_batch(lambda leaf, own: leaf[parts + (slice(None),) * len(own)])

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError(f"{type(self).__name__}: cannot iterate over batch shape ()")
        return (self[i] for i in range(self.batch_shape[0]))


def _map_parts(f: Callable[[Batched], Batched], tree: Any) -> Any:
    def is_part(node: Any) -> bool:
        return isinstance(node, Batched)

    return jax.tree.map(lambda node: f(node) if is_part(node) else node, tree, is_leaf=is_part)
