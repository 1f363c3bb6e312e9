import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from probjax._pairing import pair_leaves
from probjax._pytree import alias
from probjax._sharing import broadcast_shared, original
from probjax.constraints import Constraint, IntervalSet, independent, unwrap_independent
from probjax.distributions._base import (
    Distribution,
    IntervalWithAtoms,
    Shape,
    is_atom,
    safe_multiply,
)
from probjax.distributions._base.batched import common_batch_shape
from probjax.distributions._base.labels import is_reused
from probjax.distributions._base.quadrature import Bound, Integrand, Integrator, is_whole_line
from probjax.distributions._combinators.composite import check_array_valued
from probjax.distributions._combinators.mixture_base import MixtureBase
from probjax.distributions._discrete.categorical import Categorical
from probjax.special import has_short_rows


class MixtureSameFamily(MixtureBase):
    """Mixture of one family, such as a Gaussian mixture model.

    Its density is ``Σ_k mixing.probs[..., k] components[..., k].prob(x)``: the last batch axis of
    ``components`` runs over the components.

    >>> from probjax import Normal
    >>> d = MixtureSameFamily(Categorical(probs=[0.25, 0.75]), Normal([0.0, 4.0], 1.0))
    >>> float(d.mean())
    3.0
    """

    mixing: Categorical
    components: Distribution

    batch_shape = alias("mixing.batch_shape")
    event_shape = alias("components.event_shape")

    def __post_init__(self) -> None:
        super().__post_init__()
        mixing, components = self.mixing, self.components
        if not isinstance(mixing, Categorical):
            raise TypeError(
                f"MixtureSameFamily: mixing must be a Categorical, got {type(mixing).__name__}"
            )
        check_array_valued(components, "MixtureSameFamily: components")
        if components.batch_shape[-1:] != (mixing.num_classes,):
            raise ValueError(
                "MixtureSameFamily: the batch shape of components must end in the "
                f"{mixing.num_classes} classes of mixing, got {components.batch_shape}"
            )
        if self._paired:
            mixing = pair_leaves(mixing, mixing.batch_shape, components.batch_shape[:-1])
        shapes = {"mixing": mixing.batch_shape, "components": components.batch_shape[:-1]}
        shape = common_batch_shape(shapes, "MixtureSameFamily")
        self._set(
            mixing=mixing.broadcast_to(shape),
            components=components._broadcast_batch((*shape, mixing.num_classes)),
        )

    @property
    def support(self) -> Constraint:
        support = self.components.support
        if isinstance(entry := unwrap_independent(support), IntervalSet):
            return independent(self._hull(entry), support.event_dim)
        if any(map(jnp.ndim, jax.tree.leaves(support))):
            return self._unbounded_support(discrete=support.is_discrete)
        return support

    def _hull(self, entry: IntervalSet) -> IntervalSet:
        """An interval that holds those of all components."""
        shape = self.components.batch_shape + self.event_shape

        def by_component(bound: Array) -> Array:
            return jnp.moveaxis(jnp.broadcast_to(bound, shape), len(self.batch_shape), 0)

        if jnp.ndim(entry.low):
            entry = entry._replace(low=by_component(entry.low).min(0))
        if jnp.ndim(entry.high):
            entry = entry._replace(high=by_component(entry.high).max(0))
        if isinstance(entry, IntervalWithAtoms):
            entry = entry._replace(atoms=tuple(a for at in entry.atoms for a in by_component(at)))
        return entry

    @property
    def dtype(self) -> np.dtype:
        dtype = self.components.dtype
        return self._float_dtype if jnp.issubdtype(dtype, jnp.floating) else dtype

    def _each(self, method: str, *args: Array) -> Array:
        values = (jnp.expand_dims(x, -len(self.event_shape) - 1) for x in args)
        results = getattr(self.components, method)(*values)
        return results if args else jnp.moveaxis(results, len(self.batch_shape), -1)

    def _each_log_prob(self, x: Array) -> tuple[Array, int]:
        components = self.components
        if self._is_shared_by(x):  # Then the values make the better inner loop.
            rank = max(x.ndim, len(self.batch_shape)) + 1
            components, axis = jax.tree.map(lambda p: _last_axis_first(p, rank), components), 0
        else:
            x, axis = jnp.expand_dims(x, -len(self.event_shape) - 1), -1
        return components._score(components._fill_ignored(x)), axis

    def _is_shared_by(self, x: Array) -> bool:
        """Whether several values share a few components, all of whose parameters are numbers."""
        leaves = jax.tree.leaves(self.components)
        if self.event_shape or {leaf.shape for leaf in leaves} != {self.components.batch_shape}:
            return False
        rows = jnp.broadcast_shapes(*(original(leaf).shape for leaf in leaves))[:-1]
        is_few = has_short_rows(leaves[0]) and self.mixing.num_classes <= 16
        return is_few and is_reused(rows, x)

    def _each_is_atom(self, x: Array) -> Array:
        return is_atom(self.components.support, x[..., None])

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        if not is_whole_line(low, high):
            low, high = jnp.expand_dims(low, -1), jnp.expand_dims(high, -1)
        return Partial(_over_components, self.components._integrator(low, high), self.mixing.probs)

    def _each_range(self) -> tuple[Array, Array]:
        each = self.components._range("sample")
        return jnp.atleast_1d(each.low), jnp.atleast_1d(each.high)

    def _draw_chosen(self, key: Array, shape: Shape) -> Array:
        choice_key, value_key = jax.random.split(key)
        shape, axis = self._sample_shape(shape), len(self.batch_shape)
        choice = self.mixing.sample(choice_key, shape)

        def pick(x: Array, axis: int) -> Array:
            """The chosen entries along ``axis`` of ``x``, which counts from the batch's first."""
            index = jnp.expand_dims(choice, range(axis - x.ndim, 0))
            x, axis = jax.lax.broadcast_to_rank(x, index.ndim), axis - x.ndim
            return jnp.take_along_axis(x, index, axis, mode="clip").squeeze(axis)

        # Copies either one component's parameters for each draw, or a draw of every component.
        leaves = jax.tree.leaves(self.components)
        if all(leaf.shape == self.components.batch_shape + self.event_shape for leaf in leaves):
            return jax.tree.map(lambda leaf: pick(leaf, axis), self.components).sample(value_key)
        return pick(self.components.sample(value_key, shape), len(shape) + axis)


def _over_components(integrate: Integrator, probs: Array, f: Integrand) -> Array:
    return safe_multiply(probs, integrate(jax.vmap(f, -1, -1))).sum(-1)


def _last_axis_first(parameter: Array, rank: int) -> Array:
    """``parameter`` with ``rank`` axes, of which the last is moved to the front."""
    given, whole = (
        jnp.moveaxis(jax.lax.broadcast_to_rank(x, rank), -1, 0)
        for x in (original(parameter), parameter)
    )
    return broadcast_shared(given, whole.shape)
