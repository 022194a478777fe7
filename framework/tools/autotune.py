"""`crosstrain profile`: prints what a step costs, and searches for the fastest loader settings."""

import logging
import math
import sys
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

from torch.utils.data import IterableDataset

from framework.config.edit import Value, format_yaml_value, write_settings
from framework.config.fields import KeyPath, lookup
from framework.config.layers import SHIPPED, Layers, find_config
from framework.config.schema import Config, OsSettings
from framework.engine.prefetch import DeviceLoader
from framework.host.errors import InputError, RunError
from framework.host.resources import cpus_per_rank, local_ranks
from framework.host.system import os_name
from framework.host.terminal import ProgressLine
from framework.loader.dataloader import worker_manager_of
from framework.report.console import align_columns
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

T = TypeVar("T")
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
        lines = _search_lines(search, workload) if search else _present_speed_lines(workload)
        costs = costs_of(workload)
        _print("", *_cost_lines(costs, workload.can_pin), *_write_trace(costs), "", *lines)
    if not search:
        return
    # A setting that has no effect here keeps its value, which another machine may need.
    best = {key: value for key, value in search.best._asdict().items() if key not in workload.untunable}
    if not search.best.num_workers:
        del best["prefetch_factor"]
    if not (changes := _changes_to(name, best)):
        _print(f"{name} needs no change.")
    elif write:
        _print(write_to_config(name, changes))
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
    shards = workload.config.data.stream_shards
    counts = worker_counts(cpus, is_stream and not shards, shares_machine=local_ranks() > 1)
    counts = sorted({min(count, shards or count) for count in counts})
    with closing(ProgressLine(sys.stderr)) as line:

        def measure(setting: Setting) -> Throughput:
            if line.due:
                done = sum(map(len, search.trials.values()))
                line.show("Tuning", done, None, f"trial {done + 1}, with num_workers: {setting.num_workers}")
            return measure_speed(workload, setting, TRIAL_SECONDS)

        search = Search(measure, workload.present, counts, cpus, workload.untunable)
        search.run()
    return search


def _write_trace(costs: Costs) -> list[str]:
    # A file, which nothing takes for a run.
    path = RUNS / f"profile-{time.strftime('%Y%m%d-%H%M%S')}.json"
    try:
        write_trace(costs, path)
    except (RunError, OSError) as error:
        log.warning("There is no trace: %s", error)
        return []
    hint = "Open it at https://ui.perfetto.dev, or in Chrome at chrome://tracing."
    return [f"Trace: {path.as_posix()}. {hint}"]


def _print(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)


# Measuring one setting


class Throughput(NamedTuple):
    samples_per_second: float
    wait_share: float
    # The seconds until the first step has ended, and all workers are ready.
    start_seconds: float


_Measure = Callable[[Setting], Throughput]


@dataclass
class _Span:
    """The sums over some consecutive steps."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    ended_epoch: bool = False

    def waiting_for(self, items: Iterator[T]) -> Iterator[T]:
        """Yield the items, and add the time that each takes to `waited`."""
        asked = time.perf_counter()
        for item in items:
            self.waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()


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
    def __init__(self, workload: Workload, loader: DeviceLoader, batches: Iterator[Batch]) -> None:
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
        began = time.perf_counter() - span.seconds
        for batch in span.waiting_for(self._batches):
            if batch:
                size, micro_batches = batch
                use(span.waiting_for(micro_batches))
                span.steps, span.samples = span.steps + 1, span.samples + size
            span.seconds, span.ended_epoch = time.perf_counter() - began, batch is None
            if span.ended_epoch or is_enough(span):
                break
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
        self, measure: _Measure, present: Setting, counts: Sequence[int], cpus: int, untunable: Container[str]
    ) -> None:
        self.present = _normalized(present)
        self.trials: dict[Setting, list[Throughput]] = {}
        self.ran_out_of_time = False
        self._measure, self._counts, self._cpus, self._untunable = measure, counts, cpus, untunable
        self._began, self._share = time.monotonic(), 0.0

    def run(self) -> None:
        self._repeat(self.present)
        usual, can_preload = Setting(0, pin_memory=self.present.pin_memory), "preload" not in self._untunable
        self._share = 0.4 if can_preload else 0.6
        self._climb(usual)
        if can_preload:
            self._share = 0.65
            self._climb(usual._replace(preload=True))
        self._share = 0.8
        for factor in 4, 8:
            leader = self.ranked()[0]
            if leader.prefetch_factor * 2 >= factor and self.speed(leader).wait_share > _TIE:
                self._try(leader._replace(prefetch_factor=factor))
        if "pin_memory" not in self._untunable:
            self._switch_pinning(self.best)
        self._share = 1.0
        self._repeat_close_ones()

    def speed(self, setting: Setting) -> Throughput:
        """The median of its trials."""
        return Throughput(*map(median, zip(*self.trials[setting], strict=True)))

    def rate(self, setting: Setting) -> float:
        return self.speed(setting).samples_per_second

    @property
    def best(self) -> Setting:
        """The fastest setting. On a tie, the present one, or else the one that takes least memory."""
        tied = self._within(_TIE)
        return self.present if self.present in tied else min(tied, key=_memory_cost)

    def _climb(self, alone: Setting) -> None:
        """Try worker counts: from the one that should just keep up, upwards while it helps, then down."""
        if not self._try(alone) or (waiting := self.speed(alone).wait_share) < _TIE:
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
            if misses == 2 or self.speed(setting).wait_share < _TIE:
                break
        for above, setting in zip(ladder[first:1:-1], ladder[first - 1 : 0 : -1], strict=False):
            if self.rate(above) < highest * (1 - _CLOSE) and self.speed(above).wait_share > _CLOSE:
                return
            if not self._try(setting):
                return
            highest = max(highest, self.rate(setting))

    def _switch_pinning(self, leader: Setting) -> None:
        other = leader._replace(pin_memory=not leader.pin_memory)
        if self._try(other) and self.speed(other).wait_share > self.speed(leader).wait_share + _TIE:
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
            due = [setting for setting, count in wanted.items() if len(self.trials[setting]) < count]
            if not due or not self._has_time():
                return
            self._repeat(min(due, key=lambda setting: len(self.trials[setting])))

    def _is_noisy(self, setting: Setting) -> bool:
        rates = [speed.samples_per_second for speed in self.trials[setting]]
        return max(rates) > min(rates) * (1 + 2 * _TIE)

    def ranked(self) -> list[Setting]:
        return sorted(self.trials, key=self.rate, reverse=True)

    def _within(self, margin: float) -> list[Setting]:
        ranked = self.ranked()
        return [setting for setting in ranked if self.rate(setting) >= self.rate(ranked[0]) * (1 - margin)]

    def _try(self, setting: Setting) -> bool:
        """Measure a setting if it is new and there is time. Return whether it has been measured."""
        setting = _normalized(setting)
        if setting not in self.trials and self._has_time():
            self._repeat(setting)
        return setting in self.trials

    def _repeat(self, setting: Setting) -> None:
        result = self._measure(setting)
        self.trials.setdefault(setting, []).append(result)

    def _has_time(self) -> bool:
        is_late = time.monotonic() - self._began > SEARCH_SECONDS * self._share
        self.ran_out_of_time |= is_late
        return not is_late


def _normalized(setting: Setting) -> Setting:
    """Without workers, nothing is prefetched."""
    return setting if setting.num_workers else setting._replace(prefetch_factor=2)


def _memory_cost(setting: Setting) -> tuple[bool, float, int, bool]:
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
    settings = [f"      {key}: {format_yaml_value(value)}" for key, value in values.items()]
    return "\n".join(headings + settings)


def write_to_config(name: str, values: Mapping[str, Value]) -> str:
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
    size = (
        f"by {config.data.batch_sampler}"
        if config.data.batch_sampler
        else f"of {config.training.batch_size:,}"
    )
    line = f"Profiling batches {size} on {how}."
    share = f"That is the share of one of {workload.processes} processes; exchanging gradients is left out."
    return f"{line} {share}" if workload.processes > 1 else line


def _cost_lines(costs: Costs, on_cuda: bool) -> list[str]:
    total, stages = sum(costs.stages.values()), []
    for (kind, name), seconds in costs.stages.items():
        label = f"transform {name}" if kind == "transform" else name
        stages.append((label, f"{seconds * 1e3:,.2f}", f"{seconds / total:.0%}"))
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


def _present_speed_lines(workload: Workload) -> list[str]:
    rate, waiting, _ = measure_speed(workload, workload.present, TRIAL_SECONDS)
    speed = f"{rate:,.0f} samples a second, waiting for data {waiting:.0%} of the time"
    hint = "To try other settings, add --tune."
    return [f"With num_workers: {workload.present.num_workers}, as now set: {speed}.", hint]


def _search_lines(search: Search, workload: Workload) -> list[str]:
    keys = [key for key in Setting._fields if key not in workload.untunable]
    rows = [(*keys, "samples/s", "spread", "waiting", "start", "trials", "")]
    for setting in search.ranked():
        rate, waiting, start = search.speed(setting)
        rates = [trial.samples_per_second for trial in search.trials[setting]]
        cells = {key: format_yaml_value(getattr(setting, key)) for key in keys}
        cells |= {} if setting.num_workers else {"prefetch_factor": "-"}
        spread = f"{(max(rates) - min(rates)) / rate:.0%}" if rates[1:] else "-"
        marks = ", ".join(["best"] * (setting == search.best) + ["present"] * (setting == search.present))
        figures = f"{rate:,.0f}", spread, f"{waiting:.0%}", f"{start:.1f} s", str(len(rates))
        rows.append((*cells.values(), *figures, marks))
    lines = _table(rows) + [f"{key} was not tried: {why}." for key, why in workload.untunable.items()]
    if search.ran_out_of_time:
        lines.append("Time ran out, so some settings were tried less often than planned, or not at all.")
    if search.best == search.present:
        return [*lines, "The present settings are as quick as any that were tried."]
    named = ", ".join(f"{key}: {format_yaml_value(getattr(search.best, key))}" for key in keys)
    gain = search.rate(search.best) / search.rate(search.present)
    return [*lines, f"Best: {named}. That is {gain:.2f} times as quick as the present settings."]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    cut = [[cell[:_WIDEST_CELL] for cell in row] for row in rows]
    return [f"  {line}" for line in align_columns(cut)]
