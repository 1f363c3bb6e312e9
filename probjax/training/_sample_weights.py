"""What ``fit`` does so that weighted rows train and score as their copies would.

An objective gives each row its weighted loss, and a share of the KL by the number of rows. Their
mean over a batch is unbiased, which a mean over the batch's own total weight would not be. It
differs from that of the copies by a constant factor: the data set's mean weight.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from probjax._devices import Placement
from probjax._weighting import as_weights, row_weights, weighted
from probjax.data import Source, count_rows, windows
from probjax.losses import is_per_dataset
from probjax.training._objectives import ROW_WEIGHT, TARGET_WEIGHT, Context, Objective

_WEIGHTED = "sample_weight/given"  # The share of the rows that came with weights.


class Weighting:
    """For one run. To an objective that is not ours, a third array may mean anything.

    Attributes:
        scale: The mean weight of a row, if there are weights and they are known in advance.
    """

    def __init__(
        self, objective: Objective, model: Any, source: Source, placement: Placement
    ) -> None:
        self.objective = objective
        self._finder = getattr(objective, "weights_finder", None)
        self._weights_in: Callable[[Any], Any] = self._finder(model) if self._finder else _none
        self.scale = self._mean_weight(source, placement) if self._finder else None

    def divided(self, scale: Array | None) -> Objective:
        """The objective with its loss over ``scale``: an array, so that runs share a program."""
        if scale is None:
            return self.objective

        def objective(model: Any, batch: Any, *, key: Array, context: Context) -> Any:
            loss, metrics = self.objective(model, batch, key=key, context=context)
            return loss / scale, metrics

        return objective

    def validation_size(self, rows: int, mean_weight: Array | None, batch: Any) -> Any:
        """The ``dataset_size`` that gives a unit of weight its share of the KL in training."""
        if self._finder is None:
            return rows
        size = rows if mean_weight is None else rows * mean_weight
        weights = row_weights(as_weights(self._weights_in(batch), "fit: weights"))
        return size if weights is None else size / weights.mean()

    def counted(self, batch: Any) -> Any:
        """The inputs and targets of a batch, with 0 for those that are ignored."""
        if (weights := self._weights_in(batch)) is None:
            return batch
        x = jax.tree.map(lambda x: weighted(x, row_weights(weights)), batch[0])
        return x, jax.tree.map(lambda y: weighted(y, weights), batch[1])

    def _mean_weight(self, source: Source, placement: Placement) -> float | None:
        """Over all processes, unless there are no weights, or a bad one, which a step will name."""
        total, rows, unweighted = 0.0, 0, 0
        for batch in source.held():
            rows += count_rows(batch)
            if (weights := self._weights_in(batch)) is None:
                unweighted += count_rows(batch)
                continue
            is_near = getattr(weights, "is_fully_addressable", True)
            for _, part in windows(weights if is_near else placement.fetch(weights)):
                sizes = abs(np.asarray(part, float))  # Lest a bad weight cancel a good one.
                total += sizes.reshape(len(part), -1).max(1).sum()
        if source.parts > 1:
            total, rows, unweighted = np.sum(
                placement.from_all([float(total), rows, unweighted]), 0
            )
        if rows:
            check_some_weight(total + unweighted, "data")
        return float((total + unweighted) / rows) if 0 < total < np.inf else None


def check_some_weight(total: float | None, name: str) -> None:
    if total == 0:
        raise ValueError(f"fit: some target of {name} must have a weight above 0, got none")


def _none(batch: Any) -> None:
    return None


def as_totals(metrics: Mapping[str, Any], scale: float | None = None) -> dict[str, Any]:
    """The metrics of some batches, in a form that may be averaged by their numbers of rows."""
    totals = {**metrics, "loss": metrics["loss"] * (scale or 1)}
    if ROW_WEIGHT not in metrics:
        return totals
    for name in metrics.keys() - {"loss", ROW_WEIGHT, TARGET_WEIGHT}:
        if not is_per_dataset(name):
            totals[name] = metrics[name] * metrics[_weight_of(name)]
    return totals | {_WEIGHTED: np.ones_like(metrics["loss"])}


def as_means(totals: Mapping[str, float]) -> dict[str, float]:
    """The weighted means, from the averages of ``as_totals``."""
    return {
        name: total / (mean_weight(totals, _weight_of(name)) or 1)
        for name, total in totals.items()
        if name not in (ROW_WEIGHT, TARGET_WEIGHT, _WEIGHTED)
    }


def mean_weight(totals: Mapping[str, float], name: str = ROW_WEIGHT) -> float | None:
    """That of a row or a target, from the averages of ``as_totals``, if any had weights."""
    return totals[name] + (1 - totals[_WEIGHTED]) if _WEIGHTED in totals else None


def _weight_of(metric: str) -> str:
    return TARGET_WEIGHT if metric == "accuracy" else ROW_WEIGHT
