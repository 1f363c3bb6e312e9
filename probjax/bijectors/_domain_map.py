"""From a constraint to a map onto it."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from probjax import constraints as c
from probjax._checks import check_callable
from probjax._pytree import Pytree
from probjax.bijectors._bijector import Bijector, check_bijector_type
from probjax.bijectors._compose import Compose
from probjax.bijectors._image import ImageSet
from probjax.bijectors._independent import Independent
from probjax.bijectors._interval import Interval
from probjax.bijectors._join import Concatenate, Stack
from probjax.bijectors._ordered import Ordered
from probjax.bijectors._projections import _AvoidZero, _InvertibleTriangle, _Normalize
from probjax.bijectors._rearrange import Identity
from probjax.bijectors._simplex import Softmax, StickBreaking
from probjax.bijectors._trees import JointMap
from probjax.bijectors._triangles import (
    CorrCholesky,
    CorrMatrix,
    LowerCholesky,
    LowerTriangular,
    PositiveDefinite,
)
from probjax.bijectors._zero_sum import ZeroSum
from probjax.constraints import Constraint, JoinedSet, check_constraint_type, invertible_lower

Factory: TypeAlias = Callable[[Any], Bijector]


class DomainMap:
    """A function from constraints to maps, which ``register`` extends."""

    def __init__(self, name: str, doc: str, *, fallback: "DomainMap | None" = None) -> None:
        self.__name__, self.__doc__ = name, doc
        self._factories: dict[type, Factory] = {}
        self._instances: list[tuple[Constraint, Factory]] = []
        self._chain: list[DomainMap] = [self] if fallback is None else [self, fallback]

    def register(
        self, constraint: Constraint | type[Constraint], factory: Factory | None = None
    ) -> Any:
        """Makes ``factory(constraint)`` the map for a class of constraints, or for one object.

        Without ``factory``, it is a decorator. A class covers its subclasses.
        """
        subject = f"{self.__name__}.register"
        if not (isinstance(constraint, type) and issubclass(constraint, Constraint)):
            check_constraint_type(constraint, f"{subject}: constraint")
        if factory is None:
            return functools.partial(self.register, constraint)
        check_callable(f"{subject}: factory", factory)
        if isinstance(constraint, type):
            self._factories[constraint] = factory
        else:
            self._instances.insert(0, (constraint, factory))
        return factory

    def __call__(self, constraint: Any) -> Bijector:
        maps = jax.tree.map_with_path(
            lambda path, set_: self._onto(set_, f"constraint{jax.tree_util.keystr(path)}"),
            constraint,
            is_leaf=lambda node: node is None or isinstance(node, Pytree),
        )
        return maps if isinstance(constraint, Constraint) else JointMap(maps)

    def _onto(self, constraint: Constraint, name: str) -> Bijector:
        check_constraint_type(constraint, f"{self.__name__}: {name}")
        if isinstance(constraint, type(c.dependent)):
            raise ValueError(
                f"{self.__name__}: {name} depends on other values, so there is no one map onto it. "
                "JointNamed.condition maps such parts in turn"
            )
        if constraint.is_discrete:
            raise ValueError(
                f"{self.__name__}: {name} must be continuous, as no map from the real numbers "
                f"covers a discrete set smoothly, got '{constraint}'"
            )
        b = self._find(constraint)(constraint)
        check_bijector_type(b, f"{self.__name__}: the result of the factory for '{constraint}'")
        return b

    def _find(self, constraint: Constraint) -> Factory:
        for registry in self._chain:
            for known, factory in registry._instances:
                if known is constraint:
                    return factory
        for cls in type(constraint).__mro__:
            for registry in self._chain:
                if cls in registry._factories:
                    return registry._factories[cls]
        raise NotImplementedError(
            f"{self.__name__}: no map is known onto '{constraint}'. "
            f"Add one with {self.__name__}.register"
        )

    def __repr__(self) -> str:
        return self.__name__


biject_to = DomainMap(
    "biject_to",
    """A constraining bijection from the reals onto a set, or onto its interior, for densities.

    A pytree of sets gives a ``JointMap``.
    """,
)
transform_to = DomainMap(
    "transform_to",
    """A map from unconstrained reals onto a set, for optimisation. It need not be bijective.""",
    fallback=biject_to,
)


def _onto_interval(interval: c.IntervalSet) -> Bijector:
    if interval is c.real or interval is c.extended_real:
        return Identity()
    return Interval(interval.low, interval.high)


def _no_bijection(constraint: Constraint) -> Bijector:
    raise NotImplementedError(
        f"biject_to: no smooth bijection from the real numbers onto '{constraint}' exists. "
        "transform_to gives a map that is not bijective"
    )


def _onto_joined(onto: DomainMap, joined: JoinedSet) -> Bijector:
    parts, layout = [onto(part) for part in joined.parts], joined.layout
    if layout.is_stack:
        return Stack(parts, min(layout.axis + parts[0]._output_dim - parts[0].event_dim, -1))
    sizes = [
        b.inverse_shape((size,))[-1] if b._output_dim == 1 == -layout.axis else size
        for b, size in zip(parts, layout.sizes, strict=True)
    ]
    return Concatenate(parts, sizes, layout.axis)


def _register_combinators(onto: DomainMap) -> None:
    onto.register(JoinedSet, functools.partial(_onto_joined, onto))
    onto.register(ImageSet, lambda image: Compose([onto(image.inputs), image.step]))
    onto.register(c.IndependentSet, lambda set_: Independent(onto(set_.base), set_.ndims))


biject_to.register(c.IntervalSet, _onto_interval)
biject_to.register(type(c.weights), lambda _: Independent(Interval(0.0, jnp.inf), 1))
biject_to.register(type(c.log_weights), lambda _: Independent(Identity(), 1))
biject_to.register(type(c.simplex), lambda _: StickBreaking())
biject_to.register(type(c.ordered), lambda _: Ordered())
biject_to.register(type(c.lower_triangular), lambda _: LowerTriangular())
biject_to.register(type(c.lower_cholesky), lambda _: LowerCholesky())
biject_to.register(type(c.corr_cholesky), lambda _: CorrCholesky())
biject_to.register(type(c.positive_definite), lambda _: PositiveDefinite())
biject_to.register(type(c.corr_matrix), lambda _: CorrMatrix())
biject_to.register(c.ZeroSumSet, lambda set_: ZeroSum(set_.ndims))
biject_to.register(type(c.sphere), _no_bijection)
biject_to.register(type(c.nonzero), _no_bijection)
biject_to.register(type(invertible_lower), _no_bijection)
transform_to.register(type(c.simplex), lambda _: Softmax())
transform_to.register(type(c.sphere), lambda _: _Normalize())
transform_to.register(type(c.nonzero), lambda _: _AvoidZero())
transform_to.register(type(invertible_lower), lambda set_: _InvertibleTriangle(set_.lower))
_register_combinators(biject_to)
_register_combinators(transform_to)
