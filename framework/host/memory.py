"""How much memory is left, and how much a process holds. In a container, psutil counts the host's."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from framework.host.cgroups import cgroup_folders
from framework.host.cpus import local_ranks

# The limit, the use, and the prefix of the page cache's entries in memory.stat: v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    # Past this one, the kernel throttles the group until it has next to stopped.
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this rank may still use."""
    rooms = [room for folder in cgroup_folders("memory", root) for room in _rooms_in(folder)]
    if sys.platform == "win32":
        from framework.host.windows_api import commit_left

        rooms += [room] if (room := commit_left()) is not None else []
    return max(0, min([int(psutil.virtual_memory().available), *rooms])) // local_ranks()


def _rooms_in(folder: Path) -> Iterator[int]:
    for limit, usage, prefix in _CGROUP_FILES:
        try:
            room = int((folder / limit).read_bytes()) - int((folder / usage).read_bytes())
            counts = dict(line.split() for line in (folder / "memory.stat").read_text("ascii").splitlines())
        except (OSError, ValueError):  # absent, or "max"
            continue
        # The page cache counts as used, but gives way.
        yield room + sum(int(counts.get(f"{prefix}{name}", 0)) for name in ("active_file", "inactive_file"))


def private_memory(pid: int) -> int:
    """Without mapped files and shared memory, where the system tells them apart. 0 once it has ended."""
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    # On Windows, psutil's vms is the memory that is committed to this process alone.
    return int(info.vms if sys.platform == "win32" else info.rss - getattr(info, "shared", 0))


def in_units(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
