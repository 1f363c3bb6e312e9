"""What the models of a sequence share: their parts, and inference of hidden states."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import (
    Shape,
    Values,
    as_array,
    check_choice,
    check_count,
    drop_last_axes,
    eagerly,
)
from probjax._pytree import static
from probjax._sharing import broadcast_param, unrepeat
from probjax.constraints import boolean, independent
from probjax.distributions._base import Distribution, Param, param
from probjax.distributions._base.batched import common_batch_shape
from probjax.distributions._base.validation import nan_unless_valid, require

_State = TypeVar("_State", bound=Distribution)


class Chain(Distribution):
    """A Markov model of ``num_steps`` steps, made of distributions and matrices."""

    parallel: bool = static(default=False, kw_only=True)
    time_varying: Sequence[str] = static(default=(), kw_only=True)

    if TYPE_CHECKING:  # Each family declares it in its own place among the arguments.
        num_steps: int = static(init=False)

    # The fields that may vary over time: those of each step, and those between steps.
    _of_steps: ClassVar[tuple[str, ...]] = ()
    _of_transitions: ClassVar[tuple[str, ...]] = ()
    _by_state: ClassVar[tuple[str, ...]] = ()  # The parts whose last batch axis is the state.

    def __post_init__(self) -> None:
        family, names = type(self).__name__, self.time_varying
        names = (names,) if isinstance(names, str) else names
        if not isinstance(names, list | tuple):
            raise TypeError(f"{family}: time_varying must be a list of names, got {names!r}")
        for name in names:
            check_choice(name, self._of_transitions + self._of_steps, "time_varying", family)
        check_choice(self.parallel, (False, True), "parallel", family)  # type: ignore[arg-type]
        num_steps = check_count(self.num_steps, "num_steps", family)
        self._set(num_steps=num_steps, time_varying=tuple(sorted(set(names))))
        self._check_parts()
        super().__post_init__()

    def _check_parts(self) -> None:
        """Raises unless the distributions among the fields are of the right kinds and sizes."""

    def _own_rank(self, name: str) -> int:
        """How many of a part's batch axes, for time and for the state, are not the model's."""
        return (name in self.time_varying) + (name in self._by_state)

    def _param_batch_shapes(self) -> dict[str, Shape]:
        parts = {
            n: drop_last_axes(d.batch_shape, self._own_rank(n)) for n, d in self._parts.items()
        }
        return super()._param_batch_shapes() | parts

    def _broadcast_params(self) -> None:
        for name in self.time_varying:
            self._check_time_axis(name)
        super()._broadcast_params()
        shape = self.batch_shape
        for name, part in self._parts.items():
            own = part.batch_shape[len(part.batch_shape) - self._own_rank(name) :]
            self._set(**{name: part._broadcast_batch(shape + own)})

    def _check_time_axis(self, name: str) -> None:
        value, size = vars(self)[name], self.num_steps - (name in self._of_transitions)
        shape = value.batch_shape if name in self._parts else value.shape[:-2]
        if drop_last_axes(shape, name in self._by_state)[-1:] != (size,):
            each = "transition" if name in self._of_transitions else "step"
            place = "before the state" if name in self._by_state else "last"
            raise ValueError(
                f"{type(self).__name__}: {name} is time-varying, so its batch shape must have an "
                f"axis of size {size} {place}, one for each {each}, got {shape}"
            )

    def _over_time(self, name: str, x: Array, rank: int) -> Array:
        """An array of a field, with an axis of size 1 or ``num_steps`` before the last ``rank``."""
        if name not in self.time_varying:
            return jnp.expand_dims(x, -rank - 1)
        unused = [(0, int(name in self._of_transitions))]
        return jnp.pad(x, [(0, 0)] * (x.ndim - rank - 1) + unused + [(0, 0)] * rank)

    def _run(self, method: str, rank: int, *args: Any) -> Any:
        """A hook's result, compiled and checked. Its smallest array has ``rank`` own axes."""
        result = _run(self, args, method, rank)
        for name, constraint in getattr(result, "arg_constraints", {}).items():
            result = broadcast_param(result, name, result.batch_shape, constraint.event_dim)
        return result


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _run(d: Chain, args: tuple[Any, ...], method: str, rank: int) -> Any:
    dtype = d._result_dtype(args[0]) if args else d._float_dtype
    wide, ok = d._prepare(dtype)
    result = unrepeat(getattr(wide, method)(*args))  # Repeated outside, which remembers that.
    batch_rank = min(x.ndim for x in jax.tree.leaves(result)) - rank

    def finish(x: Array) -> Array:
        x = nan_unless_valid(x, ok, x.ndim - batch_rank)
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(finish, result)


class LatentChain(Chain, Generic[_State]):
    """The observations of a hidden Markov chain, whose states have distributions ``_State``."""

    mask: Param = param(independent(boolean, 1), default=None, kw_only=True)

    _state_rank: ClassVar[int] = 0  # Of one value of the state.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(_paired=False)  # Its batch axes are not a prediction's rows.

    def _check_parts(self) -> None:
        super()._check_parts()
        if self.mask is not None:
            self._set(mask=self._as_mask(self.mask))

    def log_prob(self, x: Values, *, mask: Values | None = None) -> Array:
        """The log marginal likelihood of the observations, with the states integrated out.

        Args:
            x: Observations, ending in ``event_shape``. Their leading axes broadcast with the batch.
            mask: True for the steps that were observed. What ``x`` holds elsewhere is ignored.

        Returns:
            The log-probability of each sequence.
        """
        return self._run("_log_likelihood", 0, *self._observed(x, mask))

    def filter(self, x: Values, *, mask: Values | None = None) -> _State:
        """Filtering: the distribution of each state, given the observations up to its step.

        Args:
            x, mask: As for ``log_prob``.

        Returns:
            A distribution whose last batch axis is time.
        """
        return self._run("_filter", 2, *self._observed(x, mask))

    def smooth(self, x: Values, *, mask: Values | None = None) -> _State:
        """Smoothing: the posterior marginal of each state, given all observations.

        Args:
            x, mask: As for ``log_prob``.

        Returns:
            A distribution whose last batch axis is time.
        """
        return self._run("_smooth", 2, *self._observed(x, mask))

    def posterior_mode(self, x: Values, *, mask: Values | None = None) -> Array:
        """The most likely path of states; for discrete ones, by the Viterbi algorithm.

        Args:
            x, mask: As for ``log_prob``.

        Returns:
            States, with time after the batch axes.
        """
        return self._run("_posterior_mode", 1 + self._state_rank, *self._observed(x, mask))

    def posterior_sample(
        self, key: Array, x: Values, shape: int | Sequence[int] = (), *, mask: Values | None = None
    ) -> Array:
        """Samples whole paths of states from their joint posterior.

        Args:
            key, shape: As for ``sample``.
            x, mask: As for ``log_prob``.

        Returns:
            States, with ``shape`` before the batch axes and time after them.
        """
        key, shape = self._draw_arguments(key, shape, "posterior_sample")
        x, mask = self._observed(x, mask)
        batch = jnp.broadcast_shapes(
            drop_last_axes(x.shape, len(self.event_shape)), self.batch_shape
        )
        noise = self._posterior_noise(key, self._sample_shape(shape) + batch, self._result_dtype(x))
        return self._run("_posterior_sample", 1 + self._state_rank, x, mask, noise)

    def forecast(self, x: Values, num_steps: int, *, mask: Values | None = None) -> Self:
        """The joint predictive distribution of the observations that follow ``x``.

        Args:
            x, mask: As for ``log_prob``.
            num_steps: How many steps to look ahead.

        Returns:
            The same model, started from the state after the last step of ``x``. Its ``marginals()``
            has the distribution of each step.
        """
        caller = f"{type(self).__name__}.forecast"
        num_steps = check_count(num_steps, "num_steps", caller)
        if self.time_varying:
            raise ValueError(
                f"{caller}: time_varying must be empty, since later parameters are unknown, got "
                f"{self.time_varying}. Build the model for all steps, and mask the later ones"
            )
        initial = self._run("_next_state", 1, *self._observed(x, mask))
        future = self._replace(mask=None, num_steps=num_steps)._broadcast_batch(initial.batch_shape)
        return future._replace(initial=initial)

    def _posterior_noise(self, key: Array, shape: Shape, dtype: np.dtype) -> Any:
        raise NotImplementedError

    def _log_likelihood(self, x: Array, mask: Array | None) -> Array:
        raise NotImplementedError

    def _log_prob(self, x: Array) -> Array:
        return self._log_likelihood(x, self.mask)

    def _fit_mask(self, mask: Array) -> Array:
        """``mask``, ending in the axes that it is stored with."""
        if mask.shape[-1:] != (self.num_steps,):
            raise ValueError(
                f"{type(self).__name__}: mask must end in one entry for each of the "
                f"{self.num_steps} steps, got shape {mask.shape}"
            )
        return mask

    def _as_mask(self, mask: Values) -> Array:
        subject = f"{type(self).__name__}: mask"
        if (mask := as_array(mask, subject)).dtype != bool and self.validate_args is not False:
            require(boolean, mask, subject, report=bool(self.validate_args))
        with eagerly():
            return self._fit_mask(mask)

    def _observed(self, x: Values, mask: Values | None) -> tuple[Array, Array | None]:
        """Checked observations with a stand-in where they are missing, and the whole mask."""
        x = self._replace(validate_args=False)._value(x, self.support)
        mask = None if mask is None else self._as_mask(mask)
        masks = [m for m in (self.mask, mask) if m is not None]
        if mask is not None:
            shapes = {
                "the model": self.batch_shape,
                "value": drop_last_axes(x.shape, len(self.event_shape)),
                "mask": drop_last_axes(mask.shape, 1 + self._state_rank),
            }
            common_batch_shape(shapes, type(self).__name__)
        mask = functools.reduce(jnp.multiply, masks) if masks else None
        return self._value(self._fill(x, mask), self.support), mask

    def _fill_ignored(self, x: Array) -> Array:
        return self._fill(x, self.mask)

    def _fill(self, x: Array, mask: Array | None) -> Array:
        if mask is None:
            return x
        missing = jnp.expand_dims(mask == 0, range(1 + self._state_rank - len(self.event_shape), 0))
        return jnp.where(missing, jax.lax.stop_gradient(self.support.feasible_like(x)), x)
