"""A run's real data and step, with no run folder, report or callback."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import count, repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from framework.config.load import placing_faults
from framework.config.schema import Config
from framework.data.image_files import ImageFiles
from framework.data.plan import Plan
from framework.data.preloading import check_room, has_files, preloaded
from framework.data.shards import Part
from framework.data.sources import Source
from framework.engine.devices import choose_processes, choose_threads, torch_settings
from framework.engine.feed import Feed
from framework.engine.gpu_errors import BEFORE_TRAINING, explaining_gpu_errors, in_training
from framework.engine.loop import Loop
from framework.engine.precision import choose_precision, tf32_flags
from framework.engine.ranks import is_launched, join_ranks
from framework.engine.tally import Tally
from framework.host.errors import InputError, SettingError
from framework.host.processes import StopSignals
from framework.loader.loader import PlatformAgnosticDataLoader
from framework.workflows.assemble import assemble
from framework.workflows.loaders import copies_preloaded, loader_arguments, source_of

SECONDS_TO_PRELOAD = 5.0
LEAST_BATCHES_PRELOADED = 8
Loader = PlatformAgnosticDataLoader[Part]
# Its samples and its shards. None marks the end of an epoch.
Batch = tuple[int, Iterator[Part]] | None


class Setting(NamedTuple):
    """By the names of `platform_settings`."""

    num_workers: int | Literal["auto"]
    prefetch_factor: int = 2
    pin_memory: bool = False
    preload: bool = False


class Workload:
    def __init__(self, loop: Loop, source: Source, processes: int, preload: bool) -> None:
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
        self._preloaded: tuple[Source, int] | None = None

    def step(self, parts: Iterator[Part]) -> None:
        # A schedule has no rate beyond the run's last step.
        number = next(self._steps) % (self.loop.run.total_steps or 2**62)
        if self.loop.stepper.step(number, parts, Tally()) and self.loop.average:
            self.loop.average.update(number + 1)

    @contextmanager
    def batches(self, setting: Setting) -> Iterator[tuple[Loader, Iterator[Batch]]]:
        """A new loader, and its batches without end."""
        source, start = self._in_memory() if setting.preload else (self.source, 0)
        # Each trial has its own epoch's order, or it would find its files in the page cache.
        epochs = repeat(1) if start else count(next(self._trials))
        with closing(self._loader(source, setting)) as loader:
            yield loader, _endless(Feed(loader, self.loop.ranks), epochs, start)

    def _loader(self, source: Source, setting: Setting) -> Loader:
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

    def _in_memory(self) -> tuple[Source, int]:
        """As many of an epoch's last batches as can be read in a few seconds."""
        if self._preloaded is None:
            train, plan = self.source.splits["train"], self._loader(self.source, Setting(0)).sampler
            assert isinstance(plan, Plan)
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
            self._preloaded = Source({"train": replace(train, inputs=held.inputs)}), start
        return self._preloaded


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def _endless(feed: Feed, epochs: Iterator[int], start: int) -> Iterator[Batch]:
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
        held.enter_context(placing_faults(config))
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
        held.enter_context(explaining_gpu_errors(config, BEFORE_TRAINING))
        source = source_of(config)
        # Nothing is written to the folder, as nothing is logged or saved.
        loop = assemble(config, source, Path(), ranks, [], signals, None)
        held.enter_context(tf32_flags(training.precision))
        out_of_memory = in_training(config, ranks.size, can_accumulate=not hasattr(loop.run.task, "step"))
        held.enter_context(explaining_gpu_errors(config, out_of_memory))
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
