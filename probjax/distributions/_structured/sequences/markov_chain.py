import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers
from probjax._pytree import static
from probjax.constraints import Constraint, independent
from probjax.distributions._base import Shape, safe_multiply
from probjax.distributions._discrete.categorical import Categorical
from probjax.distributions._structured.batching import over_batch, split_like
from probjax.distributions._structured.sequences import forward_backward
from probjax.distributions._structured.sequences.sequence import Chain


def gumbel_noise(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Added to logits, it makes the largest a draw from their distribution."""
    return -jnp.log(-jnp.log1p(-samplers.open_uniform(key, shape, dtype)))


class FiniteChain(Chain):
    """A model with a Markov chain on the states ``0, ..., K - 1``."""

    initial: Categorical
    transition: Categorical

    has_grad = False
    _of_transitions = ("transition",)
    _by_state: ClassVar[tuple[str, ...]] = ("transition",)

    def _check_parts(self) -> None:
        family = type(self).__name__
        for name in ("initial", "transition"):
            if not isinstance(part := vars(self)[name], Categorical):
                raise TypeError(
                    f"{family}: {name} must be a Categorical, got {type(part).__name__}"
                )
        if self.transition.num_classes != self.num_states:
            raise ValueError(
                f"{family}: transition must have the {self.num_states} classes of initial, "
                f"got {self.transition.num_classes}"
            )
        for name in self._by_state:
            if (shape := vars(self)[name].batch_shape)[-1:] != (self.num_states,):
                raise ValueError(
                    f"{family}: the batch shape of {name} must end in the {self.num_states} "
                    f"states of initial, got {shape}"
                )

    @property
    def num_states(self) -> int:
        """The number of states, ``K``."""
        return self.initial.num_classes

    @property
    def _transitions(self) -> Array:
        return self._over_time("transition", self.transition.logits, 2)

    def _given(self, algorithm: Callable[..., Array], *by_step: Array) -> Any:
        """``algorithm`` for each chain of the batch, and its arrays of shape ``(T, K)``."""
        args = self.initial.logits, self._transitions, *by_step
        f = functools.partial(algorithm, parallel=self.parallel)
        return over_batch(f, args, (1, 3, *[2] * len(by_step)))

    @property
    def _no_evidence(self) -> Array:
        return jnp.zeros((self.num_steps, self.num_states), self._float_dtype)

    def _state_marginals(self) -> Categorical:
        return Categorical(logits=self._given(forward_backward.filtered, self._no_evidence))

    def _sample_states(self, key: Array, shape: Shape) -> Array:
        def walk(initial: Array, transitions: Array, noise: Array, parallel: bool) -> Array:
            return forward_backward.walk(transitions, noise.at[0].add(initial), parallel)

        return self._given(walk, gumbel_noise(key, (*shape, self.num_states), self._float_dtype))


class MarkovChain(FiniteChain):
    """Markov chain on the states ``0, ..., K - 1``: a value is a path of ``num_steps`` states.

    >>> d = MarkovChain(Categorical(probs=[1, 0]), Categorical(probs=[[0.5, 0.5], [0, 1]]), 3)
    >>> float(d.prob([0, 0, 1]))
    0.25

    Args:
        initial, transition, num_steps, parallel, time_varying: As for ``HiddenMarkovModel``.
    """

    num_steps: int = static()

    _may_overflow = False

    @property
    def event_shape(self) -> Shape:
        return (self.num_steps,)

    @property
    def support(self) -> Constraint:
        return independent(self.initial.support, 1)

    def marginals(self) -> Categorical:
        """The distribution of the state at each step, with time as the last batch axis."""
        return self._run("_state_marginals", 2)

    def _log_prob(self, x: Array) -> Array:
        def along(initial: Array, transitions: Array, path: Array) -> Array:
            steps = np.arange(len(path) - 1) % len(transitions)
            initial, transitions = (split_like(table, path[0]) for table in (initial, transitions))
            return initial[path[0]] + transitions[steps, path[:-1], path[1:]].sum()

        args = self.initial.logits, self._transitions, x.astype(jnp.int32)
        return over_batch(along, args, (1, 3, 1))

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._sample_states(key, shape)

    def _mean(self) -> Array:
        return self._state_marginals().mean()

    def _variance(self) -> Array:
        return self._state_marginals().variance()

    def _mode(self) -> Array:
        return self._given(forward_backward.viterbi, self._no_evidence)

    def _entropy(self) -> Array:
        entropies = self._over_time("transition", self.transition.entropy(), 1)
        later = safe_multiply(self._state_marginals().probs, entropies)[..., :-1, :]
        return self.initial.entropy() + later.sum((-2, -1))
