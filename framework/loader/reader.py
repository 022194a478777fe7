"""Makes one batch from one order, the same way in the main process and in any worker."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from framework.host.stopwatch import Cost, Stopwatch
from framework.loader.collation import odd_samples, quickest
from framework.loader.generators import NONE, Generators, gpus_generator
from framework.loader.keys import SelfKeyed, ServesShards, key
from framework.loader.mutation import MutationCheck
from framework.loader.orders import End, Order, Terms, note_sample
from framework.loader.parts import Part
from framework.loader.streams import Stream, StreamNews

PAUSES_BEFORE_RETRIES = (0.0, 0.1, 1.0)
MOST_OPEN_STREAMS = 4


class Job(NamedTuple):
    """The user's code and data."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None

    def parts(self) -> list[Part]:
        return list(self._asdict().items())

    def shallow_copy(self) -> "Job":
        """For a shard of a stream that can't be pickled: worker_init_fn may set its bounds."""
        return self._replace(dataset=copy.copy(self.dataset))


class Nothing:
    """In place of a batch whose samples were all skipped."""


class Loaded(NamedTuple):
    batch: Any
    # The index and error of each sample that was skipped or tried again.
    faults: list[tuple[Any, str]]
    # Of making it, for the few whose time is split.
    cost: Cost | None = None
    stream: StreamNews | None = None


class Reader:
    """One copy of the job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.generators = NONE
        self._initialised = job.worker_init_fn is None
        self._collate = quickest(job.collate_fn)
        self.keyed = isinstance(job.dataset, SelfKeyed)
        self._latest_pass = -1
        self._first_states = ""
        # By pass.
        self._streams: dict[int, Stream] = {}
        self._stopwatch, self._mutation = Stopwatch(), MutationCheck()

    @property
    def reads_a_stream(self) -> bool:
        return bool(self._streams)

    def is_prepared(self, terms: Terms) -> bool:
        return terms.serial <= self._latest_pass

    def prepare(self, terms: Terms, number: int, count: int) -> None:
        """Get ready for a pass, as worker `number` of `count`."""
        if not self._initialised and self.job.worker_init_fn:
            NONE.seed(key(terms.worker_seed, number))
            # worker_init_fn often seeds other libraries from torch.initial_seed().
            torch.default_generator.manual_seed(terms.worker_seed + number)
            with self.acting_as(terms, number, count):
                self.job.worker_init_fn(number)
            self._initialised = True
        if not self.is_prepared(terms):
            self._latest_pass = terms.serial
            self.find_generators()
            if terms.shards and not self._first_states:
                self._first_states = repr(self.generators.stream_states())

    def find_generators(self) -> None:
        self.generators = NONE if self.keyed else Generators([*self.job.parts()[:2], *gpus_generator()])

    @contextmanager
    def acting_as(self, terms: Terms, number: int, count: int) -> Iterator[None]:
        facts = {"id": number, "num_workers": count, "seed": terms.worker_seed + number}
        with _showing(torch_worker.WorkerInfo(**facts, dataset=self.job.dataset)):  # type: ignore[arg-type]
            stack = torch_collate.default_collate_fn_map[torch.Tensor]

            # torch stacks into /dev/shm in a worker. That may be small, and can change the dtype and strides.
            def stack_as_in_main(*samples: Any, **options: Any) -> Any:
                with _showing(None):
                    return stack(*samples, **options)

            torch_collate.default_collate_fn_map[torch.Tensor] = stack_as_in_main
            try:
                yield
            finally:
                torch_collate.default_collate_fn_map[torch.Tensor] = stack

    def read(self, order: Order) -> Loaded:
        self._stopwatch.start()
        if self.keyed or self._mutation.is_done or order.terms.shards:
            loaded = self._read(order)
        else:
            with self._mutation.watching(*self._users_part(order)):
                loaded = self._read(order)
        return loaded._replace(cost=cost) if (cost := self._stopwatch.stop()) else loaded

    def _users_part(self, order: Order) -> tuple[Any, Any, Any]:
        """The user's dataset, the order's indices in it, and the user's collate, if any."""
        dataset, collate = self.job.dataset, self.job.collate_fn
        if isinstance(dataset, ServesShards):
            return dataset.dataset, order.indices.indices, dataset.collate
        is_users = order.terms.batched and collate is not torch_collate.default_collate
        return dataset, order.samples, collate if is_users else None

    def _read(self, order: Order) -> Loaded:
        terms = order.terms
        if terms.shards:
            with self.acting_as(terms, order.shard, terms.shards):
                return Loaded(self._from_stream(order), [], stream=self._streams[terms.serial].news())
        if not self.keyed:
            self.generators.seed(terms.randomness(order.number))
        dataset = self.job.dataset
        faults: list[tuple[Any, str]] = []
        if terms.batched and getattr(dataset, "__getitems__", None):
            samples = self._together(order, faults)
        else:
            samples = self._singly(dataset.__getitem__, order.samples, terms.on_error, faults)
        if terms.on_error == "skip" and faults and len(faults) == len(order.samples):
            return Loaded(Nothing, faults)
        return Loaded(self._collated(samples if terms.batched else samples[0], order), faults)

    def _singly(self, fetch: Any, indices: Any, on_error: str, faults: list[tuple[Any, str]]) -> list[Any]:
        samples = []
        for index in indices:
            try:
                samples.append(self._retried(fetch, index, faults) if on_error == "retry" else fetch(index))
            except Exception as error:
                if on_error != "skip":
                    note_sample(error, index)
                    raise
                faults.append((index, _summary(error)))
        return samples

    def _retried(self, fetch: Any, index: Any, faults: list[tuple[Any, str]]) -> Any:
        for attempt, pause in enumerate(PAUSES_BEFORE_RETRIES):
            # A failed try must leave no trace in the random draws.
            rewind = self.generators.bookmark()
            try:
                return fetch(index)
            except Exception as error:
                if attempt == 0:
                    faults.append((index, _summary(error)))
            time.sleep(pause)
            rewind()
        return fetch(index)

    def _together(self, order: Order, faults: list[tuple[Any, str]]) -> Any:
        fetch, terms = self.job.dataset.__getitems__, order.terms
        try:
            return fetch(order.indices)
        except Exception as error:
            failure = error

        # One at a time, to find out which samples fail.
        def passes(index: Any) -> Any:
            fetch([index])
            return index

        self.generators.seed(terms.randomness(order.number))
        sound = self._singly(passes, order.indices, terms.on_error, faults)
        if terms.on_error == "raise":
            failure.add_note(f"Raised while loading {order}.")
            raise failure
        if terms.on_error == "retry" and not faults:
            faults.append((sound[0], _summary(failure)))
        self.generators.seed(terms.randomness(order.number))
        return fetch(sound) if sound else []

    def _collated(self, samples: Any, order: Order) -> Any:
        try:
            return self._collate(samples)
        except Exception as error:
            names = list(order.samples) if order.terms.batched and not order.terms.shards else []
            error.add_note(f"Raised while collating {order}.{odd_samples(samples, names, self._collate)}")
            raise

    def _from_stream(self, order: Order) -> Any:
        terms = order.terms
        stream = self._streams.pop(terms.serial, None)
        if stream is None or stream.is_past(order):
            # Ranks may have no seed in common but that of the stream's own generators.
            origin = terms.seed if terms.ranks == 1 or terms.split else self._first_states
            stream = Stream(self.job.dataset, order, key(origin, terms.epoch))
        self._streams[terms.serial] = stream
        if len(self._streams) > MOST_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]
        if not (samples := stream.samples_for(order, self.generators)):
            return End
        if terms.split:
            self.generators.seed(key(terms.randomness(order.number), terms.rank))
        return self._collated(samples if terms.batched else samples[0], order)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def _showing(info: Any) -> Iterator[None]:
    """What get_worker_info() returns. torch has no public way to set it."""
    before, torch_worker._worker_info = torch_worker._worker_info, info
    try:
        yield
    finally:
        torch_worker._worker_info = before
