"""Notices a run that makes no progress: says where it is stuck, and lets a stop signal through."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from framework.host.processes import StopSignals

SECONDS_BETWEEN_LOOKS = 0.25
# A stall is at least this long, and this many times the longest pause so far.
LEAST_SECONDS, LEAST_FACTOR = 60.0, 5
SECONDS_AFTER_SIGNAL = 3.0
MOST_FRAMES = 12
# Unlike its parent, it is not silenced on other ranks than the main one.
log = logging.getLogger("crosstrain.watchdog")


@contextmanager
def watching(signals: StopSignals, step: Callable[[], int], timeout: float, who: str) -> Iterator[None]:
    """A stall is reported after `timeout` seconds at the latest."""
    ended = threading.Event()
    arguments = ended, threading.get_ident(), signals, step, timeout, who
    thread = threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        # A debugger may keep it suspended.
        thread.join(1)


def _watch(
    ended: threading.Event,
    thread: int,
    signals: StopSignals,
    step: Callable[[], int],
    timeout: float,
    who: str,
) -> None:
    # Looks are counted, not seconds, so that a suspended process has not stalled.
    progress, idle, longest, signalled, is_told = None, 0.0, 0.0, 0.0, False
    while not ended.wait(SECONDS_BETWEEN_LOOKS):
        if (now := (step(), signals.batches_loaded)) != progress:
            progress, idle, longest, signalled, is_told = now, 0.0, max(longest, idle), 0.0, False
            continue
        idle += SECONDS_BETWEEN_LOOKS
        signalled += SECONDS_BETWEEN_LOOKS * bool(signals.received)
        gives_up = signals.is_loading and signalled >= SECONDS_AFTER_SIGNAL
        if not is_told and (gives_up or idle >= min(timeout, max(LEAST_SECONDS, LEAST_FACTOR * longest))):
            is_told = True
            _report(thread, f"{who} has made no progress for {idle:.0f} s, after step {step():,}", signals)
        if gives_up:
            signalled = 0.0
            signals.give_up_loading()


def _report(thread: int, problem: str, signals: StopSignals) -> None:
    frames = traceback.extract_stack(sys._current_frames().get(thread), MOST_FRAMES)
    hint = "\nIt is waiting for data. If that is from a loader worker, set num_workers to 0 to see the line."
    stack = "".join(frames.format()).rstrip()
    log.warning("%s. It is here:\n%s%s", problem, stack, hint * signals.is_loading)
