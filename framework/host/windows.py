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

# Our own instance, so that these argument types bind nobody else.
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
    """Windows kills the process once this is closed, which the end of our own process does too."""

    def __init__(self, pid: int, with_descendants: bool) -> None:
        job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        self.close = weakref.finalize(self, _kernel.CloseHandle, job)
        # Workers get a moment to finish as Python ends.
        self.close.atexit = False
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | (0 if with_descendants else _SILENT_BREAKAWAY_OK))
        process = wintypes.HANDLE(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        # If a sandbox refuses any of this, the child still watches its parent.
        _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        _kernel.AssignProcessToJobObject(job, process)
        _kernel.CloseHandle(process)


def ignore_ctrl_c() -> None:
    """Unlike a signal handler, this holds for native libraries too, and for the programs that we start."""
    _kernel.SetConsoleCtrlHandler(None, True)


@contextmanager
def spawning_in_new_groups() -> Iterator[None]:
    """Such a process starts with Ctrl+C turned off. multiprocessing has no argument for the flag."""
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
    """The bytes that memory and the page file can still promise. Beyond them comes WinError 1455."""
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    return int(status.commit_left) if _kernel.GlobalMemoryStatusEx(ctypes.byref(status)) else None
