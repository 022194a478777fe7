"""Memory and time at ten times the shards, and the share of them that each of many machines fetches.

Each figure comes from a fresh process with no workers, as in `scale`. docs/shards.md extrapolates from them.
"""

import ctypes
import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Setup
from benchmarks.loading import our_side
from benchmarks.races.resume import SIDE, samples_of
from benchmarks.races.s3 import shards_config
from benchmarks.races.scale import MAX_ROUNDS, _megabytes, measure
from benchmarks.results import Result, Row, figure
from benchmarks.shard_peers import write_linked
from framework import Config, make_loader
from framework.data.batching import BatchSplit, GlobalBatchSampler
from framework.data.shards.index import INDEX_FILE
from framework.host.system import os_name
from framework.runs.loaders import source_of

PER_SHARD, PHOTOS_PER_SHARD = 1000, 64
MACHINES, GLOBAL_BATCH = 64, 16_384
# "Flat" leaves this much for noise, and "a few dozen bytes" is up to six.
MAX_GROWTH, MAX_BYTES = 1.2, 72


def _root(setup: Setup, kind: str, shards: int) -> Path:
    return setup.scratch / f"{kind}-{shards}"


def _config(setup: Setup, kind: str, shards: int) -> Config:
    config = shards_config(setup, str(_root(setup, kind, shards)))
    config.training.platform_settings.linux.num_workers = 0
    return config


def an_epoch(setup: Setup, shards: int) -> Callable[[], object]:
    def work() -> None:
        with our_side(_config(setup, "photos", shards)) as epoch:
            for _ in epoch():
                pass

    return work


def starting(setup: Setup, shards: int) -> dict[str, float]:
    """The CPU time and the megabytes that a rank needs for its first batch, with val and test held out."""
    found: dict[str, float] = {}
    loaders: list[Any] = []

    def job(setup: Setup, shards: int) -> Callable[[], object]:
        config = _config(setup, "small", shards)
        config.data.val_fraction = config.data.test_fraction = 0.01
        config.data.image_size, config.training.batch_size = 8, 1024
        loaders.clear()
        found["held"] = -_held()

        def work() -> None:
            started = time.process_time()
            loaders.append(make_loader(config))
            next(iter(loaders[-1]))
            found["start"] = time.process_time() - started

        return work

    found["peak"] = measure(job, setup, 2, shards).megabytes
    found["held"] += _held()
    sampler = GlobalBatchSampler(loaders[-1].dataset.dataset, _share(0), 0, None)
    started = time.process_time()
    next(iter(sampler))
    return found | {"order": time.process_time() - started}


def _held() -> float:
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
    return _megabytes()[0]


def _share(machine: int) -> BatchSplit:
    return BatchSplit(GLOBAL_BATCH, True, machine, MACHINES, accumulation_first=True)


def fetched_note(setup: Setup, shards: int) -> str:
    """By the order alone: a machine fetches each shard that it reads from."""
    train, counts = source_of(_config(setup, "small", shards)).splits["train"], []
    sampler = GlobalBatchSampler(train, _share(0), 0, None)
    for machine in range(MACHINES):
        sampler.batch_split = _share(machine)
        rows = train.rows[np.concatenate([request.indices for request in sampler])]
        counts.append(len(np.unique(train.inputs.parts_of(rows))))
    shares = f"{figure(statistics.mean(counts))} in an epoch on average, and at most {max(counts)}"
    return f"Of {shards:,} shards, each of {MACHINES} machines reads {shares}, for {shards / MACHINES:g}."


def race(setup: Setup) -> Result:
    if os_name() != "linux":
        return Result([Row("Ten times the shards", "", fault="it reads memory as only Linux tells it")])
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])

    def in_rounds(work: Callable[..., Any], *arguments: Any) -> list[Any]:
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as process:
            return [process.submit(work, *arguments).result() for _ in range(min(setup.rounds, MAX_ROUNDS))]

    few, many = setup.size(4, 2), setup.size(40, 3)
    for shards in 1, few, many:
        write_linked(_root(setup, "photos", shards), samples_of(setup, PHOTOS_PER_SHARD), shards)
    less, more = ([cost.megabytes for cost in in_rounds(measure, an_epoch, setup, 1, n)] for n in (few, many))
    work = f"An epoch of photographs from {many} shards: memory"
    rows = [Row(work, f"{few} shards", "MB", more, less, ("at most", MAX_GROWTH))]

    few, many, samples = setup.size(640, 4), setup.size(6400, 40), samples_of(setup, PER_SHARD, SIDE)
    for shards in 2, few, many:
        write_linked(_root(setup, "small", shards), samples, shards)
    small, large = (in_rounds(starting, setup, shards) for shards in (few, many))
    work, peer = f"{many * PER_SHARD:,} samples in {many:,} shards", f"{few:,} shards"
    kinds = {
        "start": ("CPU time to the first batch", "s"),
        "order": ("CPU time for an epoch's order", "s"),
        "peak": ("memory at its peak", "MB"),
        "held": ("memory afterwards", "MB"),
    }
    for key, (what, unit) in kinds.items():
        more, less = ([one[key] for one in own] for own in (large, small))
        rows.append(Row(f"{work}: {what}", peer, unit, more, less))
    added = [
        1e6 * (b["held"] - a["held"]) / (many - few) / PER_SHARD for a, b in zip(small, large, strict=True)
    ]
    limit = [MAX_BYTES] * len(added)
    rows.append(Row("Memory held for each added sample", "the limit", "B", added, limit, ("at most", 1)))
    stored = (_root(setup, "small", many) / INDEX_FILE).stat().st_size / many / PER_SHARD
    return Result(rows, [f"{INDEX_FILE} takes {figure(stored)} bytes a sample.", fetched_note(setup, many)])
