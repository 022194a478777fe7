"""Worker processes: their main loop, and the pool that starts and replaces them."""

import bdb
import logging
import mmap
import multiprocessing
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

import torch

from framework.host.processes import (
    Channel,
    Segment,
    describe_exit,
    kill_with_children,
    start_child,
    wait_for_any,
)
from framework.host.resources import MappedFile, format_bytes, private_memory
from framework.host.system import return_freed_memory
from framework.loader.epochs import BatchRequest
from framework.loader.fetch import Fetcher
from framework.loader.pickling import LoaderJob, explain_unpicklable, handed_down
from framework.loader.shared_memory import (
    Inbox,
    InSegment,
    JobSnapshot,
    Location,
    Outbox,
    SnapshotId,
    WorkerException,
    bytes_in,
    deserialize,
    locate,
    restore,
    serialize,
)

log = logging.getLogger("crosstrain")

_CUDA_AFTER_FORK = re.compile("Cannot re-initialize CUDA|CUDA error: initialization error")

MOST_TRIES = 3
SECONDS_TO_FINISH = 3.0
# Batches that the caller may keep from one worker, beyond those prefetched, before they come as copies.
KEPT_IN_PLACE = 4


class WorkerSetup(NamedTuple):
    """What a worker can get only as it starts. All but the heirlooms needs fork."""

    heirlooms: list[Any]
    memory: dict[SnapshotId, Any]
    # A job whose pickle is too large to give each worker its own copy.
    job: LoaderJob | None


class WorkerRefusal(NamedTuple):
    """The answer to an order that only the main process can fill."""

    reason: str


def serve(connection: Any, number: int, inheritance: WorkerSetup) -> None:
    return_freed_memory()
    torch.set_num_threads(1)
    torch.set_autocast_enabled("cpu", False)
    sys.breakpointhook = _refuse_breakpoint
    handed_down[:] = inheritance.heirlooms
    channel, messages = Channel(connection), SimpleQueue[Any]()
    worker, stopping = _Worker(channel, number, inheritance), threading.Event()
    # The main process never waits to send, so the two can't both be waiting.
    threading.Thread(target=_listen, args=[channel, messages, stopping], daemon=True).start()
    # A fork keeps the modes that its parent happened to be in.
    with suppress(OSError), torch.inference_mode(False):
        channel.send(("listening",))
        while (received := messages.get()) and not stopping.is_set():
            (kind, *content), segments = received
            worker.take_job(segments, *content) if kind == "job" else worker.fill(*content)
            for stream in sys.stdout, sys.stderr:
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()


def _listen(channel: Channel, messages: SimpleQueue[Any], stopping: threading.Event) -> None:
    with suppress(EOFError, OSError):
        # Copy on write: a transform that works in place must not change the data for other workers.
        while (received := channel.receive(mmap.ACCESS_COPY))[0] is not None:
            messages.put(received)
            del received
    stopping.set()
    messages.put(None)


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise bdb.BdbQuit


class _Worker:
    def __init__(self, channel: Channel, number: int, inheritance: WorkerSetup) -> None:
        self._channel, self._number, self._inheritance = channel, number, inheritance
        self._outbox = Outbox()
        self._copy_job: Callable[[], LoaderJob]
        # One for each shard of a stream.
        self._readers: dict[int, Fetcher] = {}
        self._unused: list[LoaderJob] = []

    def take_job(self, segments: list[mmap.mmap], locations: list[Location]) -> None:
        self._readers.clear()
        try:
            if job := self._inheritance.job:
                self._copy_job = job.shallow_copy
            else:
                self._copy_job = partial(restore, [self._block(segments, one) for one in locations])
            self._unused = [job or self._copy_job()]
        except BaseException as error:
            self._channel.send(("refused", f"{type(error).__name__}: {error}"))
            os._exit(1)
        self._channel.send(("ready", private_memory(os.getpid())))

    def _block(self, segments: list[mmap.mmap], location: Location) -> Any:
        if isinstance(location, InSegment):
            return memoryview(segments[location.segment])[location.offset : location.offset + location.size]
        return location.open() if isinstance(location, MappedFile) else self._inheritance.memory[location]

    def fill(self, parcel: list[bytearray], workers: int, freed: list[int]) -> None:
        self._outbox.free += freed
        started, had_cuda = time.perf_counter(), torch.cuda.is_initialized()
        try:
            answer: Any = self._read(deserialize(parcel), workers)
            errors = str(answer.faults)
        except bdb.BdbQuit:
            answer, errors = WorkerRefusal("the data code has a breakpoint"), ""
        except BaseException as error:
            answer, errors = WorkerException.of(error), str(error)
        seconds = time.perf_counter() - started
        # A fork can't use CUDA. A spawned worker would take memory on GPU 0, and draw other numbers.
        if _CUDA_AFTER_FORK.search(errors) or torch.cuda.is_initialized() != had_cuda:
            answer = WorkerRefusal("the data code uses CUDA")
        try:
            pieces = serialize(answer)
        except Exception as error:
            reason = explain_unpicklable([("batch", answer[0])]) or str(error)
            pieces = serialize(WorkerRefusal(f"a worker can't send its batch: {reason.partition('. ')[0]}"))
        delivery, segments = self._outbox.put(pieces)
        self._channel.send(("answer", delivery, seconds), segments)

    def _read(self, order: BatchRequest, workers: int) -> Any:
        if order.shard not in self._readers:
            self._readers[order.shard] = Fetcher(self._unused.pop() if self._unused else self._copy_job())
        reader, terms = self._readers[order.shard], order.terms
        place = (order.shard, terms.shards) if terms.shards else (self._number, workers)
        reader.prepare(terms, *place)
        # As in the main process: the next search must find the same generators equal.
        states = reader.generators.states()
        try:
            with reader.acting_as(terms, *place), torch.set_grad_enabled(terms.with_gradients):
                return reader.read(order)
        finally:
            reader.generators.restore(states)


class PendingBatch:
    """An order, and what has become of it."""

    __slots__ = ("answer", "deaths", "order", "sampler_states", "snapshot", "worker")

    def __init__(self, order: BatchRequest, sampler_states: dict[str, Any]) -> None:
        self.order = order
        self.sampler_states = sampler_states
        self.answer: Any = None
        self.worker: Worker | None = None
        self.snapshot: JobSnapshot | None = None
        self.deaths = 0


@dataclass(eq=False)
class Worker:
    number: int
    process: BaseProcess
    channel: Channel
    inherited: set[SnapshotId]
    # The latest one that it was sent. Holding it keeps the addresses in `inherited` from being used again.
    snapshot: JobSnapshot
    false_starts: int
    is_forked: bool
    listening: bool = False
    has_answered: bool = False
    # Its private memory once it had loaded its first job.
    baseline: int | None = None
    tickets: deque[PendingBatch] = field(default_factory=deque)
    inbox: Inbox = field(default_factory=Inbox)
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def ready(self) -> bool:
        return self.baseline is not None

    def tell(self, message: tuple[Any, ...], segments: Sequence[Segment] = ()) -> None:
        """`collect` finds out that a worker has died."""
        with suppress(OSError):
            try:
                self.channel.send(message, segments)
            except InterruptedError:
                # On Windows, Ctrl+C has cut the message short.
                self.process.kill()


class WorkerPool:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.prefetch = 2
        self.most_growth: int | None = None
        self.restarts = 0
        # Counts each worker's start and its first answer: a wait in which this rises is start-up.
        self.debuts = 0
        # Why a worker could not be had. After that, the pool does not grow.
        self.refusal = ""
        # Each process, with its channel once it is ready. Not the workers themselves: through the user's job
        # they may lead back to the loader, which the finalizer would then keep alive.
        self._ends: dict[BaseProcess, Channel | None] = {}
        # At exit too, and only in this process.
        Finalize(self, _end, [self._ends], exitpriority=10)

    def arrange(self, choose_method: Callable[[], str], size_shown: int) -> None:
        """`size_shown` is for get_worker_info()."""
        self._choose_method, self._size_shown, self.refusal = choose_method, size_shown, ""

    def grow(self, count: int, snapshot: JobSnapshot) -> None:
        taken = {worker.number for worker in self.workers}
        for number in sorted(set(range(count)) - taken)[: max(0, count - len(taken))]:
            if not self.refusal:
                self._start(number, snapshot, false_starts=0)

    def _start(self, number: int, snapshot: JobSnapshot, false_starts: int) -> None:
        method = self._choose_method()
        memory = snapshot.memory if method == "fork" else {}
        inheritance = WorkerSetup(snapshot.heirlooms, memory, None if snapshot.kept else snapshot.job)
        try:
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                process = start_child(method, f"loader-{number}", serve, theirs, number, inheritance)
        except Exception as error:
            self.refusal = f"a worker could not start ({type(error).__name__}: {error})"
            return
        self._ends[process] = None
        self.debuts += 1
        worker = Worker(number, process, Channel(ours), set(memory), snapshot, false_starts, method == "fork")
        self.workers.append(worker)
        self.workers.sort(key=lambda worker: worker.number)

    def submit(self, ticket: PendingBatch, snapshot: JobSnapshot, worker: Worker) -> None:
        if not worker.tickets:
            worker.heard_at = time.monotonic()
        worker.tickets.append(ticket)
        ticket.worker, ticket.snapshot = worker, snapshot
        if worker.listening:
            self._send(worker, ticket)

    def _send(self, worker: Worker, ticket: PendingBatch) -> None:
        assert ticket.snapshot is not None
        if ticket.snapshot is not worker.snapshot:
            self._send_job(worker, ticket.snapshot)
        try:
            parcel = list(map(bytearray, serialize(ticket.order)))
        except Exception as error:
            worker.tickets.remove(ticket)
            ticket.answer = WorkerRefusal(f"the sampler's indices can't be sent ({error})")
            return
        worker.tell(("order", parcel, self._size_shown, worker.inbox.freed()))

    def _send_job(self, worker: Worker, snapshot: JobSnapshot) -> None:
        worker.snapshot = snapshot
        worker.inherited &= snapshot.memory.keys()
        try:
            locations, segments = locate(snapshot, worker.inherited)
        except OSError as error:
            self.refusal = f"the dataset could not be put in shared memory ({error})"
            worker.process.kill()
            return
        worker.tell(("job", locations), segments)

    def collect(self, seconds: float) -> list[tuple[PendingBatch, float, int]]:
        """Wait for news, and take in all of it. Returns each answered ticket, with its seconds and bytes."""
        answered: list[tuple[PendingBatch, float, int]] = []
        readable = wait_for_any([worker.channel.connection for worker in self.workers], seconds)
        for worker in list(self.workers):
            if worker.channel.connection in readable:
                try:
                    self._hear(worker, answered)
                except (EOFError, OSError):
                    self._bury(worker)
                    continue
            # Its pipe stays open if it has children of its own.
            elif seconds and not readable and not worker.process.is_alive():
                self._bury(worker)
                continue
            if self.most_growth is not None:
                self._check_growth(worker, self.most_growth, at_fault=not readable and bool(seconds))
        return answered

    def _hear(self, worker: Worker, answered: list[tuple[PendingBatch, float, int]]) -> None:
        (kind, *content), segments = worker.channel.receive(mmap.ACCESS_WRITE)
        worker.heard_at = time.monotonic()
        if kind == "listening":
            worker.listening = True
            self._send_job(worker, worker.snapshot)
            for ticket in list(worker.tickets):
                self._send(worker, ticket)
        elif kind == "ready":
            worker.baseline = content[0] if worker.baseline is None else worker.baseline
            self._ends[worker.process] = worker.channel
        elif kind == "refused":
            self.refusal = f"a worker could not load the dataset ({content[0]})"
            self.dismiss(worker)
        else:
            delivery, seconds = content
            self.debuts += not worker.has_answered
            worker.has_answered = True
            ticket = worker.tickets[0]
            pieces = worker.inbox.take(delivery, segments, self.prefetch + KEPT_IN_PLACE)
            try:
                ticket.answer = deserialize(pieces)
            except Exception as error:
                ticket.answer = WorkerRefusal(
                    f"a worker's batch can't be unpickled ({type(error).__name__}: {error})"
                )
            ticket.worker = ticket.snapshot = None
            worker.tickets.popleft()
            answered.append((ticket, seconds, bytes_in(delivery)))

    def _bury(self, worker: Worker) -> None:
        worker.process.join(1)
        fate = describe_exit(worker.process.exitcode)
        if worker.ready:
            hint = ", perhaps for lack of memory" if fate.endswith("SIGKILL") else ""
            self._replace(worker, fate + hint, at_fault=True)
            return
        self.dismiss(worker)
        if worker.false_starts + 1 < MOST_TRIES and not self.refusal:
            self._start(worker.number, worker.snapshot, worker.false_starts + 1)
        elif not self.refusal:
            self.refusal = f"a worker {fate} as it started, {MOST_TRIES} times; memory may be short"

    def _check_growth(self, worker: Worker, limit: int, at_fault: bool) -> None:
        if worker.baseline is None or worker not in self.workers:
            return
        if (growth := private_memory(worker.process.pid or 0) - worker.baseline) > limit:
            self._replace(
                worker, f"grew by {format_bytes(growth)}, which is over max_worker_growth", at_fault
            )

    def _replace(self, worker: Worker, fate: str, at_fault: bool) -> None:
        ticket = worker.tickets[0] if worker.tickets and at_fault else None
        self.dismiss(worker)
        self.restarts += 1
        if ticket is not None:
            ticket.deaths += 1
        if ticket is not None and ticket.deaths >= MOST_TRIES:
            problem = f"{MOST_TRIES} workers in turn were lost on {ticket.order}; the last {fate}"
            cure = "Load these samples with num_workers=0 to see why, or lower the batch size."
            ticket.answer = RuntimeError(f"{problem}. {cure}")
        else:
            log.warning("Loader worker %d %s. Another takes over its batches.", worker.number, fate)
        self._start(worker.number, worker.snapshot, false_starts=0)

    def dismiss(self, worker: Worker) -> None:
        """Kill it. Its tickets are free to be given out again."""
        self._release([worker], at_once=True)

    def stop(self, at_once: bool = False) -> None:
        self._release(list(self.workers), at_once)

    def _release(self, leaving: list[Worker], at_once: bool) -> None:
        for worker in leaving:
            self.workers.remove(worker)
            for ticket in worker.tickets:
                ticket.worker = None
            worker.tickets.clear()
        _end({worker.process: self._ends.pop(worker.process) for worker in leaving}, at_once)


def _end(ends: dict[BaseProcess, Channel | None], at_once: bool = False) -> None:
    deadline = time.monotonic() + SECONDS_TO_FINISH
    try:
        for process, channel in ends.items():
            # One that is at work may be writing a file, so it gets a moment to finish.
            if channel and not at_once:
                with suppress(OSError):
                    channel.send(None)
            else:
                process.kill()
        for process in ends:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in ends:
            kill_with_children(process)
            process.join(SECONDS_TO_FINISH)
