"""Work done ahead on threads, so that the device does not wait for the host."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

LOADER_THREADS = min(os.cpu_count() or 1, 8)


def prefetch[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int = LOADER_THREADS
) -> Generator[Result]:
    """An ordered map that runs a bounded distance ahead. Executor.map would take every item."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
