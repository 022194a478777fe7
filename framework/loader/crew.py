"""Decides who loads a loader's batches: which workers, or the main process."""

import logging
import os
import threading
import time
import warnings
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from framework.host.debugger import debugger_attached
from framework.host.errors import depth_of_caller
from framework.host.memory import available_memory, in_units
from framework.host.stopwatch import Cost
from framework.loader.explain import explain
from framework.loader.local import Local, handles_left_open
from framework.loader.module_globals import survey
from framework.loader.parts import Part, ambient_values
from framework.loader.pool import Pool, Ticket, Worker
from framework.loader.private import Frozen
from framework.loader.reader import Job
from framework.loader.sharing import claim_places, unshared_bytes
from framework.loader.sizing import Pace, worker_bytes, workers_that_fit
from framework.loader.snapshot import Snapshot

log = logging.getLogger("crosstrain")
# Beyond this, forking again is better than giving forked workers a copy of what they could inherit.
MOST_COPIED_UNDER_FORK = 2**28
# A script may hold a hundred loaders, whose idle workers would use up memory and file descriptors.
MOST_IDLE_WORKERS = 32
_crews: weakref.WeakSet["Crew"] = weakref.WeakSet()


@dataclass(eq=False)
class Shift:
    """What one pass asks for, and what it has been given."""

    job: Job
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
    local: Local | None = None
    snapshot: Snapshot | None = None

    @cached_property
    def most_bytes(self) -> int:
        return int(self.prefetch_bytes or available_memory() // 4)

    def batches_ahead(self, workers: int, batch_bytes: int) -> int:
        if not batch_bytes:
            return workers
        return max(1, min(workers * self.prefetch_factor, self.most_bytes // batch_bytes))


class Crew:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.lock = threading.RLock()
        self.pace = Pace()
        self.pool = Pool()
        # Whether a worker has ever made a batch.
        self.proven = False
        # Why a worker's batch may differ from this process's, until the two have been compared.
        self.doubt = ""
        # Whether a whole pass has changed the stream.
        self.has_changed_stream = False
        # Of the batch that was delivered last.
        self.latest_cost: Cost | None = None
        self._arrangement = "", 0
        self._wanted = 0
        self._snapshot: Snapshot | None = None
        self._ambient: list[Part] = []
        self._local: Local | None = None
        self._said: set[str] = set()
        self._unfit = False
        self._sending = False
        self._shifts: weakref.WeakSet[Shift] = weakref.WeakSet()
        self._opened_at = 0.0
        _crews.add(self)

    @property
    def is_short_handed(self) -> bool:
        """Whether it has said that it uses fewer workers than it would."""
        return not self._said.isdisjoint({"unsendable", "unfit", "memory", "fewer"})

    def open(self, shift: Shift) -> None:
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

    def local_for(self, shift: Shift) -> Local:
        if shift.local is None:
            frozen = _frozen(shift.job) if shift.private else None
            if not (self._local and self._local.serves(shift.job, frozen)):
                self._local = Local(shift.job, frozen)
            shift.local = self._local
        return shift.local

    def workers_for(self, shift: Shift, batches_left: float) -> list[Worker]:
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

    def assign(self, ticket: Ticket, shift: Shift, workers: list[Worker]) -> None:
        assert shift.snapshot is not None
        if shift.in_turn:
            order = ticket.order
            worker = workers[(order.shard if order.terms.shards else order.number) % len(workers)]
        else:
            worker = min(workers, key=lambda worker: len(worker.tickets))
        self.pool.submit(ticket, shift.snapshot, worker)

    def _staff(self, shift: Shift, count: int) -> None:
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
            needs = f"each takes about {in_units(each)}" + (
                f", beside {in_units(shared)} to share" * (shared > 1e6)
            )
            why = f"{in_units(available)} of memory is free, and {needs}"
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

    def _job_as_opened(self, shift: Shift) -> Job:
        frozen = shift.local.frozen if shift.local else None
        unchanged = frozen is None or ((now := _frozen(shift.job)) and now.same_as(frozen))
        return shift.job if unchanged or frozen is None else frozen.thaw()

    def _take_snapshot(self, shift: Shift, job: Job) -> bool:
        forks = shift.method == "fork" and _safe_method(shift.method, self._said) == "fork"
        slots, doubt = ([], "") if forks else survey(job.parts())
        try:
            most_bytes = MOST_COPIED_UNDER_FORK if forks else max(2**26, available_memory() // 8)
            new = Snapshot(job, most_bytes, slots)
        except Exception as error:
            if "unsendable" not in self._said:
                faults = explain(job.parts()) or f"{type(error).__name__}: {error}"
                self._warn("unsendable", f"Something can't be sent to them:\n{faults}")
            self._do_without_workers(shift)
            return False
        if not (new.kept or forks):
            why = f"each would need its own copy of {in_units(new.size)} of Python objects"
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

    def _can_follow(self, old: Snapshot, new: Snapshot, forks: bool) -> bool:
        """Whether running workers can be sent the new job."""
        if not (old.kept and new.kept) or list(map(id, old.heirlooms)) != list(map(id, new.heirlooms)):
            return False
        copied = max((unshared_bytes(new, worker.inherited) for worker in self.pool.workers), default=0)
        return not forks or copied <= MOST_COPIED_UNDER_FORK

    def _do_without_workers(self, shift: Shift) -> None:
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


def _frozen(job: Job) -> Frozen | None:
    with suppress(Exception):
        return Frozen(job)
    return None


def _safe_method(method: str, said: set[str]) -> str:
    if method == "fork" and (handles := handles_left_open()):
        why = f"loading left {handles[0]} open in this process, and forked ones would share it"
        _say_once(said, "spawn", f"The loader spawns its workers: {why}.")
        return "spawn"
    return method
