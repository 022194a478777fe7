"""Where this rank's time goes, from this start of the run on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import NamedTuple

import torch

from framework.data.shards import Part
from framework.engine.events import Run
from framework.engine.feed import Feed, Waits
from framework.engine.gauges import Gauges, Usage
from framework.engine.overlap import Overlap
from framework.engine.ranks import Ranks
from framework.engine.trends import Costs, Spread
from framework.host.stopwatch import Cost, Stopwatch
from framework.loader.loader import PlatformAgnosticDataLoader, crew_of
from framework.loader.sizing import array_bytes

MOST_PENDING = 2048


class Reading(NamedTuple):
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


class Meter:
    def __init__(
        self, run: Run, ranks: Ranks, loaders: Mapping[str, PlatformAgnosticDataLoader[Part]], feed: Feed
    ) -> None:
        self.started = perf_counter()
        self._ranks, self._feed, self._batch_size = ranks, feed, run.config.training.batch_size
        self._crews = {name: crew_of(loader) for name, loader in loaders.items()}
        # A step that waits for other threads, ranks or workers is stretched whenever one of them is held up.
        self._steps_alone = {ranks.size, torch.get_num_threads(), run.config.training.accumulation_steps} == {
            1
        }
        self._asides = {"evaluation": 0.0, "checkpoints": 0.0}
        self._startup: float | None = None
        self._steps = self._samples = 0
        self._in_steps = self._waited = 0.0
        self._overlap = Overlap() if ranks.device.type == "cuda" else None
        self._stopwatch, self._spread, self._costs = Stopwatch(), Spread(), Costs()
        self._gauges: Gauges | None = None
        self._gauges_due = 0.0
        self._reading: Reading | None = None

    def begin_step(self) -> None:
        if self._overlap:
            self._overlap.begin_step(self._feed.waits.before_steps - self._waited)
        self._stopwatch.start()

    def end_step(self, samples: int) -> None:
        cost = self._stopwatch.stop()
        if self._overlap:
            self._overlap.end_step()
        if self._startup is None:
            self._end_startup()
            return
        seconds, waited = self._stopwatch.seconds, self._feed.waits.before_steps
        self._spread.pending.append(seconds + waited - self._waited)
        self._waited = waited
        self._in_steps += seconds
        self._steps += 1
        self._samples += samples
        if cost and samples == self._batch_size:
            self._note_cost(cost)
        if self._stopwatch.started + seconds >= self._gauges_due:
            self._read_gauges()

    def prolong_step(self, seconds: float) -> None:
        """By the wait for the device to end it."""
        if self._steps:
            self._in_steps += seconds
            self._spread.pending[-1] += seconds
        elif self._startup is not None:
            self._startup += seconds

    def _end_startup(self) -> None:
        self._feed.waits = Waits()
        with suppress(Exception):
            self._gauges = Gauges(list(self._crews.values()), self._ranks.device)
        self._startup = perf_counter() - self.started - sum(self._asides.values())

    def _note_cost(self, cost: Cost) -> None:
        self._costs.add(cost)
        with suppress(Exception):
            size = 0 if self._steps_alone else 1 + array_bytes([one.batch for one in self._feed.kept])
            self._costs.compare(cost, size)

    def _read_gauges(self) -> None:
        now = perf_counter()
        if len(self._spread.pending) > MOST_PENDING:
            latest = self._spread.pending.pop()
            self._spread.fold()
            self._spread.pending.append(latest)
        self._gauges_due = now + 1
        # No figure is worth a run.
        with suppress(Exception):
            if self._gauges:
                self._gauges_due = self._gauges.read(now, self._steps)

    @contextmanager
    def aside(self, name: str) -> Iterator[None]:
        """For time that is not training."""
        began = perf_counter()
        try:
            yield
        finally:
            self._asides[name] += perf_counter() - began

    def close(self) -> Reading:
        """Before the loaders are closed. It calls on no other rank."""
        self._reading = self._reading or self._read()
        return self._reading

    def _read(self) -> Reading:
        whole = perf_counter() - self.started - sum(self._asides.values())
        waits = self._feed.waits if self._steps else Waits()
        hidden = self._overlap.seconds if self._overlap else 0.0
        seconds = {
            "startup": whole if self._startup is None else self._startup + waits.for_workers,
            "data_wait": waits.before_steps + waits.in_steps - hidden,
            "compute": max(0.0, self._in_steps - waits.in_steps - waits.for_workers_in_steps) + hidden,
        }
        seconds |= {**self._asides, "other": max(0.0, whole - sum(seconds.values()))}
        usage, crew = Usage(), self._crews["train"]
        with suppress(Exception):
            usage = self._gauges.close() if self._gauges else usage
        self._costs.count = self._steps
        counts = self._ranks.rank, self._steps, self._samples
        costs = max(0.0, waits.own - hidden), waits.loads, self._costs
        staff = len(crew.pool.workers), crew.is_short_handed
        return Reading(*counts, seconds, self._spread.figures(), *costs, usage, *staff)
