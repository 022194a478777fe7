"""Keeps torch's threads from spinning while they compete for the cores, on Linux.

Between two operations, OpenMP's threads spin for milliseconds. That is fastest on a quiet machine. On a busy
one, each operation waits for a thread that has no core, while the others spin their own turns away.
Fewer threads would cure it too, but their number decides the rounding, and so the weights.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from framework.host.resources import queued_by_thread, queued_since, thread_ids

# The cores are busy if the threads' waits for one add up to this share of the time between two readings.
_BUSY_SHARE, _SECONDS_BETWEEN_READINGS = 0.3, 0.05
# Reading a thread's wait takes about 20 µs, so this keeps the cost under 1% of a core.
_SECONDS_PER_THREAD = 0.002
# Threads that sleep also wait for a core as they wake. So they spin again now and then, for a true reading.
_FIRST_SLEEP_SECONDS, _MAX_SLEEP_SECONDS = 0.5, 16.0
# libgomp ends the process if it can't start a thread, and a shared server may limit their number.
_MAX_IDLE_THREADS = 64


@contextmanager
def sleeping_when_busy(threads: int, library: str) -> Iterator[None]:
    """Inside the block, watch the cores. `library` is the file of one that is linked to OpenMP."""
    if sys.platform != "linux" or threads == 1 or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        yield
        return
    stop = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, library, stop), name="cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _watch(threads: int, library: str, stop: threading.Event) -> None:
    seconds = _FIRST_SLEEP_SECONDS
    while not stop.is_set():
        began, before = time.perf_counter(), queued_by_thread()
        stop.wait(max(_SECONDS_BETWEEN_READINGS, _SECONDS_PER_THREAD * len(before)))
        if queued_since(before) < _BUSY_SHARE * (time.perf_counter() - began):
            seconds = max(seconds / 2, _FIRST_SLEEP_SECONDS)
            continue
        # A sandbox may refuse a new thread or the scheduler's call, and torch may be built without OpenMP.
        with (
            suppress(OSError, RuntimeError, AttributeError),
            _no_spinning(threads, library),
            _no_preemption(),
        ):
            stop.wait(seconds)
        seconds = min(2 * seconds, _MAX_SLEEP_SECONDS)


@contextmanager
def _no_spinning(threads: int, library: str) -> Iterator[None]:
    """Keep idle OpenMP threads, as libgomp hardly spins while it has more threads than there are CPUs.

    Its manual says so under GOMP_SPINCOUNT. That variable itself is read only as torch is imported.
    """
    assert sys.platform == "linux"
    idle = max(1, len(os.sched_getaffinity(0)) - threads + 1)
    openmp = ctypes.CDLL(library)
    # They last as long as the thread that started them. All that each runs is to ask for its number.
    with ThreadPoolExecutor(1) as owner:
        if idle <= max(_MAX_IDLE_THREADS, 2 * threads):
            owner.submit(openmp.GOMP_parallel, openmp.omp_get_thread_num, None, idle + 1, 0).result()
        yield


@contextmanager
def _no_preemption() -> Iterator[None]:
    """Have a thread that wakes wait for its turn, and not take the core from the one that woke it."""
    assert sys.platform == "linux"
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _change_policy(old: int, new: int) -> None:
    assert sys.platform == "linux"
    for thread in thread_ids():
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(thread) == old:
                os.sched_setscheduler(thread, new, os.sched_param(0))
