"""Early stopping: keeps the best epoch's model, and says when to give up on a better one."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

from probjax._devices import Placement
from probjax.data import Arrays, Source, Stream
from probjax.training._objectives import ROW_WEIGHT, TARGET_WEIGHT, Context, Objective
from probjax.training._runner import NonFiniteLossError
from probjax.training._step import TrainState, evaluate, for_evaluation, model_only
from probjax.training._trees import abstract_batch

_NOT_REPORTED = ROW_WEIGHT, TARGET_WEIGHT
# Words of a metric's name that say which way it improves.
_LOWER = re.compile(r"loss|nll|kl|err(or)?|r?mse|map?e|ece|brier|crps|perplexity")
_HIGHER = re.compile(r"acc(uracy)?|au(ro)?c|f1|r2|precision|recall|likelihood|density|elbo")
_NEGATED = re.compile(r"neg(ative)?|minus")


class Best(NamedTuple):
    """The run as it was after its best epoch. ``state`` has only what makes up the model."""

    value: float
    state: TrainState
    opt_state: Any


@dataclasses.dataclass
class EarlyStopping:
    """Follows one metric over the epochs of a run.

    Attributes:
        epoch: The best so far, or while there is none, the last that was not watched.
    """

    monitor: str
    higher_is_better: bool
    patience: int
    epoch: int = 0
    best: Best | None = None

    def update(self, epoch: int, value: float, state: TrainState) -> None:
        """Takes in a finished epoch. A tie, NaN or an infinite value is no improvement."""
        sign = 1 if self.higher_is_better else -1
        if math.isfinite(value) and (self.best is None or sign * value > sign * self.best.value):
            self.epoch, self.best = epoch, Best(value, model_only(state), state.opt_state)

    def is_over(self, epoch: int) -> bool:
        return epoch - self.epoch >= self.patience

    def report(self, epoch: int, step: int) -> str:
        """The outcome of a run that has ended there. It raises if no epoch can be called best."""
        if self.best is None:
            error = NonFiniteLossError(
                f"fit: monitor must be finite after some epoch, but {self.monitor} was NaN or "
                f"infinite after each up to epoch {epoch}. Check the data that it is computed on"
            )
            error.step, error.terms = step, (self.monitor,)
            raise error
        ending = "Stopped early" if self.is_over(epoch) else "Finished"
        best = f"{self.monitor} {self.best.value:.4g}"
        return f"{ending} after epoch {epoch}. Keeping epoch {self.epoch}, with {best}"

    def record(self) -> dict[str, Any]:
        """As plain values, for a checkpoint."""
        rule = {"monitor": self.monitor, "higher_is_better": self.higher_is_better}
        return rule | {"epoch": self.epoch, "value": self.best and self.best.value}

    def difference(self, saved: Mapping[str, Any] | None) -> str | None:
        """Why the best epoch of a run with this ``record`` is not the one to keep."""
        if saved is None:
            return "it had no patience, and so did not keep its best model"
        for name in ("monitor", "higher_is_better"):
            if saved[name] != (own := getattr(self, name)):
                return f"its {name} is {saved[name]!r}, and this one's is {own!r}"
        return None


def check_monitor(
    monitor: str,
    state: TrainState,
    objective: Objective,
    source: Source,
    validation: Arrays | Stream | None,
    placement: Placement,
) -> None:
    """Raises before any training if the history will lack ``monitor``."""

    def metrics(is_held_out: bool, state: TrainState, batch: Any) -> dict[str, Array]:
        context = Context(dataset_size=source.dataset_size or 0, step=state.step)
        model = for_evaluation(state) if is_held_out else state.model
        return evaluate(objective, model, batch, jax.random.key(0), context)

    def names() -> Iterator[str]:
        for prefix, data in {"val_": validation, "": source}.items():
            if data is not None:
                score = functools.partial(metrics, data is validation)
                with placement.active():
                    found = jax.eval_shape(score, state, abstract_batch(data))
                yield from (prefix + name for name in found if name not in _NOT_REPORTED)

    if monitor in names():
        return
    if validation is None and monitor.startswith("val_"):
        raise ValueError(
            f"fit: patience needs validation_data to monitor {monitor!r}, got none. Without it, "
            f"monitor must be one of {list(names())}"
        )
    raise ValueError(f"fit: monitor must be one of {list(names())}, got {monitor!r}")


def is_higher_better(monitor: str) -> bool:
    """Tells by the name. A wrong guess would return the worst model, so doubt raises."""
    words = re.findall("[a-z0-9]+", monitor.lower())
    lower, higher, negated = (any(map(x.fullmatch, words)) for x in (_LOWER, _HIGHER, _NEGATED))
    if lower == higher or negated:
        raise ValueError(
            f"fit: the name of monitor={monitor!r} does not say which way it improves. Pass "
            "higher_is_better=True or False"
        )
    return higher
