"""A stack of flow layers as one bijector, which scans over them, and a flow's distribution."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape
from probjax._pytree import Pytree, static
from probjax.bijectors import Bijector, RationalQuadraticSpline, check_event_shape
from probjax.constraints import real_vector
from probjax.distributions import TransformedDistribution

MAX_LOG_SCALE = 3.0  # Of one layer. Without a limit, an outlier overflows within a few layers.


class Network(Pytree):
    """The perceptrons of all layers. Each leaf has batch axes, an axis of layers, then its own.

    The batch axes have size 1 unless ``vmap`` or ``broadcast_to`` has made copies.
    """

    kernels: tuple[Array, ...]
    biases: tuple[Array, ...]
    condition_kernel: Array | None
    activation: Callable[[Array], Array] = static()

    @property
    def batch_shape(self) -> Shape:
        return jnp.shape(self.biases[0])[:-2]

    @property
    def is_shared(self) -> bool:
        return math.prod(self.batch_shape) == 1

    def with_batch_rank(self, rank: int) -> Self:
        """With leading axes of size 1 added, or dropped, to have ``rank`` batch axes."""
        old = len(self.batch_shape)
        return jax.tree.map(
            lambda w: w.reshape((1,) * (rank - old) + w.shape[max(old - rank, 0) :]), self
        )

    def __call__(self, x: Array, condition: Array | None) -> Array:
        """The output of one layer's perceptron, once ``scan`` has removed the axis of layers."""
        x = dense(x, self.kernels[0]) + self.biases[0]
        if condition is not None and self.condition_kernel is not None:
            x += dense(condition, self.condition_kernel)
        # To repeat an activation in the backward pass costs less than to store and fetch it.
        layer = jax.checkpoint(lambda x, w: dense(self.activation(x), w), prevent_cse=False)
        for kernel, bias in zip(self.kernels[1:], self.biases[1:], strict=True):
            x = layer(x, kernel) + bias
        return x

    def outputs(self, start: Array, count: int) -> Self:
        """The perceptron of just these outputs."""
        cut = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=count, axis=-1
        )
        is_linear = len(self.kernels) == 1
        return self._replace(
            kernels=(*self.kernels[:-1], cut(self.kernels[-1])),
            biases=(*self.biases[:-1], cut(self.biases[-1])),
            condition_kernel=jax.tree.map(cut if is_linear else lambda w: w, self.condition_kernel),
        )


class Layers(Bijector):
    """Each layer reorders the entries, and maps each by a function that its network chooses.

    That function is affine, or a spline of ``num_bins`` bins on ``[-bound, bound]``.
    """

    network: Network
    condition: Array | None
    features: int = static()
    num_bins: int | None = static()
    bound: float = static()
    domain = codomain = real_vector

    @staticmethod
    def sizes(features: int) -> tuple[int, int]:
        """How many entries a perceptron reads, and how many it maps."""
        raise NotImplementedError

    def _layer(self, network: Network, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        raise NotImplementedError

    def _masked(self, network: Network) -> Network:
        return network

    def _map_entries(self, raw: Array, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        """Maps each entry of ``x`` by its part of the network's output. Zeros do nothing."""
        raw = raw.reshape(*raw.shape[:-1], x.shape[-1], outputs_per_entry(self.num_bins))
        if self.num_bins is None:
            shift, log_det = raw[..., 0], MAX_LOG_SCALE * jnp.tanh(raw[..., 1] / MAX_LOG_SCALE)
            log_det = jnp.broadcast_to(-log_det if inverse else log_det, x.shape)
            y = (x - shift) * jnp.exp(log_det) if inverse else x * jnp.exp(log_det) + shift
        else:
            spline = RationalQuadraticSpline.from_unconstrained(raw, -self.bound, self.bound)
            # Valid by construction, so the checks of the public methods are left out.
            run = spline._inverse_and_log_det if inverse else spline._forward_and_log_det
            y, log_det = run(x)
        return y, log_det.sum(-1)

    def _forward_and_log_det(self, x: Array) -> tuple[Array, Array]:
        return self._scan(x, inverse=False)

    def _inverse_and_log_det(self, y: Array) -> tuple[Array, Array]:
        return self._scan(y, inverse=True)

    def _scan(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        def step(carry: tuple[Array, Array], layer: Any) -> tuple[tuple[Array, Array], None]:
            (x, total), (network, move) = carry, layer
            x, log_det = self._layer(network, _reorder(x, move), inverse=inverse)
            return (x, total + log_det), None

        x = jnp.broadcast_to(x, self.forward_shape(x.shape))
        network = self.network.with_batch_rank(0) if self.network.is_shared else self.network
        network, rank = self._masked(network), len(network.batch_shape)
        network = jax.tree.map(lambda w: jnp.moveaxis(w, rank, 0).astype(x.dtype), network)
        orders = _orders(self.features, len(network.biases[0]))[:: -1 if inverse else 1]
        # Each move goes straight from one layer's order to the next one's.
        places = np.argsort([np.arange(self.features), *orders])
        moves = np.take_along_axis(places[:-1], orders, -1)[:: -1 if inverse else 1]
        start = x, jnp.zeros(x.shape[:-1], x.dtype)
        (x, total), _ = jax.lax.scan(step, start, (network, moves), reverse=inverse)
        return _reorder(x, places[-1]), total

    def _forward_event_shape(self, shape: Shape) -> Shape:
        check_event_shape(self, shape, (self.features,))
        return shape

    @property
    def _batch_shape(self) -> Shape:
        conditions = () if self.condition is None else jnp.shape(self.condition)[:-1]
        return jnp.broadcast_shapes(self.network.batch_shape, conditions)

    def _broadcast_batch(self, batch_shape: Shape) -> Self:
        shape = jnp.broadcast_shapes(batch_shape, self._batch_shape)
        return self._replace(
            network=self.network.with_batch_rank(len(shape)),
            condition=jax.tree.map(
                lambda c: jnp.broadcast_to(c, shape + c.shape[-1:]), self.condition
            ),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features={self.features})"


class CouplingLayers(Layers):
    """The first half of the entries chooses the map of the second."""

    @staticmethod
    def sizes(features: int) -> tuple[int, int]:
        return features // 2, features - features // 2

    def _layer(self, network: Network, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        kept, changed = jnp.split(x, [self.features // 2], -1)
        y, log_det = self._map_entries(network(kept, self.condition), changed, inverse=inverse)
        return jnp.concatenate([kept, y], -1), log_det


class AutoregressiveLayers(Layers):
    """The entries before each one choose its map. The inverse finds them one at a time.

    The masks are those of Germain and others (2015), "MADE".
    """

    @staticmethod
    def sizes(features: int) -> tuple[int, int]:
        return features, features

    def _masked(self, network: Network) -> Network:
        # A unit of degree k may depend on the first k entries; one of degree 0, on the condition.
        lowest = min(1, self.features - 1) if self.condition is None else 0
        entries, widths = np.arange(self.features), [b.shape[-1] for b in network.biases[:-1]]
        hidden = [lowest + np.arange(n) * (self.features - lowest) // n for n in widths]
        degrees = [entries + 1, *hidden, np.repeat(entries, outputs_per_entry(self.num_bins))]
        masks = (before[:, None] <= after for before, after in itertools.pairwise(degrees))
        kernels = (jnp.where(m, w, 0) for m, w in zip(masks, network.kernels, strict=True))
        return network._replace(kernels=tuple(kernels))

    def _layer(self, network: Network, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        if not inverse:
            return self._map_entries(network(x, self.condition), x, inverse=False)
        count = outputs_per_entry(self.num_bins)

        def solve(found: Array, i: Array) -> tuple[Array, Array]:
            raw = network.outputs(i * count, count)(found, self.condition)
            target = jax.lax.dynamic_slice_in_dim(x, i, 1, -1)
            entry, log_det = self._map_entries(raw, target, inverse=True)
            return jax.lax.dynamic_update_slice_in_dim(found, entry, i, -1), log_det

        found, log_dets = jax.lax.scan(solve, jnp.zeros_like(x), jnp.arange(self.features))
        return found, log_dets.sum(0)


def outputs_per_entry(num_bins: int | None) -> int:
    return 2 if num_bins is None else 3 * num_bins - 1


def dense(x: Array, kernel: Array) -> Array:
    return x @ kernel if kernel.ndim == 2 else (x[..., None, :] @ kernel)[..., 0, :]


def _reorder(x: Array, order: Any) -> Array:
    return x.at[..., order].get(
        unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _orders(features: int, count: int) -> np.ndarray:
    """The order in which each layer sees the entries. Every second one reverses the last.

    They are part of what trained weights mean, hence the generator whose stream never changes.
    """
    rng, orders = np.random.RandomState(0), [np.arange(features)]
    while len(orders) < count:
        is_reversed = len(orders) % 2 or features <= 2
        orders.append(orders[-1][::-1] if is_reversed else rng.permutation(features))
    return np.array(orders, np.int32)


class FlowDistribution(TransformedDistribution):
    """Its members share the weights. Only ``broadcast_to`` copies them, as ``vmap`` needs."""

    def __getitem__(self, index: Any) -> Self:
        return self._sharing(TransformedDistribution.__getitem__, index)

    def reshape(self, batch_shape: int | Sequence[int]) -> Self:
        return self._sharing(TransformedDistribution.reshape, batch_shape)

    def _broadcast_batch(self, batch_shape: Shape) -> Self:
        return self._sharing(TransformedDistribution._broadcast_batch, batch_shape)

    def _sharing(self, method: Callable[..., Any], argument: Any) -> Self:
        def is_shared(node: Any) -> bool:
            return isinstance(node, Network) and node.is_shared

        nodes, structure = jax.tree.flatten(self, is_leaf=is_shared)
        bare = jax.tree.unflatten(structure, [None if is_shared(n) else n for n in nodes])
        bare = method(bare, argument)
        leaves, rank = iter(jax.tree.leaves(bare)), len(bare.batch_shape)
        return jax.tree.unflatten(
            structure, [n.with_batch_rank(rank) if is_shared(n) else next(leaves) for n in nodes]
        )
