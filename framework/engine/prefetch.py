"""Feeds training batches to the device, from any position of any epoch."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from framework.data.batching import (
    BatchSplit,
    Gatherer,
    GlobalBatchSampler,
    MicroBatch,
    TensorMicroBatches,
    VectorizedMicroBatches,
)
from framework.engine.callbacks import Progress, Run
from framework.engine.distributed import Ranks
from framework.host.errors import Interrupted, SettingError
from framework.host.processes import StopSignals
from framework.host.resources import LEAST_JUMP, ThreadTime, is_jump, knows_queueing, span
from framework.loader.dataloader import PlatformAgnosticDataLoader, worker_manager_of
from framework.loader.rng import SeedsItself
from framework.loader.tree import Checksum
from framework.loader.workers import array_bytes

log = logging.getLogger("crosstrain")

# Where waiting for a core can't be taken out, a jump must be longer than the scheduler's turns.
LEAST_JUMP_WITH_QUEUEING = 0.03

# Accumulation is there to save memory, so larger batches keep only their latest shard.
MOST_BYTES_KEPT = 2**24
# A name for each row, from the batch's position, the micro-batch's number in it, and the micro-batch.
Namer = Callable[[int, int, MicroBatch], list[str]]

MOST_TOLD, MOST_RECORDED = 10, 100


@dataclass
class Costs:
    """Of loads or of steps. Neighbours are compared, so a warm-up or a new phase is one jump, not many."""

    count: int = 0
    # The sums over those that were timed.
    timed: int = 0
    seconds: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    pairs: int = 0
    jumps: int = 0
    # The sums of the jumps' two ends.
    low: float = 0.0
    high: float = 0.0
    previous: tuple[float, int] | None = None
    least_jump: float = field(
        default_factory=lambda: LEAST_JUMP if knows_queueing() else LEAST_JUMP_WITH_QUEUEING
    )

    def add(self, cost: ThreadTime) -> None:
        self.timed += 1
        self.seconds += cost.seconds
        self.cpu += cost.cpu
        self.queued += cost.queued

    def compare(self, cost: ThreadTime, size: int = 0) -> None:
        """With the batch's `size`, a jump counts only if that went the same way."""
        latest = cost.seconds - cost.queued, size
        if self.previous:
            self.pairs += 1
            (low, smaller), (high, larger) = sorted([self.previous, latest])
            if is_jump(low, high, self.least_jump) and larger >= 1.25 * smaller:
                self.jumps, self.low, self.high = self.jumps + 1, self.low + low, self.high + high
        self.previous = latest

    @property
    def scale(self) -> float:
        """From the sums to an estimate for all."""
        return self.count / max(1, self.timed)

    @property
    def work(self) -> float:
        return self.seconds - self.queued

    @property
    def blocked(self) -> float:
        return max(0.0, self.work - self.cpu)


def to_device_async(batch: Any, device: torch.device) -> Any:
    """Kernels that are launched from now on wait for the copy, and the host does not.

    Anything but plain tensors in plain containers is left for `move`: its tensors can't all be found.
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
    kind = type(batch)
    if kind is Tensor:
        is_plain = batch.layout is torch.strided and not (batch.requires_grad or batch.is_nested)
        return change(batch) if batch.is_cpu and is_plain else batch
    if kind is dict:
        return {name: with_host_tensors(item, change) for name, item in batch.items()}
    return kind([with_host_tensors(item, change) for item in batch]) if kind in (list, tuple) else batch


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, as torch keeps a pool of memory for each."""
    return torch.cuda.Stream(device)


@dataclass
class WaitTimes:
    """Seconds. All ranks wait for the slowest, so the first two count that one's."""

    before_steps: float = 0.0
    in_steps: float = 0.0
    # This rank's own part of those two.
    own: float = 0.0
    # Its waits in the latest step, of which the other ranks have not yet heard.
    untold: float = 0.0
    # Those that a worker's start held up, which are in none of the above.
    for_workers: float = 0.0
    for_workers_in_steps: float = 0.0
    loads: Costs = field(default_factory=Costs)


class HeldBatch(NamedTuple):
    """What is kept of one batch. It can be named until the next epoch begins."""

    kept: list[MicroBatch]
    # This rank's shards before those.
    dropped: int
    cut: BatchSplit
    plan: GlobalBatchSampler | None

    def named_shards(self, position: int, total: int) -> list[tuple[Any, list[str]]]:
        """Of the batch at `position`, with a name for each row."""
        if self.plan is None:
            names = [f"{place} of the stream" for place in range(position, position + total)]
        else:
            names = self.plan.names(position, total)
        shards = []
        for (rows, _), part in zip(self.cut.own(total)[self.dropped :], self.kept, strict=False):
            unread = {name.removeprefix("train sample ") for name, _ in part.share.skipped}
            if part.share.samples:
                shards.append((part.batch, [name for name in names[rows] if name not in unread]))
        return shards


def sample_namer(loader: PlatformAgnosticDataLoader[MicroBatch]) -> Namer:
    plan = loader.sampler if isinstance(loader.sampler, GlobalBatchSampler) else None
    reader: Any = loader.dataset if plan is None else plan

    def names(position: int, shard: int, part: MicroBatch) -> list[str]:
        return HeldBatch([part], shard, reader.cut, plan).named_shards(position, part.share.total)[0][1]

    return names


def require_same_samples(of_ranks: list[Checksum | None], split: str) -> None:
    first = of_ranks[0]
    if not all(one is first or (one and first and one.matches(first)) for one in of_ranks):
        raise _other_samples(split)


def _other_samples(split: str, key: str = "data.source") -> SettingError:
    problem = f"gives the ranks different {split} samples, so some would be lost and others repeated"
    whole = (
        "Give every rank all of them, with no DistributedSampler or split by rank: each batch is cut later."
    )
    return SettingError(
        key, f"{problem}. {whole} If it shuffles or draws by a generator of its own, seed that."
    )


class BatchPrefetcher:
    def __init__(
        self, loader: PlatformAgnosticDataLoader[MicroBatch], ranks: Ranks, signals: StopSignals | None = None
    ) -> None:
        self.waits = WaitTimes()
        self._signals = signals or StopSignals()
        # Whether loading raised; and whether a rank that was told to stop has given up waiting for it.
        self.has_failed = self.has_given_up = False
        # Shards of the batch in hand.
        self.kept: list[MicroBatch] = []
        self._loader, self._ranks, self._crew = loader, ranks, worker_manager_of(loader)
        self._plan = loader.sampler if isinstance(loader.sampler, GlobalBatchSampler) else None
        self._reader: Any = loader.dataset if self._plan is None else self._plan
        self._to_gpu = ranks.device.type == "cuda"
        self._gatherer = None
        is_plain = not (loader.num_workers or loader.pin_memory)
        if is_plain and isinstance(loader.dataset, VectorizedMicroBatches | TensorMicroBatches):
            self._gatherer = Gatherer(loader.dataset)
        self._debuts = self._dropped = 0

    def batches(self, epoch: int, position: int) -> Iterator[tuple[int, Iterator[MicroBatch]]]:
        """Each batch's size, and this rank's shards of it. `epoch` counts from 1."""
        if self._plan is not None:
            self._plan.start = position
        elif position:
            self._reader.start = epoch - 1, position
        asked, is_first = perf_counter(), True
        parts = self._signals.loading(self._noting_failure(epoch - 1))
        while True:
            part = next(parts, None)
            # A stream opens its files in the first.
            waited = self._note(perf_counter() - asked, part, is_odd=is_first)
            total = 0 if part is None else part.share.total
            if self._ranks.size == 1:
                self.waits.before_steps += waited
                self.has_given_up = self._signals.has_given_up
            else:
                self._compare_ranks(part, waited, is_first)
            if part is None or self.has_given_up:
                return
            self.kept, self._dropped = [part], 0
            yield total, self._one_batch(part, parts)
            self.kept, asked, is_first = [], perf_counter(), False

    def _noting_failure(self, epoch: int) -> Iterator[MicroBatch]:
        try:
            yield from self._parts(epoch)
        except Exception:
            self.has_failed = True
            raise

    def _parts(self, epoch: int) -> Iterator[MicroBatch]:
        if self._gatherer is None:
            self._loader.set_epoch(epoch)
            return iter(self._loader)
        self._reader.set_epoch(epoch)
        return self._gatherer.parts(self._reader, lambda cost: self.waits.loads.add(cost))

    def _one_batch(self, part: MicroBatch, following: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        """Each shard is loaded as it is needed."""
        yield self._ferried(part) if self._to_gpu else part
        if not part.share.last:
            keeps = array_bytes(part.batch) * self._reader.cut.accumulation <= MOST_BYTES_KEPT
        while not part.share.last:
            asked = perf_counter()
            if (later := next(following, None)) is None:
                self.has_given_up = True
                raise Interrupted(self._signals.received)
            part = later
            seconds, waits = perf_counter() - asked, self.waits
            # A stream reads the whole batch for its first shard, so the others cost next to nothing.
            waited = self._note(seconds, part, is_odd=self._plan is None)
            waits.in_steps += waited
            waits.untold += waited
            waits.for_workers_in_steps += seconds - waited
            self.kept, self._dropped = ([*self.kept, part], 0) if keeps else ([part], self._dropped + 1)
            yield self._ferried(part) if self._to_gpu else part

    def _ferried(self, part: MicroBatch) -> MicroBatch:
        with span("step", "transfer"):
            return MicroBatch(to_device_async(part.batch, self._ranks.device), part.share)

    def _note(self, seconds: float, part: MicroBatch | None, is_odd: bool) -> float:
        """Returns the seconds that count as waiting for data. An odd load is not compared with others."""
        waits, crew = self.waits, self._crew
        if part is not None:
            waits.loads.count += 1
            if cost := crew.latest_cost:
                waits.loads.add(cost)
                # Our own quick sources do the same work each time.
                is_usual = not is_odd and part.share.total == self._reader.cut.batch_size
                if is_usual and not isinstance(self._loader.dataset, SeedsItself):
                    waits.loads.compare(cost)
        if crew.pool.debuts != self._debuts:
            self._debuts = crew.pool.debuts
            waits.for_workers += seconds
            return 0.0
        waits.own += seconds
        return seconds

    def _compare_ranks(self, part: MicroBatch | None, waited: float, is_first: bool) -> None:
        """All must have cut the same batch. The waits ride along, and so does giving up."""
        waits, checksum = self.waits, part and part.share.checksum
        exact, rough = (checksum.exact, round(1e9 * checksum.rough)) if checksum else (0, 0)
        if is_first and self._plan is not None and not self._signals.has_given_up:
            exact = self._plan.checksum()
        exact += part.share.total if part else 0
        micros = round(waited * 1e6), round(waits.untold * 1e6)
        highest = self._ranks.highest(exact, -exact, rough, -rough, *micros, self._signals.has_given_up)
        before_step, in_step, self.has_given_up = *highest[4:6], bool(highest[6])
        waits.before_steps += before_step / 1e6
        waits.in_steps += in_step / 1e6 - waits.untold
        waits.untold = 0.0
        most, least = Checksum(highest[0], highest[2] / 1e9), Checksum(-highest[1], -highest[3] / 1e9)
        if not (self.has_given_up or most.matches(least)):
            raise _other_samples("training", "data.source" if self._plan is None else "data.sampler")

    @property
    def has_changed_stream(self) -> bool:
        return self._crew.has_changed_stream

    def name_samples(self, position: int, count: int, most: int) -> str:
        """Of the epoch that is being read."""
        if self._plan is None:
            return f"samples {position} to {position + count - 1} of the stream"
        names = self._plan.names(position, min(count, most))
        rest = f" and {count - most:,} more" if count > most else ""
        return f"samples {', '.join(names)}{rest}"

    def held(self) -> HeldBatch:
        """The batch in hand, as far as it has been read."""
        return HeldBatch(self.kept, self._dropped, self._reader.cut, self._plan)


class SkippedSamples:
    def __init__(self, run: Run, progress: Progress, ranks: Ranks) -> None:
        self._run, self._progress, self._ranks = run, progress, ranks
        self._known = set(progress.skipped_samples)
        self._new: dict[str, str] = {}

    def watch(self, parts: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        for part in parts:
            self._new.update(one for one in part.share.skipped if one[0] not in self._known)
            yield part

    def add(self, faults: Mapping[str, str]) -> None:
        self._new.update(one for one in faults.items() if one[0] not in self._known)

    def settle(self) -> None:
        """All ranks call this together."""
        if self._run.config.data.on_error != "skip":
            return
        faults = {name: fault for theirs in self._ranks.gather(self._new) for name, fault in theirs.items()}
        self._new = {}
        for name, fault in sorted(faults.items()):
            if len(self._known) < MOST_TOLD:
                log.warning("Skipped %s", fault)
            elif len(self._known) == MOST_TOLD:
                log.warning("More samples are being skipped. `crosstrain check --data` lists them.")
            self._known.add(name)
        if faults:
            self._progress.skipped_samples = sorted(self._known)
        names = self._progress.skipped_samples
        self._run.summary["skipped_samples"] = {"count": len(names), "names": names[:MOST_RECORDED]}
