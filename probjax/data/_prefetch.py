"""An ordered `map` that works ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def map_ahead(
    function: Callable[[In], Out], items: Iterable[In], *, workers: int, ahead: int
) -> Generator[Out, None, None]:
    """Yields `function(item)` in order, having started on at most `ahead` further items.

    An error is raised where its result was due. Closing or dropping the generator joins its
    threads.
    """
    pool = ThreadPoolExecutor(workers, thread_name_prefix="probjax-loader") if workers else None
    submit = pool.submit if pool else _run_now
    pending: deque[Future[Out]] = deque()
    try:
        for item in items:
            pending.append(submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _run_now(function: Callable[[In], Out], item: In) -> Future[Out]:
    future: Future[Out] = Future()
    try:
        future.set_result(function(item))
    except Exception as error:
        future.set_exception(error)
    return future
