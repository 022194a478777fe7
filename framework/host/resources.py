"""CPUs, memory and disks: what this process may use, and measuring what it does use."""

import mmap
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from time import perf_counter, thread_time
from typing import NamedTuple

import psutil

from framework.host.system import os_name

# The files of the limit and the usage, and the prefix of the page cache's entries in memory.stat.
_CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    # Above this limit, the kernel throttles the group almost to a halt.
    ("memory.high", "memory.current", ""),
    # cgroup v1
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# A line of /proc/self/maps: start, end, permissions, offset and file.
_MAPS_ENTRY = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (\S{4}) (\S+) \S+ \d+ +(/.*)$", re.MULTILINE)

# Slow file systems. The first are those through which Docker Desktop, WSL or a VM shows a host's folder.
_SHARES = {"9p", "drvfs", "virtiofs", "grpcfuse", "osxfs", "fakeowner", "vboxsf", "vmhgfs-fuse", "prl_fs"}
_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "davfs", "ceph", "glusterfs", "lustre"}
_NETWORK |= {"sshfs", "s3fs", "gcsfuse", "rclone", "blobfuse2", "mountpoint-s3"}
_COPY_HINT = "Copy the data to a local disk."

# A jump is a rise in duration from one interval to the next, by this factor and by this many seconds.
_JUMP_FACTOR, MIN_JUMP_SECONDS = 2.5, 0.005
# Splitting an interval into CPU time and waiting takes tens of microseconds, so Stopwatch only samples.
SECONDS_BETWEEN_SPLITS = 0.2
# After a jump it samples a burst of intervals more densely, since only a split shows the cause.
_BURST_SECONDS_BETWEEN_SPLITS, _BURST_LENGTH = 0.025, 100
# The intervals to wait before another burst, if the jumps were only due to the scheduler.
_BURST_COOLDOWN = 1000
_GOLDEN_RATIO = 0.6180339887

_SpanRecorder = Callable[[str, str], AbstractContextManager[None]]
_span_recorder: _SpanRecorder | None = None
_NO_SPAN = nullcontext()
# The CPUs that this process may use, while `openmp.py` keeps it on one of them.
cpus_before_pinning: set[int] = set()


# --- CPUs ---
def usable_cpus() -> int:
    """The cores that this process may use, given its affinity and any cgroup quota."""
    limits: list[float] = [physical_cores()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(cpus_before_pinning or os.sched_getaffinity(0)))
    # Windows reports the affinity of only one group of 64 CPUs, though a process may use all groups.
    elif sys.platform == "win32" and (os.cpu_count() or 0) <= 64:
        limits.append(len(psutil.Process().cpu_affinity()))
    if (quota := cpu_quota()) is not None:
        limits.append(quota)
    # Rounded down: one throttled thread stalls all the others.
    return max(1, int(min(limits)))


def cpus_per_rank() -> int:
    """This process's share of the cores, among the ranks on this machine."""
    return max(1, usable_cpus() // local_ranks())


def local_ranks() -> int:
    """The number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def physical_cores() -> int:
    """The number of cores without hyper-threading: a second thread on a core slows torch's kernels."""
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest cgroup quota (v1 or v2) on this process or a group above it, in CPUs."""
    quotas = []
    for folder in _cgroup_folders("cpu", root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_bytes().split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """The folders (v1 or v2) of this process's cgroup and of those above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container may be told the host's path for its group, yet see that group at the mount's top.
        inner = PurePosixPath(group.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            yield from (root / "sys/fs/cgroup" / mount / level for level in (inner, *inner.parents))


def kernel_id() -> str | None:
    """An id that all containers on one host share. None except on Linux."""
    return _read_proc("/proc/sys/kernel/random/boot_id").decode() or None


# --- Memory ---
def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this rank may still use: its share of what the system and any cgroup have left."""
    limits = [free for folder in _cgroup_folders("memory", root) for free in _cgroup_free_bytes(folder)]
    if sys.platform == "win32":
        from framework.host.windows import commit_left

        limits += [free] if (free := commit_left()) is not None else []
    return max(0, min([int(psutil.virtual_memory().available), *limits])) // local_ranks()


def _cgroup_free_bytes(folder: Path) -> Iterator[int]:
    for limit, usage, prefix in _CGROUP_MEMORY_FILES:
        try:
            free = int((folder / limit).read_bytes()) - int((folder / usage).read_bytes())
            counts = dict(line.split() for line in (folder / "memory.stat").read_text("ascii").splitlines())
        except (OSError, ValueError):  # absent, or "max"
            continue
        # The page cache counts as used, but the kernel frees it on demand.
        yield free + sum(int(counts.get(f"{prefix}{name}", 0)) for name in ("active_file", "inactive_file"))


def private_memory(pid: int) -> int:
    """A process's bytes without mapped files and shared memory, where those are known. 0 if it has ended."""
    # On Linux this gives what psutil would, in a fifth of the time.
    if pages := _read_proc(f"/proc/{pid}/statm").split():
        return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    # On Windows, psutil's vms is the memory that is committed to this process alone.
    return int(info.vms if sys.platform == "win32" else info.rss - getattr(info, "shared", 0))


def memory_with(children: Collection[int]) -> tuple[int, int | None]:
    """The bytes of this process and `children`, without mapped files; and on Linux, the shared part."""
    # Pss counts once what several processes hold, but walks every page.
    file, prefix = ("smaps_rollup", b"Pss_") if children else ("status", b"Rss")
    total, shared = 0, None
    for pid in os.getpid(), *children:
        found = dict(re.findall(prefix + rb"(Anon|Shmem):\s+(\d+) kB", _read_proc(f"/proc/{pid}/{file}")))
        if found:
            total += 1024 * sum(map(int, found.values()))
            shared = (shared or 0) + 1024 * int(found[b"Shmem"])
        else:
            total += private_memory(pid)
    return total, shared


def descendants() -> list[int]:
    """The ids of all processes below this one. Slow: it looks at every process on the machine."""
    return [child.pid for child in psutil.Process().children(recursive=True)]


def format_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _read_proc(path: str) -> bytes:
    """Read a small file under /proc. Empty if there is no such file."""
    if sys.platform != "linux":
        return b""
    try:
        # Opened each time: through an inherited descriptor, a forked child would read its parent's figures.
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 4096)
        finally:
            os.close(file)
    except OSError:
        return b""


# --- Mounts and memory-mapped files ---
def slow_mount(path: Path) -> str | None:
    """A warning with a hint if `path` is on a slow mount, or None for a local disk."""
    try:
        real = path.resolve()
        if os_name() == "windows":
            # A mapped drive resolves to its share.
            is_share = real.drive.startswith("\\\\") and not real.drive.endswith(":")
            return f"{path} is on the network share {real.drive}. {_COPY_HINT}" if is_share else None
        mounts = [one for one in psutil.disk_partitions(all=True) if real.is_relative_to(one.mountpoint)]
    except (OSError, RuntimeError):
        return None
    # The deepest mount. Of several on one folder, the last hides the others.
    mount = max(reversed(mounts), key=lambda one: len(one.mountpoint), default=None)
    if mount is None:
        return None
    kind = mount.fstype.removeprefix("fuse.")
    if kind in _NETWORK:
        return f"{path} is on a network file system ({kind}, mounted at {mount.mountpoint}). {_COPY_HINT}"
    if kind not in _SHARES:
        return None
    if "drvfs" in (kind, mount.device) or "aname=drvfs" in mount.opts:
        origin, place = "a Windows drive", "into WSL's own file system (under ~), or into a Docker volume"
    else:
        origin, place = "a folder of the host", "into a Docker volume, or onto this system's own disk"
    where = f"{path} is on a slow mount: {origin}, shared through {kind} at {mount.mountpoint}"
    return f"{where}. Move the data {place}."


class MappedFile(NamedTuple):
    """A range of a memory-mapped file, which another process can map again with `open`."""

    path: str
    offset: int
    size: int
    access: int

    def open(self) -> memoryview:
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        start, size = self.offset - skipped, self.size + skipped
        with Path(self.path).open("r+b" if self.access == mmap.ACCESS_WRITE else "rb") as file:
            mapped = mmap.mmap(file.fileno(), size, access=self.access, offset=start)
        return memoryview(mapped)[skipped:]


class Mappings:
    """The files that this process has memory-mapped. Except on Linux, `known` is false."""

    @cached_property
    def known(self) -> bool:
        # Under Wine, that path leads to the map of another process.
        return os_name() == "linux" and Path("/proc/self/maps").exists()

    def file_behind(self, address: int, size: int) -> MappedFile | None:
        """The file that backs this memory, unless a copy-on-write page of the mapping has changed."""
        for start, end, (label, _, permissions, offset, name) in self._entries:
            if not start <= address <= end - size:
                continue
            path = os.fsdecode(name)
            private = permissions == b"rw-p"
            if not Path(path).is_file() or (private and self._was_written(label)):
                return None
            shared_access = mmap.ACCESS_WRITE if b"w" in permissions else mmap.ACCESS_READ
            access = mmap.ACCESS_COPY if private else shared_access
            return MappedFile(path, int(offset, 16) + address - start, size, access)
        return None

    @cached_property
    def _entries(self) -> list[tuple[int, int, tuple[bytes, ...]]]:
        found = _MAPS_ENTRY.findall(Path("/proc/self/maps").read_bytes()) if self.known else []
        return [(int(entry[0], 16), int(entry[1], 16), entry) for entry in found]

    def _was_written(self, label: bytes) -> bool:
        own = re.search(rb"^%s-.*?^Anonymous: +(\d+)" % label, self._details, re.MULTILINE | re.DOTALL)
        return own is None or int(own[1]) > 0

    @cached_property
    def _details(self) -> bytes:
        return Path("/proc/self/smaps").read_bytes()


# --- Time and utilization ---
class ThreadTime(NamedTuple):
    """An interval's wall-clock seconds, and how many of them the thread spent running or queued."""

    seconds: float
    cpu: float
    # Spent ready to run, but waiting for a free core.
    queued: float


class Stopwatch:
    """Times a series of intervals, and splits a fair sample of them into running, queued and blocked time.

    The first is never sampled, since it includes imports.
    """

    def __init__(self) -> None:
        self.started = self._made_at = perf_counter()
        # The length of the latest interval.
        self.seconds = 0.0
        self._count, self._next_split, self._burst_end = 0, 2, -_BURST_COOLDOWN
        self._queued = self._queued_at_first = _queued_seconds()
        self._latest_work: float | None = None

    def start(self) -> None:
        self._count += 1
        if self._count >= self._next_split:
            self._queued, self._cpu = _queued_seconds(), thread_time()
        self.started = perf_counter()

    def stop(self) -> ThreadTime | None:
        """End the interval and set `seconds`. Return its split, if it is one of the sample."""
        before, self.seconds = self.seconds, perf_counter() - self.started
        cost = self._split() if self._count >= self._next_split else None
        has_jumped = self.seconds > MIN_JUMP_SECONDS and is_jump(before, self.seconds)
        if has_jumped and self._count > max(1, self._burst_end + _BURST_COOLDOWN):
            self._burst_end, self._next_split = self._count + _BURST_LENGTH, self._count + 1
        return cost

    def _split(self) -> ThreadTime:
        cpu = thread_time() - self._cpu
        idle = self.seconds - cpu
        queued = min(_queued_seconds() - self._queued, idle) if idle > 1e-4 else 0.0
        before, self._latest_work = self._latest_work, self.seconds - queued
        if before is not None and is_jump(before, self._latest_work):
            self._burst_end = self._count + _BURST_LENGTH
        pause = _BURST_SECONDS_BETWEEN_SPLITS if self._count < self._burst_end else SECONDS_BETWEEN_SPLITS
        age = self.started + self.seconds - self._made_at - (self._queued + queued - self._queued_at_first)
        stride = pause * self._count / max(age, 1e-3)
        # Sample at uneven gaps: even ones could coincide with a pattern in the data.
        self._next_split = self._count + 1 + int(2 * stride * (self._count * _GOLDEN_RATIO % 1))
        return ThreadTime(self.seconds, cpu, queued)


def is_jump(low: float, high: float, least: float = MIN_JUMP_SECONDS) -> bool:
    return high > _JUMP_FACTOR * low and high - low > least


def knows_queueing() -> bool:
    """Whether the system reports time spent waiting for a core. If not, that looks like being blocked."""
    return bool(_read_proc("/proc/thread-self/schedstat"))


def _queued_seconds(thread: str = "thread-self") -> float:
    figures = _read_proc(f"/proc/{thread}/schedstat").split()
    return int(figures[1]) / 1e9 if figures else 0.0


def thread_ids(pid: int | str = "self") -> list[int]:
    """The system's ids of a process's threads, native ones too. Empty except on Linux."""
    if sys.platform == "linux":
        with suppress(OSError):
            return [int(one.name) for one in Path(f"/proc/{pid}/task").iterdir()]
    return []


def queued_by_thread() -> dict[int, float]:
    """The seconds that each thread of this process has waited for a core."""
    return {one: _queued_seconds(f"self/task/{one}") for one in thread_ids()}


def queued_since(before: dict[int, float]) -> dict[int, float]:
    """Those waits since `before` was read, without the threads that have ended."""
    return {one: max(0.0, seconds - before.get(one, 0.0)) for one, seconds in queued_by_thread().items()}


def cpu_seconds(pid: int) -> float | None:
    """A process's CPU time so far, on Linux with that of its ended children. None if it has ended."""
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return None
    return float(times.user + times.system + times.children_user + times.children_system)


def machine_seconds() -> tuple[float, float]:
    """The idle time and the total time since boot, summed over all cores."""
    times = psutil.cpu_times()
    return times.idle + getattr(times, "iowait", 0.0), sum(times)


class GpuUse:
    """Reads a GPU's utilization through NVML."""

    def __init__(self, uuid: str) -> None:
        import pynvml  # type: ignore[import-untyped]

        self._nvml = pynvml
        pynvml.nvmlInit()
        try:
            # By UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES and follow another order.
            self._card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}")
        except Exception:
            self.close()
            raise

    def share(self) -> float:
        """The share of the last sampling period in which the GPU ran a kernel, of any program."""
        return float(self._nvml.nvmlDeviceGetUtilizationRates(self._card).gpu) / 100

    def close(self) -> None:
        with suppress(Exception):
            self._nvml.nvmlShutdown()


# --- Spans for the profiler ---
def span(kind: str, name: str = "") -> AbstractContextManager[None]:
    """Name a stage of a step for `crosstrain profile`. It does nothing in an ordinary run.

    `kind` is "reading", "transform", "collation" or "step".
    """
    return _span_recorder(kind, name or kind) if _span_recorder else _NO_SPAN


def is_profiling() -> bool:
    return _span_recorder is not None


@contextmanager
def record_spans(recorder: _SpanRecorder) -> Iterator[None]:
    """Inside the block, have each `span` enter `recorder(kind, name)`."""
    global _span_recorder
    _span_recorder = recorder
    try:
        yield
    finally:
        _span_recorder = None
