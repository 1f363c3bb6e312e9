import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._pytree import alias
from probjax.constraints import Constraint, IntervalSet, independent, unwrap_independent
from probjax.distributions._base import Distribution, IntervalWithAtoms, Shape, is_atom, quadrature
from probjax.distributions._base.quadrature import Bound, Integrator
from probjax.distributions._combinators.composite import Collection, check_array_valued
from probjax.distributions._combinators.mixture_base import MixtureBase
from probjax.distributions._discrete.categorical import Categorical


class ListedMixture(MixtureBase):
    """A mixture whose components are separate distributions."""

    _members = alias("components")

    @property
    def support(self) -> Constraint:
        supports = [member.support for member in self._members]
        entries = [unwrap_independent(support) for support in supports]
        intervals = [entry for entry in entries if isinstance(entry, IntervalSet)]
        rank = len(self.event_shape)
        if len(intervals) < len(entries):
            same = len({jax.tree.structure(support) for support in supports}) == 1
            if same and not jax.tree.leaves(supports):
                return supports[0]
            return self._unbounded_support(discrete=supports[0].is_discrete)
        low = functools.reduce(jnp.minimum, [entry.low for entry in intervals])
        high = functools.reduce(jnp.maximum, [entry.high for entry in intervals])
        atoms = tuple(a for e in entries if isinstance(e, IntervalWithAtoms) for a in e.atoms)
        discrete = any(entry.is_discrete for entry in entries)
        if atoms and not discrete:
            return independent(IntervalWithAtoms(low, high, atoms=atoms), rank)
        return independent(IntervalSet(low, high, integer=discrete), rank)

    def _each(self, method: str, *args: Array) -> Array:
        results = (getattr(member, method)(*args) for member in self._members)
        return jnp.stack(jnp.broadcast_arrays(*results), -1)

    def _each_log_prob(self, x: Array) -> tuple[Array, int]:
        log_probs = (member._score(member._fill_ignored(x)) for member in self._members)
        return jnp.stack(jnp.broadcast_arrays(*log_probs)), 0

    def _each_is_atom(self, x: Array) -> Array:
        return jnp.stack(jnp.broadcast_arrays(*(is_atom(m.support, x) for m in self._members)), -1)

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        parts = [member._integrator(low, high) for member in self._members]
        return quadrature.combine(parts, jnp.unstack(self._choice.probs, axis=-1))

    def _each_range(self) -> tuple[Array, Array]:
        ranges = [member._range("sample") for member in self._members]
        ends = [r.low for r in ranges], [r.high for r in ranges]
        low, high = (jnp.stack(jnp.broadcast_arrays(*end), -1) for end in ends)
        return low, high

    def _draw_chosen(self, key: Array, shape: Shape) -> Array:
        choice_key, *keys = jax.random.split(key, 1 + len(self._members))
        shape, rank = self._sample_shape(shape), len(self.event_shape)
        choice = jnp.expand_dims(self._choice.sample(choice_key, shape), range(-rank, 0))
        draws = [
            member.sample(key, shape).astype(self.dtype)
            for member, key in zip(self._members, keys, strict=True)
        ]
        return jnp.select([choice == k for k in range(len(draws))], draws)


class Mixture(Collection, ListedMixture):
    """Mixture of any families: density ``Σ_k mixing.probs[..., k] components[k].prob(x)``.

    The components share an event shape, and are all discrete or none.

    >>> from probjax import Exponential, Normal
    >>> float(Mixture(Categorical(probs=[0.5, 0.5]), [Normal(3.0), Exponential(1.0)]).mean())
    2.0
    """

    mixing: Categorical
    components: Sequence[Distribution]

    def __post_init__(self) -> None:
        mixing, components = self.mixing, self.components
        if not isinstance(mixing, Categorical):
            raise TypeError(f"Mixture: mixing must be a Categorical, got {type(mixing).__name__}")
        if not isinstance(components, list | tuple):
            raise TypeError(f"Mixture: components must be a list, got {type(components).__name__}")
        if len(components) != mixing.num_classes:
            raise ValueError(
                f"Mixture: there must be a component for each of the {mixing.num_classes} classes "
                f"of mixing, got {len(components)}"
            )
        for index, component in enumerate(components):
            check_array_valued(component, f"Mixture: components[{index}]")
        if len(shapes := {c.event_shape for c in components}) > 1:
            raise ValueError(f"Mixture: components must share an event shape, got {sorted(shapes)}")
        if len({c.support.is_discrete for c in components}) > 1:
            names = " and ".join(type(c).__name__ for c in components)
            raise ValueError(f"Mixture: components must be all discrete or none, got {names}")
        self._set(components=tuple(components))
        super().__post_init__()

    @property
    def event_shape(self) -> Shape:
        return self.components[0].event_shape

    @property
    def dtype(self) -> np.dtype:
        dtype = jnp.result_type(*(component.dtype for component in self.components))
        return self._float_dtype if jnp.issubdtype(dtype, jnp.floating) else dtype
