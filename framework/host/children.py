"""Starts worker processes, and ties them to their parent."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from subprocess import Popen
from types import ModuleType
from typing import Any

import psutil

from framework.host.console import survive_dead_console
from framework.host.processes import is_alive
from framework.host.system import escape_what_cannot_be_printed

if sys.platform == "win32":
    from framework.host import windows_api

_STOPS = {signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "no memory left",
    0xC00000FD: "a stack overflow",
    0xC000012D: "no room in the page file",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort in native code",
}
CAN_LIST_HANDLES = sys.platform == "linux"
_starting = threading.Lock()
_job_objects: "weakref.WeakKeyDictionary[BaseProcess | Popen[bytes], Any]" = weakref.WeakKeyDictionary()


def default_start_method() -> str:
    # Asked this way, so that the script can still call set_start_method.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def start_child(method: str, name: str, target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """The child never runs the user's script, leaves group signals to its parent, and ends with it."""
    # Linux signals a child when the thread that made it ends, and a fork server is not the parent.
    direct = method != "forkserver" and threading.current_thread() is threading.main_thread()
    context: Any = multiprocessing.get_context(method)
    process: BaseProcess = context.Process(
        name=name, target=_run, args=(_OnArrival(), os.getpid(), direct, target, arguments), daemon=True
    )
    with _holding_signals(method), _hiding_main(method), _deaf_to_ctrl_c():
        process.start()
    tie_to_parent(process, with_descendants=True)
    return process


def tie_to_parent(child: "BaseProcess | Popen[bytes]", *, with_descendants: bool) -> None:
    """What die_with_parent does on Linux, the parent has to do on Windows."""
    if sys.platform == "win32" and child.pid:
        _job_objects[child] = windows_api.JobObject(child.pid, with_descendants)


def leave_console_keys_to_parent() -> None:
    """Windows sends Ctrl+C and Ctrl+Break to every process on the console."""
    if sys.platform == "win32":
        windows_api.ignore_ctrl_c()
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)


def _arrive() -> None:
    leave_console_keys_to_parent()
    escape_what_cannot_be_printed()
    # As in lasting_imports. `_run` ends it.
    gc.disable()


class _OnArrival:
    """A child that is not forked unpickles this before its target, whose imports take seconds."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _arrive, ()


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
def _deaf_to_ctrl_c() -> Iterator[None]:
    """From the first instruction: on Windows, Ctrl+C is a fatal error to a Python that is starting."""
    if sys.platform == "win32":
        with windows_api.spawning_in_new_groups():
            yield
    else:
        yield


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


def _run(
    _: object, parent: int, direct: bool, target: Callable[..., None], arguments: tuple[Any, ...]
) -> None:
    # After a fork, a collection would also touch, and so copy, every page.
    gc.freeze()
    gc.enable()
    survive_dead_console()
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
    if sys.platform != "win32":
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
    if job := _job_objects.pop(process, None):
        job.close()


def how_it_ended(exit_code: int | None) -> str:
    if exit_code and exit_code in _WINDOWS_CRASHES:
        return f"crashed with {_WINDOWS_CRASHES[exit_code]} (0x{exit_code:X})"
    if exit_code is None or exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        return f"was killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was killed by signal {-exit_code}"


def open_handles() -> set[tuple[str, str]]:
    """The files and sockets that a forked child would share with this process. Only Linux tells."""
    found = set()
    for link in Path("/proc/self/fd").glob("*") if CAN_LIST_HANDLES else ():
        with suppress(OSError):
            found.add((link.name, str(link.readlink())))
    return {(number, target) for number, target in found if not target.startswith(("/dev/", "/proc/"))}
