"""Calls to Windows that neither Python nor psutil offers. Import this only on Windows."""

import ctypes
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import wintypes
from importlib import import_module
from types import SimpleNamespace
from typing import Any

assert sys.platform == "win32"

# A private instance, so that setting these types affects no other user of ctypes.
_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE
_EXTENDED_LIMITS = 9
_KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000
_SET_QUOTA_AND_TERMINATE = 0x0101
_CREATE_NEW_PROCESS_GROUP = 0x0200


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", wintypes.DWORD), ("unused", ctypes.c_int64 * 15))


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (
        ("length", wintypes.DWORD),
        ("before", ctypes.c_uint64 * 3),
        ("commit_left", ctypes.c_uint64),
        ("after", ctypes.c_uint64 * 3),
    )


class JobObject:
    """Kills the process `pid` when it is closed, which also happens when our own process ends."""

    def __init__(self, pid: int, with_descendants: bool) -> None:
        job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        self.close = weakref.finalize(self, _kernel.CloseHandle, job)
        # Not closed at exit, so that workers get a moment to finish.
        self.close.atexit = False
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | (0 if with_descendants else _SILENT_BREAKAWAY_OK))
        process = wintypes.HANDLE(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        # If a sandbox refuses any of this, the child still watches its parent.
        _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        _kernel.AssignProcessToJobObject(job, process)
        _kernel.CloseHandle(process)


def ignore_ctrl_c() -> None:
    """Ignore Ctrl+C. Unlike a signal handler, this also covers native libraries and child processes."""
    _kernel.SetConsoleCtrlHandler(None, True)


@contextmanager
def spawning_in_new_groups() -> Iterator[None]:
    """Spawn children in new process groups, which ignore Ctrl+C. multiprocessing has no such option."""
    spawner = vars(import_module("multiprocessing.popen_spawn_win32"))
    winapi = spawner["_winapi"]

    def create(*arguments: Any) -> Any:
        return winapi.CreateProcess(*arguments[:5], arguments[5] | _CREATE_NEW_PROCESS_GROUP, *arguments[6:])

    spawner["_winapi"] = SimpleNamespace(**{**vars(winapi), "CreateProcess": create})
    try:
        yield
    finally:
        spawner["_winapi"] = winapi


def commit_left() -> int | None:
    """The bytes that can still be committed, in RAM and the page file. Asking for more is WinError 1455."""
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    return int(status.commit_left) if _kernel.GlobalMemoryStatusEx(ctypes.byref(status)) else None
