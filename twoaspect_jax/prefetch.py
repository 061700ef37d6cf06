"""Work done ahead on threads, so that the device does not wait for the host."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

LOADER_THREADS = min(os.cpu_count() or 1, 8)


def prefetch(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int = LOADER_THREADS
) -> Generator[Result, None, None]:
    """An ordered map that runs a bounded distance ahead. Executor.map would take every item."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def batched(items: Iterable[Item], size: int) -> Generator[list[Item], None, None]:
    """itertools.batched, which Python 3.11 lacks."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
