"""A folder of numbered steps, which Orbax writes and commits.

A step is never written over a good one, and an old one goes only once a newer one is whole. So a
save is atomic also on object stores, which cannot rename. ``ocp.CheckpointManager`` cannot do this
job: it counts damaged steps and users' folders as checkpoints (see tests/jobs/test_store.py).
"""

import contextlib
import errno
import os
import re
import urllib.parse
import urllib.request
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath

from probjax._storage.manifest import DamagedError, is_step, new_handler

_T = TypeVar("_T")
_MARKS = {"model": "PROBJAX_MODEL", "run": "PROBJAX_RUN"}
_KINDS = {"model": "a model saved by pj.save", "run": "the checkpoints of a run of pj.fit"}
_NUMBER = re.compile("0|[1-9][0-9]*")
_UNFINISHED = re.compile(r"\d+\.orbax-checkpoint-tmp.*")


def locate(path: Any, subject: str) -> epath.Path:
    """A local path made absolute, or a URL as it is."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{subject} must be a string or a path, got {path!r}")
    text = os.fsdecode(path)
    if text.startswith("file://"):
        text = urllib.request.url2pathname(urllib.parse.urlsplit(text).path)
    if not text:
        raise ValueError(f"{subject} must not be empty, got ''")
    if not re.match(r"[a-z][a-z0-9+.-]+:/", text, re.I):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111
    with contextlib.suppress(KeyError):  # Of a scheme that is not known.
        if "://" in text:
            return epath.Path(text)
    raise ValueError(
        f"{subject} must be a local path, or a URL of a kind that Orbax reads such as "
        f"'gs://bucket/folder', given as a string, got {text!r}"
    )


class Store:
    """Reads the steps in ``folder``, and writes more in the background."""

    def __init__(self, folder: epath.Path, caller: str) -> None:
        self.folder, self._caller = folder, caller
        self._writer: Any = None
        self._pending: int | None = None
        self.good: list[int] = []  # The steps to keep, oldest first.

    @property
    def kind(self) -> str | None:
        return next((kind for kind, mark in _MARKS.items() if (self.folder / mark).exists()), None)

    def steps(self) -> list[int]:
        """The numbers of the steps, oldest first, whether they can be read or not."""
        return [number for number in self.numbers() if is_step(self.folder / str(number))]

    def numbers(self) -> list[int]:
        """Those of the steps, and of anything else here that is named like one."""
        return sorted(map(int, filter(_NUMBER.fullmatch, self._names())))

    def latest_committed(self) -> epath.Path | None:
        """On an object store a step has its final name from the start, and a mark once whole."""
        paths = [self.folder / str(step) for step in reversed(self.steps())]
        is_local = "://" not in str(self.folder)
        return next((p for p in paths if is_local or ocp.step.is_path_finalized(p)), None)

    def claim(self, kind: Literal["model", "run"]) -> None:
        """Marks the folder as holding ``kind``, unless it holds something else."""
        if self.folder.exists() and not self.folder.is_dir():
            raise FileExistsError(f"{self._caller}: {self.folder} must be a folder, got a file")
        if _NUMBER.fullmatch(self.folder.name) and Store(self.folder.parent, self._caller).kind:
            raise FileExistsError(
                f"{self._caller}: a folder inside {self.folder.parent} must not be named by a "
                f"number, as the saves there are, got {self.folder.name!r}"
            )
        names = sorted(set(self._names()) - {"lost+found"})
        if _MARKS[kind] in names:
            return
        if names:
            found = _KINDS.get(self.kind or "", f"other things, such as {names[0]!r}")
            raise FileExistsError(
                f"{self._caller}: {self.folder} must be new, be empty or hold {_KINDS[kind]}, but "
                f"it holds {found}. Nothing was written; choose another folder, or one inside it"
            )
        if jax.process_index() == 0:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / _MARKS[kind]).write_text(f"This folder holds {_KINDS[kind]}.\n")

    def read_latest(
        self, read: Callable[[epath.Path], _T], from_all: Callable[[Any], list[Any]]
    ) -> _T | None:
        """``read`` of the latest step that no process finds damaged, with a warning of the rest.

        If all are damaged and any holds data, that is an error: starting again would delete it.
        """
        steps, faults = self.steps(), []
        for step in reversed(steps):
            result, fault = None, None
            try:
                result = read(self.folder / str(step))
            except DamagedError as error:
                fault = str(error)
            if fault := next(filter(None, from_all(fault)), None):
                faults.append(fault)
                continue
            if faults:
                warnings.warn(f"{faults[0]}. Falling back to step {step}", stacklevel=4)
            self.good = [earlier for earlier in steps if earlier <= step]
            return result
        if self.latest_committed() and not all(_is_empty(self.folder / str(n)) for n in steps):
            raise DamagedError(
                f"{self._caller}: no step in {self.folder} can be read; move the folder away to "
                f"start again. {faults[0]}"
            )
        if faults:
            warnings.warn(f"{faults[0]}. There is no earlier step", stacklevel=4)
        return None

    def write(self, step: int, arguments: Any) -> None:
        """Starts to write a step. ``finish`` must be called before the next."""
        if (target := self.folder / str(step)).exists() and not is_step(target):
            raise FileExistsError(f"{self._caller}: {target} is in the way of step {step}; move it")
        if self._writer is None:
            # Made in the background, a folder that cannot be made is only noticed by a timeout.
            options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
            self._writer = ocp.AsyncCheckpointer(new_handler(), async_options=options)
            self._tidy()
        with self._writing():
            self._pending = step
            self._writer.save(target, args=arguments, force=True)

    def check(self) -> None:
        """Raises if the step being written has failed."""
        if self._pending is not None:
            with self._writing():
                self._writer.check_for_errors()

    def finish(self, keep: int) -> None:
        """Waits for the step being written, then removes all but the last ``keep`` good ones."""
        if self._pending is None:
            return
        with self._writing():
            self._writer.wait_until_finished()
        self.good, self._pending = [*self.good, self._pending][-keep:], None
        self._tidy(old_too=True)

    def _names(self) -> list[str]:
        return [child.name for child in self.folder.iterdir()] if self.folder.is_dir() else []

    def _tidy(self, old_too: bool = False) -> None:
        """Removes unfinished steps, and old ones. What fails now is tried again next time."""
        if jax.process_index() == 0:
            old = [str(step) for step in self.steps() if step not in self.good] if old_too else []
            for name in [*old, *filter(_UNFINISHED.fullmatch, self._names())]:
                with contextlib.suppress(OSError):
                    (self.folder / name).rmtree()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._pending = None
            self._tidy()
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> OSError:
        # TensorStore reports a full disk as a ValueError, with the system's words in it.
        codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
        code = next((code for code in codes if os.strerror(code) in str(error)), errno.EIO)
        reason = str(error)[:300] if code == errno.EIO else os.strerror(code)
        reason = f"the disk is full ({reason})" if code == errno.ENOSPC else reason
        kept = "".join(f" The last good save, {self.folder}/{n}, is whole." for n in self.good[-1:])
        return OSError(code, f"{self._caller}: cannot write to {self.folder}: {reason}.{kept}")


def _is_empty(path: epath.Path) -> bool:
    return all(map(_is_empty, path.iterdir())) if path.is_dir() else path.stat().length == 0
