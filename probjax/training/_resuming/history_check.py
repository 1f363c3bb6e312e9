"""Tests a checkpoint that has no fingerprint, as those of probjax 0.1, against its history."""

import itertools
import math
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from probjax._devices import Placement
from probjax._jaxpr import cached_jit
from probjax.data import Arrays, NoData, Source, count_rows
from probjax.training._objectives import Context, Objective
from probjax.training._step import TrainState, evaluate

_FEWEST, _MOST = 16, 256  # Batches to score. Arrays are shuffled, so a sample of them will do.
_MARGIN = 0.25  # In nats, or of accuracy.


def contradiction(
    history: Mapping[str, list[float]],
    state: TrainState,
    objective: Objective,
    source: Source,
    key: Array,
    placement: Placement,
) -> str | None:
    """A metric in which the model is now far worse than in any of the run's later epochs.

    The history is of means over changing weights, so nothing finer can be told from it.
    """
    if not history or isinstance(source, NoData) or not source.is_held:
        return None
    scores, rows = _scores(state, objective, source, key, placement)
    # An ELBO may rightly rise, as its KL is warmed up.
    for metric, sign in {"accuracy": -1, "nll" if "nll" in history else "loss": 1}.items():
        values = history.get(metric, [])
        past = [sign * x for x in values[len(values) // 2 :] if math.isfinite(x)]
        if not past or metric not in scores:
            continue
        now, worst = np.average(sign * scores[metric], weights=rows), max(past)
        noise = 4 * scores[metric].std() / math.sqrt(len(rows))
        if now > worst + noise + (_MARGIN if metric == "accuracy" else max(_MARGIN, abs(worst))):
            return (
                f"its {metric} was {values[-1]:.3g}, but its model's is {sign * now:.3g} "
                "with this data and objective"
            )
    return None


def _scores(
    state: TrainState, objective: Objective, source: Source, key: Array, placement: Placement
) -> tuple[dict[str, np.ndarray], list[int]]:
    """The metrics of some batches in training mode, and the rows of each."""
    assert not isinstance(source, NoData)

    @cached_jit
    def score(state: TrainState, batch: object, key: Array) -> dict[str, Array]:
        context = Context(dataset_size=source.dataset_size or 0, step=state.step - 1)
        return evaluate(objective, state.model, placement.split_rows(batch), key, context)

    scores = []
    rows: list[int] = []
    while len(rows) < _FEWEST:
        for batch in itertools.islice(source.batches(), _MOST if type(source) is Arrays else None):
            rows.append(count_rows(batch))
            own = placement.put_rows(batch), placement.replicate(jax.random.fold_in(key, len(rows)))
            with placement.active():
                scores.append(jax.device_get(score(state, *own)))
    return jax.tree.map(lambda *x: np.array(x), *scores), rows
