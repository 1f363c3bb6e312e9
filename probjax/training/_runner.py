"""Runs many training steps in one compiled call, and keeps the last good model if one fails."""

import functools
import os
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from probjax._devices import Placement
from probjax._jaxpr import cached_jit, with_fast_convolutions
from probjax.data import Block, Locate, count_rows, pad_rows
from probjax.nn import leaves_of, variables_of
from probjax.training._bad_rows import raise_for_bad_row
from probjax.training._objectives import Context
from probjax.training._sample_weights import Weighting, as_totals
from probjax.training._step import TrainState, evaluate, for_evaluation, model_only, train_step

_SECONDS_PER_CALL = 0.5  # How long the progress bar and Ctrl-C may have to wait.
_MOST_STEPS = 1024

_Metrics = dict[str, Any]
_IN_BATCH: Locate = "row {} of a batch".format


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


class _Sizes(NamedTuple):
    """The rows of a padded batch, or ``None`` for a full one; and those of the data set."""

    rows: int | None
    dataset_size: int

    def twins(self, width: int | None) -> list["_Sizes"]:
        """Other sizes to trace at, which show what in a program depends on these."""
        other = self._replace(dataset_size=2 * self.dataset_size + 1)
        if width is None:
            return [other]
        return [other._replace(rows=width - (self.rows == width)), other]


class Runner:
    """Holds the state of a run, which changes only once a call is known to have gone well."""

    def __init__(
        self,
        state: TrainState,
        weighting: Weighting,
        key: Array,
        dataset_size: int,
        placement: Placement,
    ) -> None:
        self.state, self.step = state, int(state.step)
        self._weighting, self._dataset_size = weighting, dataset_size
        self._key, self._placement = placement.replicate(key), placement
        self._options: dict[str, Any] = {"compiler_options": _loop_options(placement)}
        if placement.mesh:  # Left to the compiler, the layout would drift from call to call.
            own = jax.tree.map(lambda x: x.sharding, state._replace(frozen=None))
            self._options["out_shardings"] = own, None, placement.sharding()
        self._programs: dict[Hashable, Callable[..., Any]] = {}
        # Saves transfers.
        self._scalar = functools.lru_cache(typed=True)(lambda x: placement.replicate(_scalar(x)))
        self._stride = 1
        self._suspect_until = 0
        self._previous: tuple[TrainState, Block, int, float] | None = None

    def close(self) -> None:
        """Drops the programs. They refer to the runner, and may hold a trace of the objective."""
        self._programs.clear()

    def advance(
        self, block: Block, start: int, weight: float, most: int | None, locate: Locate = _IN_BATCH
    ) -> _Metrics:
        """Takes some steps from batch ``start`` on, and returns ``as_totals`` of each.

        Only the first of them can raise, and ``locate`` names the rows of its batch.
        """
        count = min(self._stride, block.count - start, most or _MOST_STEPS, _MOST_STEPS)
        count = 1 if self.step < self._suspect_until else count
        began = time.perf_counter()
        state, metrics, ok = self._call(self.state, block, start, count, weight)
        if not ok and count == 1:
            raise self._failure(state, {n: x[0] for n, x in metrics.items()}, block, start, locate)
        if not ok:
            self._suspect_until = self.step + count  # Takes the same steps again, one at a time.
            return self.advance(block, start, weight, most, locate)
        if weight == 1 and block.count > 1:
            seconds = max(self._placement.from_all(time.perf_counter() - began))
            self._stride = max(1, int(_SECONDS_PER_CALL * count / seconds))
        self._previous = model_only(self.state), block, start + count - 1, weight
        self.state, self.step = state, self.step + count
        return as_totals(metrics, self._weighting.scale)

    def validate(
        self, batch: Any, width: int | None, key: Array, locate: Locate, mean_weight: float | None
    ) -> _Metrics:
        """``as_totals`` of a batch, in evaluation mode. It is padded to ``width``.

        ``mean_weight`` is that of the training rows, if they have weights.
        """
        placement = self._placement
        program = self._program(self._validation, count_rows(batch), width)
        padded = placement.put_rows(pad_rows(batch, width, placement))
        key, weight = placement.replicate(key), self._scalar(mean_weight) if mean_weight else None
        with placement.active():
            metrics = jax.device_get(program(self.state, padded, key, weight))
        if not np.isfinite(metrics["loss"]):
            self._raise_input_errors(placement.put_rows(batch), "validation_data", locate)
        return as_totals(metrics)

    def _program(
        self, f: Callable[..., Any], rows: int, width: int | None, **options: Any
    ) -> Callable[..., Any]:
        """``f(sizes, ...)``, compiled so that data sets of other sizes can share the program."""
        if (key := (f.__name__, rows, width)) not in self._programs:
            sizes = _Sizes(width and rows, self._dataset_size)
            exact, *twins = (functools.partial(f, x) for x in (sizes, *sizes.twins(width)))
            self._programs[key] = cached_jit(exact, twins=twins, **options)
        return self._programs[key]

    def _training(
        self, sizes: _Sizes, start: TrainState, scale: Array | None, *args: Any
    ) -> tuple[TrainState, dict[str, None], Array]:
        """The new state lacks the frozen arrays: to return them would be to copy them."""

        def step(state: TrainState, batch: Any, **options: Any) -> tuple[TrainState, _Metrics]:
            objective = self._weighting.divided(scale)
            options |= {"objective": objective, "dataset_size": sizes.dataset_size}
            state = state._replace(frozen=start.frozen)
            state, metrics = train_step(state, self._unpadded(batch, sizes.rows), **options)
            return state._replace(frozen=None), metrics

        return _run_steps(jax.jit(step, inline=True), start._replace(frozen=None), *args)

    def _validation(
        self, sizes: _Sizes, state: TrainState, batch: Any, key: Array, mean_weight: Array | None
    ) -> _Metrics:
        batch = self._unpadded(batch, sizes.rows)
        size = self._weighting.validation_size(sizes.dataset_size, mean_weight, batch)
        return with_fast_convolutions(lambda: self._evaluate(state, batch, key, size))()

    def _unpadded(self, batch: Any, rows: int | None) -> Any:
        if rows is not None:
            batch = jax.tree.map(lambda x: jax.lax.slice_in_dim(x, 0, rows), batch)
        return self._placement.split_rows(batch)

    def _call(
        self, state: TrainState, block: Block, start: int, count: int, weight: float
    ) -> tuple[TrainState, _Metrics, bool]:
        first, steps, share = map(self._scalar, (start, count, weight))
        width = jax.tree.leaves(block.batches)[0].shape[1] if block.is_padded else None
        program = self._program(self._training, block.rows, width, **self._options)
        scale = self._scalar(self._weighting.scale) if self._weighting.scale else None
        with self._placement.active():
            new, names, report = program(
                state, scale, block.batches, first, steps, self._key, share
            )
        *columns, ok = np.asarray(report)[:count].T
        return (
            new._replace(frozen=state.frozen),
            dict(zip(names, columns, strict=True)),
            bool(ok[0]),
        )

    def _evaluate(self, state: TrainState, batch: Any, key: Array, dataset_size: int) -> _Metrics:
        context = Context(dataset_size=dataset_size, step=state.step)
        return evaluate(self._weighting.objective, for_evaluation(state), batch, key, context)

    def _raise_input_errors(self, batch: Any, name: str, locate: Locate) -> None:
        """Traces the objective on concrete values, so that its checks, as of labels, can raise."""

        def check(batch: Any) -> None:
            def score(state: TrainState, key: Array) -> _Metrics:
                return self._evaluate(state, batch, key, self._dataset_size)

            with self._placement.active():
                jax.eval_shape(score, self.state, self._key)

        if batch is not None:
            raise_for_bad_row(check, jax.device_get(self._placement.fetch(batch)), name, locate)

    def _failure(
        self, after: TrainState, metrics: _Metrics, block: Block, index: int, locate: Locate
    ) -> Exception:
        step, placement = self.step, self._placement
        batches = placement.fetch(block.batches)
        batch = jax.tree.map(lambda x: np.asarray(x)[index, : block.rows], batches)
        self._raise_input_errors(batch, "data", locate)
        if self._previous:
            # If the model also fails the step that made it, the fault is its own, not the batch's.
            earlier, its_block, its_index, its_weight = self._previous
            back = self.state._replace(step=self._scalar(step - 1))
            if not np.isfinite(self._call(back, its_block, its_index, 1, its_weight)[1]["loss"][0]):
                self.state = earlier
        if np.isfinite(metrics["loss"]):
            leaves = leaves_of(variables_of(placement.fetch(_learned(after))))
            terms = [leaf.name for leaf in leaves if not np.isfinite(leaf.value).all()]
            fault = f"the loss is finite, but its gradient or the update made {terms} non-finite"
        else:
            terms = [n for n in metrics if n != "loss" and not np.isfinite(metrics[n])] or ["loss"]
            fault = "non-finite loss: " + ", ".join(f"{n} is {metrics[n]}" for n in terms)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(self._weighting.counted(batch))):
            advice = "This batch of the data holds NaN or infinite values"
        else:
            advice = "Try a lower learning rate, or optax.clip_by_global_norm"
        error = NonFiniteLossError(f"fit stopped at step {step}: {fault}. {advice}")
        error.step, error.terms = step, tuple(terms)
        return error


def _learned(state: TrainState) -> nnx.State:
    return nnx.merge_state(state.params, nnx.filter_state(state.others, nnx.BatchStat))


def _scalar(x: float) -> Array:
    with jax.set_mesh(None):
        return jnp.asarray(x, type(x))


def _loop_options(placement: Placement) -> dict[str, str] | None:
    """Has one GPU run a loop as one CUDA graph. By default it asks the host before every step."""
    flag = "xla_gpu_enable_command_buffer"
    if jax.default_backend() != "gpu" or placement.mesh or flag in os.environ.get("XLA_FLAGS", ""):
        return None
    kinds = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL"
    options = {flag: kinds}
    try:
        cached_jit(lambda: 0, compiler_options=options)()
    except jax.errors.JaxRuntimeError:  # XLA does not promise to keep these names.
        return None
    return options


def _run_steps(
    step: Any,
    state: TrainState,
    batches: Any,
    start: Array,
    count: Array,
    key: Array,
    weight: Array,
) -> tuple[TrainState, dict[str, None], Array]:
    """Steps through ``count`` batches. That is traced, so runs of any length share one program.

    ``step`` is under ``jit``, so that it is traced once for its shapes and for the loop.
    Returns the state, the metrics' names, and a table with a row for each step: its metrics, and
    then whether all is finite. Each array fetched from an accelerator costs a few small steps.
    """

    def batch(i: Array) -> Any:
        return jax.tree.map(lambda x: x[i], batches)

    def body(i: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, metrics = step(carry[0], batch(i), key=key, weight=weight)
        return state, carry[1].at[i - start].set(jnp.stack(list(metrics.values())))

    metrics = step.eval_shape(state, batch(start), key=key, weight=weight)[1]
    table = jnp.zeros((_MOST_STEPS, len(metrics)), jnp.result_type(*metrics.values()))
    state, table = jax.lax.fori_loop(start, start + count, body, (state, table))
    # NaN and infinity outlast later steps, so one look at the end sees a fault in any of them.
    losses = table[:, list(metrics).index("loss")]
    ok = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((losses, _learned(state)))])
    return state, dict.fromkeys(metrics), jnp.pad(table, ((0, 0), (0, 1)), constant_values=ok.all())
