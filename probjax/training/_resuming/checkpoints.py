"""Checkpoint scheduling and resuming."""

import contextlib
import dataclasses
import functools
import time
import warnings
from typing import Any

import jax
import numpy as np

from probjax._devices import Placement
from probjax._storage import (
    Contents,
    MismatchError,
    Store,
    encode,
    locate,
    read_best,
    read_item,
    read_manifest,
)
from probjax.data import Position
from probjax.nn import Fixed, variables_of
from probjax.training._early_stopping import Best, EarlyStopping
from probjax.training._resuming.fingerprint import Fingerprint
from probjax.training._resuming.preemption import SigtermHandler, preempted
from probjax.training._step import TrainState, extras_of, for_evaluation, model_only, with_model

# By default a run saves whenever it has lasted twice as long as at its last save, within these
# bounds in seconds: a short job has something to resume from, and a long one pays next to nothing.
_SHORTEST, _LONGEST = 2.0, 300.0
_SHARE = 0.02  # And it waits long enough that saving holds it up for at most this share of time.


class Checkpoints:
    """The ``checkpoint_dir`` of one call of ``fit``."""

    _run: Fingerprint  # Given to `restore`.

    def __init__(
        self,
        path: Any,
        every: int | None,
        keep: int,
        stopping: EarlyStopping | None,
        where: Placement,
    ) -> None:
        if jax.process_count() > 1 and not where.is_distributed:
            raise ValueError(
                f"fit: in a job of {jax.process_count()} processes checkpoint_dir needs a mesh of "
                f"all their devices, got mesh={where.mesh}"
            )
        self._store = Store(locate(path, "fit: checkpoint_dir"), "fit")
        self._every, self._keep, self._placement = every, keep, where
        self._stopping, self._saved_step = stopping, 0
        self._began = time.monotonic()
        self._due = self._began + _SHORTEST
        self._sigterm: SigtermHandler | None = None

    @property
    def folder(self) -> Any:
        return self._store.folder

    def claim(self) -> contextlib.AbstractContextManager[None]:
        """A context in which no other job can use the folder."""
        return self._store.claim("run")

    def restore(
        self, state: TrainState, run: Fingerprint, epochs: int, allow_changes: bool
    ) -> tuple[TrainState, Position]:
        """The latest good checkpoint, on the devices of ``state``; or else the start.

        Early stopping gets its best epoch back.
        """
        self._run, stopping = run, self._stopping
        read = functools.partial(self._read, _contents(state), allow_changes)
        found = self._store.read_latest(read)
        if found is None:
            return state, Position()
        items, saved = found
        position = Position(**saved["position"])
        if (position.epoch, position.steps) > (epochs, 0):
            raise ValueError(
                f"fit: epochs must be at least the {position.epoch + bool(position.steps)} that "
                f"the run in {self.folder} has reached, got {epochs}"
            )
        is_finished = position.epoch == epochs
        of_batches = run.other_batches(saved)
        of_priors = _keep_fixed_arrays(items["model"], for_evaluation(state), self._placement)
        reached = [
            self._placement.settle(with_model(model_only(state), items[item], None, saved["step"]))
            for item in ("model", "best_model")
            if item in items
        ]
        of_rest = run.difference(saved, reached, is_finished)
        if stopping and not of_rest:
            of_rest = stopping.difference(saved.get("early_stopping"))
        difference = of_batches or run.other_frozen(saved) or of_priors or of_rest
        if difference and not allow_changes:
            raise self._another_run(difference)
        if is_finished and (difference or "optimizer" not in items):
            raise ValueError(
                f"fit: with changes, epochs must be more than the {epochs} that the run in "
                f"{self.folder} has finished, or nothing is trained; got {epochs}, and "
                f"{difference or 'another optimizer'}"
            )
        if of_batches:  # The batches of the unfinished epoch are others now, so it starts again.
            position = Position(position.epoch, history=position.history)
        else:
            self._seek(position, saved)
        is_same_run = not difference and "optimizer" in items
        if "optimizer" not in items:
            with self._placement.active():
                anew = TrainState._start(items["model"], state.optimizer, state.freezing)
            items["optimizer"] = anew.opt_state
            items.pop("extras", None)
        elif allow_changes and (difference or "fingerprint" not in saved):
            items["optimizer"] = _with_hyperparameters(items["optimizer"], state.opt_state)
        self._saved_step = saved["step"]
        parts = items["model"], items["optimizer"], saved["step"], items.get("extras")
        state = self._placement.settle(with_model(state, *parts))
        if stopping:  # After a change the earlier scores no longer compare, so it starts again.
            stopping.epoch = saved["early_stopping"]["epoch"] if is_same_run else position.epoch
            if is_same_run and "best_model" in items:
                best = reached[-1]._replace(frozen=state.frozen)
                opt_state = self._placement.settle(items["best_optimizer"])
                stopping.best = Best(saved["early_stopping"]["value"], best, opt_state)
        return state, position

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
        if error is None and self._sigterm.has_come:  # Since the last look.
            raise preempted(self._saved_step)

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
        cursors = self._placement.from_all(place.pop("cursor"))[: self._run.parts]
        run = {"step": step, **self._run.record(position), "position": place, "cursors": cursors}
        items = _contents(state)
        if self._stopping:
            run["early_stopping"] = self._stopping.record()
            items |= _best_contents(self._stopping.best, items)
        self._store.write(step, encode(items, run=run))
        self._saved_step, now = step, time.monotonic()
        wait = min(max(now - self._began, _SHORTEST), _LONGEST)
        self._due = now + max(wait, (now - began) / _SHARE)

    def _read(
        self, likes: dict[str, Contents], allow_changes: bool, step: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The items of a step that fit this run, and the rest of the saved run."""
        manifest, items = read_manifest(step), {}
        for item in (item for item in likes if item != "extras" or item in manifest):
            try:
                items[item] = read_item(step, manifest, item, likes[item])
            except MismatchError as error:
                if item == "model":
                    raise self._another_run(str(error), can_go_on=False) from None
                if not allow_changes:
                    cause = self._run.other_frozen(manifest["run"]) or str(error)
                    raise self._another_run(cause) from None
        for item in (item for item in likes if item in items and f"best_{item}" in manifest):
            items[f"best_{item}"] = read_best(step, manifest, item, items[item])
        return items, manifest["run"]

    def _seek(self, position: Position, saved: dict[str, Any]) -> None:
        cursors, parts = saved["cursors"], self._run.parts
        if len(cursors) == parts:
            position.cursor = cursors[jax.process_index() % parts]
        elif position.steps or saved["steps_per_epoch"]:
            warnings.warn(
                f"the data was in {len(cursors)} parts and is now in {parts}, so the rest of "
                f"this pass may repeat some rows and miss others",
                stacklevel=5,
            )

    def _another_run(self, difference: str, can_go_on: bool = True) -> ValueError:
        go_on = ", or pass allow_changes=True to go on from that checkpoint" if can_go_on else ""
        return ValueError(
            f"fit: checkpoint_dir must hold this run, but {self.folder} holds another: "
            f"{difference}. Choose a new folder{go_on}. pj.load gives the model that is there"
        )


def _keep_fixed_arrays(saved: Any, given: Any, placement: Placement) -> str | None:
    """Gives ``saved`` the arrays that no training changes, such as a prior's, where they differ."""
    variables, difference = variables_of(saved), None
    for path, variable in variables_of(given).items():
        if not isinstance(variable, Fixed) or path[-2:-1] == ("state",):
            continue
        old, new = (jax.tree.leaves(placement.fetch(v)) for v in (variables[path], variable))
        for a, b in zip(old, new, strict=True):
            if not np.allclose(np.asarray(a), np.asarray(b), 1e-4, 1e-6, equal_nan=True):
                variables[path].set_value(variable.get_value())
                name = "/".join(map(str, path))
                difference = difference or f"its model has other values in {name!r}"
    return difference


def _with_hyperparameters(saved: Any, given: Any) -> Any:
    """``optax.inject_hyperparams`` keeps its settings in the state, where the old would prevail."""

    def choose(path: Any, old: Any, new: Any) -> Any:
        return new if jax.tree_util.GetAttrKey("hyperparams") in path else old

    return jax.tree.map_with_path(choose, saved, given)


def _contents(state: TrainState) -> dict[str, Contents]:
    contents = {
        "model": Contents(for_evaluation(state), "fit: with checkpoint_dir, model"),
        "optimizer": Contents(state.opt_state, "fit: with checkpoint_dir, the optimizer's state"),
    }
    if extras := extras_of(state):
        contents["extras"] = Contents(extras, "fit: with checkpoint_dir, the state of training")
    return contents


def _best_contents(best: Best | None, latest: dict[str, Contents]) -> dict[str, Contents]:
    """Every checkpoint has its own copy, so none needs to outlive ``keep_checkpoints``."""
    trees = {"model": for_evaluation(best.state), "optimizer": best.opt_state} if best else {}
    return {f"best_{n}": Contents(tree, n).changes_from(latest[n]) for n, tree in trees.items()}
