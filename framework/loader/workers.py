"""Decides how many workers load the batches, or whether the main process does."""

import gc
import logging
import math
import os
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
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
from framework.loader.fetch import Fetcher, LoadedBatch
from framework.loader.pickling import LoaderJob, PickledJob, address_of, explain_unpicklable, survey
from framework.loader.pool import PendingBatch, Worker, WorkerPool
from framework.loader.rng import isolated
from framework.loader.shared_memory import JobSnapshot, claim_places, unshared_bytes
from framework.loader.tree import PLAIN, Child, ambient_values

log = logging.getLogger("crosstrain")

# What private copies opened as they loaded. A child forked while one is open would share its position.
_opened: set[tuple[str, str]] = set()
_with_copies: weakref.WeakSet["MainProcessFetcher"] = weakref.WeakSet()

MOST_AUTO_WORKERS = 16
# What it costs the main process to order a batch and take it in, as measured on small batches.
SECONDS_TO_RECEIVE = 0.0004
# Less loading than this is over before workers could repay their start.
LEAST_SECONDS_OF_WORK = 0.25
LEAST_SHARE_OF_STEP = 0.01
HEADROOM = 1.3
SHARE_OF_FREE_MEMORY = 0.8
# Python objects take several times the bytes of their pickle.
UNPICKLED_FACTOR = 4

# Beyond this, forking again is better than giving forked workers a copy of what they could inherit.
MOST_COPIED_UNDER_FORK = 2**28
# A script may hold a hundred loaders, whose idle workers would use up memory and file descriptors.
MOST_IDLE_WORKERS = 32
_crews: weakref.WeakSet["WorkerManager"] = weakref.WeakSet()


class MainProcessFetcher:
    """Reads from private copies of the job if it is given `frozen`, and otherwise from the job itself."""

    def __init__(self, job: LoaderJob, frozen: PickledJob | None) -> None:
        self.job, self.frozen = job, frozen
        self.may_run_ahead = True
        self._uses_original = False
        self._readers: dict[int, Fetcher] = {}

    def serves(self, job: LoaderJob, frozen: PickledJob | None) -> bool:
        if frozen and self.frozen:
            return frozen.same_as(self.frozen)
        return frozen is self.frozen and all(a is b for a, b in zip(job, self.job, strict=True))

    def fill(self, tickets: Sequence[PendingBatch]) -> float:
        """Answer at least the first of some tickets of one pass and shard. Returns the seconds of loading."""
        first = tickets[0]
        is_new_copy = self.frozen is not None and first.order.shard not in self._readers
        had_cuda, seconds = torch.cuda.is_initialized(), self._fill(tickets)
        if torch.cuda.is_initialized() != had_cuda and not first.order.terms.shards:
            # The GPU's generator was not there to be seeded.
            _forget(tickets)
            self._readers[first.order.shard].find_generators()
            seconds = self._fill(tickets)
        if is_new_copy and _found_open(first) and not first.order.terms.shards:
            self._try_without_rivals(tickets)
        elif len(tickets) > 1 and self.job.collate_fn is not default_collate and _share_memory(tickets):
            self.may_run_ahead = False
            _forget(tickets)
            seconds = self._fill([first]) * len(tickets)
        return seconds

    def _try_without_rivals(self, tickets: Sequence[PendingBatch]) -> None:
        """LMDB opens only once in a process, and another copy or the user's own dataset may have it open."""
        first = tickets[0]
        if _opened or not CAN_LIST_HANDLES:
            _forget(tickets)
            _drop_all_copies()
            self._fill([first])
        if _found_open(first) and self.job.worker_init_fn is None:
            _forget(tickets)
            original = MainProcessFetcher(self.job, None)
            original._fill([first])
            self._readers, self._uses_original = original._readers, True

    def _fill(self, tickets: Sequence[PendingBatch]) -> float:
        order = tickets[0].order
        is_new = order.shard not in self._readers
        before = open_handles() if is_new and self.frozen else None
        if is_new:
            self._readers[order.shard] = Fetcher(self._copy(order.terms.shards))
        reader = self._readers[order.shard]
        try:
            if not reader.is_prepared(order.terms):
                with isolated():
                    reader.prepare(order.terms, order.shard, order.terms.shards or 1)
        except Exception as error:
            tickets[0].answer = error
            return 0.0
        with nullcontext() if reader.keyed else isolated(reader.generators):
            started = time.perf_counter()
            for ticket in tickets:
                try:
                    ticket.answer = reader.read(ticket.order)
                except Exception as error:
                    ticket.answer = error
            seconds = time.perf_counter() - started
        if before is not None:
            _opened.update(open_handles() - before)
            _with_copies.add(self)
        return seconds

    def _copy(self, shards: int) -> LoaderJob:
        if self.frozen and not self._uses_original:
            with suppress(Exception), isolated():
                return self.frozen.thaw()
        return self.job.shallow_copy() if shards > 1 else self.job

    def drop_copies(self) -> None:
        """But not a stream's, which would have to be read again from its start."""
        self._readers = {shard: one for shard, one in self._readers.items() if one.reads_a_stream}


def _found_open(ticket: PendingBatch) -> bool:
    return "already open" in str(
        ticket.answer.faults if isinstance(ticket.answer, LoadedBatch) else ticket.answer
    )


def _forget(tickets: Sequence[PendingBatch]) -> None:
    for ticket in tickets:
        ticket.answer = None


def _share_memory(tickets: Sequence[PendingBatch]) -> bool:
    """A collate_fn may fill the same buffer each time, so that a batch overwrites those before it."""
    seen: set[int] = set()
    for ticket in tickets:
        own = set(_addresses(ticket.answer.batch)) if isinstance(ticket.answer, LoadedBatch) else set()
        if not seen.isdisjoint(own):
            return True
        seen |= own
    return False


def _addresses(value: Any, depth: int = 4) -> Iterator[int]:
    if isinstance(value, Tensor):
        yield value.data_ptr() if value.layout is torch.strided else id(value)
    elif isinstance(value, np.ndarray):
        yield address_of(value)
    elif depth and type(value) not in PLAIN:
        yield id(value)
        named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        # A list of samples is alike throughout.
        for part in value[:8] if isinstance(value, list | tuple) else named.values():
            yield from _addresses(part, depth - 1)


def handles_left_open() -> list[str]:
    """Close what loading opened in this process, as far as possible, and return the rest."""
    if _opened:
        _drop_all_copies()
    return sorted(target for _, target in _opened)


def _drop_all_copies() -> None:
    for local in list(_with_copies):
        local.drop_copies()
    gc.collect()
    _opened.intersection_update(open_handles())


def auto_ceiling() -> int:
    """One for each core, as the main process mostly waits when they are all needed."""
    cpus = cpus_per_rank()
    return min(cpus, MOST_AUTO_WORKERS) if cpus > 1 else 0


class LoadTimes:
    """What the latest batches took to load, and what the caller took between them."""

    def __init__(self) -> None:
        self.batch_bytes = 0
        self.steps: deque[float] = deque(maxlen=8)
        self._costs: deque[float] = deque(maxlen=8)
        self._spent = 0.0

    def note(self, seconds: float, batches: int, batch_bytes: int) -> None:
        self._costs.append(seconds / batches)
        self._spent += seconds
        self.batch_bytes = max(batch_bytes, self.batch_bytes)

    @property
    def cost(self) -> float:
        """The lower median, since the first batch often pays for imports. 0 while that is all there is."""
        costs = sorted(self._costs)
        known = len(costs) > 1 or self._spent > LEAST_SECONDS_OF_WORK
        return costs[(len(costs) - 1) // 2] if known else 0.0

    def too_cheap_to_send(self, sending_now: bool) -> bool:
        cost = self.cost
        # With no step to hide behind, workers gain only by running side by side.
        least = SECONDS_TO_RECEIVE * (2 if self._step > cost / 2 else 6)
        # The gap keeps it from going back and forth.
        return cost < least * (0.75 if sending_now else 1)

    @property
    def _step(self) -> float:
        return min(self.steps, default=0.0)

    def workers_needed(self, batches_left: float) -> int:
        cost, step = self.cost, self._step
        if self.too_cheap_to_send(sending_now=False) or cost < step * LEAST_SHARE_OF_STEP:
            return 0
        if self._spent + cost * batches_left < LEAST_SECONDS_OF_WORK:
            return 0
        return math.ceil(HEADROOM * cost / (step + SECONDS_TO_RECEIVE))


def worker_bytes(method: str, pickled: int, batch: int) -> int:
    """An estimate of what one more worker takes."""
    # A new interpreter with torch, of which Windows also charges the libraries to the page file.
    bare = 50_000_000 if method == "fork" else 600_000_000 if os_name() == "windows" else 300_000_000
    # The samples, the batch, and its copy for the main process.
    return bare + UNPICKLED_FACTOR * pickled + 3 * batch


def workers_that_fit(available: int, shared: int, each: int) -> int:
    return max(0, int((available * SHARE_OF_FREE_MEMORY - shared) // each))


def array_bytes(batch: Any) -> int:
    if isinstance(batch, Tensor | np.ndarray):
        return int(batch.numel() * batch.element_size() if isinstance(batch, Tensor) else batch.nbytes)
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    return sum(map(array_bytes, parts))


@dataclass(eq=False)
class WorkerOptions:
    """What one pass asks for, and what it has been given."""

    job: LoaderJob
    method: str
    most_workers: int
    # Whether the count follows the measured pace, and the main process loads until a worker is ready.
    elastic: bool
    in_turn: bool
    prefetch_factor: int
    prefetch_bytes: int | None
    most_growth: int | None
    private: bool = False
    ended: bool = False
    local: MainProcessFetcher | None = None
    snapshot: JobSnapshot | None = None

    @cached_property
    def most_bytes(self) -> int:
        return int(self.prefetch_bytes or available_memory() // 4)

    def batches_ahead(self, workers: int, batch_bytes: int) -> int:
        if not batch_bytes:
            return workers
        return max(1, min(workers * self.prefetch_factor, self.most_bytes // batch_bytes))


class WorkerManager:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.lock = threading.RLock()
        self.pace = LoadTimes()
        self.pool = WorkerPool()
        # Whether a worker has ever made a batch.
        self.proven = False
        # Why a worker's batch may differ from this process's, until the two have been compared.
        self.doubt = ""
        # Whether a whole pass has changed the stream.
        self.has_changed_stream = False
        # Of the batch that was delivered last.
        self.latest_cost: ThreadTime | None = None
        self._arrangement = "", 0
        self._wanted = 0
        self._snapshot: JobSnapshot | None = None
        self._ambient: list[Child] = []
        self._local: MainProcessFetcher | None = None
        self._said: set[str] = set()
        self._unfit = False
        self._sending = False
        self._shifts: weakref.WeakSet[WorkerOptions] = weakref.WeakSet()
        self._opened_at = 0.0
        _crews.add(self)

    @property
    def is_short_handed(self) -> bool:
        """Whether it has said that it uses fewer workers than it would."""
        return not self._said.isdisjoint({"unsendable", "unfit", "memory", "fewer"})

    def open(self, shift: WorkerOptions) -> None:
        """Take the job as it is now."""
        self._shifts.add(shift)
        self._opened_at = time.monotonic()
        shift.private |= shift.most_workers > 0
        if shift.most_workers and debugger_attached():
            self.say(
                "debugger", "A debugger is attached, so the loader uses no workers. The batches are the same."
            )
            shift.most_workers = 0
        if self._unfit:
            shift.most_workers = 0
        if self._arrangement != (shift.method, shift.most_workers):
            self.stop()
            self._arrangement = shift.method, shift.most_workers
            self.pool.arrange(partial(_safe_method, shift.method, self._said), shift.most_workers)
        self.pool.prefetch, self.pool.most_growth = shift.prefetch_factor, shift.most_growth
        if shift.most_workers and shift.elastic and self.local_for(shift).frozen is None:
            # Now, so that a quick trial already warns of what a long run would meet.
            self._take_snapshot(shift, shift.job)
        if shift.most_workers and (self._wanted or not shift.elastic):
            self._staff(shift, self._wanted if shift.elastic else shift.most_workers)

    def local_for(self, shift: WorkerOptions) -> MainProcessFetcher:
        if shift.local is None:
            frozen = _frozen(shift.job) if shift.private else None
            if not (self._local and self._local.serves(shift.job, frozen)):
                self._local = MainProcessFetcher(shift.job, frozen)
            shift.local = self._local
        return shift.local

    def workers_for(self, shift: WorkerOptions, batches_left: float) -> list[Worker]:
        """Those who take this pass's orders now. With none, the main process does."""
        if not shift.most_workers or self._unfit:
            return []
        needed = self.pace.workers_needed(batches_left) if shift.elastic else shift.most_workers
        needed = min(needed, shift.most_workers)
        if needed > self._wanted or (self._wanted and not (shift.snapshot and self.pool.workers)):
            self._staff(shift, max(needed, self._wanted))
        if self.pool.refusal:
            self._report_refusal()
        if shift.snapshot is None:
            return []
        if not shift.elastic:
            return self.pool.workers
        ready = [worker for worker in self.pool.workers if worker.ready]
        self._sending = bool(ready) and not self.pace.too_cheap_to_send(self._sending)
        return ready if self._sending else []

    def assign(self, ticket: PendingBatch, shift: WorkerOptions, workers: list[Worker]) -> None:
        assert shift.snapshot is not None
        if shift.in_turn:
            order = ticket.order
            worker = workers[(order.shard if order.terms.shards else order.number) % len(workers)]
        else:
            worker = min(workers, key=lambda worker: len(worker.tickets))
        self.pool.submit(ticket, shift.snapshot, worker)

    def _staff(self, shift: WorkerOptions, count: int) -> None:
        if shift.snapshot is None and not self._take_snapshot(shift, self._job_as_opened(shift)):
            return
        assert shift.snapshot is not None
        pool, snapshot, forks = self.pool, shift.snapshot, shift.method == "fork"
        self._wanted = count
        shared = 0 if forks else unshared_bytes(snapshot)
        if count <= len(pool.workers) and not shared:
            return
        each = worker_bytes(shift.method, snapshot.size if snapshot.kept else 0, self.pace.batch_bytes)
        self._make_room(shared + each * (count - len(pool.workers)))
        available = available_memory()
        fitting = workers_that_fit(available + each * len(pool.workers), shared, each)
        if fitting < count:
            needs = f"each takes about {format_bytes(each)}" + (
                f", beside {format_bytes(shared)} to share" * (shared > 1e6)
            )
            why = f"{format_bytes(available)} of memory is free, and {needs}"
            self.say(
                "memory", f"The loader uses {fitting} of {count} workers: {why}. The batches are the same."
            )
        if not fitting:
            self._do_without_workers(shift)
            return
        pool.grow(min(count, fitting), snapshot)

    def _make_room(self, needed: int) -> None:
        """Stop the idle workers of other loaders, the longest unused first, if they are in the way."""
        others = [one for one in _crews if one is not self and one.owner == self.owner and one.pool.workers]
        idle = sorted((one for one in others if one._is_idle()), key=lambda one: one._opened_at)
        while idle and (
            sum(len(one.pool.workers) for one in idle) > MOST_IDLE_WORKERS
            or not workers_that_fit(available_memory(), 0, max(1, needed))
        ):
            if (other := idle.pop(0)).lock.acquire(blocking=False):
                try:
                    other.stop()
                finally:
                    other.lock.release()

    def _is_idle(self) -> bool:
        return all(shift.ended for shift in self._shifts)

    def _job_as_opened(self, shift: WorkerOptions) -> LoaderJob:
        frozen = shift.local.frozen if shift.local else None
        unchanged = frozen is None or ((now := _frozen(shift.job)) and now.same_as(frozen))
        return shift.job if unchanged or frozen is None else frozen.thaw()

    def _take_snapshot(self, shift: WorkerOptions, job: LoaderJob) -> bool:
        forks = shift.method == "fork" and _safe_method(shift.method, self._said) == "fork"
        slots, doubt = ([], "") if forks else survey(job.parts())
        try:
            most_bytes = MOST_COPIED_UNDER_FORK if forks else max(2**26, available_memory() // 8)
            new = JobSnapshot(job, most_bytes, slots)
        except Exception as error:
            if "unsendable" not in self._said:
                faults = explain_unpicklable(job.parts()) or f"{type(error).__name__}: {error}"
                self._warn("unsendable", f"Something can't be sent to them:\n{faults}")
            self._do_without_workers(shift)
            return False
        if not (new.kept or forks):
            why = f"each would need its own copy of {format_bytes(new.size)} of Python objects"
            cure = "Keep the data in arrays or a PreloadedDataset, which workers share."
            self.say("memory", f"The loader uses no workers: {why}. {cure}")
            self._do_without_workers(shift)
            return False
        # Workers have these from their fork, and can get a change in no other way.
        ambient = ambient_values(job.parts()) if forks else []
        if ambient != self._ambient:
            self._ambient = ambient
            self.pool.stop()
        old = self._snapshot
        if old is None or not new.same_as(old):
            claim_places(new)
            self._snapshot = new
            # With a worker_init_fn, the workers are meant to be set up otherwise than this process.
            self.doubt = "" if job.worker_init_fn else doubt
            if old and not self._can_follow(old, new, forks):
                self.pool.stop()
        shift.snapshot = self._snapshot
        return True

    def _can_follow(self, old: JobSnapshot, new: JobSnapshot, forks: bool) -> bool:
        """Whether running workers can be sent the new job."""
        if not (old.kept and new.kept) or list(map(id, old.heirlooms)) != list(map(id, new.heirlooms)):
            return False
        copied = max((unshared_bytes(new, worker.inherited) for worker in self.pool.workers), default=0)
        return not forks or copied <= MOST_COPIED_UNDER_FORK

    def _do_without_workers(self, shift: WorkerOptions) -> None:
        shift.most_workers, shift.snapshot = 0, None
        self.stop()

    def _report_refusal(self) -> None:
        if not self.pool.workers:
            self.give_up(self.pool.refusal)
        elif all(worker.ready for worker in self.pool.workers):
            count = f"{len(self.pool.workers)} of {self._wanted} workers"
            self.say("fewer", f"The loader uses {count}: {self.pool.refusal}. The batches are the same.")

    def give_up(self, reason: str) -> None:
        """From now on, the main process loads everything."""
        self._unfit = True
        self.stop()
        self._warn("unfit", f"The reason: {reason}.")

    def stop(self) -> None:
        self.pool.stop()
        self._snapshot, self._wanted = None, 0

    def say(self, topic: str, line: str) -> None:
        _say_once(self._said, topic, line)

    def _warn(self, topic: str, reason: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            message = f"The data loads in this process, with no workers; the batches are the same. {reason}"
            warnings.warn(message, stacklevel=depth_of_caller())


def _say_once(said: set[str], topic: str, line: str) -> None:
    if topic not in said:
        said.add(topic)
        log.warning("%s", line)


def _frozen(job: LoaderJob) -> PickledJob | None:
    with suppress(Exception):
        return PickledJob(job)
    return None


def _safe_method(method: str, said: set[str]) -> str:
    if method == "fork" and (handles := handles_left_open()):
        why = f"loading left {handles[0]} open in this process, and forked ones would share it"
        _say_once(said, "spawn", f"The loader spawns its workers: {why}.")
        return "spawn"
    return method
