"""Times each stage of a training step."""

import logging
import os
import shutil
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count, repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import Dataset

from framework.config.load import locate_setting_errors
from framework.config.schema import Config
from framework.data.batching import GlobalBatchSampler, MicroBatch
from framework.data.dataset import BuiltInDataset, check_room, has_files, preloaded
from framework.data.image_files import ImageFiles
from framework.data.source import DataSplits
from framework.engine.devices import (
    BEFORE_TRAINING,
    choose_processes,
    choose_threads,
    explain_gpu_errors,
    out_of_memory_hint,
    torch_settings,
)
from framework.engine.distributed import is_launched, join_ranks
from framework.engine.evaluator import RunningMeans
from framework.engine.precision import choose_precision, tf32_flags
from framework.engine.prefetch import BatchPrefetcher
from framework.engine.trainer import Trainer
from framework.host.errors import InputError, SettingError
from framework.host.files import write_atomically
from framework.host.processes import StopSignals
from framework.host.resources import record_spans
from framework.loader.dataloader import PlatformAgnosticDataLoader
from framework.loader.tree import CONTAINERS, LONG, children_of, entry_count
from framework.runs.build import build_trainer, copies_preloaded, loader_arguments, source_of

SECONDS_TO_PRELOAD = 5.0
LEAST_BATCHES_PRELOADED = 8
Loader = PlatformAgnosticDataLoader[MicroBatch]
# Its samples and its shards. None marks the end of an epoch.
Batch = tuple[int, Iterator[MicroBatch]] | None

MOST_PARTS = 20_000

FORMAT = 1
# The most steps, and the seconds after which no more begin.
WARM_UP, TIMED, TRACED = (3, 3.0), (30, 3.0), (3, 2.0)
TOP_OPERATORS = 10
_KINDS = ("reading", "transform", "collation", "step")


class Setting(NamedTuple):
    """By the names of `platform_settings`."""

    num_workers: int | Literal["auto"]
    prefetch_factor: int = 2
    pin_memory: bool = False
    preload: bool = False


class Workload:
    def __init__(self, loop: Trainer, source: DataSplits, processes: int, preload: bool) -> None:
        self.loop, self.source, self.processes = loop, source, processes
        self.config, self.device = loop.run.config, loop.run.device
        self.can_pin = self.device.type == "cuda"
        self.why_no_preload = self._why_no_preload()
        here = self.config.training.platform_settings.here
        self.present = Setting(
            here.num_workers,
            2 if here.prefetch_factor is None else max(1, here.prefetch_factor),
            self.can_pin and here.pin_memory is not False,
            preload and not self.why_no_preload,
        )
        self._steps, self._trials = count(), count(1)
        # The data in memory, and the position in epoch 1 from which it is held.
        self._preloaded: tuple[DataSplits, int] | None = None

    def step(self, parts: Iterator[MicroBatch]) -> None:
        # A schedule has no rate beyond the run's last step.
        number = next(self._steps) % (self.loop.run.total_steps or 2**62)
        if self.loop.stepper.step(number, parts, RunningMeans()) and self.loop.average:
            self.loop.average.update(number + 1)

    @contextmanager
    def batches(self, setting: Setting) -> Iterator[tuple[Loader, Iterator[Batch]]]:
        """A new loader, and its batches without end."""
        source, start = self._in_memory() if setting.preload else (self.source, 0)
        # Each trial has its own epoch's order, or it would find its files in the page cache.
        epochs = repeat(1) if start else count(next(self._trials))
        with closing(self._loader(source, setting)) as loader:
            yield loader, _endless(BatchPrefetcher(loader, self.loop.ranks), epochs, start)

    def _loader(self, source: DataSplits, setting: Setting) -> Loader:
        config = self.config.model_copy(deep=True)
        for key, value in setting._asdict().items():
            setattr(config.training.platform_settings.here, key, value)
        return PlatformAgnosticDataLoader(**loader_arguments(config, source, "train", self.can_pin))

    def _why_no_preload(self) -> str | None:
        if not has_files(self.source.splits["train"]):
            return "it applies only to a built-in source's image files and arrays"
        with_workers = self.config.training.platform_settings.here.model_copy(update={"num_workers": 1})
        try:
            check_room(self.source.splits, copies_preloaded(with_workers))
        except MemoryError as error:
            return str(error)
        return None

    def _in_memory(self) -> tuple[DataSplits, int]:
        """As many of an epoch's last batches as can be read in a few seconds."""
        if self._preloaded is None:
            train, plan = self.source.splits["train"], self._loader(self.source, Setting(0)).sampler
            assert isinstance(plan, GlobalBatchSampler)
            order, size = np.concatenate([shard.indices for shard in plan]), self.config.training.batch_size
            start = 0
            if isinstance(train.inputs, ImageFiles):
                began = time.perf_counter()
                preloaded({"train": train.subset(order[:size])})
                batches = max(
                    LEAST_BATCHES_PRELOADED, int(SECONDS_TO_PRELOAD / (time.perf_counter() - began))
                )
                start = max(0, len(order) // size - batches) * size
            held = preloaded({"train": train.subset(order[start:]) if start else train})["train"]
            self._preloaded = DataSplits({"train": replace(train, inputs=held.inputs)}), start
        return self._preloaded


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def _endless(feed: BatchPrefetcher, epochs: Iterator[int], start: int) -> Iterator[Batch]:
    for epoch in epochs:
        batch = None
        for batch in feed.batches(epoch, start):
            yield batch
        if batch is None:
            cure = "A stream must start again each time that it is iterated."
            raise SettingError("data.source", f"gave no training samples in epoch {epoch}. {cure}")
        yield None


@contextmanager
def workload_of(config: Config) -> Iterator[Workload]:
    """With several processes, one's share: of each batch, of the cores and of the memory."""
    if is_launched():
        raise InputError("profile runs in one process. Start it without torchrun, and set run.processes.")
    with ExitStack() as held:
        held.enter_context(locate_setting_errors(config))
        held.enter_context(_each_notice_once())
        signals = held.enter_context(StopSignals())
        local = choose_processes(config.run)
        held.enter_context(_as_one_of(local))
        config = config.model_copy(deep=True)
        run, training, here = config.run, config.training, config.training.platform_settings.here
        ranks = held.enter_context(join_ranks(run))
        run.threads = threads = choose_threads(run)
        training.precision = choose_precision(training.precision, ranks.device)
        training.batch_size = -(-training.batch_size // (local * run.nodes))
        config.callbacks, preload, here.preload = [], here.preload, False
        held.enter_context(torch_settings(threads, run.deterministic, ":" not in config.data.source))
        held.enter_context(explain_gpu_errors(config, BEFORE_TRAINING))
        source = source_of(config)
        # Nothing is written to the folder, as nothing is logged or saved.
        loop = build_trainer(config, source, Path(), ranks, [], signals, None)
        held.enter_context(tf32_flags(training.precision))
        out_of_memory = out_of_memory_hint(
            config, ranks.size, can_accumulate=not hasattr(loop.run.task, "step")
        )
        held.enter_context(explain_gpu_errors(config, out_of_memory))
        yield Workload(loop, source, local * run.nodes, preload)


@contextmanager
def _as_one_of(processes: int) -> Iterator[None]:
    """As a launcher tells its ranks, which then count only their share of the cores and memory."""
    before = os.environ.get("LOCAL_WORLD_SIZE")
    os.environ["LOCAL_WORLD_SIZE"] = str(processes)
    try:
        yield
    finally:
        del os.environ["LOCAL_WORLD_SIZE"]
        os.environ.update({} if before is None else {"LOCAL_WORLD_SIZE": before})


@contextmanager
def _each_notice_once() -> Iterator[None]:
    """Each trial's loader would repeat it."""
    log, said = logging.getLogger("crosstrain"), set[Any]()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in said
        said.add(record.getMessage())
        return not known

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


class Stage(NamedTuple):
    # "reading", "transform", "collation" or "step".
    kind: str
    name: str


READING, DECODING = Stage("reading", "reading"), Stage("reading", "decoding")
COLLATION = Stage("collation", "collation")
TRANSFER, FORWARD, BACKWARD, OPTIMISER, OTHER = (
    Stage("step", name) for name in ("transfer", "forward", "backward", "optimiser", "checks and the rest")
)


class Clock:
    """A stage's time leaves out that of the stages inside it."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[Stage, float] = {}
        # Name the stages in torch.profiler's trace, and let the GPU run ahead as it does in training.
        self.is_tracing = False
        self._device = device
        self._inner = 0.0

    @contextmanager
    def span(self, kind: str, name: str) -> Iterator[None]:
        stage, outer, self._inner = Stage(kind, name), self._inner, 0.0
        began = time.perf_counter()
        try:
            with torch.profiler.record_function(name) if self.is_tracing else nullcontext():
                yield
        finally:
            if kind == "step" and not self.is_tracing:
                wait_for(self._device)
            spent = time.perf_counter() - began
            self.seconds[stage] = self.seconds.get(stage, 0.0) + spent - self._inner
            self._inner = outer + spent

    def run(self, stage: Stage, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        with self.span(*stage):
            return function(*args, **named)


class _Timed:
    """Stands in for a callable, which a dataset may also look at."""

    def __init__(self, clock: Clock, stage: Stage, function: Any) -> None:
        self._run, self._function = partial(clock.run, stage, function), function

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self._run(*args, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    __class__ = property(lambda self: type(self._function))

    def __bool__(self) -> bool:
        return bool(self._function)

    def __len__(self) -> int:
        return len(self._function)

    def __getitem__(self, key: Any) -> Any:
        return self._function[key]


@contextmanager
def timing(split: Any, clock: Clock) -> Iterator[None]:
    """Time our own spans, and the user's transforms. `split` is the dataset of a loader with no workers."""
    with ExitStack() as undo, record_spans(clock.span):
        wrapper = _Wrapper(clock, undo)
        if isinstance(split.dataset, BuiltInDataset):
            wrapper.built_in(split.dataset)
        else:
            wrapper.own(split.dataset)
        yield


class _Wrapper:
    def __init__(self, clock: Clock, undo: ExitStack) -> None:
        self._clock, self._undo = clock, undo
        self._names = Counter[str]()

    def attribute(self, holder: Any, name: str, stage: Stage) -> None:
        """Through the __dict__, which a frozen dataclass and a module have too."""
        own = vars(holder)
        self._undo.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name)))
        own[name] = _Timed(self._clock, stage, getattr(holder, name))

    def _item(self, listed: Any, number: int, name: str) -> None:
        self._undo.callback(listed.__setitem__, number, listed[number])
        listed[number] = _Timed(self._clock, self._transform(name), listed[number])

    def _transform(self, name: str) -> Stage:
        self._names[name] += 1
        return Stage("transform", name if self._names[name] == 1 else f"{name} ({self._names[name]})")

    def built_in(self, samples: BuiltInDataset) -> None:
        assert samples.augmentation
        for number, listed in enumerate(samples.augmentation.settings.transforms):
            self._item(samples.augmentation.transforms, number, listed.name.rpartition(":")[2])

    def own(self, dataset: Any) -> None:
        """Every Compose that its code can reach, and the callables that it, or a dataset in it, holds."""
        for value in _reachable(dataset):
            if _is_compose(value) and isinstance(value.transforms, list):
                self._members(value.transforms)
            elif (value is dataset or _is_dataset(value)) and hasattr(value, "__dict__"):
                for name, held in list(vars(value).items()):
                    if type(held) is list and len(held) <= LONG:
                        self._members(held)
                    # That of torchvision's folders opens the file.
                    elif _is_transform(held) and name != "loader":
                        self.attribute(value, name, self._transform(_name_of(held, name)))

    def _members(self, listed: list[Any]) -> None:
        for number, member in enumerate(listed):
            if _is_transform(member):
                self._item(listed, number, _name_of(member, f"lambda at place {number + 1}"))


def _reachable(root: Any) -> list[Any]:
    found, waiting = {id(root): root}, deque([root])
    while waiting and len(found) < MOST_PARTS:
        value = waiting.popleft()
        for _, part in children_of(value) if entry_count(value) <= LONG else ():
            if id(part) not in found:
                found[id(part)] = part
                waiting.append(part)
    return list(found.values())


def _is_compose(value: Any) -> bool:
    """By name, as importing torchvision takes seconds."""
    return any(
        k.__name__ == "Compose" and k.__module__.startswith("torchvision.") for k in type(value).__mro__
    )


def _is_dataset(value: Any) -> bool:
    kind = type(value)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return issubclass(kind, Dataset) or (is_indexed and not issubclass(kind, (type, nn.Module, *CONTAINERS)))


def _is_transform(value: Any) -> bool:
    # torchvision's StandardTransform holds what its dataset holds too.
    is_other = isinstance(value, type | _Timed) or type(value).__name__ == "StandardTransform"
    return callable(value) and not (is_other or _is_compose(value) or _is_dataset(value))


def _name_of(function: Any, otherwise: str) -> str:
    if isinstance(function, partial):
        return _name_of(function.func, otherwise)
    name = getattr(function, "__name__", type(function).__name__)
    return otherwise if name == "<lambda>" else str(name)


_STEP = (TRANSFER, FORWARD, BACKWARD, OPTIMISER, OTHER)


class Operator(NamedTuple):
    name: str
    # For one step, without the operators that it calls. On CUDA, the GPU's time.
    seconds: float
    calls: float


class Costs(NamedTuple):
    steps: int
    # The mean for one step, in the order that a batch goes through them.
    stages: dict[Stage, float]
    operators: list[Operator]
    profiler: profile


def costs_of(workload: Workload) -> Costs:
    clock, on_cuda = Clock(workload.device), workload.device.type == "cuda"
    setting = workload.present._replace(num_workers=0)
    with workload.batches(setting) as (loader, batches), timing(loader.dataset, clock):
        _run(workload, batches, clock, *WARM_UP)
        clock.seconds = dict.fromkeys(clock.seconds, 0.0)
        steps = _run(workload, batches, clock, *TIMED)
        means = {stage: seconds / steps for stage, seconds in clock.seconds.items() if seconds}
        clock.is_tracing = True
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_cuda]
        # Above all its levels: it logs each start and stop, and an error where there is no GPU.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with profile(activities=activities, acc_events=True) as profiler:
            profiler.add_metadata_json("format", str(FORMAT))
            traced = _run(workload, batches, clock, *TRACED)
            wait_for(workload.device)
    order = sorted(means, key=lambda one: (_KINDS.index(one.kind), one in _STEP and _STEP.index(one)))
    operators = _operators(profiler.key_averages(), {stage.name for stage in clock.seconds}, traced, on_cuda)
    return Costs(steps, {stage: means[stage] for stage in order}, operators, profiler)


def _run(workload: Workload, batches: Iterator[Batch], clock: Clock, most: int, seconds: float) -> int:
    def timed(parts: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        while part := clock.run(READING, next, parts, None):
            yield part

    steps, began = 0, time.perf_counter()
    # The second step is the first that is typical.
    while steps < 2 or (steps < most and time.perf_counter() - began < seconds):
        if batch := clock.run(READING, next, batches):
            clock.run(OTHER, workload.step, timed(batch[1]))
            steps += 1
    return steps


def _operators(events: Any, ours: set[str], steps: int, on_cuda: bool) -> list[Operator]:
    found = [
        Operator(
            event.key,
            (event.self_device_time_total if on_cuda else event.self_cpu_time_total) / 1e6 / steps,
            event.count / steps,
        )
        for event in events
        # A kernel's time is also that of the operator that launched it.
        if event.device_type.name == "CPU" and event.key not in ours
        if not event.key.startswith(("Optimizer.", "autograd::engine"))
    ]
    return sorted(found, key=lambda operator: operator.seconds, reverse=True)[:TOP_OPERATORS]


def write_trace(costs: Costs, path: Path) -> None:
    """torch's writer only logs a failure, and knows nothing of Windows' long paths."""
    with tempfile.TemporaryDirectory() as folder:
        costs.profiler.export_chrome_trace(str(written := Path(folder, "trace.json")))
        with written.open("rb") as source, write_atomically(path) as file:
            shutil.copyfileobj(source, file)
