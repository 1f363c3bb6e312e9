"""The base of the families over classes."""

from collections.abc import Container
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from probjax import samplers
from probjax._checks import Shape
from probjax._sharing import broadcast_shared, original
from probjax.constraints import log_weights, weights
from probjax.distributions._base.arithmetic import safe_multiply
from probjax.distributions._base.batched import Param, param
from probjax.distributions._base.labels import as_label, is_reused, pick
from probjax.distributions._base.mixing import log_expectation
from probjax.distributions._base.probs import ProbsOrLogits
from probjax.distributions._base.softmax import (
    log_normalize,
    log_normalize_at,
    log_softmax,
    log_softmax_at,
    normalize,
    softmax,
)


class ClassProbs(ProbsOrLogits):
    """Holds the probabilities of the classes along the last axis. Both forms read normalised."""

    probs: Param = param(weights, default=None, kw_only=True, read="_read_probs")
    logits: Param = param(log_weights, default=None, kw_only=True, read="_read_logits")

    def _prepare_shared(self, dtype: DTypeLike, skip: Container[str] = ()) -> Self:
        # Either form reads as NaN if it is invalid.
        unchecked = {name for name in self.arg_constraints if name in skip or name in self._forms}
        return super()._prepare_shared(dtype, unchecked)

    def _read_probs(self) -> Array:
        return broadcast_shared(self._class_probs, self._given.shape)

    def _read_logits(self) -> Array:
        return broadcast_shared(self._class_logits, self._given.shape)

    @property
    def _class_probs(self) -> Array:
        """``probs``, without the batch axes along which they are shared."""
        return (softmax if self._from_logits else normalize)(original(self._given, 1))

    @property
    def _class_logits(self) -> Array:
        """``logits``, without the batch axes along which they are shared."""
        return (log_softmax if self._from_logits else log_normalize)(original(self._given, 1))

    @property
    def num_classes(self) -> int:
        """The size of the last axis of ``probs``."""
        return self._given.shape[-1]

    @property
    def event_shape(self) -> Shape:
        return (self.num_classes,)

    def _sample_class(self, key: Array, shape: Shape) -> Array:
        logits = self._given if self._from_logits else jnp.log(self._given)
        return samplers.categorical(key, logits, shape)

    def _log_prob_of_class(self, x: Array) -> Array:
        given = original(self._given, 1)
        if is_reused(given.shape[:-1], x):
            return pick(self._class_logits, x)
        given = jax.lax.broadcast_to_rank(given, max(given.ndim, x.ndim + 1))
        label = as_label(x, given) + jnp.zeros_like(given[..., 0], jnp.int32)  # And its sharding.
        return (log_softmax_at if self._from_logits else log_normalize_at)(given, label)

    def _class_entropy(self) -> Array:
        return -safe_multiply(self.probs, self.logits).sum(-1)

    def _log_expectation(self, log_values: Array, axis: int = -1) -> Array:
        """``log sum(probs * exp(log_values))``. The classes run along the first or last axis."""
        given = original(self._given, 1)
        if axis:
            log_values = jax.lax.broadcast_to_rank(log_values, max(given.ndim, log_values.ndim))
        result = log_expectation(given, log_values, self._from_logits, axis)
        return jnp.broadcast_to(result, jnp.broadcast_shapes(result.shape, self._given.shape[:-1]))
