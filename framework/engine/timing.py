"""Measures where a rank's time and memory go. `report/bottlenecks.py` interprets the results."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from framework.data.batching import MicroBatch
from framework.engine.callbacks import Run
from framework.engine.distributed import Ranks
from framework.engine.prefetch import BatchPrefetcher, Costs, WaitTimes
from framework.host.resources import (
    GpuUse,
    Stopwatch,
    ThreadTime,
    cpu_seconds,
    descendants,
    local_ranks,
    machine_seconds,
    memory_with,
    private_memory,
    queued_by_thread,
    queued_since,
    usable_cpus,
)
from framework.loader.dataloader import PlatformAgnosticDataLoader, worker_manager_of
from framework.loader.workers import WorkerManager, array_bytes

# The histogram of step times has buckets 1% wide, from a microsecond to a day.
_SHORTEST, _WIDTH, _BUCKETS = 1e-6, 0.01, 2520
_MAX_POINTS, _STRETCHES = 40, 5
_MIN_GROWTH, _MIN_GROWTH_AN_HOUR = 50_000_000, 200_000_000

# After a reading, this many times its cost must pass before the next of its kind.
REST, LONG_REST = 400, 1000
SECONDS_BETWEEN_GPU_READINGS = 0.5
# A survey measures the memory of all our processes page by page, which takes about 10 ms for each.
SECONDS_TO_FIRST_SURVEY, SECONDS_BETWEEN_SURVEYS = 10.0, 5.0

_MAX_PENDING = 2048


class Usage(NamedTuple):
    """A rank's use of the CPUs, the memory and the GPU."""

    cpu_share: float | None = None
    # The share of all the machine's cores that any program used.
    machine_share: float = 0.0
    # The share of them that other programs used, and this process's waits for a core as a share of the time.
    others_share: float = 0.0
    queued_share: float = 0.0
    memory: int | None = None
    shared_memory: int | None = None
    gpu_use: float | None = None
    gpu_readings: int = 0
    gpu_memory: int | None = None
    # Where memory keeps growing, and by how many bytes a step.
    leaks: tuple[tuple[str, float], ...] = ()


class Timings(NamedTuple):
    """All that one rank has measured."""

    rank: int
    # Without the first step, which belongs to the start-up.
    steps: int
    samples: int
    seconds: dict[str, float]
    step_seconds: dict[str, float | None]
    # This rank's own; `seconds` has the slowest rank's for each batch.
    waited: float
    loads: Costs
    step_costs: Costs
    usage: Usage
    workers: int
    lacks_workers: bool


class Timer:
    """Splits a run's time into start-up, waiting for data, compute, evaluation and checkpoints."""

    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        loaders: Mapping[str, PlatformAgnosticDataLoader[MicroBatch]],
        prefetcher: BatchPrefetcher,
    ) -> None:
        self.started = perf_counter()
        self._ranks, self._prefetcher, self._batch_size = ranks, prefetcher, run.config.training.batch_size
        self._managers = {name: worker_manager_of(loader) for name, loader in loaders.items()}
        # A step that waits for other threads, ranks or workers is stretched whenever one of them is held up.
        accumulates = run.config.training.accumulation_steps > 1
        self._steps_alone = ranks.size == 1 and torch.get_num_threads() == 1 and not accumulates
        self._other_seconds = {"evaluation": 0.0, "checkpoints": 0.0}
        self._startup: float | None = None
        self._steps = self._samples = 0
        self._in_steps = self._waited = 0.0
        self._overlap = _GpuOverlap() if ranks.device.type == "cuda" else None
        self._stopwatch, self._spread, self._costs = Stopwatch(), Spread(), Costs()
        self._resources: ResourceMonitor | None = None
        self._resources_due = 0.0
        self._timings: Timings | None = None

    def begin_step(self) -> None:
        if self._overlap:
            self._overlap.begin_step(self._prefetcher.waits.before_steps - self._waited)
        self._stopwatch.start()

    def end_step(self, samples: int) -> None:
        cost = self._stopwatch.stop()
        if self._overlap:
            self._overlap.end_step()
        if self._startup is None:
            self._end_startup()
            return
        seconds, waited = self._stopwatch.seconds, self._prefetcher.waits.before_steps
        self._spread.pending.append(seconds + waited - self._waited)
        self._waited = waited
        self._in_steps += seconds
        self._steps += 1
        self._samples += samples
        if cost and samples == self._batch_size:
            self._record_cost(cost)
        if self._stopwatch.started + seconds >= self._resources_due:
            self._read_resources()

    def prolong_step(self, seconds: float) -> None:
        """Add the wait for the device to the latest step's time."""
        if self._steps:
            self._in_steps += seconds
            self._spread.pending[-1] += seconds
        elif self._startup is not None:
            self._startup += seconds

    def _end_startup(self) -> None:
        self._prefetcher.waits = WaitTimes()
        with suppress(Exception):
            self._resources = ResourceMonitor(list(self._managers.values()), self._ranks.device)
        self._startup = perf_counter() - self.started - sum(self._other_seconds.values())

    def _record_cost(self, cost: ThreadTime) -> None:
        self._costs.add(cost)
        with suppress(Exception):
            size = 0 if self._steps_alone else 1 + array_bytes([one.batch for one in self._prefetcher.kept])
            self._costs.compare(cost, size)

    def _read_resources(self) -> None:
        now = perf_counter()
        if len(self._spread.pending) > _MAX_PENDING:
            latest = self._spread.pending.pop()
            self._spread.fold()
            self._spread.pending.append(latest)
        self._resources_due = now + 1
        # A failed measurement must not end the run.
        with suppress(Exception):
            if self._resources:
                self._resources_due = self._resources.read(now, self._steps)

    @contextmanager
    def measure(self, name: str) -> Iterator[None]:
        """Count the block as "evaluation" or "checkpoints", and not as training."""
        began = perf_counter()
        try:
            yield
        finally:
            self._other_seconds[name] += perf_counter() - began

    def close(self) -> Timings:
        """Return the measurements. Call it before the loaders are closed. It involves no other rank."""
        self._timings = self._timings or self._collect()
        return self._timings

    def _collect(self) -> Timings:
        whole = perf_counter() - self.started - sum(self._other_seconds.values())
        waits = self._prefetcher.waits if self._steps else WaitTimes()
        hidden = self._overlap.seconds if self._overlap else 0.0
        seconds = {
            "startup": whole if self._startup is None else self._startup + waits.for_workers,
            "data_wait": waits.before_steps + waits.in_steps - hidden,
            "compute": max(0.0, self._in_steps - waits.in_steps - waits.for_workers_in_steps) + hidden,
        }
        seconds |= {**self._other_seconds, "other": max(0.0, whole - sum(seconds.values()))}
        usage, manager = Usage(), self._managers["train"]
        with suppress(Exception):
            usage = self._resources.close() if self._resources else usage
        self._costs.count = self._steps
        return Timings(
            rank=self._ranks.rank,
            steps=self._steps,
            samples=self._samples,
            seconds=seconds,
            step_seconds=self._spread.figures(),
            waited=max(0.0, waits.own - hidden),
            loads=waits.loads,
            step_costs=self._costs,
            usage=usage,
            workers=len(manager.pool.workers),
            lacks_workers=manager.has_reduced_workers,
        )


class ResourceMonitor:
    """Samples the CPU, memory and GPU use of this process and its workers, seldom enough to cost little."""

    def __init__(self, managers: Sequence[WorkerManager], device: torch.device) -> None:
        self._managers, self._device = managers, device
        self._growth: dict[str, Growth] = defaultdict(Growth)
        self._workers_sizes: dict[int, int] = {}
        self._workers_growth = self._memory = self._gpu_readings = 0
        self._shared: int | None = None
        self._cost = self._gpu_sum = 0.0
        self._gpu: GpuUse | None = None
        if device.type == "cuda":
            # There may be no NVML, as on a Jetson or under ROCm.
            with suppress(Exception):
                self._gpu = GpuUse(str(torch.cuda.get_device_properties(device).uuid))
        self._cpu_before = {pid: cpu_seconds(pid) or 0.0 for pid in descendants()}
        self._own_cpu_before, self._machine_before = _own_cpu_seconds(), machine_seconds()
        self._started, self._queued_before = time.perf_counter(), queued_by_thread()
        self._gpu_due = self._started + SECONDS_BETWEEN_GPU_READINGS
        self._survey_due = 0.0

    def read(self, now: float, step: int) -> float:
        """Take a reading, and return the time at which the next is due."""
        own = private_memory(os.getpid())
        self._growth["main"].add(now, step, own)
        sizes, added = self._workers_memory()
        self._memory = max(self._memory, own + added)
        if sizes:
            # Each from its own first reading, so that a new worker is no growth.
            self._workers_growth += sum(n - self._workers_sizes.get(pid, n) for pid, n in sizes.items())
            self._workers_sizes = sizes
            self._growth["workers"].add(now, step, self._workers_growth)
        # The lower of two, since the scheduler may have stretched one.
        before, self._cost = self._cost, time.perf_counter() - now
        pause = max(min(self._growth["main"].spacing, 0.5), REST * min(before, self._cost))
        if now >= (self._survey_due or self._started + SECONDS_TO_FIRST_SURVEY * (1 + len(sizes))):
            self._record(*memory_with({*sizes, *descendants()}))
            self._survey_due = _next_due(now, SECONDS_BETWEEN_SURVEYS)
        elif self._device.type == "cuda" and now >= self._gpu_due:
            self._read_gpu(now, step)
            self._gpu_due = _next_due(now, SECONDS_BETWEEN_GPU_READINGS)
        return now + pause

    def _workers(self) -> dict[int, int]:
        """The bytes that each worker inherited by fork, by pid. Not those still importing torch."""
        ready = (one for manager in self._managers for one in manager.pool.workers if one.ready)
        return {one.process.pid or 0: (one.baseline or 0) * one.is_forked for one in ready}

    def _workers_memory(self) -> tuple[dict[int, int], int]:
        """Each worker's memory, and what they add in all. Only a survey sees inherited pages being copied."""
        inherited = self._workers()
        sizes = {pid: size for pid in inherited if (size := private_memory(pid))}
        return sizes, sum(max(0, size - inherited[pid]) for pid, size in sizes.items())

    def _record(self, memory: int, shared: int | None) -> None:
        """Update the peaks."""
        self._memory = max(self._memory, memory)
        self._shared = self._shared if shared is None else max(self._shared or 0, shared)

    def _read_gpu(self, now: float, step: int) -> None:
        self._growth["gpu"].add(now, step, torch.cuda.memory_allocated(self._device))
        # A MIG slice, for one, does not tell.
        with suppress(Exception):
            if self._gpu:
                self._gpu_sum += self._gpu.share()
                self._gpu_readings += 1

    def close(self) -> Usage:
        """Return the totals. Call it while the workers are still there."""
        if self._gpu:
            self._gpu.close()
            self._gpu = None
        seconds, own = time.perf_counter() - self._started, _own_cpu_seconds() - self._own_cpu_before
        memory, shared = memory_with([])
        self._record(memory + self._workers_memory()[1], shared)
        # Apart from the workers, what ran before the first step is some other job of the caller's.
        children = self._workers().keys() | (set(descendants()) - self._cpu_before.keys())
        cpu = own + sum(max(0.0, (cpu_seconds(pid) or 0) - self._cpu_before.get(pid, 0)) for pid in children)
        idle, up = (b - a for a, b in zip(self._machine_before, machine_seconds(), strict=True))
        return Usage(
            cpu_share=min(1.0, cpu * local_ranks() / (usable_cpus() * seconds)),
            machine_share=1 - idle / up if up > 0 else 0.0,
            others_share=1 - (idle + cpu * local_ranks()) / up if up > 0 else 0.0,
            queued_share=sum(queued_since(self._queued_before).values()) / seconds,
            memory=self._memory,
            shared_memory=self._shared,
            gpu_use=self._gpu_sum / self._gpu_readings if self._gpu_readings else None,
            gpu_readings=self._gpu_readings,
            gpu_memory=torch.cuda.max_memory_reserved(self._device) if self._device.type == "cuda" else None,
            leaks=tuple((place, rate) for place, one in self._growth.items() if (rate := one.per_step())),
        )


def _own_cpu_seconds() -> float:
    """With the children that have ended, such as a decoder that a dataset runs for each sample."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _next_due(began: float, least: float) -> float:
    return began + max(least, LONG_REST * (time.perf_counter() - began))


class Spread:
    """The percentiles of step times, from a histogram of fixed size."""

    def __init__(self) -> None:
        self.pending: list[float] = []
        self._counts = np.zeros(_BUCKETS, np.int64)
        self._max = 0.0

    def fold(self) -> None:
        """Move the pending times into the histogram."""
        if self.pending:
            seconds = np.array(self.pending)
            buckets = np.log(seconds.clip(_SHORTEST) / _SHORTEST) / _WIDTH
            self._counts += np.bincount(buckets.astype(np.int64).clip(0, _BUCKETS - 1), minlength=_BUCKETS)
            self._max = max(self._max, float(seconds.max()))
            self.pending.clear()

    def figures(self) -> dict[str, float | None]:
        self.fold()
        so_far, places = self._counts.cumsum(), {"median": 0.5, "p10": 0.1, "p90": 0.9}
        if not so_far[-1]:
            return dict.fromkeys([*places, "max"])
        buckets = so_far.searchsorted([place * so_far[-1] for place in places.values()])
        seconds = (_SHORTEST * np.exp((buckets + 0.5) * _WIDTH)).clip(max=self._max)
        return {**dict(zip(places, seconds.tolist(), strict=True)), "max": self._max}


class Growth:
    """Finds a memory leak. It keeps readings at even intervals, which widen as the run goes on."""

    def __init__(self) -> None:
        self.spacing = 0.01
        self._points: list[tuple[float, int, int]] = []

    def add(self, now: float, step: int, size: int) -> None:
        if self._points and now - self._points[-1][0] < self.spacing:
            return
        self._points.append((now, step, size))
        if len(self._points) > _MAX_POINTS:
            del self._points[1::2]
            self.spacing = (now - self._points[0][0]) / len(self._points)

    def per_step(self) -> float:
        """Bytes leaked a step; 0 unless memory rose in each stretch of the run but the first, the warm-up."""
        if len(self._points) < 2 * _STRETCHES:
            return 0.0
        ends = [len(self._points) * number // _STRETCHES for number in range(1, _STRETCHES + 1)]
        # The lowest of each, as a checkpoint or a large batch takes memory for a moment.
        lows = [min(self._points[start:end], key=lambda point: point[2]) for start, end in pairwise(ends)]
        rises = [later[2] - earlier[2] for earlier, later in pairwise(lows)]
        is_steady = min(rises) > sum(rises) / len(rises) / 3
        least = max(_MIN_GROWTH, _MIN_GROWTH_AN_HOUR * (lows[-1][0] - lows[0][0]) / 3600)
        return sum(rises) / (lows[-1][1] - lows[0][1]) if is_steady and sum(rises) > least else 0.0


class _GpuOverlap:
    """How much of the host's waiting for data cost nothing, as the GPU was still busy with a step."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._ended: torch.cuda.Event | None = None
        # The GPU's clock on each side of a gap between steps, and the host's wait for data in that gap.
        self._gaps: deque[tuple[torch.cuda.Event, torch.cuda.Event, float]] = deque()

    def begin_step(self, waited: float) -> None:
        if self._ended:
            self._gaps.append((self._ended, _record_event(), waited))

    def end_step(self) -> None:
        self._ended = _record_event()
        while self._gaps and self._gaps[0][1].query():
            before, after, waited = self._gaps.popleft()
            self.seconds += max(0.0, waited - before.elapsed_time(after) / 1000)


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
