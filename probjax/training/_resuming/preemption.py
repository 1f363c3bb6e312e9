"""Preemption: catches SIGTERM, so that a run can stop at a step where every process can save."""

import itertools
import os
import signal
import threading
from types import FrameType
from typing import Any

import jax
from jax.experimental import multihost_utils

_polls = itertools.count()  # JAX's service wants consecutive numbers, over all runs of a process.


class Preempted(SystemExit):
    """``fit`` met SIGTERM and saved a checkpoint. Uncaught, it ends the program with status 143.

    Attributes:
        step: How many steps the checkpoint holds.
        model: The model at that step, in evaluation mode.
        history: The metrics of the finished epochs.
    """

    step: int
    model: Any
    history: dict[str, list[float]]


def preempted(step: int) -> Preempted:
    error = Preempted(128 + signal.SIGTERM)  # What a shell reports of a process that it killed.
    error.step = step
    return error


class SigtermHandler:
    """Turns SIGTERM into an answer to ``received``, until it is closed."""

    def __init__(self) -> None:
        self._received, self._previous = False, None
        # `jax.distributed.initialize` has taken over the signal then, and tells all processes.
        self._asks_jax = jax.distributed.is_initialized() and jax.config.values.get(
            "jax_enable_preemption_service", True
        )
        if not self._asks_jax and threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self) or signal.SIG_DFL

    def received(self) -> bool:
        """Whether the signal has come. Every process of a job must ask equally often."""
        if self._asks_jax and not self._received:
            self._received = multihost_utils.reached_preemption_sync_point(next(_polls))
        return self._received

    @property
    def has_come(self) -> bool:
        """What is known of the signal without asking the other processes."""
        return self._received

    def close(self) -> None:
        """Gives the signal back. A handler that the program had set hears of it now."""
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
            if self._received and callable(self._previous):
                self._previous(signal.SIGTERM, None)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._received = True


def _release_in_child() -> None:
    """A pool ends its forked workers with SIGTERM, so they must not inherit the handler."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), SigtermHandler):
        signal.signal(signal.SIGTERM, handler._previous)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
