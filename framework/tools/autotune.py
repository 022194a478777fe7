"""`crosstrain profile`: prints what a step costs, and searches for the fastest loader settings."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from torch.utils.data import IterableDataset

from framework.config.edit import Value, format_yaml_value, write_settings
from framework.config.fields import KeyPath, lookup
from framework.config.layers import SHIPPED, Layers, find_config
from framework.config.schema import Config, OsSettings
from framework.data.batching import MicroBatch
from framework.host.errors import InputError, RunError
from framework.host.resources import cpus_per_rank, local_ranks
from framework.host.system import os_name
from framework.host.terminal import ProgressLine
from framework.loader.dataloader import worker_manager_of
from framework.runs.build import Loader
from framework.runs.run_dir import RUNS
from framework.tools.profiler import (
    Batch,
    Costs,
    Setting,
    Workload,
    costs_of,
    wait_for,
    workload_of,
    write_trace,
)

log = logging.getLogger("crosstrain")

TRIAL_SECONDS = 1.0
_MIN_STEPS = 3
_WARM_UP_SHARE = 0.4

# No trial of a stage starts after its share of this time, so that a slow one leaves some for the others.
SEARCH_SECONDS = 75.0
MAX_WORKERS = 32
# Less than this is noise, and is not worth a change or more memory.
_TIE = 0.04
_CLOSE = 0.15
_MAX_CONTENDERS = 4
REPEATS = 3

_BLOCK: KeyPath = ("training", "platform_settings", os_name())
# What these two defaults come to, on a machine where they are tuned.
_DEFAULTS_IN_EFFECT: dict[tuple[str, Value], Value] = {
    ("prefetch_factor", None): 2,
    ("pin_memory", "auto"): True,
}

_WIDEST_CELL = 56


def profile(name: str, config: Config, *, tune: bool = False, write: bool = False) -> None:
    """Profile `config`, which was read from the file `name`. `tune` searches, and `write` saves the best."""
    with workload_of(config) as workload:
        _print(_heading(workload))
        _warm_up(workload)
        # First, as torch.profiler leaves its hooks in CUDA, which slows every later launch.
        search = _search(workload) if tune else None
        pace = None if search else measure_speed(workload, workload.present, TRIAL_SECONDS)
        costs = costs_of(workload)
        _print("", *_cost_lines(costs, workload.can_pin), *_write_trace(costs), "")
        if pace:
            _print(_speed_line(workload.present, pace), "To try other settings, add --tune.")
        if not search:
            return
        _print(*_search_lines(search, workload))
        best = _tuned_keys(search.best, workload)
    if not (changes := _changes_to(name, best)):
        _print(f"{name} needs no change.")
    elif write:
        _print(keep(name, changes))
    else:
        _print(f"To use them, add --write, or put these lines in your config:\n\n{_as_yaml(changes)}")
    for override in _hiding_overrides(config, best):
        log.warning("The override %s would hide the tuned setting. Leave it out when you train.", override)


def _warm_up(workload: Workload) -> None:
    """Run two steps, which compile, choose kernels and allocate, while workers would fill their queue."""
    with workload.batches(Setting(0)) as (_, batches):
        for _, (_, micro_batches) in zip(range(2), filter(None, batches), strict=False):
            workload.step(micro_batches)


def _search(workload: Workload) -> "Search":
    cpus, is_stream = cpus_per_rank(), isinstance(workload.source.splits["train"], IterableDataset)
    counts = worker_counts(cpus, is_stream, shares_machine=local_ranks() > 1)
    with closing(ProgressLine(sys.stderr)) as line:

        def measure(setting: Setting) -> Throughput:
            if line.due:
                done = sum(map(len, search.paces.values()))
                line.show("Tuning", done, None, f"trial {done + 1}, with num_workers: {setting.num_workers}")
            return measure_speed(workload, setting, TRIAL_SECONDS)

        search = Search(
            measure, workload.present, counts, cpus, not workload.why_no_preload, workload.can_pin
        )
        search.run()
    return search


def _tuned_keys(best: Setting, workload: Workload) -> dict[str, Value]:
    """The settings to write. One that has no effect here keeps its value, which another machine may need."""
    counts = {"prefetch_factor": best.num_workers, "pin_memory": workload.can_pin}
    counts["preload"] = not workload.why_no_preload
    return {key: value for key, value in best._asdict().items() if counts.get(key, True)}


def _write_trace(costs: Costs) -> list[str]:
    # A file, which nothing takes for a run.
    path = RUNS / f"profile-{time.strftime('%Y%m%d-%H%M%S')}.json"
    try:
        write_trace(costs, path)
    except (RunError, OSError) as error:
        log.warning("There is no trace: %s", error)
        return []
    return [
        f"Trace: {path.as_posix()}. Open it at https://ui.perfetto.dev, or in Chrome at chrome://tracing."
    ]


def _print(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)


# Measuring one setting


class Throughput(NamedTuple):
    samples_per_second: float
    wait_share: float
    # The seconds until the first step has ended, and all workers are ready.
    start_seconds: float


@dataclass
class _Span:
    """The sums over some consecutive steps."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    ended_epoch: bool = False


def measure_speed(workload: Workload, setting: Setting, seconds: float) -> Throughput:
    """Train with one loader setting for about `seconds`, after a warm-up."""
    with workload.batches(setting) as (loader, batches):
        trial = _Trial(workload, loader, batches)
        span = trial.warm_up(setting, seconds * _WARM_UP_SHARE)
        if not span.ended_epoch:
            span = trial.take(lambda s: s.steps >= _MIN_STEPS and s.seconds >= seconds and trial.is_whole(s))
        if span.ended_epoch:
            # Each epoch starts with an empty queue, which counts when they are this short.
            span = _Span()
            while span.seconds < seconds:
                trial.take(lambda _: False, span)
    return Throughput(span.samples / span.seconds, span.waited / span.seconds, trial.start_seconds)


class _Trial:
    def __init__(self, workload: Workload, loader: Loader, batches: Iterator[Batch]) -> None:
        self._workload, self._manager, self._batches = workload, worker_manager_of(loader), batches
        self.start_seconds = 0.0

    @property
    def _workers(self) -> int:
        return len(self._manager.pool.workers)

    def warm_up(self, setting: Setting, seconds: float) -> _Span:
        """Step until the queue is as it will stay: full if the workers keep up, and otherwise empty."""
        self.start_seconds = self.take(self._all_ready).seconds
        min_steps, workers = _MIN_STEPS if setting.num_workers == "auto" else 1, -1

        def is_past_queue(span: _Span) -> bool:
            return span.steps >= self._workers * setting.prefetch_factor

        # `auto` adds workers once it has timed a few batches.
        while workers < self._workers:
            workers = self._workers
            while not self._all_ready():
                self.start_seconds += self.take(self._all_ready).seconds
            span = self.take(lambda s: s.steps >= min_steps and (is_past_queue(s) or s.seconds > seconds))
        if span.ended_epoch or not workers or self._keeps_up(span):
            return span
        span = self.take(is_past_queue, trains=False)
        return span if span.ended_epoch else self.take(self.is_whole)

    def is_whole(self, span: _Span) -> bool:
        """Whether the span has whole rounds of the workers. Part of one would miss the wait for the next."""
        return not self._workers or span.steps % self._workers == 0 or self._keeps_up(span)

    def _keeps_up(self, span: _Span) -> bool:
        return self._manager.load_times.cost * span.steps < (span.seconds - span.waited) * self._workers

    def _all_ready(self, *_: _Span) -> bool:
        """Whether all workers have started. `auto` loads in this process meanwhile, so a batch can't tell."""
        return all(worker.ready for worker in self._manager.pool.workers)

    def take(
        self, is_enough: Callable[[_Span], bool], so_far: _Span | None = None, trains: bool = True
    ) -> _Span:
        """Step until `is_enough`, or until the epoch ends."""
        span, use = so_far or _Span(), self._workload.step if trains else list

        def timed(micro_batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
            asked = time.perf_counter()
            for part in micro_batches:
                span.waited += time.perf_counter() - asked
                yield part
                asked = time.perf_counter()

        began = time.perf_counter() - span.seconds
        while True:
            asked = time.perf_counter()
            batch = next(self._batches)
            span.waited += time.perf_counter() - asked
            if batch:
                use(timed(batch[1]))
                span.steps, span.samples = span.steps + 1, span.samples + batch[0]
            span.seconds, span.ended_epoch = time.perf_counter() - began, batch is None
            if span.ended_epoch or is_enough(span):
                wait_for(self._workload.device)
                span.seconds = time.perf_counter() - began
                return span


# Searching


def worker_counts(cpus: int, is_stream: bool, shares_machine: bool) -> list[int]:
    """The values of `num_workers` to try.

    More than the cores help with a slow disk. Beside other ranks, such a trial would borrow their cores.
    """
    limit = 1 if is_stream else min(MAX_WORKERS, cpus if shares_machine else 8 * cpus)
    return sorted(count for count in {0, 1, 2, 4, 8, 16, 32, cpus - 1, cpus} if count <= limit)


class Search:
    """Finds the fastest `Setting` in a limited time: workers, then preload, prefetch and pinning."""

    def __init__(
        self,
        measure: Callable[[Setting], Throughput],
        present: Setting,
        counts: Sequence[int],
        cpus: int,
        can_preload: bool,
        can_pin: bool,
    ) -> None:
        self.present = _plain(present)
        self.paces: dict[Setting, list[Throughput]] = {}
        self.ran_out_of_time = False
        self._measure, self._counts, self._cpus = measure, counts, cpus
        self._can_preload, self._can_pin = can_preload, can_pin
        self._began, self._share = time.monotonic(), 0.0

    def run(self) -> None:
        self._repeat(self.present)
        usual = Setting(0, pin_memory=self.present.pin_memory)
        self._share = 0.4 if self._can_preload else 0.6
        self._climb(usual)
        self._share = 0.65
        if self._can_preload:
            self._climb(usual._replace(preload=True))
        self._share = 0.8
        for factor in 4, 8:
            leader = self._ranked()[0]
            if leader.prefetch_factor * 2 >= factor and self.pace(leader).wait_share > _TIE:
                self._try(leader._replace(prefetch_factor=factor))
        if self._can_pin:
            self._switch_pinning(self.best)
        self._share = 1.0
        self._repeat_close_ones()

    def pace(self, setting: Setting) -> Throughput:
        """The median of its trials."""
        return Throughput(*map(median, zip(*self.paces[setting], strict=True)))

    def rate(self, setting: Setting) -> float:
        return self.pace(setting).samples_per_second

    @property
    def best(self) -> Setting:
        """The fastest setting. On a tie, the present one, or else the one that takes least memory."""
        tied = self._within(_TIE)
        return self.present if self.present in tied else min(tied, key=_cost)

    def _climb(self, alone: Setting) -> None:
        """Try worker counts: from the one that should just keep up, upwards while it helps, then down."""
        if not self._try(alone) or (waiting := self.pace(alone).wait_share) < _TIE:
            return
        ladder = [alone._replace(num_workers=count) for count in self._counts]
        needed = min(self._cpus, math.ceil(waiting / max(1 - waiting, 1e-3)))
        first = next((n for n, count in enumerate(self._counts) if count >= needed), len(ladder) - 1)
        highest, misses = self.rate(alone), 0
        for setting in ladder[first:]:
            if not self._try(setting):
                return
            misses = 0 if self.rate(setting) > highest * (1 + _TIE) else misses + 1
            highest = max(highest, self.rate(setting))
            # One miss may be noise.
            if misses == 2 or self.pace(setting).wait_share < _TIE:
                break
        for above, setting in zip(ladder[first:1:-1], ladder[first - 1 : 0 : -1], strict=False):
            if self.rate(above) < highest * (1 - _CLOSE) and self.pace(above).wait_share > _CLOSE:
                return
            if not self._try(setting):
                return
            highest = max(highest, self.rate(setting))

    def _switch_pinning(self, leader: Setting) -> None:
        other = leader._replace(pin_memory=not leader.pin_memory)
        if self._try(other) and self.pace(other).wait_share > self.pace(leader).wait_share + _TIE:
            # The step has become quicker, and now needs more workers.
            self._climb(Setting(0, pin_memory=other.pin_memory, preload=other.preload))

    def _repeat_close_ones(self) -> None:
        """Repeat the best in turns, so that a machine that slows or a cache that warms favours none."""
        while True:
            close = self._within(_CLOSE)
            contenders = [*close[:_MAX_CONTENDERS], self.best, *({self.present} & set(close))]
            # The gain over a present setting that is far behind needs no third look, but it came first.
            wanted = {self.present: 2}
            repeats = REPEATS
            if any(map(self._is_noisy, contenders)):
                # One unlucky trial may have put the quickest behind.
                wanted |= dict.fromkeys(self._within(2 * _CLOSE)[: 2 * _MAX_CONTENDERS], 2)
                repeats = 2 * REPEATS + 1 if len(close) > 1 else REPEATS
            wanted |= dict.fromkeys(contenders, repeats)
            due = [setting for setting, trials in wanted.items() if len(self.paces[setting]) < trials]
            if not due or not self._has_time():
                return
            self._repeat(min(due, key=lambda setting: len(self.paces[setting])))

    def _is_noisy(self, setting: Setting) -> bool:
        rates = [pace.samples_per_second for pace in self.paces[setting]]
        return max(rates) > min(rates) * (1 + 2 * _TIE)

    def _ranked(self) -> list[Setting]:
        return sorted(self.paces, key=self.rate, reverse=True)

    def _within(self, margin: float) -> list[Setting]:
        ranked = self._ranked()
        return [setting for setting in ranked if self.rate(setting) >= self.rate(ranked[0]) * (1 - margin)]

    def _try(self, setting: Setting) -> bool:
        """Measure a setting if it is new and there is time. Return whether it has been measured."""
        setting = _plain(setting)
        if setting not in self.paces and self._has_time():
            self._repeat(setting)
        return setting in self.paces

    def _repeat(self, setting: Setting) -> None:
        pace = self._measure(setting)
        self.paces.setdefault(setting, []).append(pace)

    def _has_time(self) -> bool:
        is_late = time.monotonic() - self._began > SEARCH_SECONDS * self._share
        self.ran_out_of_time |= is_late
        return not is_late


def _plain(setting: Setting) -> Setting:
    """Without workers, nothing is prefetched."""
    return setting if setting.num_workers else setting._replace(prefetch_factor=2)


def _cost(setting: Setting) -> tuple[bool, float, int, bool]:
    workers = math.inf if setting.num_workers == "auto" else setting.num_workers
    return setting.preload, workers, setting.prefetch_factor, setting.pin_memory


# Writing the result to the config


def _changes_to(name: str, best: Mapping[str, Value]) -> dict[str, Value]:
    """The tuned values that differ from those of the file and what it extends, without overrides."""
    layers = Layers()
    layers.add_file(find_config(name))
    block = lookup(layers.data, _BLOCK)
    now = {**OsSettings().model_dump(), **(block if isinstance(block, dict) else {})}
    return {
        key: value
        for key, value in best.items()
        if _DEFAULTS_IN_EFFECT.get((key, now[key]), now[key]) != value
    }


def _as_yaml(values: Mapping[str, Value]) -> str:
    headings = [f"{'  ' * depth}{key}:" for depth, key in enumerate(_BLOCK)]
    return "\n".join(
        [*headings, *(f"      {key}: {format_yaml_value(value)}" for key, value in values.items())]
    )


def keep(name: str, values: Mapping[str, Value]) -> str:
    """Write the values to the config file, and return what to tell the user."""
    file = find_config(name)
    if _is_shipped(name, file):
        hint = f"Put these lines in a file of your own:\n\nextends: {file.stem}\n{_as_yaml(values)}"
        return f"{name} came with Crosstrain, so it was left as it is. {hint}"
    try:
        write_settings(file, _BLOCK, values)
    except (InputError, RunError) as error:
        raise RunError(f"{error}\nSet these yourself:\n\n{_as_yaml(values)}") from None
    return f"Wrote to {file}:\n\n{_as_yaml(values)}"


def _hiding_overrides(config: Config, best: Mapping[str, Value]) -> list[str]:
    """The command-line overrides that would hide a tuned value."""
    here, origins = config.training.platform_settings.here, config._origins.known
    hidden = (origins.get((*_BLOCK, key)) for key, value in best.items() if getattr(here, key) != value)
    return list(dict.fromkeys(origin.argument for origin in hidden if origin and origin.argument))


def _is_shipped(name: str, file: Path) -> bool:
    """In a checkout or a project, configs/ is the user's, unless a bare name led there from elsewhere."""
    is_installed = SHIPPED.name != "configs"
    from_elsewhere = file.is_absolute() and Path(name).name == name
    return file.resolve().parent == SHIPPED.resolve() and (is_installed or from_elsewhere)


# Output


def _heading(workload: Workload) -> str:
    config = workload.config
    how = f"{workload.device.type}, {config.training.precision}, {config.run.threads} thread(s)"
    line = f"Profiling batches of {config.training.batch_size:,} on {how}."
    if workload.processes > 1:
        line += (
            f" That is the share of one of {workload.processes} processes; exchanging gradients is left out."
        )
    return line


def _cost_lines(costs: Costs, on_cuda: bool) -> list[str]:
    total = sum(costs.stages.values())
    stages = [
        (
            "transform " * (stage.kind == "transform") + stage.name,
            f"{seconds * 1e3:,.2f}",
            f"{seconds / total:.0%}",
        )
        for stage, seconds in costs.stages.items()
    ]
    loading = {stage: seconds for stage, seconds in costs.stages.items() if stage.kind != "step"}
    slowest = max(loading, key=loading.__getitem__)
    operators = [(one.name, f"{one.seconds * 1e3:,.2f}", f"{one.calls:,.0f}") for one in costs.operators]
    return [
        f"One batch with no workers (the mean of {costs.steps}):",
        *_table([("stage", "ms", "share"), *stages, ("total", f"{total * 1e3:,.2f}", "")]),
        f"Loading takes {sum(loading.values()) / total:.0%} of that. Its slowest stage is {slowest.name}.",
        "",
        f"Top operators, by their own time on the {'GPU' if on_cuda else 'CPU'} in one step:",
        *_table([("operator", "ms", "calls"), *operators]),
    ]


def _speed_line(setting: Setting, pace: Throughput) -> str:
    speed = (
        f"{pace.samples_per_second:,.0f} samples a second, waiting for data {pace.wait_share:.0%} of the time"
    )
    return f"With num_workers: {setting.num_workers}, as now set: {speed}."


def _search_lines(search: Search, workload: Workload) -> list[str]:
    left_out = {"pin_memory": not workload.can_pin, "preload": workload.why_no_preload}
    keys = [key for key in Setting._fields if not left_out.get(key)]
    rows = [(*keys, "samples/s", "spread", "waiting", "start", "trials", "")]
    for setting in sorted(search.paces, key=search.rate, reverse=True):
        pace, rates = search.pace(setting), [one.samples_per_second for one in search.paces[setting]]
        cells = {key: format_yaml_value(value) for key, value in setting._asdict().items()}
        cells |= {} if setting.num_workers else {"prefetch_factor": "-"}
        spread = f"{(max(rates) - min(rates)) / pace.samples_per_second:.0%}" if rates[1:] else "-"
        marks = ", ".join(["best"] * (setting == search.best) + ["present"] * (setting == search.present))
        figures = f"{pace.samples_per_second:,.0f}", spread, f"{pace.wait_share:.0%}"
        rows.append(
            (*map(cells.__getitem__, keys), *figures, f"{pace.start_seconds:.1f} s", str(len(rates)), marks)
        )
    lines = _table(rows)
    if not workload.can_pin:
        lines.append("pin_memory was not tried: it applies only to CUDA.")
    if workload.why_no_preload:
        lines.append(f"preload was not tried: {workload.why_no_preload}.")
    if search.ran_out_of_time:
        lines.append("Time ran out, so some settings were tried less often than planned, or not at all.")
    if search.best == search.present:
        return [*lines, "The present settings are as quick as any that were tried."]
    named = ", ".join(f"{key}: {format_yaml_value(getattr(search.best, key))}" for key in keys)
    gain = search.rate(search.best) / search.rate(search.present)
    return [*lines, f"Best: {named}. That is {gain:.2f} times as quick as the present settings."]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    cut = [[cell[:_WIDEST_CELL] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cut, strict=True)]
    return [
        "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cut
    ]
