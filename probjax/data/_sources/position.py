"""The position of a run in its data, and its metrics: all that a checkpoint has but arrays."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np


@dataclasses.dataclass
class Position:
    """The fields are plain values, and their names are part of the saved format.

    Attributes:
        epoch: How many epochs are finished.
        steps: How many batches of the next one have been trained on.
        rows: The rows in those batches.
        totals: Each metric, summed over those rows.
        history: Each metric's mean in each finished epoch.
        full_rows: The rows of the largest batch so far, which has the weight 1.
        capacities: How many batches of each shape a block of a stream holds.
        cursor: The state of this process's iterator, if it has one.
    """

    epoch: int = 0
    steps: int = 0
    rows: int = 0
    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    full_rows: int = 0
    capacities: dict[str, int] = dataclasses.field(default_factory=dict)
    cursor: str | None = None

    def add(self, metrics: Mapping[str, np.ndarray], rows: int) -> None:
        """Counts some steps of ``rows`` rows each, given the metrics of each step."""
        count = len(metrics["loss"])
        self.steps += count
        self.rows += count * rows
        for name, values in metrics.items():
            # One by one, so that the sum does not depend on how the clock grouped the steps.
            terms = np.append(self.totals.get(name, 0.0), values.astype(np.float64) * rows)
            with np.errstate(invalid="ignore"):
                self.totals[name] = float(terms.cumsum()[-1])

    def means(self) -> dict[str, float]:
        return {name: total / self.rows for name, total in self.totals.items()}

    def finish_epoch(self, metrics: Mapping[str, float]) -> None:
        for name in {**self.history, **metrics}:  # A resumed run may report other metrics.
            earlier = self.history.setdefault(name, [math.nan] * self.epoch)
            earlier.append(metrics.get(name, math.nan))
        self.epoch, self.steps, self.rows, self.totals = self.epoch + 1, 0, 0, {}
