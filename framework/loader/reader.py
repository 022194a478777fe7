"""Makes one batch from one order, the same way in the main process and in any worker."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from framework.loader.collation import quickest
from framework.loader.generators import NONE, Generators
from framework.loader.keys import SelfKeyed, key
from framework.loader.orders import End, Order, Terms, dealt
from framework.loader.parts import Part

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
        # For each pass: the stream, and how many batches it has given.
        self._streams: dict[int, tuple[Iterator[Any], int]] = {}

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
            self.generators = NONE if self.keyed else Generators(self.job.parts()[:2])
            if terms.shards and not self._first_states:
                self._first_states = repr(self.generators.states())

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
        terms = order.terms
        if terms.shards:
            with self.acting_as(terms, order.shard, terms.shards):
                return Loaded(self._from_stream(order), [])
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
            error.add_note(f"Raised while collating {order}.")
            raise

    def _from_stream(self, order: Order) -> Any:
        terms, wanted = order.terms, order.number // order.terms.shards
        stream, given = self._streams.pop(terms.serial, (iter(()), 0))
        if given == 0 or given > wanted:
            stream, given = self._open_stream(order), 0
        self._streams[terms.serial] = stream, wanted + 1
        if len(self._streams) > MOST_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]
        # More than one round is a replay: after a resume, or in place of a worker that died.
        for number in range(given, wanted + 1):
            self.generators.seed(terms.randomness(number * terms.shards + order.shard))
            samples = list(islice(stream, terms.batch_size))
            if len(samples) < terms.batch_size:
                # Some iterators start again when asked past their end.
                self._streams[terms.serial] = iter(()), wanted + 1
                if terms.drop_last or not samples or number < wanted:
                    return End
        if terms.split:
            self.generators.seed(key(terms.randomness(order.number), terms.rank))
        return self._collated(samples if terms.batched else samples[0], order)

    def _open_stream(self, order: Order) -> Iterator[Any]:
        terms, dataset = order.terms, self.job.dataset
        # Shards and ranks often shuffle alike, with a generator of the dataset's, and then each take a part.
        # So until the first sample they get one seed; ranks may have no other in common than its own.
        alone = terms.ranks == 1 or terms.split
        origin = terms.seed if alone else self._first_states
        return dealt(self._samples(dataset, order, key(origin, terms.epoch)), *terms.share)

    def _samples(self, dataset: Any, order: Order, opening: int) -> Iterator[Any]:
        self.generators.seed_own(opening)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(order.terms.epoch)
        position = 0
        try:
            for sample in dataset:
                if position == 0:
                    self.generators.seed_own(order.terms.randomness(order.shard))
                yield sample
                position += 1
        except Exception as error:
            shard = f"shard {order.shard} of " if order.terms.shards > 1 else ""
            _note(error, f"Raised while loading sample {position} of {shard}the stream.")
            raise


def note_sample(error: BaseException, index: Any) -> None:
    _note(error, f"Raised while loading sample {index}.")


def _note(error: BaseException, text: str) -> None:
    # A dataset of ours that serves a whole shard has already named the sample.
    if not any(note.startswith("Raised while loading sample") for note in getattr(error, "__notes__", ())):
        error.add_note(text)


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
