"""The distribution of a flow, whose weights stay shared when its batch is rearranged."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from probjax._checks import Shape
from probjax.distributions import TransformedDistribution
from probjax.nn._flows.layers import Network


class FlowDistribution(TransformedDistribution):
    """Only ``broadcast_to`` copies the weights for each member, as mapping over it needs."""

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
