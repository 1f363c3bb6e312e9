from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import wide_dtype
from probjax._pytree import static
from probjax.constraints import Constraint, independent
from probjax.distributions._base import Distribution, Shape
from probjax.distributions._base.rounding import widen_within
from probjax.distributions._combinators.composite import check_array_valued
from probjax.distributions._combinators.mixture_same_family import MixtureSameFamily
from probjax.distributions._discrete.categorical import Categorical
from probjax.distributions._structured.sequences import forward_backward
from probjax.distributions._structured.sequences.markov_chain import FiniteChain, gumbel_noise
from probjax.distributions._structured.sequences.sequence import LatentChain


class HiddenMarkovModel(LatentChain[Categorical], FiniteChain):
    """Hidden Markov model (HMM): each step's observation depends on the state of a Markov chain.

    A value has the shape ``(num_steps,) + observation.event_shape``.

    >>> from probjax import Normal
    >>> sticky = Categorical(probs=[[0.9, 0.1], [0.1, 0.9]])
    >>> d = HiddenMarkovModel(Categorical(probs=[0.5, 0.5]), sticky, Normal([0.0, 3.0], 1.0), 5)
    >>> d.posterior_mode([0.1, 1.8, -0.3, 2.9, 3.2]).tolist()
    [0, 0, 0, 1, 1]

    Args:
        initial: The first state, out of ``K``.
        transition: The next state. Its last batch axis is the present state.
        observation: Any distribution. Its last batch axis is the state.
        num_steps: The length of a sequence.
        mask: True for the steps that are observed, as in the methods.
        parallel: Whether to use an associative scan: ``K`` times the work, in ``log(num_steps)``
            rounds, which suits accelerators.
        time_varying: The names of the parts that have a time axis before that of the state: of
            size ``num_steps`` for ``"observation"``, and one less for ``"transition"``.
    """

    observation: Distribution
    num_steps: int = static()

    _of_steps = ("observation",)
    _by_state = ("transition", "observation")

    def _check_parts(self) -> None:
        check_array_valued(self.observation, "HiddenMarkovModel: observation")
        super()._check_parts()

    @property
    def event_shape(self) -> Shape:
        return (self.num_steps, *self.observation.event_shape)

    @property
    def support(self) -> Constraint:
        support = self.observation.support
        if any(map(jnp.ndim, jax.tree.leaves(support))):  # Bounds that differ between states.
            support = self._mix(Categorical(logits=jnp.zeros(self.num_states))).support
        return independent(support, 1)

    @property
    def dtype(self) -> np.dtype:
        dtype = self.observation.dtype
        return self._float_dtype if jnp.issubdtype(dtype, jnp.floating) else dtype

    def marginals(self) -> MixtureSameFamily:
        """The distribution of each step's observation, with time as the last batch axis."""
        return self._mix(self._run("_state_marginals", 2))

    @property
    def _observations(self) -> Distribution:
        """With batch axes for time, of size 1 or ``num_steps``, and for the state."""
        is_varying = "observation" in self.time_varying
        return self.observation if is_varying else self.observation[..., None, :]

    def _mix(self, states: Categorical) -> MixtureSameFamily:
        return MixtureSameFamily(states, self._observations._replace(_paired=False))

    def _infer(self, algorithm: Callable[..., Array], x: Array, mask: Any, *more: Array) -> Any:
        d = self._observations
        x = jnp.expand_dims(widen_within(x, d.support, self._float_dtype), -len(self.event_shape))
        evidence = d._score(d._fill_ignored(x))
        if mask is not None:
            evidence = jnp.where(mask[..., None] == 0, 0, evidence)
        return self._given(algorithm, evidence, *more)

    def _log_likelihood(self, x: Array, mask: Array | None) -> Array:
        return self._infer(forward_backward.log_likelihood, x, mask)

    def _filter(self, x: Array, mask: Array | None) -> Categorical:
        return Categorical(logits=self._infer(forward_backward.filtered, x, mask))

    def _smooth(self, x: Array, mask: Array | None) -> Categorical:
        return Categorical(logits=self._infer(forward_backward.smoothed, x, mask))

    def _posterior_mode(self, x: Array, mask: Array | None) -> Array:
        return self._infer(forward_backward.viterbi, x, mask)

    def _posterior_noise(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        return gumbel_noise(key, (*shape, self.num_steps, self.num_states), wide_dtype(dtype))

    def _posterior_sample(self, x: Array, mask: Array | None, noise: Array) -> Array:
        return self._infer(forward_backward.posterior_sample, x, mask, noise)

    def _next_state(self, x: Array, mask: Array | None) -> Categorical:
        return Categorical(logits=self._infer(forward_backward.next_state, x, mask))

    def _sample(self, key: Array, shape: Shape) -> Array:
        state_key, value_key = jax.random.split(key)
        rank = len(self.event_shape)
        steps = shape[: len(shape) - rank + 1]
        states = jnp.expand_dims(self._sample_states(state_key, steps), range(-rank, 0))
        if "observation" in self.time_varying:
            choices = self.observation.sample(value_key, self._sample_shape(shape))
        else:
            choices = self.observation.sample(
                value_key, (self.num_steps, *self._sample_shape(shape))
            )
            choices = jnp.moveaxis(choices, 0, len(steps) - 1)
        return jnp.take_along_axis(choices, states, -rank).squeeze(-rank)

    def _mean(self) -> Array:
        return self._mix(self._state_marginals()).mean()

    def _variance(self) -> Array:
        return self._mix(self._state_marginals()).variance()
