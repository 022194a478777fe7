"""A worker process: it takes the job and then orders, and answers each in turn."""

import bdb
import mmap
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

import torch

from framework.host.allocator import return_freed_memory
from framework.host.channel import Channel
from framework.host.mappings import MappedFile
from framework.host.memory import private_memory
from framework.loader import pickler
from framework.loader.explain import explain
from framework.loader.orders import Order
from framework.loader.parcels import Failure, pack, unpack
from framework.loader.reader import Job, Reader
from framework.loader.sharing import InSegment, Location
from framework.loader.slots import Outbox
from framework.loader.snapshot import Token, restore

_CUDA_AFTER_FORK = re.compile("Cannot re-initialize CUDA|CUDA error: initialization error")


class Inheritance(NamedTuple):
    """What a worker can get only as it starts. All but the heirlooms needs fork."""

    heirlooms: list[Any]
    memory: dict[Token, Any]
    # A job whose pickle is too large to give each worker its own copy.
    job: Job | None


class Unfit(NamedTuple):
    """The answer to an order that only the main process can fill."""

    reason: str


def serve(connection: Any, number: int, inheritance: Inheritance) -> None:
    return_freed_memory()
    torch.set_num_threads(1)
    torch.set_autocast_enabled("cpu", False)
    sys.breakpointhook = _refuse_breakpoint
    pickler.handed_down[:] = inheritance.heirlooms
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
    def __init__(self, channel: Channel, number: int, inheritance: Inheritance) -> None:
        self._channel, self._number, self._inheritance = channel, number, inheritance
        self._outbox = Outbox()
        self._copy_job: Callable[[], Job]
        # One for each shard of a stream.
        self._readers: dict[int, Reader] = {}
        self._unused: list[Job] = []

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
            answer: Any = self._read(unpack(parcel), workers)
            errors = str(answer.faults)
        except bdb.BdbQuit:
            answer, errors = Unfit("the data code has a breakpoint"), ""
        except BaseException as error:
            answer, errors = Failure.of(error), str(error)
        seconds = time.perf_counter() - started
        # A fork can't use CUDA. A spawned worker would take memory on GPU 0, and draw other numbers.
        if _CUDA_AFTER_FORK.search(errors) or torch.cuda.is_initialized() != had_cuda:
            answer = Unfit("the data code uses CUDA")
        try:
            pieces = pack(answer)
        except Exception as error:
            reason = explain([("batch", answer[0])]) or str(error)
            pieces = pack(Unfit(f"a worker can't send its batch: {reason.partition('. ')[0]}"))
        delivery, segments = self._outbox.put(pieces)
        self._channel.send(("answer", delivery, seconds), segments)

    def _read(self, order: Order, workers: int) -> Any:
        if order.shard not in self._readers:
            self._readers[order.shard] = Reader(self._unused.pop() if self._unused else self._copy_job())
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
