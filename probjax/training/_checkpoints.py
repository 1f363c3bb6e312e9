"""Checkpoint scheduling and resuming."""

import dataclasses
import time
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from probjax._devices import Placement
from probjax._storage import (
    Contents,
    MismatchError,
    Store,
    encode,
    locate,
    read_item,
    read_manifest,
)
from probjax.data import Position, Source
from probjax.nn import Fixed, Leaf, leaves_of, variables_of
from probjax.training._preemption import SigtermHandler
from probjax.training._step import TrainState, for_evaluation, with_model

# By default a run saves whenever it has lasted twice as long as at its last save, within these
# bounds in seconds: a short job has something to resume from, and a long one pays next to nothing.
_SHORTEST, _LONGEST = 2.0, 300.0
_SHARE = 0.02  # And it waits long enough that saving holds it up for at most this share of time.


class Checkpoints:
    """The ``checkpoint_dir`` of one call of ``fit``."""

    def __init__(
        self, path: Any, every: int | None, keep: int, source: Source, key: Array, where: Placement
    ) -> None:
        if jax.process_count() > 1 and not where.is_distributed:
            raise ValueError(
                f"fit: in a job of {jax.process_count()} processes checkpoint_dir needs a mesh of "
                f"all their devices, got mesh={where.mesh}"
            )
        self._store = Store(locate(path, "fit: checkpoint_dir"), "fit")
        self._store.claim("run")
        self._every, self._keep, self._parts, self._placement = every, keep, source.parts, where
        self._identity = {
            "dataset_size": int(source.dataset_size or 0),
            "data_rows": source.rows and int(source.rows),
            "batch_size": int(source.batch_size),
            "steps_per_epoch": source.fixed_steps,
            "key": jax.random.key_data(key).tolist(),
        }
        self._saved_step = 0
        self._began = time.monotonic()
        self._due = self._began + _SHORTEST
        self._sigterm: SigtermHandler | None = None

    @property
    def folder(self) -> Any:
        return self._store.folder

    def restore(self, state: TrainState, epochs: int) -> tuple[TrainState, Position]:
        """The latest good checkpoint, on the devices of ``state``; or else the start."""
        likes = _contents(state)

        def read(step: Any) -> tuple[TrainState, dict[str, Any]]:
            manifest = read_manifest(step)
            self._check_identity(run := manifest["run"])
            try:
                model, opt_state = (read_item(step, manifest, *x) for x in likes.items())
            except MismatchError as error:
                raise self._another_run(str(error)) from None
            if name := _differing_setting(model, for_evaluation(state), self._placement):
                raise self._another_run(f"its model has other values in {name!r}")
            return with_model(state, model, opt_state, run["step"]), run

        found = self._store.read_latest(read, self._placement.from_all)
        if found is None:
            return state, Position()
        state, run = found
        position, self._saved_step = Position(**run["position"]), run["step"]
        if (position.epoch, position.steps) > (epochs, 0):
            raise ValueError(
                f"fit: epochs must be at least the {position.epoch + bool(position.steps)} that "
                f"the run in {self.folder} has reached, got {epochs}"
            )
        cursors = run["cursors"]
        if len(cursors) == self._parts:
            position.cursor = cursors[jax.process_index() % self._parts]
        elif position.steps or self._identity["steps_per_epoch"]:
            warnings.warn(
                f"the data was in {len(cursors)} parts and is now in {self._parts}, so the rest of "
                f"this pass may repeat some rows and miss others",
                stacklevel=3,
            )
        return self._placement.settle(state), position

    def __enter__(self) -> "Checkpoints":
        self._sigterm = SigtermHandler()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._sigterm is not None
        try:
            self._store.finish(self._keep)
        except OSError as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            error.add_note(f"The last checkpoint failed too: {failure}")
        finally:
            self._sigterm.close()

    def steps_until_due(self, step: int) -> int | None:
        return self._every and self._every - step % self._every

    def maybe_save(
        self, state: TrainState, step: int, position: Position, is_last: bool, may_save: bool
    ) -> bool:
        """Saves if it is time and ``may_save``. Returns whether the run has been told to stop."""
        assert self._sigterm is not None
        self._store.check()
        is_due = step % self._every == 0 if self._every else time.monotonic() > self._due
        votes = self._placement.from_all([is_due, self._sigterm.received()])
        is_due, must_stop = map(any, zip(*votes, strict=True))
        if ((is_due and may_save) or must_stop or is_last) and step != self._saved_step:
            self._save(state, step, position)
        if must_stop or is_last:
            self._store.finish(self._keep)
        return must_stop or (is_last and any(self._placement.from_all(self._sigterm.received())))

    def _save(self, state: TrainState, step: int, position: Position) -> None:
        began = time.monotonic()
        self._store.finish(self._keep)
        place = dataclasses.asdict(position)
        cursors = self._placement.from_all(place.pop("cursor"))[: self._parts]
        run = {"step": step, **self._identity, "position": place, "cursors": cursors}
        self._store.write(step, encode(_contents(state), run=run))
        self._saved_step, now = step, time.monotonic()
        wait = min(max(now - self._began, _SHORTEST), _LONGEST)
        self._due = now + max(wait, (now - began) / _SHARE)

    def _check_identity(self, run: dict[str, Any]) -> None:
        for name, value in self._identity.items():
            if run[name] != value:
                raise self._another_run(f"its {name} is {run[name]}, and this one's is {value}")

    def _another_run(self, difference: str) -> ValueError:
        return ValueError(
            f"fit: checkpoint_dir must hold this run, but {self.folder} holds another: "
            f"{difference}. Choose a new folder. pj.load gives the model that is there"
        )


def _differing_setting(saved: Any, given: Any, placement: Placement) -> str | None:
    """The name of an array that no training changes, such as a prior's, and that differs."""

    def settings(model: Any) -> list[Leaf]:
        fixed = {
            path: variable
            for path, variable in variables_of(model).items()
            if isinstance(variable, Fixed) and path[-2:-1] != ("state",)
        }
        return list(leaves_of(placement.fetch(fixed)))

    for a, b in zip(settings(saved), settings(given), strict=True):
        if not np.allclose(np.asarray(a.value), np.asarray(b.value), 1e-4, 1e-6, equal_nan=True):
            return "/".join(map(str, a.path))
    return None


def _contents(state: TrainState) -> dict[str, Contents]:
    return {
        "model": Contents(for_evaluation(state), "fit: with checkpoint_dir, model"),
        "optimizer": Contents(state.opt_state, "fit: with checkpoint_dir, the optimizer's state"),
    }
