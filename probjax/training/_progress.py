"""Shows how a run is going: a bar for a person at a screen, plain lines for a log."""

import math
import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

from probjax.prediction import SECONDS_PER_LINE, is_watched

_EPOCH_LINES = 100  # Of more epochs than this, only every few get a line.


class Progress:
    """Writes to standard error, or nowhere unless ``shown``."""

    def __init__(self, shown: bool, epochs: int, steps_per_epoch: int | None, step: int) -> None:
        self._epochs, self._first_step, self._step = epochs, step, step
        self._total = steps_per_epoch and steps_per_epoch * epochs
        self._began = self._last_line = time.monotonic()
        watched = is_watched()
        self._shown, self._logs = shown, shown and not watched
        self._bar = None
        if shown and watched:
            self._bar = tqdm(
                total=self._total, initial=step, unit="step", mininterval=0.5, smoothing=0.7
            )

    def say(self, text: str) -> None:
        if self._shown:
            tqdm.write(text, sys.stderr)  # Above the bar, if there is one.
            sys.stderr.flush()

    def stepped(self, epoch: int, loss: float, step: int) -> None:
        if self._bar is not None:
            self._bar.set_description(f"epoch {epoch}/{self._epochs}", refresh=False)
            self._bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
            self._bar.update(step - self._step)
        self._step = step
        if self._logs and time.monotonic() - self._last_line > SECONDS_PER_LINE:
            self._line(epoch, {"loss": loss})

    def finished_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        if self._total is None:
            self._total = self._step * self._epochs // epoch
            if self._bar is not None:
                self._bar.total = self._total
        every = math.ceil(self._epochs / _EPOCH_LINES)
        if self._logs and (epoch % every == 0 or epoch == self._epochs):
            self._line(epoch, metrics)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _line(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self._last_line = time.monotonic()
        parts = [f"epoch {epoch}/{self._epochs}", f"step {self._step}"]
        parts += [f"{name} {value:.4g}" for name, value in metrics.items()]
        if self._total and self._first_step < self._step < self._total:
            pace = (self._last_line - self._began) / (self._step - self._first_step)
            parts.append(f"{tqdm.format_interval(pace * (self._total - self._step))} left")
        self.say("  ".join(parts))
