"""The training set's global batches, from any position of any epoch, and the time spent waiting for them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from framework.data.gathering import Gatherer
from framework.data.plan import Cut, Plan
from framework.data.shards import Part, QuickShards, TensorShards
from framework.engine.ferry import ferried
from framework.engine.ranks import Ranks
from framework.engine.trends import Costs
from framework.loader.keys import SelfKeyed
from framework.loader.loader import PlatformAgnosticDataLoader, crew_of
from framework.loader.sizing import array_bytes

log = logging.getLogger("crosstrain")

# Accumulation is there to save memory, so larger batches keep only their latest shard.
MOST_BYTES_KEPT = 2**24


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


class Feed:
    def __init__(self, loader: PlatformAgnosticDataLoader[Part], ranks: Ranks) -> None:
        self.waits = Waits()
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
        self._warned = False
        self._debuts = self._dropped = 0

    def batches(self, epoch: int, position: int) -> Iterator[tuple[int, Iterator[Part]]]:
        """Each batch's size, and this rank's shards of it. `epoch` counts from 1."""
        self._reader.start = position
        asked, is_first = perf_counter(), True
        parts = self._parts(epoch - 1)
        while True:
            part = next(parts, None)
            # A stream opens its files in the first.
            waited = self._note(perf_counter() - asked, part, is_odd=is_first)
            total = 0 if part is None else part.share.total
            if self._ranks.size == 1:
                self.waits.before_steps += waited
            elif not self._all_ranks_have(total, waited):
                return
            if part is None:
                return
            self.kept, self._dropped = [part], 0
            yield total, self._one_batch(part, parts)
            self.kept, asked, is_first = [], perf_counter(), False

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
            part = next(following)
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

    def _all_ranks_have(self, total: int, waited: float) -> bool:
        """A rank that went on alone would wait for the others for ever. The waits ride along."""
        waits = self.waits
        micros = round(waited * 1e6), round(waits.untold * 1e6)
        most, least, before_step, in_step = self._ranks.highest(total, -total, *micros)
        waits.before_steps += before_step / 1e6
        waits.in_steps += in_step / 1e6 - waits.untold
        waits.untold = 0.0
        if most != -least and not self._warned:
            self._warned = True
            cure = "Give every rank the whole of it: Crosstrain cuts each batch among them."
            log.warning(
                "The ranks' training data differ in length, so epochs end with the shortest. %s", cure
            )
        return most == -least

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
