"""Keeps the memory that one step frees for the next, which glibc would hand back to the kernel."""

import ctypes
import os
import platform
import sys

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc raises the second to by itself. Larger blocks still go back at once.
LARGEST_BLOCK_KEPT = 32 << 20
MOST_KEPT = 512 << 20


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
