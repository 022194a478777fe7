"""Shares a batch's images among threads. None outlives its batch, so a fork never meets one."""

import functools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

from torch.utils.data import get_worker_info

from framework.host.cpus import local_ranks, usable_cpus

# About a tenth of an image's time is spent holding the GIL, so more would only queue for it.
MOST_THREADS = 8
# Asking takes longer than decoding a photograph.
_cpus = functools.cache(usable_cpus)


def own_cpus() -> int:
    """This process's share, among the machine's ranks and this loader's workers."""
    worker = get_worker_info()
    return max(1, _cpus() // local_ranks() // (worker.num_workers if worker else 1))


def in_threads(work: Callable[[int], None], count: int, threads: int) -> None:
    """Calls `work` with each number below `count`, and raises what the lowest that fails does."""
    waiting, errors = deque(range(count)), dict[int, BaseException]()

    def drain() -> None:
        with suppress(IndexError):
            while not errors:
                number = waiting.popleft()
                try:
                    work(number)
                except BaseException as error:
                    errors[number] = error

    helpers = []
    try:
        # A container may limit the number of threads.
        with suppress(RuntimeError):
            for _ in range(min(threads, count, MOST_THREADS) - 1):
                (helper := Thread(target=drain, name="images", daemon=True)).start()
                helpers.append(helper)
        # This thread takes part, so that its clocks tell a slow disk from slow decoding.
        drain()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        # Ctrl+C comes before any fault of the data.
        raise errors[min(errors, key=lambda number: (isinstance(errors[number], Exception), number))]
