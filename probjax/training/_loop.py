"""The epochs of a run, with the points at which the run may be saved or stopped."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from probjax._devices import Placement
from probjax.data import Arrays, Position, Source, Stream, count_rows
from probjax.training._early_stopping import EarlyStopping
from probjax.training._progress import Progress
from probjax.training._resuming.preemption import preempted
from probjax.training._runner import NonFiniteLossError, Runner
from probjax.training._sample_weights import as_means, check_some_weight, mean_weight

if TYPE_CHECKING:
    from probjax.training._resuming.checkpoints import Checkpoints


@dataclasses.dataclass
class Loop:
    runner: Runner
    position: Position
    epochs: int
    checkpoints: "Checkpoints | None"
    stopping: EarlyStopping | None
    progress: Progress
    placement: Placement

    @property
    def _is_over(self) -> bool:
        epoch = self.position.epoch
        return epoch == self.epochs or bool(self.stopping and self.stopping.is_over(epoch))

    def run(
        self,
        source: Source,
        validation: Arrays | Stream | None,
        key: Array,
        callback: Callable[[dict[str, float]], Any] | None,
    ) -> None:
        """Trains for the epochs that are left. ``key`` is for the validation."""
        runner, position, checkpoints = self.runner, self.position, self.checkpoints
        with contextlib.closing(self.progress), checkpoints or contextlib.nullcontext():
            if checkpoints and runner.step:
                self.progress.say(f"Resuming from step {runner.step} in {checkpoints.folder}")
            watchers = validation, callback, checkpoints, self.stopping
            is_watched = any(x is not None for x in watchers)
            if isinstance(source, Arrays) and source.steps == 1 and not is_watched:
                self._run_one_step_epochs(source)
            while not self._is_over:
                metrics = self._run_epoch(source, validation, key)
                self.progress.finished_epoch(position.epoch, metrics)
                if callback is not None and self.placement.is_first_process:
                    callback({"epoch": position.epoch, "step": runner.step} | metrics)
                self.checkpoint_or_stop()
        if self.stopping and self.epochs:
            self.progress.say(self.stopping.report(position.epoch, runner.step))

    def _run_one_step_epochs(self, source: Arrays) -> None:
        """Runs many epochs in each call, which costs far more than a step on little data."""
        runner, position = self.runner, self.position
        while position.epoch < self.epochs:
            first, block = position.epoch, source.whole_epochs(position.epoch, self.epochs)
            while (done := position.epoch - first) < block.count:
                locate = functools.partial(source.locate, position.epoch, 0)
                columns = runner.advance(block, done, 1.0, None, locate)
                for values in np.transpose(list(columns.values())).tolist():
                    metrics = as_means(dict(zip(columns, values, strict=True)))
                    position.finish_epoch(metrics)
                    self.progress.stepped(position.epoch, metrics["loss"], position.epoch)
                    self.progress.finished_epoch(position.epoch, metrics)

    def _run_epoch(
        self, source: Source, validation: Arrays | Stream | None, key: Array
    ) -> dict[str, float]:
        """Finishes the current epoch, and returns its metrics."""
        try:
            self._train(source)
            metrics = as_means(self.position.means())
            if validation is not None:
                metrics |= self._validate(validation, key)
        except Exception as error:
            # A scheduler signals a loader's workers too, and their death may be heard first.
            if not (isinstance(error, NonFiniteLossError) or self.placement.is_distributed):
                self.checkpoint_or_stop(may_save=False)
            raise
        self.position.finish_epoch(metrics)
        if self.stopping:  # By the first process's value, lest rounding stop only some of them.
            value = self.placement.from_all(metrics[self.stopping.monitor])[0]
            self.stopping.update(self.position.epoch, value, self.runner.state)
        return metrics

    def checkpoint_or_stop(self, may_save: bool = True) -> None:
        """Stops the run after SIGTERM. If ``may_save``, also saves it when that is due."""
        if self.checkpoints is None:
            return
        runner, is_last = self.runner, self._is_over
        if self.checkpoints.maybe_save(runner.state, runner.step, self.position, is_last, may_save):
            self.progress.say(f"SIGTERM: saved step {runner.step} in {self.checkpoints.folder}")
            raise preempted(runner.step)

    def _train(self, source: Source) -> None:
        runner, position = self.runner, self.position
        for block in source.blocks(position, self.checkpoint_or_stop):
            position.full_rows, done = max(position.full_rows, block.rows), 0
            while done < block.count:
                # Before a step: after an epoch's last, its validation is yet to come.
                self.checkpoint_or_stop()
                most = self.checkpoints.steps_until_due(runner.step) if self.checkpoints else None
                locate = functools.partial(source.locate, position.epoch, position.steps)
                metrics = runner.advance(block, done, block.rows / position.full_rows, most, locate)
                done += len(metrics["loss"])
                position.add(metrics, block.rows)
                position.cursor = block.cursors[done - 1] if block.cursors else None
                loss = as_means(position.means())["loss"]
                self.progress.stepped(position.epoch + 1, loss, runner.step)

    def _validate(self, source: Arrays | Stream, key: Array) -> dict[str, float]:
        """Uses the same batches and noise each time, so that epochs can be compared."""
        tally, weight = Position(), mean_weight(self.position.means())
        for i, batch in enumerate(source.batches(self.position.epoch)):
            self.checkpoint_or_stop(may_save=False)
            locate = functools.partial(source.locate, 0, i)
            rows, own_key = count_rows(batch), jax.random.fold_in(key, i)
            metrics = self.runner.validate(batch, source.width(rows), own_key, locate, weight)
            tally.add(jax.tree.map(np.atleast_1d, metrics), rows)
        check_some_weight(mean_weight(tally.means()), "validation_data")
        return {f"val_{name}": value for name, value in as_means(tally.means()).items()}
