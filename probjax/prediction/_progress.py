"""Shows how far a long pass over rows has come. A short one shows nothing."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm

SECONDS_PER_LINE = 30.0  # In a log.
_SECONDS_PER_BAR = 2.0


def is_watched() -> bool:
    """Whether standard error goes to a screen, and not to a log."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def row_progress(label: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes how many rows are done. Past ``total``, it shows no time left."""
    last, is_bar, width = time.monotonic(), is_watched(), 0
    first: tuple[float, int] | None = None  # The pace is taken from there on, after compilation.

    def report(done: int) -> None:
        nonlocal first, last, width
        now, wait = time.monotonic(), _SECONDS_PER_BAR if is_bar else SECONDS_PER_LINE
        began, initial = first = first or (now, done)
        if not shown or now - last < wait or done == total or jax.process_index():
            return
        text = tqdm.format_meter(
            done, total, now - began, prefix=label, ascii=True, unit="row", initial=initial
        )
        last, width = now, max(width, len(text) * is_bar)
        print(text.ljust(width), end="\r" if is_bar else "\n", file=sys.stderr, flush=True)

    try:
        yield report
    finally:
        if width:
            print(" " * width, end="\r", file=sys.stderr, flush=True)
