"""The signals that stop a run, and the state of other processes."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Self, TypeVar

import psutil

from framework.host.errors import Interrupted

Item = TypeVar("Item")
_END: Any = object()


class _GivenUp(BaseException):
    """No Exception, which the user's data code may catch."""


class StopSignals:
    """While entered, Ctrl+C, SIGTERM and SIGHUP raise Interrupted, until `defer` is called."""

    def __init__(self) -> None:
        self.received = 0
        self.is_deferred = False
        self.is_loading = self.has_given_up = False
        self.batches_loaded = 0
        self._gives_up = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for name in "SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP":
                number = getattr(signal, name, None)
                # Under nohup, the run is meant to go on.
                if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(self) -> None:
        """From now on, only note a signal for the caller to act on. A second Ctrl+C still stops at once."""
        self.is_deferred = True

    def loading(self, batches: Iterable[Item]) -> Iterator[Item]:
        """They end early, with `has_given_up` set, if `give_up_loading` is called during a wait for one."""
        iterator = None
        while True:
            try:
                self.is_loading = True
                iterator = iter(batches) if iterator is None else iterator
                batch = next(iterator, _END)
            except _GivenUp:
                self.has_given_up = True
                return
            finally:
                self.is_loading = False
            if batch is _END:
                return
            self.batches_loaded += 1
            yield batch

    def give_up_loading(self) -> None:
        """From another thread. Only SIGINT ends a blocking call on Windows too."""
        self._gives_up = True
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:
            signal_main_thread(signal.SIGINT)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self._gives_up and number == signal.SIGINT:
            self._gives_up = False
            if self.is_loading:
                raise _GivenUp
        elif not self.is_deferred or (self.received and number == signal.SIGINT):
            raise Interrupted(number)
        else:
            self.received = number


def signal_main_thread(number: int) -> None:
    if sys.platform == "win32":
        _thread.interrupt_main(signal.Signals(number))
    else:
        # A real signal, which also ends a blocking call.
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def is_suspended(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # The python.exe of a virtual environment only starts the real one, and waits.
        is_wrapper = sys.platform == "win32" and sys.prefix != sys.base_prefix
        return any(
            one.status() == psutil.STATUS_STOPPED for one in (process.children() if is_wrapper else [process])
        )
    except psutil.Error:
        return False


def is_alive(process: psutil.Process) -> bool:
    try:
        # Windows has no zombies, and lists every thread of the system to give a status.
        return process.is_running() and (sys.platform == "win32" or process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
