"""The operating system, and the setup of this Python process."""

import bdb
import ctypes
import gc
import getpass
import inspect
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from subprocess import Popen
from typing import Any, Literal

job_objects: "weakref.WeakKeyDictionary[BaseProcess | Popen[bytes], Any]" = weakref.WeakKeyDictionary()

OsName = Literal["linux", "windows", "macos"]

# Before 2.16, torch's Windows builds lack the library that its stores use by default.
ALWAYS_HAS_LIBUV = sys.platform != "win32"
# Windows has no NCCL, and its gloo crashes when it reduces a CUDA tensor (pytorch/pytorch#186535).
REDUCES_ON_GPU = sys.platform != "win32"

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc raises the second to by itself. Larger blocks still go back at once.
LARGEST_BLOCK_KEPT = 32 << 20
MOST_KEPT = 512 << 20

HASH_SEED_VARIABLE, HASH_SEED = "PYTHONHASHSEED", "0"


def tie_to_parent(child: "BaseProcess | Popen[bytes]", *, with_descendants: bool) -> None:
    """What die_with_parent does on Linux, the parent has to do on Windows."""
    if sys.platform == "win32" and child.pid:
        from framework.host.windows import JobObject

        job_objects[child] = JobObject(child.pid, with_descendants)


def os_name() -> OsName:
    names: dict[str, OsName] = {"win32": "windows", "darwin": "macos"}
    return names.get(sys.platform, "linux")


def in_container() -> bool:
    """Whether this is the project's own image, where the cures are Compose commands."""
    return "CROSSTRAIN_CONTAINER" in os.environ


def ensure_user_name() -> None:
    """torch names its cache after the user, and fails for an id with no account (`--user 54321`)."""
    try:
        getpass.getuser()
    except (KeyError, OSError, ImportError):
        os.environ["USER"] = "user"
        if sys.platform != "win32":
            os.environ["USER"] += str(os.getuid())


def has_compiler() -> bool:
    """Whether the C++ compiler that `torch.compile` calls is there."""
    usual = {"linux": "g++", "windows": "cl", "macos": "clang++"}[os_name()]
    return shutil.which(os.environ.get("CXX", usual)) is not None


def loopback() -> str:
    """torch first tries an IPv4 address in its IPv6 form, which fails on Windows, with a warning."""
    if sys.platform == "win32":
        with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
            return "::1"
    return "127.0.0.1"


def debugger_attached() -> bool:
    # Having been imported proves nothing: Jupyter always imports debugpy, and pytest imports pdb.
    if connected := getattr(sys.modules.get("debugpy"), "is_client_connected", None):
        if connected():
            return True
    elif (current := getattr(sys.modules.get("pydevd"), "get_global_debugger", None)) and current():
        return True
    return _under_pdb()


def _under_pdb() -> bool:
    # Not just any trace function: coverage tools and profilers set one too.
    if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
        return True
    # From Python 3.14, pdb can work without one.
    if (monitoring := getattr(sys, "monitoring", None)) and monitoring.get_tool(0) == "bdbtracer":
        return True
    # After `continue` with no breakpoint, pdb stops tracing, but still runs the script.
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(bdb):
        frame = frame.f_back
    return frame is not None


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What exists by the end of this is never collected, so run none of the user's code before."""

    keep_freed_memory()
    gc.disable()
    try:
        yield
    finally:
        # Otherwise the collector walks all of torch's objects again and again, and once more at exit.
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """It saves a page fault for every 4 KB of activations. It can't be undone: for our own processes only."""
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return
    chosen = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys()
    if chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Either call ends glibc's own tuning of both, so the second alone would do harm.
    if mallopt(_M_MMAP_THRESHOLD, LARGEST_BLOCK_KEPT):
        mallopt(_M_TRIM_THRESHOLD, MOST_KEPT)


def return_freed_memory() -> None:
    """For a forked process, which would otherwise fill its parent's freed pages, and seem not to grow."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def is_hash_seed_random() -> bool:
    return bool(sys.flags.hash_randomization) and not os.environ.get(HASH_SEED_VARIABLE, "").isdecimal()


@contextmanager
def hash_seed_for_children() -> Iterator[None]:
    """For the processes that the block starts. The user's own seed stays."""
    before = os.environ.get(HASH_SEED_VARIABLE)
    os.environ[HASH_SEED_VARIABLE] = before if before and before.isdecimal() else HASH_SEED
    try:
        yield
    finally:
        del os.environ[HASH_SEED_VARIABLE]
        os.environ.update({} if before is None else {HASH_SEED_VARIABLE: before})


def restart_with_hash_seed() -> None:
    """Python takes the seed only as it starts. This is for our own entry points, before they do anything."""
    if not is_hash_seed_random() or sys.flags.ignore_environment or debugger_attached():
        return
    # Under runpy, or a notebook's %run, the command line is that of another program.
    if sum(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(sys._getframe())) > 1:
        return
    os.environ[HASH_SEED_VARIABLE] = HASH_SEED
    command = [sys.executable, *sys.orig_argv[1:]]
    if sys.platform != "win32":
        os.execv(sys.executable, command)
    else:
        # Windows has no exec. The child gets the console's keys too, and ends with this process.

        for key in signal.SIGINT, signal.SIGBREAK:
            signal.signal(key, lambda *_: None)
        child = subprocess.Popen(command)
        tie_to_parent(child, with_descendants=False)
        os._exit(child.wait())
