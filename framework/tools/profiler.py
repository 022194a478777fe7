"""Runs training steps outside a run, and times each of their stages, for `crosstrain profile`."""

import os
import shutil
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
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
from framework.data.batching import GivenBatchSampler, GlobalBatchSampler, MicroBatch
from framework.data.dataset import BuiltInDataset, check_memory_for_preload, has_files, preloaded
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
from framework.engine.prefetch import BatchPrefetcher, DeviceLoader, empty_epoch_error
from framework.engine.trainer import StepResult, Trainer
from framework.host.errors import InputError, each_warning_once
from framework.host.files import write_atomically
from framework.host.processes import StopSignals
from framework.host.resources import record_spans
from framework.loader.tree import CONTAINERS, MAX_STRUCTURE_ENTRIES, children_of, entry_count
from framework.runs.build import build_trainer
from framework.runs.loaders import copies_preloaded, device_loader, source_of

# A batch's size and its micro-batches. None marks the end of an epoch.
Batch = tuple[int, Iterator[MicroBatch]] | None
# Where a transform is: a list or a dict, the key in it, and the name to show.
_Place = tuple[Any, int | str, str]

# A trial of `preload` holds as many batches as can be read in this time.
SECONDS_TO_PRELOAD = 5.0
_MIN_BATCHES_PRELOADED = 8
# For each phase of a profile: the most steps, and the seconds after which no more begin.
WARM_UP, TIMED, TRACED = (3, 3.0), (30, 3.0), (3, 2.0)
_MAX_OBJECTS_SEARCHED = 20_000
_TOP_OPERATORS = 10
_TRACE_FORMAT = 1


class Setting(NamedTuple):
    """The loader settings to try, by their names in `platform_settings`."""

    num_workers: int | Literal["auto"]
    prefetch_factor: int = 2
    pin_memory: bool = False
    preload: bool = False


class Workload:
    """A config's model and data, ready to be stepped under any `Setting`. Nothing is logged or saved."""

    def __init__(self, trainer: Trainer, source: DataSplits, processes: int, preload: bool) -> None:
        self.trainer, self.source, self.processes = trainer, source, processes
        self.config, self.device = trainer.run.config, trainer.run.device
        self.can_pin = self.device.type == "cuda"
        # The settings that have no effect here, each with the reason.
        self.untunable = {} if self.can_pin else {"pin_memory": "it applies only to CUDA"}
        if reason := self._why_no_preload():
            self.untunable["preload"] = reason
        here = self.config.training.platform_settings.here
        self.present = Setting(
            here.num_workers,
            2 if here.prefetch_factor is None else max(1, here.prefetch_factor),
            self.can_pin and here.pin_memory is not False,
            preload and "preload" not in self.untunable,
        )
        self._steps, self._trials = count(), count(1)

    def step(self, micro_batches: Iterator[MicroBatch]) -> None:
        # A schedule has no rate beyond the run's last step.
        number = next(self._steps) % (self.trainer.run.total_steps or 2**62)
        self.trainer.start_step(number, micro_batches)
        if self.trainer.finish_step(RunningMeans()) is StepResult.UPDATED and self.trainer.state.average:
            self.trainer.state.average.update(number + 1)

    @contextmanager
    def batches(self, setting: Setting) -> Iterator[tuple[DeviceLoader, Iterator[Batch]]]:
        """Yield a new loader, and an endless iterator over its batches."""
        source, start = self._preloaded if setting.preload else (self.source, 0)
        # Each trial has its own epoch's order, or it would find its files in the page cache.
        epochs = repeat(1) if start else count(next(self._trials))
        with closing(self._loader(source, setting)) as loader:
            yield loader, _endless(BatchPrefetcher(loader, self.trainer.ranks), epochs, start)

    def _loader(self, source: DataSplits, setting: Setting) -> DeviceLoader:
        config = self.config.model_copy(deep=True)
        for key, value in setting._asdict().items():
            setattr(config.training.platform_settings.here, key, value)
        loader = device_loader(config, source, "train", self.trainer.loaders["train"].transform)
        if isinstance(loader.sampler, GivenBatchSampler):
            loader.sampler.one_in = self.processes
        return loader

    def _why_no_preload(self) -> str | None:
        if not has_files(self.source.splits["train"]):
            return "it applies only to a built-in source's image files and arrays"
        with_workers = self.config.training.platform_settings.here.model_copy(update={"num_workers": 1})
        try:
            check_memory_for_preload(self.source.splits, copies_preloaded(with_workers))
        except MemoryError as error:
            return str(error)
        return None

    @cached_property
    def _preloaded(self) -> tuple[DataSplits, int]:
        """Preload as many of epoch 1's last batches as take a few seconds. Also give their position."""
        train, sampler = self.source.splits["train"], self._loader(self.source, Setting(0)).sampler
        assert isinstance(sampler, GlobalBatchSampler)
        order = np.concatenate([micro_batch.indices for micro_batch in sampler])
        size, start = self.config.training.batch_size, 0
        if isinstance(train.inputs, ImageFiles):
            began = time.perf_counter()
            preloaded({"train": train.subset(order[:size])})
            batches = max(_MIN_BATCHES_PRELOADED, int(SECONDS_TO_PRELOAD / (time.perf_counter() - began)))
            start = max(0, len(order) // size - batches) * size
        held = preloaded({"train": train.subset(order[start:]) if start else train})["train"]
        return DataSplits({"train": replace(train, inputs=held.inputs)}), start


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def _endless(prefetcher: BatchPrefetcher, epochs: Iterator[int], start: int) -> Iterator[Batch]:
    for epoch in epochs:
        batch = None
        for batch in prefetcher.batches(epoch, start):
            yield batch
        if batch is None:
            raise empty_epoch_error(epoch)
        yield None


@contextmanager
def workload_of(config: Config) -> Iterator[Workload]:
    """Build a config's workload. For several processes it is one's share of the batch, cores and memory."""
    if is_launched():
        raise InputError("profile runs in one process. Start it without torchrun, and set run.processes.")
    with ExitStack() as held:
        held.enter_context(locate_setting_errors(config))
        held.enter_context(each_warning_once(set()))
        signals = held.enter_context(StopSignals())
        local = choose_processes(config.run)
        held.enter_context(_as_one_of(local))
        config = config.model_copy(deep=True)
        run, training, here = config.run, config.training, config.training.platform_settings.here
        ranks = held.enter_context(join_ranks(run))
        run.threads = threads = choose_threads(run)
        training.precision = choose_precision(training.precision, ranks.device)
        training.batch_size = -(-training.batch_size // (local * run.nodes))
        if shards := config.data.stream_shards:
            config.data.stream_shards = -(-shards // (local * run.nodes))
        config.callbacks, preload, here.preload = [], here.preload, False
        held.enter_context(torch_settings(threads, run.deterministic, not config.data.is_callable))
        held.enter_context(explain_gpu_errors(config, BEFORE_TRAINING))
        source = source_of(config)
        # Nothing is written to the folder, as nothing is logged or saved.
        trainer = build_trainer(config, source, Path(), ranks, [], signals, None)
        held.enter_context(tf32_flags(training.precision))
        out_of_memory = out_of_memory_hint(config, ranks.size, can_accumulate=not trainer.task_members.step)
        held.enter_context(explain_gpu_errors(config, out_of_memory))
        yield Workload(trainer, source, local * run.nodes, preload)


@contextmanager
def _as_one_of(processes: int) -> Iterator[None]:
    """Set LOCAL_WORLD_SIZE as a launcher would, so that only a share of the cores and memory is counted."""
    before = os.environ.get("LOCAL_WORLD_SIZE")
    os.environ["LOCAL_WORLD_SIZE"] = str(processes)
    try:
        yield
    finally:
        del os.environ["LOCAL_WORLD_SIZE"]
        os.environ.update({} if before is None else {"LOCAL_WORLD_SIZE": before})


# Timing the stages


class Stage(NamedTuple):
    # "reading", "transform", "collation" or "step".
    kind: str
    name: str


# The order in which a batch goes through the stages. The names are those of the calls of `span`.
_KINDS = "reading", "transform", "collation", "step"
_READING, _OTHER = Stage("reading", "reading"), Stage("step", "checks and the rest")
_STEP = (
    *(Stage("step", name) for name in ("transfer", "device transform", "forward", "backward", "optimiser")),
    _OTHER,
)


class _Clock:
    """Adds up the time of each stage, without that of the stages inside it."""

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
    """Time each stage of a step with no workers, then trace a few steps with torch.profiler."""
    clock, on_cuda = _Clock(workload.device), workload.device.type == "cuda"
    setting = workload.present._replace(num_workers=0)
    with workload.batches(setting) as (loader, batches), _timing(loader.dataset, clock):
        _run(workload, batches, clock, *WARM_UP)
        clock.seconds = dict.fromkeys(clock.seconds, 0.0)
        steps = _run(workload, batches, clock, *TIMED)
        means = {stage: seconds / steps for stage, seconds in clock.seconds.items() if seconds}
        clock.is_tracing = True
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_cuda]
        # Above all its levels: it logs each start and stop, and an error where there is no GPU.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with profile(activities=activities, acc_events=True) as profiler:
            profiler.add_metadata_json("format", str(_TRACE_FORMAT))
            traced = _run(workload, batches, clock, *TRACED)
            wait_for(workload.device)
    order = sorted(means, key=lambda one: (_KINDS.index(one.kind), one in _STEP and _STEP.index(one)))
    operators = _operators(profiler.key_averages(), {stage.name for stage in clock.seconds}, traced, on_cuda)
    return Costs(steps, {stage: means[stage] for stage in order}, operators, profiler)


def _run(workload: Workload, batches: Iterator[Batch], clock: _Clock, max_steps: int, seconds: float) -> int:
    def timed(micro_batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        while part := clock.run(_READING, next, micro_batches, None):
            yield part

    steps, began = 0, time.perf_counter()
    # The second step is the first that is typical.
    while steps < 2 or (steps < max_steps and time.perf_counter() - began < seconds):
        if batch := clock.run(_READING, next, batches):
            clock.run(_OTHER, workload.step, timed(batch[1]))
            steps += 1
    return steps


def _operators(events: Any, ours: set[str], steps: int, on_cuda: bool) -> list[Operator]:
    found = []
    for event in events:
        is_wrapper = event.key in ours or event.key.startswith(("Optimizer.", "autograd::engine"))
        # A kernel's time is also that of the operator that launched it.
        if event.device_type.name == "CPU" and not is_wrapper:
            microseconds = event.self_device_time_total if on_cuda else event.self_cpu_time_total
            found.append(Operator(event.key, microseconds / 1e6 / steps, event.count / steps))
    return sorted(found, key=lambda operator: operator.seconds, reverse=True)[:_TOP_OPERATORS]


def write_trace(costs: Costs, path: Path) -> None:
    """Go through a temporary file: torch only logs a failure, and can't take long Windows paths."""
    with tempfile.TemporaryDirectory() as folder:
        costs.profiler.export_chrome_trace(str(written := Path(folder, "trace.json")))
        with written.open("rb") as source, write_atomically(path) as file:
            shutil.copyfileobj(source, file)


# Timing the user's transforms


class _Timed:
    """Wraps a transform to time it. A dataset that looks at it still sees the transform."""

    def __init__(self, clock: _Clock, stage: Stage, function: Any) -> None:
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
def _timing(split: Any, clock: _Clock) -> Iterator[None]:
    """Time our own spans, and the user's transforms. `split` is the dataset of a loader with no workers."""
    names = Counter[str]()
    with ExitStack() as undo, record_spans(clock.span):
        for holder, key, name in _transforms_in(split.dataset):
            names[name] += 1
            stage = Stage("transform", name if names[name] == 1 else f"{name} ({names[name]})")
            undo.callback(holder.__setitem__, key, holder[key])
            holder[key] = _Timed(clock, stage, holder[key])
        yield


def _transforms_in(dataset: Any) -> Iterator[_Place]:
    """The user's transforms: those of each Compose in reach, and the callables that any dataset holds."""
    if isinstance(dataset, BuiltInDataset):
        assert dataset.augmentation
        for number, setting in enumerate(dataset.augmentation.settings.transforms):
            yield dataset.augmentation.transforms, number, setting.name.rpartition(":")[2]
        return
    for value in _reachable(dataset):
        if _is_compose(value) and isinstance(value.transforms, list):
            yield from _transforms_in_list(value.transforms)
        elif (value is dataset or _is_dataset(value)) and hasattr(value, "__dict__"):
            for name, held in list(vars(value).items()):
                if type(held) is list and len(held) <= MAX_STRUCTURE_ENTRIES:
                    yield from _transforms_in_list(held)
                # The `loader` of torchvision's folder datasets opens the file, so it counts as reading.
                elif _is_transform(held) and name != "loader":
                    # `__dict__` can be set on a frozen dataclass and on a module too.
                    yield vars(value), name, _name_of(held, name)


def _transforms_in_list(members: list[Any]) -> Iterator[_Place]:
    for number, member in enumerate(members):
        if _is_transform(member):
            yield members, number, _name_of(member, f"lambda at place {number + 1}")


def _reachable(root: Any) -> list[Any]:
    found, waiting = {id(root): root}, deque([root])
    while waiting and len(found) < _MAX_OBJECTS_SEARCHED:
        value = waiting.popleft()
        for _, part in children_of(value) if entry_count(value) <= MAX_STRUCTURE_ENTRIES else ():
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
