"""Keeps torch's threads from slowing each other down while they compete for the cores, on Linux.

Between two operations, OpenMP's threads spin for milliseconds. That is fastest on a quiet machine. On a busy
one, each operation waits for a thread that has no core, while the others spin their own turns away.
Fewer threads would cure it too, but their number decides the rounding, and so the weights.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from framework.host.resources import (
    cpus_before_pinning,
    descendants,
    machine_seconds,
    queued_by_thread,
    queued_since,
    thread_ids,
)

_WATCHER = "watcher of the cores"
# The machine is busy if other processes use this many cores, and on average as many threads wait for one.
_BUSY_CORES, _SECONDS_BETWEEN_READINGS = 0.35, 0.05
# The pause grows with the threads to read, which keeps the cost to about 1% of a core.
_SECONDS_PER_THREAD = 0.004
# Threads that sleep also wait for a core as they wake. So they spin again now and then, for a true reading.
_FIRST_SLEEP_SECONDS, _MAX_SLEEP_SECONDS = 1.0, 16.0
# libgomp ends the process if it can't start a thread, and a shared server may limit their number.
_MAX_IDLE_THREADS = 64
# In cores: what the process gets at most, and what is idle at most, for one core to be all it can use.
_MAX_OWN_CORES, _MAX_IDLE_CORES = 1.1, 0.25
# A thread is at work on a full machine if it waits for a core at least this share of the time.
_MIN_QUEUED_SHARE = 0.02


class _CoreUse(NamedTuple):
    """How many cores this process used in an interval, how many others did, and how many were idle."""

    own: float
    others: float
    idle: float
    # For each thread but the watcher, the share of the interval in which it waited for a core.
    queued: list[float]


@contextmanager
def sharing_busy_cores(threads: int, library: str, uses_gpu: Callable[[], bool]) -> Iterator[None]:
    """Inside the block, watch the cores. `library` is the file of one that is linked to OpenMP."""
    is_users_choice = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    is_watched = any(one.name == _WATCHER for one in threading.enumerate())
    if sys.platform != "linux" or threads == 1 or is_users_choice or is_watched:
        yield
        return
    stop = threading.Event()
    watcher = threading.Thread(None, _watch, _WATCHER, (threads, library, uses_gpu, stop), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _watch(threads: int, library: str, uses_gpu: Callable[[], bool], stop: threading.Event) -> None:
    seconds = _FIRST_SLEEP_SECONDS
    # A sandbox may refuse a new thread or the scheduler's calls, and torch may be built without OpenMP.
    with suppress(OSError, RuntimeError, AttributeError, psutil.Error):
        while not stop.is_set():
            if not _waits_for_cores(stop):
                seconds = max(seconds / 2, _FIRST_SLEEP_SECONDS)
                continue
            until, seconds = time.monotonic() + seconds, min(2 * seconds, _MAX_SLEEP_SECONDS)
            with _no_spinning(threads, library):
                while time.monotonic() < until and not stop.is_set():
                    # The threads that feed a GPU must not queue behind each other.
                    if _share_one_core(stop) and not uses_gpu():
                        with _on_one_core():
                            while time.monotonic() < until and _share_one_core(stop):
                                pass


def _waits_for_cores(stop: threading.Event) -> bool:
    """Whether the threads wait for cores that other processes hold."""
    use = _measure(stop, _SECONDS_BETWEEN_READINGS)
    return use.others > _BUSY_CORES and sum(use.queued) > _BUSY_CORES


def _share_one_core(stop: threading.Event) -> bool:
    """Whether every core is in use, and several threads at work get no more than one core's time in all."""
    use = _measure(stop, 2 * _SECONDS_BETWEEN_READINGS)
    # A lone thread gains nothing, and may be importing a library that counts the CPUs once, as BLAS does.
    are_several = sum(share > _MIN_QUEUED_SHARE for share in use.queued) > 1
    return are_several and not stop.is_set() and use.idle < _MAX_IDLE_CORES and use.own < _MAX_OWN_CORES


def _measure(stop: threading.Event, least_seconds: float) -> _CoreUse:
    queued = queued_by_thread()
    before = time.perf_counter(), time.process_time(), *machine_seconds()
    stop.wait(max(least_seconds, _SECONDS_PER_THREAD * len(queued)))
    after = time.perf_counter(), time.process_time(), *machine_seconds()
    seconds, own, idle, whole = (b - a for a, b in zip(before, after, strict=True))
    waits = [wait / seconds for one, wait in queued_since(queued).items() if one != threading.get_native_id()]
    return _CoreUse(own / seconds, (whole - idle - own) / seconds, idle / seconds, waits)


@contextmanager
def _no_spinning(threads: int, library: str) -> Iterator[None]:
    """Keep idle OpenMP threads, as libgomp hardly spins while it has more threads than there are CPUs.

    Its manual says so under GOMP_SPINCOUNT. That variable itself is read only as torch is imported.
    """
    if sys.platform != "linux":
        raise NotImplementedError
    idle = max(1, len(os.sched_getaffinity(0)) - threads + 1)
    openmp = ctypes.CDLL(library)
    # They last as long as the thread that started them. All that each runs is to ask for its number.
    with ThreadPoolExecutor(1) as owner:
        if idle <= max(_MAX_IDLE_THREADS, 2 * threads):
            owner.submit(openmp.GOMP_parallel, openmp.omp_get_thread_num, None, idle + 1, 0).result()
        yield


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Have the threads take turns on one core. On two, each would wait out another program's time slice."""
    if sys.platform != "linux":
        raise NotImplementedError
    cpus = os.sched_getaffinity(0)
    # Under SCHED_BATCH, a thread that wakes does not take the core from the one that woke it.
    free, pinned = (cpus, os.SCHED_OTHER), ({psutil.Process().cpu_num()}, os.SCHED_BATCH)
    # Such as the user's `chrt`, or what a run that started this one has yet to undo.
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    # A sandbox that refuses this must do so before a thread's policy has changed.
    os.sched_setaffinity(0, cpus)
    cpus_before_pinning.update(cpus)
    try:
        _reschedule([os.getpid()], free, pinned)
        yield
    finally:
        _reschedule([os.getpid()], pinned, free)
        # Threads and processes that were started meanwhile have inherited both, and may hand them on.
        while _reschedule([os.getpid(), *descendants()], pinned, free):
            pass
        cpus_before_pinning.clear()


def _reschedule(pids: list[int], old: tuple[set[int], int], new: tuple[set[int], int]) -> bool:
    """Change the CPUs and the policy of each thread that has the old ones, and return whether one had."""
    if sys.platform != "linux":
        raise NotImplementedError
    has_changed = False
    for thread in (one for pid in pids for one in thread_ids(pid)):
        # It may have ended, or be another user's.
        with suppress(OSError):
            if (os.sched_getaffinity(thread), os.sched_getscheduler(thread)) == old:
                os.sched_setscheduler(thread, new[1], os.sched_param(0))
                os.sched_setaffinity(thread, new[0])
                has_changed = True
    return has_changed
