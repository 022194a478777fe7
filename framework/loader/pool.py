"""Worker processes: the pool that starts and replaces them, and their main loop.

A new worker sends "listening", and is then sent a "job", to which it replies "ready" or "failed". After that
it replies to each "request" with a "result", in order. A new job may come between requests; None stops it.
"""

import bdb
import logging
import mmap
import multiprocessing
import os
import pickle
import re
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from queue import SimpleQueue
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

import tblib
import torch

from framework.host.processes import (
    Channel,
    Segment,
    describe_exit,
    kill_with_children,
    start_child,
    wait_for_any,
)
from framework.host.resources import format_bytes, private_memory
from framework.host.system import return_freed_memory
from framework.loader.epochs import BatchRequest
from framework.loader.fetch import Fetcher
from framework.loader.pickling import LoaderJob, deserialize, inherited_mp_shared, serialize
from framework.loader.shared_memory import BlockId, Inbox, JobSnapshot, Location, Outbox, open_job
from framework.loader.unpicklable import Unpicklable, find_unpicklable

log = logging.getLogger("crosstrain")

# To start a worker, or to load a batch that kills workers.
_MAX_ATTEMPTS = 3
_STOP_SECONDS = 3.0
# Batches that the caller may keep from one worker, beyond those prefetched, before they come as copies.
_SPARE_SLOTS = 4
_MAX_CHAINED_ERRORS = 8
# The exit code after SIGKILL, which is what the out-of-memory killer sends.
_KILLED = -9
_CUDA_AFTER_FORK = re.compile("Cannot re-initialize CUDA|CUDA error: initialization error")


@dataclass(eq=False, slots=True)
class PendingBatch:
    """A batch that has been requested, but not yet delivered."""

    request: BatchRequest
    sampler_states: dict[str, Any]
    # None until there is one: a LoadedBatch, an exception, a WorkerException or a WorkerRefusal.
    result: Any = None
    worker: "Worker | None" = None
    snapshot: JobSnapshot | None = None
    workers_lost: int = 0


class WorkerRefusal(NamedTuple):
    """Says why workers can't load this data, so that the main process has to."""

    reason: str
    # Whether the batch was loaded, but did not get through; and which part of it, if that is known.
    is_about_batch: bool = False
    unpicklable: Unpicklable | None = None

    def __str__(self) -> str:
        part = self.unpicklable
        return f"{self.reason}: {part.path} {part.problem}" if part else self.reason


class WorkerSetup(NamedTuple):
    """What a worker can be given only as it starts. All but `mp_shared` needs fork."""

    mp_shared: list[Any]
    memory: dict[BlockId, Any]
    # A job whose pickle is too large to give each worker its own copy.
    job: LoaderJob | None


# --- In the main process ---


@dataclass(eq=False)
class Worker:
    """The main process's record of one worker."""

    number: int
    process: BaseProcess
    channel: Channel
    # The blocks that it got by fork, and so needs no copy of.
    inherited: set[BlockId]
    # The latest job that it was sent. Holding it keeps the addresses in `inherited` from being reused.
    snapshot: JobSnapshot
    failed_starts: int
    is_forked: bool
    listening: bool = False
    has_sent_result: bool = False
    # Its private memory once it had loaded its first job.
    baseline: int | None = None
    assigned: deque[PendingBatch] = field(default_factory=deque)
    inbox: Inbox = field(default_factory=Inbox)
    last_seen: float = field(default_factory=time.monotonic)

    @property
    def ready(self) -> bool:
        return self.baseline is not None

    def send(self, message: tuple[Any, ...], segments: Sequence[Segment] = ()) -> None:
        """Send a message. Errors are ignored, since `WorkerPool.collect` notices a dead worker."""
        with suppress(OSError):
            try:
                self.channel.send(message, segments)
            except InterruptedError:
                # On Windows, Ctrl+C has cut the message short.
                self.process.kill()


class WorkerPool:
    """Starts workers, sends them requests, collects their results, and replaces those that die or leak."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.prefetch = 2
        self.max_growth: int | None = None
        self.restarts = 0
        # Counts workers' starts and first results: a wait during which this rises is start-up time.
        self.startup_events = 0
        # Why a worker could not be started. Once it is set, the pool does not grow.
        self.start_error = ""
        # Each process, with its channel once it is ready. Not the workers themselves: through the user's job
        # they may lead back to the loader, which the finalizer would then keep alive.
        self._processes: dict[BaseProcess, Channel | None] = {}
        # Runs when the pool is dropped or at exit, and only in this process.
        Finalize(self, _stop_processes, [self._processes], exitpriority=10)

    def configure(self, choose_method: Callable[[], str], num_workers: int) -> None:
        """`choose_method` gives each new worker's start method. `num_workers` is for get_worker_info()."""
        self._choose_method, self._num_workers, self.start_error = choose_method, num_workers, ""

    def grow(self, count: int, snapshot: JobSnapshot) -> None:
        """Start workers until there are `count`. It does not wait for them."""
        taken = {worker.number for worker in self.workers}
        for number in sorted(set(range(count)) - taken)[: max(0, count - len(taken))]:
            if not self.start_error:
                self._start(number, snapshot, failed_starts=0)

    def _start(self, number: int, snapshot: JobSnapshot, failed_starts: int) -> None:
        method = self._choose_method()
        memory = snapshot.memory if method == "fork" else {}
        setup = WorkerSetup(snapshot.mp_shared, memory, None if snapshot.is_kept else snapshot.job)
        try:
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                process = start_child(method, f"loader-{number}", _worker_main, theirs, number, setup)
        except Exception as error:
            self.start_error = f"a worker could not start ({type(error).__name__}: {error})"
            return
        self._processes[process] = None
        self.startup_events += 1
        worker = Worker(
            number, process, Channel(ours), set(memory), snapshot, failed_starts, method == "fork"
        )
        self.workers.append(worker)
        self.workers.sort(key=lambda worker: worker.number)

    def submit(self, pending: PendingBatch, snapshot: JobSnapshot, worker: Worker) -> None:
        if not worker.assigned:
            worker.last_seen = time.monotonic()
        worker.assigned.append(pending)
        pending.worker, pending.snapshot = worker, snapshot
        if worker.listening:
            self._send_request(worker, pending)

    def _send_request(self, worker: Worker, pending: PendingBatch) -> None:
        assert pending.snapshot is not None
        if pending.snapshot is not worker.snapshot:
            self._send_job(worker, pending.snapshot)
        try:
            pieces = list(map(bytearray, serialize(pending.request)))
        except Exception as error:
            worker.assigned.remove(pending)
            pending.result = WorkerRefusal(f"the sampler's indices can't be sent ({error})")
            return
        worker.send(("request", pieces, self._num_workers, worker.inbox.freed()))

    def _send_job(self, worker: Worker, snapshot: JobSnapshot) -> None:
        worker.snapshot = snapshot
        worker.inherited &= snapshot.memory.keys()
        try:
            locations, segments = snapshot.share(worker.inherited)
        except OSError as error:
            self.start_error = f"the dataset could not be put in shared memory ({error})"
            worker.process.kill()
            return
        worker.send(("job", locations), segments)

    def collect(self, seconds: float) -> list[tuple[PendingBatch, float, int]]:
        """Wait up to `seconds` for messages. Returns each finished batch, with its loading time and bytes."""
        finished: list[tuple[PendingBatch, float, int]] = []
        readable = wait_for_any([worker.channel.connection for worker in self.workers], seconds)
        for worker in list(self.workers):
            if worker.channel.connection in readable:
                try:
                    self._receive(worker, finished)
                except (EOFError, OSError):
                    self._handle_exit(worker)
                    continue
            # Its pipe stays open if it has children of its own.
            elif seconds and not readable and not worker.process.is_alive():
                self._handle_exit(worker)
                continue
            if self.max_growth is not None:
                self._check_growth(worker, self.max_growth, blame_batch=not readable and bool(seconds))
        return finished

    def _receive(self, worker: Worker, finished: list[tuple[PendingBatch, float, int]]) -> None:
        (kind, *content), segments = worker.channel.receive(mmap.ACCESS_WRITE)
        worker.last_seen = time.monotonic()
        if kind == "listening":
            worker.listening = True
            self._send_job(worker, worker.snapshot)
            for pending in list(worker.assigned):
                self._send_request(worker, pending)
        elif kind == "ready":
            worker.baseline = content[0] if worker.baseline is None else worker.baseline
            self._processes[worker.process] = worker.channel
        elif kind == "failed":
            self.start_error = f"a worker could not load the dataset ({content[0]})"
            self._kill(worker)
        else:
            payload, seconds = content
            self.startup_events += not worker.has_sent_result
            worker.has_sent_result = True
            pending = worker.assigned[0]
            pieces = worker.inbox.take(payload, segments, self.prefetch + _SPARE_SLOTS)
            try:
                pending.result = deserialize(pieces)
            except Exception as error:
                reason = f"a worker's batch can't be unpickled ({type(error).__name__}: {error})"
                pending.result = WorkerRefusal(reason, is_about_batch=True)
            pending.worker = pending.snapshot = None
            worker.assigned.popleft()
            finished.append((pending, seconds, sum(map(len, pieces))))

    def _handle_exit(self, worker: Worker) -> None:
        worker.process.join(1)
        event = describe_exit(worker.process.exitcode)
        if worker.ready:
            hint = ", perhaps for lack of memory" if worker.process.exitcode == _KILLED else ""
            self._replace(worker, event + hint, blame_batch=True)
            return
        self._kill(worker)
        if worker.failed_starts + 1 < _MAX_ATTEMPTS and not self.start_error:
            self._start(worker.number, worker.snapshot, worker.failed_starts + 1)
        elif not self.start_error:
            self.start_error = f"a worker {event} as it started, {_MAX_ATTEMPTS} times; memory may be short"

    def _check_growth(self, worker: Worker, limit: int, blame_batch: bool) -> None:
        if worker.baseline is None or worker not in self.workers:
            return
        if (growth := private_memory(worker.process.pid or 0) - worker.baseline) > limit:
            event = f"grew by {format_bytes(growth)}, which is over max_worker_growth"
            self._replace(worker, event, blame_batch)

    def _replace(self, worker: Worker, event: str, blame_batch: bool) -> None:
        """Start a new worker in this one's place. A batch that is blamed too often fails."""
        pending = worker.assigned[0] if worker.assigned and blame_batch else None
        self._kill(worker)
        self.restarts += 1
        if pending is not None:
            pending.workers_lost += 1
        if pending is not None and pending.workers_lost >= _MAX_ATTEMPTS:
            problem = f"{_MAX_ATTEMPTS} workers in turn were lost on {pending.request}; the last {event}"
            hint = "Load these samples with num_workers=0 to see why, or lower the batch size."
            pending.result = RuntimeError(f"{problem}. {hint}")
        else:
            log.warning("Loader worker %d %s. Another takes over its batches.", worker.number, event)
        self._start(worker.number, worker.snapshot, failed_starts=0)

    def _kill(self, worker: Worker) -> None:
        """Kill a worker. Its batches can then be assigned again."""
        self._release([worker], at_once=True)

    def stop(self, at_once: bool = False) -> None:
        self._release(list(self.workers), at_once)

    def _release(self, leaving: list[Worker], at_once: bool) -> None:
        for worker in leaving:
            self.workers.remove(worker)
            for pending in worker.assigned:
                pending.worker = None
            worker.assigned.clear()
        _stop_processes({worker.process: self._processes.pop(worker.process) for worker in leaving}, at_once)


def _stop_processes(processes: dict[BaseProcess, Channel | None], at_once: bool = False) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    try:
        for process, channel in processes.items():
            # A busy worker may be writing a file, so it gets a moment to finish.
            if channel and not at_once:
                with suppress(OSError):
                    channel.send(None)
            else:
                process.kill()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            kill_with_children(process)
            process.join(_STOP_SECONDS)


# --- In a worker ---


def _worker_main(connection: Any, number: int, setup: WorkerSetup) -> None:
    return_freed_memory()
    torch.set_num_threads(1)
    torch.set_autocast_enabled("cpu", False)
    sys.breakpointhook = _refuse_breakpoint
    inherited_mp_shared[:] = setup.mp_shared
    channel, messages = Channel(connection), SimpleQueue[Any]()
    worker, stopping = _WorkerProcess(channel, number, setup), threading.Event()
    threading.Thread(target=_listen, args=[channel, messages, stopping], daemon=True).start()
    # A fork keeps the modes that its parent happened to be in.
    with suppress(OSError), torch.inference_mode(False):
        channel.send(("listening",))
        while (received := messages.get()) and not stopping.is_set():
            (kind, *content), segments = received
            if kind == "job":
                worker.set_job(segments, *content)
            else:
                worker.load(*content)
            for stream in sys.stdout, sys.stderr:
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()


def _listen(channel: Channel, messages: SimpleQueue[Any], stopping: threading.Event) -> None:
    """Receive messages in a thread, so that the main process never blocks on sending, and can't deadlock."""
    with suppress(EOFError, OSError):
        # Copy on write: a transform that works in place must not change the data for other workers.
        while (received := channel.receive(mmap.ACCESS_COPY))[0] is not None:
            messages.put(received)
            del received
    stopping.set()
    messages.put(None)


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise bdb.BdbQuit


class _WorkerProcess:
    """The state inside a worker: its copies of the job, and its shared-memory slots."""

    def __init__(self, channel: Channel, number: int, setup: WorkerSetup) -> None:
        self._channel, self._number, self._setup = channel, number, setup
        self._outbox = Outbox()
        self._copy_job: Callable[[], LoaderJob]
        # One for each shard of a stream.
        self._fetchers: dict[int, Fetcher] = {}
        self._unused_jobs: list[LoaderJob] = []

    def set_job(self, segments: list[mmap.mmap], locations: list[Location]) -> None:
        self._fetchers.clear()
        try:
            job = self._setup.job
            self._copy_job = job.shallow_copy if job else open_job(locations, segments, self._setup.memory)
            self._unused_jobs = [job or self._copy_job()]
        except BaseException as error:
            self._channel.send(("failed", f"{type(error).__name__}: {error}"))
            os._exit(1)
        self._channel.send(("ready", private_memory(os.getpid())))

    def load(self, request: list[bytearray], num_workers: int, freed: list[int]) -> None:
        """Load one batch and send the result. `freed` are the slots that the main process is done with."""
        self._outbox.free += freed
        started, had_cuda = time.perf_counter(), torch.cuda.is_initialized()
        try:
            result: Any = self._read(deserialize(request), num_workers)
            errors = str(result.failures)
        except bdb.BdbQuit:
            result, errors = WorkerRefusal("the data code has a breakpoint"), ""
        except BaseException as error:
            result, errors = WorkerException.of(error), str(error)
        seconds = time.perf_counter() - started
        # A fork can't use CUDA. A spawned worker would take memory on GPU 0, and draw other numbers.
        if _CUDA_AFTER_FORK.search(errors) or torch.cuda.is_initialized() != had_cuda:
            result = WorkerRefusal("the data code uses CUDA")
        try:
            pieces = serialize(result)
        except Exception as error:
            part = next(find_unpicklable([("batch", result[0])]), None)
            reason = "a worker can't send its batch" + ("" if part else f": {error}")
            pieces = serialize(WorkerRefusal(reason, is_about_batch=True, unpicklable=part))
        payload, segments = self._outbox.put(pieces)
        self._channel.send(("result", payload, seconds), segments)

    def _read(self, request: BatchRequest, num_workers: int) -> Any:
        if request.shard not in self._fetchers:
            job = self._unused_jobs.pop() if self._unused_jobs else self._copy_job()
            self._fetchers[request.shard] = Fetcher(job)
        fetcher, info = self._fetchers[request.shard], request.info
        position = (request.shard, info.shards) if info.shards else (self._number, num_workers)
        fetcher.prepare(info, *position)
        # Restored afterwards, as in the main process: the next search must find the same generators equal.
        states = fetcher.generators.states()
        try:
            with fetcher.as_worker(info, *position), torch.set_grad_enabled(info.grad_enabled):
                return fetcher.read(request)
        finally:
            fetcher.generators.restore(states)


# --- Exceptions from workers ---


class WorkerException(NamedTuple):
    """An exception in a form that always pickles, with its traceback and its cause.

    tblib carries the traceback. Its pickling of whole exceptions is not used: that fails on one that holds
    something unpicklable, such as a lock, and is installed for the whole process.
    """

    kind: type[BaseException]
    pickled: bytes | None
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]
    frames: dict[str, Any] | None
    earlier: "WorkerException | None"
    earlier_is_cause: bool

    @classmethod
    def of(cls, error: BaseException, depth: int = 0) -> "WorkerException":
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return cls(
            type(error),
            _pickle_if_intact(error),
            error.args if _is_picklable(error.args) else tuple(map(str, error.args)),
            {name: value for name, value in vars(error).items() if _is_picklable(value)},
            tblib.Traceback(error.__traceback__).to_dict() if error.__traceback__ else None,
            cls.of(earlier, depth + 1) if earlier and depth < _MAX_CHAINED_ERRORS else None,
            error.__cause__ is not None,
        )

    def rebuild(self) -> BaseException:
        error: BaseException = pickle.loads(self.pickled) if self.pickled else self._without_its_constructor()
        vars(error).update(self.attributes)
        if self.earlier:
            setattr(error, "__cause__" if self.earlier_is_cause else "__context__", self.earlier.rebuild())
        entry = tblib.Traceback.from_dict(self.frames).as_traceback() if self.frames else None
        return error.with_traceback(_without_columns(entry))

    def _without_its_constructor(self) -> BaseException:
        try:
            error = self.kind.__new__(self.kind)
        except TypeError:
            return RuntimeError(f"{self.kind.__name__}: {', '.join(map(str, self.arguments))}")
        error.args = self.arguments
        return error


def _without_columns(entry: TracebackType | None) -> TracebackType | None:
    """Drop the column numbers, which in tblib's frames would put ^^^ under the wrong words."""
    entries, rebuilt = list(traceback.walk_tb(entry)), None
    for frame, line in reversed(entries):
        rebuilt = TracebackType(rebuilt, frame, -1, line)
    return rebuilt


def _pickle_if_intact(error: BaseException) -> bytes | None:
    """None for the many exceptions that can't be made again from their args, or whose message changes."""
    with suppress(Exception):
        trial = pickle.loads(pickle.dumps(error))
        if type(trial) is type(error) and str(trial) == str(error):
            return pickle.dumps(error)
    return None


def _is_picklable(value: Any) -> bool:
    try:
        serialize(value)
    except Exception:
        return False
    return True
