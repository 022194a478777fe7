"""The training set's global batches, from any position of any epoch, and the time spent waiting for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from framework.data.gathering import Gatherer
from framework.data.plan import Cut, Plan
from framework.data.shards import Part, QuickShards, TensorShards
from framework.engine.ferry import ferried
from framework.engine.ranks import Ranks
from framework.engine.trends import Costs
from framework.host.errors import Interrupted, SettingError
from framework.host.processes import StopSignals
from framework.loader.checksum import Checksum
from framework.loader.keys import SelfKeyed
from framework.loader.loader import PlatformAgnosticDataLoader, crew_of
from framework.loader.sizing import array_bytes

# Accumulation is there to save memory, so larger batches keep only their latest shard.
MOST_BYTES_KEPT = 2**24
# A name for each row, from the batch's position, the micro-batch's number in it, and the micro-batch.
Namer = Callable[[int, int, Part], list[str]]


@dataclass
class Waits:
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


class Held(NamedTuple):
    """What is kept of one batch. It can be named until the next epoch begins."""

    kept: list[Part]
    # This rank's shards before those.
    dropped: int
    cut: Cut
    plan: Plan | None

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


def namer(loader: PlatformAgnosticDataLoader[Part]) -> Namer:
    plan = loader.sampler if isinstance(loader.sampler, Plan) else None
    reader: Any = loader.dataset if plan is None else plan

    def names(position: int, shard: int, part: Part) -> list[str]:
        return Held([part], shard, reader.cut, plan).named_shards(position, part.share.total)[0][1]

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


class Feed:
    def __init__(
        self, loader: PlatformAgnosticDataLoader[Part], ranks: Ranks, signals: StopSignals | None = None
    ) -> None:
        self.waits = Waits()
        self._signals = signals or StopSignals()
        # Whether loading raised; and whether a rank that was told to stop has given up waiting for it.
        self.has_failed = self.has_given_up = False
        # Shards of the batch in hand.
        self.kept: list[Part] = []
        self._loader, self._ranks, self._crew = loader, ranks, crew_of(loader)
        self._plan = loader.sampler if isinstance(loader.sampler, Plan) else None
        self._reader: Any = loader.dataset if self._plan is None else self._plan
        self._to_gpu = ranks.device.type == "cuda"
        self._gatherer = None
        is_plain = not (loader.num_workers or loader.pin_memory)
        if is_plain and isinstance(loader.dataset, QuickShards | TensorShards):
            self._gatherer = Gatherer(loader.dataset)
        self._debuts = self._dropped = 0

    def batches(self, epoch: int, position: int) -> Iterator[tuple[int, Iterator[Part]]]:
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

    def _noting_failure(self, epoch: int) -> Iterator[Part]:
        try:
            yield from self._parts(epoch)
        except Exception:
            self.has_failed = True
            raise

    def _parts(self, epoch: int) -> Iterator[Part]:
        if self._gatherer is None:
            self._loader.set_epoch(epoch)
            return iter(self._loader)
        self._reader.set_epoch(epoch)
        return self._gatherer.parts(self._reader, lambda cost: self.waits.loads.add(cost))

    def _one_batch(self, part: Part, following: Iterator[Part]) -> Iterator[Part]:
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

    def _ferried(self, part: Part) -> Part:
        return Part(ferried(part.batch, self._ranks.device), part.share)

    def _note(self, seconds: float, part: Part | None, is_odd: bool) -> float:
        """Returns the seconds that count as waiting for data. An odd load is not compared with others."""
        waits, crew = self.waits, self._crew
        if part is not None:
            waits.loads.count += 1
            if cost := crew.latest_cost:
                waits.loads.add(cost)
                # Our own quick sources do the same work each time.
                is_usual = not is_odd and part.share.total == self._reader.cut.batch_size
                if is_usual and not isinstance(self._loader.dataset, SelfKeyed):
                    waits.loads.compare(cost)
        if crew.pool.debuts != self._debuts:
            self._debuts = crew.pool.debuts
            waits.for_workers += seconds
            return 0.0
        waits.own += seconds
        return seconds

    def _compare_ranks(self, part: Part | None, waited: float, is_first: bool) -> None:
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

    def held(self) -> Held:
        """The batch in hand, as far as it has been read."""
        return Held(self.kept, self._dropped, self._reader.cut, self._plan)
