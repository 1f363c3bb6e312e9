"""Runs many training steps in one compiled call, and keeps the last good model if one fails."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from probjax.nn._blueprint import leaves_of
from probjax.nn._state import variables_of
from probjax.training._objectives import Context, Objective
from probjax.training._sources import Block
from probjax.training._step import TrainState, evaluate, train_step

_SECONDS_PER_CALL = 0.5  # How long the progress bar and Ctrl-C may have to wait.

_Metrics = dict[str, Any]


class NonFiniteLossError(FloatingPointError):
    """Training met a loss or an update that is NaN or infinite.

    Attributes:
        step: How many steps had succeeded.
        terms: The names of the metrics, or else of the variables, that were not finite.
        model: The last good model, in evaluation mode.
        history: The metrics of the finished epochs.
    """

    step: int
    terms: tuple[str, ...]
    model: Any
    history: dict[str, list[float]]


class Runner:
    """Holds the state of a run, which changes only once a call is known to have gone well."""

    def __init__(
        self, state: TrainState, objective: Objective, key: Array, dataset_size: int
    ) -> None:
        self.state = state
        self._objective, self._key, self._dataset_size = objective, key, dataset_size
        step = functools.partial(train_step, objective=objective, dataset_size=dataset_size)
        run = functools.partial(_run_steps, jax.jit(step, inline=True))
        self._run = jax.jit(run, compiler_options=_loop_options())
        self._scalar = functools.lru_cache(typed=True)(jnp.asarray)  # Saves transfers.
        self._validate = jax.jit(self._evaluate)
        self._stride = 1
        self._full_rows = 0
        self._previous: tuple[TrainState, Block, int] | None = None

    @property
    def model(self) -> Any:
        """A new module with the current values, in evaluation mode."""
        return _for_evaluation(self.state)

    def train(self, block: Block) -> Iterator[tuple[int, _Metrics]]:
        """Steps through a block. After each call, yields its steps and their mean metrics."""
        self._full_rows = max(self._full_rows, block.rows)
        start, searching = 0, False
        while start < block.count:
            count = 1 if searching else min(self._stride, block.count - start)
            began = time.perf_counter()
            state, metrics, ok = self._call(self.state, block, start, count)
            if not ok and count == 1:
                raise self._failure(state, metrics, block, start)
            if not ok:
                searching = True  # Takes the same steps again, one at a time.
                continue
            if block.rows == self._full_rows and block.count > 1:
                self._stride = max(
                    1, int(_SECONDS_PER_CALL * count / (time.perf_counter() - began))
                )
            start += count
            self._previous = self.state._replace(opt_state=None), block, start - 1
            self.state = state
            yield count, metrics

    def validate(self, batch: Any, key: Array) -> _Metrics:
        """The objective's metrics on a batch, in evaluation mode."""
        metrics = jax.device_get(self._validate(self.state, batch, key))
        if not np.isfinite(metrics["loss"]):
            self._let_objective_object(batch, "a batch of validation_data")
        return metrics

    def _call(
        self, state: TrainState, block: Block, start: int, count: int
    ) -> tuple[TrainState, _Metrics, bool]:
        first, steps, weight = map(self._scalar, (start, count, block.rows / self._full_rows))
        state, names, report = self._run(state, block.batches, first, steps, self._key, weight)
        *values, ok = np.asarray(report)
        return state, dict(zip(names, values, strict=True)), bool(ok)

    def _evaluate(self, state: TrainState, batch: Any, key: Array) -> _Metrics:
        context = Context(dataset_size=self._dataset_size, step=state.step)
        return evaluate(self._objective, _for_evaluation(state), batch, key, context)

    def _let_objective_object(self, batch: Any, place: str) -> None:
        """Traces the objective on concrete values, so that its checks, as of labels, can raise."""
        batch = jax.device_get(batch)
        try:
            jax.eval_shape(
                lambda state, key: self._evaluate(state, batch, key), self.state, self._key
            )
        except ValueError as error:
            error.add_note(f"Found in {place}.")
            raise

    def _failure(self, after: TrainState, metrics: _Metrics, block: Block, index: int) -> Exception:
        step = int(self.state.step)
        batch = jax.tree.map(lambda x: x[index], block.batches)
        self._let_objective_object(batch, f"the batch of step {step}")
        if self._previous:
            # If the model also fails the step that made it, the fault is its own, not the batch's.
            earlier, its_block, its_index = self._previous
            again = self._call(
                self.state._replace(step=self.state.step - 1), its_block, its_index, 1
            )
            if not np.isfinite(again[1]["loss"]):
                self.state = earlier
        if np.isfinite(metrics["loss"]):
            leaves = leaves_of(variables_of(_learned(after)))
            terms = [leaf.name for leaf in leaves if not jnp.isfinite(leaf.value).all()]
            fault = f"the loss is finite, but its gradient or the update made {terms} non-finite"
        else:
            terms = [n for n in metrics if n != "loss" and not np.isfinite(metrics[n])] or ["loss"]
            fault = "non-finite loss: " + ", ".join(f"{n} is {metrics[n]}" for n in terms)
        if any(np.isnan(x).any() or np.isinf(x).any() for x in jax.tree.leaves(batch)):
            advice = "This batch of the data holds NaN or infinite values"
        else:
            advice = "Try a lower learning rate, or optax.clip_by_global_norm"
        error = NonFiniteLossError(f"fit stopped at step {step}: {fault}. {advice}")
        error.step, error.terms = step, tuple(terms)
        return error


def _learned(state: TrainState) -> nnx.State:
    return nnx.merge_state(state.params, nnx.filter_state(state.others, nnx.BatchStat))


def _for_evaluation(state: TrainState) -> Any:
    model = state.model
    model.eval()
    return model


def _loop_options() -> dict[str, str] | None:
    """Has a GPU run a loop as one CUDA graph. By default it asks the host before every step."""
    flag = "xla_gpu_enable_command_buffer"
    if jax.default_backend() != "gpu" or flag in os.environ.get("XLA_FLAGS", ""):
        return None
    kinds = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL"
    options = {flag: kinds}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA does not promise to keep these names.
        return None
    return options


def _run_steps(
    step: Callable[..., tuple[TrainState, _Metrics]],
    state: TrainState,
    batches: Any,
    start: Array,
    count: Array,
    key: Array,
    weight: Array,
) -> tuple[TrainState, dict[str, None], Array]:
    """Steps through ``count`` batches. That is traced, so runs of any length share one program.

    Returns the state, the metrics' names, and a vector of their means and then whether all is
    finite: each array fetched from an accelerator costs as much as a few small steps.
    """

    def take(i: Array, state: TrainState) -> tuple[TrainState, _Metrics]:
        return step(state, jax.tree.map(lambda x: x[i], batches), key=key, weight=weight)

    def body(i: Array, carry: tuple[TrainState, _Metrics]) -> tuple[TrainState, _Metrics]:
        state, metrics = take(i, carry[0])
        return state, jax.tree.map(lambda mean, x: mean + x / count, carry[1], metrics)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(take, start, state)[1])
    state, metrics = jax.lax.fori_loop(start, start + count, body, (state, zeros))
    # NaN and infinity outlast later steps, so one look at the end sees a fault in any of them.
    finite = [jnp.isfinite(x).all() for x in jax.tree.leaves((metrics["loss"], _learned(state)))]
    return state, dict.fromkeys(metrics), jnp.stack([*metrics.values(), jnp.stack(finite).all()])
