"""Starts worker processes, and ties them to their parent."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from subprocess import Popen
from types import ModuleType
from typing import Any

import psutil

from framework.host.processes import is_alive

_STOPS = {signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1
_starting = threading.Lock()


def default_start_method() -> str:
    # Asked this way, so that the script can still call set_start_method.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def start_child(method: str, name: str, target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """The child never runs the user's script, leaves group signals to its parent, and ends with it."""
    # Linux signals a child when the thread that made it ends, and a fork server is not the parent.
    direct = method != "forkserver" and threading.current_thread() is threading.main_thread()
    context: Any = multiprocessing.get_context(method)
    process: BaseProcess = context.Process(
        name=name, target=_run, args=(os.getpid(), direct, target, arguments), daemon=True
    )
    with _holding_signals(method), _hiding_main(method):
        process.start()
    return process


@contextmanager
def _hiding_main(method: str) -> Iterator[None]:
    """multiprocessing has a spawned child run the script again, if it can find one."""
    if method == "fork":
        yield
        return
    with _starting:
        main, stand_in = sys.modules["__main__"], ModuleType("__main__")
        # Other threads may be looking things up in it.
        vars(stand_in).update(vars(main), __spec__=None, __file__=None)
        sys.modules["__main__"] = stand_in
        try:
            yield
        finally:
            sys.modules["__main__"] = main


@contextmanager
def _holding_signals(method: str) -> Iterator[None]:
    # A fork server would pass the block on to every process that it ever starts.
    if sys.platform == "win32" or method == "forkserver":
        yield
        return
    if method == "spawn":
        # Starting it would lift the block.
        resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run(parent: int, direct: bool, target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    _leave_signals_to_parent()
    if direct:
        die_with_parent()
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    target(*arguments)


def die_with_parent() -> None:
    """On Linux. Unlike a thread that watches, it works while this process is suspended, or in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _leave_signals_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    else:
        # A session, not just a group: a terminal stops a background job that touches it, as ffmpeg does.
        with suppress(OSError):
            os.setsid()
        for held_back in signal.sigpending() & _STOPS:
            signal.sigwait({held_back})
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)


def _end_with(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while is_alive(process):
            time.sleep(0.5)
    os._exit(1)


def kill_with_children(process: "BaseProcess | Popen[bytes]") -> None:
    """Ctrl+C does not reach the programs that a child has started, so they are ended here."""
    if sys.platform != "win32" and process.pid:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def how_it_ended(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        return f"was killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was killed by signal {-exit_code}"


def open_handles() -> set[tuple[str, str]]:
    """The files and sockets that a forked child would share with this process. Only Linux tells."""
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            found.add((link.name, str(link.readlink())))
    return {(number, target) for number, target in found if not target.startswith(("/dev/", "/proc/"))}
