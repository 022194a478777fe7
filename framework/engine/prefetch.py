"""Feeds training batches to the device, from any position of any epoch, and times the waits for them."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from framework.data.batching import (
    GlobalBatchSampler,
    JoinedReader,
    MicroBatch,
    MicroBatchInfo,
    VectorizedMicroBatches,
)
from framework.data.stream_parts import PartJoiner, StreamParts
from framework.data.streams import stream_names
from framework.engine.callbacks import Progress, Run
from framework.engine.device_transform import DeviceTransform
from framework.engine.distributed import Ranks
from framework.engine.stream_places import StreamPlaces
from framework.host.errors import Interrupted, SettingError
from framework.host.processes import StopSignals
from framework.host.resources import MIN_JUMP_SECONDS, ThreadTime, is_jump, knows_queueing, span
from framework.loader.dataloader import PlatformAgnosticDataLoader, worker_manager_of
from framework.loader.rng import SeedsItself
from framework.loader.tree import Checksum
from framework.loader.workers import array_bytes

log = logging.getLogger("crosstrain")

# Where waiting for a core can't be taken out, a jump must be longer than the scheduler's turns.
_MIN_JUMP_WITH_QUEUEING = 0.03

# Micro-batches are kept to find the samples behind a NaN. Gradient accumulation is there to save memory,
# so of a batch that is larger than this, only the latest is kept.
_MAX_BYTES_KEPT = 2**24
# Names the samples of a micro-batch.
Namer = Callable[[MicroBatchInfo], list[str]]

_MAX_WARNINGS, _MAX_NAMES_IN_SUMMARY = 10, 100


class DeviceLoader(PlatformAgnosticDataLoader[MicroBatch]):
    """A split's micro-batches as the task gets them."""

    def __init__(self, transform: DeviceTransform, split: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.transform, self._split = transform, split

    def __iter__(self) -> Iterator[MicroBatch]:  # type: ignore[override]
        return map(self.finished, self.as_loaded())

    def as_loaded(self) -> Iterator[MicroBatch]:
        return super().__iter__()

    def finished(self, micro_batch: MicroBatch, epoch: int = 0) -> MicroBatch:
        """Send it to the device and transform it there. With nothing to do, return the same object."""
        if micro_batch.info.steps is None and self.transform.function is None:
            return micro_batch
        return self.transform(_start_transfer(micro_batch, self.transform.device), self._split, epoch)


class BatchPrefetcher:
    """Iterates over the training loader, starts each copy to the GPU, and checks that ranks agree."""

    def __init__(self, loader: DeviceLoader, ranks: Ranks, signals: StopSignals | None = None) -> None:
        self.waits = WaitTimes()
        self._signals = signals or StopSignals()
        # Whether loading raised; and whether a rank that was told to stop has given up waiting for it.
        self.has_failed = self.has_given_up = False
        # The micro-batches of the current batch.
        self.kept: list[MicroBatch] = []
        self._loader, self._ranks, self._workers = loader, ranks, worker_manager_of(loader)
        self._sampler = loader.sampler if isinstance(loader.sampler, GlobalBatchSampler) else None
        self._reader: Any = loader.dataset if self._sampler is None else self._sampler
        self._to_gpu = ranks.device.type == "cuda"
        self._joined_reader = None
        is_plain = not (loader.num_workers or loader.pin_memory)
        if is_plain and isinstance(loader.dataset, VectorizedMicroBatches):
            self._joined_reader = JoinedReader(loader.dataset)
        self._workers_started = 0
        self.places = StreamPlaces()
        self._joiner = None
        if isinstance(loader.dataset, StreamParts):
            self._joiner = PartJoiner(loader.dataset, ranks.all_reduce_max)

    def batches(self, epoch: int, position: int) -> Iterator[tuple[int, Iterator[MicroBatch]]]:
        """Yield each batch's size, and this rank's micro-batches of it. `epoch` counts from 1."""
        with tag_errors("train"):
            if self._sampler is not None:
                self._sampler.start = position
            elif position:
                self._reader.start = epoch - 1, position
            asked, is_first = perf_counter(), True
            micro_batches = self._signals.loading(self._noting_failure(self._iterate, epoch - 1))
            while True:
                micro_batch = next(micro_batches, None)
                # A stream opens its files for the first batch.
                waited = self._record_load(perf_counter() - asked, micro_batch, is_atypical=is_first)
                if self._ranks.size == 1:
                    self.waits.before_steps += waited
                    self.has_given_up = self._signals.has_given_up
                else:
                    self._compare_ranks(micro_batch, waited, is_first)
                if micro_batch is None or self.has_given_up:
                    return
                following, places = micro_batches, {0: micro_batch.info.place}
                if self._joiner:
                    shares, asked = micro_batch.batch, perf_counter()
                    places = {
                        part: one.info.place for part, one in zip(self._reader.own_parts, shares, strict=True)
                    }
                    following = self._noting_failure(self._joiner.micro_batches, shares, position)
                    if (micro_batch := next(following, None)) is None:
                        return
                    self.waits.before_steps += perf_counter() - asked
                position += micro_batch.info.total
                if self._sampler is None:
                    self.places.add(epoch, position, places)
                self.kept = [micro_batch]
                yield micro_batch.info.total, self._one_batch(micro_batch, following, epoch)
                self.kept, asked, is_first = [], perf_counter(), False

    def _noting_failure(
        self, load: Callable[..., Iterator[MicroBatch]], *arguments: Any
    ) -> Iterator[MicroBatch]:
        try:
            yield from load(*arguments)
        except Exception:
            self.has_failed = True
            raise

    def _iterate(self, epoch: int) -> Iterator[MicroBatch]:
        if self._joined_reader is None:
            self._loader.set_epoch(epoch)
            loaded = self._loader.as_loaded()
            return self._reader.steps(loaded) if self._joiner else loaded
        self._reader.set_epoch(epoch)
        return self._joined_reader.read_epoch(self._reader, lambda cost: self.waits.loads.add(cost))

    def _one_batch(
        self, micro_batch: MicroBatch, following: Iterator[MicroBatch], epoch: int
    ) -> Iterator[MicroBatch]:
        """Load each further micro-batch only when it is needed."""
        yield self._on_device(micro_batch, epoch)
        if not micro_batch.info.last:
            keeps = array_bytes(self.kept[0].batch) * self._reader.batch_split.accumulation <= _MAX_BYTES_KEPT
        while not micro_batch.info.last:
            asked = perf_counter()
            if (later := next(following, None)) is None:
                self.has_given_up = True
                raise Interrupted(self._signals.received)
            micro_batch = later
            seconds, waits = perf_counter() - asked, self.waits
            # A stream reads the whole batch for its first micro-batch, so the others cost next to nothing.
            waited = self._record_load(seconds, micro_batch, is_atypical=self._sampler is None)
            waits.in_steps += waited
            waits.unshared += waited
            waits.for_workers_in_steps += seconds - waited
            self.kept = [*self.kept, micro_batch] if keeps else [micro_batch]
            yield self._on_device(micro_batch, epoch)

    def _on_device(self, micro_batch: MicroBatch, epoch: int) -> MicroBatch:
        self.kept[-1] = finished = self._loader.finished(micro_batch, epoch)
        return _start_transfer(finished, self._ranks.device) if self._to_gpu else finished

    def _record_load(self, seconds: float, micro_batch: MicroBatch | None, is_atypical: bool) -> float:
        """Return the seconds that count as waiting for data. An atypical load is not compared with others."""
        waits, workers = self.waits, self._workers
        if micro_batch is not None:
            waits.loads.count += 1
            if cost := workers.latest_cost:
                waits.loads.add(cost)
                # Our own quick sources do the same work each time.
                is_usual = not is_atypical and micro_batch.info.total == self._reader.batch_split.batch_size
                if is_usual and not isinstance(self._loader.dataset, SeedsItself):
                    waits.loads.compare(cost)
        if workers.pool.startup_events != self._workers_started:
            self._workers_started = workers.pool.startup_events
            waits.for_workers += seconds
            return 0.0
        waits.own += seconds
        return seconds

    def _compare_ranks(self, micro_batch: MicroBatch | None, waited: float, is_first: bool) -> None:
        """Check that all ranks have the same batch. The same collective shares the waits, and giving up."""
        waits, checksum = self.waits, micro_batch and micro_batch.info.checksum
        exact, rough = (checksum.exact, round(1e9 * checksum.rough)) if checksum else (0, 0)
        if is_first and self._sampler is not None and not self._signals.has_given_up:
            exact = self._sampler.checksum()
        exact += micro_batch.info.total if micro_batch else 0
        micros = round(waited * 1e6), round(waits.unshared * 1e6)
        highest = self._ranks.all_reduce_max(
            exact, -exact, rough, -rough, *micros, self._signals.has_given_up
        )
        before_step, in_step, self.has_given_up = *highest[4:6], bool(highest[6])
        waits.before_steps += before_step / 1e6
        waits.in_steps += in_step / 1e6 - waits.unshared
        waits.unshared = 0.0
        high, low = Checksum(highest[0], highest[2] / 1e9), Checksum(-highest[1], -highest[3] / 1e9)
        if not (self.has_given_up or high.matches(low)):
            key = "data.source" if self._sampler is None else self._sampler.key
            raise _different_samples_error("training", key)

    @property
    def has_changed_stream(self) -> bool:
        return self._workers.has_changed_stream

    def name_samples(self, position: int, count: int, limit: int) -> str:
        """Name at most `limit` samples of the current epoch, for a message."""
        if self._sampler is None:
            return f"samples {position} to {position + count - 1} of the stream"
        names = self._sampler.names(position, min(count, limit))
        rest = f" and {count - limit:,} more" if count > limit else ""
        return f"samples {', '.join(names)}{rest}"


def _start_transfer(micro_batch: MicroBatch, device: torch.device) -> MicroBatch:
    with span("step", "transfer"):
        return MicroBatch(to_device_async(micro_batch.batch, device), micro_batch.info)


def to_device_async(batch: Any, device: torch.device) -> Any:
    """Copy a batch to the GPU on a second stream. Later kernels wait for the copy, and the host does not.

    Anything but plain tensors in plain containers is left for `move_to_device`, as its tensors can't all
    be found.
    """
    if device.type != "cuda":
        return batch

    def copy(tensor: Tensor) -> Tensor:
        steps, copies = torch.cuda.current_stream(device), _copy_stream(device)
        with torch.cuda.stream(copies):
            there = tensor.to(device, non_blocking=True)
        steps.wait_stream(copies)
        # Or the next batch could be copied into this memory while the step still reads it.
        there.record_stream(steps)
        return there

    return with_host_tensors(batch, copy)


def with_host_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply `change` to each plain CPU tensor in plain dicts, lists and tuples."""
    kind = type(batch)
    if kind is Tensor:
        is_plain = batch.layout is torch.strided and not (batch.requires_grad or batch.is_nested)
        return change(batch) if batch.is_cpu and is_plain else batch
    if kind is dict:
        return {name: with_host_tensors(item, change) for name, item in batch.items()}
    return kind([with_host_tensors(item, change) for item in batch]) if kind in (list, tuple) else batch


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for each device, as torch keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


def sample_namer(loader: PlatformAgnosticDataLoader[MicroBatch]) -> Namer:
    """Return a function that names a micro-batch's samples. It works until the next epoch begins."""
    names_at = loader.sampler.names if isinstance(loader.sampler, GlobalBatchSampler) else stream_names

    def names(info: MicroBatchInfo) -> list[str]:
        if info.names:
            return list(info.names)
        skipped = {re.sub(r"^(train|val|test) sample ", "", name) for name, _ in info.skipped}
        drawn = names_at(info.position, info.samples + len(info.skipped)) if info.samples else []
        return [name for name in drawn if name not in skipped]

    return names


def require_same_samples(per_rank: list[Checksum | None], split: str) -> None:
    """Raise unless every rank's checksum of a stream's samples is the same."""
    first = per_rank[0]
    if not all(one is first or (one and first and one.matches(first)) for one in per_rank):
        raise _different_samples_error(split)


def _different_samples_error(split: str, key: str = "data.source") -> SettingError:
    problem = f"gives the ranks different {split} samples, so some would be lost and others repeated"
    hint = (
        "Give every rank all of them, with no DistributedSampler or split by rank: each batch is cut later. "
        "If it shuffles or draws by a generator of its own, seed that."
    )
    return SettingError(key, f"{problem}. {hint}")


def empty_epoch_error(epoch: int) -> SettingError:
    hint = "A stream must start again each time that it is iterated."
    return SettingError("data.source", f"gave no training samples in epoch {epoch}. {hint}")


@contextmanager
def tag_errors(split: str) -> Iterator[None]:
    """Mark any exception from the block as caused by a batch of `split`, for `failed_split` to read."""
    try:
        yield
    except BaseException as error:
        vars(error).setdefault("crosstrain_split", split)
        raise


def failed_split(error: BaseException) -> str | None:
    # `explain_gpu_errors` raises a new error from the original.
    return getattr(error, "crosstrain_split", None) or getattr(error.__cause__, "crosstrain_split", None)


class SkippedSamples:
    """Collects the samples that `data.on_error=skip` drops, warns of each, and lists them in the summary."""

    def __init__(self, run: Run, progress: Progress, ranks: Ranks) -> None:
        self._run, self._progress, self._ranks = run, progress, ranks
        self._known = set(progress.skipped_samples)
        self._new: dict[str, str] = {}

    def watch(self, micro_batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        for micro_batch in micro_batches:
            if micro_batch.info.skipped:
                self.add(dict(micro_batch.info.skipped))
            yield micro_batch

    def add(self, errors: Mapping[str, str]) -> None:
        self._new |= {name: error for name, error in errors.items() if name not in self._known}

    def sync(self) -> None:
        """Merge and report what the ranks have collected. All ranks call this together."""
        if self._run.config.data.on_error != "skip":
            return
        errors = {name: error for theirs in self._ranks.gather(self._new) for name, error in theirs.items()}
        self._new = {}
        for name, error in sorted(errors.items()):
            if len(self._known) < _MAX_WARNINGS:
                log.warning("Skipped %s", error)
            elif len(self._known) == _MAX_WARNINGS:
                log.warning("More samples are being skipped. `crosstrain check --data` lists them.")
            self._known.add(name)
        if errors:
            self._progress.skipped_samples = sorted(self._known)
        names = self._progress.skipped_samples
        self._run.summary["skipped_samples"] = {"count": len(names), "names": names[:_MAX_NAMES_IN_SUMMARY]}


@dataclass
class Costs:
    """Time statistics of loads or of steps. A jump is a large change from one to the next.

    Only neighbours are compared, so a warm-up or a new phase is one jump, not many.
    """

    count: int = 0
    # The sums over those that were timed.
    timed: int = 0
    seconds: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    pairs: int = 0
    jumps: int = 0
    # The sums of the shorter and of the longer time of each jump.
    low: float = 0.0
    high: float = 0.0
    previous: tuple[float, int] | None = None
    min_jump: float = field(
        default_factory=lambda: MIN_JUMP_SECONDS if knows_queueing() else _MIN_JUMP_WITH_QUEUEING
    )

    def add(self, cost: ThreadTime) -> None:
        self.timed += 1
        self.seconds += cost.seconds
        self.cpu += cost.cpu
        self.queued += cost.queued

    def compare(self, cost: ThreadTime, size: int = 0) -> None:
        """Count a jump from the previous cost. With a batch `size`, only if that changed the same way."""
        latest = cost.seconds - cost.queued, size
        if self.previous:
            self.pairs += 1
            (low, smaller), (high, larger) = sorted([self.previous, latest])
            if is_jump(low, high, self.min_jump) and larger >= 1.25 * smaller:
                self.jumps, self.low, self.high = self.jumps + 1, self.low + low, self.high + high
        self.previous = latest

    @property
    def scale(self) -> float:
        """The factor from the sums over those that were timed to an estimate for all."""
        return self.count / max(1, self.timed)

    @property
    def work(self) -> float:
        return self.seconds - self.queued

    @property
    def blocked(self) -> float:
        return max(0.0, self.work - self.cpu)


@dataclass
class WaitTimes:
    """Seconds spent waiting for data. All ranks wait for the slowest, so the first two count that one's."""

    before_steps: float = 0.0
    in_steps: float = 0.0
    # This rank's own part of those two.
    own: float = 0.0
    # This rank's waits in the latest step, which the other ranks don't know yet.
    unshared: float = 0.0
    # Waits for a worker to start, which are in none of the above.
    for_workers: float = 0.0
    for_workers_in_steps: float = 0.0
    loads: Costs = field(default_factory=Costs)
