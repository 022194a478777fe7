"""Decides how many workers load the batches, or whether the main process does.

With num_workers="auto", the main process starts loading at once and times itself. Workers are started only
if they would be faster, and take over when they are ready. The batches are the same either way.
"""

import gc
import logging
import math
import os
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from framework.host.errors import depth_of_caller
from framework.host.processes import CAN_LIST_HANDLES, open_handles
from framework.host.resources import ThreadTime, available_memory, cpus_per_rank, format_bytes
from framework.host.system import debugger_attached, os_name
from framework.loader.dataset_copies import PickledStructure
from framework.loader.fetch import Fetcher, LoadedBatch
from framework.loader.pickling import LoaderJob, collect_globals
from framework.loader.pool import PendingBatch, Worker, WorkerPool, WorkerRefusal
from framework.loader.rng import isolated
from framework.loader.shared_memory import JobSnapshot
from framework.loader.tree import Child, addresses_in, global_values
from framework.loader.unpicklable import explain_unpicklable

log = logging.getLogger("crosstrain")

MAX_AUTO_WORKERS = 16
# A script may hold a hundred loaders, whose idle workers would use up memory and file descriptors.
MAX_IDLE_WORKERS = 32
# Beyond this many bytes, forking again is better than sending forked workers what they could inherit.
MAX_COPIED_UNDER_FORK = 2**28

# What it costs the main process to request a batch and receive it, as measured on small batches.
_RECEIVE_SECONDS = 0.0004
# With less loading than this, in all or for each step, starting workers does not pay.
_MIN_WORK_SECONDS = 0.25
_MIN_FRACTION_OF_STEP = 0.01
_HEADROOM = 1.3
_MAX_MEMORY_FRACTION = 0.8
# Python objects take several times the bytes of their pickle.
_UNPICKLED_FACTOR = 4

_managers: weakref.WeakSet["WorkerManager"] = weakref.WeakSet()
_fetchers_with_copies: weakref.WeakSet["MainProcessFetcher"] = weakref.WeakSet()
# The files that copies of datasets opened in this process. A forked worker would share their positions.
_opened_handles: set[tuple[str, str]] = set()


@dataclass(eq=False)
class WorkerOptions:
    """One pass's settings for workers, and the form of the job that it loads from."""

    job: LoaderJob
    method: str
    max_workers: int
    # Whether the count follows the measured times, and the main process loads until a worker is ready.
    adaptive: bool
    # Otherwise a batch goes to the least busy worker.
    round_robin: bool
    prefetch_factor: int
    prefetch_bytes: int | None
    max_growth: int | None
    # Whether the main process must load from a copy of the job, as a worker would.
    needs_copy: bool
    ended: bool = False
    main_fetcher: "MainProcessFetcher | None" = None
    snapshot: JobSnapshot | None = None

    @cached_property
    def max_bytes(self) -> int:
        return int(self.prefetch_bytes or available_memory() // 4)

    def batches_ahead(self, workers: int, batch_bytes: int) -> int:
        """How many batches to prefetch."""
        if not batch_bytes:
            return workers
        return max(1, min(workers * self.prefetch_factor, self.max_bytes // batch_bytes))


class WorkerManager:
    """Owns a loader's workers across passes, and falls back to the main process where they can't be used."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.lock = threading.RLock()
        self.load_times = LoadTimes()
        self.pool = WorkerPool()
        self.workers_have_loaded = False
        # Why a worker's batch may differ from this process's, until the two have been compared.
        self.mismatch_risk = ""
        # Whether a whole pass has changed the stream.
        self.has_changed_stream = False
        # The loading time of the latest delivered batch, if it was measured.
        self.latest_cost: ThreadTime | None = None
        self._pool_settings = "", 0
        self._wanted = 0
        self._snapshot: JobSnapshot | None = None
        self._global_values: list[Child] = []
        self._main_fetcher: MainProcessFetcher | None = None
        # The topics of the warnings given so far.
        self._reported: set[str] = set()
        self._disabled = False
        self._using_workers = False
        self._passes: weakref.WeakSet[WorkerOptions] = weakref.WeakSet()
        self._opened_at = 0.0
        _managers.add(self)

    @property
    def has_reduced_workers(self) -> bool:
        """Whether it has warned that it uses fewer workers than it would like."""
        return not self._reported.isdisjoint({"unpicklable", "disabled", "memory", "fewer"})

    def open(self, options: WorkerOptions) -> None:
        """Begin a pass, with the job as it is now."""
        self._passes.add(options)
        self._opened_at = time.monotonic()
        if options.max_workers and debugger_attached():
            message = "A debugger is attached, so the loader uses no workers. The batches are the same."
            self.log_once("debugger", message)
            options.max_workers = 0
        if self._disabled:
            options.max_workers = 0
        if self._pool_settings != (options.method, options.max_workers):
            self.stop()
            self._pool_settings = options.method, options.max_workers
            self.pool.configure(partial(_safe_method, options.method, self._reported), options.max_workers)
        self.pool.prefetch, self.pool.max_growth = options.prefetch_factor, options.max_growth
        if options.max_workers and options.adaptive and self.main_fetcher_for(options).pickled is None:
            # Pickle now, so that even a short run, which starts no workers, warns of what can't be sent.
            self._take_snapshot(options, options.job)
        if options.max_workers and (self._wanted or not options.adaptive):
            self._start_workers(options, self._wanted if options.adaptive else options.max_workers)

    def main_fetcher_for(self, options: WorkerOptions) -> "MainProcessFetcher":
        if options.main_fetcher is None:
            pickled = _try_pickle(options.job) if options.needs_copy else None
            if not (self._main_fetcher and self._main_fetcher.serves(options.job, pickled)):
                self._main_fetcher = MainProcessFetcher(options.job, pickled)
            options.main_fetcher = self._main_fetcher
        return options.main_fetcher

    def workers_for(self, options: WorkerOptions, batches_left: float) -> list[Worker]:
        """The workers to send requests to now, starting more if needed. With none, the main process loads."""
        if not options.max_workers or self._disabled:
            return []
        needed = self.load_times.workers_needed(batches_left) if options.adaptive else options.max_workers
        needed = min(needed, options.max_workers)
        if needed > self._wanted or (self._wanted and not (options.snapshot and self.pool.workers)):
            self._start_workers(options, max(needed, self._wanted))
        if self.pool.start_error:
            self._report_start_error()
        if options.snapshot is None:
            return []
        if not options.adaptive:
            return self.pool.workers
        ready = [worker for worker in self.pool.workers if worker.ready]
        self._using_workers = bool(ready) and not self.load_times.too_cheap_to_send(self._using_workers)
        return ready if self._using_workers else []

    def assign(self, pending: PendingBatch, options: WorkerOptions, workers: list[Worker]) -> None:
        assert options.snapshot is not None
        if options.round_robin:
            request = pending.request
            worker = workers[(request.shard if request.info.shards else request.number) % len(workers)]
        else:
            worker = min(workers, key=lambda worker: len(worker.assigned))
        self.pool.submit(pending, options.snapshot, worker)

    def _start_workers(self, options: WorkerOptions, count: int) -> None:
        if options.snapshot is None and not self._take_snapshot(options, self._job_as_opened(options)):
            return
        assert options.snapshot is not None
        pool, snapshot, forks = self.pool, options.snapshot, options.method == "fork"
        self._wanted = count
        shared = 0 if forks else snapshot.bytes_to_copy()
        if count <= len(pool.workers) and not shared:
            return
        job_bytes = snapshot.size if snapshot.is_kept else 0
        each = worker_bytes(options.method, job_bytes, self.load_times.batch_bytes)
        self._make_room(shared + each * (count - len(pool.workers)))
        available = available_memory()
        fitting = _workers_that_fit(available + each * len(pool.workers), shared, each)
        if fitting < count:
            why = f"{format_bytes(available)} of memory is free, and each takes about {format_bytes(each)}"
            if shared > 1e6:
                why += f", beside {format_bytes(shared)} to share"
            message = f"The loader uses {fitting} of {count} workers: {why}. The batches are the same."
            self.log_once("memory", message)
        if fitting:
            pool.grow(min(count, fitting), snapshot)
        else:
            self._skip_workers(options)

    def _make_room(self, needed: int) -> None:
        """Stop the idle workers of other loaders, the longest unused first, if they are in the way."""
        others = [one for one in _managers if one is not self and one.owner == self.owner]
        idle = [one for one in others if one.pool.workers and all(options.ended for options in one._passes)]
        idle.sort(key=lambda one: one._opened_at)
        while idle and (
            sum(len(one.pool.workers) for one in idle) > MAX_IDLE_WORKERS
            or not _workers_that_fit(available_memory(), 0, max(1, needed))
        ):
            if (other := idle.pop(0)).lock.acquire(blocking=False):
                try:
                    other.stop()
                finally:
                    other.lock.release()

    def _job_as_opened(self, options: WorkerOptions) -> LoaderJob:
        """The job as it was when the pass began, for workers that start after the user has changed it."""
        pickled = options.main_fetcher.pickled if options.main_fetcher else None
        if pickled is None or ((now := _try_pickle(options.job)) and now.same_as(pickled)):
            return options.job
        return pickled.load()

    def _take_snapshot(self, options: WorkerOptions, job: LoaderJob) -> bool:
        """Pickle the job for workers. Returns False, after a warning, if it can't be sent to them."""
        forks = options.method == "fork" and _safe_method(options.method, self._reported) == "fork"
        sent_globals, mismatch_risk = ([], "") if forks else collect_globals(job.parts())
        try:
            max_bytes = MAX_COPIED_UNDER_FORK if forks else max(2**26, available_memory() // 8)
            new = JobSnapshot(job, max_bytes, sent_globals)
        except Exception as error:
            if "unpicklable" not in self._reported:
                problems = explain_unpicklable(job.parts()) or f"{type(error).__name__}: {error}"
                self._warn("unpicklable", f"Something can't be sent to them:\n{problems}")
            self._skip_workers(options)
            return False
        if not (new.is_kept or forks):
            why = f"each would need its own copy of {format_bytes(new.size)} of Python objects"
            hint = "Keep the data in arrays or a PreloadedDataset, which workers share."
            self.log_once("memory", f"The loader uses no workers: {why}. {hint}")
            self._skip_workers(options)
            return False
        # Forked workers inherit the globals, so only a new fork gets a change to them.
        values = global_values(job.parts()) if forks else []
        if values != self._global_values:
            self._global_values = values
            self.pool.stop()
        old = self._snapshot
        if old is None or not new.same_as(old):
            new.reuse_shared_blocks()
            self._snapshot = new
            # With a worker_init_fn, the workers are meant to be set up otherwise than this process.
            self.mismatch_risk = "" if job.worker_init_fn else mismatch_risk
            if old and not self._can_update_workers(old, new, forks):
                self.pool.stop()
        options.snapshot = self._snapshot
        return True

    def _can_update_workers(self, old: JobSnapshot, new: JobSnapshot, forks: bool) -> bool:
        """Whether running workers can be sent the new job, or have to be restarted."""
        if not (old.is_kept and new.is_kept) or list(map(id, old.mp_shared)) != list(map(id, new.mp_shared)):
            return False
        copied = max((new.bytes_to_copy(worker.inherited) for worker in self.pool.workers), default=0)
        return not forks or copied <= MAX_COPIED_UNDER_FORK

    def _skip_workers(self, options: WorkerOptions) -> None:
        """Use no workers for this pass."""
        options.max_workers, options.snapshot = 0, None
        self.stop()

    def _report_start_error(self) -> None:
        if not self.pool.workers:
            self.disable_workers(WorkerRefusal(self.pool.start_error))
        elif all(worker.ready for worker in self.pool.workers):
            count = f"{len(self.pool.workers)} of {self._wanted} workers"
            message = f"The loader uses {count}: {self.pool.start_error}. The batches are the same."
            self.log_once("fewer", message)

    def disable_workers(self, refusal: WorkerRefusal) -> None:
        """Load everything in the main process from now on, and warn."""
        self._disabled = True
        self.stop()
        self._warn("disabled", f"The reason: {refusal}.")

    def stop(self) -> None:
        self.pool.stop()
        self._snapshot, self._wanted = None, 0

    def log_once(self, topic: str, line: str) -> None:
        _log_once(self._reported, topic, line)

    def _warn(self, topic: str, reason: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            message = f"The data loads in this process, with no workers; the batches are the same. {reason}"
            warnings.warn(message, stacklevel=depth_of_caller())


def _log_once(reported: set[str], topic: str, line: str) -> None:
    if topic not in reported:
        reported.add(topic)
        log.warning("%s", line)


def _try_pickle(job: LoaderJob) -> PickledStructure[LoaderJob] | None:
    with suppress(Exception):
        return PickledStructure(job)
    return None


def _safe_method(method: str, reported: set[str]) -> str:
    """The start method to use: spawn in place of fork if loading has left a file open."""
    if method == "fork" and _opened_handles:
        # This closes the files, unless something else holds them, such as a module's global.
        _drop_all_copies()
        if files := sorted(target for _, target in _opened_handles):
            why = f"loading left {files[0]} open in this process, and forked ones would share it"
            _log_once(reported, "spawn", f"The loader spawns its workers: {why}.")
            return "spawn"
    return method


def max_auto_workers() -> int:
    """One worker for each core, since the main process mostly waits when they are all needed."""
    cpus = cpus_per_rank()
    return min(cpus, MAX_AUTO_WORKERS) if cpus > 1 else 0


class LoadTimes:
    """How long the latest batches took to load, and how long the caller's steps between them took."""

    def __init__(self) -> None:
        self.batch_bytes = 0
        self.steps: deque[float] = deque(maxlen=8)
        self._costs: deque[float] = deque(maxlen=8)
        self._spent = 0.0

    def record(self, seconds: float, batches: int, batch_bytes: int) -> None:
        self._costs.append(seconds / batches)
        self._spent += seconds
        self.batch_bytes = max(batch_bytes, self.batch_bytes)

    @property
    def cost(self) -> float:
        """Seconds for a batch, or 0 until known. The lower median, since the first often pays for imports."""
        costs = sorted(self._costs)
        known = len(costs) > 1 or self._spent > _MIN_WORK_SECONDS
        return costs[(len(costs) - 1) // 2] if known else 0.0

    def too_cheap_to_send(self, using_workers: bool) -> bool:
        """Whether receiving a batch from a worker costs about as much as loading it here."""
        cost = self.cost
        # With no step to hide behind, workers gain only by running side by side.
        break_even = _RECEIVE_SECONDS * (2 if self._step > cost / 2 else 6)
        # The margin keeps it from switching back and forth.
        return cost < break_even * (0.75 if using_workers else 1)

    @property
    def _step(self) -> float:
        return min(self.steps, default=0.0)

    def workers_needed(self, batches_left: float) -> int:
        """How many workers it takes to keep up with the caller's steps."""
        cost, step = self.cost, self._step
        if self.too_cheap_to_send(using_workers=False) or cost < step * _MIN_FRACTION_OF_STEP:
            return 0
        if self._spent + cost * batches_left < _MIN_WORK_SECONDS:
            return 0
        return math.ceil(_HEADROOM * cost / (step + _RECEIVE_SECONDS))


def worker_bytes(method: str, pickled: int, batch: int) -> int:
    """Estimate the memory of one more worker, from the sizes of the pickled job and of a batch."""
    # A new interpreter with torch, of which Windows also charges the libraries to the page file.
    bare = 50_000_000 if method == "fork" else 600_000_000 if os_name() == "windows" else 300_000_000
    # The samples, the batch, and its copy for the main process.
    return bare + _UNPICKLED_FACTOR * pickled + 3 * batch


def _workers_that_fit(available: int, shared: int, each: int) -> int:
    return max(0, int((available * _MAX_MEMORY_FRACTION - shared) // each))


def array_bytes(batch: Any) -> int:
    """The total size of the tensors and arrays in a batch."""
    if isinstance(batch, Tensor | np.ndarray):
        return int(batch.numel() * batch.element_size() if isinstance(batch, Tensor) else batch.nbytes)
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    return sum(map(array_bytes, parts))


class MainProcessFetcher:
    """Loads batches in the main process: from copies of the job if given `pickled`, or else from the job."""

    def __init__(self, job: LoaderJob, pickled: PickledStructure[LoaderJob] | None) -> None:
        self.job, self.pickled = job, pickled
        self.may_run_ahead = True
        self._uses_original = False
        self._fetchers: dict[int, Fetcher] = {}

    def serves(self, job: LoaderJob, pickled: PickledStructure[LoaderJob] | None) -> bool:
        """Whether it can be reused for this job."""
        if pickled and self.pickled:
            return pickled.same_as(self.pickled)
        return pickled is self.pickled and all(a is b for a, b in zip(job, self.job, strict=True))

    def load(self, batches: Sequence[PendingBatch]) -> float:
        """Load at least the first of `batches`, all of one pass and shard. Returns the seconds taken."""
        first = batches[0]
        is_new_copy = self.pickled is not None and first.request.shard not in self._fetchers
        had_cuda, seconds = torch.cuda.is_initialized(), self._load(batches)
        if torch.cuda.is_initialized() != had_cuda and not first.request.info.shards:
            # The batch initialised CUDA, so the GPU's generator was not seeded for it. Load it again.
            _clear_results(batches)
            self._fetchers[first.request.shard].find_generators()
            seconds = self._load(batches)
        if is_new_copy and _failed_as_already_open(first) and not first.request.info.shards:
            self._retry_without_other_copies(batches)
        elif len(batches) > 1 and self.job.collate_fn is not default_collate and _share_memory(batches):
            self.may_run_ahead = False
            _clear_results(batches)
            seconds = self._load([first]) * len(batches)
        return seconds

    def _retry_without_other_copies(self, batches: Sequence[PendingBatch]) -> None:
        """LMDB opens only once in a process, and another copy or the user's own dataset may have it open."""
        first = batches[0]
        if _opened_handles or not CAN_LIST_HANDLES:
            _clear_results(batches)
            _drop_all_copies()
            self._load([first])
        if _failed_as_already_open(first) and self.job.worker_init_fn is None:
            _clear_results(batches)
            original = MainProcessFetcher(self.job, None)
            original._load([first])
            self._fetchers, self._uses_original = original._fetchers, True

    def _load(self, batches: Sequence[PendingBatch]) -> float:
        request = batches[0].request
        is_new = request.shard not in self._fetchers
        before = open_handles() if is_new and self.pickled else None
        if is_new:
            self._fetchers[request.shard] = Fetcher(self._copy(request.info.shards))
        fetcher = self._fetchers[request.shard]
        try:
            if not fetcher.is_prepared(request.info):
                with isolated():
                    fetcher.prepare(request.info, request.shard, request.info.shards or 1)
        except Exception as error:
            batches[0].result = error
            return 0.0
        with nullcontext() if fetcher.seeds_itself else isolated(fetcher.generators):
            started = time.perf_counter()
            for pending in batches:
                try:
                    pending.result = fetcher.read(pending.request)
                except Exception as error:
                    pending.result = error
            seconds = time.perf_counter() - started
        if before is not None:
            _opened_handles.update(open_handles() - before)
            _fetchers_with_copies.add(self)
        return seconds

    def _copy(self, shards: int) -> LoaderJob:
        if self.pickled and not self._uses_original:
            with suppress(Exception), isolated():
                return self.pickled.load()
        return self.job.shallow_copy() if shards > 1 else self.job

    def drop_copies(self) -> None:
        """Drop the copies of the job, except a stream's, which would have to be read again from its start."""
        self._fetchers = {shard: one for shard, one in self._fetchers.items() if one.reads_a_stream}


def _failed_as_already_open(pending: PendingBatch) -> bool:
    """LMDB's error has no type or code of its own."""
    errors = pending.result.failures if isinstance(pending.result, LoadedBatch) else pending.result
    return "already open" in str(errors)


def _clear_results(batches: Sequence[PendingBatch]) -> None:
    for pending in batches:
        pending.result = None


def _share_memory(batches: Sequence[PendingBatch]) -> bool:
    """Whether batches overlap in memory, as when a collate_fn fills the same buffer each time."""
    seen: set[int] = set()
    for pending in batches:
        own = set(addresses_in(pending.result.batch)) if isinstance(pending.result, LoadedBatch) else set()
        if not seen.isdisjoint(own):
            return True
        seen |= own
    return False


def _drop_all_copies() -> None:
    for main_fetcher in list(_fetchers_with_copies):
        main_fetcher.drop_copies()
    gc.collect()
    _opened_handles.intersection_update(open_handles())
