"""CPUs, memory and mounts: what this process may use, and what it does use."""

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

# The limit, the use, and the prefix of the page cache's entries in memory.stat: v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    # Past this one, the kernel throttles the group until it has next to stopped.
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)

# A folder of the host, as Docker Desktop, WSL or a virtual machine shows it.
_SHARES = {"9p", "drvfs", "virtiofs", "grpcfuse", "osxfs", "fakeowner", "vboxsf", "vmhgfs-fuse", "prl_fs"}
_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "davfs", "ceph", "glusterfs", "lustre"}
_COPY = "Copy the data to a local disk."

_ENTRY = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (\S{4}) (\S+) \S+ \d+ +(/.*)$", re.MULTILINE)

# A split takes tens of microseconds, so few spans get one. More do after a jump, whose cause only they show.
SECONDS_BETWEEN_SPLITS, SECONDS_BETWEEN_KEEN_SPLITS, KEEN_SPANS = 0.2, 0.025, 100
# The wait before the next close look, if the jumps were only the scheduler's.
CALM_SPANS = 1000
# A jump is a change from one span to the next by this factor, and by this many seconds.
JUMP_FACTOR, LEAST_JUMP = 2.5, 0.005
_GOLDEN_RATIO = 0.6180339887


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """The folders (v1 or v2) of this process's group and of those above it."""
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


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cpus_per_rank() -> int:
    """This process's share of the cores, among the ranks on this machine."""
    return max(1, usable_cpus() // local_ranks())


def kernel_id() -> str | None:
    """The same for all containers on one host. Only Linux tells."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return None


def physical_cores() -> int:
    """A second thread on a core slows torch's kernels."""
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def usable_cpus() -> int:
    limits: list[float] = [physical_cores()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    # Windows shows only one group of 64, though a process may use all groups.
    elif sys.platform == "win32" and (os.cpu_count() or 0) <= 64:
        limits.append(len(psutil.Process().cpu_affinity()))
    if (quota := cpu_quota()) is not None:
        limits.append(quota)
    # Rounded down: one throttled thread stalls all the others.
    return max(1, int(min(limits)))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest cgroup quota (v1 or v2) on this process or a group above it, in CPUs."""
    quotas = [quota for folder in cgroup_folders("cpu", root) if (quota := _read_quota(folder)) is not None]
    return min(quotas, default=None)


def _read_quota(folder: Path) -> float | None:
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        try:
            quota, period = (int(word) for name in names for word in (folder / name).read_bytes().split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        if quota > 0:
            return quota / period
    return None


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this rank may still use."""
    rooms = [room for folder in cgroup_folders("memory", root) for room in _rooms_in(folder)]
    if sys.platform == "win32":
        from framework.host.windows import commit_left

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


def format_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


_NETWORK |= {"sshfs", "s3fs", "gcsfuse", "rclone", "blobfuse2", "mountpoint-s3"}


def slow_mount(path: Path) -> str | None:
    """Names the slow mount that holds `path`, and the cure. None for a local disk."""
    try:
        real = path.resolve()
        if os_name() == "windows":
            # A mapped drive resolves to its share.
            is_share = real.drive.startswith("\\\\") and not real.drive.endswith(":")
            return f"{path} is on the network share {real.drive}. {_COPY}" if is_share else None
        holders = [one for one in psutil.disk_partitions(all=True) if real.is_relative_to(one.mountpoint)]
    except (OSError, RuntimeError):
        return None
    # The deepest; of those on one folder, the last hides the others.
    mount = max(reversed(holders), key=lambda one: len(one.mountpoint), default=None)
    if mount is None:
        return None
    kind = mount.fstype.removeprefix("fuse.")
    if kind in _NETWORK:
        return f"{path} is on a network file system ({kind}, mounted at {mount.mountpoint}). {_COPY}"
    if kind not in _SHARES:
        return None
    if "drvfs" in (kind, mount.device) or "aname=drvfs" in mount.opts:
        origin, place = "a Windows drive", "into WSL's own file system (under ~), or into a Docker volume"
    else:
        origin, place = "a folder of the host", "into a Docker volume, or onto this system's own disk"
    where = f"{path} is on a slow mount: {origin}, shared through {kind} at {mount.mountpoint}"
    return f"{where}. Move the data {place}."


class MappedFile(NamedTuple):
    path: str
    offset: int
    size: int
    access: int

    def open(self) -> memoryview:
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with Path(self.path).open("r+b" if self.access == mmap.ACCESS_WRITE else "rb") as file:
            mapped = mmap.mmap(
                file.fileno(), self.size + skipped, access=self.access, offset=self.offset - skipped
            )
        return memoryview(mapped)[skipped:]


class Mappings:
    """What this process has mapped now. Only Linux tells; elsewhere `known` is false."""

    @cached_property
    def known(self) -> bool:
        # Under Wine, that path leads to the map of another process.
        return os_name() == "linux" and Path("/proc/self/maps").exists()

    def file_behind(self, address: int, size: int) -> MappedFile | None:
        for start, end, (label, _, rights, offset, name) in self._entries:
            if not start <= address <= end - size:
                continue
            path = os.fsdecode(name)
            private = rights == b"rw-p"
            if not Path(path).is_file() or (private and self._was_written(label)):
                return None
            access = (
                mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE if b"w" in rights else mmap.ACCESS_READ
            )
            return MappedFile(path, int(offset, 16) + address - start, size, access)
        return None

    @cached_property
    def _entries(self) -> list[tuple[int, int, tuple[bytes, ...]]]:
        found = _ENTRY.findall(Path("/proc/self/maps").read_bytes()) if self.known else []
        return [(int(entry[0], 16), int(entry[1], 16), entry) for entry in found]

    def _was_written(self, label: bytes) -> bool:
        own = re.search(rb"^%s-.*?^Anonymous: +(\d+)" % label, self._details, re.MULTILINE | re.DOTALL)
        return own is None or int(own[1]) > 0

    @cached_property
    def _details(self) -> bytes:
        return Path("/proc/self/smaps").read_bytes()


class ThreadTime(NamedTuple):
    seconds: float
    cpu: float
    # Ready to run, while others had the cores.
    queued: float


def read_proc(path: str) -> bytes:
    """Empty where there is no such file. Not kept open: a forked child would read its parent's figures."""
    if sys.platform != "linux":
        return b""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 4096)
        finally:
            os.close(file)
    except OSError:
        return b""


def _queued() -> float:
    figures = read_proc("/proc/thread-self/schedstat").split()
    return int(figures[1]) / 1e9 if figures else 0.0


def knows_queueing() -> bool:
    """Where the system does not tell, waiting for a core looks like being blocked."""
    return bool(read_proc("/proc/thread-self/schedstat"))


def is_jump(low: float, high: float, least: float = LEAST_JUMP) -> bool:
    return high > JUMP_FACTOR * low and high - low > least


class Stopwatch:
    """Times a row of spans, and splits a fair sample of them. Never the first, which pays for imports."""

    def __init__(self) -> None:
        self.started = self._made_at = perf_counter()
        # Of the latest span.
        self.seconds = 0.0
        self._spans, self._next_split, self._keen_until = 0, 2, -CALM_SPANS
        self._queued = self._queued_at_first = _queued()
        self._latest_work: float | None = None

    def start(self) -> None:
        self._spans += 1
        if self._spans >= self._next_split:
            self._queued, self._cpu = _queued(), thread_time()
        self.started = perf_counter()

    def stop(self) -> ThreadTime | None:
        before, self.seconds = self.seconds, perf_counter() - self.started
        cost = self._split() if self._spans >= self._next_split else None
        may_look_closer = self.seconds > LEAST_JUMP and self._spans > max(1, self._keen_until + CALM_SPANS)
        if may_look_closer and is_jump(before, self.seconds):
            self._keen_until, self._next_split = self._spans + KEEN_SPANS, self._spans + 1
        return cost

    def _split(self) -> ThreadTime:
        cpu = thread_time() - self._cpu
        idle = self.seconds - cpu
        queued = min(_queued() - self._queued, idle) if idle > 1e-4 else 0.0
        before, self._latest_work = self._latest_work, self.seconds - queued
        if before is not None and is_jump(before, self._latest_work):
            self._keen_until = self._spans + KEEN_SPANS
        pause = SECONDS_BETWEEN_KEEN_SPLITS if self._spans < self._keen_until else SECONDS_BETWEEN_SPLITS
        age = self.started + self.seconds - self._made_at - (self._queued + queued - self._queued_at_first)
        stride = pause * self._spans / max(age, 1e-3)
        # Uneven gaps: even ones could fall in step with a pattern in the data.
        self._next_split = self._spans + 1 + int(2 * stride * (self._spans * _GOLDEN_RATIO % 1))
        return ThreadTime(self.seconds, cpu, queued)


def descendants() -> list[int]:
    """Slow: it looks at every process on the machine."""
    return [child.pid for child in psutil.Process().children(recursive=True)]


def cpu_seconds(pid: int) -> float | None:
    """None once it has ended."""
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return None
    return float(times.user + times.system)


def machine_seconds() -> tuple[float, float]:
    """How long all the cores together have been idle, and how long they have been up."""
    times = psutil.cpu_times()
    return times.idle + getattr(times, "iowait", 0.0), sum(times)


def own_memory(pid: int) -> int:
    """`private_memory`, at a fifth of its cost on Linux."""
    pages = read_proc(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else private_memory(pid)


def memory_with(children: Collection[int]) -> tuple[int, int | None]:
    """The bytes of this process and those, without mapped files; and of that, on Linux, the shared memory."""
    # Pss counts once what several processes hold, but walks every page.
    file, prefix = ("smaps_rollup", b"Pss_") if children else ("status", b"Rss")
    total, shared = 0, None
    for pid in os.getpid(), *children:
        found = dict(re.findall(prefix + rb"(Anon|Shmem):\s+(\d+) kB", read_proc(f"/proc/{pid}/{file}")))
        if found:
            total += 1024 * sum(map(int, found.values()))
            shared = (shared or 0) + 1024 * int(found[b"Shmem"])
        else:
            total += private_memory(pid)
    return total, shared


class GpuUse:
    """A card is found by its UUID: NVML's numbers ignore CUDA_VISIBLE_DEVICES, and follow another order."""

    def __init__(self, uuid: str) -> None:
        import pynvml  # type: ignore[import-untyped]

        self._nvml = pynvml
        pynvml.nvmlInit()
        try:
            self._card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}")
        except Exception:
            self.close()
            raise

    def share(self) -> float:
        """Of the latest moments, that in which the card ran any program's kernel."""
        return float(self._nvml.nvmlDeviceGetUtilizationRates(self._card).gpu) / 100

    def close(self) -> None:
        with suppress(Exception):
            self._nvml.nvmlShutdown()


SpanRecorder = Callable[[str, str], AbstractContextManager[None]]
_NO_SPAN = nullcontext()
_span_recorder: SpanRecorder | None = None


def span(kind: str, name: str = "") -> AbstractContextManager[None]:
    """Name a stage of a step for `crosstrain profile`. It does nothing in an ordinary run.

    `kind` is "reading", "transform", "collation" or "step".
    """
    return _span_recorder(kind, name or kind) if _span_recorder else _NO_SPAN


def is_profiling() -> bool:
    return _span_recorder is not None


@contextmanager
def record_spans(recorder: SpanRecorder) -> Iterator[None]:
    global _span_recorder
    _span_recorder = recorder
    try:
        yield
    finally:
        _span_recorder = None
