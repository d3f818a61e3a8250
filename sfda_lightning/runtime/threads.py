"""The CPU core count per process, and an ordered, prefetching map over a thread pool."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def count_cpu_cores_per_rank() -> int:
    """Return the number of usable cores, divided by the number of ranks on this node.

    This differs from ``torch.get_num_threads()``, which torchrun sets to 1.
    """
    get_affinity = getattr(os, "sched_getaffinity", None)  # macOS and Windows lack it
    core_count = len(get_affinity(0)) if get_affinity else os.cpu_count() or 1
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, core_count // local_world_size)


def map_with_prefetch(
    function: Callable[[T], R],
    items: Iterable[T],
    worker_count: int,
    prefetch_count: int,
    initializer: Callable[[], object] | None = None,
) -> Generator[R, None, None]:
    """Yield ``function(item)`` in order, computing up to ``prefetch_count`` results in advance.

    Closing the generator cancels the queued items and waits for the running ones. With no workers,
    each result is computed lazily on the calling thread.
    """
    if not worker_count:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count, initializer=initializer)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
