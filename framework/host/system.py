"""Which system this is, and the setup of this Python process: its allocator and its hash seed.

Every start imports this module, twice if it restarts, so the slower imports are inside the functions.
"""

import atexit
import bdb
import gc
import getpass
import os
import platform
import shutil
import signal
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess
    from subprocess import Popen

# Before 2.16, torch's Windows builds lack libuv, which TCPStore uses by default.
ALWAYS_HAS_LIBUV = sys.platform != "win32"
# Windows has no NCCL, and its gloo crashes when it reduces a CUDA tensor (pytorch/pytorch#186535).
REDUCES_ON_GPU = sys.platform != "win32"

# mallopt's parameters, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The highest mmap threshold that glibc picks by itself. Larger blocks still go back to the system at once.
MALLOC_MMAP_THRESHOLD = 32 << 20
# The trim threshold: how many freed bytes malloc keeps.
MALLOC_TRIM_THRESHOLD = 512 << 20

_HASH_SEED_VARIABLE, _HASH_SEED = "PYTHONHASHSEED", "0"

# On Windows, the job object of each child. Closing it kills the child.
job_objects: "weakref.WeakKeyDictionary[BaseProcess | Popen[bytes], Any]" = weakref.WeakKeyDictionary()


def os_name() -> Literal["linux", "windows", "macos"]:
    names: dict[str, Literal["windows", "macos"]] = {"win32": "windows", "darwin": "macos"}
    return names.get(sys.platform, "linux")


def in_container() -> bool:
    """Whether this runs in the project's Docker image, where hints should be Compose commands."""
    return "CROSSTRAIN_CONTAINER" in os.environ


def has_compiler() -> bool:
    """Whether the C++ compiler that `torch.compile` calls is installed."""
    usual = {"linux": "g++", "windows": "cl", "macos": "clang++"}[os_name()]
    return shutil.which(os.environ.get("CXX", usual)) is not None


def loopback() -> str:
    """The loopback address for ranks on this machine to meet at."""
    # torch first tries an IPv4 address in its IPv6 form, which fails on Windows, with a warning.
    if sys.platform == "win32":
        import socket

        with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
            return "::1"
    return "127.0.0.1"


def ensure_user_name() -> None:
    """Set USER for an id with no account (`--user 54321`): torch needs a name for its cache."""
    try:
        getpass.getuser()
    except (KeyError, OSError, ImportError):
        os.environ["USER"] = "user"
        if sys.platform != "win32":
            os.environ["USER"] += str(os.getuid())


def tie_to_parent(child: "BaseProcess | Popen[bytes]", *, with_descendants: bool) -> None:
    """On Windows, have `child` killed when this process ends. Linux has `die_with_parent`."""
    if sys.platform == "win32" and child.pid:
        from framework.host.windows import JobObject

        job_objects[child] = JobObject(child.pid, with_descendants)


def debugger_attached() -> bool:
    """Whether debugpy, PyCharm's debugger or pdb is attached to this process."""
    # An imported module proves nothing: Jupyter always imports debugpy, and pytest imports pdb.
    debugpy, pydevd = sys.modules.get("debugpy"), sys.modules.get("pydevd")
    is_attached = getattr(debugpy, "is_client_connected", getattr(pydevd, "get_global_debugger", None))
    return bool(is_attached and is_attached()) or _under_pdb()


def _under_pdb() -> bool:
    # Not just any trace function: coverage tools and profilers set one too.
    if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
        return True
    # From Python 3.14, pdb can work without one.
    if (monitoring := getattr(sys, "monitoring", None)) and monitoring.get_tool(0) == "bdbtracer":
        return True
    # After `continue` with no breakpoint, pdb stops tracing, but still runs the script.
    return any(frame.f_globals is vars(bdb) for frame, _ in traceback.walk_stack(sys._getframe()))


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Speed up the block's imports by pausing the garbage collector, and keep freed memory.

    Whatever exists at the end is never collected, so use this before any of the user's code runs.
    """
    keep_freed_memory()
    gc.disable()
    try:
        yield
    finally:
        # Otherwise the collector walks all of torch's objects again and again, and once more at exit.
        freeze_objects()
        gc.enable()


def freeze_objects() -> None:
    """Hide every object that exists now from the garbage collector."""
    gc.freeze()
    atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    # Its bindings print a page of "nanobind: leaked" lines if their objects outlive the interpreter.
    if "triton" in sys.modules:
        gc.unfreeze()


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse, which saves a page fault for every 4 KB of activations.

    It can't be undone, so call it only in our own processes.
    """
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return
    user_tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys()
    if user_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    import ctypes

    mallopt = ctypes.CDLL(None).mallopt
    # Setting either threshold stops glibc from tuning both, so setting only the second would do harm.
    if mallopt(_M_MMAP_THRESHOLD, MALLOC_MMAP_THRESHOLD):
        mallopt(_M_TRIM_THRESHOLD, MALLOC_TRIM_THRESHOLD)


def return_freed_memory() -> None:
    """Release freed memory. A forked worker would otherwise reuse its parent's, which hides its growth."""
    import ctypes

    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def restart_with_hash_seed() -> None:
    """Restart this program with a fixed hash seed, which Python reads only at start-up. Call it first."""
    if not is_hash_seed_random() or sys.flags.ignore_environment or debugger_attached():
        return
    # Under runpy, or a notebook's %run, the command line is that of another program.
    if sum(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(sys._getframe())) > 1:
        return
    os.environ[_HASH_SEED_VARIABLE] = _HASH_SEED
    command = [sys.executable, *sys.orig_argv[1:]]
    if sys.platform != "win32":
        os.execv(sys.executable, command)
    else:
        import subprocess

        # Windows has no exec. The child gets Ctrl+C from the console itself, and dies with this process.
        for key in signal.SIGINT, signal.SIGBREAK:
            signal.signal(key, lambda *_: None)
        child = subprocess.Popen(command)
        tie_to_parent(child, with_descendants=False)
        os._exit(child.wait())


def is_hash_seed_random() -> bool:
    """Whether the order of a set of strings differs from one process to the next."""
    return bool(sys.flags.hash_randomization) and not os.environ.get(_HASH_SEED_VARIABLE, "").isdecimal()


@contextmanager
def hash_seed_for_children() -> Iterator[None]:
    """Fix the hash seed of the processes that the block starts, unless the user has set one."""
    before = os.environ.get(_HASH_SEED_VARIABLE)
    os.environ[_HASH_SEED_VARIABLE] = before if before and before.isdecimal() else _HASH_SEED
    try:
        yield
    finally:
        del os.environ[_HASH_SEED_VARIABLE]
        os.environ.update({} if before is None else {_HASH_SEED_VARIABLE: before})
