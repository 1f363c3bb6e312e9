"""The fingerprint of a run, which tells its checkpoints from those of another experiment.

With the same software, the training step is compared as a program, so any change to the model, the
objective or the optimiser shows, also one that takes effect late. Other versions trace and draw
differently: then the settings of those three are compared, and the starting values not drawn.
"""

import contextlib
import dataclasses
import functools
import zlib
from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np
import optax
from jax import Array

from probjax._checks import is_key
from probjax._devices import Placement
from probjax._jaxpr import hash_computation
from probjax._storage import MADE_BY, Contents, differing_setting, longer_schedules, settings_of
from probjax.data import Arrays, Digest, NoData, Position, Source, Stream
from probjax.training._objectives import Objective
from probjax.training._resuming.data_record import DataRecord
from probjax.training._resuming.history_check import contradiction
from probjax.training._step import TrainState, train_step
from probjax.training._trees import abstract, abstract_batch

_Start = dict[str, Any]


class Fingerprint:
    """All that decides the result of a call of ``fit``, and how two calls may differ."""

    def __init__(
        self,
        state: TrainState,
        objective: Objective,
        source: Source,
        validation: Arrays | Stream | None,
        key: Array,
        epochs: int,
        placement: Placement,
    ) -> None:
        self.parts, self._placement = source.parts, placement
        self._source, self._objective, self._key = source, objective, key
        self._batches = {
            "dataset_size": int(source.dataset_size or 0),
            "data_rows": source.rows and int(source.rows),
            "batch_size": int(source.batch_size),
            "steps_per_epoch": source.fixed_steps,
            "key": jax.random.key_data(key).tolist(),
        }
        self._data = None if isinstance(source, NoData) else DataRecord(source, "data", placement)
        self._validation = validation and DataRecord(validation, "validation_data", placement)
        self._earlier_validation = None
        self._frozen = sorted("/".join(map(str, path)) for path in state.freezing.paths)
        parts = {"model": state.model, "objective": objective, "optimizer": state.optimizer}
        self._constant: dict[str, Any] = {
            "epochs": epochs,
            "software": _software(key),
            "devices": placement.mesh.size if placement.mesh else 1,
            "settings": settings_of(parts, of_run=True),
            "start": _start(state),
            **_program(state, objective, source, key),
        }

    def record(self, position: Position) -> dict[str, Any]:
        """As plain values, for a checkpoint at ``position``. All processes must call this."""
        if (steps := self._batches["steps_per_epoch"]) is not None:
            used = position.epoch * steps + position.steps  # type: ignore[operator]
        else:
            used = None if position.epoch else position.steps
        validation = self._validation and self._validation.record(None if position.epoch else 1)
        fingerprint = self._constant | {
            "data": self._data and self._data.record(used),
            "validation_data": validation or self._earlier_validation,
            "validates": validation is not None,
        }
        return self._batches | {"frozen": self._frozen, "fingerprint": fingerprint}

    def other_frozen(self, saved: dict[str, Any]) -> str | None:
        """An array that only one of the two runs trains."""
        name = min(set(saved.get("frozen", ())) ^ set(self._frozen), default=None)
        verb = "trains" if name in self._frozen else "freezes"
        return name and f"it has another trainable, which {verb} {name!r}"

    def other_batches(self, saved: dict[str, Any]) -> str | None:
        """What makes the saved run's epochs of other batches, whatever is in them."""
        for name, value in self._batches.items():
            if saved[name] != value:
                return f"its {name} is {saved[name]}, and this one's is {value}"
        return None

    def difference(
        self, saved: dict[str, Any], states: list[TrainState], is_finished: bool
    ) -> str | None:
        """What else differs from a saved run. All processes must call this.

        ``states`` has the run's latest model, and then any that early stopping kept.
        """
        if (there := saved.get("fingerprint")) is None:
            run = self._objective, self._source, self._key, self._placement
            return contradiction(saved["position"]["history"], states[0], *run)
        here = self._constant
        is_same_software = there["software"] == here["software"]
        # Data that was computed may round differently elsewhere.
        to_rounding = not is_same_software or there["devices"] != here["devices"]
        found = []
        if self._data and there["data"]:
            found.append(self._data.difference(there["data"], to_rounding, not is_finished))
        if self._validation and there["validation_data"]:
            found.append(self._validation.difference(there["validation_data"], to_rounding, False))
        self._earlier_validation = there["validation_data"]
        if is_finished and there["validates"] != bool(self._validation):
            found.append(f"it finished with{'' if there['validates'] else 'out'} validation_data")
        found.append(_other_program(there, here))
        found.append(self._other_start(there["start"], states, is_same_software))
        return self._placement.from_all(next(filter(None, found), None))[0]

    def _other_start(
        self, start: _Start, saved: list[TrainState], has_same_draws: bool
    ) -> str | None:
        """A call may start from what the run did, or from a model that the run has saved."""
        given = self._constant["start"]
        for reached in map(_start, saved):
            if _differing_start(reached, given, has_same_draws=True) is None:
                given |= {name: start[name] for name in reached if name in start}
        name = _differing_start(start, given, has_same_draws)
        return name and f"it started from other values in {name!r}"


def _other_program(there: dict[str, Any], here: dict[str, Any]) -> str | None:
    is_comparable = all(there[x] == here[x] for x in ("software", "batch"))
    is_comparable = is_comparable and there["program"] and here["program"]
    if is_comparable and there["program"] == here["program"]:
        return None
    a, b = there["settings"], here["settings"]
    if any(there["software"][x] != here["software"][x] for x in ("optax", "probjax")):
        # Their closures may have been rearranged, so only the values in them count.
        a = {name: x for name, x in a.items() if MADE_BY not in f"{x} {b.get(name)}"}
    longer = longer_schedules(a, b) if here["epochs"] > there["epochs"] else set()
    if other := differing_setting({name: x for name, x in a.items() if name not in longer}, b):
        return other
    # A longer schedule accounts for another update; and for another loss, if it is the objective's.
    is_of_loss = any(not name.startswith("optimizer/") for name in longer)
    if is_comparable and not (longer and (is_of_loss or there["loss"] == here["loss"])):
        return "its model, objective or optimizer computes something else"
    return None


def _differing_start(there: _Start, here: _Start, has_same_draws: bool) -> str | None:
    for name, a in there.items():
        if (b := here.get(name)) is None:
            continue
        is_known = has_same_draws or a["is_filled"] or b["is_filled"]
        if (
            is_known
            and Digest(**a["digest"]).differing_array(Digest(**b["digest"]), True) is not None
        ):
            return name
    return None


def _start(state: TrainState) -> _Start:
    """The digest of each starting array, and whether it holds one value and so was not drawn."""
    # Larger arrays of an optimiser are zeros or copies. Its scalars may be hyperparameters.
    scalars = jax.tree.map(lambda x: None if x.ndim else x, state.opt_state)
    trees, start = {"model": state.model, "optimizer": scalars}, {}
    for name, x in Contents(trees, "fit: with checkpoint_dir, model").arrays.items():
        with jax.set_mesh(None):
            x = jax.random.key_data(x) if is_key(x) else x
        is_whole = x.is_fully_addressable or x.is_fully_replicated
        x = np.atleast_1d(x) if is_whole else x
        digest = Digest().add(x)
        is_filled = is_whole and x.size > 1 and x.dtype.kind not in "iu" and x.min() == x.max()
        start[name] = {"digest": dataclasses.asdict(digest), "is_filled": bool(is_filled)}
    return start


def _program(state: TrainState, objective: Objective, source: Source, key: Array) -> dict[str, Any]:
    """The hashes of a step on one device and of its loss, and the shapes that they are for."""

    @jax.jit  # So that it is traced once.
    def step(state: TrainState, batch: Any, key: Array) -> tuple[Array, TrainState]:
        size = source.dataset_size or 0
        state, metrics = train_step(state, batch, objective=objective, key=key, dataset_size=size)
        return metrics["loss"], state

    batch = abstract_batch(source)
    state, key = jax.tree.map(lambda x: abstract(x, *x.shape), (state, key))
    # The model may need its mesh; or else the first real step will raise the same error.
    program = loss = None
    with contextlib.suppress(Exception), jax.set_mesh(None):
        program = hash_computation(lambda *args: step(*args)[1], state, batch, key)
        loss = hash_computation(lambda *args: step(*args)[0], state, batch, key)
    return {
        "program": program,
        "loss": loss,
        "batch": [f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(batch)],
    }


def _software(key: Array) -> dict[str, Any]:
    """What a traced program and a random draw depend on."""

    def probe(x: Array) -> Any:
        key = jax.random.fold_in(jax.random.key(0), 1)
        return x @ jax.random.normal(key, x.shape), jax.random.uniform(key), jax.nn.softmax(x)

    with jax.set_mesh(None):
        configuration = hash_computation(probe, np.zeros((2, 2), np.float32))
    return {library.__name__: library.__version__ for library in (jax, flax, optax, np)} | {
        "probjax": _checksum_of_sources(),
        "device": jax.devices()[0].device_kind,
        "configuration": configuration,
        "draws": jax.random.key_data(jax.random.split(key, 3)).tolist(),
    }


@functools.cache
def _checksum_of_sources() -> int:
    """Unlike the version, it also changes between releases."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))
