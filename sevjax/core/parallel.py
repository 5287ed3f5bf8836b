"""Thread-based parallelism, for libraries that release the global interpreter lock."""

import collections
import concurrent.futures
import os
import sys
from collections.abc import Callable, Iterable, Iterator


def count_usable_cores() -> int:
    """Returns the number of cores available to this process, which Slurm may restrict."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Maps in order with at most two pending items per worker; `Executor.map` submits them all."""
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
